//! A layer whose state lives under the engine's lock, so that it needs no lock of its own.

use std::any::Any;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use polyrail_link::{Link, Nap, ReleaseExcess};

use crate::op::Notify;
use crate::relay::Announcement;
use crate::{Core, OpId, Outcome, Pattern};

/// Like a [`Task`](crate::Task) that never ends, that callers can reach, and that learns which operations have ended.
/// An engine has at most one.
pub trait Service<L>: Send {
    /// Itself.
    fn as_any(&mut self) -> &mut dyn Any;
    /// Takes the [reports](Core::next_report). It may be advanced early.
    fn advance(&mut self, core: &mut Core<L>);
    /// The rank is idle and about to sleep. Returns how long it may, or `Busy` if this call has posted anything.
    fn prepare_sleep(&mut self, core: &mut Core<L>) -> Nap;
    /// The engine is about to refuse new operations.
    fn close(&mut self, core: &mut Core<L>);
    /// The sends that it has saved, for the statistics.
    fn cache_hits(&self) -> u64 {
        0
    }
}

/// What the engine keeps for its service.
#[derive(Default)]
pub(crate) struct Desk {
    /// The operations that have ended, with their cookies.
    pub(crate) reports: VecDeque<(OpId, u32)>,
    /// Multicasts that came just behind their headers. The service may be about to post their receives.
    pub(crate) undecided: Vec<(Pattern, Announcement)>,
    /// Whether it has asked to be advanced.
    reminder: bool,
    pub(crate) busy: bool,
    installed: bool,
    is_program_blocked: bool,
}

impl Desk {
    #[inline(always)]
    fn is_due(&self) -> bool {
        self.reminder || !self.reports.is_empty() || !self.undecided.is_empty()
    }
}

impl<L: Link> Core<L> {
    /// Installs the service, unless there is one.
    pub fn install<S: Service<L> + 'static>(&mut self, make: impl FnOnce() -> S) {
        if !std::mem::replace(&mut self.state.desk.installed, true) {
            self.service = Some(Box::new(make()));
        }
    }

    /// Uses the service. Panics unless an `S` is installed and not in use.
    #[inline(always)]
    pub fn serve<S: Service<L> + 'static, T>(&mut self, action: impl FnOnce(&mut S, &mut Self) -> T) -> T {
        let serve = |service: &mut dyn Service<L>, core: &mut Self| {
            action(service.as_any().downcast_mut().expect("an engine has one service"), core)
        };
        self.lend_service(serve).expect("the service is installed, and has not panicked")
    }

    #[inline(always)]
    fn lend_service<T>(&mut self, action: impl FnOnce(&mut dyn Service<L>, &mut Self) -> T) -> Option<T> {
        // A panic must not free the memory that its operations have.
        let mut service = ManuallyDrop::new(self.service.take()?);
        let result = action(&mut **service, self);
        self.service = Some(ManuallyDrop::into_inner(service));
        self.state.unsettled |= self.state.desk.is_due();
        Some(result)
    }

    #[inline]
    pub(crate) fn run_service(&mut self) {
        if self.state.desk.is_due() && (self.service.is_some() || !self.state.desk.installed) {
            self.state.desk.reminder = false;
            let in_task = std::mem::replace(&mut self.in_task, true);
            self.lend_service(|service, core| service.advance(core));
            self.in_task = in_task;
            self.state.decide_on_payloads();
            self.state.desk.reports.release_excess();
            self.state.desk.undecided.release_excess();
            self.state.unsettled |= !in_task && !self.state.runnable.is_empty();
        }
    }

    pub(crate) fn prepare_service_for_sleep(&mut self) -> Nap {
        self.lend_service(|service, core| service.prepare_sleep(core)).unwrap_or(Nap::UntilWoken)
    }

    pub(crate) fn close_service(&mut self) {
        if self.is_open() {
            self.lend_service(|service, core| service.close(core));
        }
    }

    /// Reports to the service, with `cookie`, when `op` has ended.
    #[inline]
    pub fn report(&mut self, op: OpId, cookie: u32) {
        self.set_notify(op, Notify::Service(cookie));
    }

    /// The cookie and the outcome of the oldest operation that has been reported.
    #[inline]
    pub fn next_report(&mut self) -> Option<(u32, Outcome)> {
        let (op, cookie) = self.state.desk.reports.pop_front()?;
        Some((cookie, self.take(op)?))
    }

    /// Advances the service at the next poll, at the latest.
    #[inline]
    pub fn remind_service(&mut self) {
        self.state.desk.reminder = true;
    }

    /// Says whether a thread or a future of the program is blocked, for [`Service::prepare_sleep`].
    #[inline]
    pub fn set_program_blocked(&mut self, is_blocked: bool) {
        self.state.desk.is_program_blocked = is_blocked;
    }

    /// Whether a thread or a future of the program is blocked.
    pub fn is_program_blocked(&self) -> bool {
        self.state.desk.is_program_blocked
    }

    /// Says whether the service has work that waiting for outstanding operations, and shutdown, must cover.
    #[inline]
    pub fn set_service_busy(&mut self, busy: bool) {
        self.state.desk.busy = busy;
    }
}
