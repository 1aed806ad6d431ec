//! A range of memory whose lifetime is tracked elsewhere.

use std::ptr::NonNull;

/// An address and a length. Making one is safe; using it is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span is only an address; each access is unsafe and justified where it happens.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0 };

    /// `len` bytes from `start`.
    #[inline]
    pub const fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The bytes of `values`, for reading only.
    #[inline]
    pub const fn of<T>(values: &[T]) -> Self {
        Self::new(values.as_ptr().cast_mut().cast(), size_of_val(values))
    }

    /// The bytes of `values`, for reading and writing.
    #[inline]
    pub const fn of_mut<T>(values: &mut [T]) -> Self {
        let len = size_of_val(values);
        Self::new(values.as_mut_ptr().cast(), len)
    }

    /// The first byte.
    #[inline]
    pub const fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// `len` bytes from `offset`.
    ///
    /// # Panics
    ///
    /// If they do not lie within this span.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a part must lie within its span");
        Self::new(self.start.wrapping_add(offset), len)
    }

    /// Where `inner` starts, if all of it lies within this span.
    #[inline]
    pub fn offset_of(self, inner: Span) -> Option<usize> {
        let offset = inner.start.addr().checked_sub(self.start.addr())?;
        (inner.len <= self.len.checked_sub(offset)?).then_some(offset)
    }

    /// The bytes.
    ///
    /// # Safety
    ///
    /// They are initialised, and nothing frees or writes them during `'a`.
    #[inline]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Copies `source` to the start of this span.
    ///
    /// # Safety
    ///
    /// The span is writable and does not overlap `source`.
    ///
    /// # Panics
    ///
    /// If `source` is longer than the span.
    #[inline(always)]
    pub unsafe fn write(self, source: &[u8]) {
        let (from, to, len) = (source.as_ptr(), self.start, source.len());
        assert!(len <= self.len, "a write must fit its span");
        // SAFETY: both ranges hold `len` bytes, and the caller promises the rest.
        unsafe {
            // Two overlapping words cost less than a call to memcpy.
            if (8..=16).contains(&len) {
                to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned());
                to.add(len - 8).cast::<u64>().write_unaligned(from.add(len - 8).cast::<u64>().read_unaligned());
            } else if Self::copies_slowly(from.addr(), to.addr(), len) {
                copy_in_pieces(to, source);
            } else if len != 0 {
                to.copy_from_nonoverlapping(from, len);
            }
        }
    }

    /// Whether the string instruction that the C library and the kernel use for long copies would crawl.
    ///
    /// On AMD's Zen 3 and 4 it takes fifteen times as long when the destination lies just past the source within a page,
    /// as a large `Vec` does past an aligned buffer.
    #[inline(always)]
    pub fn copies_slowly(from: usize, to: usize, len: usize) -> bool {
        cfg!(target_arch = "x86_64") && len > SHORT_COPY && (1..32).contains(&(to.wrapping_sub(from) % 4096))
    }
}

/// The C library copies this much with vector instructions.
const SHORT_COPY: usize = 2048;

#[cold]
unsafe fn copy_in_pieces(to: *mut u8, source: &[u8]) {
    for (index, piece) in source.chunks(SHORT_COPY).enumerate() {
        // SAFETY: the promise of `Span::write`. The compiler would join pieces that it could see into.
        unsafe {
            std::hint::black_box(to).add(index * SHORT_COPY).copy_from_nonoverlapping(piece.as_ptr(), piece.len())
        };
    }
}
