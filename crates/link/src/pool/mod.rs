//! Memory that rails can reach directly.

mod free_ranges;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use free_ranges::FreeRanges;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::fork::{AfterFork, ForkHandler, ForkSide, OwnerProcess, register_fork_handler};
use crate::{Error, ErrorKind, Mapping, Result, Span};

/// Once this many more bytes have been freed than allocated, free pages go back to the system.
const RELEASE_THRESHOLD: usize = 32 << 20;
/// A shorter free range is not worth a system call.
const MIN_RELEASED_RANGE: usize = 64 << 10;
/// Under `RLIMIT_AS` the arena takes this fraction of the limit, since a rank also maps the arena of each local peer.
const ADDRESS_SPACE_DIVISOR: usize = 256;

/// One rank's arena of shared memory. Peers on the host map it, and its addresses never change meaning.
///
/// Resource limits can leave the arena smaller than the pool. Blocks that do not fit it then come from the heap.
#[derive(Debug)]
pub struct Pool {
    file: OwnedFd,
    arena_size: usize,
    /// The most bytes in all blocks together.
    limit: usize,
    /// `None` inside if the arena could not be mapped.
    mapping: OnceLock<Option<Mapping>>,
    state: Mutex<AllocatorState>,
    releases: AtomicU64,
    owner: OwnerProcess,
}

#[derive(Debug, Default)]
struct AllocatorState {
    free_ranges: FreeRanges,
    allocated_bytes: usize,
    /// An estimate of the free bytes that still have pages.
    releasable_bytes: usize,
    /// Every byte of the arena below this offset has its page.
    committed_end: usize,
}

impl Pool {
    /// Blocks start at multiples of this, on their own cache lines.
    pub const ALIGNMENT: usize = 128;

    /// A pool of up to `limit` bytes. It takes no address space before its first block.
    pub fn new(limit: usize) -> Result<Arc<Self>> {
        let get_limit = |resource| getrlimit(resource).current.map_or(usize::MAX, |bytes| bytes as usize);
        let allowed = get_limit(Resource::Fsize).min(get_limit(Resource::As) / ADDRESS_SPACE_DIVISOR);
        let arena_size = limit.min(allowed);
        let file = Mapping::anonymous_file("polyrail-pool", arena_size)
            .map_err(|cause| Error::transport(cause).during("creating the memory pool"))?;
        let mut state = AllocatorState::default();
        state.free_ranges.free(0..arena_size);
        let (mapping, releases, owner) = (OnceLock::new(), AtomicU64::new(0), OwnerProcess::current());
        let pool = Arc::new(Self { file, arena_size, limit, mapping, state: Mutex::new(state), releases, owner });
        register_fork_handler(Arc::<Self>::downgrade(&pool));
        Ok(pool)
    }

    /// The file behind the pool, for peers to map.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The size of the file.
    pub fn capacity(&self) -> usize {
        self.arena_size
    }

    /// Where `span` starts in the file, if it is pool memory.
    #[inline]
    pub fn offset_of(&self, span: Span) -> Option<usize> {
        self.mapping.get()?.as_ref()?.span().offset_of(span)
    }

    /// How often the pool has given pages back to the system. Each time, older registrations of its memory go stale.
    pub fn releases(&self) -> u64 {
        self.releases.load(Ordering::Acquire)
    }

    /// A block of `len` initialised bytes of any value.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<PoolBlock> {
        if !self.owner.is_current() {
            return Err(Error::invalid("this process is a forked child of the rank").during("allocating from the pool"));
        }
        let (span, storage) = self.reserve_storage(len).ok_or_else(|| {
            Error::from(ErrorKind::OutOfMemory { bytes: len })
                .during("allocating from the pool (see POLYRAIL_POOL_SIZE)")
        })?;
        Ok(PoolBlock { pool: Arc::clone(self), span: span.part(0, len), storage })
    }

    fn reserve_storage(&self, len: usize) -> Option<(Span, Storage)> {
        let padded_len = len.max(1).checked_next_multiple_of(Self::ALIGNMENT)?;
        let mapping = self.mapping.get_or_init(|| Mapping::new(&self.file, self.arena_size).ok());
        let mut state = self.lock_state();
        let allocated_bytes = state.allocated_bytes.checked_add(padded_len).filter(|&total| total <= self.limit)?;
        let in_arena =
            mapping.as_ref().and_then(|mapping| Some((mapping, self.allocate_range(&mut state, padded_len)?)));
        let reserved = match in_arena {
            Some((mapping, range)) => (mapping.span().part(range.start, padded_len), Storage::Arena(range)),
            None => {
                let mut lines = bytemuck::try_zeroed_vec(padded_len / Self::ALIGNMENT).ok()?;
                (Span::of_mut::<AlignedLine>(&mut lines), Storage::Heap(lines))
            }
        };
        state.allocated_bytes = allocated_bytes;
        Some(reserved)
    }

    fn allocate_range(&self, state: &mut AllocatorState, len: usize) -> Option<Range<usize>> {
        let range = state.free_ranges.allocate(len)?;
        if range.end > state.committed_end {
            // Under strict overcommit, the first touch of a page that the kernel refuses would raise SIGBUS.
            let commit = || fallocate(&self.file, FallocateFlags::KEEP_SIZE, range.start as u64, len as u64);
            if let Err(Errno::NOMEM | Errno::NOSPC) = retry_on_intr(commit) {
                state.free_ranges.free(range);
                return None;
            } else if range.start <= state.committed_end {
                state.committed_end = range.end.next_multiple_of(page_size());
            }
        }
        state.releasable_bytes = state.releasable_bytes.saturating_sub(len);
        Some(range)
    }

    fn free_storage(&self, storage: &Storage) {
        let mut state = self.lock_state();
        match storage {
            Storage::Heap(lines) => state.allocated_bytes -= size_of_val(&lines[..]),
            Storage::Arena(range) => {
                state.allocated_bytes -= range.len();
                state.releasable_bytes += range.len();
                state.free_ranges.free(range.clone());
                if state.releasable_bytes >= RELEASE_THRESHOLD {
                    self.release_free_pages(&mut state);
                }
            }
        }
    }

    fn release_free_pages(&self, state: &mut AllocatorState) {
        let Some(Some(mapping)) = self.mapping.get() else { return };
        for range in state.free_ranges.iter_at_least(MIN_RELEASED_RANGE.max(2 * page_size())) {
            let start = range.start.next_multiple_of(page_size());
            let pages = mapping.span().part(start, (range.end - start) / page_size() * page_size());
            // Through libc, where RDMA libraries watch for it. On failure the pages merely stay with the pool.
            // SAFETY: these pages lie within a free range, and the lock keeps it from being allocated meanwhile.
            unsafe { libc::madvise(pages.as_ptr().cast(), pages.len(), libc::MADV_REMOVE) };
            state.committed_end = state.committed_end.min(start);
        }
        state.releasable_bytes = 0;
        self.releases.fetch_add(1, Ordering::Release);
    }

    fn lock_state(&self) -> MutexGuard<'_, AllocatorState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ForkHandler for Pool {
    fn prepare_fork(self: Arc<Self>) -> AfterFork {
        // In a grandchild the mapping is private already, and holds the child's own writes.
        let is_shared = self.owner.is_current();
        Box::new(move |side| {
            if let (ForkSide::Child, true, Some(Some(mapping))) = (side, is_shared, self.mapping.get()) {
                mapping.make_private(&self.file);
            }
        })
    }
}

#[derive(Clone, Copy, Debug, bytemuck::Zeroable)]
#[repr(C, align(128))]
struct AlignedLine([u8; Pool::ALIGNMENT]);

#[derive(Debug)]
enum Storage {
    Arena(Range<usize>),
    Heap(Vec<AlignedLine>),
}

/// A block of a [`Pool`], returned on drop.
#[derive(Debug)]
pub struct PoolBlock {
    pool: Arc<Pool>,
    span: Span,
    storage: Storage,
}

impl PoolBlock {
    /// The block's bytes.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for PoolBlock {
    fn drop(&mut self) {
        // In a forked child, the allocator's lock may belong to a thread that does not exist.
        if self.pool.owner.is_current() {
            self.pool.free_storage(&self.storage);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_blocks_give_their_pages_back_after_a_burst() {
        let pool = Pool::new(1 << 30).unwrap();
        let get_resident_bytes = || rustix::fs::fstat(pool.file()).unwrap().st_blocks as usize * 512;
        let blocks: Vec<_> = (0..1100).map(|_| pool.allocate(64 << 10).unwrap()).collect();
        assert!(get_resident_bytes() >= 1100 * (64 << 10));
        drop(blocks);
        assert!(get_resident_bytes() < RELEASE_THRESHOLD / 2, "{} bytes remain", get_resident_bytes());
    }

    #[test]
    fn blocks_together_stay_within_the_limit() {
        let pool = Pool::new(1 << 20).unwrap();
        let first = pool.allocate(600 << 10).unwrap();
        assert_eq!(*pool.allocate(600 << 10).unwrap_err().kind(), ErrorKind::OutOfMemory { bytes: 600 << 10 });
        drop(first);
        assert_eq!(pool.offset_of(pool.allocate(1 << 20).unwrap().span()), Some(0));
    }
}
