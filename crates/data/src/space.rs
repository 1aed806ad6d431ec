//! What the handles of one communicator share.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use polyrail_link::{Error, Result};
use rustc_hash::FxHashMap;

use crate::tags::TagAllocator;
use crate::{HandleId, Ledger, StepId};

/// A communicator that has handles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SpaceId(pub(crate) u32);

/// What the handles of one communicator have cost this rank.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The bytes of the values addressed to each rank, whether they went straight or through a tree.
    pub bytes_to: BTreeMap<usize, u64>,
    /// The values sent, counted once for each recipient.
    pub sends: u64,
    /// The sends that the cache made needless.
    pub cache_hits: u64,
    /// The trees that this rank was the root of.
    pub cooperative_sends: u64,
    /// The memory that copies take now, on all communicators.
    pub copy_bytes: usize,
    /// The most that they have taken.
    pub peak_copy_bytes: usize,
}

impl Statistics {
    /// The bytes of the values addressed to all ranks.
    pub fn bytes(&self) -> u64 {
        self.bytes_to.values().sum()
    }
}

/// The state that ranks change collectively. It lasts as long as the communicator, because the moment at which a
/// space loses its last user differs between ranks.
pub(crate) struct SpaceSettings {
    pub(crate) cache: bool,
    tags: TagAllocator,
}

pub(crate) struct Space {
    pub(crate) communicator: u64,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The program's references and the records.
    pub(crate) users: usize,
    /// The newest handle under each tag.
    pub(crate) handles: FxHashMap<u64, HandleId>,
    pub(crate) settings: SpaceSettings,
    /// The handles that a flush would change.
    pub(crate) warm: BTreeSet<HandleId>,
    pub(crate) reducing: BTreeSet<HandleId>,
    /// The steps and the program's closures that have not finished.
    pub(crate) unfinished: usize,
    /// The first failure that nobody was waiting for.
    pub(crate) failure: Option<Error>,
    /// The first disagreement with another rank since the space last had no unfinished steps.
    pub(crate) divergence: Option<Error>,
    /// Whether the rank has stalled since that disagreement, so that the unfinished steps may never finish.
    pub(crate) is_stalled: bool,
    pub(crate) statistics: Statistics,
}

impl Ledger {
    /// The space of a communicator in which this is `rank` of `size`. [`leave`](Self::leave) it once for each call.
    pub fn enter(&mut self, communicator: u64, rank: usize, size: usize) -> SpaceId {
        let space = *self.communicators.entry(communicator).or_insert_with(|| {
            let retained = self.retained_settings.remove(&communicator);
            SpaceId(self.spaces.insert(Space {
                communicator,
                rank,
                size,
                users: 0,
                handles: FxHashMap::default(),
                settings:
                    retained.unwrap_or_else(|| SpaceSettings { cache: self.cache, tags: TagAllocator::default() }),
                warm: BTreeSet::new(),
                reducing: BTreeSet::new(),
                unfinished: 0,
                failure: None,
                divergence: None,
                is_stalled: false,
                statistics: Statistics::default(),
            }) as u32)
        });
        self.space(space).users += 1;
        space
    }

    /// Forgets a space after its last user.
    pub fn leave(&mut self, id: SpaceId) {
        self.space(id).users -= 1;
        if self.space(id).users == 0 {
            let space = self.spaces.remove(id.0 as usize);
            self.communicators.remove(&space.communicator);
            self.orphaned = self.orphaned.take().or(space.failure);
            if space.settings.cache != self.cache || !space.settings.tags.is_empty() {
                self.retained_settings.insert(space.communicator, space.settings);
            }
        }
    }

    /// Frees the settings of a communicator that the program has dropped. Returns false if its space is still in use.
    pub fn forget_communicator(&mut self, communicator: u64) -> bool {
        self.retained_settings.remove(&communicator);
        !self.communicators.contains_key(&communicator)
    }

    #[inline]
    pub(crate) fn space(&mut self, id: SpaceId) -> &mut Space {
        &mut self.spaces[id.0 as usize]
    }

    /// `count` tags that no other call has given out.
    pub fn allocate_tags(&mut self, space: SpaceId, count: u64) -> Result<Range<u64>> {
        self.space(space).settings.tags.allocate(count)
    }

    /// Gives back exactly what one allocation gave out.
    pub fn free_tags(&mut self, space: SpaceId, tags: Range<u64>) -> Result<()> {
        self.space(space).settings.tags.free(tags)
    }

    /// The counters so far.
    pub fn statistics(&mut self, space: SpaceId) -> Statistics {
        let (copy_bytes, peak_copy_bytes) = (self.throttle.used, self.throttle.peak);
        Statistics { copy_bytes, peak_copy_bytes, ..self.space(space).statistics.clone() }
    }

    /// Counts a value of `bytes` that has gone to `rank`.
    #[inline]
    pub(crate) fn count_send(&mut self, space: SpaceId, rank: usize, bytes: usize) {
        let statistics = &mut self.space(space).statistics;
        statistics.sends += 1;
        *statistics.bytes_to.entry(rank).or_default() += bytes as u64;
    }

    /// How many steps and closures have not finished.
    #[inline]
    pub fn unfinished(&mut self, space: SpaceId) -> usize {
        self.space(space).unfinished
    }

    /// Keeps a failure that nobody was waiting for, unless an earlier one is kept.
    pub fn note_failure(&mut self, space: SpaceId, error: Error) {
        self.space(space).failure.get_or_insert(error);
    }

    /// Records that the sender of `receive` has submitted another sequence than this rank.
    pub fn note_divergence(&mut self, receive: StepId, error: Error) {
        let space = self.step(receive).space;
        self.space(space).divergence.get_or_insert(error);
    }

    /// Whether the rank has stalled after a divergence, so that waiting for the space's steps may never end.
    #[inline]
    pub fn is_stalled(&mut self, space: SpaceId) -> bool {
        self.space(space).is_stalled
    }

    /// The result of waiting for all steps and closures: the failure that was kept once they have finished, or the
    /// divergence on which the rank [has stalled](Self::is_stalled).
    #[inline]
    pub fn take_outcome(&mut self, space: SpaceId) -> Option<Result<()>> {
        let space = self.space(space);
        if space.unfinished > 0 {
            return space.divergence.as_ref().filter(|_| space.is_stalled).cloned().map(Err);
        }
        (space.divergence, space.is_stalled) = (None, false);
        Some(space.failure.take().map_or(Ok(()), Err))
    }

    /// The failures that were kept in any space, past or present.
    pub fn take_failures(&mut self) -> Vec<Error> {
        self.orphaned
            .take()
            .into_iter()
            .chain(self.spaces.iter_mut().filter_map(|(_, space)| space.failure.take()))
            .collect()
    }
}
