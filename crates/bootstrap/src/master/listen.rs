//! How rank 0 admits the other ranks. No caller can hold up another, whatever it sends or withholds.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};

use bytemuck::Zeroable;
use polyrail_link::fork::CloseOnFork;
use polyrail_link::{Challenge, Error, Result, Secret};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::Venue;
use super::channel::{Channel, DOWN};
use super::handshake::{Answer, Greeting, Hello, Meeting, PROTOCOL, Verdict};
use crate::deadline::Deadline;
use crate::environment::Place;

/// How many callers may be unproved at once. The oldest makes room, and calls again if it is a rank.
const MAX_UNPROVED: usize = 256;

/// The channels to ranks 1 and up. The port is free again afterwards.
pub(super) fn admit_all(venue: &Venue, size: usize, secret: &Secret, deadline: Deadline) -> Result<Vec<Channel>> {
    let listener = bind(venue).map(CloseOnFork::new).map_err(|cause| {
        let advice = "choose a free one for all ranks with POLYRAIL_MASTER_PORT";
        Error::bootstrap(format!("rank 0 cannot listen on port {}: {cause}; {advice}", venue.port))
    })?;
    let mut door = Door { listener, size, secret, unproved: VecDeque::new(), admitted: BTreeMap::new() };
    while door.admitted.len() < size - 1 {
        door.step(deadline).map_err(|cause| door.explain(&cause))?;
    }
    Ok(door.admitted.into_values().collect())
}

/// The addresses to try to listen on, narrowest first, given the `addresses` that the host resolves to here.
pub(super) fn list_bind_addresses(venue: &Venue, addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let everywhere =
        [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()].map(|ip| SocketAddr::new(ip, venue.port));
    let is_literal = venue.host.parse::<IpAddr>().is_ok();
    // Debian resolves a host's own name to 127.0.1.1, but other hosts reach that name over the network.
    let is_local_name = venue
        .host
        .to_lowercase()
        .split(['.', '-'])
        .any(|label| label == "loopback" || label.trim_end_matches(['4', '6']) == "localhost");
    let is_loopback = !addresses.is_empty() && addresses.iter().all(|address| address.ip().is_loopback());
    if is_loopback && (is_literal || is_local_name) {
        addresses
    } else if is_literal {
        // It is not this host's own if it is a service's or a router's.
        [&addresses[..], &everywhere].concat()
    } else {
        // A name may mean another address to the callers, or none yet.
        everywhere.into()
    }
}

/// Listens as narrowly as the venue allows.
pub(super) fn bind(venue: &Venue) -> io::Result<TcpListener> {
    let addresses = (venue.host.as_str(), venue.port).to_socket_addrs().into_iter().flatten().collect();
    let mut listener = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in list_bind_addresses(venue, addresses) {
        // A taken port is not a reason to listen more widely.
        if listener.as_ref().is_err_and(|cause: &io::Error| cause.kind() != io::ErrorKind::AddrInUse) {
            listener = TcpListener::bind(address);
        }
    }
    listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
}

struct Door<'a> {
    listener: CloseOnFork<TcpListener>,
    size: usize,
    secret: &'a Secret,
    unproved: VecDeque<Caller>,
    admitted: BTreeMap<usize, Channel>,
}

struct Caller {
    stream: CloseOnFork<TcpStream>,
    greeting: Greeting,
    hello: Hello,
    filled: usize,
}

impl Door<'_> {
    fn step(&mut self, deadline: Deadline) -> io::Result<()> {
        let callers = self.unproved.iter().map(|caller| PollFd::new(&caller.stream, PollFlags::IN));
        let mut polled: Vec<_> = callers.chain([PollFd::new(&self.listener, PollFlags::IN)]).collect();
        deadline.wait(&mut polled)?;
        let ready: Vec<_> = polled.iter().map(|polled| !polled.revents().is_empty()).collect();
        for (caller, is_ready) in std::mem::take(&mut self.unproved).into_iter().zip(ready) {
            if is_ready { self.hear(caller) } else { self.unproved.push_back(caller) }
        }
        self.greet()
    }

    fn greet(&mut self) -> io::Result<()> {
        let mut stream = match self.listener.accept() {
            Ok((stream, _)) => CloseOnFork::new(stream),
            Err(cause) if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE)) => {
                let is_needed = self.unproved.pop_front().is_none() && self.admitted.len() < self.size - 1;
                return if is_needed { Err(io::Error::other(format!("{cause}; raise `ulimit -n`"))) } else { Ok(()) };
            }
            // Nobody is there, or the caller has gone already.
            Err(_) => return Ok(()),
        };
        let greeting = Greeting { protocol: PROTOCOL, challenge: Challenge::random().map_err(io::Error::other)?.0 };
        let prepared = stream.set_nonblocking(true).and(stream.set_nodelay(true));
        if prepared.and_then(|()| stream.write_all(bytemuck::bytes_of(&greeting))).is_ok() {
            if self.unproved.len() == MAX_UNPROVED {
                self.unproved.pop_front();
            }
            self.unproved.push_back(Caller { stream, greeting, hello: Hello::zeroed(), filled: 0 });
        }
        Ok(())
    }

    fn hear(&mut self, mut caller: Caller) {
        match caller.stream.read(&mut bytemuck::bytes_of_mut(&mut caller.hello)[caller.filled..]) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
            Ok(received) => caller.filled += received,
        }
        if caller.filled < size_of::<Hello>() {
            return self.unproved.push_back(caller);
        }
        let Caller { mut stream, greeting, hello, .. } = caller;
        let judged =
            Meeting::accept(self.secret, greeting, hello).map(|meeting| (self.judge(meeting.caller()), meeting));
        let answer = judged.as_ref().map_or(Answer::zeroed(), |(verdict, meeting)| meeting.answer(*verdict));
        if stream.write_all(bytemuck::bytes_of(&answer)).is_ok()
            && let Some((Verdict::Welcome, meeting)) = judged
        {
            self.admitted.insert(meeting.caller().rank, Channel { stream, meeting, roles: DOWN });
        }
    }

    /// A rank that was restarted takes its predecessor's place.
    fn judge(&self, Place { rank, size }: Place) -> Verdict {
        if size != self.size || rank >= size {
            Verdict::OtherSize
        } else if rank == 0 || self.admitted.get(&rank).is_some_and(Channel::is_open) {
            Verdict::RankTaken
        } else {
            Verdict::Welcome
        }
    }

    fn explain(&self, cause: &io::Error) -> Error {
        let first = (1..self.size).find(|rank| !self.admitted.contains_key(rank)).unwrap_or_default();
        let missing = match self.size - 1 - self.admitted.len() {
            0 | 1 => format!("rank {first}"),
            count => format!("rank {first} and {} more", count - 1),
        };
        let address = self.listener.local_addr().map_or_else(|cause| cause.to_string(), |address| address.to_string());
        Error::bootstrap(format!("waiting on {address} for {missing}: {cause}")).with_peer(first)
    }
}
