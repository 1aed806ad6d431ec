//! The progress thread: a stand-in for absent callers, or the dedicated poller.

use std::io;
use std::os::unix::thread::{JoinHandleExt, RawPthread};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use polyrail_link::settings::Progress;
use polyrail_link::{CpuMask, Error, Link, Nap, Result, Settings};

use crate::driver::{ASLEEP_BACKGROUND, DORMANT, Leader, Locked};
use crate::sleep::Bell;
use crate::{Driver, spawn_thread};

/// The thread takes over after a whole tick without a poll, so within two: under a millisecond, with the timer's slack.
pub(crate) const TICK: Duration = Duration::from_micros(400);
/// The tick while nothing is pending here. It still answers peers that connect, cancel or leave.
const SLOW_TICK: Duration = Duration::from_millis(10);
/// Looking at whether the tick can stop costs the program its bias, so it is done once in this many ticks.
const TICKS_PER_LOOK: u32 = 32;
/// How long the stand-in polls after traffic. It may share its core with the program.
const LINGER: Duration = Duration::from_micros(30);
/// After this many wake-ups in a row by posts that needed nothing, the stand-in goes back to its tick.
const NEEDLESS_WAKEUPS: u32 = 3;

pub(crate) struct Background {
    pub(crate) bell: Bell,
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
    roused: AtomicBool,
    summoned: AtomicBool,
    stopped: AtomicBool,
}

impl Background {
    pub(crate) fn new() -> io::Result<Self> {
        let (thread, handle, roused, summoned, stopped) = Default::default();
        Ok(Self { bell: Bell::new()?, thread, handle, roused, summoned, stopped })
    }

    fn raise(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::Release);
        self.thread.get().into_iter().for_each(Thread::unpark);
    }

    /// Restarts the tick.
    pub(crate) fn rouse(&self) {
        self.raise(&self.roused);
    }

    /// Asks the thread to take over now.
    pub(crate) fn summon(&self) {
        self.raise(&self.summoned);
    }

    /// Returns whether the thread has been summoned since the last call.
    pub(crate) fn take_summons(&self) -> bool {
        self.summoned.swap(false, Ordering::Acquire)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    /// Starts the thread with `body`, unless it has been started before.
    pub(crate) fn start_once(&self, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let mut slot = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        if self.thread.get().is_none() {
            let handle = spawn_thread(body)?;
            self.thread.get_or_init(|| handle.thread().clone());
            *slot = Some(handle);
        }
        Ok(())
    }

    /// Ends the thread, and waits for that unless it may be stuck in a callback.
    pub(crate) fn stop(&self, join: bool) {
        self.raise(&self.stopped);
        self.bell.ring();
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner).take();
        if handle.filter(|_| join).is_some_and(|handle| handle.join().is_err()) {
            polyrail_link::log!(ERROR, "the progress thread had panicked");
        }
    }
}

impl<L: Link + 'static> Driver<L> {
    pub(crate) fn spawn_background(self: &Arc<Self>, settings: &Settings) -> Result<()> {
        let mode = settings.progress;
        let (core, others) = if mode == Progress::Dedicated { place(settings)? } else { (None, None) };
        if mode == Progress::Manual {
            return Ok(());
        }
        let (driver, (report, placed)) = (Arc::clone(self), mpsc::channel());
        let run = move || match mode {
            Progress::Dedicated => {
                let pinned = core.map_or(Ok(()), pin);
                if pinned.is_ok() & report.send(pinned).is_ok() {
                    driver.lead(driver.lock(), true);
                }
            }
            _ => driver.stand_in(),
        };
        let failed = |cause| Error::transport(cause).during("starting the progress thread");
        self.background.start_once(run).map_err(failed)?;
        if mode == Progress::Dedicated {
            placed.recv().unwrap_or(Ok(()))?;
        }
        others.map_or(Ok(()), |others| others.set_affinity().map_err(failed))
    }
}

impl<L: Link> Driver<L> {
    /// The progress thread, for a host runtime that places it itself.
    pub fn progress_thread(&self) -> Option<RawPthread> {
        let inner = self.lock();
        let is_manual = inner.mode == Progress::Manual;
        inner.unlock();
        let handle = self.background.handle.lock().unwrap_or_else(PoisonError::into_inner);
        handle.as_ref().filter(|_| !is_manual).map(JoinHandleExt::as_pthread_t)
    }

    fn stand_in(&self) {
        ask_for_short_slices();
        let (mut tick, mut ticks, mut seen) = (TICK, 0u32, 0);
        while !self.background.is_stopped() {
            std::thread::park_timeout(tick);
            let polls = self.polls.load(Ordering::Relaxed);
            let summoned = self.background.take_summons();
            let attended = std::mem::replace(&mut seen, polls) != polls && !summoned;
            ticks += 1;
            if self.background.roused.swap(false, Ordering::Acquire) && !summoned {
                (tick, ticks) = (TICK, 0);
                continue;
            } else if attended && (tick == SLOW_TICK || ticks < TICKS_PER_LOOK) {
                continue;
            }
            let mut inner = self.lock();
            (tick, ticks) = (TICK, 0);
            inner.alerts &= !DORMANT;
            if inner.down {
                return inner.unlock();
            } else if inner.leader == Leader::Thread || (attended && inner.core.is_quiet()) {
                inner.alerts |= DORMANT;
                tick = SLOW_TICK;
            } else if !attended {
                self.lead(inner, false);
                seen = self.polls.load(Ordering::Relaxed);
                continue;
            }
            inner.unlock();
        }
    }

    /// Polls and sleeps until it is stopped or, unless `dedicated`, the program polls again.
    fn lead<'a>(&'a self, mut inner: Locked<'a, L>, dedicated: bool) {
        let patience = if dedicated { self.spin } else { LINGER.min(self.spin) };
        let (mut last_traffic, mut needless) = (None, NEEDLESS_WAKEUPS - 1);
        inner.leader = Leader::Background;
        while inner.leader == Leader::Background && !self.background.is_stopped() {
            let mut moved = inner.core.poll();
            if inner.has_callbacks() {
                (inner, moved) = (self.run_callbacks(inner), true);
                if inner.leader == Leader::Nobody {
                    inner.leader = Leader::Background;
                }
            }
            let lingers = moved || last_traffic.is_some_and(|at: Instant| at.elapsed() < patience);
            let mut nap = if lingers { Nap::Busy } else { inner.arm() };
            if !moved {
                let now = Instant::now();
                nap = if inner.run_idle_checks(now) { Nap::Busy } else { nap.min(inner.get_idle_nap(now)) };
            }
            if moved || (!lingers && nap == Nap::Busy) {
                (last_traffic, needless) = (Some(Instant::now()), 0);
            }
            if nap == Nap::Busy {
                self.release(inner);
                if dedicated && !moved {
                    std::thread::yield_now();
                }
            } else {
                inner.alerts |= ASLEEP_BACKGROUND;
                Self::release_quietly(inner);
                let rang = self.background.bell.sleep(&self.rails, nap);
                needless += u32::from(rang && !dedicated);
                last_traffic = (rang && dedicated).then(Instant::now);
                // Without the lock, so that a program that has just come back is not held up.
                if needless >= NEEDLESS_WAKEUPS {
                    return;
                }
            }
            inner = self.lock();
            inner.alerts &= !ASLEEP_BACKGROUND;
        }
        inner.unlock();
    }
}

/// The dedicated thread's core, and the cores that are left to the calling thread if that one is reserved.
fn place(settings: &Settings) -> Result<(Option<usize>, Option<CpuMask>)> {
    if !settings.progress_reserve {
        return Ok((settings.progress_core, None));
    }
    let allowed = CpuMask::read_affinity().map_err(Error::transport)?;
    let core = settings.progress_core.or_else(|| allowed.iter().last());
    let cores: CpuMask = allowed.iter().filter(|&other| Some(other) != core).collect();
    if cores.iter().next().is_none() {
        return Err(Error::config("POLYRAIL_PROGRESS_RESERVE is on, but this rank has only one core"));
    }
    Ok((core, Some(cores)))
}

fn pin(core: usize) -> Result<()> {
    // The kernel refuses an empty mask, as it would one of a core that it does not have.
    let cores: CpuMask = Some(core).filter(|&core| core < CpuMask::MAX_CPUS).into_iter().collect();
    cores.set_affinity().map_err(|cause| {
        Error::config(format!("POLYRAIL_PROGRESS_CORE is {core}, but that core cannot be used: {cause}"))
    })
}

/// From Linux 6.12 on, a thread with a shorter slice preempts one that computes on its core as soon as it wakes.
fn ask_for_short_slices() {
    let size = size_of::<libc::sched_attr>() as u32;
    // SAFETY: both calls are given a whole `sched_attr`. If either fails, the thread merely keeps its slice.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
