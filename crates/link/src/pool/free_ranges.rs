//! Best-fit allocation of ranges, in logarithmic time however fragmented they are.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The free parts of an arena. Adjacent ranges are always merged.
#[derive(Debug, Default)]
pub(super) struct FreeRanges {
    end_by_start: BTreeMap<usize, usize>,
    /// Each range as its length and its start.
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    /// Takes `len` bytes from the start of the shortest range that has them.
    pub(super) fn allocate(&mut self, len: usize) -> Option<Range<usize>> {
        let &(free_len, start) = self.by_length.range((len, 0)..).next()?;
        self.remove(start..start + free_len);
        self.insert(start + len..start + free_len);
        Some(start..start + len)
    }

    /// Adds `range`, none of which is free.
    pub(super) fn free(&mut self, mut range: Range<usize>) {
        if let Some((&start, &end)) = self.end_by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.end_by_start.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range);
    }

    /// The free ranges of `min_len` bytes or more.
    pub(super) fn iter_at_least(&self, min_len: usize) -> impl Iterator<Item = Range<usize>> {
        self.by_length.range((min_len, 0)..).map(|&(len, start)| start..start + len)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.end_by_start.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.end_by_start.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocations_never_overlap_and_merge_again_when_freed() {
        for seed in 0..50 {
            let (mut random, mut ranges, mut live) =
                (fastrand::Rng::with_seed(seed), FreeRanges::default(), Vec::new());
            ranges.free(0..1000);
            for _ in 0..300 {
                if let Some(new) = ranges.allocate(random.usize(1..60)) {
                    let is_apart = |old: &Range<usize>| old.end <= new.start || new.end <= old.start;
                    assert!(new.end <= 1000 && live.iter().all(is_apart), "seed {seed}: {new:?} overlaps {live:?}");
                    live.push(new);
                }
                if random.u8(..5) < 4 && !live.is_empty() {
                    ranges.free(live.swap_remove(random.usize(..live.len())));
                }
            }
            live.into_iter().for_each(|range| ranges.free(range));
            assert_eq!(ranges.allocate(1000), Some(0..1000), "seed {seed}");
        }
    }
}
