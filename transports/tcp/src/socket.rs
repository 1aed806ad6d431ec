//! Sockets, their options, and the system calls on them. None blocks or raises SIGPIPE.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use linux_raw_sys::net::tcp_info;
use polyrail_link::Span;
use polyrail_link::fork::CloseOnFork;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use rustix::process::Resource;
use socket2::{Domain, Socket, TcpKeepalive, Type};

use crate::network::Origin;
use crate::poller::{Key, Poller, Seat};
use crate::reader::Source;

/// The kernel takes no more while this much is unsent, so that the backlog stays where priorities apply.
const UNSENT_LIMIT: u32 = 128 << 10;
/// The kernel's largest count of keepalive probes, and of repeated SYNs.
const MOST_TRIES: u32 = 127;

/// How soon a silent host counts as lost.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    /// This rank's own timeout.
    pub(crate) timeout: Duration,
    /// The time between keepalive probes, which the whole job shares: each end listens for the other's.
    pub(crate) probe_interval: Duration,
}

impl Patience {
    /// The kernel counts keepalive times in whole seconds, and in few bits.
    pub(crate) fn new(timeout: Duration, shortest_in_job: Duration) -> Self {
        let usable = |timeout: Duration| timeout.clamp(Duration::from_secs(2), Duration::from_secs(24 * 3600));
        let probe_interval = Duration::from_secs((usable(shortest_in_job).as_secs() / 6).max(1));
        Self { timeout: usable(timeout), probe_interval }
    }
}

/// A non-blocking socket with a place in the rail's epoll set.
pub(crate) struct Stream {
    socket: CloseOnFork<Socket>,
    seat: Seat,
}

impl Stream {
    /// Listens on a free port of `origin`.
    pub(crate) fn listen(poller: &Poller, origin: &Origin) -> io::Result<Self> {
        let listener = Self::open(poller, SocketAddr::new(origin.address, 0), Some(origin))?;
        // The kernel lowers this to its own limit.
        listener.socket.listen(i32::MAX)?;
        Ok(listener)
    }

    /// Starts to connect. The socket turns writable when that has succeeded or failed.
    pub(crate) fn dial(poller: &Poller, to: SocketAddr, from: Option<&Origin>, patience: Patience) -> io::Result<Self> {
        let stream = Self::open(poller, to, from)?;
        if !to.ip().is_loopback() {
            stream.keep_alive(patience)?;
        }
        stream.socket.set_tcp_user_timeout(Some(patience.timeout.mul_f32(0.75)))?;
        match stream.socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(stream),
        }
    }

    fn open(poller: &Poller, like: SocketAddr, origin: Option<&Origin>) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(like), Type::STREAM.nonblocking(), None)?;
        // Accepted sockets inherit these from their listener.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(UNSENT_LIMIT)?;
        if like.ip().is_loopback() {
            // Loopback has no congestion, and an algorithm that paces only delays it. Without Reno it is merely slower.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        if let Some(origin) = origin {
            if let Some(device) = &origin.device {
                socket.bind_device(Some(device.as_bytes()))?;
            }
            socket.bind(&SocketAddr::new(origin.address, 0).into())?;
        }
        Ok(Self { socket: CloseOnFork::new(socket), seat: poller.seat() })
    }

    pub(crate) fn accept(&self, poller: &Poller) -> io::Result<Self> {
        let (socket, _) = self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
        Ok(Self { socket: CloseOnFork::new(socket), seat: poller.seat() })
    }

    pub(crate) fn local_address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Whether a dial has got through. Its failure is an error.
    pub(crate) fn is_connected(&self) -> io::Result<bool> {
        self.socket.take_error()?.map_or_else(|| Ok(self.socket.peer_addr().is_ok()), Err)
    }

    /// Has the kernel probe an idle connection, so that the peer's host is heard from even while the peer computes.
    pub(crate) fn keep_alive(&self, patience: Patience) -> io::Result<()> {
        let interval = patience.probe_interval;
        let probes = (patience.timeout.div_duration_f32(interval) as u32).clamp(2, MOST_TRIES);
        self.socket
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(probes))
    }

    /// Lifts the handshake's time limit, which would also end a connection to a live peer that does not read.
    pub(crate) fn lift_time_limit(&self) -> io::Result<()> {
        self.socket.set_tcp_user_timeout(None)
    }

    #[inline]
    pub(crate) fn watch(&mut self, key: Key, events: EventFlags) -> io::Result<()> {
        self.seat.take(self.socket.as_fd(), key, events)
    }

    pub(crate) fn unwatch(&mut self) {
        self.seat.leave(self.socket.as_fd());
    }

    /// Returns how much the kernel took, which may be nothing.
    #[inline]
    pub(crate) fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        or_nothing(rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL))
    }

    /// As [`write`](Self::write).
    #[inline]
    pub(crate) fn write_parts(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        or_nothing(rustix::net::sendmsg(&self.socket, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL))
    }

    /// Returns how much had arrived, which may be nothing. The stream's end is an error.
    #[inline]
    pub(crate) fn read_into(&self, buffer: &mut [u8]) -> io::Result<usize> {
        unless_ended(rustix::net::recv(&self.socket, buffer, RecvFlags::empty()).map(|(count, _)| count))
    }

    /// Ends the connection in that direction, even if a forked child shares the socket.
    pub(crate) fn shut_down(&self, direction: Shutdown) {
        // Fails only for a connection that has ended already.
        let _ = self.socket.shutdown(direction);
    }

    /// Whether the peer's host has yet to acknowledge something.
    pub(crate) fn has_unacknowledged(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the request writes one int.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) == 0 && bytes > 0 }
    }

    /// How many segments have arrived, probes and acknowledgements included, where the kernel counts them.
    pub(crate) fn segments_heard(&self) -> Option<u32> {
        let (mut info, mut len) = (MaybeUninit::<tcp_info>::zeroed(), size_of::<tcp_info>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `tcp_info`.
        let info = unsafe {
            libc::getsockopt(
                self.socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                info.as_mut_ptr().cast(),
                &mut len,
            );
            info.assume_init()
        };
        Some(info.tcpi_segs_in).filter(|&count| count != 0)
    }
}

// SAFETY: the kernel fills the parts in order, and returns how many bytes it wrote.
unsafe impl Source for Stream {
    #[inline]
    unsafe fn read(&mut self, direct: Span, buffer: &mut [u8]) -> io::Result<usize> {
        if direct.is_empty() {
            return self.read_into(buffer);
        }
        let mut parts = [direct, Span::of_mut(buffer)]
            .map(|span| libc::iovec { iov_base: span.as_ptr().cast(), iov_len: span.len() });
        // SAFETY: both parts are writable. `direct` may be uninitialised, so no slice is made of it.
        let count = unsafe { libc::readv(self.socket.as_raw_fd(), parts.as_mut_ptr(), 2) };
        let failure = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        unless_ended(usize::try_from(count).map_err(failure))
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Stream {
    // Closing alone would leave the socket in the set while a forked child shares it.
    fn drop(&mut self) {
        self.unwatch();
    }
}

#[inline]
fn or_nothing(result: rustix::io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => Ok(other?),
    }
}

#[inline]
fn unless_ended(result: rustix::io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed its connection")),
        other => or_nothing(other),
    }
}

/// How many descriptors this process may have open.
pub(crate) fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// What to tell the user when `rank` cannot open another socket.
pub(crate) fn out_of_descriptors(rank: usize) -> String {
    format!("rank {rank} has run out of file descriptors, and tcp needs one for each peer: raise `ulimit -n`")
}
