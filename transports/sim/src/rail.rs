//! One rank's end of a simulated network.

use std::sync::{Mutex, PoisonError, Weak};

use polyrail_link::foreign::Backoff;
use std::ops::Range;

use polyrail_link::{
    Access, Direction, Error, Exposure, Inbox, Label, Link, Nap, Plan, Profile, Purpose, Result, Setup, Span,
};

use polyrail_link::{Started, Token, Transfer};

use crate::network::{Event, Payload, World};
use crate::{Conditions, Network};

/// The events that one poll handles.
const BUDGET: usize = 4096;

/// The networks of this process, where the ranks of a job find theirs.
static NETWORKS: Mutex<Vec<(u64, Weak<Mutex<World>>)>> = Mutex::new(Vec::new());

/// A simulated rail.
pub struct Sim {
    network: Network,
    rank: usize,
    backoff: Backoff,
}

impl Sim {
    pub(crate) fn new(network: Network, rank: usize) -> Self {
        Self { network, rank, backoff: Backoff::default() }
    }

    /// Opens the rail for a job whose ranks are threads of one process. The argument is the seed, as in `sim:7`.
    pub async fn open(setup: &mut Setup<'_>) -> Result<Self> {
        let seed = setup
            .argument
            .map_or(Ok(0), str::parse)
            .map_err(|_| Error::config("the argument of sim is a seed, as in sim:7"));
        let own = seed.map(|seed| Network::new(setup.size, Conditions::from_seed(seed), seed));
        let name = fastrand::u64(..);
        let networks = || NETWORKS.lock().unwrap_or_else(PoisonError::into_inner);
        if let (Ok(network), 0) = (&own, setup.rank) {
            let mut networks = networks();
            networks.retain(|(_, network)| network.strong_count() > 0);
            networks.push((name, std::sync::Arc::downgrade(&network.0)));
        }
        let name = setup.share(own.as_ref().map(|_| name).map_err(Error::clone)).await?[0];
        let found = networks().iter().find(|(known, _)| *known == name).and_then(|(_, network)| network.upgrade());
        let found =
            found.ok_or_else(|| Error::config("sim joins only the threads of one process, as in polyrail::testing"));
        setup.share(found.as_ref().map(drop).map_err(Error::clone)).await?;
        Ok(Self::new(Network(found?), setup.rank))
    }
}

impl World {
    /// Returns whether the peer was still there.
    ///
    /// # Safety
    ///
    /// `local` is valid for the direction.
    unsafe fn copy(
        &mut self,
        rank: usize,
        peer: usize,
        direction: Direction,
        exposure: u64,
        offset: usize,
        local: Span,
    ) -> bool {
        if self.hosts[peer].down {
            return false;
        }
        // A failing rank revokes without asking.
        let Some(&(exposed, access)) = self.hosts[peer].exposures.get(&exposure) else { return false };
        assert!(direction == Direction::Read || access == Access::ReadWrite, "a write to read-only memory");
        let remote = exposed.part(offset, local.len());
        let (from, to, source) =
            if direction == Direction::Read { (remote, local, peer) } else { (local, remote, rank) };
        self.hosts[source].traffic.bytes += local.len();
        // SAFETY: the remote range is still exposed, and the caller vouches for the local one.
        unsafe { to.write(from.bytes()) };
        true
    }

    fn happen(&mut self, rank: usize, other: usize, event: Event, inbox: &mut dyn Inbox) {
        let outcome = |succeeded| if succeeded { Ok(()) } else { Err(Error::transport("the simulated peer is down")) };
        match event {
            Event::Frame(frame) => {
                self.path(other, rank).frames -= 1;
                inbox.frame(other, &frame);
            }
            Event::Chunk(label, payload) => {
                self.path(other, rank).chunks -= 1;
                let bytes = match &payload {
                    Payload::Copied(bytes) => bytes,
                    // SAFETY: its token has not finished, and a rank that goes down takes its lent chunks with it.
                    Payload::Lent(span, _) => unsafe { span.bytes() },
                };
                match self.random.bool().then(|| inbox.place(other, label, bytes.len())).flatten() {
                    Some(place) => {
                        // SAFETY: a placement is ours until it has landed.
                        unsafe { place.write(bytes) };
                        inbox.landed(label, bytes.len(), Ok(()));
                    }
                    None => _ = inbox.chunk(other, label, bytes),
                }
                if let Payload::Lent(_, token) = payload {
                    let time = self.after_a_delay();
                    self.schedule(time, other, rank, Event::Finished { token, succeeded: true });
                }
            }
            Event::Transfer { direction, exposure, offset, local, token } => {
                // SAFETY: its token has not finished.
                inbox.finished(token, outcome(unsafe { self.copy(rank, other, direction, exposure, offset, local) }));
            }
            Event::Finished { token, succeeded } => inbox.finished(token, outcome(succeeded)),
            Event::Lost => inbox.lost(other, "the simulated peer is down"),
        }
    }
}

// SAFETY: lent memory is touched only by events that precede their tokens' ends, and going down drops those events.
unsafe impl Link for Sim {
    fn profile(&self) -> Profile {
        self.network.world().conditions.profile
    }

    fn reaches(&self, peer: usize) -> bool {
        peer != self.rank
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        let (mut world, frame) = (self.network.world(), [head, body].concat());
        let Conditions { profile, window, .. } = world.conditions;
        assert!((1..=profile.max_frame).contains(&frame.len()), "a frame of {} bytes", frame.len());
        if world.hosts[peer].down || world.hosts[self.rank].down {
            return true;
        }
        let time = world.after_a_delay();
        let path = world.path(self.rank, peer);
        if path.frames == window {
            return false;
        }
        (path.frames, path.last_frame) = (path.frames + 1, path.last_frame.max(time));
        let (time, traffic) = (path.last_frame, &mut world.hosts[self.rank].traffic);
        (traffic.frames, traffic.bytes) = (traffic.frames + 1, traffic.bytes + frame.len());
        world.schedule(time, peer, self.rank, Event::Frame(frame));
        true
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        let mut world = self.network.world();
        let Conditions { profile, window, .. } = world.conditions;
        assert!((1..=profile.max_chunk).contains(&body.len()), "a chunk of {} bytes", body.len());
        if world.hosts[peer].down || world.hosts[self.rank].down || world.path(self.rank, peer).chunks == window {
            return Started::Full;
        }
        world.path(self.rank, peer).chunks += 1;
        world.hosts[self.rank].traffic.bytes += body.len();
        let (time, lent) = (world.after_a_delay(), world.random.bool());
        // SAFETY: the caller's promise.
        let payload = if lent { Payload::Lent(body, token) } else { Payload::Copied(unsafe { body.bytes() }.to_vec()) };
        world.schedule(time, peer, self.rank, Event::Chunk(label, payload));
        if lent { Started::Pending } else { Started::Done }
    }

    unsafe fn expose(&mut self, span: Span, access: Access, _: Purpose) -> Option<Exposure> {
        let mut world = self.network.world();
        world.serial += 1;
        let id = world.conditions.tickets.then_some(world.serial)?;
        world.hosts[self.rank].exposures.insert(id, (span, access));
        Some(Exposure { id, ticket: id.to_le_bytes()[..].into() })
    }

    fn revoke(&mut self, exposure: u64) {
        self.network.world().hosts[self.rank].exposures.remove(&exposure);
    }

    fn plan(&self, _: usize, _: &[u8], _: Span, _: Purpose) -> Plan {
        [Plan::Transfer, Plan::Share, Plan::Share, Plan::Chunks][self.network.world().random.usize(..4)]
    }

    unsafe fn transfer(&mut self, peer: usize, transfer: Transfer<'_>) -> Started {
        let (mut world, Transfer { direction, ticket, offset, local, token }) = (self.network.world(), transfer);
        let exposure = u64::from_le_bytes(ticket.try_into().expect("a ticket of this rail"));
        if world.random.f64() < world.conditions.declines || world.hosts[self.rank].down {
            Started::Declined
        } else if world.conditions.profile.copies_on_cpu {
            // SAFETY: the caller's promise.
            if unsafe { world.copy(self.rank, peer, direction, exposure, offset, local) } {
                Started::Done
            } else {
                Started::Declined
            }
        } else {
            let time = world.after_a_delay();
            world.schedule(time, self.rank, peer, Event::Transfer { direction, exposure, offset, local, token });
            Started::Pending
        }
    }

    unsafe fn show(&mut self, peer: usize, ticket: &[u8], range: Range<usize>, reader: &mut dyn FnMut(&[u8])) -> bool {
        let mut bytes = vec![0; range.len()];
        let (local, token) = (Span::of_mut(&mut bytes), Token(0));
        let transfer = Transfer { direction: Direction::Read, ticket, offset: range.start, local, token };
        let is_mapped = self.network.world().conditions.profile.copies_on_cpu;
        // SAFETY: the caller's promise, and a rail that copies is never left pending.
        let shown = is_mapped && (range.is_empty() || unsafe { self.transfer(peer, transfer) } == Started::Done);
        shown.then(|| reader(&bytes)).is_some()
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        let mut world = self.network.world();
        world.now += u64::from(world.conditions.self_clocked);
        let (now, mut handled) = (world.now, 0);
        while handled < BUDGET
            && !world.hosts[self.rank].down
            && let Some(next) = world.hosts[self.rank].events.first_entry().filter(|next| next.key().0 <= now)
        {
            let (other, event) = next.remove();
            world.happen(self.rank, other, event, inbox);
            handled += 1;
        }
        if handled > 0 {
            self.backoff.moved();
        }
        handled > 0
    }

    fn arm(&mut self) -> Nap {
        let world = self.network.world();
        let host = &world.hosts[self.rank];
        if host.down || host.events.is_empty() { self.backoff.nap() } else { Nap::Busy }
    }

    fn disconnect(&mut self, _: usize) {}

    fn close(&mut self, _: bool) -> bool {
        self.network.kill(self.rank);
        true
    }
}
