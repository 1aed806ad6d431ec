//! Get, put and atomics.
//!
//! A rank's first access to a region asks its owner for a lease, which gives the bounds, the access and the rail's
//! ticket. From then on the rank checks each access itself and needs nothing from the owner, whatever the rail checks.
//! Closing a region recalls the leases, and ends when all are back.

mod exposed;
mod initiator;
mod small;
mod target;

use bytemuck::{Pod, Zeroable};
pub(crate) use initiator::{Leased, Leases};
use polyrail_link::{Access, ErrorKind, Label, Result};
use serde::{Deserialize, Serialize};
pub(crate) use target::{Regions, Request};

use crate::Memory;
use crate::op::Role;
use crate::wire::Terms;

/// Marks the label of a put's chunk, which names a region instead of a receive.
const PUT_LABEL: u64 = 1 << 63;

/// Names a region. Whoever holds it can reach the region, so send it only to ranks that should.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct RegionKey {
    owner: u64,
    secret: u64,
    len: u64,
}

impl RegionKey {
    /// The owner's rank in the world.
    pub fn owner(&self) -> usize {
        self.owner as usize
    }

    /// The region's size in bytes.
    pub fn size(&self) -> usize {
        self.len as usize
    }
}

/// When the rails register a region's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Registration {
    /// As it is exposed, and until it is closed.
    Eager,
    /// When a peer first uses it, and until it is closed.
    #[default]
    OnFirstUse,
    /// Only while transfers are under way.
    PerTransfer,
}

/// The terms on which memory is exposed.
#[derive(Clone, Copy, Debug)]
pub struct Exposing {
    /// What peers may do.
    pub access: Access,
    /// When the rails register it.
    pub registration: Registration,
    /// Whether the owner hears of each finished transfer.
    pub notify: bool,
}

/// An atomic change to a 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Atomic {
    /// Adds this, and wraps on overflow.
    Add(u64),
    /// Stores `new` if the word is `expected`.
    CompareSwap {
        /// What the word must be.
        expected: u64,
        /// What it becomes.
        new: u64,
    },
}

/// What to do at a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteAction {
    /// Fill the memory from it.
    Get,
    /// Write the memory to it.
    Put,
    /// Change a word, and store its old value in the memory's 8 bytes.
    Atomic(Atomic),
}

/// An access to a region.
pub struct Remote<'a> {
    /// The region.
    pub key: &'a RegionKey,
    /// Where in it, in bytes.
    pub offset: usize,
    /// What to do.
    pub action: RemoteAction,
    /// Our end, whose size is that of the access.
    pub memory: Memory,
}

impl RemoteAction {
    #[inline(always)]
    fn role(self) -> Role {
        match self {
            Self::Get => Role::Get,
            Self::Put => Role::Put,
            Self::Atomic(_) => Role::Atomic,
        }
    }
}

impl Terms {
    /// Checks an access, at either end.
    #[inline(always)]
    fn refusal(&self, action: RemoteAction, offset: usize, len: usize) -> Option<&'static str> {
        if offset > self.len || len > self.len - offset {
            Some("the range lies outside the region")
        } else if !matches!(action, RemoteAction::Get) && !self.writable {
            Some("only reading is allowed in the read-only region")
        } else if matches!(action, RemoteAction::Atomic(_))
            && !(offset + usize::from(self.misalignment)).is_multiple_of(8)
        {
            Some("the word is not aligned to 8 bytes in the region")
        } else {
            None
        }
    }

    fn allow(&self, action: RemoteAction, offset: usize, len: usize) -> Result<()> {
        let denied = |refusal| Err(ErrorKind::Denied(format!("{refusal} of {} bytes", self.len)).into());
        self.refusal(action, offset, len).map_or(Ok(()), denied)
    }
}

fn no_such_region() -> polyrail_link::Error {
    ErrorKind::Denied("the key names no open region: it has been closed, or never existed".into()).into()
}

/// The region and the initiator's move, if this is the label of a put's chunk.
pub(crate) fn put_label(label: Label) -> Option<(u32, u32)> {
    (label.message & PUT_LABEL != 0).then_some((((label.message & !PUT_LABEL) >> 32) as u32, label.message as u32))
}
