//! Measures `POLYRAIL_START_TIMEOUT` in running time, so that a job may be suspended while it starts.
//!
//! Linux has no clock that stops with the process. So each wait is short and announced, and time beyond the announced
//! length is not counted.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The usual limit of one wait, and so the most that one suspension counts.
const WAIT_LIMIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct RunningClock {
    elapsed: Duration,
    wait_start: Instant,
    wait_limit: Duration,
}

thread_local! {
    static CLOCK: Cell<RunningClock> =
        Cell::new(RunningClock { elapsed: Duration::ZERO, wait_start: Instant::now(), wait_limit: Duration::ZERO });
}

/// Returns this thread's running time, and announces a wait of up to `wait_limit`.
fn advance_clock(wait_limit: Duration) -> Duration {
    let (clock, now) = (CLOCK.get(), Instant::now());
    let elapsed = clock.elapsed + (now - clock.wait_start).min(clock.wait_limit);
    CLOCK.set(RunningClock { elapsed, wait_start: now, wait_limit });
    elapsed
}

/// A deadline that does not approach while the process is stopped or frozen. Use it on the thread that created it.
#[derive(Clone, Copy, Debug)]
pub struct StartDeadline(Duration);

impl StartDeadline {
    /// The deadline after `timeout` of running time.
    pub fn after(timeout: Duration) -> Self {
        Self(advance_clock(WAIT_LIMIT).saturating_add(timeout))
    }

    /// Returns how long the caller may block before it calls this again, or `None` once the deadline has passed.
    pub fn begin_wait(self) -> Option<Duration> {
        self.begin_wait_up_to(WAIT_LIMIT)
    }

    /// As [`begin_wait`](Self::begin_wait), for a wait of up to `limit` that cannot be resumed.
    pub fn begin_wait_up_to(self, limit: Duration) -> Option<Duration> {
        Some(self.0.saturating_sub(advance_clock(limit)).min(limit)).filter(|limit| !limit.is_zero())
    }
}
