//! How bytes are stored into a ring, and hints to the processor's cache.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between cores that do not, each must first take its
//! line back from the reader, and stores that go straight to memory are twice as fast. Which case holds can change while
//! a job runs, so each writer keeps timing both.

use std::time::Instant;

use polyrail_link::Span;

/// Smaller records are neither timed nor streamed.
pub(crate) const TIMED_FROM: usize = 2 << 10;
/// One record in this many tries the way that is not in use.
const TRIAL_PERIOD: u32 = 127;
/// One in this many of the others is timed.
const TIMING_PERIOD: u32 = 7;
/// The reader pays more for streamed bytes, since they come from memory, so streaming must win by this factor.
const HANDICAP: f32 = 2.25;
/// Records of this size belong to long messages, whose reader works beside the writer and so hides most of that.
const PIPELINED_FROM: usize = 48 << 10;
const PIPELINED_HANDICAP: f32 = 1.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    Streaming,
}

impl Stores {
    /// # Safety
    ///
    /// As for `Span::write`.
    #[inline(always)]
    pub(crate) unsafe fn copy(self, to: Span, from: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe { if self == Self::Streaming { stream(to, from) } else { to.write(from) } }
    }
}

/// Chooses the stores for one ring.
#[derive(Default)]
pub(crate) struct Pacer {
    /// The latest nanoseconds for a byte, each way. The quicker of two counts, so that an interruption does not.
    costs: [[f32; 2]; 2],
    records: u32,
}

impl Pacer {
    pub(crate) fn timed<T>(&mut self, len: usize, write: impl FnOnce(Stores) -> T) -> T {
        if len < TIMED_FROM || cfg!(not(target_arch = "x86_64")) {
            return write(Stores::Cached);
        }
        let [cached, streaming] = self.costs.map(|[last, before]| last.min(before));
        self.records = self.records.wrapping_add(1);
        let is_trial = self.records.is_multiple_of(TRIAL_PERIOD);
        let handicap = if len < PIPELINED_FROM { HANDICAP } else { PIPELINED_HANDICAP };
        let streams = (streaming * handicap < cached) != is_trial;
        let start = (is_trial || self.records.is_multiple_of(TIMING_PERIOD)).then(Instant::now);
        let result = write(if streams { Stores::Streaming } else { Stores::Cached });
        let Some(start) = start else { return result };
        let costs = &mut self.costs[usize::from(streams)];
        *costs = [start.elapsed().as_nanos() as f32 / len as f32, costs[0]];
        result
    }
}

/// Streams the whole cache lines of `to`, and stores its ends as usual.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(to: Span, from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    let (first, rest) = from.split_at(to.as_ptr().align_offset(64).min(from.len()));
    let (lines, last) = rest.as_chunks::<64>();
    let middle = to.part(first.len(), size_of_val(lines)).as_ptr().cast::<__m128i>();
    // SAFETY: `middle` holds that many lines, and is aligned. The fence orders them before the record's header.
    unsafe {
        for (index, line) in lines.iter().enumerate() {
            let quarters = [0, 1, 2, 3].map(|quarter| _mm_loadu_si128(line.as_ptr().cast::<__m128i>().add(quarter)));
            (0..4).for_each(|quarter| _mm_stream_si128(middle.add(4 * index + quarter), quarters[quarter]));
        }
        to.part(from.len() - last.len(), last.len()).write(last);
        _mm_sfence();
        to.write(first);
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(to: Span, from: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe { to.write(from) }
}

/// Asks for a cache line, to write to it soon.
#[inline(always)]
pub(crate) fn prefetch_to_write(_address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly))
    };
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, preserves_flags, readonly))
    };
}
