//! A thread's blocking wait.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use polyrail_engine::{Core, Envelope, OpId, Outcome, Posted};
use polyrail_link::settings::Progress;
use polyrail_link::{Link, Nap};

use crate::Driver;
use crate::driver::{ASLEEP_WAITER, Inner, Leader, Locked, Ticket};
use crate::sleep::Signal;

/// An idle waiter offers its core to other threads after this long.
const YIELD_AFTER: Duration = Duration::from_micros(20);
/// The same when other threads wait too. About two switches of thread, which a prompt answer then saves.
const YIELD_TO_FOLLOWERS_AFTER: Duration = Duration::from_micros(8);
/// Among more ranks than cores, a waiter yields this often before it keeps time: each switch leaves all code cold.
const TURNS_BEFORE_CLOCK: u32 = 4;

/// How [`Driver::run`] ended.
pub enum Ran {
    /// The operation succeeded as it was posted.
    Done,
    /// The same, but its bytes may still wait for room on a rail.
    Held,
    /// It succeeded on contiguous, borrowed memory.
    Moved(Envelope),
    /// In any other way.
    Ended(Outcome),
}

/// What a waiting thread must undo when it leaves.
#[derive(Default)]
struct Standing {
    leads: bool,
    following: Option<(Ticket, Arc<Signal>, Waker)>,
}

impl Ran {
    /// `None` if the operation succeeded as it was posted.
    #[inline(always)]
    pub fn outcome(self) -> Option<Outcome> {
        match self {
            Self::Done | Self::Held => None,
            Self::Moved(envelope) => Some(Outcome::plain(envelope)),
            Self::Ended(outcome) => Some(outcome),
        }
    }
}

impl Standing {
    #[inline(always)]
    fn leave<L: Link>(&mut self, inner: &mut Inner<L>) {
        if std::mem::take(&mut self.leads) {
            inner.leader = Leader::Nobody;
        }
        if let Some((ticket, ..)) = self.following.take() {
            inner.followers.remove(&ticket);
        }
        inner.pass_lead();
    }
}

impl<L: Link> Driver<L> {
    /// Blocks until `check` gives a value, or the deadline has passed.
    ///
    /// `check` is called at once and after every change. When it is given a waker and has no value, it must tell the
    /// engine to wake that waker once it may have one.
    #[inline(always)]
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut Core<L>, Option<&Waker>) -> Option<T>,
    ) -> Option<T> {
        self.wait_on(deadline, |inner, waker| check(&mut inner.core, waker))
    }

    /// Blocks until every operation has ended and every callback has returned. Returns false at the deadline.
    pub fn wait_idle(&self, deadline: Option<Instant>) -> bool {
        self.wait_until(deadline, |inner| inner.core.is_idle() && inner.callbacks_are_done())
    }

    pub(crate) fn wait_until(&self, deadline: Option<Instant>, mut holds: impl FnMut(&mut Inner<L>) -> bool) -> bool {
        let check = |inner: &mut Inner<L>, waker: Option<&Waker>| {
            let holds = holds(inner);
            waker.filter(|_| !holds).into_iter().for_each(|waker| inner.core.wake_on_change(waker));
            holds.then_some(())
        };
        self.wait_on(deadline, check).is_some()
    }

    #[inline(always)]
    fn wait_on<T>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut Inner<L>, Option<&Waker>) -> Option<T>,
    ) -> Option<T> {
        let mut inner = self.lock();
        if let Some(value) = check(&mut inner, None) {
            inner.core.flush();
            self.release(inner);
            return Some(value);
        }
        let answered =
            deadline.is_none() && self.may_dash(&inner) && !inner.core.has_news() && self.dash(&mut inner, |_| true);
        let Some(value) = answered.then(|| check(&mut inner, None)).flatten() else {
            return self.block(inner, deadline, check);
        };
        inner.core.flush();
        self.finish_call(inner);
        Some(value)
    }

    /// Posts an operation and blocks until it has ended. After `timeout` it is cancelled, unless it has matched.
    ///
    /// This is [`wait`](Self::wait) for one operation. One that soon succeeds never leaves the lock or this frame.
    #[inline(always)]
    pub fn run(&self, timeout: Option<Duration>, post: impl FnOnce(&mut Core<L>) -> Posted) -> Ran {
        let mut inner = self.lock();
        let op = match post(&mut inner.core) {
            Posted::Op(op) => op,
            posted => {
                inner.core.flush();
                self.release(inner);
                return if posted == Posted::Held { Ran::Held } else { Ran::Done };
            }
        };
        let mut reaped = inner.core.reap(op);
        if let Some(envelope) = reaped {
            // A receiver that drains a backlog would write once for each message. A progress thread flushes the rest.
            if !inner.core.has_offer_backlog() || inner.mode == Progress::Manual {
                inner.core.flush();
            }
            self.finish_call(inner);
            return Ran::Moved(envelope);
        }
        if self.may_dash(&inner)
            && self.dash(
                &mut inner,
                #[inline(always)]
                |core| core.is_done(op) || core.has_news(),
            )
        {
            reaped = inner.core.reap(op);
        }
        let Some(envelope) = reaped else { return Ran::Ended(self.block_on(inner, op, timeout)) };
        inner.core.flush();
        self.finish_call(inner);
        Ran::Moved(envelope)
    }

    /// Whether a wait may begin with a [`dash`](Self::dash), before it takes a standing among the waiters.
    #[inline(always)]
    fn may_dash(&self, inner: &Locked<'_, L>) -> bool {
        matches!(inner.leader, Leader::Nobody | Leader::Thread) && self.may_sprint(inner)
    }

    /// Polls for about a microsecond, or until something has moved and `is_enough`. Returns whether it was.
    #[inline(always)]
    fn dash(&self, inner: &mut Inner<L>, is_enough: impl Fn(&Core<L>) -> bool) -> bool {
        self.attend();
        for _ in 0..self.polls_per_lock {
            if inner.core.poll() && is_enough(&inner.core) {
                return true;
            }
        }
        false
    }

    /// Whether this thread may poll for a while without unlocking, since nobody else wants the engine or the core.
    #[inline(always)]
    fn may_sprint(&self, inner: &Locked<'_, L>) -> bool {
        inner.is_uncontended() && !self.crowded && inner.mode != Progress::Dedicated
    }

    #[inline(never)]
    fn block_on<'a>(&'a self, mut inner: Locked<'a, L>, op: OpId, timeout: Option<Duration>) -> Outcome {
        if let Some(outcome) = inner.core.take(op) {
            inner.core.flush();
            self.finish_call(inner);
            return outcome;
        }
        timeout.into_iter().for_each(|timeout| inner.core.set_timeout(op, timeout));
        let check = |inner: &mut Inner<L>, waker: Option<&Waker>| inner.core.take_or_watch(op, waker);
        self.block(inner, None, check).expect("only a deadline ends a wait without a value")
    }

    #[inline(never)]
    fn block<'a, T>(
        &'a self,
        mut inner: Locked<'a, L>,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut Inner<L>, Option<&Waker>) -> Option<T>,
    ) -> Option<T> {
        let mut standing = Standing::default();
        let (mut idle_since, mut turns, mut has_given_waker) = (None, 0u32, false);
        let value = loop {
            if standing.leads || inner.is_open_to_threads() {
                (standing.leads, inner.leader) = (true, Leader::Thread);
                self.attend();
                let polls = if self.may_sprint(&inner) { self.polls_per_lock } else { 1 };
                let core = &mut inner.core;
                let moved = (0..polls).any(|_| core.poll());
                if let Some(value) = check(&mut inner, None) {
                    break Some(value);
                } else if inner.has_callbacks() && inner.mode != Progress::Dedicated {
                    // A callback may block too, and must then be able to lead.
                    standing.leave(&mut inner);
                    (inner, idle_since, has_given_waker) = (self.run_callbacks(inner), None, false);
                } else if moved {
                    (idle_since, turns, has_given_waker) = (None, 0, false);
                    self.release(inner);
                    inner = self.lock();
                } else if self.crowded && turns < TURNS_BEFORE_CLOCK && inner.followers.is_empty() {
                    turns += 1;
                    self.release(inner);
                    rustix::thread::sched_yield();
                    inner = self.lock();
                } else {
                    // A waker is how the engine learns which receives are waited for.
                    if inner.core.may_have_senderless_waits()
                        && !std::mem::replace(&mut has_given_waker, true)
                        && let Some(value) = check(&mut inner, Some(Waker::noop()))
                    {
                        break Some(value);
                    }
                    inner = self.rest(inner, &mut idle_since, polls == 1, deadline);
                }
                if deadline.is_none() {
                    continue;
                }
            } else if self.may_sprint(&inner)
                && idle_since.get_or_insert_with(Instant::now).elapsed() < YIELD_TO_FOLLOWERS_AFTER
            {
                // Our bias shows that the leader is not running, so waiting for it would cost two switches of thread.
                let core = &mut inner.core;
                if (0..self.polls_per_lock).any(|_| core.poll()) {
                    idle_since = None;
                }
                self.release(inner);
                inner = self.lock();
            } else {
                let (ticket, signal, waker) = standing.following.get_or_insert_with(|| {
                    let (signal, waker) = Signal::for_this_thread();
                    (Ticket::Thread(inner.next_ticket()), signal, waker)
                });
                inner.core.flush();
                if let Some(value) = check(&mut inner, Some(waker)) {
                    break Some(value);
                }
                inner.followers.insert(*ticket, waker.clone());
                self.step_aside(inner);
                signal.wait(deadline);
                (inner, idle_since) = (self.lock(), None);
            }
            if let Some(value) = check(&mut inner, None) {
                break Some(value);
            } else if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break None;
            }
        };
        standing.leave(&mut inner);
        inner.core.flush();
        self.finish_call(inner);
        value
    }

    /// Unlocks for another thread that is known to want the engine.
    fn step_aside(&self, inner: Locked<'_, L>) {
        self.release(inner);
        self.lock().surrender();
    }

    /// What a leader does after an idle poll: go on, yield or sleep.
    #[inline(never)]
    fn rest<'a>(
        &'a self,
        mut inner: Locked<'a, L>,
        since: &mut Option<Instant>,
        shared: bool,
        deadline: Option<Instant>,
    ) -> Locked<'a, L> {
        let now = Instant::now();
        if inner.run_idle_checks(now) {
            return inner;
        }
        let idle = now - *since.get_or_insert(now);
        if idle < self.spin {
            let alone = inner.followers.is_empty();
            let yields = shared || idle >= if alone { YIELD_AFTER } else { YIELD_TO_FOLLOWERS_AFTER };
            if yields && !alone {
                self.step_aside(inner)
            } else {
                self.release(inner)
            }
            if yields {
                std::thread::yield_now();
            }
            return self.lock();
        }
        let mut nap = inner.arm().min(inner.get_idle_nap(now));
        if let Some(deadline) = deadline {
            nap = nap.min(Nap::AtMost(deadline.saturating_duration_since(now)));
        }
        if nap == Nap::Busy {
            *since = None;
            return inner;
        }
        inner.alerts |= ASLEEP_WAITER;
        Self::release_quietly(inner);
        self.waiter_bell.sleep(&self.rails, nap);
        let mut inner = self.lock();
        inner.alerts &= !ASLEEP_WAITER;
        inner
    }
}

impl<L: Link> Inner<L> {
    #[inline(always)]
    fn is_open_to_threads(&self) -> bool {
        // The dedicated thread leads its own waits, which it makes inside callbacks.
        self.leader != Leader::Thread
            && (self.mode != Progress::Dedicated || self.calling == crate::platform::thread_token())
    }
}
