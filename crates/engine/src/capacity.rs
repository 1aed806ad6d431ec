//! Tables of slots that return their memory after a burst.

/// A table keeps this many slots, so that ordinary bursts allocate only once.
pub(crate) const RETAINED_ENTRIES: usize = 32 << 10;

/// The free slots of a table beyond its first [`RETAINED_ENTRIES`].
///
/// They are used only when all lower slots are taken, so that long-lived entries do not keep the table large.
#[derive(Default)]
pub(crate) struct OverflowSlots {
    /// Indexes past the end of the table are stale.
    free: Vec<u32>,
}

impl OverflowSlots {
    /// A free slot of a table of `slot_count` slots. After `None`, the table may grow.
    pub(crate) fn pop(&mut self, slot_count: usize) -> Option<u32> {
        std::iter::from_fn(|| self.free.pop()).find(|&index| (index as usize) < slot_count)
    }

    /// Records that slot `index` has become free, and removes the free slots at the end of the table.
    pub(crate) fn push<T>(&mut self, index: u32, slots: &mut Vec<T>, is_free: impl Fn(&T) -> bool) {
        self.free.push(index);
        while slots.len() > RETAINED_ENTRIES && slots.pop_if(|slot| is_free(slot)).is_some() {}
        if slots.len() <= slots.capacity() / 4 {
            slots.shrink_to_fit();
        }
        if slots.len() == RETAINED_ENTRIES {
            self.free = Vec::new();
        }
    }
}
