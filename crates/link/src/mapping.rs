//! Memory from the kernel. Nothing that is shared is ever on disk or in /dev/shm.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mprotect};
use rustix::process::{Resource, getrlimit};

use crate::Span;

/// A shared, writable mapping, unmapped on drop.
#[derive(Debug)]
pub struct Mapping(Span);

impl Mapping {
    /// A nameless file of `len` zero bytes, which takes memory only as it is touched.
    pub fn anonymous_file(name: &str, len: usize) -> io::Result<OwnedFd> {
        // Past the limit, `ftruncate` would raise SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64) {
            return Err(io::Error::other(format!(
                "{len} bytes of shared memory exceed the file size limit of {limit} bytes; raise it with `ulimit -f`"
            )));
        }
        let file = memfd_create(name, MemfdFlags::CLOEXEC)?;
        ftruncate(&file, len as u64)?;
        Ok(file)
    }

    /// Maps the first `len` bytes of `file`.
    pub fn new(file: impl AsFd, len: usize) -> io::Result<Self> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mmap(ptr::null_mut(), len, protection, flags, file, 0) }?;
        let mapping = Self(Span::new(start.cast(), len));
        // SAFETY: the advice changes no contents. A core dump would otherwise fill in every untouched page.
        unsafe { madvise(start, len, Advice::LinuxDontDump) }?;
        Ok(mapping)
    }

    /// Replaces the mapping with a copy-on-write one of the same `file`, so that writes reach no other process.
    pub(crate) fn make_private(&self, file: impl AsFd) {
        let (start, len) = (self.0.as_ptr().cast(), self.0.len());
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is this value's own mapping, and its contents stay the same.
        unsafe {
            let _ = match mmap(start, len, ProtFlags::READ | ProtFlags::WRITE, flags, file, 0) {
                Ok(_) => madvise(start, len, Advice::LinuxDontDump),
                // Strict overcommit refuses so large a private mapping. A write then faults, and corrupts nothing.
                Err(_) => mprotect(start, len, MprotectFlags::READ),
            };
        }
    }

    /// The mapped bytes.
    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Through libc, where RDMA libraries watch for it to drop their registrations.
        // SAFETY: the range is this value's own mapping.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// Like `Vec::reserve`, for a table that is visited at random. A large one would miss the TLB at each visit.
pub fn reserve_on_huge_pages<T>(table: &mut Vec<T>, additional: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if table.capacity() - table.len() >= additional || size_of_val(&table[..]) < HUGE_PAGE / 2 {
        return table.reserve(additional);
    }
    // The advice counts only for pages that have not been touched.
    let mut larger: Vec<T> = Vec::with_capacity(2 * (table.len() + additional));
    let room = Span::of_mut(larger.spare_capacity_mut());
    let skipped = room.as_ptr().align_offset(HUGE_PAGE).min(room.len());
    let whole_pages = room.part(skipped, (room.len() - skipped) / HUGE_PAGE * HUGE_PAGE);
    // SAFETY: the range is the vector's own, and the advice changes no contents. If it is refused, pages stay small.
    let _ = unsafe { madvise(whole_pages.as_ptr().cast(), whole_pages.len(), Advice::LinuxHugepage) };
    larger.append(table);
    *table = larger;
}
