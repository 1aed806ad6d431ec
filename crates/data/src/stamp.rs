//! Stamps, by which the receiver of a transfer checks that its sender has submitted the same sequence.
//!
//! Both ranks compute a stamp at submission, each from its own [`History`](crate::history::History) of the handle.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

use crate::{Action, Ledger, Purpose, StepId};

/// The size of an encoded [`Stamp`] in bytes.
pub(crate) const STAMP_SIZE: usize = size_of::<u128>();

/// A digest of `value` that is not linear in it, so that sums of digests do not collide.
#[inline]
pub(crate) fn compute_digest(value: impl Hash) -> u32 {
    let hash = FxBuildHasher.hash_one(value);
    let product = u128::from(hash ^ 0x243f_6a88_85a3_08d3) * u128::from(hash ^ 0x1319_8a2e_0370_7344);
    ((product >> 64) as u64 ^ product as u64) as u32
}

/// One rank's view of a transfer. The counts start at the last time that the owner supplied the value to the other rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The digest of the task or other operation that causes the transfer.
    pub(crate) operation: u32,
    /// The number of writing operations that this rank has submitted. It saturates.
    pub(crate) write_count: u32,
    /// The digest of those operations, in order. For a contribution, that of the tasks which have contributed.
    pub(crate) write_digest: u32,
    /// A wrapping count of the writing operations in which both ranks take part, and which neither may prune.
    pub(crate) shared_write_count: u16,
    pub(crate) is_owner: bool,
    /// From the owner, whether the other rank may regard its copy as cached. From that rank, whether it does.
    pub(crate) is_cached: bool,
    /// Whether `shared_write_count` may lack the writes of an earlier registration.
    pub(crate) is_incomplete: bool,
}

/// How two ranks have been found to disagree, as a clause of an error message.
pub type Conflict = &'static str;

impl Stamp {
    #[inline]
    pub(crate) fn encode(self) -> [u8; STAMP_SIZE] {
        let flags = u32::from(self.is_owner) | u32::from(self.is_cached) << 1 | u32::from(self.is_incomplete) << 2;
        let words =
            [self.operation, self.write_count, self.write_digest, u32::from(self.shared_write_count) << 16 | flags];
        words.into_iter().fold(0, |bits, word| bits << 32 | u128::from(word)).to_le_bytes()
    }

    #[inline]
    pub(crate) fn decode(bytes: [u8; STAMP_SIZE]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        Self {
            operation: (bits >> 96) as u32,
            write_count: (bits >> 64) as u32,
            write_digest: (bits >> 32) as u32,
            shared_write_count: (bits >> 16) as u16,
            is_owner: bits & 1 != 0,
            is_cached: bits & 2 != 0,
            is_incomplete: bits & 4 != 0,
        }
    }

    /// The owner submits every write, and the other rank may have pruned those in which it takes no part.
    #[inline]
    fn compare_histories(owner: Self, other: Self) -> Result<(), Conflict> {
        if other.write_count > owner.write_count {
            Err("the other rank submitted more writes before this transfer than the owner did")
        } else if other.write_count == owner.write_count
            && other.write_digest != owner.write_digest
            && owner.write_count < u32::MAX
        {
            Err("the writes before this transfer differ in their order, handles, modes or runners")
        } else if other.shared_write_count != owner.shared_write_count && !other.is_incomplete {
            Err("a write in which both ranks take part precedes this transfer on only one of them")
        } else if other.is_cached && !owner.is_cached {
            Err("only the owner submitted the write, flush or cache setting that invalidated the cached copy")
        } else {
            Ok(())
        }
    }
}

impl Ledger {
    /// Compares the stamp of a message with the stamp that `receive` expects. `has_value` is false for a message that
    /// reports a failure or precedes the transfer, whose digest of contributions may be partial.
    #[inline]
    pub fn check_stamp(&mut self, receive: StepId, remote: Stamp, has_value: bool) -> Result<(), Conflict> {
        let Action::Receive { handle, purpose, stamp: local, .. } = self.step(receive).action else { return Ok(()) };
        if local.operation != remote.operation {
            return Err(
                "this transfer belongs to operations that differ in their kind, handles, modes, owners or runner",
            );
        }
        match (purpose, local.is_owner) {
            (Purpose::Contribution, true) if has_value && local.write_digest != remote.write_digest => {
                Err("the tasks that contributed to the reduction differ")
            }
            (Purpose::Contribution, true) => Ok(()),
            // An inner node of the tree may have pruned these tasks, so it leaves the comparison to the owner.
            (Purpose::Contribution, false) => {
                let digest = &mut self.record(handle).child_digest;
                *digest = digest.wrapping_add(if has_value { remote.write_digest } else { 0 });
                Ok(())
            }
            (_, true) => Stamp::compare_histories(local, remote),
            (_, false) => Stamp::compare_histories(remote, local),
        }
    }
}
