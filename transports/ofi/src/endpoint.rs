//! The library's objects, and the calls that move data.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use libfabric_sys::*;
use polyrail_fabric::check_memlock_limit;
use polyrail_link::{Direction, Error, Result, Span};

use crate::library::{Object, accepted, check, failure, library};
use crate::provider::{Provider, socket_address};
use crate::registry::LIBRARY_RESERVE;
use crate::sever::sever;

const QUEUE_SIZE: usize = 4096;
/// No provider's address is longer.
const LONGEST_ADDRESS: usize = 256;

/// Local memory, with the descriptor of its registration or null.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(crate) span: Span,
    pub(crate) descriptor: *mut c_void,
}

/// What a read of the completion queue found.
pub(crate) enum Completions<'a> {
    Succeeded(&'a [fi_cq_msg_entry]),
    /// The context is null where the operation had none.
    Failed(*mut c_void, Error),
    /// The queue itself has failed, so completions may have been lost.
    Broken(Error),
}

/// One reliable endpoint with one completion queue. The fields close in this order.
pub(crate) struct Endpoint {
    pub(crate) object: Object<fid_ep>,
    queue: Object<fid_cq>,
    table: Object<fid_av>,
    pub(crate) domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    pub(crate) provider: Provider,
    /// Each reachable peer's entry in `table`, by rank.
    addresses: Vec<Option<fi_addr_t>>,
    descriptor: Option<OwnedFd>,
}

impl Endpoint {
    pub(crate) fn open(provider: Provider, ranks: usize) -> Result<Self> {
        let (library, info, none) = (library()?, provider.info(), null_mut());
        let check_reserve = || if provider.is_verbs() { check_memlock_limit(LIBRARY_RESERVE) } else { Ok(()) };
        check_reserve()?;
        // SAFETY: each call gets open objects and valid attributes. Locals and fields drop in reverse order of opening.
        unsafe {
            let fabric = Object::open("fi_fabric", |new| library.fi_fabric((*info).fabric_attr, new, none))?;
            let (domain, table, queue, descriptor, object) = provider.sharing_receives(|| {
                let domain = Object::open("fi_domain", |new| call!(fabric.raw() => ops.domain(info, new, none)))?;
                let mut sizes = fi_av_attr { type_: FI_AV_TABLE, count: ranks, ..Default::default() };
                let table =
                    Object::open("fi_av_open", |new| call!(domain.raw() => ops.av_open(&mut sizes, new, none)))?;

                let open_queue = |wait_obj| {
                    let mut kind =
                        fi_cq_attr { size: QUEUE_SIZE, format: FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
                    Object::open("fi_cq_open", |new| call!(domain.raw() => ops.cq_open(&mut kind, new, none)))
                };
                // Only trying tells whether a provider has a descriptor to sleep on.
                let (queue, descriptor) = match open_queue(FI_WAIT_FD) {
                    Ok(queue) => {
                        let mut raw: c_int = -1;
                        queue.control("FI_GETWAIT", FI_GETWAIT, (&raw mut raw).cast())?;
                        (queue, Some(BorrowedFd::borrow_raw(raw).try_clone_to_owned().map_err(Error::transport)?))
                    }
                    Err(_) => (open_queue(FI_WAIT_NONE)?, None),
                };

                let object = Object::open("fi_endpoint", |new| call!(domain.raw() => ops.endpoint(info, new, none)))?;
                object.bind(&table, 0)?;
                object.bind(&queue, FI_SEND | FI_RECV)?;
                object.control("fi_enable", FI_ENABLE, none)?;
                check_reserve()?;
                Ok((domain, table, queue, descriptor, object))
            })?;
            Ok(Self { object, queue, table, domain, fabric, provider, addresses: vec![None; ranks], descriptor })
        }
    }

    /// What peers pass to [`insert`](Self::insert).
    pub(crate) fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (vec![0; LONGEST_ADDRESS], LONGEST_ADDRESS);
        // SAFETY: the buffer has the stated length.
        check("fi_getname", unsafe { call!(self.object.raw() => cm.getname(address.as_mut_ptr().cast(), &mut len)) })?;
        address.truncate(len);
        Ok(address)
    }

    pub(crate) fn insert(&mut self, peer: usize, address: &[u8]) -> Result<()> {
        // The library takes no length, and reads as much as its format has.
        let mut padded = address.to_vec();
        padded.resize(LONGEST_ADDRESS + 1, 0);
        let mut entry = 0;
        // SAFETY: the buffer holds an address of any format, or a terminated string.
        match unsafe { call!(self.table.raw() => ops.insert(padded.as_ptr().cast(), 1, &mut entry, 0, null_mut())) } {
            1 => self.addresses[peer] = Some(entry),
            0 => return Err(Error::transport(format!("libfabric refused the address of rank {peer}")).with_peer(peer)),
            code => return Err(failure("fi_av_insert", code).with_peer(peer)),
        }
        Ok(())
    }

    pub(crate) fn reaches(&self, peer: usize) -> bool {
        self.addresses[peer].is_some()
    }

    /// Makes the tcp provider fail what is under way with `peer`, and with any other rank at its address.
    pub(crate) fn sever(&self, peer: usize) {
        let (mut theirs, mut len) = ([0; LONGEST_ADDRESS], LONGEST_ADDRESS);
        // SAFETY: the buffer has the stated length.
        let code =
            unsafe { call!(self.table.raw() => ops.lookup(self.entry(peer), theirs.as_mut_ptr().cast(), &mut len)) };
        let ours = self.address().ok().and_then(|ours| socket_address(&ours));
        if let Some((ours, theirs)) = ours.zip(theirs.get(..len).filter(|_| code == 0).and_then(socket_address)) {
            sever(ours, theirs);
        }
    }

    #[inline]
    fn entry(&self, peer: usize) -> fi_addr_t {
        self.addresses[peer].expect("calls come only for peers that the rail reaches")
    }

    /// Sends a copy of `message`, of at most the provider's inject size, with no completion.
    #[inline]
    pub(crate) fn inject(&self, peer: usize, message: &[u8]) -> Result<bool> {
        let (start, len) = (message.as_ptr().cast(), message.len());
        // SAFETY: the library reads the slice during the call only.
        accepted("fi_inject", unsafe { call!(self.object.raw() => msg.inject(start, len, self.entry(peer))) })
    }

    /// # Safety
    ///
    /// If it is accepted, `local` and `context` stay valid until its completion.
    #[inline]
    pub(crate) unsafe fn send(&self, peer: usize, local: Local, context: *mut c_void) -> Result<bool> {
        let (start, len, to) = (local.span.as_ptr().cast(), local.span.len(), self.entry(peer));
        // SAFETY: the caller's promise.
        accepted("fi_send", unsafe { call!(self.object.raw() => msg.send(start, len, local.descriptor, to, context)) })
    }

    /// # Safety
    ///
    /// As for [`send`](Self::send).
    #[inline]
    pub(crate) unsafe fn receive(&self, local: Local, context: *mut c_void) -> Result<bool> {
        let (start, len, anyone) = (local.span.as_ptr().cast(), local.span.len(), fi_addr_t::MAX);
        // SAFETY: the caller's promise.
        let code = unsafe { call!(self.object.raw() => msg.recv(start, len, local.descriptor, anyone, context)) };
        accepted("fi_recv", code)
    }

    /// Reads or writes a peer's memory. A write completes once it is visible there.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send), and `remote` is registered at the peer.
    pub(crate) unsafe fn access(
        &self,
        peer: usize,
        direction: Direction,
        mut local: Local,
        remote: fi_rma_iov,
        context: *mut c_void,
    ) -> Result<bool> {
        let piece = iovec { iov_base: local.span.as_ptr().cast(), iov_len: local.span.len() };
        let request = fi_msg_rma {
            msg_iov: &piece,
            desc: &mut local.descriptor,
            iov_count: 1,
            addr: self.entry(peer),
            rma_iov: &remote,
            rma_iov_count: 1,
            context,
            data: 0,
        };
        let (object, delivered) = (self.object.raw(), FI_COMPLETION | FI_DELIVERY_COMPLETE);
        // SAFETY: the caller's promise. Without FI_ASYNC_IOV the library reads `request` during the call only.
        unsafe {
            match direction {
                Direction::Read => accepted("fi_readmsg", call!(object => rma.readmsg(&request, FI_COMPLETION))),
                Direction::Write => accepted("fi_writemsg", call!(object => rma.writemsg(&request, delivered))),
            }
        }
    }

    /// Lets the library work, and takes what has completed.
    #[inline]
    pub(crate) fn completions<'a>(&self, room: &'a mut [fi_cq_msg_entry]) -> Completions<'a> {
        // SAFETY: the queue has this format, and `room` this length.
        let count = unsafe { call!(self.queue.raw() => ops.read(room.as_mut_ptr().cast(), room.len())) };
        if count == -(FI_EAVAIL as isize) {
            let mut entry = fi_cq_err_entry::default();
            // SAFETY: the library fills only the fields of the interface version that we asked for.
            if unsafe { call!(self.queue.raw() => ops.readerr(&mut entry, 0)) } > 0 {
                return Completions::Failed(entry.op_context, failure("an operation", entry.err));
            }
        } else if count < 0 && ![FI_EAGAIN, FI_EINTR].contains(&(count.unsigned_abs() as u64)) {
            return Completions::Broken(failure("fi_cq_read", count as c_int));
        }
        Completions::Succeeded(&room[..count.max(0) as usize])
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }

    /// Prepares the descriptor for a sleep. Returns false if the library has work.
    pub(crate) fn arm(&self) -> bool {
        // SAFETY: the queue belongs to this fabric.
        unsafe { call!(self.fabric.raw() => ops.trywait(&mut self.queue.fid(), 1)) == 0 }
    }
}
