//! What UCX calls while it makes progress.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use polyrail_fabric::{Duty, Kind, Peers, decode_label};
use polyrail_link::{Inbox, Span};
use ucx_sys::*;

use crate::library::Request;
use crate::port::{Held, Operation};
use crate::worker::Worker;

/// The id of active messages whose data is a header and its payload.
pub(crate) const MESSAGE: u32 = 0;
/// The id of active messages whose data is a chunk. Their header is that of a rendezvous, and the label.
pub(crate) const CHUNK: u32 = 1;
/// The id of active messages whose data is a brief header and a frame.
pub(crate) const BRIEF: u32 = 2;

/// What the handlers of active messages may use, during one call for progress.
pub(crate) struct Scope<'a> {
    pub(crate) worker: &'a Worker,
    pub(crate) operations: &'a mut Vec<Operation>,
    pub(crate) peers: &'a mut Peers,
    pub(crate) inbox: &'a mut dyn Inbox,
}

/// The argument of every callback.
#[derive(Default)]
pub(crate) struct Mailbox {
    /// A [`Scope`] during progress, and null otherwise.
    scope: Cell<*mut c_void>,
    pub(crate) failures: RefCell<Vec<(ucp_ep_h, ucs_status_t)>>,
}

impl Mailbox {
    /// Lets UCX work. Returns whether anything moved.
    #[inline]
    pub(crate) fn progress(&self, mut scope: Scope<'_>) -> bool {
        let worker = scope.worker;
        self.scope.set((&raw mut scope).cast());
        // SAFETY: the worker is alive, and so is the scope during the call.
        let events = unsafe { worker.ucp.ucp_worker_progress(worker.handle) };
        self.scope.set(std::ptr::null_mut());
        events != 0
    }
}

/// # Safety
///
/// `mailbox` is a [`Mailbox`], and the result is used only within the callback, which UCX never nests.
#[inline]
unsafe fn scope<'a>(mailbox: *mut c_void) -> Option<&'a mut Scope<'a>> {
    // SAFETY: the caller's promise.
    unsafe { (*mailbox.cast::<Mailbox>()).scope.get().cast::<Scope<'a>>().as_mut() }
}

/// # Safety
///
/// `len` bytes are at `start`, which may be null if there are none.
#[inline]
unsafe fn bytes<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { Span::new(start.cast_mut().cast(), len).bytes() } }
}

/// # Safety
///
/// `details` is what UCX gave a handler.
#[inline]
unsafe fn is_rendezvous(details: *const ucp_am_recv_param_t) -> bool {
    // SAFETY: the caller's promise.
    unsafe { (*details).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 }
}

pub(crate) unsafe extern "C" fn on_message<const IS_BRIEF: bool>(
    mailbox: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: UCX passes the argument that the handler was set with, and the data itself unless it is a rendezvous.
    unsafe {
        if let Some(scope) = scope(mailbox).filter(|_| !is_rendezvous(details)) {
            match IS_BRIEF {
                true => _ = scope.peers.receive_brief(bytes(data, len), scope.inbox),
                false => _ = scope.peers.receive(bytes(data, len), scope.inbox),
            }
        }
    }
    UCS_OK
}

pub(crate) unsafe extern "C" fn on_chunk(
    mailbox: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: UCX passes the argument that the handler was set with, and a header of that length.
    let (scope, header, is_rendezvous) = unsafe { (scope(mailbox), bytes(header, header_len), is_rendezvous(details)) };
    // Our chunks always come by rendezvous, where an error goes back to the sender.
    let Some(Scope { worker, operations, peers, inbox }) = scope.filter(|_| is_rendezvous) else { return UCS_OK };
    let Some((peer, Kind::Rendezvous, label)) = peers.receive(header, *inbox) else { return UCS_ERR_REJECTED };
    let Some((label, _)) = decode_label(label).filter(|_| peers.is_welcome(peer)) else { return UCS_ERR_REJECTED };
    let Some((duty, place)) = Duty::for_chunk(*inbox, peer, label, len) else { return UCS_ERR_REJECTED };
    // SAFETY: `data` describes this rendezvous, and the duty keeps the place valid until the request has ended.
    let request = unsafe {
        let into = place.as_ptr().cast();
        Request::new(worker.ucp, worker.ucp.ucp_am_recv_data_nbx(worker.handle, data, into, len, &Default::default()))
    };
    operations.push(Operation::new(peer, request, Held::Landing, Some(duty)));
    UCS_OK
}

pub(crate) unsafe extern "C" fn on_failure(mailbox: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: UCX passes the argument that the endpoint was made with.
    unsafe { &*mailbox.cast::<Mailbox>() }.failures.borrow_mut().push((endpoint, status));
}
