//! Memory that an RDMA device cannot register, and registrations that must not outlive their memory.

use std::fs;
use std::ops::{Deref, DerefMut};

use polyrail::{Comm, ExposeOptions, Result};

use crate::case::{Case, case};
use crate::start::Start;
use crate::support::{LARGE, assert_pattern, pattern, ring, share_key};

pub(crate) fn cases() -> Vec<Case> {
    const NOT_PINNED: &str = "the transport pins no memory";
    vec![
        case!(read_only_memory_is_sent_put_and_exposed),
        case!(remapped_buffer_uses_its_new_pages),
        case!(closed_region_is_not_pinned).ranks(2).once().on_processes().skip_if(pins_nothing, NOT_PINNED),
        case!(starting data_moves_at_the_memlock_limit).ranks(2).on_processes().skip_if(pins_nothing, NOT_PINNED),
    ]
}

fn pins_nothing(_: &Comm) -> bool {
    read_pinned_bytes() == 0
}

fn read_pinned_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmPin:")?.split_whitespace().next()?.parse().ok());
    kibibytes.unwrap_or(0usize) << 10
}

/// [`LARGE`] bytes that are mapped by raw system calls, which no library's hooks in libc can observe.
struct RawMapping(*mut u8);

impl RawMapping {
    fn new() -> Self {
        // SAFETY: without `MAP_FIXED` the kernel replaces no existing mapping.
        Self(unsafe { Self::map_pages(std::ptr::null_mut(), 0) })
    }

    /// # Safety
    ///
    /// With `MAP_FIXED` in `flags`, nothing refers to the pages at `address`.
    unsafe fn map_pages(address: *mut u8, flags: libc::c_int) -> *mut u8 {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let [protection, flags, descriptor, offset] = [protection, flags, -1, 0].map(libc::c_long::from);
        // SAFETY: the caller guarantees that any pages which are replaced are unused.
        let start = unsafe { libc::syscall(libc::SYS_mmap, address, LARGE, protection, flags, descriptor, offset) };
        assert_ne!(start, -1, "mmap failed");
        std::ptr::with_exposed_provenance_mut(start as usize)
    }

    fn replace_pages(&mut self) {
        // SAFETY: the exclusive borrow rules out any reference to the old pages.
        unsafe { Self::map_pages(self.0, libc::MAP_FIXED) };
    }

    /// The mapping is never unmapped, since a region needs a `'static` buffer.
    fn leak_read_only(self) -> &'static [u8] {
        let start = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the range is this value's mapping, which nothing writes or unmaps from now on.
        unsafe {
            assert_eq!(libc::mprotect(start.cast(), LARGE, libc::PROT_READ), 0);
            std::slice::from_raw_parts(start, LARGE)
        }
    }
}

impl Deref for RawMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `LARGE` readable bytes are mapped until the drop.
        unsafe { std::slice::from_raw_parts(self.0, LARGE) }
    }
}

impl DerefMut for RawMapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `LARGE` writable bytes are mapped until the drop, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.0, LARGE) }
    }
}

impl Drop for RawMapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's mapping.
        unsafe { libc::syscall(libc::SYS_munmap, self.0, LARGE) };
    }
}

/// Moves `data`, which is equal on all ranks, to a neighbour as a message, by a put and by a get.
fn send_put_and_get(world: &Comm, data: &'static [u8]) -> Result<()> {
    let (next, previous) = ring(world);
    let mut received = vec![0u8; data.len()];
    world.send_recv(world.to(next), data, world.from(previous), &mut received)?;
    assert!(received == data, "a message of {} bytes is corrupt", data.len());

    let target = world.expose(vec![0u8; data.len()])?;
    world.put_from(&share_key(world, previous, next, target.key())?, 0, data)?;
    world.barrier()?;
    assert!(target.close().wait()?.0 == data, "a put of {} bytes is corrupt", data.len());

    let source = world.expose_read_only(data, ExposeOptions::new())?;
    received.fill(0);
    world.get_into(&share_key(world, previous, next, source.key())?, 0, &mut received)?;
    assert!(received == data, "a get of {} bytes is corrupt", data.len());
    world.barrier()?;
    Ok(source.close().wait().map(drop)?)
}

fn read_only_memory_is_sent_put_and_exposed(world: &Comm) -> Result<()> {
    static TABLE: [u8; 70_000] = [0x5a; 70_000];
    let mut mapping = RawMapping::new();
    mapping.copy_from_slice(pattern(1, LARGE));
    [&TABLE[..20_000], &TABLE, mapping.leak_read_only()].into_iter().try_for_each(|data| send_put_and_get(world, data))
}

fn remapped_buffer_uses_its_new_pages(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let (mut source, mut destination) = (RawMapping::new(), RawMapping::new());
    for seed in 0..3 {
        source.copy_from_slice(pattern(seed, LARGE));
        world.send_recv(world.to(next), &source[..], world.from(previous), &mut destination[..])?;
        assert_pattern(&destination, seed, LARGE);

        let region = world.expose(pattern(seed + 3, LARGE).to_vec())?;
        world.get_into(&share_key(world, previous, next, region.key())?, 0, &mut destination[..])?;
        assert_pattern(&destination, seed + 3, LARGE);
        world.barrier()?;
        source.replace_pages();
        destination.replace_pages();
    }
    Ok(())
}

fn closed_region_is_not_pinned(world: &Comm) -> Result<()> {
    /// More than the library's own buffers can grow by during one get.
    const REGION_LEN: usize = 32 << 20;
    let (next, previous) = ring(world);
    send_put_and_get(world, pattern(1, LARGE))?;
    let pinned_before = read_pinned_bytes();
    let region = world.expose(vec![0u8; REGION_LEN])?;
    world.get_into(&share_key(world, previous, next, region.key())?, 0, &mut vec![0u8; LARGE])?;
    world.barrier()?;
    // Freeing the buffer would evict it from a registration cache.
    let _buffer = region.close().wait()?;
    let growth = read_pinned_bytes().saturating_sub(pinned_before);
    assert!(growth < REGION_LEN, "{growth} more bytes are pinned after the region has closed");
    Ok(())
}

/// Sets the soft `RLIMIT_MEMLOCK` until it is dropped.
struct MemlockLimit(libc::rlimit);

impl MemlockLimit {
    fn set(bytes: usize) -> Self {
        let mut original = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls get a valid `rlimit`.
        unsafe {
            assert_eq!(libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut original), 0);
            let lowered = libc::rlimit { rlim_cur: original.rlim_cur.min(bytes as _), ..original };
            assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &lowered), 0);
        }
        Self(original)
    }
}

impl Drop for MemlockLimit {
    fn drop(&mut self) {
        // SAFETY: the call gets a valid `rlimit`.
        unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &self.0) };
    }
}

/// Registration fails on the even ranks, on the odd ranks, and then on all.
fn data_moves_at_the_memlock_limit(start: &Start) -> Result<()> {
    let job = start.job()?;
    let world = job.world();
    // The library registers its own buffers as it first needs them.
    [20_000, LARGE].into_iter().try_for_each(|len| send_put_and_get(&world, pattern(0, len)))?;
    for (round, limited) in [[true, false], [false, true], [true, true]].into_iter().enumerate() {
        let _limit = limited[world.rank() % 2].then(|| MemlockLimit::set(read_pinned_bytes() / 2));
        send_put_and_get(&world, pattern(round + 1, LARGE).to_vec().leak())?;
    }
    job.shutdown()
}
