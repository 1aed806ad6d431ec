//! Makes the one connection of each pair of ranks: it listens, calls, and settles crossed calls.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use polyrail_link::{Challenge, Error, HostId, Result, Setup};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};

use crate::dial::{Caller, Dial};
use crate::handshake::{self, Answer, Awaited, Greeting, Hello, Meeting, Party, Verdict};
use crate::network::{MOST_ADDRESSES, Network, Origin, Route};
use crate::poller::{Key, Poller};
use crate::socket::{Patience, Stream, descriptor_limit, is_out_of_descriptors, out_of_descriptors};

const ACCEPTS_PER_POLL: usize = 16;
/// How many callers may be in their handshake, beyond one for each rank.
const EXTRA_STRANGERS: usize = 64;
/// How long the listeners rest when the system cannot accept a call.
const REST: Duration = Duration::from_millis(50);

/// What each rank tells the others at the start.
#[derive(Serialize, Deserialize)]
struct Card {
    instance: Challenge,
    peer_timeout: Duration,
    /// Loopback, and then the addresses for other hosts, best first.
    addresses: Vec<SocketAddr>,
}

/// A caller who has proved nothing yet.
struct Stranger {
    stream: Stream,
    challenge: Challenge,
    hello: Awaited<Hello>,
}

/// Where things stand with a peer that has been spoken to.
enum Line {
    Dialling(Box<Dial>),
    Connected,
    Ended,
}

/// The listeners, and every connection until it is authenticated.
pub(crate) struct Switchboard {
    caller: Caller,
    network: Network,
    cards: Vec<Card>,
    hosts: Vec<HostId>,
    listeners: Vec<Stream>,
    /// Oldest first. They have no deadline, since a rank may compute between its steps: the oldest makes room instead.
    strangers: BTreeMap<u64, Stranger>,
    strangers_seen: u64,
    most_strangers: usize,
    /// Given up to tell a caller that no other descriptor is left.
    reserve: Option<OwnedFd>,
    lines: FxHashMap<usize, Line>,
    proven: FxHashSet<(HostId, IpAddr)>,
    /// Peers whose connection has been made or has failed, for the rail to collect.
    pub(crate) settled: VecDeque<(usize, Result<Stream, String>)>,
}

impl Switchboard {
    /// Listens, and learns where the other ranks do.
    pub(crate) async fn open(setup: &mut Setup<'_>) -> Result<(Self, Poller)> {
        let (mine, card) = match prepare(setup) {
            Ok((mine, card)) => (Some(mine), Ok(card)),
            Err(error) => (None, Err(error)),
        };
        let cards = setup.share(card).await?;
        let Opened { poller, network, listeners } = mine.expect("sharing fails when this rank has failed");
        let timeout = setup.settings.peer_timeout;
        let shortest = cards.iter().map(|card| card.peer_timeout).fold(timeout, Duration::min);
        let party = Party { rank: setup.rank, instance: cards[setup.rank].instance };
        let switchboard = Self {
            caller: Caller { party, secret: setup.secret.clone(), patience: Patience::new(timeout, shortest) },
            network,
            cards,
            hosts: setup.hosts.to_vec(),
            listeners,
            strangers: BTreeMap::new(),
            strangers_seen: 0,
            most_strangers: ((setup.size + EXTRA_STRANGERS) as u64).min(descriptor_limit() / 4) as usize,
            reserve: poller.descriptor().try_clone_to_owned().ok(),
            lines: FxHashMap::default(),
            proven: FxHashSet::default(),
            settled: VecDeque::new(),
        };
        Ok((switchboard, poller))
    }

    pub(crate) fn patience(&self) -> Patience {
        self.caller.patience
    }

    pub(crate) fn is_peer(&self, rank: usize) -> bool {
        rank < self.cards.len() && rank != self.caller.party.rank
    }

    pub(crate) fn is_on_this_host(&self, peer: usize) -> bool {
        self.hosts[peer] == self.hosts[self.caller.party.rank]
    }

    /// Calls `peer`, unless it has been spoken to.
    pub(crate) fn call(&mut self, peer: usize, poller: &mut Poller) {
        if self.lines.contains_key(&peer) {
            return;
        }
        let addresses = &self.cards[peer].addresses;
        let dial = if self.is_on_this_host(peer) {
            Dial::new(self.party(peer), addresses.iter().take(1).map(|&to| (Route { to, from: None }, true)))
        } else {
            let is_proven = |route: &Route| self.proven.contains(&(self.hosts[peer], route.to.ip()));
            let routes = self.network.routes(addresses);
            Dial::new(self.party(peer), routes.iter().map(|route| (route.clone(), is_proven(route))))
        };
        self.lines.insert(peer, Line::Dialling(Box::new(dial)));
        self.advance_dial(peer, poller);
    }

    /// Never connects to `peer` again.
    pub(crate) fn end(&mut self, peer: usize) {
        self.lines.insert(peer, Line::Ended);
        self.settled.retain(|(settled, _)| *settled != peer);
    }

    /// Stops listening and calling.
    pub(crate) fn close(&mut self) {
        self.listeners.drain(..).for_each(|listener| listener.shut_down(std::net::Shutdown::Both));
        self.strangers.clear();
        self.lines.clear();
        self.settled.clear();
    }

    /// Does what waited for the timer.
    pub(crate) fn on_timer(&mut self, poller: &mut Poller) {
        let dialling =
            self.lines.iter().filter(|(_, line)| matches!(line, Line::Dialling(dial) if dial.has_more_to_try()));
        for peer in dialling.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            self.advance_dial(peer, poller);
        }
        for (index, listener) in self.listeners.iter_mut().enumerate() {
            if listener.watch(Key::Listener(index), EventFlags::IN).is_err() {
                poller.wake_by(Instant::now() + REST);
            }
        }
    }

    pub(crate) fn advance_dial(&mut self, peer: usize, poller: &mut Poller) {
        let Some(Line::Dialling(dial)) = self.lines.get_mut(&peer) else { return };
        let Some(dialled) = dial.advance(&self.caller, poller) else { return };
        if let Ok((_, address)) = &dialled {
            self.proven.insert((self.hosts[peer], address.ip()));
        }
        self.settle(peer, dialled.map(|(stream, _)| stream));
    }

    /// Takes a few calls on one listener.
    pub(crate) fn accept(&mut self, index: usize, poller: &mut Poller) {
        for _ in 0..ACCEPTS_PER_POLL {
            let taken = match self.listeners[index].accept(poller) {
                Ok(stream) => {
                    // A caller who has gone already is no concern of the job.
                    let _ = self.greet(stream);
                    Ok(())
                }
                Err(error) if is_out_of_descriptors(&error) => self.turn_away(index, poller),
                Err(error) => Err(error),
            };
            match taken {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    polyrail_link::log!(WARN, %error, "tcp cannot accept a connection");
                    self.listeners[index].unwatch();
                    return poller.wake_by(Instant::now() + REST);
                }
            }
        }
    }

    /// Reads a stranger's hello, and answers it once it is whole.
    pub(crate) fn hear(&mut self, number: u64) {
        let Some(stranger) = self.strangers.get_mut(&number) else { return };
        let Some(hello) = stranger.hello.receive(&stranger.stream).transpose() else { return };
        let (Some(Stranger { stream, challenge, .. }), Ok(hello)) = (self.strangers.remove(&number), hello) else {
            return;
        };
        let meeting = hello.rank().filter(|&rank| self.is_peer(rank)).map(|rank| Meeting {
            caller: self.party(rank),
            listener: self.caller.party,
            callers_challenge: hello.challenge(),
            listeners_challenge: challenge,
        });
        let Some(meeting) = meeting.filter(|meeting| meeting.is_proved_by(&self.caller.secret, &hello)) else {
            polyrail_link::log!(DEBUG, "tcp turned away a caller without the job's secret");
            let _ = handshake::send(&stream, &Answer::zeroed());
            return;
        };
        let peer = meeting.caller.rank;
        let verdict = match self.lines.get(&peer) {
            // When both hellos are out, both ends keep the lower rank's call.
            Some(Line::Dialling(dial)) if dial.is_introduced() && self.caller.party.rank < peer => Verdict::Crossed,
            Some(Line::Dialling(_)) | None => Verdict::Welcome,
            Some(Line::Connected) => Verdict::Crossed,
            Some(Line::Ended) => Verdict::Dismissed,
        };
        if handshake::send(&stream, &meeting.answer(&self.caller.secret, verdict)).is_ok()
            && verdict == Verdict::Welcome
        {
            self.settle(peer, Ok(stream));
        }
    }

    fn party(&self, rank: usize) -> Party {
        Party { rank, instance: self.cards[rank].instance }
    }

    fn settle(&mut self, peer: usize, outcome: Result<Stream, String>) {
        self.lines.insert(peer, if outcome.is_ok() { Line::Connected } else { Line::Ended });
        self.settled.push_back((peer, outcome));
    }

    fn greet(&mut self, mut stream: Stream) -> io::Result<()> {
        let challenge = Challenge::random().map_err(io::Error::other)?;
        handshake::send(&stream, &Greeting::new(self.caller.party, challenge, false))?;
        self.strangers_seen += 1;
        stream.watch(Key::Stranger(self.strangers_seen), EventFlags::IN)?;
        if self.strangers.len() >= self.most_strangers {
            self.drop_oldest_stranger();
        }
        self.strangers.insert(self.strangers_seen, Stranger { stream, challenge, hello: Awaited::new() });
        Ok(())
    }

    fn drop_oldest_stranger(&mut self) {
        if let Some((&oldest, _)) = self.strangers.first_key_value() {
            // Its hello may be waiting.
            self.hear(oldest);
            self.strangers.remove(&oldest);
        }
    }

    /// Tells one caller that there is no descriptor for it, and makes room for its next call if strangers hold any.
    fn turn_away(&mut self, index: usize, poller: &Poller) -> io::Result<()> {
        self.reserve = None;
        let greeting = Greeting::new(self.caller.party, Challenge([0; 16]), true);
        let told = self.listeners[index].accept(poller).map(|stream| drop(handshake::send(&stream, &greeting)));
        self.reserve = poller.descriptor().try_clone_to_owned().ok();
        if told.is_ok() {
            self.drop_oldest_stranger();
        }
        told
    }
}

/// Listens on loopback, for the ranks of this host.
pub(crate) fn listen_on_loopback(poller: &Poller) -> io::Result<Stream> {
    let [first, second] = &Origin::LOOPBACKS;
    Stream::listen(poller, first).or_else(|error| Stream::listen(poller, second).map_err(|_| error))
}

/// What a rank has opened before it hears from the others.
struct Opened {
    poller: Poller,
    network: Network,
    listeners: Vec<Stream>,
}

/// This rank's part of opening, which may fail on it alone.
fn prepare(setup: &Setup<'_>) -> Result<(Opened, Card)> {
    let cannot_listen = |cause: io::Error| match is_out_of_descriptors(&cause) {
        true => Error::transport(out_of_descriptors(setup.rank)),
        false => Error::transport(format!("tcp cannot listen: {cause}")),
    };
    let poller = Poller::new().map_err(cannot_listen)?;
    let mut listeners = vec![listen_on_loopback(&poller).map_err(cannot_listen)?];
    let network = match setup.argument {
        None if setup.is_one_host() => Network::default(),
        wanted => Network::discover(wanted)?,
    };
    if !setup.is_one_host() {
        let mut cause = io::Error::other("it has only loopback and link-local addresses, and the job spans hosts");
        for origin in network.origins().take(MOST_ADDRESSES) {
            match Stream::listen(&poller, &origin) {
                Ok(listener) => listeners.push(listener),
                Err(error) if is_out_of_descriptors(&error) => return Err(cannot_listen(error)),
                Err(error) => cause = io::Error::other(format!("{}: {error}", origin.address)),
            }
        }
        if listeners.len() == 1 {
            return Err(cannot_listen(cause));
        }
    }
    let announce = |(index, listener): (usize, &mut Stream)| {
        listener.watch(Key::Listener(index), EventFlags::IN)?;
        listener.local_address()
    };
    let addresses = listeners.iter_mut().enumerate().map(announce).collect::<io::Result<_>>().map_err(cannot_listen)?;
    let card = Card { instance: Challenge::random()?, peer_timeout: setup.settings.peer_timeout, addresses };
    Ok((Opened { poller, network, listeners }, card))
}
