//! Undoing a receive or a send: giving back, withdrawing and retracting.

use polyrail_link::{Error, ErrorKind};

use crate::bulk::Step;
use crate::matching::{Body, Message, Offer};
use crate::op::{Notify, Role, Stage};
use crate::state::State;
use crate::wire::{Control, Refusal};
use crate::{Callback, Pattern};

impl State {
    /// Whether `id` is a send or receive that waits for its counterpart. It may be the index of a freed operation.
    pub(crate) fn is_unmatched(&self, id: u32) -> bool {
        self.ops.get(id).is_some_and(|op| match op.stage {
            Stage::Posted | Stage::Lent(_) => true,
            Stage::Moving(sending) => matches!(self.moves[sending as usize].step, Step::Offered { .. }),
            _ => false,
        })
    }

    /// Ends operation `id` with `error` if it has not matched. It may be the index of a freed operation.
    pub(crate) fn cancel(&mut self, id: u32, error: Error) {
        match self.ops.get(id).map(|op| (op.stage, op.role)) {
            Some((Stage::Posted, _)) => self.withdraw(id, error),
            Some((Stage::Lent(message), _)) => self.take_back(message, error),
            Some((Stage::Moving(sending), Role::Send)) => self.retract(sending, error),
            Some((Stage::Waiting, Role::Notice)) => self.withdraw_notice(id, error),
            _ => {}
        }
    }

    /// Cancels the unmatched sends and receives whose patterns `is_chosen` picks.
    pub(crate) fn cancel_unmatched(&mut self, error: &Error, is_chosen: impl Fn(&Pattern) -> bool) {
        let chosen = self.ops.iter().filter(|&(id, op)| self.is_unmatched(id) && is_chosen(&op.pattern));
        for id in chosen.map(|(id, _)| id).collect::<Vec<_>>() {
            self.cancel(id, error.clone());
        }
    }

    /// Ends `heir` as the given-back receive `first` ended, and frees that.
    pub(crate) fn inherit(&mut self, heir: u32, first: u32) {
        match self.ops[first as usize].error.clone() {
            Some(error) => self.fail(heir, error),
            None => {
                self.copy_between(heir, first);
                self.finish(heir);
            }
        }
        self.release_given_back(first);
    }

    /// Frees a given-back receive as soon as it has ended.
    pub(crate) fn release_given_back(&mut self, id: u32) {
        let op = &mut self.ops[id as usize];
        if let Notify::GivenBack(release) = std::mem::take(&mut op.notify) {
            op.notify = Notify::Callback(release);
            if op.is_done() {
                self.notify(id);
            }
        }
    }

    /// Undoes a receive that nobody will collect.
    pub(crate) fn give_back(&mut self, id: u32, release: Callback) {
        self.restore_failure_report(id);
        let op = &mut self.ops[id as usize];
        let message =
            |holder| Message { pattern: op.pattern, len: op.len, order: op.order, body: Body::GivenBack(holder) };
        let (holder, message) = match op.stage {
            Stage::Inheriting(first) => (false, Some(message(first))),
            Stage::Posted => (false, None),
            _ if op.error.is_some() => (false, None),
            _ => (true, Some(message(id))),
        };
        op.notify = if holder { Notify::GivenBack(release) } else { Notify::Callback(release) };
        match op.stage {
            Stage::Posted => self.withdraw(id, ErrorKind::Cancelled.into()),
            Stage::Inheriting(first) => {
                self.heirs.remove(&first);
                self.fail_unposted(id, ErrorKind::Cancelled.into());
            }
            _ if !holder => self.notify(id),
            _ => {}
        }
        if let Some(message) = message {
            self.offer_again(message);
        }
    }

    /// Fails a posted receive.
    pub(crate) fn withdraw(&mut self, id: u32, error: Error) {
        self.posted.remove(id, &self.ops);
        self.fail(id, error);
    }

    /// Fails a receive that never waited, so that shutdown does not count it as unmatched.
    pub(crate) fn fail_unposted(&mut self, id: u32, error: Error) {
        self.ops[id as usize].stage = Stage::Waiting;
        self.fail(id, error);
    }

    /// The sender wants an offer back.
    pub(crate) fn retraction(&mut self, rank: usize, serial: u64) {
        if let Some(&id) = self.offers.get(&(rank, serial)) {
            self.take_back(id, ErrorKind::Cancelled.into());
        }
    }

    /// Drops a stored message whose send was cancelled. One that a matched probe holds is dropped if it comes back.
    pub(crate) fn take_back(&mut self, id: u32, error: Error) {
        if self.unexpected.is_listed(id) {
            self.refuse_cancelled(id, error);
        } else {
            self.cancelled_claims.entry(id).or_insert(error);
        }
    }

    pub(crate) fn refuse_cancelled(&mut self, id: u32, error: Error) {
        let Message { pattern, body, .. } = self.unstore(id);
        match body {
            Body::Offered(Offer { sender, .. }) => {
                self.tell(pattern.sender(), Control::Refuse { sender, reason: Refusal::Retracted })
            }
            Body::Lent(send) => self.fail(send, error),
            _ => {}
        }
    }
}
