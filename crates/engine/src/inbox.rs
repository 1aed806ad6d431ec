//! What the rails deliver. Nothing that a peer sends is used before it has been checked.

use polyrail_link::{Flow, Inbox, Label, Result, Span, Token};

use crate::bulk::{Move, Step};
use crate::communicator::decode_cause;
use crate::departure::get_disconnected_rank;
use crate::matching::{Body, Message, Offer, Pattern};
use crate::one_sided::{RemoteAction, Request, put_label};
use crate::peer::Presence;
use crate::send::TINY;
use crate::shutdown::Phase;
use crate::state::State;
use crate::wire::{Control, Frame, Other};
use crate::{Channel, Context};

const MAX_TICKET: usize = 512;

/// A frame or chunk that no correct peer sends.
#[derive(Debug)]
pub(crate) struct Violation;

impl State {
    /// Whether traffic from `peer` is still wanted.
    #[inline(always)]
    pub(crate) fn hears(&mut self, peer: usize) -> bool {
        let peer = self.peers.get(peer);
        peer.may_send || !(peer.lost || self.phase >= Phase::Failing)
    }

    /// Pauses the poll once nothing is left for it to complete.
    #[inline(always)]
    fn flow(&self) -> Flow {
        if self.pending == self.standing { Flow::Pause } else { Flow::Continue }
    }

    #[cold]
    fn violated(&mut self, peer: usize) {
        self.lose(peer, "it broke the protocol");
    }

    #[inline(never)]
    fn heed(&mut self, peer: usize, bytes: &[u8]) {
        // One that has left may have answered what crossed its `Closed`, which has settled all that here already.
        if !self.hears(peer) || self.peers.get(peer).presence == Presence::Left {
            return;
        }
        let heeded = Other::parse(bytes).ok_or(Violation).and_then(|frame| match frame {
            Other::Question(question, data) => self.answer(peer, &question, data),
            Other::Answer(answer, data) => self.answered(peer, &answer, data),
            Other::Control(control, trailing) => self.control(peer, control, trailing),
        });
        if heeded.is_err() {
            self.violated(peer);
        }
    }

    #[inline(never)]
    fn control(&mut self, peer: usize, control: Control, trailing: &[u8]) -> Result<(), Violation> {
        let mut offered = |context, tag, len, offer| {
            let (pattern, order) = (Pattern::exact(Context(context), peer, tag), self.next_serial());
            self.arrive(Message { pattern, len, order, body: Body::Offered(offer) });
        };
        match control {
            Control::Offer { context, tag, len, sender, serial } if len > 0 && trailing.len() <= MAX_TICKET => {
                offered(
                    context,
                    tag,
                    len,
                    Offer { sender, serial, tiny: false, holds_credit: false, trailing: trailing.into() },
                );
            }
            Control::TinyOffer { context, tag, sender, serial } if trailing.len() <= TINY => {
                offered(
                    context,
                    tag,
                    trailing.len(),
                    Offer { sender, serial, tiny: true, holds_credit: false, trailing: trailing.into() },
                );
            }
            Control::Offer { .. } | Control::TinyOffer { .. } => return Err(Violation),
            Control::Announce { context, tag, len, announcement } => {
                self.announced(Pattern::exact(Context(context), peer, tag), len, announcement);
            }
            Control::Accept { sender, receiver, from, to, element } => {
                self.move_with(peer, sender)?;
                self.accepted(sender, receiver, [from, to], element, trailing)?;
            }
            Control::Moved { id, bytes } => {
                let moving = self.move_with(peer, id)?;
                // A receive counts bytes that it did not see only if the peer could have written them.
                if moving.step == Step::Attaching || (moving.step == Step::Receiving && moving.exposure.is_none()) {
                    return Err(Violation);
                }
                self.mark_matched(id);
                self.credit_bytes(id, bytes)?;
            }
            Control::Retract { serial } => self.retraction(peer, serial),
            Control::Refuse { sender, reason } => {
                self.move_with(peer, sender)?;
                self.refused(sender, reason)?;
            }
            Control::Credit(bytes) => {
                let credit = &mut self.peers.get(peer).credit;
                *credit = credit.checked_add(bytes).ok_or(Violation)?;
                self.send_queued_payloads(peer);
                // A rank that is never idle comes by here regularly.
                self.release_excess_memory();
            }
            Control::Payload { serial } => self.handle_payload(peer, serial, trailing)?,
            Control::DropTicket { serial } => self.handle_drop_ticket(peer, serial),
            Control::TicketDropped { sender } => self.handle_ticket_dropped(peer, sender)?,
            Control::Revoke { communicator } => self.handle_revoke(peer, communicator, decode_cause(trailing)?),
            Control::CheckCall { communicator, origin, sequence, signature } => {
                self.handle_check_call(peer, communicator, origin, sequence, signature);
            }
            Control::CallStatus { communicator, sequence, signature } => {
                self.handle_call_status(peer, communicator, sequence, signature);
            }
            Control::CreationFailed { origin } => self.handle_creation_failed(peer, origin, decode_cause(trailing)?),
            Control::QueryCommunicator { communicator, origin } => {
                self.handle_communicator_query(peer, communicator, origin)
            }
            Control::NoCommunicator { communicator } => self.handle_no_communicator(peer, communicator),
            Control::Reply { id } => self.land(peer, Label { message: id.into(), offset: 0 }, trailing)?,
            Control::Attach { secret, lease } => self.attach(peer, secret, lease),
            Control::Grant { lease, terms } => self.granted(peer, lease, Some((terms, trailing)))?,
            Control::Deny { lease } => self.granted(peer, lease, None)?,
            Control::Recall { secret } => self.recalled(peer, secret),
            Control::Release { region } => self.released(peer, region)?,

            Control::Get { region, offset, from, to, id } => {
                self.serve(peer, RemoteAction::Get, Request { region, offset, range: from..to, id }, trailing)?
            }
            Control::Take { region, offset, from, to, id } => {
                self.serve(peer, RemoteAction::Put, Request { region, offset, range: from..to, id }, trailing)?
            }
            Control::Atomic { region, offset, atomic, id } => self.serve_atomic(peer, region, offset, atomic, id)?,
            Control::Touched { region, offset, len, wrote } => self.touched(peer, region, offset, len, wrote)?,
            Control::Stamped(stamp) => self.arrive_stamped(peer, stamp, trailing)?,
            Control::Closing => self.peer_is_closing(peer),
            Control::Closed => self.peer_has_closed(peer),
            Control::Farewell => self.peers.get(peer).said_farewell = true,
            Control::Failed => self.lose(peer, &String::from_utf8_lossy(trailing)),
        }
        Ok(())
    }

    /// The receiving move that `len` bytes with this label belong to.
    fn destination(&mut self, peer: usize, label: Label, len: usize) -> Result<&mut Move, Violation> {
        let moving = self.move_with(peer, u32::try_from(label.message).map_err(|_| Violation)?)?;
        let within = label.offset.checked_add(len as u64).is_some_and(|end| end <= moving.len as u64);
        if moving.step == Step::Receiving && within && len <= moving.remaining { Ok(moving) } else { Err(Violation) }
    }

    fn land(&mut self, peer: usize, label: Label, bytes: &[u8]) -> Result<(), Violation> {
        if let Some((region, id)) = put_label(label) {
            return self.serve_put(peer, region, label.offset as usize, id, bytes);
        }
        self.destination(peer, label, bytes.len())?.memory.write(label.offset as usize, bytes);
        self.credit_bytes(label.message as u32, bytes.len())
    }

    /// A rail has let go of a move's memory.
    fn rail_let_go(&mut self, id: u32, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.lose(self.moves[id as usize].peer, &error.to_string());
        }
        self.let_go(id);
    }
}

impl Inbox for State {
    #[inline(always)]
    fn frame(&mut self, peer: usize, frame: &[u8]) -> Flow {
        // A message that matches does no harm whoever sent it, so only the other paths ask whether its sender is heard.
        match Frame::parse(frame) {
            Frame::Eager { context, tag, payload } => {
                self.arrive_eagerly(Pattern::exact(context, peer, tag), payload);
                // A handler takes a run of stored messages sooner than it renews its receive for each.
                if context.channel_index() == Channel::Active as usize {
                    return Flow::Continue;
                }
            }
            Frame::Other(bytes) => self.heed(peer, bytes),
        }
        self.flow()
    }

    fn chunk(&mut self, peer: usize, label: Label, bytes: &[u8]) -> Flow {
        if self.hears(peer) && self.land(peer, label, bytes).is_err() {
            self.violated(peer);
        }
        self.flow()
    }

    fn place(&mut self, peer: usize, label: Label, len: usize) -> Option<Span> {
        if !self.hears(peer) {
            return None;
        }
        if let Some((region, id)) = put_label(label) {
            return self.place_put(peer, region, label.offset as usize, len, id);
        }
        let moving = self.destination(peer, label, len).ok()?;
        let span = moving.memory.contiguous()?.part(label.offset as usize, len);
        moving.remaining -= len;
        moving.holds += 1;
        Some(span)
    }

    fn landed(&mut self, label: Label, len: usize, outcome: Result<()>) {
        match put_label(label) {
            Some((region, id)) => self.put_landed(region, id, label.offset as usize, len, outcome),
            None => self.rail_let_go(label.message as u32, outcome),
        }
    }

    fn finished(&mut self, token: Token, outcome: Result<()>) {
        match get_disconnected_rank(token) {
            Some(rank) => self.handle_access_ended(rank),
            None => self.rail_let_go(token.0 as u32, outcome),
        }
    }

    fn lost(&mut self, peer: usize, cause: &str) {
        self.lose(peer, cause);
    }
}
