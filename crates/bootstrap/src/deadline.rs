//! Bounded waits on sockets, which leave the sockets' own flags and timeouts as they are.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::Duration;

use polyrail_link::settings::StartDeadline;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

/// The end of the time that `start_timeout` allows for one step.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    end: StartDeadline,
    allowed: Duration,
}

impl Deadline {
    pub(crate) fn after(allowed: Duration) -> Self {
        Self { end: StartDeadline::after(allowed), allowed }
    }

    /// How long the caller may block before it calls this again. It is never zero.
    pub(crate) fn begin_wait(self) -> io::Result<Duration> {
        self.end.begin_wait().ok_or_else(|| self.missed())
    }

    /// The time left, up to `limit`, for a wait that cannot be resumed.
    pub(crate) fn begin_wait_up_to(self, limit: Duration) -> io::Result<Duration> {
        self.end.begin_wait_up_to(limit).ok_or_else(|| self.missed())
    }

    fn missed(self) -> io::Error {
        let cause = format!("no answer within {:?} (POLYRAIL_START_TIMEOUT)", self.allowed);
        io::Error::new(io::ErrorKind::TimedOut, cause)
    }

    /// Connects to the first of a name's addresses that accepts.
    pub(crate) fn connect(self, name: impl ToSocketAddrs) -> io::Result<TcpStream> {
        /// An address that swallows packets must not keep the next from being tried.
        const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
        /// The most that one name lookup counts towards the deadline.
        const LOOKUP_LIMIT: Duration = Duration::from_secs(30);
        self.begin_wait_up_to(LOOKUP_LIMIT)?;
        let mut stream = Err(io::Error::other("the name has no address"));
        for address in name.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, self.begin_wait_up_to(CONNECT_TIMEOUT)?));
        }
        stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
    }

    /// Receives exactly `length` bytes. Memory is taken only as they arrive.
    pub(crate) fn receive_exactly(self, socket: impl AsFd, length: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, mut chunk) = (Vec::new(), [0; 1 << 14]);
        while bytes.len() < length {
            let wanted = chunk.len().min(length - bytes.len());
            let received = self.receive(&socket, &mut chunk[..wanted])?;
            bytes.extend_from_slice(&chunk[..received]);
        }
        Ok(bytes)
    }

    /// Receives at least one byte.
    pub(crate) fn receive(self, socket: impl AsFd, into: &mut [u8]) -> io::Result<usize> {
        match self.retry(&socket, PollFlags::IN, || recv(&socket, &mut *into, RecvFlags::DONTWAIT))? {
            (0, _) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
            (received, _) => Ok(received),
        }
    }

    pub(crate) fn send_all(self, socket: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            bytes = &bytes[self.retry(&socket, PollFlags::OUT, || send(&socket, bytes, flags))?..];
        }
        Ok(())
    }

    fn retry<T>(
        self,
        socket: impl AsFd,
        ready: PollFlags,
        mut attempt: impl FnMut() -> Result<T, Errno>,
    ) -> io::Result<T> {
        loop {
            match attempt() {
                Err(Errno::AGAIN | Errno::INTR) => self.wait(&mut [PollFd::new(&socket, ready)])?,
                done => return Ok(done?),
            }
        }
    }

    /// Sleeps until a descriptor may be ready, or for a fraction of a second.
    pub(crate) fn wait(self, descriptors: &mut [PollFd<'_>]) -> io::Result<()> {
        match poll(descriptors, self.begin_wait()?.try_into().ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(cause) => Err(cause.into()),
        }
    }
}
