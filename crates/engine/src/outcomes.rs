//! How the layers above learn that operations have ended: by asking, a waker, a callback or a queue.

use std::collections::VecDeque;
use std::task::Waker;

use polyrail_link::{Error, ErrorKind, Link, Span};

use crate::op::{CompletionQueue, Notify, Role};
use crate::{Callback, Core, DeferredWakers, Envelope, OpId, Outcome, Pattern, QueueId};

impl<L: Link> Core<L> {
    /// Whether the operation has ended.
    #[inline]
    pub fn is_done(&self, op: OpId) -> bool {
        self.state.ops[op.0 as usize].is_done()
    }

    /// What a contiguous receive has received, if it has succeeded.
    pub fn peek(&self, op: OpId) -> Option<Span> {
        let op = Some(&self.state.ops[op.0 as usize]).filter(|op| op.is_done() && op.error.is_none())?;
        Some(op.memory.contiguous()?.part(0, op.len))
    }

    /// The error that the operation has ended with.
    pub fn get_error(&self, op: OpId) -> Option<&Error> {
        self.state.ops[op.0 as usize].error.as_ref()
    }

    /// Whether the operation has ended with an error other than its cancellation.
    pub fn has_failed(&self, op: OpId) -> bool {
        self.get_error(op).is_some_and(|error| *error.kind() != ErrorKind::Cancelled)
    }

    /// The number of operations that have failed so far.
    #[inline]
    pub fn failures(&self) -> u64 {
        self.state.failures
    }

    /// The outcome, if the operation has ended.
    #[inline(always)]
    pub fn take(&mut self, op: OpId) -> Option<Outcome> {
        match self.reap(op) {
            Some(envelope) => Some(Outcome::plain(envelope)),
            None => self.is_done(op).then(|| self.state.ops.remove(op.0)),
        }
    }

    /// The outcome, or else `None` and a promise to wake `waker` once there is one.
    #[inline(always)]
    pub fn take_or_watch(&mut self, op: OpId, waker: Option<&Waker>) -> Option<Outcome> {
        let outcome = self.take(op);
        if let (None, Some(waker)) = (&outcome, waker) {
            self.wake_on(op, waker);
        }
        outcome
    }

    /// Whether any callback or waker is due.
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.state.due.is_empty() || !self.state.wakers.is_empty()
    }

    /// A quicker [`take`](Self::take), which finds only the success of an operation on contiguous, borrowed memory.
    #[inline(always)]
    pub fn reap(&mut self, op: OpId) -> Option<Envelope> {
        self.state.ops.reap(op.0)
    }

    #[inline(always)]
    pub(crate) fn set_notify(&mut self, op: OpId, notify: Notify) {
        // Nothing may unwind while `notify` is held, or it would be stored in words and then moved whole.
        let notify = std::mem::ManuallyDrop::new(notify);
        if !matches!(self.state.ops[op.0 as usize].notify, Notify::Nobody) {
            self.state.clear_notify(op.0);
        }
        let entry = &mut self.state.ops[op.0 as usize];
        std::mem::forget(std::mem::replace(&mut entry.notify, std::mem::ManuallyDrop::into_inner(notify)));
        if entry.is_done() {
            self.state.notify(op.0);
        }
    }

    /// Wakes `waker` when the operation ends, in place of any waker before.
    pub fn wake_on(&mut self, op: OpId, waker: &Waker) {
        if !matches!(&self.state.ops[op.0 as usize].notify, Notify::Waker(known) if known.will_wake(waker)) {
            let waker = self.state.wakers.clone_waker(waker);
            self.set_notify(op, Notify::Waker(waker));
        }
    }

    /// Wakes `waker` at the next change of any kind.
    pub fn wake_on_change(&mut self, waker: &Waker) {
        if !self.state.watchers.iter().rev().take(16).any(|known| known.will_wake(waker)) {
            self.state.watchers.push(self.state.wakers.clone_waker(waker));
        }
    }

    /// Reports a change that happened outside the engine to those who wait for any.
    #[inline]
    pub fn announce_change(&mut self) {
        self.state.changed();
    }

    /// Makes `callback` due, with the outcome, when the operation ends.
    #[inline]
    pub fn detach(&mut self, op: OpId, callback: Callback) {
        self.set_notify(op, Notify::Callback(callback));
    }

    /// Makes `callback` due now, with an outcome that says nothing.
    #[inline]
    pub fn defer(&mut self, callback: Callback) {
        self.state.due.push_back((callback, Outcome::plain(Pattern::NONE.envelope(0))));
    }

    /// The callbacks that are due, oldest first. The caller runs them outside its lock.
    #[inline]
    pub fn due(&mut self) -> &mut VecDeque<(Callback, Outcome)> {
        &mut self.state.due
    }

    /// The wakers that are due. The caller wakes them outside its lock.
    #[inline]
    pub fn wakers(&mut self) -> &mut DeferredWakers {
        &mut self.state.wakers
    }

    /// A new queue of completions.
    pub fn open_queue(&mut self) -> QueueId {
        QueueId(self.state.queues.insert(CompletionQueue::default()) as u32)
    }

    /// Adds `cookie` to the queue when the operation ends.
    #[inline]
    pub fn enqueue(&mut self, op: OpId, queue: QueueId, cookie: u64) {
        self.set_notify(op, Notify::Queue(queue, cookie));
    }

    /// The cookies of the operations that have ended, oldest first.
    #[inline]
    pub fn queue(&mut self, queue: QueueId) -> &mut VecDeque<u64> {
        &mut self.state.queues[queue.0 as usize].cookies
    }

    /// Wakes `waker` when the next cookie is added to the queue, in place of any waker before.
    pub fn wake_on_queue(&mut self, queue: QueueId, waker: &Waker) {
        self.state.wakers.register(&mut self.state.queues[queue.0 as usize].waker, waker);
    }

    /// Frees a queue that no operation refers to.
    pub fn close_queue(&mut self, queue: QueueId) {
        if let Some(waker) = self.state.queues.remove(queue.0 as usize).waker {
            self.state.wakers.discard(waker);
        }
    }

    /// Ends the operation with `error` if it has not matched. A send learns which from its receiver; anything else that
    /// has begun runs to its end.
    pub fn cancel(&mut self, op: OpId, error: Error) {
        self.state.cancel(op.0, error);
        self.settle();
    }

    /// If `op` is an any-source receive that has reported a peer's failure, makes another receive report it. Call it
    /// before dropping such an error unseen.
    pub fn restore_failure_report(&mut self, op: OpId) {
        self.state.restore_failure_report(op.0);
    }

    /// Lets go of an operation whose outcome nobody will take. `release` is due once its memory is free.
    ///
    /// A receive is undone, and its message returns to the queue. Anything else runs to its end, and shutdown
    /// reports it if it fails.
    pub fn abandon(&mut self, op: OpId, release: Callback) {
        self.set_notify(op, Notify::Nobody);
        match self.state.ops[op.0 as usize].role {
            Role::Receive | Role::Standing => self.state.give_back(op.0, release),
            Role::Notice => self.state.give_back_notice(op.0, release),
            _ => self.set_notify(op, Notify::Dropped(release)),
        }
        self.settle();
    }
}
