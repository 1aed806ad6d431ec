//! The parts of a call's memory.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Input,
    Output,
    Scratch,
    /// Scratch memory that the other ranks on the host can map.
    Shared,
}

/// A run of elements in a call's input, its output or its scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub(crate) buffer: Buffer,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Region {
    /// No elements, for a message that only signals.
    pub const EMPTY: Self = Self::whole(Buffer::Scratch, 0);

    pub(crate) const fn whole(buffer: Buffer, len: usize) -> Self {
        Self { buffer, start: 0, len }
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// These of its elements.
    ///
    /// # Panics
    ///
    /// If they do not lie within it.
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is no part of {} elements", self.len);
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    /// One of `count` blocks whose lengths differ by one at most.
    ///
    /// # Panics
    ///
    /// Unless `index` is below `count`.
    pub fn block(self, index: usize, count: usize) -> Self {
        self.blocks(index..index + 1, count)
    }

    /// Several consecutive ones.
    pub(crate) fn blocks(self, indices: Range<usize>, count: usize) -> Self {
        let start = |index: usize| index * (self.len / count) + index.min(self.len % count);
        self.part(start(indices.start)..start(indices.end))
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer
            && self.start.max(other.start) < (self.start + self.len).min(other.start + other.len)
    }
}
