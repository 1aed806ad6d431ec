//! Collections that return their memory after a burst.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::ops::{Deref, Index, IndexMut};

use slab::Slab;

/// No collection shrinks while its capacity is at most twice this, which covers the default task window.
const RETAINED_CAPACITY: usize = 8192;

/// A slab that shrinks once only keys in the lowest quarter of its capacity are in use.
pub struct ShrinkingSlab<T> {
    slab: Slab<T>,
    /// The lowest key that prevents shrinking.
    threshold: usize,
    /// The number of entries whose keys are at least `threshold`.
    high_key_count: usize,
}

impl<T> Default for ShrinkingSlab<T> {
    fn default() -> Self {
        Self { slab: Slab::new(), threshold: RETAINED_CAPACITY, high_key_count: 0 }
    }
}

impl<T> ShrinkingSlab<T> {
    /// Stores `value`, and returns its key.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> usize {
        let key = self.slab.insert(value);
        if key >= self.threshold {
            self.high_key_count += 1;
            self.update_threshold();
        }
        key
    }

    /// Removes and returns the value at `key`, which must be in use.
    #[inline(always)]
    pub fn remove(&mut self, key: usize) -> T {
        let value = self.slab.remove(key);
        if key >= self.threshold {
            self.release_high_key();
        }
        value
    }

    /// The value at `key`, if that is in use.
    #[inline(always)]
    pub fn get_mut(&mut self, key: usize) -> Option<&mut T> {
        self.slab.get_mut(key)
    }

    /// Every key that is in use, with its value.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        self.slab.iter_mut()
    }

    #[cold]
    fn release_high_key(&mut self) {
        self.high_key_count -= 1;
        if self.high_key_count == 0 && self.slab.capacity() > 2 * self.threshold {
            self.slab.shrink_to_fit();
            self.update_threshold();
        }
    }

    /// Recounts only after a reallocation, which has the same linear cost.
    #[cold]
    fn update_threshold(&mut self) {
        let threshold = RETAINED_CAPACITY.max(self.slab.capacity() / 4);
        if std::mem::replace(&mut self.threshold, threshold) != threshold {
            self.high_key_count = self.slab.iter().filter(|&(key, _)| key >= threshold).count();
        }
    }
}

impl<T> Deref for ShrinkingSlab<T> {
    type Target = Slab<T>;

    #[inline(always)]
    fn deref(&self) -> &Slab<T> {
        &self.slab
    }
}

impl<T> Index<usize> for ShrinkingSlab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: usize) -> &T {
        &self.slab[key]
    }
}

impl<T> IndexMut<usize> for ShrinkingSlab<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut T {
        &mut self.slab[key]
    }
}

/// A collection that can free the capacity that a burst left behind.
pub trait ReleaseExcess {
    /// Shrinks the collection if it is large and mostly empty. The cost is amortised over the entries removed.
    fn release_excess(&mut self);
}

macro_rules! shrink_when_sparse {
    ($([$($generics:tt)*] $type:ty;)+) => {$(
        impl<$($generics)*> ReleaseExcess for $type {
            #[inline(always)]
            fn release_excess(&mut self) {
                if self.capacity() > 2 * RETAINED_CAPACITY && self.len() < self.capacity() / 8 {
                    self.shrink_to_fit();
                }
            }
        }
    )+};
}

shrink_when_sparse! {
    [T] Vec<T>;
    [T] VecDeque<T>;
    [K: Hash + Eq, V, S: BuildHasher] HashMap<K, V, S>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slab_shrinks_to_its_long_lived_entries_in_either_order_of_removal() {
        const BURST_SIZE: usize = 20 * RETAINED_CAPACITY;
        for (long_lived_count, is_reversed) in [(0, false), (0, true), (3 * RETAINED_CAPACITY, false), (10, true)] {
            let mut slab = ShrinkingSlab::default();
            let mut keys: Vec<usize> = (0..BURST_SIZE).map(|value| slab.insert(value)).skip(long_lived_count).collect();
            if is_reversed {
                keys.reverse();
            }
            keys.into_iter().for_each(|key| assert_eq!(slab.remove(key), key));
            assert!(slab.capacity() <= 2 * long_lived_count.max(RETAINED_CAPACITY), "capacity {}", slab.capacity());
            assert!((0..long_lived_count).all(|key| slab[key] == key));
        }
    }
}
