//! A ring of records for one writer and one reader, in which a record's first word says that it is there.
//!
//! The reader polls the next record itself, so a small record costs one cache line and no locked instruction. A record
//! never wraps: it may run on into slack beyond the end of the ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use polyrail_link::Span;

use crate::stores::{Stores, prefetch_to_write};

#[cfg(loom)]
pub(crate) use model::Storage;
#[cfg(not(loom))]
pub(crate) use shared::Storage;

/// Records start at multiples of this.
const SLOT: usize = 32;
const LINE: u64 = 64;
/// The writer takes lines this far ahead, and as far again as its last record was long, up to `MAX_CLAIM`.
const AHEAD: u64 = 1024;
const MAX_CLAIM: u64 = 4096;
/// The first word: a stamp of the record's position above its length.
pub(crate) const HEADER: usize = 8;

/// The sizes of a ring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    /// A power of two.
    pub(crate) capacity: usize,
    /// The largest record, without its header. At most half the capacity.
    pub(crate) max_record: usize,
    /// Records take a multiple of this, which is a multiple of `SLOT` and a power of two.
    pub(crate) alignment: usize,
    /// The reader reports its position each time that it has read this much. At most a quarter of the capacity.
    pub(crate) report_every: usize,
}

impl Shape {
    /// Where the record after one of `len` bytes at `position` starts.
    #[inline(always)]
    fn next(&self, position: u64, len: usize) -> u64 {
        let size = (HEADER + len) as u64;
        // Records that need most of a line get into step with the lines, or each would straddle two.
        let alignment = if (SLOT as u64 + 1..=LINE).contains(&size) { LINE } else { self.alignment as u64 };
        (position + size + alignment - 1) & !(alignment - 1)
    }

    /// The bytes that the ring needs, with its slack.
    pub(crate) fn storage(&self) -> usize {
        self.capacity + self.next(0, self.max_record) as usize
    }

    #[inline(always)]
    fn index(&self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }
}

/// Differs from lap to lap, and from the zeroes of a new ring.
#[inline(always)]
fn stamp(position: u64) -> u32 {
    !((position / SLOT as u64) as u32)
}

pub(crate) struct Writer {
    storage: Storage,
    shape: Shape,
    position: u64,
    /// The reader was last seen a capacity before this.
    limit: u64,
    /// The lines before this have been prefetched.
    claimed: u64,
}

impl Writer {
    pub(crate) fn new(storage: Storage, shape: Shape) -> Self {
        Self { storage, shape, position: 0, limit: shape.capacity as u64, claimed: 0 }
    }

    #[inline(always)]
    pub(crate) fn is_unused(&self) -> bool {
        self.position == 0
    }

    #[inline(always)]
    pub(crate) fn has_room(&mut self, len: usize) -> bool {
        // One slot more, since the next header is inspected too.
        let end = self.shape.next(self.position, len) + SLOT as u64;
        end <= self.limit || {
            self.limit = self.storage.reported().load(Acquire) + self.shape.capacity as u64;
            end <= self.limit
        }
    }

    /// Takes the cache lines that the next records will need, but for the one that the reader is polling.
    #[inline(always)]
    fn claim_lines(&mut self, len: usize) {
        let end = (self.position + AHEAD + (len as u64).min(MAX_CLAIM)).min(self.limit);
        let mut line = self.claimed.max((self.position + LINE) & !(LINE - 1));
        while line < end {
            prefetch_to_write(self.storage.address(self.shape.index(line)));
            line += LINE;
        }
        self.claimed = line;
    }

    /// Appends `head` and `body` as one record, if there is room.
    #[inline(always)]
    pub(crate) fn write(&mut self, head: &[u8], body: &[u8], stores: Stores) -> bool {
        let len = head.len() + body.len();
        assert!(len <= self.shape.max_record, "a record must fit its ring");
        if !self.has_room(len) {
            return false;
        }
        let (at, next) = (self.shape.index(self.position), self.shape.next(self.position, len));
        if stores == Stores::Streaming {
            prefetch_to_write(self.storage.address(self.shape.index(next)));
        }
        self.storage.fill(at + HEADER, head, body, stores);
        // Old payload may look like the next header. Looking is cheap, while clearing would take the line from the reader.
        let following = self.storage.word(self.shape.index(next));
        if (following.load(Relaxed) >> 32) as u32 == stamp(next) {
            following.store(u64::from(!stamp(next)) << 32, Relaxed);
        }
        self.storage.word(at).store(u64::from(stamp(self.position)) << 32 | len as u64, Release);
        self.position = next;
        if stores == Stores::Cached {
            self.claim_lines(len);
        }
        true
    }
}

pub(crate) struct Reader {
    storage: Storage,
    shape: Shape,
    position: u64,
    reported: u64,
}

impl Reader {
    pub(crate) fn new(storage: Storage, shape: Shape) -> Self {
        Self { storage, shape, position: 0, reported: 0 }
    }

    /// The length of the next record, if it is there.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<usize> {
        let header = self.storage.word(self.shape.index(self.position)).load(Acquire);
        ((header >> 32) as u32 == stamp(self.position)).then(|| (header as u32 as usize).min(self.shape.max_record))
    }

    /// Passes the record that [`peek`](Self::peek) found to `consume`, and moves on.
    #[inline(always)]
    pub(crate) fn read<T>(&mut self, len: usize, consume: impl FnOnce(&[u8]) -> T) -> T {
        let result = self.storage.lend(self.shape.index(self.position) + HEADER, len, consume);
        self.position = self.shape.next(self.position, len);
        result
    }

    /// Gives the writer the room that has been read, if that is enough to be worth a cache line. Returns whether it did.
    #[inline(always)]
    pub(crate) fn report(&mut self) -> bool {
        let due = self.position - self.reported >= self.shape.report_every as u64;
        if due {
            self.reported = self.position;
            self.storage.reported().store(self.position, Release);
        }
        due
    }
}

#[cfg(not(loom))]
mod shared {
    use std::sync::atomic::AtomicU64;

    use super::*;

    /// A ring's place in shared memory. The ring's protocol says who may touch which bytes.
    #[derive(Clone, Copy)]
    pub(crate) struct Storage {
        records: Span,
        reported: Span,
    }

    impl Storage {
        /// # Safety
        ///
        /// Both spans are aligned to 8, start as zeroes, outlive the ring's ends, and are used by one writer and one
        /// reader only. `records` has the size that the ring's shape asks for.
        pub(crate) unsafe fn new(records: Span, reported: Span) -> Self {
            Self { records, reported }
        }

        #[inline(always)]
        pub(super) fn reported(&self) -> &AtomicU64 {
            // SAFETY: the promise of `new`.
            unsafe { AtomicU64::from_ptr(self.reported.as_ptr().cast()) }
        }

        #[inline(always)]
        pub(super) fn word(&self, index: usize) -> &AtomicU64 {
            // SAFETY: an index is a multiple of `SLOT` below the capacity.
            unsafe { AtomicU64::from_ptr(self.records.as_ptr().add(index).cast()) }
        }

        #[inline(always)]
        pub(super) fn address(&self, index: usize) -> *const u8 {
            self.records.as_ptr().wrapping_add(index)
        }

        #[inline(always)]
        pub(super) fn fill(&self, at: usize, head: &[u8], body: &[u8], stores: Stores) {
            // SAFETY: the slack holds the largest record, and the reader has reported that it is past these bytes.
            unsafe {
                let start = self.records.as_ptr().add(at);
                // The body first, so that the line which the reader polls is written in one go.
                stores.copy(Span::new(start.add(head.len()), body.len()), body);
                Span::new(start, head.len()).write(head);
            }
        }

        #[inline(always)]
        pub(super) fn lend<T>(&self, at: usize, len: usize, consume: impl FnOnce(&[u8]) -> T) -> T {
            // SAFETY: the slack holds the largest record, and the writer keeps away until the reader reports.
            consume(unsafe { Span::new(self.records.as_ptr().add(at), len).bytes() })
        }
    }
}

/// The same storage as relaxed atomic words, so that loom shows stale bytes wherever an ordering is missing.
#[cfg(loom)]
mod model {
    use std::sync::Arc;

    use loom::sync::atomic::AtomicU64;

    use super::*;

    #[derive(Clone)]
    pub(crate) struct Storage(Arc<Vec<AtomicU64>>);

    impl Storage {
        pub(crate) unsafe fn new(records: Span, _reported: Span) -> Self {
            Self(Arc::new((0..=records.len() / 8).map(|_| AtomicU64::new(0)).collect()))
        }

        pub(super) fn reported(&self) -> &AtomicU64 {
            &self.0[self.0.len() - 1]
        }

        pub(super) fn word(&self, index: usize) -> &AtomicU64 {
            &self.0[index / 8]
        }

        pub(super) fn address(&self, _: usize) -> *const u8 {
            std::ptr::null()
        }

        pub(super) fn fill(&self, at: usize, head: &[u8], body: &[u8], _: Stores) {
            for (index, word) in (at..).step_by(8).zip([head, body].concat().as_chunks().0) {
                self.word(index).store(u64::from_ne_bytes(*word), Relaxed);
            }
        }

        pub(super) fn lend<T>(&self, at: usize, len: usize, consume: impl FnOnce(&[u8]) -> T) -> T {
            let words = (at..at + len).step_by(8).map(|index| self.word(index).load(Relaxed));
            consume(&words.flat_map(u64::to_ne_bytes).collect::<Vec<u8>>())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring(capacity: usize, max_record: usize) -> (Writer, Reader, Vec<u64>) {
        let shape = Shape { capacity, max_record, alignment: SLOT, report_every: capacity / 4 };
        let mut words = vec![0; shape.storage() / 8 + 1];
        let all = Span::of_mut(&mut words);
        // SAFETY: the tests keep the words until they are done with both ends.
        let storage = unsafe { Storage::new(all.part(8, shape.storage()), all.part(0, 8)) };
        (Writer::new(Storage::clone(&storage), shape), Reader::new(storage, shape), words)
    }

    /// Each word is a valid header for the slot that it lies in, one lap later.
    fn forgery(writer: &Writer, words: usize) -> Vec<u8> {
        let later = |word: usize| writer.position + (writer.shape.capacity + HEADER + 8 * word) as u64;
        (0..words).flat_map(|word| (u64::from(stamp(later(word))) << 32 | 8).to_ne_bytes()).collect()
    }

    #[cfg(not(loom))]
    #[test]
    fn payload_that_looks_like_headers_is_never_taken_for_a_record() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut writer, mut reader, _words) = ring(1024, 400);
        let mut sent = std::collections::VecDeque::new();
        for _ in 0..50_000 {
            let record = forgery(&writer, random.usize(1..=50));
            let (head, body) = record.split_at(random.usize(..record.len()));
            if random.bool() {
                let written = writer.write(head, body, if random.bool() { Stores::Cached } else { Stores::Streaming });
                assert!(written || !sent.is_empty(), "an empty ring has room");
                sent.extend(written.then_some(record));
            } else {
                assert_eq!(reader.peek().map(|len| reader.read(len, <[u8]>::to_vec)), sent.pop_front());
                reader.report();
            }
        }
    }

    #[cfg(loom)]
    #[test]
    fn loom_finds_every_record_whole_across_a_lap() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(2);
        model.check(|| {
            let (mut writer, mut reader, _words) = ring(128, 32);
            let first = forgery(&writer, 4);
            let records = [first, vec![1; 8], vec![2; 32], vec![3; 8]];
            let expected = records.clone();
            let reading = loom::thread::spawn(move || {
                for record in expected {
                    let len = std::iter::repeat_with(|| reader.peek().or_else(|| (loom::thread::yield_now(), None).1))
                        .flatten()
                        .next();
                    assert_eq!(reader.read(len.unwrap(), <[u8]>::to_vec), record);
                    reader.report();
                }
            });
            for record in records {
                while !writer.write(&record, &[], Stores::Cached) {
                    loom::thread::yield_now();
                }
            }
            reading.join().unwrap();
        });
    }
}
