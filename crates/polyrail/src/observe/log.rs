//! The logs that the settings print on stderr.

use polyrail_engine::{Moment, Sighting};
use polyrail_link::settings::Origin;
use polyrail_link::{Settings, logging};
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, dispatcher};

fn printer(level: LevelFilter) -> Dispatch {
    let subscriber = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    subscriber.with_max_level(level).finish().into()
}

/// Gives this thread's events their rank, and prints those that `POLYRAIL_LOG` asks for.
pub(crate) fn start_logging(settings: &Settings, rank: usize) {
    logging::set_rank(rank);
    let is_fallback = settings.get_origin("POLYRAIL_LOG") == Some(Origin::Default);
    logging::set_printer(logging::Printer { dispatch: printer(settings.log), level: settings.log, is_fallback });
}

/// A line for each transfer that is posted or ends.
pub(super) struct MessageLog {
    rank: usize,
    printer: Dispatch,
}

impl MessageLog {
    pub(super) fn new(rank: usize) -> Self {
        Self { rank, printer: printer(LevelFilter::INFO) }
    }

    pub(super) fn record(&self, moment: Moment<'_>, transfer: &Sighting) {
        let (what, error) = match moment {
            Moment::Posted if transfer.operation.is_some() => ("posted", None),
            Moment::Posted | Moment::Ended(None) => ("done", None),
            Moment::Ended(Some(error)) => ("failed", Some(error.to_string())),
        };
        let sender_task = transfer.stamp.and_then(|stamp| stamp.task).filter(|_| matches!(moment, Moment::Ended(_)));
        // `tracing` remembers for each call site whether anybody listens, so each subscriber has its own.
        macro_rules! emit {
            () => {
                tracing::info!(
                    target: "polyrail::messages",
                    rank = self.rank,
                    peer = transfer.peer,
                    tag = transfer.tag,
                    bytes = transfer.bytes,
                    communicator = transfer.communicator,
                    channel = ?transfer.channel,
                    number = transfer.stamp.map(|stamp| stamp.number),
                    task = transfer.task,
                    sender_task,
                    error,
                    "{} {what}",
                    transfer.action
                )
            };
        }
        emit!();
        dispatcher::with_default(&self.printer, || emit!());
    }
}
