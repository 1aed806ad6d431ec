//! How the values of one shape are made, read, filled and combined.
//!
//! Each unsafe function takes the span of a value of this form, which the caller may read or, where the function
//! changes it, has alone.

use std::alloc::Layout;
use std::sync::Arc;

use polyrail_data::{INLINE_LIMIT, Signature};
use polyrail_engine::{Channel, Context, Group};
use polyrail_link::{Error, ErrorKind, Result, Span};

use super::tile::{Area, Rows};
use super::user_code::{drop_after_unlocking, free_value, guarded};
use super::value::Value;
use crate::Pack;
use crate::buffer::View;
use crate::engine::Core;

/// Stores its allocation in the second argument, where it survives a panic.
pub(super) type Allocator = Arc<dyn Fn(Layout, &mut Option<Value>) -> Result<()> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Form {
    pub(super) kind: Kind,
    pub(super) signature: Signature,
    /// The type in words.
    pub(super) name: String,
    pub(super) reduction: Option<Reduction>,
    pub(super) allocator: Option<Allocator>,
    pub(super) context: Context,
    pub(super) peers: Group,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// The value is its bytes.
    Flat {
        size: usize,
        align: usize,
    },
    /// The value is a tile, with rows of `len` bytes.
    Tile {
        rows: usize,
        len: usize,
        align: usize,
    },
    Packed(Packer),
}

#[derive(Clone, Copy)]
pub(super) struct Packer {
    blank: fn() -> Value,
    pack: unsafe fn(Span, &mut Vec<u8>) -> Result<()>,
    unpack: unsafe fn(&mut Core, Span, &[u8]) -> Result<()>,
}

impl Packer {
    pub(super) fn of<T: Pack + Default + Send + 'static>() -> Self {
        Self {
            blank: || Value::new(Box::<T>::default()),
            // SAFETY: the span is that of a `T`.
            pack: |span, bytes| unsafe { &*span.as_ptr().cast::<T>() }.pack(bytes),
            unpack: |core, span, bytes| {
                let value = T::unpack(bytes)?;
                // SAFETY: the caller guarantees that `span` holds a `T`, to which it has exclusive access.
                drop_after_unlocking(core, unsafe { span.as_ptr().cast::<T>().replace(value) });
                Ok(())
            },
        }
    }
}

/// The program's kernels, which take spans as the unsafe functions here do.
#[derive(Clone)]
pub(super) struct Reduction {
    pub(super) identity: Arc<dyn Fn(Span) + Send + Sync>,
    pub(super) combine: Arc<dyn Fn(Span, Span) + Send + Sync>,
}

impl Form {
    /// The bytes that a value travels as, unless it is packed.
    #[inline]
    pub(super) fn size(&self) -> Option<usize> {
        match self.kind {
            Kind::Flat { size, .. } => Some(size),
            Kind::Tile { rows, len, .. } => Some(rows.saturating_mul(len)),
            Kind::Packed(_) => None,
        }
    }

    /// The world's name for a rank that has been checked.
    #[inline]
    pub(super) fn peer(&self, rank: usize) -> usize {
        self.peers.member(rank).expect("the ledger has checked the rank")
    }

    /// The context of the headers of transfers that are stamped, or of those that the program addresses itself.
    #[inline(always)]
    pub(super) fn get_header_context(&self, is_stamped: bool) -> Context {
        if is_stamped { self.context.with(Channel::Flow) } else { self.context }
    }

    /// A new value: the default, or zeros. Unless it must be `clean`, any bytes will do. An allocation that turns out
    /// to be unusable is passed to `discard`.
    pub(super) fn blank(&self, clean: bool, discard: impl FnOnce(Option<Value>)) -> Result<Value> {
        match self.kind {
            Kind::Flat { size, align } => self.allocate(size, align, clean, discard),
            Kind::Tile { rows, len, align } => {
                let storage = Arc::new(self.allocate(rows.saturating_mul(len), align, clean, discard)?);
                Ok(Value::new(Box::new(Area { rows: Rows::filling(storage.span, rows, len), storage })))
            }
            Kind::Packed(packer) => guarded("making a default value", || Ok((packer.blank)())),
        }
    }

    fn allocate(&self, size: usize, align: usize, clean: bool, discard: impl FnOnce(Option<Value>)) -> Result<Value> {
        let layout = Layout::from_size_align(size, align).map_err(|_| ErrorKind::OutOfMemory { bytes: size })?;
        let Some(allocator) = self.allocator.as_ref().filter(|_| size > 0) else { return Value::zeroed(layout) };
        let mut allocation = None;
        let allocated = guarded("the allocator", || allocator(layout, &mut allocation));
        let (start, len) =
            allocation.as_ref().map_or((std::ptr::null_mut(), 0), |value| (value.span.as_ptr(), value.span.len()));
        match (allocated, allocation) {
            (Ok(()), Some(mut value)) if len >= size && start.addr().is_multiple_of(align) => {
                value.span = value.span.part(0, size);
                if clean {
                    // SAFETY: the allocation has at least `size` bytes, and nothing else refers to it yet.
                    unsafe { start.write_bytes(0, size) };
                }
                Ok(value)
            }
            (allocated, allocation) => {
                discard(allocation);
                let expected = format!("{size} bytes aligned to {align}");
                allocated
                    .and(Err(Error::invalid(format!("the allocator gave {len} bytes at {start:p} for {expected}"))))
            }
        }
    }

    /// Where the bytes of a value that is not packed are. The error says that it has another shape.
    #[inline]
    pub(super) unsafe fn rows(&self, span: Span) -> Result<Rows> {
        let (found, rows, len) = match self.kind {
            // SAFETY: a tile is an area. The program may have swapped it for another.
            Kind::Tile { rows, len, .. } => (unsafe { &*span.as_ptr().cast::<Area>() }.rows, rows, len),
            _ => (Rows::filling(span, 1, span.len()), 1, self.size().unwrap_or(span.len())),
        };
        if (found.count, found.first.len()) == (rows, len) { Ok(found) } else { Err(self.misshapen(found)) }
    }

    #[cold]
    fn misshapen(&self, found: Rows) -> Error {
        let rows = if matches!(self.kind, Kind::Tile { .. }) { format!("{} rows of ", found.count) } else { "".into() };
        Error::invalid(format!("storage of {rows}{} bytes is no {}", found.first.len(), self.name))
    }

    /// The bytes to send: in place, or gathered in `spare`. They are side by side if they can travel inline.
    #[inline]
    pub(super) unsafe fn outgoing(&self, span: Span, spare: &mut Vec<u8>) -> Result<View<u8>> {
        match self.kind {
            Kind::Flat { .. } => return Ok(View::raw(span.as_ptr(), span.len())),
            // SAFETY: the caller's promise.
            Kind::Tile { .. } => unsafe {
                let rows = self.rows(span)?;
                if self.size() > Some(INLINE_LIMIT) {
                    return Ok(rows.view());
                }
                rows.spans().for_each(|row| spare.extend_from_slice(row.bytes()));
            },
            // SAFETY: the caller's promise.
            Kind::Packed(packer) => guarded("packing", || unsafe { (packer.pack)(span, spare) })?,
        }
        Ok(View::of(spare))
    }

    /// Replaces a value with what was sent, which has the right size.
    #[inline]
    pub(super) unsafe fn fill(&self, core: &mut Core, span: Span, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the writes check their lengths.
        unsafe {
            match self.kind {
                Kind::Flat { .. } => span.write(bytes),
                Kind::Tile { len, .. } => {
                    self.rows(span)?.spans().zip(bytes.chunks(len.max(1))).for_each(|(row, bytes)| row.write(bytes));
                }
                Kind::Packed(packer) => guarded("unpacking", || (packer.unpack)(core, span, bytes))?,
            }
        }
        Ok(())
    }

    /// Replaces a value with another of the same type.
    pub(super) unsafe fn copy(&self, core: &mut Core, from: Span, to: Span) -> Result<()> {
        // SAFETY: the caller's promise, for both.
        unsafe {
            if self.size().is_none() {
                let mut packed = Vec::new();
                return self.outgoing(from, &mut packed).and_then(|_| self.fill(core, to, &packed));
            }
            self.rows(to)?.spans().zip(self.rows(from)?.spans()).for_each(|(to, from)| to.write(from.bytes()));
        }
        Ok(())
    }

    /// A contribution that changes nothing.
    pub(super) fn identity(&self, core: &mut Core) -> Result<Value> {
        let reduction = self.reduction()?;
        let value = self.blank(true, |value| free_value(core, value))?;
        let initialise = || {
            (reduction.identity)(value.span);
            Ok(())
        };
        match guarded("a reduction's identity", initialise) {
            Ok(()) => Ok(value),
            Err(error) => {
                free_value(core, Some(value));
                Err(error)
            }
        }
    }

    pub(super) unsafe fn combine(&self, core: &mut Core, into: Span, contribution: Value) -> Result<()> {
        let result =
            guarded("a reduction", || self.reduction().map(|kernels| (kernels.combine)(into, contribution.span)));
        free_value(core, Some(contribution));
        result
    }

    fn reduction(&self) -> Result<&Reduction> {
        self.reduction.as_ref().ok_or_else(|| Error::invalid("the handle has no reduction"))
    }
}
