//! Sleeping on the rails, and being woken by another thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use polyrail_link::Nap;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use smallvec::SmallVec;

/// Ends a sleep on the rails. Each kind of sleeper has its own, so that none silences another's.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn ring(&self) {
        // It fails only when the count is full, and so is ringing.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn silence(&self) {
        // It fails only when silent.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Sleeps until this rings, a rail wakes, a signal comes or the nap is over. Returns whether it rang.
    pub(crate) fn sleep(&self, rails: &[OwnedFd], nap: Nap) -> bool {
        let timeout = match nap {
            Nap::Busy => return false,
            Nap::AtMost(time) => Timespec::try_from(time).ok(),
            Nap::UntilWoken => None,
        };
        let mut watched: SmallVec<[PollFd<'_>; 4]> =
            [&self.0].into_iter().chain(rails).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let rang = poll(&mut watched, timeout.as_ref()).is_ok() && !watched[0].revents().is_empty();
        if rang {
            self.silence();
        }
        rang
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What a following thread sleeps on.
pub(crate) struct Signal {
    raised: AtomicBool,
    thread: Thread,
}

impl Signal {
    /// How long a follower stays runnable, since a parked thread takes several microseconds to wake.
    const PATIENCE: Duration = Duration::from_micros(50);

    pub(crate) fn for_this_thread() -> (Arc<Self>, Waker) {
        let signal = Arc::new(Self { raised: AtomicBool::new(false), thread: std::thread::current() });
        (Arc::clone(&signal), signal.into())
    }

    pub(crate) fn wait(&self, deadline: Option<Instant>) {
        let start = Instant::now();
        while !self.raised.load(Ordering::Relaxed) {
            let now = Instant::now();
            match deadline {
                Some(deadline) if now >= deadline => return,
                _ if now < start + Self::PATIENCE => std::thread::yield_now(),
                Some(deadline) => std::thread::park_timeout(deadline - now),
                None => std::thread::park(),
            }
        }
        // The engine's lock, which is taken next, orders everything else.
        self.raised.store(false, Ordering::Relaxed);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raised.store(true, Ordering::Relaxed);
        self.thread.unpark();
    }
}
