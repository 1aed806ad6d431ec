//! Sends and receives that the program asks for on a handle that is free. They take a [`Step`](crate::Step) only if they turn out to
//! need one, since that costs more than a small message does.

use smallvec::smallvec;

use crate::record::Lock;
use crate::{Action, HandleId, Ledger, Purpose, Recipient, Stamp, StepId, TicketId};

impl Ledger {
    /// Whether a transfer with `rank` is good use, and no reduction or send must be closed before it.
    #[inline(always)]
    fn is_plain(&self, handle: HandleId, rank: usize) -> bool {
        let record = &self.records[handle.0 as usize];
        let space = &self.spaces[record.space.0 as usize];
        rank < space.size && rank != space.rank && record.open_send.is_none() && record.contributors.is_empty()
    }

    /// Whether a send can be carried out now. If it is, report it as [sent](Self::sent_at_once) or
    /// [under way](Self::send_under_way).
    #[inline(always)]
    pub fn may_send_at_once(&self, handle: HandleId, to: usize) -> bool {
        self.is_plain(handle, to) && self.records[handle.0 as usize].turns.admits_reader()
    }

    /// Such a send has ended.
    #[inline(always)]
    pub fn sent_at_once(&mut self, handle: HandleId, to: Recipient, bytes: usize) {
        let space = self.record(handle).space;
        self.count_send(space, to.rank, bytes);
        if let Some(ticket) = to.ticket {
            self.add_part(to.ticket);
            self.end_part(ticket, Ok(bytes));
        }
    }

    /// Such a send has begun. Returns the step to finish.
    pub fn send_under_way(&mut self, handle: HandleId, to: Recipient, synchronous: bool) -> StepId {
        self.serial += 1;
        self.add_part(to.ticket);
        let (space, to) = (self.record(handle).space, smallvec![to]);
        self.enqueue_quietly(space, Action::Send { handle, to, synchronous, contribution: false }, None).0
    }

    /// Begins a receive, if it can have its handle now and the throttle need not know its age. Then report it as
    /// [received](Self::received_plainly), or [give it a step](Self::receive_under_way).
    #[inline(always)]
    pub fn try_begin_receive(&mut self, handle: HandleId, from: usize, ticket: Option<TicketId>) -> bool {
        let begins = self.throttle.is_off()
            && self.is_plain(handle, from)
            && self.record(handle).turns.try_take(Lock::Exclusive);
        if begins {
            let space = self.record(handle).space;
            self.change_locally(handle);
            self.add_part(ticket);
            self.space(space).unfinished += 1;
            self.transfers += 1;
        }
        begins
    }

    /// Such a receive has succeeded.
    #[inline(always)]
    pub fn received_plainly(&mut self, handle: HandleId, ticket: Option<TicketId>, bytes: usize) {
        let space = self.record(handle).space;
        self.space(space).unfinished -= 1;
        self.transfers -= 1;
        if let Some(ticket) = ticket {
            self.end_part(ticket, Ok(bytes));
        }
        self.release(handle);
    }

    /// Gives such a receive a step, which has the handle.
    pub fn receive_under_way(&mut self, handle: HandleId, from: usize, ticket: Option<TicketId>) -> StepId {
        let (space, action) =
            (self.record(handle).space, Action::new_receive(handle, from, Purpose::Explicit, Stamp::default()));
        let step = self.new_step(space, action, ticket);
        StepId(self.steps.insert(step) as u32)
    }
}
