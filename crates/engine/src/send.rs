//! The sender's half of a message.

use polyrail_link::{Access, Error, ErrorKind, Link};
use polyrail_strategy::{Dispatch, Place, Sent};

use crate::bulk::{Move, Owner, Step, Stream, Way};
use crate::inbox::Violation;
use crate::matching::{Body, Message, Pattern};
use crate::observe::{Stamp, send_stamped};
use crate::op::{Role, Stage};
use crate::peer::ENVELOPE_COST;
use crate::state::State;
use crate::wire::{Control, Refusal, eager_header};
use crate::{Borrowed, Context, Core, Memory, OpId, Posted};

/// A payload this small rides in its offer, and takes no more room than a ticket.
pub(crate) const TINY: usize = 24;

/// Where and how a message goes.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// Where it matches.
    pub context: Context,
    /// The receiver.
    pub peer: usize,
    /// Its tag.
    pub tag: u64,
    /// Higher is more urgent.
    pub priority: i32,
    /// Whether the send ends only after its receive has matched.
    pub synchronous: bool,
    /// Whether it may wait to be packed with messages that follow it closely.
    pub may_linger: bool,
}

impl Outgoing {
    /// An ordinary non-blocking send.
    #[inline]
    pub fn new(context: Context, peer: usize, tag: u64) -> Self {
        Self { context, peer, tag, priority: 0, synchronous: false, may_linger: true }
    }

    fn pattern(&self) -> Pattern {
        Pattern::exact(self.context, self.peer, self.tag)
    }

    #[inline(always)]
    pub(crate) fn dispatch(&self) -> Dispatch {
        let flow = self.context.0.rotate_right(24) ^ self.tag;
        Dispatch { place: Place::Message { flow, priority: self.priority }, may_linger: self.may_linger }
    }
}

impl From<Sent> for Posted {
    #[inline(always)]
    fn from(sent: Sent) -> Self {
        if sent == Sent::Out { Self::Done } else { Self::Held }
    }
}

impl<L: Link> Core<L> {
    /// Posts a send.
    #[inline(always)]
    pub fn send(&mut self, to: Outgoing, memory: Memory) -> Posted {
        match memory.into_borrowed() {
            Ok(memory) => self.send_borrowed(&to, memory),
            Err(memory) => self.send_otherwise(&to, memory),
        }
    }

    /// The same, quickest when the message goes eagerly.
    #[inline(always)]
    pub fn send_borrowed(&mut self, to: &Outgoing, memory: Borrowed) -> Posted {
        let payload = memory.bytes();
        if let Some(peer) = self.state.peers.met(to.peer)
            && peer.takes_eagerly(to, payload.len())
            && peer.may_send
            && to.peer != self.state.rank
        {
            peer.credit -= payload.len() + ENVELOPE_COST;
            peer.traffic.eager.note(payload.len());
            return self.gates.send(to.peer, to.dispatch(), &eager_header(to.context, to.tag), payload).into();
        }
        self.send_otherwise(to, memory.into())
    }

    #[inline(never)]
    fn send_otherwise(&mut self, to: &Outgoing, memory: Memory) -> Posted {
        if to.peer != self.state.rank && self.state.spend_credit(to, memory.size()) {
            self.send_eagerly(to, &memory)
        } else {
            self.send_carefully(*to, memory)
        }
    }

    #[inline(always)]
    fn send_eagerly(&mut self, to: &Outgoing, memory: &Memory) -> Posted {
        let stamp = self.state.observe_send(to.pattern(), memory.size(), None);
        let payload = memory.read(0, memory.size(), &mut self.scratch);
        send_stamped(&mut self.gates, stamp, (to.peer, to.dispatch()), &eager_header(to.context, to.tag), payload)
            .into()
    }

    #[inline(never)]
    fn send_carefully(&mut self, to: Outgoing, memory: Memory) -> Posted {
        if self.dry_run && to.peer != self.state.rank {
            return Posted::Done;
        }
        let len = memory.size();
        let short_of_credit = !to.synchronous && len < self.state.peers.get(to.peer).eager_below;
        if short_of_credit && !self.funnelled && !self.in_task && self.state.serial.is_multiple_of(16) {
            // A sender that only posts would never see the credit that has come back.
            self.poll();
        }
        let posted = match self.reach(to.context, to.peer) {
            Ok(()) if self.state.spend_credit(&to, len) => {
                if to.peer != self.state.rank {
                    self.send_eagerly(&to, &memory)
                } else {
                    self.state.observe_send(to.pattern(), len, None);
                    self.state.arrive_eagerly(to.pattern(), memory.read(0, len, &mut self.scratch));
                    Posted::Done
                }
            }
            reached => {
                let (id, op) = self.state.admit(Role::Send, to.pattern(), Memory::default());
                op.len = len;
                let stamp = self.state.observe_send(to.pattern(), len, Some(id));
                if reached.is_ok() {
                    self.state.peers.get(to.peer).traffic.offered.note(len);
                }
                match reached {
                    Err(error) => self.state.fail(id, error),
                    Ok(()) if to.peer == self.state.rank => self.state.lend(id, memory),
                    Ok(()) => self.offer(&to, id, memory, stamp),
                }
                Posted::Op(OpId(id))
            }
        };
        self.settle();
        posted
    }

    fn offer(&mut self, to: &Outgoing, op: u32, memory: Memory, stamp: Option<Stamp>) {
        let (len, serial) = (memory.size(), self.state.next_serial());
        let peer = self.state.peers.get(to.peer);
        let cost = peer.offer_cost(len);
        peer.offered += cost;
        let lacks_credit = !to.synchronous && (TINY + 1..peer.eager_below).contains(&len);
        self.state.ops[op as usize].order = serial;
        let mut offered = Move::new(Owner::Op(op), to.peer, memory, len);
        offered.priority = to.priority;
        offered.step = Step::Offered { serial, place: to.dispatch().place, cost };
        let sender = self.state.begin_move(offered);
        if lacks_credit {
            self.state.queue_payload(to.peer, sender, serial);
        }
        let (context, tag) = (to.context.0, to.tag);
        let ticket = if len > TINY { self.expose_move(sender, Access::ReadOnly) } else { None };
        let (control, trailing) = if len > TINY {
            (Control::Offer { context, tag, len, sender, serial }, ticket.as_deref().unwrap_or_default())
        } else {
            let payload = self.state.moves[sender as usize].memory.read(0, len, &mut self.scratch);
            (Control::TinyOffer { context, tag, sender, serial }, payload)
        };
        control.encoded(|head| send_stamped(&mut self.gates, stamp, (to.peer, to.dispatch()), head, trailing));
    }

    /// Whether `peer`'s budget has room for another message. True if it has gone, so that a send can say so.
    pub fn has_room(&mut self, peer: usize) -> bool {
        self.reach(Context(0), peer).is_err() || {
            let peer = self.state.peers.get(peer);
            peer.credit >= peer.offered + peer.offer_cost(usize::MAX)
        }
    }

    /// The same after a poll, for a sender that would otherwise never see its credit come back.
    pub fn poll_for_room(&mut self, peer: usize) -> bool {
        if !self.funnelled {
            self.poll();
        }
        self.has_room(peer)
    }

    /// A mark of what waits at the gate to `peer`, for [`has_sent`](Self::has_sent).
    pub fn mark(&self, peer: usize) -> u64 {
        self.gates.mark(peer)
    }

    /// Whether the rails have taken what waited at `mark`.
    pub fn has_sent(&self, peer: usize, mark: u64) -> bool {
        self.gates.has_released(peer, mark)
    }
}

impl State {
    /// Takes the credit for an eager message, if it may be one.
    #[inline(always)]
    fn spend_credit(&mut self, to: &Outgoing, len: usize) -> bool {
        let peer = self.peers.get(to.peer);
        let eager = peer.takes_eagerly(to, len);
        if eager {
            peer.credit -= len + ENVELOPE_COST;
            peer.traffic.eager.note(len);
        }
        eager
    }

    /// The receiver wants the bytes `from..to`.
    pub(crate) fn accepted(
        &mut self,
        id: u32,
        receiver: u32,
        range: [usize; 2],
        element: u32,
        ticket: &[u8],
    ) -> Result<(), Violation> {
        let [from, to] = range;
        self.mark_matched(id);
        let sending = &mut self.moves[id as usize];
        if !matches!(sending.step, Step::Sending | Step::Putting) || from >= to || to > sending.len || element == 0 {
            return Err(Violation);
        }
        (sending.remote, sending.element) = (receiver, element);
        self.add_stream(Stream::new(id, from..to, Way::Offered(ticket.into())));
        Ok(())
    }

    /// Notes that an offer no longer waits, if the move is one.
    pub(crate) fn mark_matched(&mut self, id: u32) {
        let sending = &mut self.moves[id as usize];
        if let Step::Offered { cost, .. } = sending.step {
            (sending.step, sending.cancellation) = (Step::Sending, None);
            self.peers.get(sending.peer).offered -= cost;
        }
    }

    pub(crate) fn retract(&mut self, id: u32, error: Error) {
        let sending = &mut self.moves[id as usize];
        if let (Step::Offered { serial, place, .. }, None) = (sending.step, &sending.cancellation) {
            sending.cancellation = Some(error);
            let peer = sending.peer;
            self.post_letter(peer, place, Control::Retract { serial }, &[]);
        }
    }

    pub(crate) fn refused(&mut self, id: u32, reason: Refusal) -> Result<(), Violation> {
        let sending = &mut self.moves[id as usize];
        let Step::Offered { .. } = sending.step else { return Err(Violation) };
        let peer = sending.peer;
        let error = match (reason, sending.cancellation.take(), sending.owner) {
            (Refusal::Retracted | Refusal::NoCommunicator, Some(cancellation), _) => cancellation,
            (Refusal::NoCommunicator, None, Owner::Op(op)) => {
                self.explain_missing_communicator(self.ops[op as usize].pattern.context.communicator(), peer)
            }
            _ => ErrorKind::PeerLeft { rank: peer }.into(),
        };
        self.fail_move(id, error);
        Ok(())
    }

    /// Offers a send's memory to this rank's own receives.
    fn lend(&mut self, id: u32, memory: Memory) {
        let (order, op) = (self.next_serial(), &mut self.ops[id as usize]);
        (op.memory, op.order) = (memory, order);
        let message = Message { pattern: op.pattern, len: op.len, order, body: Body::Lent(id) };
        if let Some(message) = self.arrive(message) {
            self.ops[id as usize].stage = Stage::Lent(message);
        }
    }
}
