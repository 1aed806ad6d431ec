//! Seeing what happened: statistics, and the program's tasks in the trace and the log of messages.
//!
//! ```
//! let sent = polyrail::testing::ranks(2, |world| {
//!     let other = 1 - world.rank();
//!     let request = polyrail::observe::with_task(42, || world.to(other).start(vec![1u8; 100]));
//!     world.from(other).recv::<u8>().unwrap();
//!     request.wait().unwrap();
//!     world.engine().statistics().peer(other).unwrap().sent.bytes
//! });
//! assert_eq!(sent, [100, 100]);
//! ```

mod log;
mod timeline;
mod trace_file;

use std::cell::Cell;
use std::io::Write;

pub(crate) use log::start_logging;
pub use polyrail_engine::{Count, PeerStatistics, RailStatistics, Statistics};
use polyrail_engine::{Moment, Observer, Sighting};
use polyrail_link::settings::Value;
use polyrail_link::{Error, Exchange, Result, Settings};

use self::log::MessageLog;
use self::timeline::Timeline;
use crate::Engine;

thread_local!(static TASK: Cell<Option<u64>> = const { Cell::new(None) });

/// Runs `body`, and marks the transfers that it posts on this thread with the program's task `id`.
///
/// The id shows in the trace and in the log of messages, at both ends of a send. Calls may nest.
#[inline]
pub fn with_task<T>(id: u64, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<u64>);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            TASK.set(self.0);
        }
    }
    let _outer = Restore(TASK.replace(Some(id)));
    body()
}

#[inline]
pub(crate) fn current_task() -> Option<u64> {
    TASK.get()
}

struct Recorder {
    timeline: Option<Timeline>,
    log: Option<MessageLog>,
}

impl Observer for Recorder {
    fn current_task(&self) -> Option<u64> {
        current_task()
    }

    fn record(&mut self, moment: Moment<'_>, transfer: &Sighting) {
        self.timeline.iter_mut().for_each(|timeline| timeline.record(moment, transfer));
        self.log.iter().for_each(|log| log.record(moment, transfer));
    }

    fn flush(&mut self) {
        self.timeline.iter_mut().for_each(Timeline::flush);
    }
}

/// The observer that the settings ask for. All ranks call this together.
pub(crate) async fn observer(exchange: &mut dyn Exchange, settings: &Settings) -> Result<Option<Box<dyn Observer>>> {
    // The settings beside this one are switches, and nobody wants a file named `on`.
    let timeline = match settings.trace.as_deref().map(|path| (path, <bool as Value>::parse(path))) {
        Some((path, None)) => Some(Timeline::start(exchange, path).await?),
        Some((word, Some(true))) => {
            return Err(Error::config(format!("POLYRAIL_TRACE is {word:?}; it takes a file name, such as job.json")));
        }
        Some((_, Some(false))) | None => None,
    };
    let log = settings.log_messages.then(|| MessageLog::new(exchange.rank()));
    Ok((timeline.is_some() || log.is_some()).then(|| Box::new(Recorder { timeline, log }) as _))
}

impl Engine {
    /// What this rank has moved so far. It can still be asked after shutdown.
    pub fn statistics(&self) -> Statistics {
        self.driver.with(|core| core.statistics(self.transport().split('+')))
    }

    /// Says what the settings ask for when a rank has left its job.
    pub(crate) fn report_exit(&self, rank: usize) {
        polyrail_link::log!(INFO, "left the job");
        if self.settings().statistics {
            let report = format!("polyrail: statistics of rank {rank}\n{}", self.statistics());
            // One write keeps the ranks' reports apart, and a closed stream must not fail the shutdown.
            let _ = std::io::stderr().write_all(report.as_bytes());
        }
    }
}
