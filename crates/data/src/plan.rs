//! From what the program submits to this rank's steps: owner computes, and the cache.

use std::collections::BTreeMap;

use polyrail_link::{Error, Result};

use crate::history::{CopyState, History, Transfer};
use crate::stamp::compute_digest;
use crate::{Action, HandleId, Ledger, Mode, Purpose, Recipient, SpaceId, Stamp, StepId, TicketId, Use};

/// The writes of a task with more handles count as shared only with its runner, which keeps submission linear.
const MAX_COMPARED_OWNERS: usize = 8;

#[derive(Clone, Copy, Hash)]
enum OperationKind {
    Task,
    Copy,
    Fetch,
    Scatter,
    Migrate,
}

/// A collective operation that is being submitted.
#[derive(Clone, Copy)]
struct Operation {
    /// The same on every rank that submits it.
    digest: u32,
    /// The rank that reads its inputs and writes its outputs.
    runner: usize,
    urgency: Urgency,
    ticket: Option<TicketId>,
}

/// How the transfers of one submission go.
#[derive(Clone, Copy, Debug, Default)]
pub struct Urgency {
    /// Higher is more urgent.
    pub priority: i32,
    /// Whether a send ends only after its receive has matched.
    pub synchronous: bool,
}

/// One handle of a task, as a policy sees it. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// The handle's tag.
    pub tag: u64,
    /// The rank that owns it.
    pub owner: usize,
    /// What the task does with it.
    pub mode: Mode,
    /// The size of its value, or 0 for a packed one.
    pub bytes: usize,
}

/// The owner of all that a task writes. If there is not just one, the rank that leaves the fewest bytes to move.
pub fn default_runner(candidates: &[Candidate]) -> usize {
    let writes = |candidate: &&Candidate| matches!(candidate.mode, Mode::Write | Mode::Overwrite);
    let mut writers = candidates.iter().filter(writes).map(|candidate| candidate.owner);
    if let Some(first) = writers.next().filter(|&first| writers.all(|owner| owner == first)) {
        return first;
    }
    let mut saved = BTreeMap::<usize, u128>::new();
    for Candidate { owner, mode, bytes, .. } in candidates {
        let trips = match mode {
            Mode::Reduce => 0,
            Mode::Read | Mode::Overwrite => 1,
            Mode::Write => 2,
        };
        *saved.entry(*owner).or_default() += trips * *bytes.max(&1) as u128;
    }
    saved.into_iter().rev().max_by_key(|&(_, bytes)| bytes).map_or(0, |(rank, _)| rank)
}

impl Ledger {
    /// What a policy needs to know about one handle of a task.
    #[inline]
    pub fn candidate(&self, used: Use) -> Candidate {
        let record = &self.records[used.handle.0 as usize];
        Candidate { tag: record.tag, owner: record.owner, mode: used.mode, bytes: record.size }
    }

    /// Submits a task that `runner` runs. Returns its access, if that is this rank.
    pub fn task(&mut self, space: SpaceId, uses: &[Use], runner: usize, urgency: Urgency) -> Result<Option<StepId>> {
        let access = || Action::Access { uses: uses.into(), task: true, priority: urgency.priority };
        let operation = Operation { urgency, ..self.create_operation(OperationKind::Task, runner, uses, None) };
        self.place(space, uses, operation, access)
    }

    /// Submits a copy of one handle's value over another's, on the owner of that one.
    pub fn copy(&mut self, from: HandleId, to: HandleId, ticket: TicketId) -> Result<()> {
        let uses = [Use { handle: from, mode: Mode::Read }, Use { handle: to, mode: Mode::Overwrite }];
        let (space, runner) = (self.record(to).space, self.owner(to));
        let operation = self.create_operation(OperationKind::Copy, runner, &uses, Some(ticket));
        self.place(space, &uses, operation, || Action::Copy { from, to }).map(drop)
    }

    /// The digest does not depend on the order of `uses`, which matters only to the runner.
    #[inline]
    fn create_operation(
        &self,
        kind: OperationKind,
        runner: usize,
        uses: &[Use],
        ticket: Option<TicketId>,
    ) -> Operation {
        let digest = uses.iter().fold(compute_digest((kind, runner)), |digest, &Use { handle, mode }| {
            let record = &self.records[handle.0 as usize];
            digest.wrapping_add(compute_digest((record.tag, record.owner, mode as u8)))
        });
        Operation { digest, runner, urgency: Urgency::default(), ticket }
    }

    fn place(
        &mut self,
        space: SpaceId,
        uses: &[Use],
        operation: Operation,
        action: impl FnOnce() -> Action,
    ) -> Result<Option<StepId>> {
        self.check_rank(space, operation.runner)?;
        self.begin_submission(uses)?;
        if let Some(used) = uses.iter().find(|used| used.mode == Mode::Reduce && !self.record(used.handle).reducible) {
            return Err(self.misuse(used.handle, "has no reduction"));
        }
        for &Use { handle, mode } in uses {
            match mode {
                Mode::Read | Mode::Write => self.supply(handle, &operation),
                Mode::Overwrite => self.close_reduction(handle),
                Mode::Reduce => {}
            }
        }
        let here = self.space(space).rank == operation.runner;
        let step = here.then(|| self.enqueue(space, action(), operation.ticket));
        for &Use { handle, mode } in uses {
            if mode != Mode::Read {
                self.record_write(handle, &operation, uses);
            }
            match mode {
                Mode::Read if here && !self.space(space).settings.cache => self.discard(handle),
                Mode::Read => {}
                Mode::Write | Mode::Overwrite => self.write_back(handle, &operation),
                Mode::Reduce => self.contribute(handle, operation.runner, operation.digest, operation.urgency),
            }
        }
        Ok(step)
    }

    /// Submits an access to this rank's own values, of which other ranks know nothing.
    pub fn access(&mut self, space: SpaceId, uses: &[Use]) -> Result<StepId> {
        self.begin_submission(uses)?;
        if let Some(used) = uses.iter().find(|used| used.mode == Mode::Reduce) {
            return Err(self.misuse(used.handle, "can be reduced into only by a task, of which every rank knows"));
        }
        for &Use { handle, mode } in uses {
            self.close_reduction(handle);
            if mode != Mode::Read {
                self.change_locally(handle);
            }
        }
        Ok(self.enqueue(space, Action::Access { uses: uses.into(), task: false, priority: 0 }, None))
    }

    /// Submits a send of this rank's value, past the cache.
    pub fn send(&mut self, handle: HandleId, to: Recipient, synchronous: bool) -> Result<()> {
        self.begin_transfer(handle, to.rank)?;
        self.enqueue_send(handle, to, synchronous);
        Ok(())
    }

    /// Submits a receive into this rank's value, past the cache.
    pub fn receive(&mut self, handle: HandleId, from: usize, ordered: bool, ticket: Option<TicketId>) -> Result<()> {
        let space = self.begin_transfer(handle, from)?;
        self.change_locally(handle);
        if ordered {
            self.enqueue(space, Action::new_receive(handle, from, Purpose::Explicit, Stamp::default()), ticket);
        } else {
            self.enqueue_unordered(handle, from, ticket);
        }
        Ok(())
    }

    /// Submits whatever gives `rank` the owner's value.
    pub fn fetch(&mut self, handle: HandleId, rank: usize, urgency: Urgency, ticket: TicketId) -> Result<()> {
        self.fetch_for(OperationKind::Fetch, handle, rank, urgency, ticket)
    }

    fn fetch_for(
        &mut self,
        kind: OperationKind,
        handle: HandleId,
        rank: usize,
        urgency: Urgency,
        ticket: TicketId,
    ) -> Result<()> {
        let space = self.record(handle).space;
        self.check_rank(space, rank)?;
        self.serial += 1;
        let operation = self.create_operation(kind, rank, &[Use { handle, mode: Mode::Read }], Some(ticket));
        self.supply(handle, &Operation { urgency, ..operation });
        if self.space(space).rank == rank {
            self.enqueue(space, Action::Observe(handle), Some(ticket));
        }
        Ok(())
    }

    /// Submits whatever gives the owner the value that `rank` has.
    pub fn deliver(&mut self, handle: HandleId, rank: usize, ticket: TicketId) -> Result<()> {
        let space = self.record(handle).space;
        self.check_rank(space, rank)?;
        self.serial += 1;
        self.close_reduction(handle);
        let uses = [Use { handle, mode: Mode::Overwrite }];
        let operation = self.create_operation(OperationKind::Scatter, rank, &uses, Some(ticket));
        self.record_write(handle, &operation, &uses);
        self.write_back(handle, &operation);
        Ok(())
    }

    /// Submits a change of owner.
    pub fn migrate(&mut self, handle: HandleId, owner: usize, ticket: TicketId) -> Result<()> {
        self.fetch_for(OperationKind::Migrate, handle, owner, Urgency::default(), ticket)?;
        let (space, former) = (self.record(handle).space, std::mem::replace(&mut self.record(handle).owner, owner));
        let rank = self.space(space).rank;
        if former != owner {
            if rank == owner {
                self.record(handle).has_copy = false;
                self.enqueue(space, Action::Keep(handle), None);
            }
            self.record(handle).has_copy |= rank == former;
            self.flush(handle);
            // The new owner may have pruned earlier writes, so the ranks count afresh.
            self.record(handle).history = History::default();
        }
        Ok(())
    }

    /// Submits the end of a value's poisoning.
    pub fn recover(&mut self, handle: HandleId) {
        let space = self.record(handle).space;
        self.record(handle).history.record_local_write();
        self.enqueue(space, Action::Recover(handle), None);
    }

    /// Forgets who has a handle's value, and frees this rank's copy after its last use.
    pub fn flush(&mut self, handle: HandleId) {
        self.close_reduction(handle);
        self.record(handle).history.flush_copies();
        self.invalidate(handle);
    }

    /// The same for the handles of a space that are cached or copied.
    pub fn flush_all(&mut self, space: SpaceId) {
        while let Some(handle) = self.space(space).warm.pop_first() {
            self.record(handle).history.flush_copies();
            self.invalidate(handle);
        }
    }

    /// Switches the cache on or off.
    pub fn set_cache(&mut self, space: SpaceId, cache: bool) {
        if !cache {
            self.flush_all(space);
        }
        self.space(space).settings.cache = cache;
    }

    /// Whether `rank` has the current value without owning it. Only the owner and that rank know.
    pub fn is_cached(&self, handle: HandleId, rank: usize) -> bool {
        let record = &self.records[handle.0 as usize];
        match self.spaces[record.space.0 as usize].rank {
            local if local == record.owner => record.history.is_cached(rank),
            local => local == rank && record.history.is_cached(record.owner),
        }
    }

    fn begin_submission(&mut self, uses: &[Use]) -> Result<()> {
        self.serial += 1;
        for used in uses {
            let (serial, changes) = (self.serial, used.mode != Mode::Read);
            let (before, changed) = std::mem::replace(&mut self.record(used.handle).named, (serial, changes));
            if before == serial && (changes || changed) {
                return Err(self.misuse(used.handle, "is listed twice, and not only for reading"));
            }
        }
        Ok(())
    }

    #[inline]
    fn begin_transfer(&mut self, handle: HandleId, peer: usize) -> Result<SpaceId> {
        let space = self.record(handle).space;
        self.check_rank(space, peer)?;
        if peer == self.space(space).rank {
            return Err(self.misuse(handle, "cannot be sent to, or received from, its own rank"));
        }
        self.serial += 1;
        self.close_reduction(handle);
        Ok(space)
    }

    #[cold]
    pub(crate) fn misuse(&mut self, handle: HandleId, what: &str) -> Error {
        Error::invalid(format!("the handle with tag {} {what}", self.record(handle).tag))
    }

    #[inline]
    pub(crate) fn change_locally(&mut self, handle: HandleId) {
        self.record(handle).history.record_local_write();
        self.expect_copy(handle);
    }

    /// Notes that this rank will hold a value, if it is not the owner.
    #[inline]
    fn expect_copy(&mut self, handle: HandleId) {
        let record = &mut self.records[handle.0 as usize];
        if !record.has_copy && record.owner != self.spaces[record.space.0 as usize].rank {
            record.has_copy = true;
            self.set_warm(handle, true);
        }
    }

    #[inline]
    fn set_warm(&mut self, handle: HandleId, is_warm: bool) {
        let record = &mut self.records[handle.0 as usize];
        if std::mem::replace(&mut record.is_warm, is_warm) != is_warm {
            let warm = &mut self.spaces[record.space.0 as usize].warm;
            _ = if is_warm { warm.insert(handle) } else { warm.remove(&handle) };
        }
    }

    /// Adds a write of `handle` by `operation`, whose handles are `uses`, to the history.
    #[inline(always)]
    fn record_write(&mut self, handle: HandleId, operation: &Operation, uses: &[Use]) {
        let (space, owner) = (self.record(handle).space, self.owner(handle));
        let rank = self.space(space).rank;
        let compared_uses = if uses.len() <= MAX_COMPARED_OWNERS { uses } else { &[] };
        self.record_participant(handle, [rank, owner], operation.runner);
        for used in compared_uses {
            self.record_participant(handle, [rank, owner], self.owner(used.handle));
        }
        let history = &mut self.record(handle).history;
        history.record_write(operation.digest);
        if uses.len() == 1 {
            history.flush_copies();
        }
    }

    /// Counts a write of `handle` as shared by its owner and `participant`, if this rank is one of them and not both.
    #[inline(always)]
    fn record_participant(&mut self, handle: HandleId, [rank, owner]: [usize; 2], participant: usize) {
        if (rank == owner) != (rank == participant) {
            self.record(handle).history.record_shared_write(if rank == owner { participant } else { owner });
        }
    }

    /// Adds a transfer between the owner and the runner to the history, if this rank is one of them and not both.
    /// Returns the other rank, the stamp, and the state of the runner's copy before the transfer.
    #[inline(always)]
    fn record_transfer(
        &mut self,
        handle: HandleId,
        operation: &Operation,
        is_write_back: bool,
    ) -> Option<(usize, Stamp, CopyState)> {
        let record = &mut self.records[handle.0 as usize];
        let space = &self.spaces[record.space.0 as usize];
        let (is_owner, is_cached) = (space.rank == record.owner, space.settings.cache);
        if is_owner == (space.rank == operation.runner) {
            return None;
        }
        let peer = if is_owner { operation.runner } else { record.owner };
        let transfer = Transfer { operation: operation.digest, is_owner, is_write_back, is_cached };
        let (stamp, state) = record.history.record_transfer(peer, transfer);
        self.expect_copy(handle);
        if is_cached {
            self.set_warm(handle, true);
        }
        Some((peer, stamp, state))
    }

    #[inline]
    fn create_recipient(
        &self,
        rank: usize,
        stamp: Stamp,
        operation: &Operation,
        ticket: Option<TicketId>,
    ) -> Recipient {
        Recipient { stamp: Some(stamp), ..self.recipient(rank, operation.urgency.priority, ticket) }
    }

    /// This rank's part in giving the runner the owner's value. The owner sends one message whatever the state of the
    /// cache, so that ranks which disagree on that state still match their messages correctly.
    #[inline(always)]
    fn supply(&mut self, handle: HandleId, operation: &Operation) {
        self.close_reduction(handle);
        let Some((peer, stamp, state)) = self.record_transfer(handle, operation, false) else { return };
        let space = self.record(handle).space;
        if !stamp.is_owner {
            let purpose = if state == CopyState::Missing { Purpose::Implied } else { Purpose::Validation };
            self.enqueue(space, Action::new_receive(handle, peer, purpose, stamp), operation.ticket);
        } else if state == CopyState::Cached && self.record(handle).unordered == 0 {
            self.cache_hits += 1;
            self.space(space).statistics.cache_hits += 1;
            self.enqueue_confirmation(handle, self.create_recipient(peer, stamp, operation, None));
        } else {
            let to = self.create_recipient(peer, stamp, operation, operation.ticket);
            self.enqueue_send(handle, to, operation.urgency.synchronous);
        }
    }

    /// This rank's part in returning what the runner has written to the owner. The runner's copy is then current.
    #[inline(always)]
    fn write_back(&mut self, handle: HandleId, operation: &Operation) {
        let Some((peer, stamp, _)) = self.record_transfer(handle, operation, true) else {
            return self.invalidate(handle);
        };
        let space = self.record(handle).space;
        if stamp.is_owner {
            self.enqueue(space, Action::new_receive(handle, peer, Purpose::Implied, stamp), operation.ticket);
        } else {
            let to = self.create_recipient(peer, stamp, operation, operation.ticket);
            self.enqueue_send(handle, to, operation.urgency.synchronous);
        }
        if !self.space(space).settings.cache {
            self.invalidate(handle);
        }
    }

    #[inline]
    pub(crate) fn invalidate(&mut self, handle: HandleId) {
        self.record(handle).history.invalidate_copies();
        self.set_warm(handle, false);
        self.discard(handle);
    }

    fn discard(&mut self, handle: HandleId) {
        let record = self.record(handle);
        if std::mem::take(&mut record.has_copy) {
            let space = record.space;
            self.set_warm(handle, false);
            self.enqueue(space, Action::Discard(handle), None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runner(handles: &[(usize, Mode, usize)]) -> usize {
        let candidate = |&(owner, mode, bytes)| Candidate { tag: 0, owner, mode, bytes };
        default_runner(&handles.iter().map(candidate).collect::<Vec<_>>())
    }

    #[test]
    fn the_only_writer_runs_a_task_however_much_it_reads() {
        assert_eq!(runner(&[(1, Mode::Read, 1 << 30), (2, Mode::Write, 1), (2, Mode::Overwrite, 1)]), 2);
    }

    #[test]
    fn otherwise_the_fewest_bytes_move_and_the_lowest_rank_breaks_a_tie() {
        assert_eq!(runner(&[(1, Mode::Overwrite, 15), (2, Mode::Write, 8)]), 2);
        assert_eq!(runner(&[(3, Mode::Write, 8), (2, Mode::Write, 8), (4, Mode::Read, 16)]), 2);
        assert_eq!(runner(&[(0, Mode::Reduce, 100), (5, Mode::Read, 0)]), 5);
        assert_eq!(runner(&[(7, Mode::Reduce, 100)]), 7);
    }
}
