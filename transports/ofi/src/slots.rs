//! Buffers for messages, and the contexts of operations: memory that must not move while the library holds it.

use std::ffi::c_void;
use std::ptr::NonNull;

use libfabric_sys::{FI_MR_LOCAL, fi_context2};
use polyrail_link::{Result, Span};
use slab::Slab;

use crate::endpoint::{Endpoint, Local};
use crate::registry::{LOCAL_ACCESS, Region, Registry};

const SLOTS_PER_BLOCK: usize = 32;

/// Buffers of one size, registered where the provider needs it. Windows bound how many are ever in use.
pub(crate) struct Slots {
    size: usize,
    free: Vec<Local>,
    blocks: Vec<(Option<Region>, Vec<u8>)>,
}

impl Slots {
    pub(crate) fn new(size: usize) -> Self {
        Self { size, free: Vec::new(), blocks: Vec::new() }
    }

    #[inline]
    pub(crate) fn take(&mut self, endpoint: &Endpoint, registry: &mut Registry) -> Result<Local> {
        if self.free.is_empty() {
            self.grow(endpoint, registry)?;
        }
        Ok(self.free.pop().expect("a block has slots"))
    }

    #[inline]
    pub(crate) fn give_back(&mut self, slot: Local) {
        self.free.push(slot);
    }

    /// Ends the registrations. No operation may follow.
    pub(crate) fn unregister(&mut self) {
        self.blocks.iter_mut().for_each(|(region, _)| *region = None);
    }

    /// Leaks the buffers, which the library may still access.
    pub(crate) fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.blocks));
    }

    #[cold]
    fn grow(&mut self, endpoint: &Endpoint, registry: &mut Registry) -> Result<()> {
        let mut memory = vec![0; self.size * SLOTS_PER_BLOCK];
        let block = Span::of_mut(&mut memory);
        // SAFETY: the pair drops the registration before the memory, and the port drops it before the endpoint.
        let register = || unsafe { registry.register_buffer(endpoint, block, LOCAL_ACCESS) };
        let region = endpoint.provider.demands(FI_MR_LOCAL).then(register).transpose()?;
        let slot = |index| Region::local(region.as_ref(), block.part(index * self.size, self.size));
        self.free.extend((0..SLOTS_PER_BLOCK).map(slot));
        self.blocks.push((region, memory));
        Ok(())
    }
}

/// What the library holds for an operation, and hands back with its completion.
#[repr(C)]
struct Context {
    /// The provider's, under `FI_CONTEXT` and `FI_CONTEXT2`.
    scratch: fi_context2,
    key: usize,
}

/// The operations that await a completion.
pub(crate) struct Operations<T> {
    pub(crate) pending: Slab<T>,
    /// By key in `pending`.
    contexts: Vec<NonNull<Context>>,
}

impl<T> Operations<T> {
    pub(crate) fn new() -> Self {
        Self { pending: Slab::new(), contexts: Vec::new() }
    }

    /// The context of the operation that is next inserted in `pending`.
    #[inline]
    pub(crate) fn next_context(&mut self) -> *mut c_void {
        let key = self.pending.vacant_key();
        if key == self.contexts.len() {
            self.contexts.push(Box::leak(Box::new(Context { scratch: fi_context2::default(), key })).into());
        }
        self.contexts[key].as_ptr().cast()
    }

    /// Takes the operation that a completion names.
    ///
    /// # Safety
    ///
    /// `context` is null or came from [`next_context`](Self::next_context).
    #[inline]
    pub(crate) unsafe fn complete(&mut self, context: *mut c_void) -> Option<T> {
        let context = NonNull::new(context.cast::<Context>())?;
        // SAFETY: contexts live as long as `self`, and the library leaves the key alone.
        self.pending.try_remove(unsafe { (*context.as_ptr()).key })
    }
}

impl<T> Drop for Operations<T> {
    fn drop(&mut self) {
        for context in &self.contexts {
            // SAFETY: it came from a box, and the port has closed the endpoint.
            drop(unsafe { Box::from_raw(context.as_ptr()) });
        }
    }
}
