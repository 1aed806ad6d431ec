//! An engine behind its lock, and who must be woken when a thread leaves it.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use polyrail_engine::{Callback, Core, Outcome};
use polyrail_link::fork::{AfterFork, ForkHandler, ForkSide, register_fork_handler};
use polyrail_link::settings::Progress;
use polyrail_link::{Error, Link, Nap, Result, Settings};

use crate::background::Background;
use crate::liveness::LivenessChecks;
use crate::lock::{BiasedLock, Guard};
use crate::manual::Descriptor;
use crate::sleep::Bell;
use crate::stall::StallWatch;

/// An engine that any thread may use, and that moves by itself.
pub struct Driver<L> {
    inner: BiasedLock<Inner<L>>,
    /// For a thread that is spawned on demand.
    pub(crate) weak_self: Weak<Self>,
    /// Counts the program's polls. The background thread reads it without the lock, and so leaves the bias alone.
    pub(crate) polls: AtomicU64,
    /// Copies of the rails' descriptors, which a sleeper may use while the rails close.
    pub(crate) rails: Vec<OwnedFd>,
    pub(crate) waiter_bell: Bell,
    pub(crate) background: Background,
    pub(crate) descriptor: OnceLock<Descriptor>,
    pub(crate) spin: Duration,
    /// The idle polls that take about a microsecond.
    pub(crate) polls_per_lock: u32,
    /// Whether ranks outnumber cores, so that a waiter should yield at once.
    pub(crate) crowded: bool,
    pub(crate) shutdown_timeout: Option<Duration>,
}

pub(crate) struct Inner<L> {
    pub(crate) core: Core<L>,
    /// `Manual` once the background thread has been stopped.
    pub(crate) mode: Progress,
    pub(crate) leader: Leader,
    pub(crate) followers: BTreeMap<Ticket, Waker>,
    pub(crate) tickets: NonZeroU64,
    /// Since when the leading future has polled in vain.
    pub(crate) idle_since: Option<Instant>,
    /// The `ASLEEP_*` and `DORMANT` bits.
    pub(crate) alerts: u8,
    /// The token of the thread that is running callbacks, or 0.
    pub(crate) calling: usize,
    pub(crate) spare_batch: VecDeque<(Callback, Outcome)>,
    /// Whether the engine has closed, so that nobody will poll again.
    pub(crate) down: bool,
    pub(crate) stall: StallWatch,
    pub(crate) liveness: LivenessChecks,
    /// With manual progress, the sleep that the rails were last armed for.
    pub(crate) armed_nap: Nap,
}

/// A thread sleeps on the rails.
pub(crate) const ASLEEP_WAITER: u8 = 1;
pub(crate) const ASLEEP_BACKGROUND: u8 = 2;
pub(crate) const ASLEEP_PROGRAM: u8 = 4;
/// The background thread has stopped its tick.
pub(crate) const DORMANT: u8 = 8;

/// Names a waiter. Threads sort first, since a future that is offered the lead may never be polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ticket {
    Thread(NonZeroU64),
    Future(NonZeroU64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Leader {
    Nobody,
    Background,
    Future(Ticket),
    /// A thread in a blocking call, which nobody displaces.
    Thread,
}

pub(crate) type Locked<'a, L> = Guard<'a, Inner<L>>;

impl<L> Inner<L> {
    pub(crate) fn next_ticket(&mut self) -> NonZeroU64 {
        self.tickets = self.tickets.saturating_add(1);
        self.tickets
    }
}

impl<L: Link> Inner<L> {
    /// Whether a thread is in a blocking call, or a future has been polled and has not ended.
    pub(crate) fn is_program_blocked(&self) -> bool {
        self.leader == Leader::Thread || !self.followers.is_empty() || self.stall.futures > 0
    }

    /// Prepares the engine for a sleep.
    pub(crate) fn arm(&mut self) -> Nap {
        self.core.set_program_blocked(self.is_program_blocked());
        self.core.arm()
    }

    /// Makes the waiter a follower, which `waker` wakes when the lead passes to it.
    pub(crate) fn add_follower(&mut self, ticket: Ticket, waker: &Waker) {
        let mut registered = self.followers.remove(&ticket);
        self.core.wakers().register(&mut registered, waker);
        self.followers.extend(registered.map(|waker| (ticket, waker)));
    }

    #[inline]
    pub(crate) fn remove_follower(&mut self, ticket: Ticket) {
        if let Some(waker) = self.followers.remove(&ticket) {
            self.core.wakers().discard(waker);
        }
    }

    /// A forked child has none of the other threads, and must not touch its parent's rails.
    fn close_in_forked_child(&mut self) {
        self.core.close_in_forked_child();
        (self.mode, self.leader, self.alerts, self.down) = (Progress::Manual, Leader::Nobody, 0, true);
        std::mem::forget(std::mem::take(&mut self.followers));
        if self.calling != crate::platform::thread_token() {
            self.calling = 0;
        }
    }

    /// Offers the lead to a follower, if nobody has it.
    #[inline]
    pub(crate) fn pass_lead(&mut self) {
        if !self.followers.is_empty() && self.leader == Leader::Nobody {
            self.core.wakers().extend(self.followers.pop_first().map(|(_, waker)| waker));
        }
    }

    /// Whether something is pending that no thread is sure to drive.
    #[inline(always)]
    fn is_unattended(&self) -> bool {
        self.leader != Leader::Thread && !self.core.is_quiet()
    }
}

impl<L: Link + 'static> Driver<L> {
    /// Takes charge of `core`, and starts the progress thread that the settings ask for.
    pub fn start(core: Core<L>, settings: &Settings, crowded: bool) -> Result<Arc<Self>> {
        let failed = |cause| Error::transport(cause).during("starting the progress engine");
        let rails = core.descriptors().map(|fd| fd.try_clone_to_owned()).collect::<Result<_, _>>().map_err(failed)?;
        let polls_per_lock = match core.polls_are_free() {
            _ if settings.spin.is_zero() => 1,
            true => 256,
            false => 4,
        };
        let inner = Inner {
            core,
            mode: settings.progress,
            leader: Leader::Nobody,
            followers: BTreeMap::new(),
            tickets: NonZeroU64::MIN,
            idle_since: None,
            alerts: 0,
            calling: 0,
            spare_batch: VecDeque::new(),
            down: false,
            stall: StallWatch::new(settings.stall_report),
            liveness: LivenessChecks::new(),
            armed_nap: Nap::UntilWoken,
        };
        let (waiter_bell, background) = (Bell::new().map_err(failed)?, Background::new().map_err(failed)?);
        let driver = Arc::new_cyclic(|weak_self| Self {
            inner: BiasedLock::new(inner, Inner::close_in_forked_child),
            weak_self: Weak::clone(weak_self),
            polls: AtomicU64::new(0),
            rails,
            waiter_bell,
            background,
            descriptor: OnceLock::new(),
            spin: settings.spin,
            polls_per_lock,
            crowded,
            shutdown_timeout: settings.shutdown_timeout,
        });
        register_fork_handler(Arc::<Self>::downgrade(&driver));
        driver.spawn_background(settings)?;
        Ok(driver)
    }
}

impl<L: Link + 'static> ForkHandler for Driver<L> {
    fn prepare_fork(self: Arc<Self>) -> AfterFork {
        let was_locked = self.inner.lock_for_fork();
        // SAFETY: the continuation runs once in each process, on this thread.
        Box::new(move |side| unsafe { self.inner.unlock_after_fork(was_locked, side == ForkSide::Child) })
    }
}

impl<L: Link> Driver<L> {
    /// Uses the engine without polling it and without running a callback.
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Core<L>) -> T) -> T {
        let mut inner = self.lock();
        let result = action(&mut inner.core);
        self.release(inner);
        result
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_, L> {
        self.inner.lock()
    }

    /// Unlocks, and wakes whoever may have been given something to do.
    #[inline(always)]
    pub(crate) fn release(&self, mut inner: Locked<'_, L>) {
        let calm = inner.alerts == 0 || (inner.alerts == DORMANT && !inner.is_unattended());
        if !calm || !inner.core.wakers().is_empty() {
            return self.release_and_wake(inner);
        }
        inner.unlock();
    }

    #[inline(never)]
    fn release_and_wake(&self, mut inner: Locked<'_, L>) {
        let unattended = inner.is_unattended();
        let mut woken = ASLEEP_WAITER | ASLEEP_PROGRAM;
        woken |= if unattended { DORMANT } else { 0 };
        woken |= if unattended || inner.leader != Leader::Background { ASLEEP_BACKGROUND } else { 0 };
        woken &= inner.alerts;
        inner.alerts &= !woken;
        Self::release_quietly(inner);
        if woken & ASLEEP_WAITER != 0 {
            self.waiter_bell.ring();
        }
        if woken & ASLEEP_BACKGROUND != 0 {
            self.background.bell.ring();
        }
        if woken & DORMANT != 0 {
            self.background.rouse();
        }
        if let (Some(descriptor), true) = (self.descriptor.get(), woken & ASLEEP_PROGRAM != 0) {
            descriptor.bell.ring();
        }
    }

    /// Unlocks, and wakes only those whose operations have ended.
    pub(crate) fn release_quietly(mut inner: Locked<'_, L>) {
        let run_wakers = inner.core.wakers().take_batch();
        inner.unlock();
        run_wakers();
    }

    /// Notes that the program is polling, so that the background thread keeps out of its way.
    #[inline(always)]
    pub(crate) fn attend(&self) {
        // Only the lock's holder writes, so this needs no locked instruction.
        self.polls.store(self.polls.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }
}
