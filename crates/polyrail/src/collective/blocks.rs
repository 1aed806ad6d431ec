//! Blocks of unequal length.

use std::ops::Range;

/// One rank's block of a buffer: a count, for blocks that follow each other from its start, or a range.
pub trait Blocks: Sized {
    /// The elements of each block.
    fn ranges(blocks: &[Self]) -> Vec<Range<usize>>;
}

impl Blocks for usize {
    fn ranges(counts: &[usize]) -> Vec<Range<usize>> {
        let mut end = 0usize;
        counts
            .iter()
            .map(|&count| {
                end..{
                    end = end.saturating_add(count);
                    end
                }
            })
            .collect()
    }
}

impl Blocks for Range<usize> {
    fn ranges(ranges: &[Self]) -> Vec<Range<usize>> {
        ranges.to_vec()
    }
}

/// Blocks whose lengths were not known beforehand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ragged<T> {
    /// The blocks, one after another.
    pub values: Vec<T>,
    /// The length of each.
    pub counts: Vec<usize>,
}

impl<T> Ragged<T> {
    /// Each block.
    pub fn blocks(&self) -> impl Iterator<Item = &[T]> {
        usize::ranges(&self.counts).into_iter().map(|range| &self.values[range])
    }
}

impl<T> Default for Ragged<T> {
    fn default() -> Self {
        Self { values: Vec::new(), counts: Vec::new() }
    }
}
