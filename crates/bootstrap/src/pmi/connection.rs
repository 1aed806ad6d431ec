//! The socket to a PMI-1 server.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use polyrail_link::fork::CloseOnFork;
use polyrail_link::{Error, ErrorKind, Result};
use rustix::net::{AddressFamily, SendFlags, send, sockopt};

use super::wire::{Decoder, Message};
use crate::deadline::Deadline;
use crate::environment::Place;
use crate::private_socket::close_in_children;

pub(super) struct Connection {
    socket: CloseOnFork<OwnedFd>,
    decoder: Decoder,
}

impl Connection {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: CloseOnFork::new(socket.into()), decoder: Decoder::default() }
    }

    /// Uses a copy of the descriptor, since an MPI library in this process may use and close the original.
    pub(super) fn inherit(number: RawFd) -> Result<Self> {
        if !is_inherited_socket(number) {
            return Err(Error::bootstrap(format!(
                "PMI_FD is {number}, which is not a socket from a launcher; if a wrapper starts this program, let it \
                 keep that descriptor open; to run alone, unset PMI_FD and PMI_SIZE"
            )));
        }
        close_in_children(number);
        // SAFETY: the descriptor was open a moment ago, and belongs to the launcher's protocol, not to the program.
        let copy = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned();
        copy.map(Self::new).map_err(|cause| Error::bootstrap(format!("cannot copy PMI_FD: {cause}")))
    }

    /// Connects to `host:port`, where the server tells the process with this `id` its place.
    pub(super) fn dial(address: &str, id: u32, deadline: Deadline) -> Result<(Self, Place)> {
        let refused = |cause| Error::bootstrap(format!("PMI_PORT is {address:?}: {cause}; to run alone, unset it"));
        let mut connection = Self::new(deadline.connect(address).map_err(refused)?);
        connection.call(&format!("initack pmiid={id}"), "initack", deadline)?;
        let size = connection.expect("set", deadline)?.parse("size")?;
        let rank = connection.expect("set", deadline)?.parse("rank")?;
        let _debug = connection.expect("set", deadline)?;
        Ok((connection, Place::new(rank, size)?))
    }

    /// Sends a request, and waits for its `reply`. Servers take only one request at a time.
    pub(super) fn call(&mut self, request: &str, reply: &str, deadline: Deadline) -> Result<Message> {
        check_reply(self.exchange(request, deadline)?, reply)
    }

    /// Sends a request, and returns the next message, whatever it says.
    pub(super) fn exchange(&mut self, request: &str, deadline: Deadline) -> Result<Message> {
        deadline.begin_wait().map_err(lost)?;
        deadline.send_all(&self.socket, format!("cmd={request}\n").as_bytes()).map_err(lost)?;
        self.receive(deadline)
    }

    /// Sends a request that has no reply, without blocking.
    pub(super) fn notify(&self, request: &str) {
        let _ = send(&self.socket, format!("cmd={request}\n").as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    fn expect(&mut self, reply: &str, deadline: Deadline) -> Result<Message> {
        check_reply(self.receive(deadline)?, reply)
    }

    fn receive(&mut self, deadline: Deadline) -> Result<Message> {
        let mut bytes = [0; 2048];
        loop {
            if let Some(message) = self.decoder.take()? {
                return Ok(message);
            }
            let received = deadline.receive(&self.socket, &mut bytes).map_err(lost)?;
            self.decoder.feed(&bytes[..received]);
        }
    }
}

/// A socket that closes on exec was not inherited: the number has been reused, and the socket is the program's.
pub(super) fn is_inherited_socket(number: RawFd) -> bool {
    // SAFETY: `fcntl` accepts any number, and returns 0 only for an open descriptor, which is then only queried.
    unsafe {
        libc::fcntl(number, libc::F_GETFD) == 0
            && sockopt::socket_domain(BorrowedFd::borrow_raw(number)) == Ok(AddressFamily::UNIX)
    }
}

/// Fails unless `message` is the `expected` command, and reports success.
pub(super) fn check_reply(message: Message, expected: &str) -> Result<Message> {
    if message.command() == expected && message.is_success() {
        Ok(message)
    } else if let Ok(rank) = message.parse("exited") {
        // Only `polyrail run` says this.
        Err(ErrorKind::PeerFailed { rank, cause: "it exited before it met the others".into() }.into())
    } else {
        Err(Error::bootstrap(format!("the launcher answered {message}")))
    }
}

fn lost(cause: std::io::Error) -> Error {
    match cause.kind() {
        std::io::ErrorKind::TimedOut => Error::bootstrap(cause),
        _ => Error::bootstrap(format!("the launcher is gone: {cause}")),
    }
}
