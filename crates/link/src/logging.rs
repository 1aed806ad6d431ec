//! Events for `tracing`, each with its rank.
//!
//! Every event goes to the program's subscriber, if it has one. `POLYRAIL_LOG` prints through a second subscriber that
//! is the default only while it takes one event, so the program can install its own at any time.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{PoisonError, RwLock};

pub use tracing;
use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Level};

static PRINTER: RwLock<Option<Printer>> = RwLock::new(None);
static PROCESS_RANK: AtomicUsize = AtomicUsize::new(0);
thread_local!(static THREAD_RANK: Cell<Option<usize>> = const { Cell::new(None) });

/// As `tracing::event!`, with the level's bare name first, as in `log!(WARN, peer, "it is slow")`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($fields:tt)+) => {{
        use $crate::logging::tracing::{Level, dispatcher, enabled, event};
        // The subscriber is the program's code, and may run under the engine's lock. The panic hook reports its panic.
        let has_subscriber = $crate::unwind::catch_panic(|| {
            event!(Level::$level, rank = $crate::logging::rank(), $($fields)+);
            enabled!(Level::$level)
        });
        if let Some(printer) = $crate::logging::get_printer(Level::$level, has_subscriber == Ok(true)) {
            dispatcher::with_default(&printer, || event!(Level::$level, rank = $crate::logging::rank(), $($fields)+));
        }
    }};
}

/// The subscriber that prints on stderr.
#[derive(Clone, Debug)]
pub struct Printer {
    /// Where the events go.
    pub dispatch: Dispatch,
    /// The least severe events that it prints.
    pub level: LevelFilter,
    /// True if nobody has set `POLYRAIL_LOG`. It then prints only what the program's subscriber does not accept.
    pub is_fallback: bool,
}

/// Sends the process's events to `printer` as well. A fallback does not replace an earlier printer.
pub fn set_printer(printer: Printer) {
    let mut current = PRINTER.write().unwrap_or_else(PoisonError::into_inner);
    if current.is_none() || !printer.is_fallback {
        *current = Some(printer);
    }
}

/// Where an event of `level` is printed, if it is. `has_subscriber` says whether the program's subscriber accepts it.
pub fn get_printer(level: Level, has_subscriber: bool) -> Option<Dispatch> {
    let printer = PRINTER.read().unwrap_or_else(PoisonError::into_inner);
    let printer = printer.as_ref().filter(|printer| level <= printer.level && !(printer.is_fallback && has_subscriber));
    printer.map(|printer| printer.dispatch.clone())
}

/// Names the rank of this thread, and of the threads that have not named their own.
pub fn set_rank(rank: usize) {
    THREAD_RANK.set(Some(rank));
    PROCESS_RANK.store(rank, Ordering::Relaxed);
}

/// The rank that this thread's events belong to.
pub fn rank() -> usize {
    THREAD_RANK.get().unwrap_or_else(|| PROCESS_RANK.load(Ordering::Relaxed))
}
