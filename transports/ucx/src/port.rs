//! Endpoints, and the operations under way on them.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use polyrail_fabric::{Brief, Carrier, Duty, Header, Peers, check_memlock_limit, encode_label};
use polyrail_link::signals::with_signals_blocked;
use polyrail_link::{Access, Direction, Inbox, Label, Result, Span, Started, Transfer};
use rustc_hash::FxHashMap;
use ucx_sys::*;

use crate::callbacks::{BRIEF, CHUNK, MESSAGE, Mailbox, Scope, on_chunk, on_failure, on_message};
use crate::library::{Request, check, failure, get_version};
use crate::logging::without_error_logs;
use crate::memory::{Key, Keys, LIBRARY_RESERVE, Region};
use crate::options::{PROTOCOLS_V2, ZERO_COPY_THRESHOLD};
use crate::worker::Worker;

/// How long a closing rail lets UCX cancel its requests before it destroys the worker.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// What an operation keeps alive.
pub(crate) enum Held {
    /// A message, or the header of a chunk.
    Message(Vec<u8>),
    Landing,
    Access {
        _key: Rc<Key>,
        /// The mapping of the local buffer.
        region: Option<Region>,
    },
    /// Nothing: an endpoint is closing.
    Closing,
}

pub(crate) struct Operation {
    peer: usize,
    request: Request,
    /// For a put, the flush that follows it.
    flush: Request,
    held: Held,
    duty: Option<Duty>,
}

impl Operation {
    pub(crate) fn new(peer: usize, request: Request, held: Held, duty: Option<Duty>) -> Self {
        Self { peer, request, flush: Request::Ended(UCS_OK), held, duty }
    }

    /// How it ended, if it has. Errors are negative.
    fn status(&self) -> Option<ucs_status_t> {
        Some(self.request.status()?.min(self.flush.status()?))
    }
}

struct Remote {
    address: Vec<u8>,
    /// Null until it is needed, and once it has been closed.
    endpoint: ucp_ep_h,
    /// Whether the endpoint has been closed, or could not be created.
    is_closed: bool,
    keys: Keys,
}

/// A worker with all that its operations hold.
pub(crate) struct Port {
    operations: Vec<Operation>,
    remotes: Vec<Remote>,
    pub(crate) exposures: FxHashMap<u64, Region>,
    /// Where the next message is put together.
    draft: Vec<u8>,
    spare_drafts: Vec<Vec<u8>>,
    /// Whether frames go with a brief header.
    pub(crate) sends_briefs: bool,
    pub(crate) worker: Worker,
    /// The headers of requests that never ended, which go after the worker.
    orphans: Vec<Held>,
    /// Last, since the worker points to it.
    mailbox: Rc<Mailbox>,
}

// SAFETY: in the serialised mode any one thread at a time may use the worker, and no `Rc` leaves the port.
unsafe impl Send for Port {}

fn with_flags(flags: u32) -> ucp_request_param_t {
    ucp_request_param_t { op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS, flags, ..Default::default() }
}

impl Port {
    /// A brief header has no proof, so only a worker that no stranger can reach `takes_briefs`.
    pub(crate) fn new(worker: Worker, takes_briefs: bool) -> Result<Self> {
        let port = Self {
            operations: Vec::new(),
            remotes: Vec::new(),
            exposures: FxHashMap::default(),
            draft: Vec::new(),
            spare_drafts: Vec::new(),
            sends_briefs: false,
            worker,
            orphans: Vec::new(),
            mailbox: Rc::default(),
        };
        // SAFETY: the mailbox outlives the worker.
        unsafe {
            port.worker.on_message(MESSAGE, Some(on_message::<false>), port.mailbox())?;
            port.worker.on_message(CHUNK, Some(on_chunk), port.mailbox())?;
            if takes_briefs {
                port.worker.on_message(BRIEF, Some(on_message::<true>), port.mailbox())?;
            }
        }
        Ok(port)
    }

    fn mailbox(&self) -> *mut c_void {
        Rc::as_ptr(&self.mailbox).cast_mut().cast()
    }

    /// Takes the address of each rank's worker.
    pub(crate) fn introduce(&mut self, addresses: impl Iterator<Item = Vec<u8>>) {
        let remote = |address| Remote { address, endpoint: null_mut(), is_closed: false, keys: Keys::default() };
        self.remotes = addresses.map(remote).collect();
    }

    /// The endpoint to `peer`, which has not gone.
    #[inline]
    pub(crate) fn endpoint(&mut self, peer: usize) -> Result<ucp_ep_h> {
        let endpoint = self.remotes[peer].endpoint;
        if endpoint.is_null() { self.dial(peer) } else { Ok(endpoint) }
    }

    #[cold]
    fn dial(&mut self, peer: usize) -> Result<ucp_ep_h> {
        if self.remotes[peer].is_closed {
            return Err(failure("connecting", UCS_ERR_NOT_CONNECTED));
        }
        let fields =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let target = ucp_ep_params_t {
            field_mask: fields.into(),
            address: self.remotes[peer].address.as_ptr().cast(),
            // In the other mode a peer's death aborts this process, or hangs it.
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t { cb: Some(on_failure), arg: self.mailbox() },
            ..Default::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the address is a worker's, and the mailbox outlives ours.
        let create = || unsafe { self.worker.ucp.ucp_ep_create(self.worker.handle, &target, &mut endpoint) };
        // UCX starts its event thread when a transport first needs it.
        check("connecting", with_signals_blocked(create)).inspect_err(|_| self.remotes[peer].is_closed = true)?;
        self.remotes[peer].endpoint = endpoint;
        Ok(endpoint)
    }

    /// Closes the endpoint to `peer`, which cancels all that is under way on it.
    fn hang_up(&mut self, peer: usize) {
        let (ucp, remote) = (self.worker.ucp, &mut self.remotes[peer]);
        (remote.keys, remote.is_closed) = (Keys::default(), true);
        let endpoint = std::mem::replace(&mut remote.endpoint, null_mut());
        if !endpoint.is_null() {
            // SAFETY: the endpoint is open, and its handle is forgotten.
            let request =
                unsafe { Request::new(ucp, ucp.ucp_ep_close_nbx(endpoint, &with_flags(UCP_EP_CLOSE_FLAG_FORCE))) };
            self.operations.push(Operation::new(peer, request, Held::Closing, None));
        }
    }

    /// Sends a chunk by UCX's rendezvous, which moves it straight to its place.
    ///
    /// # Safety
    ///
    /// `body` is readable during the call and, if the result is pending, until `duty` is settled.
    pub(crate) unsafe fn offer(
        &mut self,
        peer: usize,
        header: Header,
        label: Label,
        body: Span,
        duty: Duty,
    ) -> Result<Started> {
        let (ucp, endpoint) = (self.worker.ucp, self.endpoint(peer)?);
        self.draft.clear();
        self.draft.extend_from_slice(header.bytes());
        self.draft.extend_from_slice(&encode_label(label));
        let (head, data, how) = (self.draft.as_ptr().cast(), body.as_ptr().cast(), with_flags(UCP_AM_SEND_FLAG_RNDV));
        // SAFETY: the caller's promise. If the send does not end at once, its operation takes the draft.
        let request = unsafe {
            Request::new(ucp, ucp.ucp_am_send_nbx(endpoint, CHUNK, head, self.draft.len(), data, body.len(), &how))
        };
        self.keep_draft(peer, request, Some(duty))
    }

    /// Leaves the draft to the send that has just begun, unless that is over.
    #[inline]
    fn keep_draft(&mut self, peer: usize, request: Request, duty: Option<Duty>) -> Result<Started> {
        if let Request::Ended(status) = request {
            return check("a send", status).map(|()| Started::Done);
        }
        let draft = std::mem::replace(&mut self.draft, self.spare_drafts.pop().unwrap_or_default());
        self.operations.push(Operation::new(peer, request, Held::Message(draft), duty));
        Ok(Started::Pending)
    }

    /// Starts a get or put. After an error UCX holds nothing, and the caller copies the bytes instead.
    ///
    /// # Safety
    ///
    /// As for [`Link::transfer`](polyrail_link::Link::transfer).
    pub(crate) unsafe fn transfer(&mut self, peer: usize, transfer: Transfer<'_>, duty: Duty) -> Result<()> {
        let (ucp, endpoint) = (self.worker.ucp, self.endpoint(peer)?);
        let (local, len, is_get) =
            (transfer.local.as_ptr().cast(), transfer.local.len(), transfer.direction == Direction::Read);
        // The newer protocols may register the buffer after the call, when a failure could not be told from the peer's.
        // The older ones ignore the handle and fail at once, but leak a request, as for each read-only put.
        let needs_region = len >= ZERO_COPY_THRESHOLD && (!is_get || get_version(ucp) >= PROTOCOLS_V2);
        let access = if is_get { Access::ReadWrite } else { Access::ReadOnly };
        // SAFETY: the caller keeps the ticket live and the local span valid until `duty` is settled. The operation
        // holds the key and the region, and drops them before that.
        unsafe {
            let region = needs_region.then(|| Region::map(&self.worker, transfer.local, access)).transpose()?;
            let mut options = ucp_request_param_t::default();
            if let Some(region) = &region {
                (options.op_attr_mask, options.memh) = (UCP_OP_ATTR_FIELD_MEMH, region.handle);
            } else if len >= ZERO_COPY_THRESHOLD {
                check_memlock_limit(len + LIBRARY_RESERVE)?;
            }
            let key = self.remotes[peer].keys.get(ucp, endpoint, transfer.ticket)?;
            let remote = key.start + transfer.offset as u64;
            let request = Request::new(
                ucp,
                without_error_logs(|| match is_get {
                    true => ucp.ucp_get_nbx(endpoint, local, len, remote, key.handle, &options),
                    false => ucp.ucp_put_nbx(endpoint, local, len, remote, key.handle, &options),
                }),
            );
            if let Request::Ended(status) = request {
                check("a get or put", status)?;
            }
            // A put ends when its source is free. Only a flush says that it has landed.
            let flush = if is_get { null_mut() } else { ucp.ucp_ep_flush_nbx(endpoint, &Default::default()) };
            let (flush, held) = (Request::new(ucp, flush), Held::Access { _key: key, region });
            self.operations.push(Operation { peer, request, flush, held, duty: Some(duty) });
        }
        Ok(())
    }

    /// Whether any operation is under way.
    pub(crate) fn is_busy(&self) -> bool {
        !self.operations.is_empty()
    }

    /// Reports the operations that have ended. Returns whether there were any.
    fn reap(&mut self, peers: &mut Peers, inbox: &mut dyn Inbox) -> bool {
        let before = self.operations.len();
        for operation in self.operations.extract_if(.., |operation| operation.status().is_some()) {
            let outcome = operation.status().map_or(Ok(()), |status| check("an operation", status));
            match operation.held {
                Held::Message(draft) => self.spare_drafts.push(draft),
                // A mapping ends before the engine can free its memory.
                held => drop(held),
            }
            match (operation.duty, outcome) {
                (Some(duty), outcome) => peers.settle(operation.peer, duty, outcome, inbox),
                (None, Err(cause)) => peers.lose(operation.peer, cause),
                (None, Ok(())) => {}
            }
        }
        self.operations.len() != before
    }

    #[cold]
    fn note_failures(&mut self, peers: &mut Peers) {
        for (endpoint, status) in self.mailbox.failures.take() {
            if let Some(peer) = self.remotes.iter().position(|remote| remote.endpoint == endpoint) {
                peers.lose(peer, failure("the connection", status));
            }
        }
    }

    /// Ends all of the library's access to memory. Returns whether that is certain.
    pub(crate) fn close(&mut self) -> bool {
        if self.worker.handle.is_null() {
            return true;
        }
        // A peer on this host copies by itself, whatever we close.
        let is_reachable = !self.exposures.is_empty() || self.operations.iter().any(|it| it.duty.is_some());
        (0..self.remotes.len()).for_each(|peer| self.hang_up(peer));
        let start = Instant::now();
        while self.is_busy() && start.elapsed() < CLOSING_TIME {
            // SAFETY: the worker is alive. Without a scope the handlers drop what arrives.
            unsafe { self.worker.ucp.ucp_worker_progress(self.worker.handle) };
            self.operations.retain(|operation| operation.status().is_none());
        }
        // Requests and keys go before the worker, and the memory and mappings that they may still use go after it.
        let memory: Vec<_> = self.operations.drain(..).map(|it| (it.held.into_memory(), it.duty)).collect();
        self.worker.stop();
        drop(memory);
        self.exposures.clear();
        !is_reachable
    }
}

impl Held {
    fn into_memory(self) -> (Vec<u8>, Option<Region>) {
        match self {
            Self::Message(buffer) => (buffer, None),
            Self::Access { region, .. } => (Vec::new(), region),
            Self::Landing | Self::Closing => (Vec::new(), None),
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.close();
    }
}

impl Carrier for Port {
    #[inline]
    fn carry(&mut self, peer: usize, header: Header, head: &[u8], body: &[u8]) -> Result<bool> {
        let (ucp, endpoint) = (self.worker.ucp, self.endpoint(peer)?);
        self.draft.clear();
        let brief = Brief::of(header).filter(|_| self.sends_briefs);
        match brief {
            Some(brief) => self.draft.extend_from_slice(bytemuck::bytes_of(&brief)),
            None => self.draft.extend_from_slice(header.bytes()),
        }
        let id = if brief.is_some() { BRIEF } else { MESSAGE };
        self.draft.extend_from_slice(head);
        self.draft.extend_from_slice(body);
        let (data, len, how) = (self.draft.as_ptr().cast(), self.draft.len(), with_flags(UCP_AM_SEND_FLAG_EAGER));
        // SAFETY: if the send does not end at once, its operation takes the draft.
        let request = unsafe { Request::new(ucp, ucp.ucp_am_send_nbx(endpoint, id, null(), 0, data, len, &how)) };
        self.keep_draft(peer, request, None).map(|_| true)
    }

    #[inline]
    fn progress(&mut self, peers: &mut Peers, inbox: &mut dyn Inbox) -> bool {
        let moved =
            self.mailbox.progress(Scope { worker: &self.worker, operations: &mut self.operations, peers, inbox });
        if !self.mailbox.failures.borrow().is_empty() {
            self.note_failures(peers);
        }
        (self.is_busy() && self.reap(peers, inbox)) || moved
    }

    fn is_sending_to(&self, peer: usize) -> bool {
        self.operations.iter().any(|operation| {
            operation.peer == peer && operation.duty.is_none() && matches!(operation.held, Held::Message(_))
        })
    }

    fn is_accessing(&self, peer: usize) -> bool {
        self.operations.iter().any(|operation| operation.peer == peer && matches!(operation.held, Held::Access { .. }))
    }

    /// Only a device accesses exposed memory, and it checks the key of each packet.
    fn needs_quiescence(&self) -> bool {
        false
    }

    fn cancel(&mut self, peer: usize, _is_cut_off: bool) {
        self.hang_up(peer);
    }

    /// On shared memory UCX may never end a rendezvous with a peer that has gone. Only a message from that peer could
    /// resume it, and none can follow once the peer has closed. A device always ends its gets and puts.
    fn release(&mut self, peer: usize, peers: &mut Peers, inbox: &mut dyn Inbox) {
        let has_closed = peers.has_closed(peer);
        let is_stuck = |it: &mut Operation| has_closed && it.peer == peer && !matches!(it.held, Held::Access { .. });
        for operation in self.operations.extract_if(.., is_stuck) {
            self.orphans.push(operation.held);
            if let Some(duty) = operation.duty {
                peers.settle(peer, duty, Err(failure("an operation", UCS_ERR_CANCELED)), inbox);
            }
        }
    }
}
