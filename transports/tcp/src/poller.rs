//! The rail's one descriptor: an epoll set with its sockets and a timer.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

const EVENTS_PER_POLL: usize = 32;
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// Whose descriptor is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    /// The connection to this rank.
    Connection(usize),
    /// One of the attempts to reach this rank.
    Dial(usize),
    /// The listener with this index.
    Listener(usize),
    /// The caller with this number, who has proved nothing yet.
    Stranger(u64),
    Timer,
}

impl Key {
    fn pack(self) -> EventData {
        let (kind, number) = match self {
            Self::Connection(peer) => (0, peer as u64),
            Self::Dial(peer) => (1, peer as u64),
            Self::Listener(index) => (2, index as u64),
            Self::Stranger(number) => (3, number),
            Self::Timer => (4, 0),
        };
        EventData::new_u64(number << 3 | kind)
    }

    fn unpack(data: EventData) -> Self {
        let number = data.u64() >> 3;
        match data.u64() & 7 {
            0 => Self::Connection(number as usize),
            1 => Self::Dial(number as usize),
            2 => Self::Listener(number as usize),
            3 => Self::Stranger(number),
            _ => Self::Timer,
        }
    }
}

/// A level-triggered epoll set.
pub(crate) struct Poller {
    epoll: Arc<OwnedFd>,
    timer: OwnedFd,
    alarm: Option<Instant>,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &timer, Key::Timer.pack(), EventFlags::IN)?;
        Ok(Self { epoll, timer, alarm: None })
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// A place in the set, not yet taken.
    pub(crate) fn seat(&self) -> Seat {
        Seat { epoll: self.epoll.clone(), taken: None }
    }

    /// Appends some of what is ready now to `ready`.
    pub(crate) fn look(&self, ready: &mut Vec<(Key, EventFlags)>) {
        let mut events = [const { MaybeUninit::uninit() }; EVENTS_PER_POLL];
        // Only a signal can fail this call, and the next look finds the same events.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&AT_ONCE)) {
            ready.extend(events.iter().map(|event| (Key::unpack(event.data), event.flags)));
        }
    }

    /// Makes [`Key::Timer`] ready no later than `when`.
    pub(crate) fn wake_by(&mut self, when: Instant) {
        if self.alarm.is_none_or(|alarm| when < alarm) {
            self.alarm = Some(when);
            self.set_timer(when.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
        }
    }

    /// Silences the timer, and forgets every time that was asked for.
    pub(crate) fn clear_timer(&mut self) {
        self.alarm = None;
        self.set_timer(Duration::ZERO);
    }

    fn set_timer(&self, delay: Duration) {
        let it_value = delay.try_into().expect("the rail's delays are hours at most");
        rustix::time::timerfd_settime(
            &self.timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: AT_ONCE, it_value },
        )
        .expect("the timer and its value are valid");
    }
}

/// One socket's place in the epoll set.
pub(crate) struct Seat {
    epoll: Arc<OwnedFd>,
    taken: Option<(Key, EventFlags)>,
}

impl Seat {
    /// Has `socket` reported as `key` on `events`. Costs nothing if that is so already.
    #[inline]
    pub(crate) fn take(&mut self, socket: BorrowedFd<'_>, key: Key, events: EventFlags) -> io::Result<()> {
        match self.taken {
            Some(taken) if taken == (key, events) => return Ok(()),
            Some(_) => epoll::modify(&self.epoll, socket, key.pack(), events)?,
            None => epoll::add(&self.epoll, socket, key.pack(), events)?,
        }
        self.taken = Some((key, events));
        Ok(())
    }

    pub(crate) fn leave(&mut self, socket: BorrowedFd<'_>) {
        if self.taken.take().is_some() {
            // Fails only for a socket that is not in the set.
            let _ = epoll::delete(&self.epoll, socket);
        }
    }
}
