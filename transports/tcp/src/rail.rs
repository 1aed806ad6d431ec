//! The rail: its connections, and how they are polled.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use polyrail_link::{Error, Inbox, Label, Link, Nap, Profile, Result, Settings, Setup, Span, Started, Token};
use rustc_hash::FxHashMap;
use rustix::event::epoll::EventFlags;

use crate::connection::{self, CHECKS_PER_TIMEOUT, Connection, Debts};
use crate::poller::{Key, Poller};
use crate::reader::Spares;
use crate::switchboard::{Switchboard, listen_on_loopback};
use crate::wire::{MAX_CHUNK, MAX_FRAME};

/// How many connections are read directly. Each costs every poll a system call, but spares each of its arrivals two:
/// the sender's wake-up of the epoll set, and our look at it.
const MOST_HOT: usize = 2;
/// The arrivals that make a connection hot.
const HOT_AFTER: u32 = 8;
/// The empty reads in a row that make it cold again.
const COLD_AFTER: u32 = 4096;
/// While some connections are hot, how often an idle poll looks at the cold ones.
const LOOK_FOR_COLD: Duration = Duration::from_micros(1);
/// While some connections are hot, how often any poll looks at the epoll set.
const LOOK_AT_LEAST: Duration = Duration::from_micros(50);

/// A connection that is read directly, and is not in the epoll set.
struct Hot {
    peer: usize,
    empty_reads: u32,
}

/// A peer whose end the next poll reports.
struct Ended {
    peer: usize,
    debts: Debts,
    /// `None` if the engine itself gave up on the peer.
    cause: Option<String>,
}

/// A rail over TCP, with one connection to each peer that has been spoken to.
pub struct Tcp {
    poller: Poller,
    switchboard: Switchboard,
    connections: FxHashMap<usize, Connection>,
    hot: Vec<Hot>,
    ended: Vec<Ended>,
    last_look: Instant,
    next_pulse_check: Option<Instant>,
    close_timeout: Duration,
    spares: Spares,
    ready: Vec<(Key, EventFlags)>,
    scratch: Vec<u8>,
}

impl Tcp {
    /// Whether the rail can run here, and why not.
    pub fn probe(_settings: &Settings) -> Result<()> {
        let listened = Poller::new().and_then(|poller| listen_on_loopback(&poller));
        listened.map(drop).map_err(|cause| Error::transport(format!("tcp cannot listen on loopback: {cause}")))
    }

    /// Listens, and exchanges addresses with the other ranks. [`Setup::argument`] may name an interface or a subnet.
    ///
    /// Dropping the future closes the listeners, and leaves the other ranks waiting in the exchange.
    pub async fn open(setup: &mut Setup<'_>) -> Result<Self> {
        let (switchboard, poller) = Switchboard::open(setup).await?;
        Ok(Self {
            poller,
            switchboard,
            connections: FxHashMap::default(),
            hot: Vec::new(),
            ended: Vec::new(),
            last_look: Instant::now(),
            next_pulse_check: None,
            close_timeout: setup.settings.get_close_timeout(),
            spares: Spares::default(),
            ready: Vec::new(),
            scratch: Vec::new(),
        })
    }

    /// Sends on the connection to `peer`, if there is one yet, and has epoll report room if that filled it.
    #[inline]
    fn send<T>(&mut self, peer: usize, send: impl FnOnce(&mut Connection, &mut Vec<u8>) -> T) -> Option<T> {
        let Some(connection) = self.connections.get_mut(&peer) else {
            self.connect(peer);
            return None;
        };
        let sent = send(connection, &mut self.scratch);
        if connection.is_full() {
            self.cool(peer);
        }
        Some(sent)
    }

    /// Leaves the connection to epoll.
    fn cool(&mut self, peer: usize) {
        self.hot.retain(|hot| hot.peer != peer);
        let Some(connection) = self.connections.get_mut(&peer) else { return };
        connection.heat = 0;
        if let Err(error) = connection.watch() {
            self.end(peer, Some(error.to_string()));
        }
    }

    #[cold]
    fn end(&mut self, peer: usize, cause: Option<String>) {
        polyrail_link::log!(DEBUG, peer, cause, "tcp connection ended");
        self.hot.retain(|hot| hot.peer != peer);
        self.switchboard.end(peer);
        let debts = self.connections.remove(&peer).map(Connection::abandon).unwrap_or_default();
        self.ended.push(Ended { peer, debts, cause });
    }

    #[inline]
    fn read_hot(&mut self, inbox: &mut dyn Inbox) -> bool {
        let mut moved = false;
        // Backwards, since a connection may leave the list.
        for index in (0..self.hot.len()).rev() {
            let Hot { peer, empty_reads } = &mut self.hot[index];
            let peer = *peer;
            let connection = self.connections.get_mut(&peer).expect("a hot peer is connected");
            match connection.receive(&mut self.spares, inbox) {
                Ok(true) => (moved, *empty_reads) = (true, 0),
                Ok(false) if *empty_reads < COLD_AFTER => *empty_reads += 1,
                Ok(false) => self.cool(peer),
                Err(error) => self.end(peer, Some(error.to_string())),
            }
        }
        moved
    }

    fn is_time_to_look(&mut self, moved: bool) -> bool {
        let has_cold = self.connections.len() > self.hot.len();
        let now = Instant::now();
        let is_time = now >= self.last_look + if has_cold && !moved { LOOK_FOR_COLD } else { LOOK_AT_LEAST };
        if is_time {
            self.last_look = now;
        }
        is_time
    }

    /// Serves what epoll reports. Returns whether any of it concerned a peer.
    fn look(&mut self, inbox: &mut dyn Inbox) -> bool {
        let mut moved = false;
        self.poller.look(&mut self.ready);
        while let Some((key, events)) = self.ready.pop() {
            match key {
                Key::Connection(peer) => {
                    moved = true;
                    if let Err(error) = self.serve(peer, events, inbox) {
                        self.end(peer, Some(error.to_string()));
                    }
                }
                Key::Dial(peer) => self.switchboard.advance_dial(peer, &mut self.poller),
                Key::Listener(index) => self.switchboard.accept(index, &mut self.poller),
                Key::Stranger(number) => self.switchboard.hear(number),
                Key::Timer => self.on_timer(),
            }
        }
        moved
    }

    fn serve(&mut self, peer: usize, events: EventFlags, inbox: &mut dyn Inbox) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&peer) else { return Ok(()) };
        if events.contains(EventFlags::OUT) {
            connection.flush(inbox)?;
        }
        if events != EventFlags::OUT && connection.receive(&mut self.spares, inbox)? {
            connection.heat = connection.heat.saturating_add(1);
            if connection.heat >= HOT_AFTER && self.hot.len() < MOST_HOT && !connection.is_full() {
                connection.unwatch();
                self.hot.push(Hot { peer, empty_reads: 0 });
            }
        }
        Ok(())
    }

    fn on_timer(&mut self) {
        self.poller.clear_timer();
        self.switchboard.on_timer(&mut self.poller);
        match self.next_pulse_check {
            Some(due) if Instant::now() < due => self.poller.wake_by(due),
            Some(_) => {
                self.connections.values_mut().for_each(Connection::check_pulse);
                self.schedule_pulse_check();
            }
            None => {}
        }
    }

    fn schedule_pulse_check(&mut self) {
        let due = Instant::now() + self.switchboard.patience().timeout / CHECKS_PER_TIMEOUT;
        self.next_pulse_check = Some(due);
        self.poller.wake_by(due);
    }

    fn has_news(&self) -> bool {
        !self.switchboard.settled.is_empty() || !self.ended.is_empty()
    }

    /// Takes in new connections, and reports those that have ended.
    #[cold]
    fn tell_news(&mut self, inbox: &mut dyn Inbox) {
        while let Some((peer, outcome)) = self.switchboard.settled.pop_front() {
            let patience = (!self.switchboard.is_on_this_host(peer)).then(|| self.switchboard.patience());
            match outcome.and_then(|stream| Connection::new(peer, stream, patience).map_err(|error| error.to_string()))
            {
                Ok(connection) => {
                    polyrail_link::log!(DEBUG, peer, "tcp connected");
                    self.connections.insert(peer, connection);
                    if patience.is_some() && self.next_pulse_check.is_none() {
                        self.schedule_pulse_check();
                    }
                }
                Err(cause) => self.end(peer, Some(cause)),
            }
        }
        for Ended { peer, debts, cause } in self.ended.drain(..) {
            debts.pay(peer, cause.as_deref().unwrap_or("this rank has given up on it"), inbox);
            if let Some(cause) = cause {
                inbox.lost(peer, &cause);
            }
        }
    }
}

// SAFETY: lent and placed spans are touched only by system calls and copies that end before the call does, within their
// bounds. A connection forgets a span as it reports it.
unsafe impl Link for Tcp {
    fn profile(&self) -> Profile {
        let mut profile = Profile::new(MAX_FRAME);
        profile.eager_limit = 64 << 10;
        profile.packet = 32 << 10;
        profile.min_chunk = MAX_CHUNK;
        profile.max_chunk = MAX_CHUNK;
        profile.costly_poll = true;
        profile
    }

    fn reaches(&self, peer: usize) -> bool {
        self.switchboard.is_peer(peer)
    }

    fn connect(&mut self, peer: usize) {
        self.switchboard.call(peer, &mut self.poller);
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        self.send(peer, |connection, scratch| connection.send_frame(scratch, head, body)).unwrap_or(false)
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        // SAFETY: the caller's promise.
        let send = |connection: &mut Connection, scratch: &mut _| unsafe {
            connection.send_chunk(scratch, label, body, token)
        };
        self.send(peer, send).unwrap_or(Started::Full)
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        let mut moved = self.read_hot(inbox);
        if self.hot.is_empty() || self.is_time_to_look(moved) {
            moved |= self.look(inbox);
        }
        if self.has_news() {
            self.tell_news(inbox);
            moved = true;
        }
        moved
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.descriptor())
    }

    fn arm(&mut self) -> Nap {
        while let Some(hot) = self.hot.last() {
            self.cool(hot.peer);
        }
        if self.has_news() { Nap::Busy } else { Nap::UntilWoken }
    }

    fn disconnect(&mut self, peer: usize) {
        self.end(peer, None);
    }

    fn close(&mut self, orderly: bool) -> bool {
        self.switchboard.close();
        self.hot.clear();
        let wait = if orderly { self.close_timeout } else { Duration::ZERO };
        connection::close_all(
            self.connections.drain().map(|(_, open)| open).collect(),
            Instant::now().checked_add(wait),
        );
        true
    }
}
