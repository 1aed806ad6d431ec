//! The books of each payload that travels apart from its envelope.

use std::cmp::{Ordering, Reverse};
use std::ops::Range;

use polyrail_link::{Error, ReleaseExcess, Ticket};
use polyrail_strategy::Place;

use crate::Memory;
use crate::inbox::Violation;
use crate::one_sided::Leased;
use crate::op::Stage;
use crate::state::{Chore, State};
use crate::wire::Control;

/// On whose behalf bytes move.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Owner {
    Op(u32),
    /// This region of ours, on which a peer gets or puts.
    Region(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// A send whose offer has not matched.
    Offered {
        serial: u64,
        place: Place,
        cost: usize,
    },
    Sending,
    Receiving,
    /// A get, put or atomic without a lease yet.
    Attaching,
    /// A put, whose bytes count only once the target has them.
    Putting,
}

/// One end of a payload on the move. It ends when all bytes are accounted for, or it has failed, and nothing holds it.
pub(crate) struct Move {
    pub(crate) owner: Owner,
    pub(crate) peer: usize,
    pub(crate) step: Step,
    pub(crate) memory: Memory,
    pub(crate) len: usize,
    pub(crate) remaining: usize,
    /// Its streams, chores, pending chunks, transfers and placements.
    pub(crate) holds: usize,
    /// The peer's number for its end.
    pub(crate) remote: u32,
    pub(crate) element: u32,
    pub(crate) priority: i32,
    /// Bytes that we moved with the peer's ticket, and that it has yet to hear of.
    pub(crate) unreported: usize,
    /// The peer's ticket, until the work has been divided.
    pub(crate) ticket: Ticket,
    /// The rail that exposes `memory`, and its name for the exposure.
    pub(crate) exposure: Option<(usize, u64)>,
    /// Holds the chunk in flight when `memory` is not contiguous.
    pub(crate) scratch: Vec<u8>,
    pub(crate) leased: Option<Leased>,
    /// What to report if the offer's retraction succeeds.
    pub(crate) cancellation: Option<Error>,
    pub(crate) error: Option<Error>,
}

impl Move {
    pub(crate) fn new(owner: Owner, peer: usize, memory: Memory, len: usize) -> Self {
        Self {
            owner,
            peer,
            step: Step::Sending,
            memory,
            len,
            remaining: len,
            holds: 0,
            remote: 0,
            element: 1,
            priority: 0,
            unreported: 0,
            ticket: Ticket::new(),
            exposure: None,
            scratch: Vec::new(),
            leased: None,
            cancellation: None,
            error: None,
        }
    }

    /// Whether it is the send whose offer has this serial, and that has not matched.
    pub(crate) fn is_offer(&self, expected_serial: u64) -> bool {
        matches!(self.step, Step::Offered { serial, .. } if serial == expected_serial)
    }
}

/// How this rank moves a range.
#[derive(Clone, Debug)]
pub(crate) enum Way {
    Chunks,
    Read(Ticket),
    Write(Ticket),
    /// Write with this ticket or send chunks, as the rail advises.
    Offered(Ticket),
}

/// A range of a move that this rank must push or pull. The greatest goes first.
pub(crate) struct Stream {
    pub(crate) id: u32,
    pub(crate) range: Range<usize>,
    pub(crate) way: Way,
    /// The strategy's urgency, which the pump fills in, and then age.
    pub(crate) order: (Option<i32>, Reverse<u64>),
}

impl Stream {
    pub(crate) fn new(id: u32, range: Range<usize>, way: Way) -> Self {
        Self { id, range, way, order: (None, Reverse(0)) }
    }

    /// Streams without an urgency yet come to the top, to be given one.
    fn key(&self) -> (bool, (Option<i32>, Reverse<u64>)) {
        (self.order.0.is_none(), self.order)
    }
}

impl Ord for Stream {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl PartialOrd for Stream {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Stream {}

impl State {
    pub(crate) fn begin_move(&mut self, new: Move) -> u32 {
        self.peers.get(new.peer).moves += 1;
        let owner = new.owner;
        let id = self.moves.insert(new) as u32;
        if let Owner::Op(op) = owner {
            self.ops[op as usize].stage = Stage::Moving(id);
        }
        id
    }

    /// Checks a number that `peer` sent.
    pub(crate) fn move_with(&mut self, peer: usize, id: u32) -> Result<&mut Move, Violation> {
        self.moves.get_mut(id as usize).filter(|found| found.peer == peer && found.error.is_none()).ok_or(Violation)
    }

    pub(crate) fn hold(&mut self, id: u32) {
        self.moves[id as usize].holds += 1;
    }

    pub(crate) fn let_go(&mut self, id: u32) {
        self.moves[id as usize].holds -= 1;
        self.review(id);
    }

    pub(crate) fn add_stream(&mut self, mut stream: Stream) {
        self.hold(stream.id);
        stream.order.1 = Reverse(self.next_serial());
        let rank = self.moves[stream.id as usize].peer;
        let streams = &mut self.peers.get(rank).streams;
        if streams.is_empty() {
            self.streaming.push_back(rank);
        }
        streams.push(stream);
    }

    /// Accounts for bytes that the peer has moved.
    pub(crate) fn credit_bytes(&mut self, id: u32, bytes: usize) -> Result<(), Violation> {
        let moving = &mut self.moves[id as usize];
        moving.remaining = moving.remaining.checked_sub(bytes).ok_or(Violation)?;
        self.review(id);
        Ok(())
    }

    /// Fails a move whose peer will not touch it again.
    pub(crate) fn fail_move(&mut self, id: u32, error: Error) {
        self.mark_matched(id);
        self.moves[id as usize].error.get_or_insert(error);
        self.review(id);
    }

    /// Reports to the peer and ends the move, as far as either is due.
    pub(crate) fn review(&mut self, id: u32) {
        let moving = &mut self.moves[id as usize];
        if moving.holds > 0 {
            return;
        }
        let (peer, remote, bytes) = (moving.peer, moving.remote, std::mem::take(&mut moving.unreported));
        let (failed, complete) = (moving.error.is_some(), moving.remaining == 0);
        if bytes > 0 && !failed {
            self.tell(peer, Control::Moved { id: remote, bytes });
        }
        if failed || complete {
            self.end_move(id, Stage::Done);
        }
    }

    pub(crate) fn end_move(&mut self, id: u32, stage: Stage) {
        let ended = self.moves.remove(id as usize);
        if let Some((rail, exposure)) = ended.exposure {
            self.add_chore(Chore::Revoke { rail, exposure });
        }
        if let Some(leased) = ended.leased {
            self.end_leased(leased, ended.len, ended.error.is_none());
        }
        let mut memory = ended.memory;
        if stage == Stage::Retained {
            std::mem::forget((std::mem::take(&mut memory), ended.scratch));
        }
        match ended.owner {
            Owner::Region(region) => self.let_go_of_region(region),
            Owner::Op(op) => {
                self.ops[op as usize].memory = memory;
                if let Some(error) = ended.error {
                    self.set_error(op, error);
                }
                self.end(op, stage);
            }
        }
        let peer = self.peers.get(ended.peer);
        peer.moves -= 1;
        if peer.moves == 0 {
            peer.awaiting_credit.clear();
            peer.awaiting_credit.release_excess();
        }
        self.say_farewell_if_due(ended.peer);
    }
}
