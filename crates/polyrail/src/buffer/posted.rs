//! A buffer while the engine holds a pointer into it.

use maybe_dangling::ManuallyDrop;

/// A buffer that an operation is, or is about to be, posted on. Wrap it before its address is taken.
///
/// Moving a `Box` or a `&mut` asserts unique access, which invalidates every pointer taken from it. Moving this does
/// not. Dropping this leaks the buffer, so that no panic can free memory that the engine still uses.
pub struct PostedBuffer<B>(ManuallyDrop<B>);

impl<B> PostedBuffer<B> {
    #[inline(always)]
    pub(crate) fn new(buffer: B) -> Self {
        Self(ManuallyDrop::new(buffer))
    }

    /// The buffer, for taking its address before the operation is posted.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self) -> &mut B {
        &mut self.0
    }

    /// The buffer, once the operation's outcome has been taken or if nothing was posted.
    #[inline(always)]
    pub(crate) fn into_inner(self) -> B {
        ManuallyDrop::into_inner(self.0)
    }
}
