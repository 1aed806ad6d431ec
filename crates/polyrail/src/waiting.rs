//! What all blocking calls share. One that borrows returns only once the engine has let go of the memory.

use std::task::Waker;
use std::time::Duration;

use polyrail_engine::{OpId, Outcome, Posted};
use polyrail_progress::Ran;

use crate::Comm;
use crate::engine::{Core, deadline};

impl Comm {
    /// Posts an operation on borrowed memory, and returns only once that is free.
    #[inline(always)]
    pub(crate) fn run_borrowing(&self, timeout: Option<Duration>, post: impl FnOnce(&mut Core) -> Posted) -> Ran {
        let ran = self.driver().run(timeout, post);
        if let Ran::Ended(outcome) = &ran {
            keep_waiting_if_retained(outcome);
        }
        ran
    }

    /// Holds back a sender that is ahead of its rail, and gets the message out before the sender computes or dies.
    #[cold]
    pub(crate) fn wait_for_rail(&self, peer: usize, timeout: Option<Duration>) {
        let mut mark = None;
        self.driver().wait(deadline(timeout), |core, waker| {
            let mark = *mark.get_or_insert_with(|| core.mark(peer));
            or_watch(core.has_sent(peer, mark).then_some(()), core, waker)
        });
    }

    /// Posts an operation on borrowed memory, and returns only once that is free. `None` if it ended at once.
    ///
    /// After `timeout` the operation is cancelled, unless it has matched.
    #[inline(always)]
    pub(crate) fn run(&self, timeout: Option<Duration>, post: impl FnOnce(&mut Core) -> Posted) -> Option<Outcome> {
        self.run_borrowing(timeout, post).outcome()
    }

    #[inline(never)]
    pub(crate) fn wait_for(&self, op: OpId) -> Outcome {
        self.driver().run(None, |_| Posted::Op(op)).outcome().expect("an operation has an outcome")
    }

    /// Blocks, with no deadline, until `check` gives a value.
    #[inline(always)]
    pub(crate) fn until<T>(&self, check: impl FnMut(&mut Core, Option<&Waker>) -> Option<T>) -> T {
        self.driver().wait(None, check).expect("only a deadline ends a wait without a value")
    }
}

/// Passes `value` on, and if there is none asks for the waker to be woken by any change.
#[inline]
pub(crate) fn or_watch<T>(value: Option<T>, core: &mut Core, waker: Option<&Waker>) -> Option<T> {
    if let (None, Some(waker)) = (&value, waker) {
        core.wake_on_change(waker);
    }
    value
}

/// A call that borrows must not return while a rail may touch the memory.
#[inline(always)]
pub(crate) fn keep_waiting_if_retained(outcome: &Outcome) {
    if outcome.retained {
        wait_for_good();
    }
}

#[cold]
pub(crate) fn wait_for_good() -> ! {
    polyrail_link::log!(
        ERROR,
        "a rail could not prove that it has let go of a borrowed buffer, so this call cannot return"
    );
    loop {
        std::thread::park();
    }
}
