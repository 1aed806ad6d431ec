//! Moving a message out of the program's memory before it has been received, without changing its order.

use polyrail_link::{Link, Result};

use crate::bulk::{Owner, Step};
use crate::inbox::Violation;
use crate::matching::{Body, Offer};
use crate::op::{Notify, Op, Role, Stage};
use crate::state::{Chore, State};
use crate::wire::Control;
use crate::{Core, Memory, OpId};

impl<L: Link> Core<L> {
    /// Ends an unmatched send early, and lets the engine deliver a copy of its message, as `MPI_Bsend` would.
    ///
    /// If the receiver was given a ticket for the memory, the send ends once it has answered. Any other operation runs
    /// to its end as it is, and so does a send that has a timeout, or for which there is no memory.
    pub fn buffer_send(&mut self, op: OpId) {
        let state = &mut self.state;
        let Op { role, stage, order, .. } = state.ops[op.0 as usize];
        if role != Role::Send || !state.is_unmatched(op.0) || state.timeouts.contains(order) {
            return;
        }
        match stage {
            Stage::Lent(message) => state.buffer_self_send(op.0, message),
            Stage::Moving(id) => match &state.moves[id as usize] {
                sending if sending.cancellation.is_some() => {}
                sending if sending.exposure.is_none() => state.buffer_offer(id),
                sending => {
                    if let Step::Offered { serial, place, .. } = sending.step {
                        state.post_letter(sending.peer, place, Control::DropTicket { serial }, &[]);
                    }
                }
            },
            _ => {}
        }
        self.settle();
    }

    /// Returns a copy of the message that a receive has got to the queue of unexpected messages, at its old position.
    /// The receive itself is not changed. Returns false if it has not succeeded, or if there is no memory.
    pub fn return_copy(&mut self, op: OpId) -> bool {
        let received = &self.state.ops[op.0 as usize];
        let has_message = received.role == Role::Receive && received.is_done() && received.error.is_none();
        let Some(Ok(memory)) = has_message.then(|| copy_message(&received.memory, received.len)) else { return false };
        let copy = self.state.admit_copy(op.0, memory);
        self.state.finish(copy);
        self.abandon(OpId(copy), Box::new(drop));
        true
    }
}

fn copy_message(source: &Memory, len: usize) -> Result<Memory> {
    let mut copy = Memory::allocated(len)?;
    copy.copy_from(source, len, 1);
    Ok(copy)
}

impl State {
    /// A new operation that describes the same message as `original`, in memory that the engine owns.
    fn admit_copy(&mut self, original: u32, memory: Memory) -> u32 {
        let Op { role, pattern, len, order, .. } = self.ops[original as usize];
        let (id, copy) = self.admit(role, pattern, memory);
        (copy.len, copy.order) = (len, order);
        id
    }

    /// Hands the message of send `op` to a new operation that nobody waits for, and ends `op`.
    fn replace_send(&mut self, op: u32, memory: Memory) -> u32 {
        let id = self.admit_copy(op, memory);
        (self.ops[id as usize].stage, self.ops[id as usize].notify) =
            (self.ops[op as usize].stage, Notify::Dropped(Box::new(drop)));
        self.finish(op);
        id
    }

    fn buffer_self_send(&mut self, op: u32, message: u32) {
        let send = &self.ops[op as usize];
        if let (false, Ok(copy)) = (self.cancelled_claims.contains_key(&message), copy_message(&send.memory, send.len))
        {
            let id = self.replace_send(op, copy);
            self.unexpected.set_body(message, Body::Lent(id));
        }
    }

    /// The receiver holds no ticket for the memory of move `id`, which has not matched.
    fn buffer_offer(&mut self, id: u32) {
        let sending = &mut self.moves[id as usize];
        let (Owner::Op(op), Ok(copy)) = (sending.owner, copy_message(&sending.memory, sending.len)) else { return };
        sending.memory = copy;
        if let Some((rail, exposure)) = sending.exposure.take() {
            self.add_chore(Chore::Revoke { rail, exposure });
        }
        self.moves[id as usize].owner = Owner::Op(self.replace_send(op, Memory::default()));
    }

    /// An offer that has matched gets no answer, since its transfer ends the send.
    pub(crate) fn handle_drop_ticket(&mut self, peer: usize, serial: u64) {
        let Some(&id) = self.offers.get(&(peer, serial)) else { return };
        if let Body::Offered(Offer { sender, tiny, trailing, .. }) = self.unexpected.get_body_mut(id) {
            if !*tiny {
                trailing.clear();
            }
            let sender = *sender;
            self.tell(peer, Control::TicketDropped { sender });
        }
    }

    pub(crate) fn handle_ticket_dropped(&mut self, peer: usize, id: u32) -> Result<(), Violation> {
        let sending = self.move_with(peer, id)?;
        let Step::Offered { .. } = sending.step else { return Err(Violation) };
        if sending.cancellation.is_none() {
            self.buffer_offer(id);
        }
        Ok(())
    }
}
