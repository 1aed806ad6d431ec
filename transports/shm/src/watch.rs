//! The sockets' part: waking a sleeper, and noticing a death.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use polyrail_link::fork::CloseOnFork;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The connection to one peer.
pub(crate) struct Line {
    socket: CloseOnFork<OwnedFd>,
    /// A child made by a raw `clone` keeps the peer's socket open, so its process is watched too where possible.
    process: Option<OwnedFd>,
}

impl Line {
    pub(crate) fn new(socket: OwnedFd, pid: Option<i32>) -> Self {
        let process = pid.and_then(Pid::from_raw).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        Self { socket: CloseOnFork::new(socket), process }
    }

    fn descriptors(&self) -> impl Iterator<Item = &OwnedFd> {
        [&*self.socket].into_iter().chain(&self.process)
    }

    pub(crate) fn wake(&self) {
        // A full socket wakes the peer anyway, and a broken one shows at the next look.
        let _ = send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Whether the peer has exited or hung up.
    pub(crate) fn is_dead(&self) -> bool {
        let socket = PollFd::new(&self.socket, PollFlags::empty());
        let process = self.process.as_ref().map_or(socket.clone(), |process| PollFd::new(process, PollFlags::IN));
        poll(&mut [socket, process], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    pub(crate) fn hang_up(&self) {
        // It fails only if the peer has hung up first.
        let _ = shutdown(&self.socket, Shutdown::Both);
    }

    /// Reads one wake-up. Returns false if the peer has gone.
    pub(crate) fn answer(&self) -> bool {
        match recv(&self.socket, &mut [0; 1], RecvFlags::DONTWAIT) {
            Ok((len, _)) => len > 0,
            Err(Errno::AGAIN | Errno::INTR) => !self.is_dead(),
            Err(_) => false,
        }
    }
}

/// All lines behind one descriptor.
pub(crate) struct Watch(OwnedFd);

impl Watch {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub(crate) fn add(&self, line: &Line, peer: usize) -> io::Result<()> {
        let add = |fd| epoll::add(&self.0, fd, epoll::EventData::new_u64(peer as u64), epoll::EventFlags::IN);
        Ok(line.descriptors().try_for_each(add)?)
    }

    pub(crate) fn remove(&self, line: &Line) {
        // It fails only if the line has been removed before.
        let _ = line.descriptors().try_for_each(|fd| epoll::delete(&self.0, fd));
    }

    /// Passes the peers whose lines have something to say to `visit`.
    pub(crate) fn look(&self, visit: impl FnMut(usize)) {
        let mut space = [std::mem::MaybeUninit::uninit(); 64];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut space, Some(&Timespec::default())) {
            events.iter().map(|event| event.data.u64() as usize).for_each(visit);
        }
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
