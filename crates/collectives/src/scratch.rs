//! The memory that schedules work in, and the spares that one call leaves to the next.

use std::sync::{Arc, Mutex, PoisonError};

use polyrail_link::{ErrorKind, Pool, PoolBlock, Result, Span};

/// A schedule keeps this much memory. More is borrowed from the job's spare, which is no larger than the second.
pub(crate) const KEPT: usize = 16 << 10;
const LARGEST_SPARE: usize = 64 << 20;

/// Initialised bytes, of any value.
pub(crate) enum Scratch {
    Private(Vec<u8>),
    Shared(PoolBlock),
}

impl Default for Scratch {
    fn default() -> Self {
        Self::Private(Vec::new())
    }
}

impl Scratch {
    #[inline(always)]
    pub(crate) fn span(&mut self) -> Span {
        match self {
            Self::Private(bytes) => Span::of_mut(bytes),
            Self::Shared(block) => block.span(),
        }
    }
}

/// Where one kind of scratch memory comes from.
#[derive(Default)]
pub(crate) struct Supply {
    pool: Option<Arc<Pool>>,
    spare: Mutex<Scratch>,
}

impl Supply {
    pub(crate) fn from_pool(pool: Option<Arc<Pool>>) -> Self {
        Self { pool, spare: Mutex::default() }
    }

    /// Makes `scratch` hold at least `bytes`.
    pub(crate) fn provide(&self, scratch: &mut Scratch, bytes: usize) -> Result<()> {
        if bytes > KEPT {
            *scratch = std::mem::take(&mut self.spare.lock().unwrap_or_else(PoisonError::into_inner));
        }
        if scratch.span().len() < bytes {
            // Where the pool is full, the same messages take the rail's slower paths.
            *scratch = match self.pool.as_ref().filter(|_| bytes > KEPT).and_then(|pool| pool.allocate(bytes).ok()) {
                Some(block) => Scratch::Shared(block),
                None => {
                    Scratch::Private(bytemuck::try_zeroed_vec(bytes).map_err(|()| ErrorKind::OutOfMemory { bytes })?)
                }
            };
        }
        Ok(())
    }

    /// Takes back what is too large for a schedule to keep.
    pub(crate) fn reclaim(&self, scratch: &mut Scratch) {
        if scratch.span().len() > KEPT {
            let (mut returned, mut spare) =
                (std::mem::take(scratch), self.spare.lock().unwrap_or_else(PoisonError::into_inner));
            if (spare.span().len()..=LARGEST_SPARE).contains(&returned.span().len()) {
                *spare = returned;
            }
        }
    }
}
