//! Periodic checks that end the waits which no other rank will ever end. Whoever is about to idle runs them.

use std::time::{Duration, Instant};

use polyrail_link::{Link, Nap};
use rustix::time::{ClockId, clock_gettime};

use crate::driver::Inner;
use crate::platform::thread_token;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// An any-source receive whose peers have all gone can still match a send from this rank to itself. It fails once the
/// process has been idle for this long, which shows that no thread is working towards such a send.
const IDLE_PERIOD: Duration = Duration::from_secs(1);
/// The process is idle while its other threads together use less than this fraction of a core.
const IDLE_CPU_DIVISOR: u32 = 10;

pub(crate) struct LivenessChecks {
    next_check: Instant,
    period: Option<IdlePeriod>,
}

/// The start of a period in which the same receives have had no sender.
struct IdlePeriod {
    newest_wait: u64,
    /// The thread that is checking, whose own polling does not count.
    thread: usize,
    start: Instant,
    other_threads_cpu_time: Duration,
}

impl LivenessChecks {
    pub(crate) fn new() -> Self {
        Self { next_check: Instant::now(), period: None }
    }
}

fn get_other_threads_cpu_time() -> Duration {
    let read_clock = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default();
    read_clock(ClockId::ProcessCPUTime).saturating_sub(read_clock(ClockId::ThreadCPUTime))
}

impl<L: Link> Inner<L> {
    /// Runs the checks that are due, and the stall report. Returns whether a wait may have ended.
    #[inline]
    pub(crate) fn run_idle_checks(&mut self, now: Instant) -> bool {
        self.watch_for_stall(now);
        now >= self.liveness.next_check && self.check_liveness(now)
    }

    /// The longest sleep that misses no check.
    pub(crate) fn get_idle_nap(&self, now: Instant) -> Nap {
        let nap = self.stall.nap(now);
        if self.core.has_numbered_calls() || self.core.may_have_senderless_waits() {
            return nap.min(Nap::AtMost(self.liveness.next_check.saturating_duration_since(now)));
        }
        nap
    }

    #[cold]
    fn check_liveness(&mut self, now: Instant) -> bool {
        self.liveness.next_check = now + CHECK_INTERVAL;
        if self.core.has_numbered_calls() {
            self.core.check_stalled_calls();
        }
        let previous = self.liveness.period.take();
        let Some(newest_wait) =
            self.core.may_have_senderless_waits().then(|| self.core.find_senderless_wait()).flatten()
        else {
            return false;
        };
        let (thread, cpu_time) = (thread_token(), get_other_threads_cpu_time());
        let is_still_idle = |period: &IdlePeriod| {
            (period.newest_wait, period.thread) == (newest_wait, thread)
                && cpu_time.saturating_sub(period.other_threads_cpu_time) < IDLE_PERIOD / IDLE_CPU_DIVISOR
        };
        let restarted = IdlePeriod { newest_wait, thread, start: now, other_threads_cpu_time: cpu_time };
        let period = previous.filter(is_still_idle).unwrap_or(restarted);
        if now.saturating_duration_since(period.start) < IDLE_PERIOD {
            self.liveness.period = Some(period);
            return false;
        }
        self.core.fail_senderless_waits();
        true
    }
}
