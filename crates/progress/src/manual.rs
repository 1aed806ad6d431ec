//! Progress that the program drives without blocking.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::{Duration, Instant};

use polyrail_engine::Core;
use polyrail_link::settings::Progress;
use polyrail_link::{Error, Link, Nap, Result};
use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::Driver;
use crate::background::TICK;
use crate::driver::{ASLEEP_BACKGROUND, ASLEEP_PROGRAM, Inner, Leader, Ticket};
use crate::sleep::Bell;

/// A program that only tests its requests reads the clock, for the idle checks, once in this many polls.
const POLLS_PER_IDLE_CHECK: u64 = 256;

/// One descriptor for the rails, for other threads' posts, and for the naps of rails that have none.
pub(crate) struct Descriptor {
    all: OwnedFd,
    pub(crate) bell: Bell,
    timer: OwnedFd,
}

impl Descriptor {
    fn new(rails: &[OwnedFd]) -> io::Result<Self> {
        let (all, bell) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Bell::new()?);
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        for source in rails.iter().map(AsFd::as_fd).chain([bell.as_fd(), timer.as_fd()]) {
            epoll::add(&all, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self { all, bell, timer })
    }

    /// Zero stops the timer. Either way it is unreadable afterwards.
    fn set_timer(&self, time: Duration) -> io::Result<()> {
        let it_value = Timespec::try_from(time).map_err(io::Error::other)?;
        timerfd_settime(
            &self.timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: Timespec::default(), it_value },
        )?;
        Ok(())
    }
}

impl<L: Link> Driver<L> {
    #[inline]
    fn poll_once(&self, inner: &mut Inner<L>) -> bool {
        if inner.mode == Progress::Dedicated && inner.calling != crate::platform::thread_token() {
            inner.core.flush();
            return false;
        }
        if inner.leader == Leader::Background {
            inner.leader = Leader::Nobody;
        }
        self.attend();
        inner.core.poll()
            || (self.polls.load(Ordering::Relaxed).is_multiple_of(POLLS_PER_IDLE_CHECK)
                && inner.run_idle_checks(Instant::now()))
    }

    /// Returns what `check` gives, after one poll if need be.
    #[inline]
    pub fn test<T>(&self, mut check: impl FnMut(&mut Core<L>) -> Option<T>) -> Option<T> {
        let mut inner = self.lock();
        let value = check(&mut inner.core).or_else(|| {
            self.poll_once(&mut inner);
            check(&mut inner.core)
        });
        inner.core.flush();
        self.finish_call(inner);
        value
    }

    /// Polls and runs callbacks, up to `budget` times or until nothing moves. Returns whether anything did.
    pub fn progress(&self, budget: usize) -> bool {
        let round = |_: &usize| {
            let mut inner = self.lock();
            let moved = self.poll_once(&mut inner) || (inner.has_callbacks() && inner.mode != Progress::Dedicated);
            self.finish_call(inner);
            moved
        };
        (0..budget).take_while(round).count() > 0
    }

    /// A descriptor that, after [`prepare_sleep`](Self::prepare_sleep), is readable when there is progress to make.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.sleep_descriptor()?.all.as_fd())
    }

    fn sleep_descriptor(&self) -> Result<&Descriptor> {
        if let Some(descriptor) = self.descriptor.get() {
            return Ok(descriptor);
        }
        let made =
            Descriptor::new(&self.rails).map_err(|cause| Error::transport(cause).during("making the descriptor"))?;
        Ok(self.descriptor.get_or_init(|| made))
    }

    /// Returns whether the program may sleep on the descriptor. If not, there is progress to make first.
    pub fn prepare_sleep(&self) -> Result<bool> {
        let descriptor = self.sleep_descriptor()?;
        let mut inner = self.lock();
        if inner.mode != Progress::Manual {
            inner.unlock();
            return Err(Error::invalid("sleeping on the descriptor needs POLYRAIL_PROGRESS=manual"));
        }
        descriptor.bell.silence();
        let time = match inner.arm_for_manual_sleep() {
            Nap::AtMost(time) => time.max(Duration::from_nanos(1)),
            Nap::UntilWoken => Duration::ZERO,
            Nap::Busy => {
                self.release(inner);
                return Ok(false);
            }
        };
        inner.alerts |= ASLEEP_PROGRAM;
        Self::release_quietly(inner);
        descriptor.set_timer(time).map_err(|cause| Error::transport(cause).during("preparing to sleep"))?;
        Ok(true)
    }
}

impl<L: Link> Inner<L> {
    fn arm_for_manual_sleep(&mut self) -> Nap {
        let (mut nap, now) = (self.arm(), Instant::now());
        if self.stall.futures > 0 || self.core.has_numbered_calls() {
            nap = if self.run_idle_checks(now) { Nap::Busy } else { nap.min(self.get_idle_nap(now)) };
        }
        self.armed_nap = if self.has_callbacks() { Nap::Busy } else { nap };
        self.armed_nap
    }
}

impl<L: Link + 'static> Driver<L> {
    /// Lets a future sleep although the program's event loop may not be running, as under `block_on`. A thread then
    /// watches the rails' descriptors and wakes the future; it never calls a rail or a callback itself.
    ///
    /// Returns false if the future must be polled again instead.
    #[cold]
    pub(crate) fn sleep_without_event_loop(&self, ticket: Ticket, waker: &Waker) -> bool {
        let Some(driver) = self.weak_self.upgrade().filter(|_| !self.background.is_stopped()) else { return false };
        if self.background.start_once(move || driver.wake_futures_on_traffic()).is_err() {
            return false;
        }
        let mut inner = self.lock();
        inner.add_follower(ticket, waker);
        if inner.core.wakers().take_clone_panic().is_some() || inner.arm_for_manual_sleep() == Nap::Busy {
            self.release(inner);
            return false;
        }
        inner.alerts |= ASLEEP_BACKGROUND;
        Self::release_quietly(inner);
        self.background.summon();
        true
    }

    fn wake_futures_on_traffic(&self) {
        let mut is_watching = false;
        while !self.background.is_stopped() {
            is_watching |= self.background.take_summons();
            if !is_watching {
                std::thread::park();
                continue;
            }
            let inner = self.lock();
            let nap = inner.armed_nap;
            inner.unlock();
            let was_engine_used = self.background.bell.sleep(&self.rails, nap);
            if was_engine_used {
                // A running event loop goes back to sleep meanwhile. Waking a future for each of its turns would wake
                // the loop in turn, for ever.
                std::thread::sleep(TICK);
            }
            let mut inner = self.lock();
            let is_armed_again = inner.alerts & (ASLEEP_PROGRAM | ASLEEP_BACKGROUND) != 0;
            is_watching = was_engine_used && is_armed_again && !inner.followers.is_empty();
            if is_watching {
                inner.alerts |= ASLEEP_BACKGROUND;
            } else {
                inner.pass_lead();
            }
            Self::release_quietly(inner);
        }
    }
}
