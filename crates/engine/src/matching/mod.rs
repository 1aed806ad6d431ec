//! Matching in constant time, wildcards included.
//!
//! A pattern belongs to one of four families: exact, any tag, any source, or both. A posted receive waits in one queue
//! of its family. An arriving message looks at one queue in each family, and the oldest head wins.

mod posted;
mod queues;
mod unexpected;

use std::fmt;

pub(crate) use posted::PostedReceives;
pub(crate) use unexpected::{Body, Message, Offer, Unexpected};

use crate::communicator::describe_call;
use crate::{Channel, Context, Envelope};

const ANY_TAG: u64 = 1;
const ANY_SOURCE: u64 = 2;
const FAMILIES: usize = 4;
const NOTE_SHIFT: u32 = 32;

pub(crate) type Key = (Context, u64, u64);

/// What a receive matches, or what a message is matched on.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Pattern {
    pub(crate) context: Context,
    tag: u64,
    /// From the top: the bits of the tag that take no part in matching, the peer, and the family. Whole words compare
    /// and copy fastest.
    source: u64,
}

impl PartialEq for Pattern {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Pattern {
    /// For operations that match nothing.
    pub(crate) const NONE: Self = Self { context: Context(0), tag: 0, source: ANY_SOURCE | ANY_TAG };

    /// Matches that source and tag, where `None` is any.
    #[inline]
    pub fn new(context: Context, source: Option<usize>, tag: Option<u64>) -> Self {
        let family = if source.is_none() { ANY_SOURCE } else { 0 } | if tag.is_none() { ANY_TAG } else { 0 };
        Self { context, tag: tag.unwrap_or(0), source: (source.unwrap_or(0).wrapping_mul(FAMILIES)) as u64 | family }
    }

    /// Matches that source and tag, and keeps the bits of the tag that take no part in matching.
    #[inline]
    pub fn exact(context: Context, peer: usize, tag: u64) -> Self {
        let note = tag & context.note_mask();
        let pattern = Self::new(context, Some(peer), Some(tag ^ note));
        Self { source: pattern.source | note << NOTE_SHIFT, ..pattern }
    }

    /// A copy for a call on a slow path. Without it the fast path would store the pattern in words and load it whole.
    #[inline(always)]
    pub(crate) fn copied(self) -> Self {
        Self { context: self.context, tag: self.tag, source: std::hint::black_box(self.source) }
    }

    /// What takes part in matching.
    #[inline(always)]
    pub(crate) fn key(&self) -> Key {
        (self.context, self.tag, self.source % (1 << NOTE_SHIFT))
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<usize> {
        (self.source & ANY_SOURCE == 0).then_some(self.sender())
    }

    pub(crate) fn tag(&self) -> Option<u64> {
        (self.source & ANY_TAG == 0).then_some(self.tag)
    }

    /// The source of a message, whose pattern is exact.
    #[inline]
    pub(crate) fn sender(&self) -> usize {
        self.key().2 as usize / FAMILIES
    }

    #[inline]
    pub(crate) fn envelope(&self, len: usize) -> Envelope {
        Envelope { peer: self.sender(), tag: self.tag | self.source >> NOTE_SHIFT, len }
    }

    #[inline]
    fn family(&self) -> usize {
        self.source as usize % FAMILIES
    }

    /// The pattern of `family` that matches this exact one.
    #[inline]
    fn widened(self, family: usize) -> Self {
        let family = family as u64;
        let (peer, tag) = (self.sender(), self.tag);
        Self::new(self.context, (family & ANY_SOURCE == 0).then_some(peer), (family & ANY_TAG == 0).then_some(tag))
    }

    /// The keys of all patterns that match this exact one.
    pub(crate) fn iter_matching_keys(self) -> impl Iterator<Item = Key> {
        (0..FAMILIES).map(move |family| self.widened(family).key())
    }

    /// Spreads the context, the peer and the tag over all 64 bits.
    #[inline]
    pub(crate) fn hash(&self) -> u64 {
        let space = (self.context.0 ^ self.key().2 << 38).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let wide = u128::from(space ^ self.tag >> 2) * 0xd6e8_feb8_6659_fd93;
        // Programs count their tags up, so four in a row share a cache line. The table tells them apart by the top bits.
        (wide >> 64) as u64 ^ wide as u64 ^ self.tag << 62
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self.peer().map_or("any rank".into(), |peer| format!("rank {peer}"));
        let tag = self.tag().map_or("any tag".into(), |tag| format!("tag {tag}"));
        match describe_call(self.envelope(0).tag) {
            Some(call) if self.context.channel() == Channel::Collective => write!(f, "{peer} in {call}"),
            _ => write!(f, "{peer} with {tag}"),
        }?;
        f.write_str(&self.context.describe())
    }
}
