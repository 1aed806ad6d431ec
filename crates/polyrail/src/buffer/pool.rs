//! Buffers that rails reach directly.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;
use polyrail_link::{Error, Pool, PoolBlock, Result};

/// A slice from [`Engine::allocate`](crate::Engine::allocate). Ranks on the host copy to and from it in one step.
pub struct PoolBuffer<T> {
    block: PoolBlock,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> PoolBuffer<T> {
    pub(crate) fn zeroed(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        let block = pool.allocate(len.saturating_mul(size_of::<T>()))?;
        if align_of::<T>() > Pool::ALIGNMENT {
            return Err(Error::invalid(format!("pool buffers are aligned to at most {} bytes", Pool::ALIGNMENT)));
        }
        let mut buffer = Self { block, len, element: PhantomData };
        bytemuck::fill_zeroes(&mut buffer);
        Ok(buffer)
    }
}

impl<T: Pod> Deref for PoolBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the block is ours, aligned and initialised, and holds `len` elements.
        unsafe { std::slice::from_raw_parts(self.block.span().as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for PoolBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.block.span().as_ptr().cast(), self.len) }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PoolBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
