//! Moves bulk data through the rails, most urgent first and a piece at a time. The engine's memory is lent out here.

use std::ops::Range;

use polyrail_link::{Access, Direction, Label, Link, Plan, Purpose, Span, Started, Ticket, Token, Transfer};
use polyrail_strategy::{Place, Route};

use crate::Core;
use crate::bulk::{Owner, Step, Stream, Way};
use crate::one_sided::Leased;
use crate::wire::Control;

/// What one poll copies for one peer, give or take a piece, before it looks for urgent frames again.
const COPY_BUDGET: usize = 32 << 10;
/// The pieces that one poll hands out for one peer.
const PIECE_BUDGET: usize = 16;
/// The peers that one poll serves.
const PEER_BUDGET: usize = 4;
const CHUNKS_PER_MESSAGE: usize = 8;
/// The largest transfer that the caller's core copies, and the largest that a device does.
pub(crate) const CPU_PIECE: usize = 512 << 10;
const DEVICE_PIECE: usize = 4 << 20;
/// Bytes that are gathered for a chunk stay within the cache.
const GATHERED_CHUNK: usize = 256 << 10;

impl<L: Link> Core<L> {
    /// Exposes a move's memory until the move ends, if its rail would rather have that than chunks.
    pub(crate) fn expose_move(&mut self, id: u32, access: Access) -> Option<Ticket> {
        if !self.direct || !self.may_touch_rails() {
            return None;
        }
        let moving = &mut self.state.moves[id as usize];
        let (span, rail) =
            (moving.memory.contiguous()?.part(0, moving.len), self.state.peers.get(moving.peer).route?.rail);
        // SAFETY: the memory is valid until its operation ends, and the move's end revokes before that shows.
        let exposure = unsafe { self.gates.rail(rail).expose(span, access, Purpose::Message) }?;
        moving.exposure = Some((rail, exposure.id));
        Some(exposure.ticket)
    }

    /// What the rail advises for a move, given the peer's ticket.
    fn plan(&mut self, id: u32, ticket: &[u8]) -> Plan {
        let moving = &self.state.moves[id as usize];
        let purpose = if moving.leased.is_some() || matches!(moving.owner, Owner::Region(_)) {
            Purpose::Region
        } else {
            Purpose::Message
        };
        let route = self.state.peers.get(moving.peer).route.filter(|_| self.direct && !ticket.is_empty());
        let Some(rail) = route.map(|route| self.gates.rail(route.rail)) else { return Plan::Chunks };
        match moving.memory.contiguous() {
            Some(span) => rail.plan(moving.peer, ticket, span.part(0, moving.len), purpose),
            // SAFETY: the peer keeps the ticket live until it hears from us.
            None if moving.step == Step::Receiving && unsafe { rail.show(moving.peer, ticket, 0..0, &mut |_| ()) } => {
                Plan::Transfer
            }
            None => Plan::Chunks,
        }
    }

    /// Decides who moves which part of a receive, a get or a put, which is held for this and has the peer's ticket.
    pub(crate) fn divide(&mut self, id: u32) {
        let moving = &mut self.state.moves[id as usize];
        let (peer, len, element, ticket) =
            (moving.peer, moving.len, moving.element as usize, std::mem::take(&mut moving.ticket));
        let (putting, one_sided) = (moving.step == Step::Putting, moving.leased.is_some());
        if moving.error.is_none() && self.connect(peer).is_some() {
            let plan = self.plan(id, &ticket);
            // A sender whose memory we cannot read well may still be able to write ours.
            let offers_ours = plan == Plan::Share || (plan == Plan::Chunks && !one_sided);
            let ours = offers_ours
                .then(|| self.expose_move(id, if putting { Access::ReadOnly } else { Access::ReadWrite }))
                .flatten();
            let split = match (plan, &ours) {
                (Plan::Chunks, _) => 0,
                (_, None) => len,
                (_, Some(_)) => (len / 2).next_multiple_of(64).next_multiple_of(element).min(len),
            };
            self.delegate(id, split..len, ours.as_deref().unwrap_or_default());
            if split > 0 {
                self.state.add_stream(Stream::new(
                    id,
                    0..split,
                    if putting { Way::Write(ticket) } else { Way::Read(ticket) },
                ));
            }
        }
        self.state.let_go(id);
    }

    /// Leaves a range to the peer's core, with our ticket if there is one.
    fn delegate(&mut self, id: u32, range: Range<usize>, ticket: &[u8]) {
        let moving = &self.state.moves[id as usize];
        let (peer, from, to) = (moving.peer, range.start, range.end);
        let control = match (moving.leased, moving.step) {
            _ if range.is_empty() => return,
            (_, Step::Putting) if ticket.is_empty() => {
                return self.state.add_stream(Stream::new(id, range, Way::Chunks));
            }
            (Some(Leased { region, offset, .. }), Step::Putting) => Control::Take { region, offset, from, to, id },
            (Some(Leased { region, offset, .. }), _) => Control::Get { region, offset, from, to, id },
            (None, _) => Control::Accept { sender: moving.remote, receiver: id, from, to, element: moving.element },
        };
        self.state.post_letter(peer, Place::First, control, ticket);
    }

    /// Returns whether anything moved, or may still.
    pub(crate) fn pump(&mut self) -> bool {
        let (mut moved, mut served) = (false, 0);
        for _ in 0..self.state.streaming.len() {
            let Some(peer) = self.state.streaming.pop_front() else { break };
            if self.pump_peer(peer) {
                (moved, served) = (true, served + 1);
            }
            if !self.state.peers.get(peer).streams.is_empty() {
                self.state.streaming.push_back(peer);
            }
            if served == PEER_BUDGET {
                break;
            }
        }
        moved
    }

    fn pump_peer(&mut self, peer: usize) -> bool {
        let Some(route) = self.connect(peer) else { return false };
        let (mut pieces, mut copied) = (0, 0);
        while pieces < PIECE_BUDGET && copied < COPY_BUDGET {
            let Some(mut stream) = self.state.peers.get(peer).streams.pop() else { break };
            let (id, before) = (stream.id, stream.range.len());
            let started = if stream.order.0.is_some() {
                Some(self.send_piece(peer, &route, &mut stream))
            } else {
                if matches!(&stream.way, Way::Offered(ticket) if self.plan(id, ticket) == Plan::Chunks) {
                    stream.way = Way::Chunks;
                } else if let Way::Offered(ticket) = &mut stream.way {
                    stream.way = Way::Write(std::mem::take(ticket));
                }
                stream.order.0 = Some(self.gates.urgency(peer, self.state.moves[id as usize].priority, before));
                None
            };
            pieces += usize::from(started.is_some_and(|started| started != Started::Full));
            copied += if started == Some(Started::Done) { before - stream.range.len() } else { 0 };
            if stream.range.is_empty() {
                self.state.let_go(id);
            } else {
                self.state.peers.get(peer).streams.push(stream);
            }
            if started == Some(Started::Full) {
                break;
            }
        }
        pieces > 0
    }

    /// Hands a rail the next piece of a stream, and keeps the books.
    fn send_piece(&mut self, peer: usize, route: &Route, stream: &mut Stream) -> Started {
        let (id, at) = (stream.id, stream.range.start);
        let (moving, profile, token) = (&mut self.state.moves[id as usize], &route.profile, Token(id.into()));
        let (element, span) = (moving.element as usize, moving.memory.contiguous());
        let base = moving.leased.map_or(0, |leased| leased.offset);
        let (started, len) = match (&stream.way, span) {
            (Way::Read(ticket) | Way::Write(ticket), Some(span)) => {
                let len = stream.range.len().min(if profile.copies_on_cpu { CPU_PIECE } else { DEVICE_PIECE });
                let direction = if matches!(stream.way, Way::Read(_)) { Direction::Read } else { Direction::Write };
                let transfer = Transfer { direction, ticket, offset: base + at, local: span.part(at, len), token };
                let rail = self.gates.rail(route.rail);
                // SAFETY: the peer keeps the ticket live until it hears from us, and the range is within the message or
                // the lease. A pending transfer holds the move, and so the memory.
                (unsafe { rail.transfer(peer, transfer) }, len)
            }
            (Way::Read(ticket), None) => {
                let len = stream.range.len().min(CPU_PIECE.next_multiple_of(element));
                let (rail, land) = (self.gates.rail(route.rail), &mut |bytes: &[u8]| moving.memory.write(at, bytes));
                // SAFETY: as for a transfer.
                let shown = unsafe { rail.show(peer, ticket, base + at..base + at + len, land) };
                (if shown { Started::Done } else { Started::Declined }, len)
            }
            (_, None) if moving.holds > 1 => return Started::Full,
            _ => {
                let largest = if span.is_some() { profile.max_chunk } else { profile.max_chunk.min(GATHERED_CHUNK) };
                let wanted =
                    (moving.len / CHUNKS_PER_MESSAGE).next_multiple_of(4096).max(profile.min_chunk).min(largest);
                let len = stream.range.len().min(if element <= wanted { wanted - wanted % element } else { wanted });
                let label = match moving.leased {
                    Some(leased) => leased.label(id, at),
                    None => Label { message: moving.remote.into(), offset: at as u64 },
                };
                let body = Span::of(moving.memory.read(at, len, &mut moving.scratch));
                // SAFETY: a pending chunk holds the move, and the scratch is not refilled while one does.
                (unsafe { self.gates.send_chunk(peer, label, body, token) }, len)
            }
        };
        let direct = !matches!(stream.way, Way::Chunks);
        match (started, &stream.way) {
            (Started::Full, _) => {}
            (Started::Declined, Way::Read(_)) => {
                if let Owner::Region(_) = moving.owner {
                    // The bytes of a put come addressed to the region, not to this move.
                    moving.remaining = 0;
                }
                self.delegate(id, std::mem::take(&mut stream.range), &[]);
            }
            (Started::Declined, _) => stream.way = Way::Chunks,
            (Started::Done | Started::Pending, _) => {
                stream.range.start += len;
                if direct {
                    self.gates.count_bulk(route.rail, len);
                }
                moving.holds += usize::from(started == Started::Pending);
                if direct || moving.step != Step::Putting {
                    moving.remaining = moving.remaining.saturating_sub(len);
                }
                if direct && moving.leased.is_none() {
                    moving.unreported += len;
                }
            }
        }
        started
    }
}
