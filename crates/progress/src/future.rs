//! A future's wait, under any executor.

use std::num::NonZeroU64;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use polyrail_engine::Core;
use polyrail_link::Link;
use polyrail_link::settings::Progress;

use crate::Driver;
use crate::driver::{Inner, Leader, Ticket};

/// The idle polls of the engine in one poll of a future.
const POLLS_PER_TURN: u32 = 16;
/// How long a leading future keeps its executor busy before it leaves the rails to the background thread.
const PATIENCE: Duration = Duration::from_micros(200);

/// A future's standing among the waiters. Pass it to [`Driver::leave`] if the future is dropped while it waits.
#[derive(Debug, Default)]
pub struct Waiter(Option<NonZeroU64>);

impl Waiter {
    #[inline]
    fn leave<L: Link>(&mut self, inner: &mut Inner<L>) {
        if let Some(ticket) = self.0.take().map(Ticket::Future) {
            inner.stall.futures -= 1;
            inner.remove_follower(ticket);
            if inner.leader == Leader::Future(ticket) {
                inner.leader = Leader::Nobody;
            }
            inner.pass_lead();
        }
    }
}

impl<L: Link + 'static> Driver<L> {
    /// One poll of a future that waits until `check`, as in [`wait`](Self::wait), gives a value.
    ///
    /// One future at a time leads: it polls the rails, and asks to be polled again for a little while.
    #[inline]
    pub fn poll_wait<T>(
        &self,
        waiter: &mut Waiter,
        context: &mut Context<'_>,
        mut check: impl FnMut(&mut Core<L>, Option<&Waker>) -> Option<T>,
    ) -> Poll<T> {
        let mut inner = self.lock();
        let (mut value, mut polled) = (check(&mut inner.core, None), None);
        if value.is_none() {
            inner.stall.futures += usize::from(waiter.0.is_none());
            let ticket = Ticket::Future(*waiter.0.get_or_insert_with(|| inner.next_ticket()));
            let may_lead = match (inner.mode, inner.leader) {
                (Progress::Dedicated, _) | (_, Leader::Thread) => false,
                (Progress::Automatic, Leader::Future(leader)) => leader == ticket,
                _ => true,
            };
            if may_lead {
                if std::mem::replace(&mut inner.leader, Leader::Future(ticket)) != Leader::Future(ticket) {
                    inner.idle_since = None;
                }
                self.attend();
                let core = &mut inner.core;
                polled = Some((0..if self.crowded { 1 } else { POLLS_PER_TURN }).any(|_| core.poll()));
            } else {
                inner.add_follower(ticket, context.waker());
            }
            value = check(&mut inner.core, Some(context.waker()).filter(|_| !may_lead));
        }
        inner.core.flush();
        let (mut again, mut retired) = (false, false);
        if let (None, Some(moved)) = (&value, polled) {
            let now = (!moved).then(Instant::now).filter(|&now| !inner.run_idle_checks(now));
            inner.idle_since = now.and(inner.idle_since.or(now));
            let nobody_else = inner.mode == Progress::Manual && self.descriptor.get().is_none();
            again = nobody_else
                || now.zip(inner.idle_since).is_none_or(|(now, since)| now - since < PATIENCE.min(self.spin));
            if !again {
                (inner.leader, retired) = (Leader::Nobody, true);
            }
            // A waker is also how the engine learns which receives are waited for.
            if retired || inner.core.may_have_senderless_waits() {
                value = check(&mut inner.core, Some(context.waker()));
            }
        }
        let (clone_panic, is_manual) = (inner.core.wakers().take_clone_panic(), inner.mode == Progress::Manual);
        if value.is_some() {
            waiter.leave(&mut inner);
        }
        if polled.is_some() {
            self.finish_call(inner)
        } else {
            self.release(inner)
        }
        if let (None, Some(cause)) = (&value, clone_panic) {
            panic!("cloning the waker of a polyrail future panicked: {cause}");
        }
        if let (true, true, Some(id)) = (retired, is_manual, waiter.0) {
            again = !self.sleep_without_event_loop(Ticket::Future(id), context.waker());
        } else if retired {
            self.background.summon();
        }
        if again {
            if self.crowded && polled == Some(false) {
                std::thread::yield_now();
            }
            context.waker().wake_by_ref();
        }
        value.map_or(Poll::Pending, Poll::Ready)
    }

    /// Waits until `check`, as in [`wait`](Self::wait), gives a value.
    pub async fn condition<T>(&self, mut check: impl FnMut(&mut Core<L>, Option<&Waker>) -> Option<T>) -> T {
        struct Leaving<'a, L: Link + 'static>(&'a Driver<L>, Waiter);
        impl<L: Link + 'static> Drop for Leaving<'_, L> {
            fn drop(&mut self) {
                self.0.leave(&mut self.1);
            }
        }
        let mut waiting = Leaving(self, Waiter::default());
        std::future::poll_fn(|context| self.poll_wait(&mut waiting.1, context, &mut check)).await
    }

    /// Withdraws a future that will not be polled again.
    #[inline]
    pub fn leave(&self, waiter: &mut Waiter) {
        if waiter.0.is_some() {
            let mut inner = self.lock();
            waiter.leave(&mut inner);
            self.release(inner);
        }
    }
}
