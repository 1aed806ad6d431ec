//! Values with their types erased, so that the code which moves them is compiled once.

use std::alloc::{self, Layout};
use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use polyrail_link::{ErrorKind, Result, Span};

/// What a handle can hold: a sized type, or a slice.
pub trait Data: sealed::Located + Send + Sync + 'static {}

impl<T: sealed::Located + Send + Sync + ?Sized + 'static> Data for T {}

mod sealed {
    use polyrail_link::Span;

    pub trait Located {
        /// The value that occupies `span`.
        fn at(span: Span) -> *mut Self;
    }

    impl<T> Located for T {
        #[inline]
        fn at(span: Span) -> *mut T {
            span.as_ptr().cast()
        }
    }

    impl<T> Located for [T] {
        #[inline]
        fn at(span: Span) -> *mut [T] {
            const { assert!(size_of::<T>() > 0, "an element has at least one byte") };
            std::ptr::slice_from_raw_parts_mut(span.as_ptr().cast(), span.len() / size_of::<T>())
        }
    }
}

/// Some storage, borrowed mutably for as long as this lives.
pub(super) struct Value {
    /// What the storage pointed to, or part of it.
    pub(super) span: Span,
    /// A box. As a pointer it makes no claim on the memory when it moves.
    storage: NonNull<dyn Send>,
    /// The type of the storage. Asking the storage would borrow it, and so invalidate a `span` that lies within it.
    storage_type: TypeId,
}

// SAFETY: the storage is `Send`.
unsafe impl Send for Value {}
// SAFETY: a shared reference gives only the span, which is an address.
unsafe impl Sync for Value {}

impl Value {
    pub(super) fn new<B: DerefMut + Send + 'static>(storage: B) -> Self {
        let mut value = None;
        Self::create_in(&mut value, storage);
        value.expect("`create_in` stores a value")
    }

    /// Stores the value in `destination` before dereferencing `storage`, so that a panic there does not drop it.
    pub(super) fn create_in<B: DerefMut + Send + 'static>(destination: &mut Option<Self>, storage: B) {
        let mut storage = NonNull::from(Box::leak(Box::new(storage)));
        let value = destination.insert(Self { span: Span::EMPTY, storage, storage_type: TypeId::of::<B>() });
        // SAFETY: the value owns the box, and does not access it again until it is dropped or downcast.
        let target: &mut B::Target = unsafe { storage.as_mut() };
        let len = size_of_val(target);
        value.span = Span::new(std::ptr::from_mut(target).cast(), len);
    }

    /// Whether dropping it may run the program's code.
    #[inline]
    pub(super) fn has_user_destructor(&self) -> bool {
        self.storage_type != TypeId::of::<Block>()
    }

    /// Zeros from the global allocator.
    pub(super) fn zeroed(layout: Layout) -> Result<Self> {
        let start = match layout.size() {
            0 => std::ptr::without_provenance_mut(layout.align()),
            // SAFETY: the size is not zero.
            _ => unsafe { alloc::alloc_zeroed(layout) },
        };
        if start.is_null() {
            return Err(ErrorKind::OutOfMemory { bytes: layout.size() }.into());
        }
        let span = Span::new(start, layout.size());
        let storage = NonNull::from(Box::leak(Box::new(Block { span, layout })));
        Ok(Self { span, storage, storage_type: TypeId::of::<Block>() })
    }

    pub(super) fn downcast<B: 'static>(self) -> Result<B, Self> {
        if self.storage_type == TypeId::of::<B>() {
            // SAFETY: it is a box of `B`, and nothing else frees it.
            Ok(*unsafe { Box::from_raw(ManuallyDrop::new(self).storage.cast().as_ptr()) })
        } else {
            Err(self)
        }
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: it is our box.
        drop(unsafe { Box::from_raw(self.storage.as_ptr()) });
    }
}

struct Block {
    span: Span,
    layout: Layout,
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.span.is_empty() {
            // SAFETY: `Value::zeroed` allocated it with this layout.
            unsafe { alloc::dealloc(self.span.as_ptr(), self.layout) }
        }
    }
}

/// The value of a handle that has been [unregistered](super::Handle::unregister).
pub struct Storage<T: Data + ?Sized>(Value, PhantomData<fn(&T) -> &T>);

impl<T: Data + ?Sized> Storage<T> {
    /// # Safety
    ///
    /// The value is a `T`.
    pub(super) unsafe fn new(value: Value) -> Self {
        Self(value, PhantomData)
    }

    /// The storage that the handle [adopted](super::Shape::adopt), if that was a `B`.
    pub fn into_adopted<B: 'static>(self) -> Result<B, Self> {
        self.0.downcast().map_err(|value| Self(value, PhantomData))
    }
}

impl<T: Data + ?Sized> Deref for Storage<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the value is a `T`, and ours alone.
        unsafe { &*T::at(self.0.span) }
    }
}

impl<T: Data + ?Sized> DerefMut for Storage<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *T::at(self.0.span) }
    }
}

impl<T: Data + fmt::Debug + ?Sized> fmt::Debug for Storage<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Storage whose target lies within itself.
    struct InlineStorage(u64);

    impl Deref for InlineStorage {
        type Target = u64;

        fn deref(&self) -> &u64 {
            &self.0
        }
    }

    impl DerefMut for InlineStorage {
        fn deref_mut(&mut self) -> &mut u64 {
            &mut self.0
        }
    }

    /// Under Miri with Tree Borrows, this also checks that a failed downcast does not invalidate the span.
    #[test]
    fn storage_stays_writable_after_a_failed_downcast() {
        // SAFETY: the target of the storage is a `u64`.
        let mut storage = unsafe { Storage::<u64>::new(Value::new(InlineStorage(1))) };
        *storage += 1;
        let mut storage = storage.into_adopted::<Box<u64>>().expect_err("the storage is no box");
        *storage += 1;
        assert_eq!(storage.into_adopted::<InlineStorage>().ok().map(|storage| storage.0), Some(3));
    }
}
