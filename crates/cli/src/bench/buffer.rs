//! The workloads' memory, and the marks by which they check it.

use std::ops::{Deref, DerefMut, Range};

use polyrail::buffer::View;
use polyrail::{Comm, Error, ErrorKind, PoolBuffer, RecvBuffer, Result, SendBuffer};

use super::case::MAX_BUFFER;

const PAGE: usize = 4096;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Memory {
    /// The program's own.
    Heap,
    /// polyrail's allocator.
    Pool,
}

/// Aligned bytes whose pages have been touched.
pub(super) enum Buffer {
    Heap(Vec<u8>, Range<usize>),
    Pool(PoolBuffer<u8>),
}

impl Buffer {
    pub(super) fn new(world: &Comm, memory: Memory, len: usize) -> Result<Self> {
        let mut bytes: Vec<u8> = Vec::new();
        match memory {
            Memory::Pool => world.engine().allocate(len).map(Self::Pool),
            Memory::Heap if len <= MAX_BUFFER && bytes.try_reserve_exact(len + PAGE).is_ok() => {
                let start = bytes.as_ptr().align_offset(PAGE);
                bytes.resize(start + len, 1);
                bytes[start..].fill(0);
                Ok(Self::Heap(bytes, start..start + len))
            }
            Memory::Heap => Err(ErrorKind::OutOfMemory { bytes: len }.into()),
        }
    }

    pub(super) fn words(&mut self) -> &mut [u64] {
        let whole = self.len() / 8 * 8;
        bytemuck::cast_slice_mut(&mut self[..whole])
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes, range) => &bytes[range.clone()],
            Self::Pool(bytes) => bytes,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes, range) => &mut bytes[range.clone()],
            Self::Pool(bytes) => bytes,
        }
    }
}

// SAFETY: it is a view of a vector or a pool buffer that it owns.
unsafe impl SendBuffer for Buffer {
    type Element = u8;

    fn view(&self) -> View<u8> {
        View::of(self)
    }
}

// SAFETY: as for `SendBuffer`.
unsafe impl RecvBuffer for Buffer {
    type Element = u8;

    fn view_mut(&mut self) -> View<u8> {
        View::of_mut(self)
    }
}

/// Marks both ends of a message.
#[inline]
pub(super) fn stamp(message: &mut [u8], value: u64) {
    let last = message.len() - 8;
    message[..8].copy_from_slice(&value.to_ne_bytes());
    message[last..].copy_from_slice(&value.to_ne_bytes());
}

#[inline]
pub(super) fn check_stamp(message: &[u8], value: u64) -> Result<()> {
    let expected = Some(&value.to_ne_bytes());
    check(message.first_chunk() == expected && message.last_chunk() == expected)
}

#[inline]
pub(super) fn check(holds: bool) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::from(ErrorKind::Mismatch("wrong data arrived".into()))) }
}

/// Bytes that differ from place to place, and are the same on every rank.
pub(super) fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
