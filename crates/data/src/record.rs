//! What this rank knows about one handle.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashSet;

use polyrail_link::ReleaseExcess;

use crate::history::History;
use crate::{SpaceId, StepId, Urgency};

/// A registered handle. The number is reused once it has been [removed](crate::Ledger::remove).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandleId(pub u32);

/// How a step holds a handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lock {
    Shared,
    Exclusive,
    /// Granted beside earlier readers, as a shared lock is, but blocks all later steps.
    Barrier,
}

/// Who has a handle, and who waits for it: readers together, a writer alone, in order.
#[derive(Default)]
pub(crate) struct Turns {
    holders: u32,
    /// Whether the newest holder blocks readers.
    exclusive: bool,
    pub(crate) waiting: VecDeque<(StepId, Lock)>,
    /// The unordered receives that get the handle, exclusively, before the steps in `waiting`.
    pub(crate) overtaking: VecDeque<StepId>,
}

impl Turns {
    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        self.waiting.len() | self.overtaking.len() != 0
    }

    /// Takes the handle, if that overtakes nobody.
    #[inline]
    pub(crate) fn try_take(&mut self, lock: Lock) -> bool {
        !self.has_waiters() && self.try_overtake(lock)
    }

    #[inline]
    pub(crate) fn admits_reader(&self) -> bool {
        !self.has_waiters() && (self.holders == 0 || !self.exclusive)
    }

    #[inline]
    pub(crate) fn try_overtake(&mut self, lock: Lock) -> bool {
        let free = self.holders == 0 || !(lock == Lock::Exclusive || self.exclusive);
        if free {
            (self.holders, self.exclusive) = (self.holders + 1, lock != Lock::Shared);
        }
        free
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        self.holders -= 1;
    }

    #[inline]
    pub(crate) fn remove_barrier(&mut self) {
        self.exclusive = false;
    }

    /// Gives the handle to the next step, if it can have it.
    #[inline]
    pub(crate) fn grant(&mut self) -> Option<StepId> {
        if !self.overtaking.is_empty() {
            self.overtaking.release_excess();
            return self.try_overtake(Lock::Exclusive).then(|| self.overtaking.pop_front())?;
        }
        self.waiting.release_excess();
        let &(step, lock) = self.waiting.front()?;
        self.try_overtake(lock).then(|| self.waiting.pop_front()).map(|_| step)
    }

    #[inline]
    pub(crate) fn is_free(&self) -> bool {
        self.holders == 0
    }
}

/// The fields from `tag` to `named` describe the handle as it will be after every step submitted so far.
#[derive(Default)]
pub(crate) struct Record {
    pub(crate) space: SpaceId,
    pub(crate) turns: Turns,
    pub(crate) tag: u64,
    pub(crate) owner: usize,
    /// The bytes of its value, or 0 if ranks cannot know them.
    pub(crate) size: usize,
    pub(crate) reducible: bool,

    pub(crate) history: History,
    /// Whether it is among the handles that a flush of its space would change.
    pub(crate) is_warm: bool,
    /// Whether this rank holds memory for it without owning it.
    pub(crate) has_copy: bool,
    /// The ranks that have contributed to the open reduction, each with the digest of its tasks.
    pub(crate) contributors: BTreeMap<usize, u32>,
    /// How this rank's contribution is sent: as the most urgent of its tasks asks.
    pub(crate) contribution_urgency: Option<Urgency>,
    /// The send that further recipients may join, and those that have.
    pub(crate) open_send: Option<StepId>,
    pub(crate) joined: FxHashSet<usize>,
    /// The latest submission that named it, and whether that one changes it.
    pub(crate) named: (u64, bool),

    /// The newest stamped send under its tag whose headers have not been posted.
    pub(crate) last_unposted_send: Option<StepId>,
    /// The number of its confirmations that have not finished.
    pub(crate) confirmation_count: u32,
    /// The sum of the digests that came with the contributions which this rank has yet to pass on.
    pub(crate) child_digest: u32,
    /// The unordered receives that have not asked for their turn yet.
    pub(crate) unordered: u32,
    /// What its copy counts against the limit.
    pub(crate) charge: Option<usize>,
    pub(crate) retired: bool,
    /// The handle that has taken over its tag, and waits for it to drain.
    pub(crate) heir: Option<HandleId>,
    /// Whether it is such a handle.
    pub(crate) is_heir: bool,
}

impl Record {
    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        self.retired && self.turns.is_free() && self.unordered == 0 && self.confirmation_count == 0
    }
}
