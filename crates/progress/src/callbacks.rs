//! Running the program's callbacks: one at a time, in order, and outside the lock.

use polyrail_engine::Core;
use polyrail_link::settings::Progress;
use polyrail_link::unwind::catch_panic;
use polyrail_link::{Link, ReleaseExcess};

use crate::Driver;
use crate::driver::{Inner, Locked};
use crate::platform::thread_token;

impl<L: Link> Inner<L> {
    /// Whether callbacks are due that no thread is running.
    #[inline(always)]
    pub(crate) fn has_callbacks(&mut self) -> bool {
        !self.core.due().is_empty() && self.calling == 0
    }

    /// Whether every callback that was due has returned, but for the one that asks.
    pub(crate) fn callbacks_are_done(&mut self) -> bool {
        self.calling == thread_token() || (self.calling == 0 && self.core.due().is_empty())
    }
}

impl<L: Link> Driver<L> {
    /// Like [`with`](Self::with), for an action that may make a callback due. After shutdown it runs here, since
    /// nothing else would run it.
    #[inline]
    pub fn hand_over(&self, action: impl FnOnce(&mut Core<L>)) {
        let mut inner = self.lock();
        action(&mut inner.core);
        if inner.down && inner.has_callbacks() {
            inner = self.run_callbacks(inner);
        }
        self.release(inner);
    }

    /// Runs the callbacks that are due, unless they are the dedicated thread's, and unlocks.
    #[inline(always)]
    pub(crate) fn finish_call<'a>(&'a self, mut inner: Locked<'a, L>) {
        if inner.has_callbacks() && inner.mode != Progress::Dedicated {
            inner = self.run_callbacks(inner);
        }
        self.release(inner);
    }

    /// Runs those that are due now. What becomes due meanwhile is left for the next poll, unless none will come.
    #[inline(never)]
    pub(crate) fn run_callbacks<'a>(&'a self, mut inner: Locked<'a, L>) -> Locked<'a, L> {
        inner = self.run_batch(inner);
        while inner.down && inner.has_callbacks() {
            inner = self.run_batch(inner);
        }
        inner
    }

    fn run_batch<'a>(&'a self, mut inner: Locked<'a, L>) -> Locked<'a, L> {
        let mut batch = std::mem::take(&mut inner.spare_batch);
        std::mem::swap(&mut batch, inner.core.due());
        inner.calling = thread_token();
        self.release(inner);
        for (callback, outcome) in batch.drain(..) {
            if let Err(cause) = catch_panic(|| callback(outcome)) {
                polyrail_link::log!(ERROR, cause, "a callback panicked; the others still run");
            }
        }
        batch.release_excess();
        let mut inner = self.lock();
        (inner.calling, inner.spare_batch) = (0, batch);
        inner.core.announce_change();
        inner
    }
}
