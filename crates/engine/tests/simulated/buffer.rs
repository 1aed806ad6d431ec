//! Memory that shows when the engine touches it too late, or beyond its end.

use std::sync::LazyLock;

use polyrail_engine::{Layout, Memory};
use polyrail_link::Span;

/// What a buffer holds before it is written.
pub(crate) const BLANK: u8 = 0xb1;
const POISON: u8 = 0xdd;
const GUARD: usize = 16;

/// `len` bytes that differ from those of any other `name`, as far as their length allows.
pub(crate) fn noise(name: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; 2 << 20];
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        bytes
    });
    &NOISE[name * 8..][..len]
}

pub(crate) fn is_all(bytes: &[u8], value: u8) -> bool {
    // A comparison of slices stays quick in a debug build.
    bytes.first().is_none_or(|&first| first == value && bytes[1..] == bytes[..bytes.len() - 1])
}

/// Bytes on the heap, aligned to 8, with a guard behind them.
pub(crate) struct Buffer {
    _words: Vec<u64>,
    all: Span,
    retired: bool,
}

impl Buffer {
    pub(crate) fn blank(len: usize) -> Self {
        let mut words = vec![0; (len + GUARD).div_ceil(8)];
        let all = Span::of_mut(&mut words).part(0, len + GUARD);
        let buffer = Self { _words: words, all, retired: false };
        buffer.fill(BLANK);
        buffer
    }

    pub(crate) fn holding(bytes: &[u8]) -> Self {
        let buffer = Self::blank(bytes.len());
        // SAFETY: nothing else has the new buffer.
        unsafe { buffer.span().write(bytes) };
        buffer
    }

    fn fill(&self, value: u8) {
        // SAFETY: the words are ours, and everything runs on one thread.
        unsafe { self.all.as_ptr().write_bytes(value, self.all.len()) }
    }

    fn all(&self) -> &[u8] {
        // SAFETY: as for `fill`. The slice is gone before an engine is next called.
        unsafe { self.all.bytes() }
    }

    pub(crate) fn span(&self) -> Span {
        self.all.part(0, self.all.len() - GUARD)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.all()[..self.span().len()]
    }

    /// The buffer must outlive the engine that is given this.
    pub(crate) fn memory(&self, contiguous: bool) -> Memory {
        // SAFETY: the cluster drops its engines before its buffers.
        if contiguous { unsafe { Memory::span(self.span()) } } else { Memory::layout(Box::new(Opaque(self.span()))) }
    }

    /// Returns the bytes, and poisons them: a late read then corrupts a message, and a late write shows here.
    pub(crate) fn retire(&mut self) -> Vec<u8> {
        assert!(is_all(&self.all()[self.span().len()..], BLANK), "a write went past its buffer");
        let bytes = self.bytes().to_vec();
        self.fill(POISON);
        self.retired = true;
        bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let intact = !self.retired || is_all(self.all(), POISON);
        assert!(intact || std::thread::panicking(), "a buffer was written after its operation had ended");
    }
}

/// Memory that the engine cannot lend to a rail.
struct Opaque(Span);

impl Layout for Opaque {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn read(&self, offset: usize, len: usize, out: &mut Vec<u8>) {
        // SAFETY: as for `Buffer::memory`.
        out.extend_from_slice(unsafe { self.0.part(offset, len).bytes() });
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: as for `Buffer::memory`.
        unsafe { self.0.part(offset, bytes.len()).write(bytes) }
    }
}
