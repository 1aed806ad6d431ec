//! The memory of a region.

use std::sync::atomic::{AtomicU64, Ordering};

use polyrail_link::{Access, Exposure, Link, Purpose, Span};

use super::{Atomic, Exposing, RegionKey};
use crate::{Core, Memory};

/// Memory that stays valid until its region has closed. Every access has passed `Terms::allow`.
#[derive(Clone, Copy)]
pub(super) struct Exposed(Span);

impl Exposed {
    pub(super) fn span(self) -> Span {
        self.0
    }

    /// A part, for use at once or by a move that holds the region.
    pub(super) fn part(self, offset: usize, len: usize) -> Memory {
        // SAFETY: a region closes only when nothing holds it. Its owner has no reference into it while it is writable,
        // and accesses that overlap yield some mix of plain bytes.
        unsafe { Memory::span(self.0.part(offset, len)) }
    }

    /// Returns the word's old value. The processor makes it atomic, whichever rail brought it.
    pub(super) fn apply(self, offset: usize, atomic: Atomic) -> [u8; 8] {
        let word = self.0.part(offset, 8).as_ptr().cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned, and within writable memory that no reference reaches.
        let word = unsafe { AtomicU64::from_ptr(word) };
        match atomic {
            Atomic::Add(value) => word.fetch_add(value, Ordering::SeqCst),
            Atomic::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst).unwrap_or_else(|old| old)
            }
        }
        .to_ne_bytes()
    }

    pub(super) fn register(self, rail: &mut impl Link, writable: bool) -> Option<Exposure> {
        let access = if writable { Access::ReadWrite } else { Access::ReadOnly };
        // SAFETY: a region revokes its exposures before it closes.
        if self.0.is_empty() { None } else { unsafe { rail.expose(self.0, access, Purpose::Region) } }
    }
}

impl<L: Link> Core<L> {
    /// Makes `span` a region. `secret` is random.
    ///
    /// # Safety
    ///
    /// `span` is initialised, and valid for the access until [`close_region`](Self::close_region) has ended, or for
    /// good if its outcome says `retained`. Nothing else writes it, or reads it if it is writable.
    pub unsafe fn expose(&mut self, span: Span, terms: Exposing, secret: u64) -> polyrail_link::Result<RegionKey> {
        self.open_region(Exposed(span), terms, secret)
    }
}
