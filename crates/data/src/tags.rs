//! The allocator of tag ranges. Its answers depend only on the sequence of calls, so that ranks agree on them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use polyrail_link::{Error, Result};

/// Allocated tags lie far above those that programs pick by counting.
const ALL_TAGS: Range<u64> = 1 << 63..3 << 62;

/// A best-fit allocator that takes logarithmic time, however fragmented the free tags are.
pub(crate) struct TagAllocator {
    /// The end of each allocated range, by its start. The free ranges are the gaps between these.
    allocated: BTreeMap<u64, u64>,
    /// The length and the start of each free range.
    free: BTreeSet<(u64, u64)>,
}

impl Default for TagAllocator {
    fn default() -> Self {
        Self { allocated: BTreeMap::new(), free: [(ALL_TAGS.end - ALL_TAGS.start, ALL_TAGS.start)].into() }
    }
}

impl TagAllocator {
    pub(crate) fn is_empty(&self) -> bool {
        self.allocated.is_empty()
    }

    pub(crate) fn allocate(&mut self, count: u64) -> Result<Range<u64>> {
        if count == 0 {
            return Ok(0..0);
        }
        let best_fit = self.free.range((count, 0)..).next().copied();
        let (len, start) = best_fit.ok_or_else(|| Error::invalid(format!("there is no free range of {count} tags")))?;
        self.free.remove(&(len, start));
        self.free.extend((len > count).then(|| (len - count, start + count)));
        self.allocated.insert(start, start + count);
        Ok(start..start + count)
    }

    pub(crate) fn free(&mut self, tags: Range<u64>) -> Result<()> {
        if tags.is_empty() {
            return Ok(());
        } else if self.allocated.get(&tags.start) != Some(&tags.end) {
            return Err(Error::invalid(format!("the tags {tags:?} are not one allocated range")));
        }
        self.allocated.remove(&tags.start);
        let start = self.allocated.range(..tags.start).next_back().map_or(ALL_TAGS.start, |(_, &end)| end);
        let end = self.allocated.range(tags.end..).next().map_or(ALL_TAGS.end, |(&start, _)| start);
        self.free.remove(&(tags.start - start, start));
        self.free.remove(&(end - tags.end, tags.end));
        self.free.insert((end - start, start));
        Ok(())
    }
}
