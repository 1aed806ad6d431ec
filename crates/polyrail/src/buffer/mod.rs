//! What can be sent from and received into.
//!
//! | Data | Sent from | Received into |
//! |---|---|---|
//! | Side by side | slices, arrays, `Vec`, `Box`, `Arc`, `Bytes`, [`PoolBuffer`] | the mutable ones, [`Spare`] |
//! | Part of a buffer | [`Part`] | the same |
//! | Memory that a runtime manages | [`Raw`], or its own [`SendBuffer`] | [`Raw`], or its own [`RecvBuffer`] |
//! | Rows and columns of an array | [`Grid`] | [`GridMut`] |
//! | Slices of slices | [`Segments`] | the same |
//! | Anything else | a [`Pack`] | the same |

mod adapters;
mod grid;
mod layouts;
mod pack;
mod pool;
mod posted;
mod standard;

use std::marker::PhantomData;

pub use adapters::{Part, Raw, Segments, Spare};
use bytemuck::Pod;
pub use grid::{Grid, GridMut, Halo};
pub use pack::Pack;
#[cfg(feature = "serde")]
pub use pack::Serde;
pub(crate) use pack::{keep_packing_buffer, packing_buffer};
use polyrail_engine::{Layout, Memory, Target};
use polyrail_link::Span;
pub use pool::PoolBuffer;
pub(crate) use posted::PostedBuffer;

use self::layouts::{Blocks, Pieces};

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The host's main memory.
    #[default]
    Host,
}

/// Something that can be sent.
///
/// # Safety
///
/// The view's elements are initialised. They stay where they are, unchanged, while the buffer is moved, forgotten or
/// used through shared references, until it is next borrowed mutably or dropped.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that can be sent",
    note = "pass a slice or a vector of `Pod` elements, and an array by reference",
    note = "for one value use `send_value`, and for other types `send_packed`"
)]
pub unsafe trait SendBuffer {
    /// The type of its elements.
    type Element: Pod;

    /// Where the elements are.
    fn view(&self) -> View<Self::Element>;

    /// What kind of memory that is.
    fn kind(&self) -> MemoryKind {
        MemoryKind::Host
    }
}

/// Something that can be received into. A shorter message fills its start, and leaves the rest alone.
///
/// # Safety
///
/// The view's elements are writable, and no two overlap. They stay where they are, and nothing else reaches them, while
/// the buffer is merely moved or forgotten, until it is next used or dropped.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that can be received into",
    note = "pass `&mut` of a slice, an array or a vector of `Pod` elements",
    note = "for one value use `recv_value`, and for a message of any length `recv`"
)]
pub unsafe trait RecvBuffer {
    /// The type of its elements.
    type Element: Pod;

    /// Whether [`received`](Self::received) does anything. If not, a scope has less to keep for a dropped request.
    const COUNTS: bool = true;

    /// Where the elements go.
    fn view_mut(&mut self) -> View<Self::Element>;

    /// Learns how many elements have arrived.
    ///
    /// # Safety
    ///
    /// That many at the start of the latest view have been written.
    unsafe fn received(&mut self, _count: usize) {}

    /// What kind of memory that is.
    fn kind(&self) -> MemoryKind {
        MemoryKind::Host
    }
}

/// The addresses of a buffer's elements, in the order in which they travel.
pub struct View<T> {
    shape: Shape,
    element: PhantomData<fn() -> T>,
}

enum Shape {
    Contiguous(Span),
    Blocks(Box<Blocks>),
    Pieces(Box<Pieces>),
}

impl<T> View<T> {
    #[inline(always)]
    fn new(shape: Shape) -> Self {
        Self { shape, element: PhantomData }
    }

    /// These elements, for sending.
    #[inline(always)]
    pub fn of(elements: &[T]) -> Self {
        Self::new(Shape::Contiguous(Span::of(elements)))
    }

    /// These elements, for receiving.
    #[inline(always)]
    pub fn of_mut(elements: &mut [T]) -> Self {
        Self::new(Shape::Contiguous(Span::of_mut(elements)))
    }

    /// `count` elements from `start`.
    #[inline(always)]
    pub fn raw(start: *mut T, count: usize) -> Self {
        Self::new(Shape::Contiguous(Span::new(start.cast(), count * size_of::<T>())))
    }

    /// `blocks` runs of `block` elements, whose starts are `stride` elements apart.
    pub fn strided(start: *mut T, blocks: usize, block: usize, stride: usize) -> Self {
        if blocks <= 1 || block == stride || block == 0 {
            return Self::raw(start, blocks * block);
        }
        let first = Span::new(start.cast(), block * size_of::<T>());
        Self::new(Shape::Blocks(Box::new(Blocks { first, count: blocks, stride: stride * size_of::<T>() })))
    }

    /// The views one after another.
    pub fn chain(views: impl IntoIterator<Item = Self>) -> Self {
        let mut pieces = Pieces::default();
        for view in views {
            match view.shape {
                Shape::Contiguous(span) => pieces.push(span),
                Shape::Blocks(blocks) => blocks.spans().for_each(|span| pieces.push(span)),
                Shape::Pieces(inner) => inner.spans().for_each(|span| pieces.push(span)),
            }
        }
        Self::new(Shape::Pieces(Box::new(pieces)))
    }

    /// The number of elements.
    #[inline]
    pub fn count(&self) -> usize {
        let size = match &self.shape {
            Shape::Contiguous(span) => span.len(),
            Shape::Blocks(blocks) => blocks.size(),
            Shape::Pieces(pieces) => pieces.size(),
        };
        size.checked_div(size_of::<T>()).unwrap_or(0)
    }

    /// The bytes, if they are side by side.
    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<Span> {
        if let Shape::Contiguous(span) = self.shape { Some(span) } else { None }
    }

    /// # Safety
    ///
    /// The view's buffer is neither used nor dropped until the operation's outcome has been taken, nor ever if that
    /// says `retained`.
    #[inline(always)]
    pub(crate) unsafe fn into_memory(self) -> Memory {
        match self.shape {
            // SAFETY: the promises of the caller and of the buffer's trait.
            Shape::Contiguous(span) => unsafe { Memory::span(span) },
            Shape::Blocks(blocks) => Memory::layout(blocks),
            Shape::Pieces(pieces) => Memory::layout(pieces),
        }
    }

    /// # Safety
    ///
    /// As for [`into_memory`](Self::into_memory).
    #[inline(always)]
    pub(crate) unsafe fn into_target(self) -> Target {
        // SAFETY: the caller's promise.
        Target::of::<T>(unsafe { self.into_memory() })
    }
}
