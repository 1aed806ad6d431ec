//! Access that has been asked for, and access that has been granted.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use polyrail_data::{StepId, Use};
use polyrail_link::{ErrorKind, Result, Span};
use polyrail_progress::Waiter;

use super::store::{Activity, Spans, Store};
use super::user_code::poll_with_waker;
use super::work::Body;
use super::{Flow, Loan};
use crate::engine::Core;

/// A step that the program waits for, whatever its types.
pub(super) struct Claim {
    /// `None` once it has been passed on.
    flow: Option<Flow>,
    step: StepId,
    waiter: Waiter,
}

impl Claim {
    pub(super) fn new(flow: &Flow, step: StepId) -> Self {
        Self { flow: Some(flow.clone()), step, waiter: Waiter::default() }
    }

    pub(super) fn local(flow: &Flow, uses: &[Use]) -> Result<Self> {
        Ok(Self::new(flow, flow.with(|store, _| store.ledger.access(flow.space(), uses))?))
    }

    fn check(step: StepId) -> impl FnMut(&mut Core, &mut Option<Waker>) -> Option<Result<Spans>> {
        move |core, waker| Store::enter(core, |store, core| store.collect(core, step, waker))
    }

    fn take_flow(&mut self) -> Flow {
        let flow = self.flow.take().expect("access is granted only once");
        flow.comm().driver().leave(&mut self.waiter);
        flow
    }

    pub(super) fn wait(mut self) -> Result<Grant> {
        let flow = self.take_flow();
        let spans = flow.comm().until(|core, waker| Self::check(self.step)(core, &mut waker.cloned()));
        spans.map(|spans| Grant::new(flow, self.step, spans))
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Grant>> {
        let driver = self.flow.as_ref().expect("access is granted only once").comm().driver();
        let spans = ready!(poll_with_waker(driver, &mut self.waiter, context, Self::check(self.step)));
        let flow = self.take_flow();
        Poll::Ready(spans.map(|spans| Grant::new(flow, self.step, spans)))
    }

    fn pass_on(&mut self, activity: impl FnOnce(Flow) -> Activity) {
        let flow = self.take_flow();
        let activity = activity(flow.clone());
        flow.with(|store, core| store.assign(core, self.step, activity));
    }

    fn run(mut self, body: Body) {
        self.pass_on(|flow| Activity::Run(flow, body));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.flow.is_some() {
            self.pass_on(|_| Activity::Abandoned);
        }
    }
}

/// A step whose handles the program has.
pub(super) struct Grant {
    /// `None` once it has ended.
    flow: Option<Flow>,
    step: StepId,
    spans: Spans,
}

impl Grant {
    pub(super) fn new(flow: Flow, step: StepId, spans: Spans) -> Self {
        Self { flow: Some(flow), step, spans }
    }

    /// Ends the step, but keeps the turn on its only handle.
    pub(super) fn into_hold(mut self) -> Span {
        self.flow.take().into_iter().for_each(|flow| flow.with(|store, core| store.keep_turn(core, self.step)));
        self.spans[0]
    }

    fn end(&mut self, result: Result<()>) {
        if let Some(flow) = self.flow.take() {
            flow.with(|store, core| store.end_access(core, self.step, result));
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let panicked = || ErrorKind::Panicked("a thread panicked while it had the data".into()).into();
        self.end(if std::thread::panicking() { Err(panicked()) } else { Ok(()) });
    }
}

/// A place in the order of some handles. [`wait`](Self::wait) for it, `.await` it, [`run`](Self::run) a closure on
/// it, or [`detach`](Self::detach) it. It fails if a value is poisoned, or is not on this rank.
///
/// # Dropping it
///
/// The place is given up. A task that is dropped has failed, and poisons what it should have written.
#[must_use = "a task that is dropped fails"]
pub struct Pending<L> {
    pub(super) claim: Claim,
    pub(super) loan: L,
}

impl<L: Loan> Pending<L> {
    /// Blocks until the data is ready.
    pub fn wait(self) -> Result<Granted<L>> {
        self.claim.wait().map(|grant| Granted { grant, loan: self.loan })
    }

    /// Gives `body` to the flow's [executor](Flow::executor) when the data is ready. If it panics, or its inputs are
    /// poisoned, what it writes is poisoned and [`Flow::wait_all`] says why.
    pub fn run(self, body: impl for<'a> FnOnce(L::Data<'a>) + Send + 'static) {
        self.try_run(|data| {
            body(data);
            Ok(())
        });
    }

    /// The same for a body that can fail.
    pub fn try_run(self, body: impl for<'a> FnOnce(L::Data<'a>) -> Result<()> + Send + 'static) {
        let Self { claim, loan } = self;
        // SAFETY: the work passes the spans of this step, which ends only when the body has returned.
        claim.run(Box::new(move |mut spans| body(unsafe { loan.bind(&mut spans) })));
    }

    /// Calls `callback` once, as the engine calls [others](crate::Request::detach), when the data is ready or has
    /// failed.
    pub fn detach(self, callback: impl FnOnce(Result<Granted<L>>) + Send + 'static) {
        let Self { mut claim, loan } = self;
        let callback = Box::new(move |grant: Result<Grant>| callback(grant.map(|grant| Granted { grant, loan })));
        claim.pass_on(|flow| Activity::Call(flow, callback));
    }
}

// Nothing points into it.
impl<L> Unpin for Pending<L> {}

impl<L: Loan> Future for Pending<L> {
    type Output = Result<Granted<L>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.claim.poll(context).map_ok(|grant| Granted { grant, loan: self.loan.clone() })
    }
}

/// The data of some handles, until this is dropped. Dropped in a panic, it poisons what it could write.
pub struct Granted<L> {
    grant: Grant,
    loan: L,
}

impl<L: Loan> Granted<L> {
    /// The data.
    pub fn get(&mut self) -> L::Data<'_> {
        // SAFETY: these are the step's spans, and it lasts for as long as `self` is borrowed.
        unsafe { self.loan.bind(&mut &self.grant.spans[..]) }
    }

    /// Gives the data back, and poisons what it could write.
    pub fn fail(mut self, error: crate::Error) {
        self.grant.end(Err(error));
    }
}

impl<L> fmt::Debug for Pending<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl<L> fmt::Debug for Granted<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Granted").finish_non_exhaustive()
    }
}
