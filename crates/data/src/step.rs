//! The units of work that take turns on handles.

use smallvec::SmallVec;

use crate::record::Lock;
use crate::{HandleId, Label, SpaceId, Stamp, TicketId};

/// A step that has not finished. The number is reused afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepId(pub u32);

/// What a task does with a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Reads it, together with other readers.
    Read,
    /// Reads and changes it, alone.
    Write,
    /// Replaces all of it, alone, so that the old value need not be fetched.
    Overwrite,
    /// Adds to this rank's private contribution.
    Reduce,
}

/// One handle of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    /// Which.
    pub handle: HandleId,
    /// How.
    pub mode: Mode,
}

/// One of the ranks that a send goes to.
#[derive(Clone, Copy, Debug)]
pub struct Recipient {
    /// Its rank in the handle's communicator.
    pub rank: usize,
    /// Higher is more urgent.
    pub priority: i32,
    /// `None` for a send that the program has addressed itself.
    pub stamp: Option<Stamp>,
    /// Who waits for it.
    pub(crate) ticket: Option<TicketId>,
    /// Whether it has been given its result ahead of the other recipients.
    pub(crate) is_finished: bool,
}

/// Why a handle is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The program asked for this very message.
    Explicit,
    /// The same, but it takes its turn only when the message has come.
    Unordered,
    /// A task needs the value, or has made it.
    Implied,
    /// It is another rank's contribution to a reduction.
    Contribution,
    /// The copy is cached, and the owner confirms it or sends a newer value.
    Validation,
}

impl Purpose {
    /// Whether the message carries a [`Stamp`].
    #[inline]
    pub fn is_stamped(self) -> bool {
        !matches!(self, Self::Explicit | Self::Unordered)
    }
}

/// What a step does once it has its handles.
#[derive(Debug)]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Action {
    /// Lends the handles to the program. Other ranks know of it if it is a `task`.
    Access { uses: SmallVec<[Use; 4]>, task: bool, priority: i32 },
    /// Sends the value, or this rank's `contribution`, which is then spent.
    Send { handle: HandleId, to: SmallVec<[Recipient; 1]>, synchronous: bool, contribution: bool },
    /// Tells a rank that its cached copy is current. It does not wait for the handle.
    Confirm { handle: HandleId, to: Recipient },
    /// Receives a value. If the purpose [is stamped](Purpose::is_stamped), `stamp` is this rank's view of the transfer,
    /// and `label` that of the last probe from the sender.
    Receive { handle: HandleId, from: usize, purpose: Purpose, stamp: Stamp, label: Label },
    /// Copies one value over another.
    Copy { from: HandleId, to: HandleId },
    /// Combines the contributions that have gathered on the owner into the value.
    Fold(HandleId),
    /// Frees this rank's copy.
    Discard(HandleId),
    /// Makes this rank's copy the original.
    Keep(HandleId),
    /// Reports whether the value is good.
    Observe(HandleId),
    /// Declares the value good, whatever failed before.
    Recover(HandleId),
}

impl Action {
    #[inline(always)]
    pub(crate) fn new_receive(handle: HandleId, from: usize, purpose: Purpose, stamp: Stamp) -> Self {
        Self::Receive { handle, from, purpose, stamp, label: Label::default() }
    }

    /// Visits each handle, with the lock that the step needs on it.
    #[inline(always)]
    pub(crate) fn claims(&self, mut visit: impl FnMut(HandleId, Lock)) {
        let select_lock = |is_exclusive| if is_exclusive { Lock::Exclusive } else { Lock::Shared };
        match *self {
            Self::Access { ref uses, .. } => {
                uses.iter().for_each(|used| visit(used.handle, select_lock(used.mode != Mode::Read)));
            }
            Self::Send { handle, contribution, .. } => visit(handle, select_lock(contribution)),
            Self::Confirm { .. } => {}
            Self::Copy { from, to } => {
                visit(from, Lock::Shared);
                visit(to, Lock::Exclusive);
            }
            Self::Observe(handle) => visit(handle, Lock::Shared),
            Self::Receive { handle, purpose: Purpose::Validation, .. } => visit(handle, Lock::Barrier),
            Self::Receive { handle, .. }
            | Self::Fold(handle)
            | Self::Discard(handle)
            | Self::Keep(handle)
            | Self::Recover(handle) => visit(handle, Lock::Exclusive),
        }
    }

    #[inline]
    pub(crate) fn is_transfer(&self) -> bool {
        matches!(self, Self::Send { .. } | Self::Confirm { .. } | Self::Receive { .. })
    }

    /// Whether the program needs what this waits for, so that a full memory must not hold it up for good.
    #[inline]
    pub(crate) fn insists(&self) -> bool {
        !matches!(self, Self::Observe(_) | Self::Receive { .. })
    }
}

/// An action, and where it stands.
#[derive(Debug)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// The communicator of its handles.
    pub(crate) space: SpaceId,
    /// The program's task that first caused it.
    pub task: Option<u64>,
    pub(crate) ticket: Option<TicketId>,
    /// The submission that it belongs to.
    pub(crate) serial: u64,
    /// Its position among all steps, in the order of their creation.
    pub(crate) sequence: u64,
    /// How many of its handles it still waits for.
    pub(crate) blockers: u32,
    /// Whether it has asked for its handles. Only an unordered receive begins without.
    pub(crate) claimed: bool,
    /// Whether it is a send whose headers have been posted.
    pub(crate) is_posted: bool,
}

impl Step {
    /// The ranks that it sends a value to.
    #[inline]
    pub fn recipients(&self) -> &[Recipient] {
        if let Action::Send { to, .. } = &self.action { to } else { &[] }
    }

    /// Whether it has all its handles.
    #[inline]
    pub fn is_granted(&self) -> bool {
        self.claimed && self.blockers == 0
    }
}
