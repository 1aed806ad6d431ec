//! Non-blocking operations on borrowed memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use polyrail_engine::{OpId, Outcome};
use polyrail_link::{Error, ErrorKind, ReleaseExcess, Result};

use crate::buffer::PostedBuffer;
use crate::engine::deadline;
use crate::request::{Progress, complete};
use crate::waiting::keep_waiting_if_retained;
use crate::{Comm, Completion, Destination, Failure, Neighbour, RecvBuffer, Source};

/// Marks a [`Destination`] or [`Source`] that is in no [`Scope`], and whose requests own their buffers.
#[derive(Clone, Copy, Debug)]
pub struct Unscoped;

/// Operations that borrow their buffers, and that all end before [`Comm::scope`] returns.
pub struct Scope<'scope, 'env: 'scope> {
    pub(crate) comm: &'env Comm,
    ledger: RefCell<Ledger>,
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// Holds the buffer of a dropped request, and tells it how its operation ended.
type Keeper<'a> = Box<dyn FnOnce(Outcome) + 'a>;

/// An operation whose outcome has not been taken, and whether it is a receive.
type Slot = Option<(OpId, bool)>;

thread_local! {
    /// The empty vectors of this thread's last scope, so that the next allocates nothing.
    static SPARE: Cell<(Vec<Slot>, Vec<u32>)> = const { Cell::new((Vec::new(), Vec::new())) };
}

struct Ledger {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// By slot, the buffers of dropped requests that own something or count what arrives.
    kept: BTreeMap<u32, Keeper<'static>>,
    /// The first error of a dropped request.
    error: Option<Error>,
}

impl Ledger {
    fn new() -> Self {
        let (slots, free) = SPARE.try_with(Cell::take).unwrap_or_default();
        Self { slots, free, kept: BTreeMap::new(), error: None }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.slots.clear();
        self.free.clear();
        self.slots.release_excess();
        self.free.release_excess();
        // It fails only while the thread ends.
        let _ = SPARE.try_with(|spare| spare.set((std::mem::take(&mut self.slots), std::mem::take(&mut self.free))));
    }
}

impl Comm {
    /// Runs `body`, which may start operations on borrowed memory, and then waits for all of them.
    ///
    /// If `body` or an operation fails, or `body` panics, the receives that have not matched are cancelled. Sends
    /// that have not matched are copied, and are delivered later like those of dropped requests. The first error is
    /// returned.
    ///
    /// ```
    /// polyrail::testing::ranks(2, |world| {
    ///     let (mine, mut theirs) = ([world.rank(); 4], [0; 4]);
    ///     let other = 1 - world.rank();
    ///     world.scope(|scope| {
    ///         scope.from(other).start(&mut theirs);
    ///         scope.to(other).start(&mine);
    ///         Ok(())
    ///     })
    ///     .unwrap();
    ///     assert_eq!(theirs, [other; 4]);
    /// });
    /// ```
    #[inline]
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let scope = Scope { comm: self, ledger: RefCell::new(Ledger::new()), lifetimes: PhantomData };
        let result = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let ended = scope.end(matches!(result, Ok(Ok(_))));
        result.unwrap_or_else(|panic| resume_unwind(panic)).and_then(|value| ended.map(|()| value))
    }
}

impl<'scope, 'env> Scope<'scope, 'env> {
    /// Begins a send, as [`Comm::to`] does.
    #[inline]
    pub fn to(&'scope self, rank: impl Neighbour) -> Destination<'env, &'scope Self> {
        self.comm.to(rank).within(self)
    }

    /// Begins a receive, as [`Comm::from`] does.
    #[inline]
    pub fn from(&'scope self, rank: impl Neighbour) -> Source<'env, &'scope Self> {
        self.comm.from(rank).within(self)
    }

    /// Begins a receive, as [`Comm::from_any`] does.
    #[inline]
    pub fn from_any(&'scope self) -> Source<'env, &'scope Self> {
        self.comm.from_any().within(self)
    }

    #[inline]
    pub(crate) fn check_job(&self, comm: &Comm) {
        assert!(comm.engine().id == self.comm.engine().id, "a scope takes the operations of its own job");
    }

    #[inline(always)]
    pub(crate) fn track<B: 'scope>(
        &'scope self,
        comm: &'scope Comm,
        buffer: PostedBuffer<B>,
        progress: Progress<B>,
        receives: bool,
    ) -> ScopedRequest<'scope, B> {
        let mut slot = 0;
        if let Progress::Pending(op, _) = progress {
            let mut ledger = self.ledger.borrow_mut();
            if let Some(free) = ledger.free.pop() {
                (slot, ledger.slots[free as usize]) = (free, Some((op, receives)));
            } else {
                slot = ledger.slots.len() as u32;
                ledger.slots.push(Some((op, receives)));
            }
        }
        ScopedRequest { comm, ledger: &self.ledger, slot, counts: false, started: Some((buffer, progress)) }
    }

    /// Waits until all operations have ended. Returns false at the timeout, or if asked as soon as one has failed.
    ///
    /// With `reap`, which needs all requests to be gone, it takes plain successes as it goes.
    fn wait_for_all(&self, stop_at_failure: bool, reap: bool, timeout: Option<Duration>) -> bool {
        let Ledger { slots, kept, .. } = &mut *self.ledger.borrow_mut();
        let (slots, reap) = (&mut slots[..], reap && kept.is_empty());
        let (mut ended, mut failures, mut registered_waker) = (0, 0, None);
        let all_ended = self.comm.driver().wait(deadline(timeout), |core, waker| {
            let news = stop_at_failure && std::mem::replace(&mut failures, core.failures()) != failures;
            if news && slots.iter().flatten().any(|&(op, _)| core.has_failed(op)) {
                return Some(false);
            }
            let has_ended = |slot: &mut Slot| match *slot {
                Some((op, _)) if reap && core.reap(op).is_some() => slot.take().is_some(),
                Some((op, _)) => core.is_done(op),
                None => true,
            };
            ended += slots[ended..].iter_mut().map(has_ended).take_while(|&ended| ended).count();
            // Each operation wakes its waker once, so one registration lasts for the whole wait.
            if let Some(waker) = waker.filter(|waker| registered_waker.replace(waker.data()) != Some(waker.data())) {
                slots[ended..].iter().flatten().for_each(|&(op, _)| core.wake_on(op, waker));
            }
            (ended == slots.len()).then_some(true)
        });
        all_ended == Some(true)
    }

    /// Waits until all operations have ended, one has failed, or the time is up.
    pub(crate) fn succeeds(&self, timeout: Option<Duration>) -> bool {
        self.is_clean() && self.wait_for_all(true, false, timeout)
    }

    fn is_clean(&self) -> bool {
        self.ledger.borrow().error.is_none()
    }

    /// Frees the borrowed memory of every send and receive that has not matched.
    fn end_unmatched(&self) {
        let ledger = self.ledger.borrow();
        self.comm.driver().with(|core| {
            for &(op, is_receive) in ledger.slots.iter().flatten() {
                if is_receive { core.cancel(op, ErrorKind::Cancelled.into()) } else { core.buffer_send(op) }
            }
        });
    }

    fn end(&self, body_succeeded: bool) -> Result<()> {
        if !(body_succeeded && self.is_clean() && self.wait_for_all(true, true, None)) {
            self.end_unmatched();
            self.wait_for_all(false, true, None);
        }
        let Ledger { slots, error, kept, .. } = &mut *self.ledger.borrow_mut();
        if slots.iter().all(Option::is_none) {
            return error.take().map_or(Ok(()), Err);
        }
        let (mut retained, mut keepers) = (None, Vec::new());
        self.comm.driver().with(|core| {
            for (slot, op) in (0..).zip(&*slots).filter_map(|(slot, entry)| Some((slot, entry.as_ref()?.0))) {
                if !body_succeeded || error.is_some() {
                    core.restore_failure_report(op);
                }
                let Some(outcome) = core.take(op) else { continue };
                // A cancellation is only the consequence of the error that matters.
                if let (Err(new), true) = (&outcome.result, error.is_none())
                    && *new.kind() != ErrorKind::Cancelled
                {
                    *error = Some(new.clone());
                }
                if outcome.retained {
                    retained = Some(outcome);
                } else {
                    keepers.extend(kept.remove(&slot).map(|keeper| (keeper, outcome)));
                }
            }
        });
        retained.iter().for_each(keep_waiting_if_retained);
        keepers.into_iter().for_each(|(keeper, outcome)| keeper(outcome));
        error.take().map_or(Ok(()), Err)
    }
}

/// An operation under way in a [`Scope`], which gives its borrow back when it has ended.
///
/// Dropping it changes nothing: the scope waits for the operation, and returns its error.
pub struct ScopedRequest<'scope, B: 'scope> {
    comm: &'scope Comm,
    ledger: &'scope RefCell<Ledger>,
    slot: u32,
    counts: bool,
    started: Option<(PostedBuffer<B>, Progress<B>)>,
}

impl<B: RecvBuffer> ScopedRequest<'_, B> {
    /// Makes sure that the buffer learns what has arrived, even if the request is dropped.
    #[inline(always)]
    pub(crate) fn counting(mut self) -> Self {
        self.counts = B::COUNTS;
        self
    }
}

impl<B> ScopedRequest<'_, B> {
    fn op(&self) -> Option<OpId> {
        if let Some((_, Progress::Pending(op, _))) = self.started { Some(op) } else { None }
    }

    /// Blocks until the operation has ended.
    #[inline(always)]
    pub fn wait(mut self) -> Completion<B> {
        let (buffer, progress) = self.started.take().expect("only `wait` and `drop` take the buffer");
        match progress {
            Progress::Done(status) => Ok((buffer.into_inner(), status)),
            Progress::Held(status) => {
                self.comm.driver().with(|core| core.flush());
                Ok((buffer.into_inner(), status))
            }
            Progress::Failed(error) => Err(Failure::new(error, buffer.into_inner())),
            Progress::Pending(op, finish) => complete(buffer, self.comm, finish, self.take_outcome(op)),
        }
    }

    #[inline(always)]
    fn take_outcome(&self, op: OpId) -> Outcome {
        let outcome = self.comm.wait_for(op);
        keep_waiting_if_retained(&outcome);
        let mut ledger = self.ledger.borrow_mut();
        ledger.slots[self.slot as usize] = None;
        ledger.free.push(self.slot);
        outcome
    }

    /// The error that the operation has ended with, if it has.
    pub(crate) fn get_error(&self) -> Option<Error> {
        self.op().and_then(|op| self.comm.driver().with(|core| core.get_error(op).cloned()))
    }

    /// Undoes a receive: it is cancelled, or else a copy of its message returns to the queue.
    pub(crate) fn undo(mut self) {
        let Some(op) = self.op() else { return };
        self.cancel();
        self.wait_timeout(Duration::MAX);
        self.comm.driver().with(|core| {
            core.return_copy(op);
            core.restore_failure_report(op);
        });
        self.take_outcome(op);
        drop(self.started.take().map(|(buffer, _)| buffer.into_inner()));
    }

    /// As [`Request::wait_timeout`](crate::Request::wait_timeout).
    pub fn wait_timeout(&mut self, timeout: Duration) -> bool {
        self.comm.ends_within(self.op(), timeout)
    }

    /// As [`Request::test`](crate::Request::test).
    pub fn test(&mut self) -> bool {
        self.comm.has_ended(self.op())
    }

    /// As [`Request::cancel`](crate::Request::cancel). The scope does not count a cancellation as an error.
    pub fn cancel(&mut self) {
        self.cancel_with(ErrorKind::Cancelled);
    }

    pub(crate) fn cancel_with(&mut self, cause: ErrorKind) {
        if let Some(op) = self.op() {
            self.comm.driver().with(|core| core.cancel(op, cause.into()));
        }
    }
}

impl<B> Drop for ScopedRequest<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        let is_plain = !self.counts && !std::mem::needs_drop::<B>();
        match &self.started {
            None => {}
            Some((_, Progress::Done(_) | Progress::Held(_))) if !std::mem::needs_drop::<B>() => {}
            Some((_, Progress::Pending(..))) if is_plain => {}
            _ => self.leave_to_scope(),
        }
    }
}

impl<B> ScopedRequest<'_, B> {
    #[inline(never)]
    fn leave_to_scope(&mut self) {
        match self.started.take() {
            Some((buffer, Progress::Pending(_, finish))) => {
                let comm = self.comm;
                let keeper: Keeper<'_> = Box::new(move |outcome| _ = complete(buffer, comm, finish, outcome));
                // SAFETY: the ledger is dropped before `scope` returns, while all that the buffer borrows still lives.
                let keeper = unsafe { std::mem::transmute::<Keeper<'_>, Keeper<'static>>(keeper) };
                self.ledger.borrow_mut().kept.insert(self.slot, keeper);
            }
            Some((buffer, progress)) => {
                if let Progress::Failed(error) = progress {
                    self.ledger.borrow_mut().error.get_or_insert(error);
                }
                drop(buffer.into_inner());
            }
            None => {}
        }
    }
}
