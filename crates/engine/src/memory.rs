//! The memory of an operation. Making it is unsafe, so that the protocol can use it safely.

use std::alloc;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use bytemuck::Pod;
use polyrail_link::{ErrorKind, Result, Span};

/// The bytes that are copied at a time between two layouts.
const BOUNCE: usize = 64 << 10;

/// Bytes that are not side by side, or that are consumed as they arrive.
///
/// The methods run under the engine's lock. Their ranges lie within [`size`](Layout::size), and those of `write` are
/// whole elements, unless one is larger than a chunk.
pub trait Layout: Send {
    /// The number of bytes.
    fn size(&self) -> usize;
    /// Appends `len` bytes, from `offset` on, to `out`.
    fn read(&self, offset: usize, len: usize, out: &mut Vec<u8>);
    /// Takes the bytes that belong at `offset`. They may have any alignment.
    fn write(&mut self, offset: usize, bytes: &[u8]);
}

/// What an operation reads or writes.
pub struct Memory {
    /// Empty for a layout, and for fresh memory until it is allocated. So bytes that fit it need no other check.
    span: Span,
    backing: Backing,
}

enum Backing {
    Borrowed,
    Fresh(Blob),
    Layout(Box<dyn Layout>),
}

/// [`Memory`] that was made from a span. It has nothing to drop, and so travels in registers. Memory that is stored in
/// words and then loaded whole stalls the processor for longer than a message takes.
pub struct Borrowed(Span);

impl Borrowed {
    #[inline(always)]
    pub(crate) fn span(&self) -> Span {
        self.0
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the promise of the memory's maker.
        unsafe { self.0.bytes() }
    }
}

impl From<Borrowed> for Memory {
    #[inline(always)]
    fn from(borrowed: Borrowed) -> Self {
        Self { span: borrowed.0, backing: Backing::Borrowed }
    }
}

impl Default for Memory {
    #[inline]
    fn default() -> Self {
        Self { span: Span::EMPTY, backing: Backing::Borrowed }
    }
}

impl Memory {
    /// Contiguous memory.
    ///
    /// # Safety
    ///
    /// Until the operation's outcome has been taken, and for good if that says `retained`, `span` stays valid, and
    /// nothing else writes it, or reads it if the operation writes. Bytes that are sent are initialised.
    #[inline]
    pub unsafe fn span(span: Span) -> Self {
        Self { span, backing: Backing::Borrowed }
    }

    /// Memory that `layout` reaches.
    pub fn layout(layout: Box<dyn Layout>) -> Self {
        Self { span: Span::EMPTY, backing: Backing::Layout(layout) }
    }

    #[inline]
    fn owning(blob: Blob) -> Self {
        Self { span: Span::new(blob.start.as_ptr(), blob.layout.size()), backing: Backing::Fresh(blob) }
    }

    /// Memory that a receive allocates, with `T`'s alignment, once it knows the length.
    #[inline]
    pub fn fresh<T>() -> Self {
        Self::owning(Blob { start: NonNull::<T>::dangling().cast(), layout: alloc::Layout::new::<[T; 0]>() })
    }

    /// Bytes that the engine owns. They must be written before they are read.
    pub(crate) fn allocated(len: usize) -> Result<Self> {
        let mut memory = Self::fresh::<u8>();
        memory.admit(len).map(|()| memory)
    }

    /// Memory that the engine owns, for one `T`.
    pub fn zeroed<T: Pod>() -> Self {
        let start = NonNull::from(Box::leak(Box::new(T::zeroed()))).cast();
        Self::owning(Blob { start, layout: alloc::Layout::new::<T>() })
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn size(&self) -> usize {
        if let Backing::Layout(layout) = &self.backing { layout.size() } else { self.span.len() }
    }

    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<Span> {
        (!matches!(self.backing, Backing::Layout(_))).then_some(self.span)
    }

    /// Itself in two words, if it was made from a span.
    #[inline(always)]
    pub fn into_borrowed(self) -> Result<Borrowed, Self> {
        if self.is_borrowed() { Ok(Borrowed(ManuallyDrop::new(self).span)) } else { Err(self) }
    }

    /// Memory that a panic would drop needs an address. On a message's path, a panic leaks it instead.
    #[inline(always)]
    pub(crate) fn in_registers(self) -> ManuallyDrop<Self> {
        ManuallyDrop::new(self)
    }

    /// Whether dropping it would do nothing.
    #[inline(always)]
    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.backing, Backing::Borrowed)
    }

    /// Whether `len` bytes fit without more ado.
    #[inline(always)]
    pub(crate) fn plainly_fits(&self, len: usize) -> bool {
        len <= self.span.len()
    }

    /// Makes room for a message of `len` bytes, which must then be written in full.
    pub(crate) fn admit(&mut self, len: usize) -> Result<()> {
        match &self.backing {
            _ if len <= self.size() => {}
            Backing::Fresh(blob) if self.span.is_empty() => {
                *self = Self::owning(Blob::allocate(len, blob.layout.align())?)
            }
            _ => return Err(ErrorKind::BufferTooSmall { message: len, buffer: self.size() }.into()),
        }
        Ok(())
    }

    /// `len` bytes from `offset`: in place if they are contiguous, else gathered into `scratch`.
    #[inline(always)]
    pub(crate) fn read<'a>(&'a self, offset: usize, len: usize, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        if let Backing::Layout(layout) = &self.backing {
            scratch.clear();
            layout.read(offset, len, scratch);
            return &scratch[..len];
        }
        // SAFETY: the maker's promise; a blob is read only after its message has been written.
        unsafe { self.span.part(offset, len).bytes() }
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        match &mut self.backing {
            Backing::Layout(layout) => layout.write(offset, bytes),
            // SAFETY: the maker's promise, which also keeps `bytes` apart from it.
            _ => unsafe { self.span.part(offset, bytes.len()).write(bytes) },
        }
    }

    /// Copies the first `len` bytes of `source`, in whole elements.
    pub(crate) fn copy_from(&mut self, source: &Memory, len: usize, element: usize) {
        let step = if source.contiguous().is_some() { len.max(1) } else { BOUNCE.next_multiple_of(element) };
        let mut scratch = Vec::new();
        for offset in (0..len).step_by(step) {
            self.write(offset, source.read(offset, step.min(len - offset), &mut scratch));
        }
    }

    #[inline]
    pub(crate) fn into_blob(self) -> Option<Blob> {
        if let Backing::Fresh(blob) = self.backing { Some(blob) } else { None }
    }
}

/// A message of unknown length, in memory that the engine allocated.
#[derive(Debug)]
pub struct Blob {
    start: NonNull<u8>,
    layout: alloc::Layout,
}

// SAFETY: a blob owns its plain bytes.
unsafe impl Send for Blob {}

impl Blob {
    fn allocate(len: usize, align: usize) -> Result<Self> {
        let no_memory = || ErrorKind::OutOfMemory { bytes: len };
        let layout = alloc::Layout::from_size_align(len, align).ok().filter(|_| len > 0).ok_or_else(no_memory)?;
        // SAFETY: the size is not zero.
        Ok(Self { start: NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(no_memory)?, layout })
    }

    /// The message, without a copy.
    ///
    /// # Panics
    ///
    /// If the receive was not for elements with the size and alignment of `T`.
    pub fn into_vec<T: Pod>(self) -> Vec<T> {
        let count = self.layout.size() / size_of::<T>();
        assert_eq!(alloc::Layout::array::<T>(count), Ok(self.layout), "a blob holds the type that it was made for");
        let start = ManuallyDrop::new(self).start;
        // SAFETY: the allocation has a vector's layout, and only a receive that wrote all of it hands a blob out.
        unsafe { Vec::from_raw_parts(start.as_ptr().cast(), count, count) }
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
        }
    }
}
