//! The layout of a rank's segment: a header, then a desk for each rank on the host, then each one's rings.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use polyrail_link::{Mapping, Span};

use crate::ring::{HEADER, Reader, Shape, Storage, Writer};

const PAGE: usize = 4096;
/// The rings of one rank take at most about this much, once every peer has filled them.
const RING_BUDGET: usize = 16 << 20;
/// Room for the engine's header beside a payload of a round size.
const FRAME_OVERHEAD: usize = 64 - HEADER;
/// A chunk's label, padded so that its bytes start on a cache line.
pub(crate) const CHUNK_HEAD: usize = 64 - HEADER;

/// Two cache lines, which processors fetch together.
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub(crate) T);

#[repr(C)]
pub(crate) struct Header {
    /// Set by the owner before it sleeps, and cleared by the peer that wakes it.
    pub(crate) asleep: Apart<AtomicBool>,
    /// Counts the rings that peers have started to use.
    pub(crate) knocks: Apart<AtomicU32>,
    /// Where the owner keeps its [`ProcessIdentity`](crate::direct::ProcessIdentity) token, in its private memory.
    pub(crate) token_address: AtomicU64,
}

/// What the owner shares with one peer.
#[repr(C)]
pub(crate) struct Desk {
    /// How far the owner has read each ring.
    reported: [Apart<AtomicU64>; 2],
    pub(crate) flags: Apart<Flags>,
}

#[repr(C)]
pub(crate) struct Flags {
    /// Whether the peer has started to use each ring. Others are not polled, and so take no memory.
    pub(crate) started: [AtomicBool; 2],
    /// The peer is reading or writing the owner's memory.
    pub(crate) copying: AtomicBool,
    /// The owner forbids that from now on.
    pub(crate) barred: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Frames,
    Chunks,
}

/// The same on every rank of a host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    ranks: usize,
    shapes: [Shape; 2],
}

impl Layout {
    pub(crate) fn for_ranks(ranks: usize) -> Self {
        let share = RING_BUDGET / ranks.next_power_of_two();
        let (frames, chunks) = ((share / 4).clamp(32 << 10, 256 << 10), share.clamp(64 << 10, 512 << 10));
        let max_frame = (frames / 4).min(32 << 10) + FRAME_OVERHEAD;
        let frames = Shape { capacity: frames, max_record: max_frame, alignment: 32, report_every: frames / 8 };
        let chunks = Shape { capacity: chunks, max_record: chunks / 8 + CHUNK_HEAD, alignment: 64, report_every: 1 };
        Self { ranks, shapes: [frames, chunks] }
    }

    pub(crate) fn max_record(&self, lane: Lane) -> usize {
        self.shapes[lane as usize].max_record
    }

    fn ring_size(&self, lane: Lane) -> usize {
        self.shapes[lane as usize].storage().next_multiple_of(PAGE)
    }

    /// Where the rings from `writer` start.
    fn rings_of(&self, writer: usize) -> usize {
        let first = (size_of::<Header>() + self.ranks * size_of::<Desk>()).next_multiple_of(PAGE);
        first + writer * (self.ring_size(Lane::Frames) + self.ring_size(Lane::Chunks))
    }

    fn size(&self) -> usize {
        self.rings_of(self.ranks)
    }
}

/// A mapped segment, ours or a peer's. Ranks are numbered within the host here.
pub(crate) struct Segment {
    mapping: Mapping,
    layout: Layout,
}

impl Segment {
    pub(crate) fn create(layout: Layout) -> io::Result<(Self, OwnedFd)> {
        let file = Mapping::anonymous_file("polyrail-shm", layout.size())?;
        Ok((Self::map(&file, layout)?, file))
    }

    pub(crate) fn map(file: impl AsFd, layout: Layout) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::new(file, layout.size())?, layout })
    }

    #[inline(always)]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the mapping starts with it, on a page, and it is all atomics, for which zeroes are valid.
        unsafe { &*self.mapping.span().as_ptr().cast() }
    }

    #[inline]
    pub(crate) fn desk(&self, peer: usize) -> &Desk {
        assert!(peer < self.layout.ranks);
        // SAFETY: as for the header, which the desks follow.
        unsafe { &*self.mapping.span().as_ptr().add(size_of::<Header>()).cast::<Desk>().add(peer) }
    }

    /// # Safety
    ///
    /// The segment outlives both ends of the ring, and each end is made once.
    unsafe fn ring(&self, writer: usize, lane: Lane) -> (Storage, Shape) {
        let skipped = if lane == Lane::Chunks { self.layout.ring_size(Lane::Frames) } else { 0 };
        let records = self.mapping.span().part(self.layout.rings_of(writer) + skipped, self.layout.ring_size(lane));
        let reported = Span::new(self.desk(writer).reported[lane as usize].0.as_ptr().cast(), 8);
        // SAFETY: the layout gives each ring its own aligned bytes, and the caller promises the rest.
        (unsafe { Storage::new(records, reported) }, self.layout.shapes[lane as usize])
    }

    /// The ends by which `writer` sends to the owner.
    ///
    /// # Safety
    ///
    /// Only `writer` calls this, once, and it drops the ends with the segment.
    pub(crate) unsafe fn writers(&self, writer: usize) -> [Writer; 2] {
        // SAFETY: the caller's promise.
        [Lane::Frames, Lane::Chunks]
            .map(|lane| unsafe { self.ring(writer, lane) })
            .map(|(at, shape)| Writer::new(at, shape))
    }

    /// The ends by which the owner receives from `writer`.
    ///
    /// # Safety
    ///
    /// Only the owner calls this, once for each writer, and it drops the ends with the segment.
    pub(crate) unsafe fn readers(&self, writer: usize) -> [Reader; 2] {
        // SAFETY: the caller's promise.
        [Lane::Frames, Lane::Chunks]
            .map(|lane| unsafe { self.ring(writer, lane) })
            .map(|(at, shape)| Reader::new(at, shape))
    }
}
