//! What this rank has submitted on one handle, reduced to what the cache and the [stamps](Stamp) need.

use rustc_hash::FxHashMap;

use crate::Stamp;
use crate::stamp::compute_digest;

/// The odd multiplier of the polynomial digest of a sequence.
const DIGEST_BASE: u32 = 0x9e37_79b1;

/// The digest of a sequence of operations, after `operation` has been appended.
#[inline]
pub(crate) fn append_to_digest(digest: u32, operation: u32) -> u32 {
    digest.wrapping_mul(DIGEST_BASE).wrapping_add(operation)
}

/// The state of the copy that a rank other than the owner has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CopyState {
    Missing,
    Cached,
    /// It is cached, but the owner has written its value outside a task since. Only the owner knows this.
    Stale,
}

/// The history at the last time that the owner supplied the value to another rank.
#[derive(Default)]
struct PeerHistory {
    write_count: u64,
    write_digest: u32,
    /// Counts on from that time.
    shared_write_count: u16,
    /// The epoch in which the copy was cached, or 0.
    cache_epoch: u64,
}

/// On the owner, a peer is any other rank. On the other ranks, the only peer is the owner.
#[derive(Default)]
pub(crate) struct History {
    write_count: u64,
    write_digest: u32,
    /// Advances whenever a copy is cached, so that each of the next three fields marks all earlier copies at once.
    epoch: u64,
    invalidation_epoch: u64,
    /// The epoch of the last invalidation that no rank with a cached copy may prune.
    flush_epoch: u64,
    local_write_epoch: u64,
    peers: FxHashMap<usize, PeerHistory>,
    /// Whether this rank may have dropped a handle with this tag after taking part in a write of it.
    is_incomplete: bool,
}

impl History {
    pub(crate) fn new(is_incomplete: bool) -> Self {
        Self { is_incomplete, ..Self::default() }
    }

    pub(crate) fn is_cached(&self, peer: usize) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.cache_epoch > self.invalidation_epoch)
    }

    pub(crate) fn has_shared_writes(&self, peer: usize) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.shared_write_count > 0)
    }

    #[inline]
    pub(crate) fn invalidate_copies(&mut self) {
        self.invalidation_epoch = self.epoch;
    }

    /// Invalidates the copies by an operation on this handle alone, which every rank that has a copy submits too.
    #[inline]
    pub(crate) fn flush_copies(&mut self) {
        (self.invalidation_epoch, self.flush_epoch) = (self.epoch, self.epoch);
    }

    #[inline]
    pub(crate) fn record_local_write(&mut self) {
        self.local_write_epoch = self.epoch;
    }

    #[inline]
    pub(crate) fn record_write(&mut self, operation: u32) {
        self.write_count += 1;
        self.write_digest = append_to_digest(self.write_digest, operation);
        self.invalidate_copies();
    }

    #[inline]
    pub(crate) fn record_shared_write(&mut self, peer: usize) {
        let count = &mut self.peers.entry(peer).or_default().shared_write_count;
        *count = count.wrapping_add(1);
    }

    /// Records a transfer between this rank and `peer`. Returns its stamp, and the state of the copy before it.
    #[inline]
    pub(crate) fn record_transfer(&mut self, peer: usize, transfer: Transfer) -> (Stamp, CopyState) {
        let peer = self.peers.entry(peer).or_default();
        let write_count = self.write_count - peer.write_count;
        let earlier_digest = peer.write_digest.wrapping_mul(DIGEST_BASE.wrapping_pow(write_count as u32));
        let stamp = Stamp {
            operation: transfer.operation,
            write_count: write_count.try_into().unwrap_or(u32::MAX),
            write_digest: self.write_digest.wrapping_sub(earlier_digest),
            shared_write_count: peer.shared_write_count,
            is_owner: transfer.is_owner,
            is_cached: peer.cache_epoch > if transfer.is_owner { self.flush_epoch } else { self.invalidation_epoch },
            is_incomplete: self.is_incomplete,
        };
        let state = match peer.cache_epoch {
            epoch if epoch <= self.invalidation_epoch => CopyState::Missing,
            epoch if epoch <= self.local_write_epoch && transfer.is_owner => CopyState::Stale,
            _ => CopyState::Cached,
        };
        self.epoch += 1;
        peer.cache_epoch = if transfer.is_cached { self.epoch } else { 0 };
        // A write-back stays in the counts, so that the owner's next send reveals one that only the owner expects.
        if !transfer.is_write_back {
            (peer.write_count, peer.write_digest, peer.shared_write_count) = (self.write_count, self.write_digest, 0);
            self.is_incomplete = false;
        }
        (stamp, state)
    }
}

/// A transfer between the owner and another rank.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) operation: u32,
    /// Whether this rank is the owner.
    pub(crate) is_owner: bool,
    /// Whether the value goes to the owner.
    pub(crate) is_write_back: bool,
    /// Whether the other rank's copy is cached afterwards.
    pub(crate) is_cached: bool,
}

/// A Bloom filter of the handles that this rank has dropped while their owners still count shared writes with it.
///
/// Its size is fixed. A false positive only omits one comparison at the first transfer of a handle.
pub(crate) struct DroppedHandles([u64; 256]);

impl Default for DroppedHandles {
    fn default() -> Self {
        Self([0; 256])
    }
}

impl DroppedHandles {
    fn locate_bit(&self, communicator: u64, tag: u64) -> (usize, u64) {
        let digest = compute_digest((communicator, tag)) as usize;
        (digest / 64 % self.0.len(), 1 << (digest % 64))
    }

    pub(crate) fn insert(&mut self, communicator: u64, tag: u64) {
        let (index, mask) = self.locate_bit(communicator, tag);
        self.0[index] |= mask;
    }

    pub(crate) fn may_contain(&self, communicator: u64, tag: u64) -> bool {
        let (index, mask) = self.locate_bit(communicator, tag);
        self.0[index] & mask != 0
    }
}
