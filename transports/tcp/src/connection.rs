//! An authenticated connection to one peer.

use std::io;
use std::net::Shutdown;
use std::time::Instant;

use polyrail_link::{Error, Inbox, Label, Span, Started, Token};
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::poller::Key;
use crate::reader::{Reader, Spares};
use crate::socket::{Patience, Stream};
use crate::writer::Writer;

/// How many times in each timeout the peer's host is checked for signs of life.
pub(crate) const CHECKS_PER_TIMEOUT: u32 = 8;
/// Silence begins up to one check before the first that sees it, and the last may be late.
const SILENT_CHECKS: u32 = CHECKS_PER_TIMEOUT - 2;

pub(crate) struct Connection {
    peer: usize,
    stream: Stream,
    reader: Reader,
    writer: Writer,
    /// What broke the sending half. The connection lives on until all that arrived has been read.
    broken: Option<io::Error>,
    /// `None` on loopback, which cannot fall silent.
    pulse: Option<Pulse>,
    /// The arrivals through epoll since it was last read directly.
    pub(crate) heat: u32,
}

#[derive(Default)]
struct Pulse {
    segments: Option<u32>,
    silent_checks: u32,
}

impl Connection {
    /// `patience` is for a peer on another host.
    pub(crate) fn new(peer: usize, stream: Stream, patience: Option<Patience>) -> io::Result<Self> {
        stream.lift_time_limit()?;
        patience.map(|patience| stream.keep_alive(patience)).transpose()?;
        let pulse = patience.map(|_| Pulse { segments: stream.segments_heard(), silent_checks: 0 });
        let (reader, writer) = Default::default();
        let mut connection = Self { peer, stream, reader, writer, broken: None, pulse, heat: 0 };
        connection.watch()?;
        Ok(connection)
    }

    /// Whether it takes nothing until the socket is writable again.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.writer.is_full()
    }

    /// Has epoll report arrivals, and room if the connection is full.
    #[inline]
    pub(crate) fn watch(&mut self) -> io::Result<()> {
        let events = if self.is_full() { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        self.stream.watch(Key::Connection(self.peer), events)
    }

    pub(crate) fn unwatch(&mut self) {
        self.stream.unwatch();
    }

    #[inline]
    pub(crate) fn send_frame(&mut self, scratch: &mut Vec<u8>, head: &[u8], body: &[u8]) -> bool {
        self.writer.frame(&self.stream, scratch, head, body).unwrap_or_else(|error| {
            self.stop_sending(error);
            false
        })
    }

    /// # Safety
    ///
    /// As for [`Link::send_chunk`](polyrail_link::Link::send_chunk).
    pub(crate) unsafe fn send_chunk(
        &mut self,
        scratch: &mut Vec<u8>,
        label: Label,
        body: Span,
        token: Token,
    ) -> Started {
        // SAFETY: the caller's promise.
        unsafe { self.writer.chunk(&self.stream, scratch, label, body, token) }.unwrap_or_else(|error| {
            self.stop_sending(error);
            Started::Full
        })
    }

    /// Uses the room that the socket has again.
    pub(crate) fn flush(&mut self, inbox: &mut dyn Inbox) -> io::Result<()> {
        match self.writer.flush(&self.stream) {
            Ok(Some(token)) => inbox.finished(token, Ok(())),
            Ok(None) => {}
            Err(error) => self.stop_sending(error),
        }
        self.watch()
    }

    /// Delivers some of what has arrived, and returns whether there was anything.
    #[inline]
    pub(crate) fn receive(&mut self, spares: &mut Spares, inbox: &mut dyn Inbox) -> io::Result<bool> {
        // A failed write takes the socket's error, and leaves the reader a bare end of stream.
        let cause =
            |error| self.broken.take().filter(|first| first.kind() != io::ErrorKind::BrokenPipe).unwrap_or(error);
        self.reader.pull(&mut self.stream, spares, self.peer, inbox).map_err(cause)
    }

    /// Ends the connection if the peer's host has sent nothing for too many checks, not even a keepalive probe.
    ///
    /// The kernel's keepalive does not run while data waits to be sent, and its user timeout cannot tell a silent host
    /// from a peer that does not read.
    pub(crate) fn check_pulse(&mut self) {
        let Some(pulse) = &mut self.pulse else { return };
        let segments = self.stream.segments_heard();
        pulse.silent_checks =
            if segments.is_some() && segments == pulse.segments { pulse.silent_checks + 1 } else { 0 };
        pulse.segments = segments;
        if pulse.silent_checks >= SILENT_CHECKS {
            self.stop_sending(io::Error::other("its host has fallen silent (see POLYRAIL_PEER_TIMEOUT)"));
        }
    }

    /// Makes reads find the end of the stream, after what has arrived.
    #[cold]
    fn stop_sending(&mut self, cause: io::Error) {
        self.broken.get_or_insert(cause);
        self.stream.shut_down(Shutdown::Both);
    }

    /// Closes the socket, and returns what the engine is still owed.
    pub(crate) fn abandon(mut self) -> Debts {
        self.stream.shut_down(Shutdown::Both);
        Debts { token: self.writer.abandon(), placement: self.reader.abandon() }
    }

    /// One step of closing. Returns whether the peer's host has yet to receive something, and still may.
    fn is_still_sending(&mut self, discard: &mut [u8]) -> bool {
        if self.writer.flush(&self.stream).is_err() {
            return false;
        }
        if !self.writer.has_rest() {
            self.stream.shut_down(Shutdown::Write);
        }
        // Reading lets a peer that is closing too finish its own writes.
        self.stream.read_into(discard).is_ok() && (self.writer.has_rest() || self.stream.has_unacknowledged())
    }
}

/// Closes each connection once its peer's host has all that was sent, or at `deadline`.
///
/// A socket that is closed while input arrives is reset, and loses what it has not yet sent.
pub(crate) fn close_all(mut connections: Vec<Connection>, deadline: Option<Instant>) {
    // No event announces an acknowledgement.
    const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
    let mut discard = vec![0; 64 << 10];
    loop {
        connections.retain_mut(|connection| connection.is_still_sending(&mut discard));
        if connections.is_empty() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return;
        }
        let mut waits: Vec<_> = connections.iter().map(|open| PollFd::new(&open.stream, PollFlags::IN)).collect();
        // A signal only shortens the wait.
        let _ = rustix::event::poll(&mut waits, Some(&TICK));
    }
}

/// The reports that an ended connection owes.
#[derive(Default)]
pub(crate) struct Debts {
    token: Option<Token>,
    placement: Option<(Label, usize)>,
}

impl Debts {
    pub(crate) fn pay(self, peer: usize, cause: &str, inbox: &mut dyn Inbox) {
        let failure = || Err(Error::transport(cause).with_peer(peer));
        if let Some(token) = self.token {
            inbox.finished(token, failure());
        }
        if let Some((label, len)) = self.placement {
            inbox.landed(label, len, failure());
        }
    }
}
