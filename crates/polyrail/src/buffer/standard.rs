//! The standard containers as buffers. Arrays count only behind a pointer, since moving one moves its elements.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};

use super::{MemoryKind, PoolBuffer, RecvBuffer, SendBuffer, View};

macro_rules! sendable {
    ($([$($generics:tt)*] $type:ty => $element:ty;)+) => {$(
        // SAFETY: the elements lie behind a pointer, and change only through the container.
        unsafe impl<$($generics)*> SendBuffer for $type {
            type Element = $element;

            #[inline(always)]
            fn view(&self) -> View<$element> {
                View::of(&self[..])
            }
        }
    )+};
}

macro_rules! receivable {
    ($([$($generics:tt)*] $type:ty => $element:ty;)+) => {$(
        sendable!([$($generics)*] $type => $element;);

        // SAFETY: the elements lie behind a pointer, and only the container reaches them.
        unsafe impl<$($generics)*> RecvBuffer for $type {
            type Element = $element;
            const COUNTS: bool = false;

            #[inline(always)]
            fn view_mut(&mut self) -> View<$element> {
                View::of_mut(&mut self[..])
            }
        }
    )+};
}

sendable! {
    [T: Pod, const N: usize] &[T; N] => T;
    [T: Pod, const N: usize] Arc<[T; N]> => T;
    [] Bytes => u8;
}

receivable! {
    [T: Pod] [T] => T;
    [T: Pod] Vec<T> => T;
    [T: Pod] PoolBuffer<T> => T;
    [T: Pod, const N: usize] &mut [T; N] => T;
    [T: Pod, const N: usize] Box<[T; N]> => T;
    [] BytesMut => u8;
}

macro_rules! text {
    ($($type:ty),+) => {$(
        // SAFETY: as for a slice of bytes.
        unsafe impl SendBuffer for $type {
            type Element = u8;

            #[inline(always)]
            fn view(&self) -> View<u8> {
                View::of(self.as_bytes())
            }
        }
    )+};
}

text!(str, String);

macro_rules! sendable_through {
    ($($pointer:ty),+) => {$(
        // SAFETY: while the pointer lives, nothing else can drop the buffer or borrow it mutably.
        unsafe impl<B: SendBuffer + ?Sized> SendBuffer for $pointer {
            type Element = B::Element;

            #[inline(always)]
            fn view(&self) -> View<B::Element> {
                (**self).view()
            }

            fn kind(&self) -> MemoryKind {
                (**self).kind()
            }
        }
    )+};
}

sendable_through!(&B, &mut B, Box<B>, Arc<B>);

macro_rules! receivable_through {
    ($($pointer:ty),+) => {$(
        // SAFETY: the pointer is the only way to the buffer, which keeps its promise.
        unsafe impl<B: RecvBuffer + ?Sized> RecvBuffer for $pointer {
            type Element = B::Element;
            const COUNTS: bool = B::COUNTS;

            #[inline(always)]
            fn view_mut(&mut self) -> View<B::Element> {
                (**self).view_mut()
            }

            #[inline(always)]
            unsafe fn received(&mut self, count: usize) {
                // SAFETY: the caller's promise.
                unsafe { (**self).received(count) }
            }

            fn kind(&self) -> MemoryKind {
                (**self).kind()
            }
        }
    )+};
}

receivable_through!(&mut B, Box<B>);
