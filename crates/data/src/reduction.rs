//! Reductions: the ranks that have contributed pass their sums up a tree, whose root is the owner.

use std::ops::Range;

use polyrail_link::{Error, Result};
use smallvec::smallvec;

use crate::history::append_to_digest;
use crate::stamp::compute_digest;
use crate::{Action, HandleId, Ledger, Purpose, Recipient, SpaceId, Stamp, StepId, TicketId, Urgency};

/// A value up to this size costs little more than its envelope, so a shallow tree is the quickest.
const SMALL: usize = 1024;
const SMALL_ARITY: usize = 16;
const LARGE_ARITY: usize = 2;

/// The children of a position among `count`.
fn children(position: usize, arity: usize, count: usize) -> Range<usize> {
    let first = position.saturating_mul(arity).saturating_add(1);
    first.min(count)..first.saturating_add(arity).min(count)
}

/// A position among `count`, and all its descendants.
fn list_subtree(position: usize, arity: usize, count: usize) -> impl Iterator<Item = usize> {
    let get_next_level = move |level: &Range<usize>| {
        Some(children(level.start, arity, count).start..children(level.end - 1, arity, count).end)
            .filter(|level| !level.is_empty())
    };
    std::iter::successors(Some(position..position + 1), get_next_level).flatten()
}

impl Ledger {
    /// Records that the task with the digest `operation` reduces into `handle` on `runner`.
    pub(crate) fn contribute(&mut self, handle: HandleId, runner: usize, operation: u32, urgency: Urgency) {
        self.invalidate(handle);
        let record = &mut self.records[handle.0 as usize];
        let space = &mut self.spaces[record.space.0 as usize];
        if record.contributors.is_empty() {
            space.reducing.insert(handle);
        }
        let digest = record.contributors.entry(runner).or_default();
        *digest = append_to_digest(*digest, operation);
        if runner == space.rank {
            let combined = record.contribution_urgency.get_or_insert(urgency);
            combined.priority = combined.priority.max(urgency.priority);
            combined.synchronous |= urgency.synchronous;
        }
    }

    /// Adds the digests of the children's contributions to the stamp of `send`, which passes them on.
    pub fn complete_contribution_stamp(&mut self, send: StepId) {
        if let Action::Send { handle, to, .. } = &mut self.steps[send.0 as usize].action
            && let Some(stamp) = &mut to[0].stamp
        {
            let child_digest = std::mem::take(&mut self.records[handle.0 as usize].child_digest);
            stamp.write_digest = stamp.write_digest.wrapping_add(child_digest);
        }
    }

    /// Submits the end of a handle's open reduction, if it has one, through a tree of that arity.
    pub fn reduce(&mut self, handle: HandleId, arity: Option<usize>, ticket: TicketId) -> Result<()> {
        if arity == Some(0) {
            return Err(Error::invalid("a tree needs an arity of at least 1"));
        }
        self.gather_contributions(handle, arity, Some(ticket));
        Ok(())
    }

    /// Submits the end of every open reduction of a space.
    #[inline]
    pub fn close_reductions(&mut self, space: SpaceId) {
        while let Some(handle) = self.space(space).reducing.pop_first() {
            self.close_reduction(handle);
        }
    }

    #[inline]
    pub(crate) fn close_reduction(&mut self, handle: HandleId) {
        if !self.record(handle).contributors.is_empty() {
            self.gather_contributions(handle, None, None);
        }
    }

    fn gather_contributions(&mut self, handle: HandleId, arity: Option<usize>, ticket: Option<TicketId>) {
        let record = self.record(handle);
        let (space, owner, contributors) = (record.space, record.owner, std::mem::take(&mut record.contributors));
        let arity = arity.unwrap_or(if (1..=SMALL).contains(&record.size) { SMALL_ARITY } else { LARGE_ARITY });
        let urgency = record.contribution_urgency.take().unwrap_or_default();
        let rank = self.space(space).rank;
        self.space(space).reducing.remove(&handle);
        // Counting on from the owner spreads the inner nodes of different handles' trees over the ranks.
        let others = contributors.range(owner + 1..).chain(contributors.range(..owner));
        let tree: Vec<usize> = [owner].into_iter().chain(others.map(|(&rank, _)| rank)).collect();
        let Some(position) = tree.iter().position(|&member| member == rank) else { return };
        let create_stamp = |root: usize| {
            let mut stamp = Stamp { operation: compute_digest(owner), is_owner: position == 0, ..Stamp::default() };
            for member in list_subtree(root, arity, tree.len()).map(|position| tree[position]) {
                stamp.operation = stamp.operation.wrapping_add(compute_digest(member));
                stamp.write_digest = stamp.write_digest.wrapping_add(contributors[&member]);
            }
            stamp
        };
        for child in children(position, arity, tree.len()) {
            let receive = Action::new_receive(handle, tree[child], Purpose::Contribution, create_stamp(child));
            self.enqueue(space, receive, ticket);
        }
        if position == 0 {
            self.enqueue(space, Action::Fold(handle), ticket);
        } else {
            self.add_part(ticket);
            let stamp = Some(Stamp { write_digest: contributors[&rank], ..create_stamp(position) });
            let parent = self.recipient(tree[(position - 1) / arity], urgency.priority, ticket);
            let (to, synchronous) = (smallvec![Recipient { stamp, ..parent }], urgency.synchronous);
            let send = self.enqueue(space, Action::Send { handle, to, synchronous, contribution: true }, None);
            self.record(handle).last_unposted_send = Some(send);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_position_but_the_root_is_the_child_of_its_parent_alone() {
        for (arity, count) in [(1, 5), (2, 1), (2, 12), (3, 13), (16, 9), (usize::MAX, 7)] {
            let edges = (0..count).flat_map(|parent| children(parent, arity, count).map(move |child| (parent, child)));
            assert!(edges.eq((1..count).map(|child| ((child - 1) / arity, child))), "arity {arity}");
        }
    }

    #[test]
    fn a_subtree_holds_its_root_and_all_descendants() {
        assert!(list_subtree(1, 2, 9).eq([1, 3, 4, 7, 8]));
        assert!(list_subtree(2, 1, 5).eq(2..5));
        assert!(list_subtree(3, usize::MAX, 7).eq([3]));
    }
}
