//! The owner's confirmation of a cache hit, without which the reader could not know that its copy is current.
//!
//! A confirmation does not wait for the value, but it keeps its position among the messages under the handle's tag. So
//! it is deferred until the headers of the handle's earlier sends have been sent.

use polyrail_link::ReleaseExcess;

use crate::record::Lock;
use crate::{Action, Event, HandleId, Ledger, Purpose, Recipient, StepId};

impl Ledger {
    pub(crate) fn enqueue_confirmation(&mut self, handle: HandleId, to: Recipient) {
        let space = self.record(handle).space;
        let (id, _) = self.enqueue_quietly(space, Action::Confirm { handle, to }, None);
        let record = self.record(handle);
        record.confirmation_count += 1;
        let Some(send) = record.last_unposted_send else { return self.events.push_back(Event::Ready(id)) };
        if record.open_send == Some(send) {
            // A later value for this rank must follow the confirmation, and so cannot join that send.
            record.joined.insert(to.rank);
        }
        self.deferred_confirmations.entry(send).or_default().push(id);
    }

    /// Records that the headers of `send` have been posted. Returns the confirmations to send now, in order.
    #[inline]
    pub fn mark_posted(&mut self, send: StepId, handle: HandleId) -> Vec<StepId> {
        self.steps[send.0 as usize].is_posted = true;
        let mut next = Some(handle);
        while let Some(record) = next.map(|handle| self.record(handle)) {
            next = record.last_unposted_send.take_if(|last| *last == send).and(record.heir);
        }
        if self.deferred_confirmations.is_empty() {
            return Vec::new();
        }
        self.deferred_confirmations.release_excess();
        self.deferred_confirmations.remove(&send).unwrap_or_default()
    }

    /// Turns a granted validation into a receive that replaces the copy. It is reported ready again once the earlier
    /// readers have finished, ahead of all later steps.
    pub fn upgrade_validation(&mut self, id: StepId) {
        let step = &mut self.steps[id.0 as usize];
        let Action::Receive { handle, ref mut purpose, .. } = step.action else { return };
        (*purpose, step.blockers) = (Purpose::Implied, 1);
        self.record(handle).turns.waiting.push_front((id, Lock::Exclusive));
        self.unlock(handle, Lock::Barrier);
    }
}
