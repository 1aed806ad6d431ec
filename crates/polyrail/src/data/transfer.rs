//! The completion of sends and receives on handles.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use polyrail_data::TicketId;
use polyrail_link::Result;
use polyrail_progress::Waiter;

use super::Flow;
use super::store::{Listener, Store};
use super::user_code::poll_with_waker;
use crate::engine::{Core, deadline};

/// This rank's part in moving some values. It completes exactly once, also if there is nothing to move, with the number
/// of bytes that this rank sent and received.
///
/// [`wait`](Self::wait) for it, `.await` it, or [`detach`](Self::detach) it.
///
/// # Dropping it
///
/// It runs to its end, and [`Flow::wait_all`] reports it if it fails.
pub struct Transfer {
    flow: Flow,
    /// `None` once its completion has been given or passed on.
    ticket: Option<TicketId>,
    waiter: Waiter,
}

const ONLY_ONCE: &str = "a transfer gives its completion only once";

fn redeem(ticket: TicketId) -> impl FnMut(&mut Core, &mut Option<Waker>) -> Option<Result<usize>> {
    move |core, waker| {
        Store::enter(core, |store, core| {
            store.ledger.await_ticket(ticket);
            store.is_complete(core, ticket, waker).then(|| store.ledger.redeem(ticket))
        })
    }
}

impl Transfer {
    #[inline]
    pub(super) fn submit(flow: &Flow, submit: impl FnOnce(&mut Store, &mut Core, TicketId) -> Result<()>) -> Self {
        let flow = flow.clone();
        let ticket = flow.with(|store, core| {
            let ticket = store.ledger.open_ticket(flow.space());
            let submitted = submit(store, core, ticket);
            store.ledger.seal(ticket, submitted);
            ticket
        });
        Self { flow, ticket: Some(ticket), waiter: Waiter::default() }
    }

    fn take(&mut self) -> TicketId {
        self.flow.comm().driver().leave(&mut self.waiter);
        self.ticket.take().expect(ONLY_ONCE)
    }

    /// Blocks until it has completed.
    pub fn wait(mut self) -> Result<usize> {
        let ticket = self.take();
        self.flow.comm().until(|core, waker| redeem(ticket)(core, &mut waker.cloned()))
    }

    /// Blocks for at most `timeout`. Returns whether it has completed. If not, it goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> bool {
        self.flow.comm().driver().wait(deadline(Some(timeout)), |core, waker| self.has_completed(core, waker)).is_some()
    }

    /// Polls once. Returns whether it has completed, so that [`wait`](Self::wait) will not block.
    pub fn test(&mut self) -> bool {
        self.flow.comm().driver().test(|core| self.has_completed(core, None)).is_some()
    }

    fn has_completed(&self, core: &mut Core, waker: Option<&Waker>) -> Option<()> {
        let is_complete =
            |ticket| Store::enter(core, |store, core| store.is_complete(core, ticket, &mut waker.cloned()));
        self.ticket.is_none_or(is_complete).then_some(())
    }

    /// Calls `callback` once, as the engine calls [others](crate::Request::detach), when it has completed. By then the
    /// transfer has let go of its handles, though a send that merged with it may still hold them.
    pub fn detach(mut self, callback: impl FnOnce(Result<usize>) + Send + 'static) {
        self.pass_on(Listener::Call(self.flow.clone(), Box::new(callback)));
    }

    fn pass_on(&mut self, listener: Listener) {
        let ticket = self.take();
        self.flow.with(|store, core| store.listen(core, ticket, listener));
    }
}

impl Future for Transfer {
    type Output = Result<usize>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<usize>> {
        let Self { flow, ticket, waiter } = self.get_mut();
        let result = ready!(poll_with_waker(flow.comm().driver(), waiter, context, redeem(ticket.expect(ONLY_ONCE))));
        *ticket = None;
        Poll::Ready(result)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.ticket.is_some() {
            self.pass_on(Listener::Gone);
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
