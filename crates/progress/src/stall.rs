//! Noticing that a rank waits while nothing moves. Whoever is about to idle looks, so this needs no thread.

use std::io::Write;
use std::time::{Duration, Instant};

use polyrail_link::{Link, Nap};

use crate::driver::Inner;

/// The looks in one stall's time. A report comes late by at most one interval.
const LOOKS: u32 = 4;
const MIN_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct StallWatch {
    patience: Duration,
    /// `None` when it is switched off.
    next_look: Option<Instant>,
    /// The engine's mark at the last look, if somebody was waiting then.
    mark: Option<u64>,
    /// The looks since at which it was the same.
    still: u32,
    reported: bool,
    /// The futures that have been polled and have not ended.
    pub(crate) futures: usize,
}

impl StallWatch {
    pub(crate) fn new(patience: Option<Duration>) -> Self {
        let patience = patience.unwrap_or_default();
        let next_look = (!patience.is_zero()).then(Instant::now);
        Self { patience, next_look, mark: None, still: 0, reported: false, futures: 0 }
    }

    /// The longest sleep that misses no look.
    pub(crate) fn nap(&self, now: Instant) -> Nap {
        let until = |look: Instant| Nap::AtMost(look.saturating_duration_since(now).max(MIN_INTERVAL));
        self.next_look.map_or(Nap::UntilWoken, until)
    }
}

impl<L: Link> Inner<L> {
    /// Looks for a stall, if that is due. It may make wakers due.
    #[inline]
    pub(crate) fn watch_for_stall(&mut self, now: Instant) {
        if self.stall.next_look.is_some_and(|look| now >= look) {
            self.look_for_stall(now);
        }
    }

    #[cold]
    fn look_for_stall(&mut self, now: Instant) {
        let (waiting, watch) = (self.is_program_blocked(), &mut self.stall);
        watch.next_look = now.checked_add((watch.patience / LOOKS).max(MIN_INTERVAL));
        let mark = waiting.then(|| self.core.progress_mark());
        if std::mem::replace(&mut watch.mark, mark) != mark || !waiting {
            (watch.still, watch.reported) = (0, false);
            return;
        }
        watch.still = watch.still.saturating_add(1);
        self.core.flush_observer();
        if watch.still == 1 {
            self.core.renew_probes();
        } else if watch.still >= LOOKS
            && !watch.reported
            && let Some(waits) = self.core.describe_waits()
        {
            watch.reported = true;
            let (rank, time) = (self.core.rank(), watch.patience);
            let report =
                format!("polyrail: rank {rank} has made no progress for {time:?}, and keeps waiting.\n{waits}");
            // One write keeps the ranks' reports apart, and a closed stream must not end the job.
            let _ = std::io::stderr().write_all(report.as_bytes());
        }
    }
}
