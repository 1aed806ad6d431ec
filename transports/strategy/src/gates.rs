//! All gates and rails of one rank.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use polyrail_link::{Inbox, Label, Link, Nap, Profile, Span, Started, Token};
use smallvec::SmallVec;

use crate::gate::{Burst, DRAIN_BUDGET, Gate};
use crate::losses::{GRACE, Losses};
use crate::packet::Unpacker;
use crate::{Dispatch, Place, Queued, Route, Sent, Strategies, Strategy};

/// A frame that comes this soon after the last, with no poll between, waits for more.
const CLOSE_BEHIND: Duration = Duration::from_micros(20);
/// Rails this many times slower than a peer's quickest take none of its bulk.
const SLOWER_CLASS: u32 = 4;
/// Beside a rail that polls for free, an idle one that needs a system call is polled once in this many times.
const COSTLY_POLL_PERIOD: u32 = 32;

const SHUT: u16 = u16::MAX;
/// Marks an open gate whose rail packs, so that only frames which may not linger go straight through.
const PACKS: u16 = 1 << 15;

/// The time since any fixed moment.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

/// What only the gates know of a rail's traffic.
#[derive(Clone, Copy, Debug, Default)]
pub struct RailCounts {
    /// The bytes of its chunks and transfers.
    pub bulk_bytes: u64,
    /// The frames that shared a packet with an earlier one.
    pub packets_saved: u64,
}

struct Rail<L> {
    link: L,
    profile: Profile,
    /// The polls to sit out after an idle one.
    rest: u32,
    resting: u32,
}

/// The strategy transport. It never refuses a frame: the engine's credits bound what waits here.
pub struct Gates<L> {
    rails: Vec<Rail<L>>,
    gates: Vec<Option<Box<Gate>>>,
    /// By peer, the rail that frames go straight to: nothing waits at the gate. Or `SHUT`.
    open: Vec<u16>,
    /// The peers whose gates need a flush.
    waiting: Vec<usize>,
    strategy: Strategies,
    clock: Clock,
    polls: u64,
    funnelled: bool,
    /// `None` unless two rails are alike enough to share a peer's bulk.
    losses: Option<Losses>,
    /// By rail, and without what the present gates have packed. They outlive the rails.
    counts: Vec<RailCounts>,
}

impl<L: Link> Gates<L> {
    /// Gates to `size` ranks over `links`. When `funnelled`, sending and connecting wait for the next flush.
    pub fn new(size: usize, links: Vec<L>, strategy: Strategies, clock: Clock, funnelled: bool) -> Self {
        let some_poll_is_free = links.iter().any(|link| !link.profile().costly_poll);
        let rail = |link: L| {
            let profile = link.profile();
            let rest = if some_poll_is_free && profile.costly_poll { COSTLY_POLL_PERIOD } else { 0 };
            Rail { link, profile, rest, resting: 0 }
        };
        let counts = vec![RailCounts::default(); links.len()];
        let mut latencies: Vec<_> = links.iter().map(|link| link.profile().latency).collect();
        latencies.sort_unstable();
        let losses = latencies.windows(2).any(|pair| pair[1] <= pair[0] * SLOWER_CLASS).then(Losses::default);
        let (rails, gates) = (links.into_iter().map(rail).collect(), (0..size).map(|_| None).collect());
        let (open, waiting) = (vec![SHUT; size], Vec::new());
        Self { rails, gates, open, waiting, strategy, clock, polls: 0, funnelled, losses, counts }
    }

    /// Opens the gate to `peer` if need be. `None` when no rail reaches it.
    pub fn connect(&mut self, peer: usize) -> Option<Route> {
        if self.gates[peer].is_none() {
            self.gates[peer] = Some(Box::new(self.new_gate(peer)?));
            self.list(peer);
            if !self.funnelled {
                self.flush_gate(peer);
            }
        }
        self.gates[peer].as_ref().map(|gate| gate.route)
    }

    fn new_gate(&self, peer: usize) -> Option<Gate> {
        let reaching = || self.rails.iter().enumerate().filter(|(_, rail)| rail.link.reaches(peer));
        let (rail, &Rail { mut profile, .. }) = reaching().min_by_key(|(_, rail)| rail.profile.latency)?;
        let mut bulk_rails = SmallVec::new();
        for (index, other) in reaching() {
            if other.profile.latency <= profile.latency * SLOWER_CLASS {
                bulk_rails.push(index);
                profile.max_chunk = profile.max_chunk.min(other.profile.max_chunk);
            }
        }
        // Each rail should get several chunks of a message, so that the faster can take more.
        let pieces = if bulk_rails.len() > 1 { 2 * bulk_rails.len() } else { 1 };
        profile.max_chunk /= bulk_rails.len();
        profile.min_chunk = (profile.min_chunk / pieces).min(profile.max_chunk);
        let packet_size = self.strategy.packet_size(profile.packet).min(profile.packet).min(profile.max_frame);
        Some(Gate::new(Route { rail, profile }, bulk_rails, packet_size))
    }

    /// Sends a frame, whose first byte is not zero, to a [connected](Self::connect) peer.
    #[inline(always)]
    pub fn send(&mut self, peer: usize, dispatch: Dispatch, head: &[u8], body: &[u8]) -> Sent {
        let open = self.open.get(peer).map(|&rail| if dispatch.may_linger { rail } else { rail & !PACKS });
        let rail = open.and_then(|rail| self.rails.get_mut(usize::from(rail)));
        if rail.is_some_and(|rail| rail.link.try_send(peer, head, body)) {
            return Sent::Out;
        }
        let Place::Message { flow, priority } = dispatch.place else {
            return self.pack_or_queue(peer, dispatch, head, body);
        };
        self.hold_message(peer, (flow, priority), dispatch.may_linger, head, body)
    }

    /// Its arguments travel in registers, and a message that joins a packet gets no further.
    #[inline(never)]
    fn hold_message(
        &mut self,
        peer: usize,
        (flow, priority): (u64, i32),
        may_linger: bool,
        head: &[u8],
        body: &[u8],
    ) -> Sent {
        let urgency = self.urgency(peer, priority, head.len() + body.len());
        if let Some(gate) = &mut self.gates[peer]
            && may_linger
            && gate.packet.frames() > 0
            && gate.backlog.len() == 0
            && gate.burst.is_some_and(|burst| burst.poll == self.polls && urgency <= burst.top_urgency)
            && gate.packet.try_add(head, body)
        {
            return Sent::Held;
        }
        self.pack_or_queue(peer, Dispatch { place: Place::Message { flow, priority }, may_linger }, head, body)
    }

    #[inline(never)]
    fn pack_or_queue(&mut self, peer: usize, dispatch: Dispatch, head: &[u8], body: &[u8]) -> Sent {
        let len = head.len() + body.len();
        let urgency = match dispatch.place {
            Place::Message { priority, .. } => self.urgency(peer, priority, len),
            Place::First | Place::Last => i32::MIN,
        };
        let Some(gate) = &mut self.gates[peer] else { return Sent::Out };
        let link = &mut self.rails[gate.route.rail].link;
        if gate.packs && !self.funnelled && gate.backlog.len() == 0 {
            let burst = gate.burst.filter(|burst| burst.poll == self.polls);
            let follows = |burst: Burst| gate.packet.frames() > 0 || (self.clock)() < burst.last_sent + CLOSE_BEHIND;
            let lingers = dispatch.may_linger
                && gate.packet.suits(len)
                && burst.is_some_and(|burst| urgency <= burst.top_urgency && follows(burst));
            let mut taken = (lingers || gate.packet.frames() > 0) && gate.packet.try_add(head, body);
            if !(taken && lingers) {
                gate.drain(peer, link, 1);
                taken = taken
                    || (gate.packet.frames() == 0
                        && if lingers { gate.packet.try_add(head, body) } else { link.try_send(peer, head, body) });
                let top_urgency = burst.map_or(urgency, |burst| burst.top_urgency.max(urgency));
                let may_lead = dispatch.may_linger;
                gate.burst = may_lead.then(|| Burst { poll: self.polls, last_sent: (self.clock)(), top_urgency });
            }
            if taken {
                return if gate.held() == 0 { Sent::Out } else { self.list(peer) };
            }
        }
        if !self.funnelled && gate.insist(peer, link, head, body) {
            return Sent::Out;
        }
        gate.backlog.push(dispatch.place, urgency, head, body);
        // A sender that only posts keeps the rail fed, without asking a full one every time.
        if !self.funnelled && (gate.backlog.len() % 64 == 0 || !dispatch.may_linger) {
            gate.drain(peer, link, DRAIN_BUDGET);
        }
        self.list(peer)
    }

    #[inline]
    fn list(&mut self, peer: usize) -> Sent {
        if let Some(gate) = &mut self.gates[peer] {
            self.open[peer] = SHUT;
            if !std::mem::replace(&mut gate.listed, true) {
                self.waiting.push(peer);
            }
        }
        Sent::Held
    }

    /// The strategy's urgency for `len` bytes of that priority.
    #[inline]
    pub fn urgency(&self, peer: usize, priority: i32, len: usize) -> i32 {
        self.strategy.urgency(Queued { peer, priority, len })
    }

    /// Hands the rails what waits at the gates, as far as they have room. Returns whether anything left.
    #[inline]
    pub fn flush(&mut self) -> bool {
        !self.waiting.is_empty() && self.flush_waiting()
    }

    fn flush_waiting(&mut self) -> bool {
        let mut waiting = std::mem::take(&mut self.waiting);
        let (mut moved, before) = (false, waiting.len());
        waiting.retain(|&peer| {
            moved |= self.flush_gate(peer);
            self.gates[peer].as_mut().is_some_and(|gate| {
                gate.listed = gate.held() > 0;
                gate.listed
            })
        });
        self.waiting = waiting;
        // A send may have emptied a gate, and whoever waits for that has yet to hear of it.
        moved || self.waiting.len() < before
    }

    fn flush_gate(&mut self, peer: usize) -> bool {
        let Some(gate) = &mut self.gates[peer] else { return false };
        if !std::mem::replace(&mut gate.connected, true) {
            gate.bulk_rails.iter().for_each(|&rail| self.rails[rail].link.connect(peer));
        }
        let released = gate.released;
        gate.drain(peer, &mut self.rails[gate.route.rail].link, DRAIN_BUDGET);
        gate.burst = None;
        let open = gate.held() == 0 && !self.funnelled;
        self.open[peer] = if open { gate.route.rail as u16 | if gate.packs { PACKS } else { 0 } } else { SHUT };
        gate.released != released
    }

    /// A mark for [`has_released`](Self::has_released).
    pub fn mark(&self, peer: usize) -> u64 {
        self.gates[peer].as_ref().map_or(0, |gate| gate.released + gate.held() as u64)
    }

    /// Whether as many frames have left for `peer` as were waiting at `mark`.
    pub fn has_released(&self, peer: usize, mark: u64) -> bool {
        self.gates[peer].as_ref().is_none_or(|gate| gate.released >= mark)
    }

    /// Whether nothing waits at any gate.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Offers a chunk to each of the peer's rails in turn. Their windows are shallow, so each gets its speed's share.
    ///
    /// # Safety
    ///
    /// As for [`Link::send_chunk`].
    pub unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        let Some(gate) = &mut self.gates[peer] else { return Started::Full };
        for _ in 0..gate.bulk_rails.len() {
            let rail = gate.bulk_rails[0];
            let link = &mut self.rails[rail].link;
            gate.bulk_rails.rotate_left(1);
            // SAFETY: the caller's promise.
            let started = unsafe { link.send_chunk(peer, label, body, token) };
            if started != Started::Full {
                self.counts[rail].bulk_bytes += body.len() as u64;
                return started;
            }
        }
        Started::Full
    }

    /// Whether some rail is polled without a system call, and so the others only now and then.
    pub fn polls_are_free(&self) -> bool {
        self.rails.iter().any(|rail| !rail.profile.costly_poll)
    }

    /// Counts a transfer on that rail.
    #[inline]
    pub fn count_bulk(&mut self, rail: usize, len: usize) {
        self.counts[rail].bulk_bytes += len as u64;
    }

    /// The counters of each rail.
    pub fn counts(&self) -> Vec<RailCounts> {
        let mut counts = self.counts.clone();
        self.gates.iter().flatten().for_each(|gate| counts[gate.route.rail].packets_saved += gate.packed);
        counts
    }

    /// The bytes of all chunks and transfers.
    pub fn bulk_bytes(&self) -> u64 {
        self.counts.iter().map(|counts| counts.bulk_bytes).sum()
    }

    /// How many frames have left for `peer` after waiting.
    pub fn released(&self, peer: usize) -> u64 {
        self.gates[peer].as_ref().map_or(0, |gate| gate.released)
    }

    /// The peers that frames wait for, and how many do.
    pub fn held(&self) -> impl Iterator<Item = (usize, usize)> {
        let held = |&peer: &usize| Some((peer, self.gates[peer].as_ref()?.held()));
        self.waiting.iter().filter_map(held).filter(|&(_, frames)| frames > 0)
    }

    /// The number of rails.
    pub fn rail_count(&self) -> usize {
        self.rails.len()
    }

    /// A rail, for exposures and transfers.
    #[inline]
    pub fn rail(&mut self, index: usize) -> &mut L {
        &mut self.rails[index].link
    }

    /// Flushes, then polls the rails. Returns whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self, inbox: &mut impl Inbox) -> bool {
        self.polls += 1;
        let mut moved = self.flush();
        let mut unpacker = Unpacker { inbox, losses: self.losses.as_mut() };
        for rail in &mut self.rails {
            if rail.resting > 0 {
                rail.resting -= 1;
            } else if rail.link.poll(&mut unpacker) {
                moved = true;
            } else {
                rail.resting = rail.rest;
            }
        }
        match &mut self.losses {
            Some(losses) if !losses.is_empty() => losses.release((self.clock)(), inbox) || moved,
            _ => moved,
        }
    }

    /// What a sleeper waits on.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rails.iter().filter_map(|rail| rail.link.descriptor())
    }

    /// Prepares the rails for a sleep, after a [`flush`](Self::flush) that moved nothing.
    pub fn arm(&mut self) -> Nap {
        let arm = |rail: &mut Rail<L>| {
            rail.resting = 0;
            rail.link.arm()
        };
        let grace = self.losses.iter().filter(|losses| !losses.is_empty()).map(|_| Nap::AtMost(GRACE));
        self.rails.iter_mut().map(arm).chain(grace).min().unwrap_or(Nap::UntilWoken)
    }

    /// Drops what waits for `peer`, and tells the rails to give up on it. Returns the number of rails that will report
    /// `token` later, since the peer is still accessing exposed memory.
    pub fn disconnect(&mut self, peer: usize, token: Token) -> usize {
        if let Some(gate) = self.gates[peer].take() {
            self.counts[gate.route.rail].packets_saved += gate.packed;
        }
        self.open[peer] = SHUT;
        let mut pending_count = 0;
        for rail in self.rails.iter_mut().filter(|rail| rail.link.reaches(peer)) {
            rail.link.disconnect(peer);
            pending_count += usize::from(rail.link.is_access_pending(peer, token));
        }
        pending_count
    }

    /// Lets go of every rail without calling or dropping it. In a forked child, the rails are the parent's.
    pub fn forget_rails(&mut self) {
        std::mem::forget(std::mem::take(&mut self.rails));
    }

    /// The time since a fixed moment.
    pub fn read_clock(&self) -> Duration {
        (self.clock)()
    }

    /// Closes and drops every rail. Returns whether all access to memory has provably ended.
    pub fn close(&mut self, orderly: bool) -> bool {
        self.counts = self.counts();
        self.gates.fill_with(|| None);
        self.waiting.clear();
        self.losses = None;
        self.rails.drain(..).map(|mut rail| rail.link.close(orderly)).filter(|ended| !ended).count() == 0
    }
}
