//! Sequential consistency: steps get each handle in the order submitted.

use polyrail_link::{ReleaseExcess, Result};
use smallvec::smallvec;

use crate::record::Lock;
use crate::{
    Action, Event, HandleId, INLINE_LIMIT, Ledger, Purpose, Recipient, SpaceId, Stamp, Step, StepId, TicketId,
};

impl Ledger {
    /// A step that has not finished.
    #[inline]
    pub fn step(&self, step: StepId) -> &Step {
        &self.steps[step.0 as usize]
    }

    /// Takes a handle without a step, if that needs no waiting. [`release`](Self::release) it afterwards.
    #[inline]
    pub fn try_take(&mut self, handle: HandleId, exclusive: bool) -> bool {
        let record = self.record(handle);
        let lock = if exclusive { Lock::Exclusive } else { Lock::Shared };
        let taken = record.contributors.is_empty() && record.turns.try_take(lock);
        if taken && exclusive {
            record.history.record_local_write();
        }
        taken
    }

    /// Lets go of a handle.
    #[inline]
    pub fn release(&mut self, handle: HandleId) {
        let record = self.record(handle);
        record.turns.release();
        if record.retired || record.turns.has_waiters() {
            self.pass_on(handle);
        }
    }

    #[inline(always)]
    pub(crate) fn unlock(&mut self, handle: HandleId, lock: Lock) {
        if lock == Lock::Barrier {
            self.record(handle).turns.remove_barrier();
        }
        self.release(handle);
    }

    fn pass_on(&mut self, handle: HandleId) {
        while let Some(id) = self.record(handle).turns.grant() {
            let step = &mut self.steps[id.0 as usize];
            step.blockers -= 1;
            if step.blockers == 0 {
                self.throttle.demand -= usize::from(step.action.insists());
                self.record(handle).open_send.take_if(|open| *open == id);
                self.events.push_back(Event::Ready(id));
            }
        }
        self.report_if_drained(handle);
    }

    /// Adds a step behind all others on its handles, and reports it if it is ready.
    #[inline(always)]
    pub(crate) fn enqueue(&mut self, space: SpaceId, action: Action, ticket: Option<TicketId>) -> StepId {
        let (id, granted) = self.enqueue_quietly(space, action, ticket);
        if granted {
            self.events.push_back(Event::Ready(id));
        }
        id
    }

    /// Also returns whether the step has its handles.
    #[inline(always)]
    pub(crate) fn enqueue_quietly(
        &mut self,
        space: SpaceId,
        action: Action,
        ticket: Option<TicketId>,
    ) -> (StepId, bool) {
        let (id, mut blockers) = (StepId(self.steps.vacant_key() as u32), 0);
        action.claims(|handle, lock| {
            if lock != Lock::Shared {
                self.close_send(handle);
            }
            let turns = &mut self.record(handle).turns;
            if !turns.try_take(lock) {
                turns.waiting.push_back((id, lock));
                blockers += 1;
            }
        });
        self.throttle.demand += usize::from(blockers > 0 && action.insists());
        let step = Step { blockers, ..self.new_step(space, action, ticket) };
        self.admit(step);
        (id, blockers == 0)
    }

    /// A step of the current submission that has its handles.
    #[inline(always)]
    pub(crate) fn new_step(&mut self, space: SpaceId, action: Action, ticket: Option<TicketId>) -> Step {
        self.sequence += 1;
        let (task, serial, sequence) = (self.current_task, self.serial, self.sequence);
        Step { action, space, task, ticket, serial, sequence, blockers: 0, claimed: true, is_posted: false }
    }

    #[inline(always)]
    fn admit(&mut self, step: Step) -> StepId {
        self.transfers += usize::from(step.action.is_transfer());
        self.space(step.space).unfinished += 1;
        self.add_part(step.ticket);
        self.throttle.began(step.serial);
        StepId(self.steps.insert(step) as u32)
    }

    /// Adds a receive that asks for its handle only with [`overtake`](Self::overtake).
    pub(crate) fn enqueue_unordered(&mut self, handle: HandleId, from: usize, ticket: Option<TicketId>) {
        self.record(handle).unordered += 1;
        let (action, space) =
            (Action::new_receive(handle, from, Purpose::Unordered, Stamp::default()), self.record(handle).space);
        let step = Step { claimed: false, ..self.new_step(space, action, ticket) };
        let id = self.admit(step);
        self.events.push_back(Event::Ready(id));
    }

    /// Puts an unordered receive next in turn, behind others of its kind. It is reported ready again when it has the
    /// handle.
    pub fn overtake(&mut self, id: StepId, handle: HandleId) {
        self.close_send(handle);
        let (record, steps) = (&mut self.records[handle.0 as usize], &mut self.steps);
        let granted = record.turns.try_overtake(Lock::Exclusive);
        if granted {
            self.events.push_back(Event::Ready(id));
        } else {
            record.turns.overtaking.push_back(id);
        }
        record.history.record_local_write();
        record.unordered -= 1;
        let step = &mut steps[id.0 as usize];
        (step.claimed, step.blockers) = (true, u32::from(!granted));
    }

    /// A rank to send to, with the priority that the settings leave it.
    #[inline]
    pub fn recipient(&self, rank: usize, priority: i32, ticket: Option<TicketId>) -> Recipient {
        let priority = if self.priorities { priority } else { 0 };
        Recipient { rank, priority, stamp: None, ticket, is_finished: false }
    }

    /// Adds a send, or lets it join the one before it. A send stays open to others while its value is not ready, and
    /// if it is, until the [lingering sends are closed](Self::close_lingering).
    #[inline]
    pub(crate) fn enqueue_send(&mut self, handle: HandleId, to: Recipient, synchronous: bool) {
        self.add_part(to.ticket);
        let space = self.record(handle).space;
        let may_merge = self.cooperative && !synchronous && self.space(space).size > 2;
        if may_merge && self.join_send(handle, to) {
            return;
        }
        self.close_send(handle);
        let action = Action::Send { handle, to: smallvec![to], synchronous, contribution: false };
        let (id, granted) = self.enqueue_quietly(space, action, None);
        if to.stamp.is_some() {
            self.record(handle).last_unposted_send = Some(id);
        }
        if may_merge {
            let record = self.record(handle);
            record.open_send = Some(id);
            record.joined.clear();
            self.lingering.extend(granted.then_some(handle));
        } else if granted {
            self.events.push_back(Event::Ready(id));
        }
    }

    fn join_send(&mut self, handle: HandleId, recipient: Recipient) -> bool {
        let record = &mut self.records[handle.0 as usize];
        let Some(step) = record.open_send.map(|id| &mut self.steps[id.0 as usize]) else { return false };
        let Action::Send { to, .. } = &mut step.action else { return false };
        let joins = to[0].rank != recipient.rank && record.joined.insert(recipient.rank);
        if joins {
            to.push(recipient);
            if recipient.stamp.is_some() {
                record.last_unposted_send = record.open_send;
            }
            // It now ends only after the newest recipient's receive, so older receives must not wait for it to.
            self.throttle.ended(std::mem::replace(&mut step.serial, self.serial));
            self.throttle.began(self.serial);
        }
        joins
    }

    #[inline]
    pub(crate) fn close_send(&mut self, handle: HandleId) {
        if let Some(id) = self.record(handle).open_send.take().filter(|&id| self.step(id).is_granted()) {
            self.events.push_back(Event::Ready(id));
        }
    }

    /// Closes a handle's open send. Returns it if it is a tree that waits for its value, and whose headers can leave
    /// now without overtaking those of an earlier send.
    pub fn close_for_routing(&mut self, handle: HandleId) -> Option<StepId> {
        let id = self.record(handle).open_send?;
        self.close_send(handle);
        let (record, step) = (&self.records[handle.0 as usize], self.step(id));
        let is_tree = matches!(&step.action, Action::Send { to, .. } if to.len() > 1);
        let mut ahead = record.turns.waiting.iter().rev().skip_while(|(other, _)| *other != id).skip(1);
        let is_send = |&(other, _): &(StepId, Lock)| matches!(self.step(other).action, Action::Send { .. });
        (is_tree && !step.is_granted() && !record.is_heir && !ahead.any(is_send)).then_some(id)
    }

    /// Whether any send may be waiting only for more recipients.
    #[inline]
    pub fn has_lingering(&self) -> bool {
        !self.lingering.is_empty()
    }

    /// Lets those sends go.
    #[inline]
    pub fn close_lingering(&mut self) {
        while let Some(handle) = self.lingering.pop_front() {
            self.lingering.release_excess();
            let open = self.records.get(handle.0 as usize).and_then(|record| record.open_send);
            if open.is_some_and(|id| self.step(id).is_granted()) {
                self.close_send(handle);
            }
        }
    }

    /// Ends a step that has its handles, with the bytes that it moved.
    #[inline]
    pub fn finish(&mut self, id: StepId, result: Result<usize>) {
        let step = self.dismiss(id);
        match step.action {
            Action::Send { ref to, .. } => {
                let is_tree = to.len() > 1 && result.as_ref().is_ok_and(|&bytes| bytes > INLINE_LIMIT);
                self.space(step.space).statistics.cooperative_sends += u64::from(is_tree);
                to.iter().filter(|to| !to.is_finished).for_each(|to| self.report_delivery(step.space, to, &result));
            }
            Action::Confirm { handle, .. } => {
                self.report_result(step.space, None, &result);
                self.record(handle).confirmation_count -= 1;
                self.report_if_drained(handle);
            }
            _ => self.report_result(step.space, step.ticket, &result),
        }
        step.action.claims(|handle, lock| self.unlock(handle, lock));
    }

    /// Gives the recipient at `index` of a merged send its own result, while the send goes on for the others.
    pub fn finish_recipient(&mut self, id: StepId, index: usize, result: &Result<usize>) {
        let Step { action: Action::Send { to, .. }, space, .. } = &mut self.steps[id.0 as usize] else { return };
        to[index].is_finished = true;
        let (space, recipient) = (*space, to[index]);
        self.report_delivery(space, &recipient, result);
    }

    #[inline]
    fn report_delivery(&mut self, space: SpaceId, to: &Recipient, result: &Result<usize>) {
        if let Ok(bytes) = *result {
            self.count_send(space, to.rank, bytes);
        }
        self.report_result(space, to.ticket, result);
    }

    #[inline]
    fn report_result(&mut self, space: SpaceId, ticket: Option<TicketId>, result: &Result<usize>) {
        match (ticket, result) {
            (Some(ticket), _) => self.end_part(ticket, result.as_ref().copied()),
            (None, Err(error)) => self.note_failure(space, error.clone()),
            (None, Ok(_)) => {}
        }
    }

    /// Ends a granted access without a ticket, whose handles the caller will [`release`](Self::release) itself.
    #[inline(always)]
    pub fn dismiss(&mut self, id: StepId) -> Step {
        let step = self.steps.remove(id.0 as usize);
        self.transfers -= usize::from(step.action.is_transfer());
        self.space(step.space).unfinished -= 1;
        self.throttle.ended(step.serial);
        step
    }

    /// Counts a closure of the program as unfinished, from when it is due. It may free memory, so transfers that wait
    /// for room wait for it.
    pub fn closure_is_due(&mut self, space: SpaceId) {
        self.space(space).unfinished += 1;
        self.throttle.running += 1;
    }

    /// That closure has returned.
    pub fn closure_has_returned(&mut self, space: SpaceId) {
        self.space(space).unfinished -= 1;
        self.throttle.running -= 1;
    }
}
