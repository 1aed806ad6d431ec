//! One-copy access to a peer's memory: by mapping its pool, or by cross-memory attach.

use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, fence};

use bytemuck::{Pod, Zeroable};
use polyrail_link::{Challenge, Direction, Mapping, Span, Ticket, Transfer};

/// What a ticket says.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place {
    in_pool: u64,
    /// An offset in the pool, or else an address.
    start: u64,
}

impl Place {
    pub(crate) fn in_pool(offset: usize) -> Self {
        Self { in_pool: 1, start: offset as u64 }
    }

    pub(crate) fn at(span: Span) -> Self {
        Self { in_pool: 0, start: span.as_ptr().expose_provenance() as u64 }
    }

    #[inline]
    pub(crate) fn is_in_pool(self) -> bool {
        self.in_pool != 0
    }

    pub(crate) fn ticket(self) -> Ticket {
        bytemuck::bytes_of(&self).into()
    }

    #[inline]
    pub(crate) fn from_ticket(ticket: &[u8]) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(ticket).ok()
    }
}

/// A process id, and a way to check it. Some sandboxes report the caller's own id as that of every peer.
#[derive(Clone, Copy)]
pub(crate) struct ProcessIdentity {
    pub(crate) pid: i32,
    /// Random bytes that only the right process holds at `token_address`.
    pub(crate) token: Challenge,
    pub(crate) token_address: usize,
}

impl ProcessIdentity {
    #[cold]
    fn is_genuine(&self) -> bool {
        let mut found = self.token.0.map(|byte| !byte);
        // SAFETY: `found` is writable, and a read changes nothing in the other process.
        let copied = unsafe { copy_across(self.pid, self.token_address, Span::of_mut(&mut found), Direction::Read) };
        copied.is_ok() && found == self.token.0
    }
}

/// One call of cross-memory attach. Returns the number of bytes copied.
///
/// # Safety
///
/// `local` is valid for `direction`. For a write, the process `pid` has exposed as many bytes at `address`.
unsafe fn copy_across(pid: i32, address: usize, local: Span, direction: Direction) -> std::io::Result<usize> {
    let remote = libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: local.len() };
    let local = libc::iovec { iov_base: local.as_ptr().cast(), iov_len: local.len() };
    let call = if direction == Direction::Read { libc::process_vm_readv } else { libc::process_vm_writev };
    // SAFETY: the caller guarantees both ranges.
    usize::try_from(unsafe { call(pid, &local, 1, &remote, 1, 0) }).map_err(|_| std::io::Error::last_os_error())
}

/// A peer's memory.
pub(crate) struct PeerMemory {
    /// Its pool's file, until the pool is first used.
    pool_file: Option<OwnedFd>,
    pool: Option<Mapping>,
    /// `None` where cross-memory attach is off or has been denied.
    process: Option<ProcessIdentity>,
    /// Checked on first use, so that a job which never attaches never makes the system call.
    is_verified: bool,
}

impl PeerMemory {
    pub(crate) fn new(pool_file: OwnedFd, process: Option<ProcessIdentity>) -> Self {
        Self { pool_file: Some(pool_file), pool: None, process, is_verified: false }
    }

    #[inline]
    pub(crate) fn can_attach(&self) -> bool {
        self.process.is_some()
    }

    #[cold]
    fn map_pool(&mut self) -> Option<Span> {
        let file = self.pool_file.take()?;
        let len = rustix::fs::fstat(&file).ok()?.st_size as usize;
        Some(self.pool.insert(Mapping::new(file, len).ok()?).span())
    }

    /// `len` bytes from `offset` on, if the place is in the pool and they lie within it.
    #[inline(always)]
    pub(crate) fn mapped(&mut self, place: Place, offset: usize, len: usize) -> Option<Span> {
        let start = (place.start as usize).checked_add(offset).filter(|_| place.is_in_pool())?;
        let pool = self.pool.as_ref().map(Mapping::span).or_else(|| self.map_pool())?;
        (len <= pool.len().checked_sub(start)?).then(|| pool.part(start, len))
    }

    /// Returns whether all bytes were copied. If not, the rings carry them.
    ///
    /// # Safety
    ///
    /// As for `Link::transfer`. The peer is alive, so that its pid is still its own.
    #[inline(always)]
    pub(crate) unsafe fn copy(&mut self, place: Place, transfer: &Transfer<'_>) -> bool {
        let (start, local) = ((place.start as usize).wrapping_add(transfer.offset), transfer.local);
        if !place.is_in_pool() {
            // SAFETY: the caller's promise.
            return unsafe { self.attach(start, local, transfer.direction) };
        }
        let Some(remote) = self.mapped(place, transfer.offset, local.len()) else { return false };
        let (from, to) = if transfer.direction == Direction::Read { (remote, local) } else { (local, remote) };
        // SAFETY: the remote range is within the mapping and exposed, and the caller vouches for the local one.
        unsafe { to.write(from.bytes()) };
        if transfer.direction == Direction::Write {
            // A finished write is visible, so it must have left the store buffer before this rank's next load.
            fence(Ordering::SeqCst);
        }
        true
    }

    #[inline(never)]
    unsafe fn attach(&mut self, address: usize, local: Span, direction: Direction) -> bool {
        self.process = self.process.filter(|process| self.is_verified || process.is_genuine());
        self.is_verified = true;
        let Some(ProcessIdentity { pid, .. }) = self.process else { return false };
        let ours = local.as_ptr().addr();
        let (from, to) = if direction == Direction::Read { (address, ours) } else { (ours, address) };
        if Span::copies_slowly(from, to, local.len()) {
            return false;
        }
        // SAFETY: the caller vouches for the local range, and the peer has exposed the remote one.
        let copied = unsafe { copy_across(pid, address, local, direction) };
        // As for a write to the pool.
        fence(Ordering::SeqCst);
        // Memory that the kernel cannot pin fails alone. Anything else is a refusal that would come again.
        if copied.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::EFAULT)) {
            self.process = None;
        }
        copied.is_ok_and(|len| len == local.len())
    }
}

#[cfg(test)]
mod tests {
    use polyrail_link::Token;

    use super::*;

    /// Reads a word through a `PeerMemory` that has this process's own id, and expects `peer_token` at the address of
    /// `own_token`.
    fn read_from_own_process(own_token: &Challenge, peer_token: Challenge) -> Option<u64> {
        let token_address = std::ptr::from_ref(own_token).expose_provenance();
        let identity = ProcessIdentity { pid: std::process::id() as i32, token: peer_token, token_address };
        let mut memory = PeerMemory::new(Mapping::anonymous_file("test", 0).unwrap(), Some(identity));
        let (source, mut destination) = ([7u64], [0u64]);
        let local = Span::of_mut(&mut destination);
        let transfer = Transfer { direction: Direction::Read, ticket: &[], offset: 0, local, token: Token(0) };
        // SAFETY: both arrays outlive the call.
        let is_copied = unsafe { memory.copy(Place::at(Span::of(&source)), &transfer) };
        assert_eq!(memory.can_attach(), is_copied);
        is_copied.then_some(destination[0])
    }

    #[test]
    fn process_id_of_another_process_is_never_attached_to() {
        let own_token = Challenge::random().unwrap();
        assert_eq!(read_from_own_process(&own_token, Challenge::random().unwrap()), None);
        assert_eq!(read_from_own_process(&own_token, own_token), Some(7));
    }
}
