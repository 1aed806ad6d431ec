//! Buffers that are made from others.

use std::ops::Range;

use bytemuck::Pod;
use polyrail_link::{Error, Result, Span};

use super::{RecvBuffer, SendBuffer, View};
use crate::Failure;

/// The unused capacity of a vector. A receive appends to it, and nothing is zeroed first.
#[derive(Debug)]
pub struct Spare<T>(pub Vec<T>);

// SAFETY: the capacity lies behind the vector's pointer, and only the vector reaches it.
unsafe impl<T: Pod> RecvBuffer for Spare<T> {
    type Element = T;

    fn view_mut(&mut self) -> View<T> {
        let spare = self.0.spare_capacity_mut();
        View::raw(spare.as_mut_ptr().cast(), spare.len())
    }

    unsafe fn received(&mut self, count: usize) {
        // SAFETY: the caller says that they have been written.
        unsafe { self.0.set_len(self.0.len() + count) }
    }
}

/// Several buffers as one: a slice of slices, or a vector of vectors.
#[derive(Debug)]
pub struct Segments<B>(pub Vec<B>);

impl<B> FromIterator<B> for Segments<B> {
    fn from_iter<I: IntoIterator<Item = B>>(segments: I) -> Self {
        Self(segments.into_iter().collect())
    }
}

// SAFETY: each segment keeps its promise.
unsafe impl<B: SendBuffer> SendBuffer for Segments<B> {
    type Element = B::Element;

    fn view(&self) -> View<B::Element> {
        View::chain(self.0.iter().map(B::view))
    }
}

// SAFETY: each segment keeps its promise, and so no two overlap.
unsafe impl<B: RecvBuffer> RecvBuffer for Segments<B> {
    type Element = B::Element;

    fn view_mut(&mut self) -> View<B::Element> {
        View::chain(self.0.iter_mut().map(B::view_mut))
    }

    unsafe fn received(&mut self, mut count: usize) {
        for segment in &mut self.0 {
            let its_share = segment.view_mut().count().min(count);
            // SAFETY: the segments were filled in order.
            unsafe { segment.received(its_share) };
            count -= its_share;
        }
    }
}

/// Part of a contiguous buffer that a request can own: one range, or equal blocks at a fixed distance.
#[derive(Debug)]
pub struct Part<B> {
    buffer: B,
    first: Range<usize>,
    blocks: usize,
    stride: usize,
}

impl<B: SendBuffer> Part<B> {
    /// That range of elements.
    ///
    /// # Errors
    ///
    /// If it reaches outside the buffer, or the buffer is not contiguous.
    pub fn new(buffer: B, range: Range<usize>) -> Result<Self, Failure<B>> {
        Self::strided(buffer, range, 1, 0)
    }

    /// `blocks` ranges of elements: `first`, and others that follow it every `stride` elements.
    ///
    /// # Errors
    ///
    /// If the blocks overlap or reach outside the buffer, or the buffer is not contiguous.
    pub fn strided(buffer: B, first: Range<usize>, blocks: usize, stride: usize) -> Result<Self, Failure<B>> {
        let part = Self { buffer, first, blocks, stride };
        match part.select(part.buffer.view()) {
            Ok(_) => Ok(part),
            Err(error) => Err(Failure::new(error, part.buffer)),
        }
    }
}

impl<B> Part<B> {
    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    #[inline]
    fn select<T>(&self, whole: View<T>) -> Result<View<T>> {
        let Self { ref first, blocks, stride, .. } = *self;
        let start =
            whole.contiguous().map(Span::as_ptr).ok_or_else(|| Error::invalid("the buffer is not contiguous"))?;
        let end = blocks.saturating_sub(1).checked_mul(stride).and_then(|last| last.checked_add(first.end));
        if first.start > first.end || end.is_none_or(|end| end > whole.count()) || (blocks > 1 && stride < first.len())
        {
            let pattern =
                if blocks == 1 { String::new() } else { format!(", {blocks} times with a stride of {stride},") };
            return Err(Error::invalid(format!(
                "the range {first:?}{pattern} does not fit {} elements",
                whole.count()
            )));
        }
        Ok(View::strided(start.cast::<T>().wrapping_add(first.start), blocks, first.len(), stride))
    }
}

// SAFETY: the blocks lie within the buffer, which keeps its promise.
unsafe impl<B: SendBuffer> SendBuffer for Part<B> {
    type Element = B::Element;

    #[inline]
    fn view(&self) -> View<B::Element> {
        self.select(self.buffer.view()).expect("the buffer has kept its size")
    }
}

// SAFETY: the blocks lie apart within the buffer, which keeps its promise.
unsafe impl<B: RecvBuffer> RecvBuffer for Part<B> {
    type Element = B::Element;
    const COUNTS: bool = false;

    #[inline]
    fn view_mut(&mut self) -> View<B::Element> {
        let whole = self.buffer.view_mut();
        self.select(whole).expect("the buffer has kept its size")
    }
}

/// Memory that the program manages itself.
#[derive(Clone, Copy, Debug)]
pub struct Raw<T> {
    start: *mut T,
    count: usize,
}

impl<T> Raw<T> {
    /// `count` elements from `start`.
    ///
    /// # Safety
    ///
    /// Until each operation on this value has completed, even one whose request was dropped, the elements stay valid
    /// and nothing else writes them. Those of a send are initialised; those of a receive are writable and unread. A
    /// dropped receive holds its message there until another has taken it, so cancel one and wait for it instead.
    pub unsafe fn new(start: *const T, count: usize) -> Self {
        Self { start: start.cast_mut(), count }
    }
}

// SAFETY: its maker vouches for the elements on any thread.
unsafe impl<T: Send> Send for Raw<T> {}

// SAFETY: the promise of `new`.
unsafe impl<T: Pod> SendBuffer for Raw<T> {
    type Element = T;

    #[inline]
    fn view(&self) -> View<T> {
        View::raw(self.start, self.count)
    }
}

// SAFETY: the promise of `new`.
unsafe impl<T: Pod> RecvBuffer for Raw<T> {
    type Element = T;
    const COUNTS: bool = false;

    #[inline]
    fn view_mut(&mut self) -> View<T> {
        self.view()
    }
}
