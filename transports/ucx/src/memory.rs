//! Exposed memory and the keys to it.
//!
//! A ticket is the exposure's id, its address, and UCX's packed key.

use std::ptr::null_mut;
use std::rc::Rc;

use polyrail_fabric::check_memlock_limit;
use polyrail_link::{Access, Error, Result, Span, Ticket};
use ucx_sys::*;

use crate::library::check;
use crate::logging::without_error_logs;
use crate::worker::Worker;

const TICKET_HEAD: usize = 16;
const LONGEST_TICKET: usize = 512;
/// The unpacked keys that are kept for each peer.
const KEPT_KEYS: usize = 64;
/// The part of the memlock limit that is left for the buffers which UCX registers on demand.
pub(crate) const LIBRARY_RESERVE: usize = 20 << 20;

/// Memory that UCX has mapped.
pub(crate) struct Region {
    ucp: &'static Library,
    context: ucp_context_h,
    pub(crate) handle: ucp_mem_h,
    address: u64,
}

impl Region {
    /// Maps `span`. After an error the caller copies the bytes instead.
    ///
    /// # Safety
    ///
    /// `span` stays valid for `access` until the result is dropped, which happens before `worker` is.
    pub(crate) unsafe fn map(worker: &Worker, span: Span, access: Access) -> Result<Self> {
        check_memlock_limit(span.len() + LIBRARY_RESERVE)?;
        let writable = UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE;
        let fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_PROT;
        let range = ucp_mem_map_params_t {
            field_mask: fields.into(),
            address: span.as_ptr().cast(),
            length: span.len(),
            prot: UCP_MEM_MAP_PROT_LOCAL_READ
                | UCP_MEM_MAP_PROT_REMOTE_READ
                | if access == Access::ReadWrite { writable } else { 0 },
            ..Default::default()
        };
        let Worker { ucp, context, .. } = *worker;
        let mut handle = null_mut();
        // SAFETY: the caller keeps `span` valid until the drop, which unmaps it.
        check("ucp_mem_map", without_error_logs(|| unsafe { ucp.ucp_mem_map(context, &range, &mut handle) }))?;
        Ok(Self { ucp, context, handle, address: span.as_ptr().expose_provenance() as u64 })
    }

    /// What a peer needs to reach the region. No other region of this worker ever has the same `id`.
    pub(crate) fn pack_ticket(&self, id: u64) -> Result<Ticket> {
        let (mut key, mut len) = (null_mut(), 0);
        let mut ticket = Ticket::from_slice(bytemuck::bytes_of(&[id, self.address]));
        // SAFETY: the mapping is alive. The packed key has `len` bytes, which stay until their release.
        unsafe {
            check("ucp_rkey_pack", self.ucp.ucp_rkey_pack(self.context, self.handle, &mut key, &mut len))?;
            ticket.extend_from_slice(Span::new(key.cast(), len).bytes());
            self.ucp.ucp_rkey_buffer_release(key);
        }
        if ticket.len() > LONGEST_TICKET {
            return Err(Error::transport("UCX's key does not fit in a ticket"));
        }
        Ok(ticket)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its context is alive.
        unsafe { self.ucp.ucp_mem_unmap(self.context, self.handle) };
    }
}

/// A peer's ticket, unpacked for our endpoint to it.
pub(crate) struct Key {
    ucp: &'static Library,
    id: u64,
    pub(crate) start: u64,
    pub(crate) handle: ucp_rkey_h,
}

impl Drop for Key {
    fn drop(&mut self) {
        // SAFETY: the key is ours, and each operation that uses it holds it.
        unsafe { self.ucp.ucp_rkey_destroy(self.handle) }
    }
}

/// The keys to one peer's memory, the last used at the end. An id never returns, so a stale key is merely never used.
#[derive(Default)]
pub(crate) struct Keys(Vec<Rc<Key>>);

impl Keys {
    /// # Safety
    ///
    /// `ticket` is a live ticket of the peer that `endpoint` leads to. The keys are dropped before the worker.
    pub(crate) unsafe fn get(&mut self, ucp: &'static Library, endpoint: ucp_ep_h, ticket: &[u8]) -> Result<Rc<Key>> {
        let (head, packed) = ticket.split_at(TICKET_HEAD);
        let [id, start] = bytemuck::pod_read_unaligned(head);
        let key = match self.0.iter().rposition(|key| key.id == id) {
            Some(index) => self.0.remove(index),
            None => {
                let mut handle = null_mut();
                // SAFETY: the caller's promise.
                check("unpacking a key", unsafe {
                    ucp.ucp_ep_rkey_unpack(endpoint, packed.as_ptr().cast(), &mut handle)
                })?;
                Rc::new(Key { ucp, id, start, handle })
            }
        };
        if self.0.len() == KEPT_KEYS {
            self.0.remove(0);
        }
        self.0.push(Rc::clone(&key));
        Ok(key)
    }
}
