//! Messages and completions on one endpoint.

use std::collections::VecDeque;
use std::sync::Arc;

use libfabric_sys::{FI_MR_ENDPOINT, fi_cq_msg_entry};
use polyrail_fabric::{Carrier, Header, Kind, Peers};
use polyrail_link::{Error, Inbox, Pool, Result, Span};
use slab::Slab;

use crate::bulk::{Access, Fetch, Loan};
use crate::cache::disable_cache;
use crate::endpoint::{Completions, Endpoint, Local};
use crate::provider::Provider;
use crate::registry::{Region, Registry};
use crate::slots::{Operations, Slots};

/// The receives that stay posted, for all peers together.
const RECEIVES: usize = 64;
/// The completions that one poll takes.
const BATCH: usize = 16;
/// The largest message that the rxm and tcp providers send in one piece.
pub(crate) const EAGER_SIZE: usize = 16 << 10;

pub(crate) enum Operation {
    Receive(Local),
    Send(usize, Local),
    Access(Access),
}

/// An endpoint with all that its operations hold.
pub(crate) struct Port {
    pub(crate) operations: Operations<Operation>,
    /// Chunks of ours that peers have yet to read.
    pub(crate) loans: Slab<Loan>,
    /// Peers' chunks that the library had no room to read.
    pub(crate) fetches: VecDeque<Fetch>,
    /// The peer and loan of each receipt that has yet to be sent.
    pub(crate) receipts: VecDeque<(usize, u64)>,
    pub(crate) exposures: Slab<Region>,
    /// Receives that are not posted.
    spent: Vec<Local>,
    inject_size: usize,
    pub(crate) slots: Slots,
    pub(crate) registry: Registry,
    /// Last, so that it outlives the registrations.
    pub(crate) endpoint: Endpoint,
}

// SAFETY: under FI_THREAD_DOMAIN any one thread at a time may use the objects, and no `Rc` leaves the port.
unsafe impl Send for Port {}

impl Port {
    pub(crate) fn open(provider: Provider, ranks: usize, pool: &Arc<Pool>) -> Result<Self> {
        let cache_error = provider.is_rdma().then(|| disable_cache(&provider).err()).flatten();
        if let Some(cause) = &cache_error {
            polyrail_link::log!(
                WARN,
                %cause,
                "libfabric's registration cache cannot be disabled, so all data is copied; see FI_MR_CACHE_MONITOR"
            );
        }
        let endpoint = Endpoint::open(provider, ranks)?;
        let mut port = Self {
            operations: Operations::new(),
            loans: Slab::new(),
            fetches: VecDeque::new(),
            receipts: VecDeque::new(),
            exposures: Slab::new(),
            spent: Vec::new(),
            inject_size: endpoint.provider.inject_size(),
            slots: Slots::new(EAGER_SIZE),
            registry: Registry::new(pool, cache_error.is_some()),
            endpoint,
        };
        for _ in 0..RECEIVES {
            port.spent.push(port.slots.take(&port.endpoint, &mut port.registry)?);
        }
        // Sends can then proceed even if no more memory can be registered.
        let send_slot = port.slots.take(&port.endpoint, &mut port.registry)?;
        port.slots.give_back(send_slot);
        port.post_receives()?;
        Ok(port)
    }

    /// The most that may follow a header.
    pub(crate) fn largest_payload(&self) -> usize {
        // The shm provider answers larger sends in order, so one to a dead peer would hold up those to all others.
        let limit = if self.endpoint.provider.is_shm() { self.inject_size.min(EAGER_SIZE) } else { EAGER_SIZE };
        limit - Header::LEN
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(&slot) = self.spent.last() {
            // SAFETY: the slot and the context stay in `operations` until the completion.
            if !unsafe { self.endpoint.receive(slot, self.operations.next_context()) }? {
                break;
            }
            self.operations.pending.insert(Operation::Receive(slot));
            self.spent.pop();
        }
        Ok(())
    }

    /// Whether anything waits for room in the library, which no descriptor signals.
    pub(crate) fn is_held_up(&mut self) -> bool {
        self.post_receives().is_err() || !self.spent.is_empty() || !self.fetches.is_empty() || !self.receipts.is_empty()
    }

    /// The sends, reads and writes that the library holds.
    pub(crate) fn under_way(&self) -> usize {
        self.operations.pending.len() + self.spent.len() - RECEIVES
    }

    fn complete(&mut self, operation: Operation, outcome: Result<usize>, peers: &mut Peers, inbox: &mut dyn Inbox) {
        match operation {
            Operation::Receive(slot) => {
                self.spent.push(slot);
                // A receive fails when its sender dies or is a stranger, and the completion does not say who that is.
                // A live sender finds out that its message was not acknowledged.
                let Ok(len) = outcome else { return };
                // SAFETY: the library is done with the slot, and it is posted again only after this call.
                match peers.receive(unsafe { slot.span.part(0, len).bytes() }, inbox) {
                    Some((peer, Kind::Offer, offer)) => self.take_offer(peer, offer, peers, inbox),
                    Some((peer, _, receipt)) => self.take_receipt(peer, receipt, peers, inbox),
                    None => {}
                }
            }
            Operation::Send(peer, slot) => {
                self.slots.give_back(slot);
                if let Err(cause) = outcome {
                    peers.lose(peer, cause);
                }
            }
            Operation::Access(access) => self.finish_access(access, outcome.map(drop), peers, inbox),
        }
    }

    /// Ends all of the library's access to memory. Returns whether that is certain.
    pub(crate) fn close(&mut self) -> bool {
        // On shm a peer copies by itself, whatever we close.
        let is_reachable = self.endpoint.provider.is_shm()
            && !(self.loans.is_empty() && self.exposures.is_empty() && self.accesses().next().is_none());
        if self.endpoint.provider.demands(FI_MR_ENDPOINT) {
            // A provider may refuse to close an endpoint that regions are bound to. Their memory stays until it has.
            self.accesses().for_each(Access::drop_keys);
            self.loans.clear();
            self.exposures.clear();
            self.slots.unregister();
            self.registry.clear();
        }
        let is_closed = self.endpoint.object.close();
        if !is_closed {
            std::mem::forget(std::mem::replace(&mut self.operations, Operations::new()));
            self.slots.leak();
        } else if is_reachable {
            // A duty may own the buffer that a peer copies into.
            self.accesses().for_each(Access::leak_duty);
        }
        is_closed && !is_reachable
    }

    /// The library has failed in a way that concerns every peer.
    #[cold]
    fn lose_all_peers(&self, peers: &mut Peers, cause: &Error) {
        (0..peers.size()).filter(|&peer| self.endpoint.reaches(peer)).for_each(|peer| peers.lose(peer, cause));
    }

    pub(crate) fn accesses(&mut self) -> impl Iterator<Item = &mut Access> {
        self.operations.pending.iter_mut().filter_map(|(_, operation)| match operation {
            Operation::Access(access) => Some(access),
            _ => None,
        })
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
        // If no more buffers can be registered, a send that completes frees one.
        let Ok(slot) = self.slots.take(&self.endpoint, &mut self.registry) else { return Ok(false) };
        let message: Span = slot.span.part(0, Header::LEN + head.len() + body.len());
        // SAFETY: the slot is ours alone, and the parts fill the message.
        let bytes = unsafe {
            message.write(header.bytes());
            message.part(Header::LEN, head.len()).write(head);
            message.part(Header::LEN + head.len(), body.len()).write(body);
            message.bytes()
        };
        // These two are sent for what their completions tell.
        if bytes.len() <= self.inject_size && !matches!(header.kind(), Some(Kind::Probe | Kind::Farewell)) {
            self.slots.give_back(slot);
            return self.endpoint.inject(peer, bytes);
        }
        // SAFETY: the slot and the context stay in `operations` until the completion.
        let sent = unsafe { self.endpoint.send(peer, Local { span: message, ..slot }, self.operations.next_context()) };
        match sent {
            Ok(true) => _ = self.operations.pending.insert(Operation::Send(peer, slot)),
            _ => self.slots.give_back(slot),
        }
        sent
    }

    fn progress(&mut self, peers: &mut Peers, inbox: &mut dyn Inbox) -> bool {
        // Posted now rather than on completion, which keeps it off the path from a message to its reply.
        if let Err(cause) = self.post_receives() {
            self.lose_all_peers(peers, &cause);
        }
        let mut room = [fi_cq_msg_entry::default(); BATCH];
        let mut complete = |port: &mut Self, context, outcome| {
            // SAFETY: the library hands back the contexts that it was given.
            if let Some(operation) = unsafe { port.operations.complete(context) } {
                port.complete(operation, outcome, peers, inbox);
            }
        };
        let moved = match self.endpoint.completions(&mut room) {
            Completions::Succeeded(entries) => {
                entries.iter().for_each(|entry| complete(self, entry.op_context, Ok(entry.len)));
                !entries.is_empty()
            }
            Completions::Failed(context, cause) => {
                complete(self, context, Err(cause));
                true
            }
            Completions::Broken(cause) => {
                self.lose_all_peers(peers, &cause);
                false
            }
        };
        self.resume_bulk(peers, inbox) || moved
    }

    fn is_sending_to(&self, peer: usize) -> bool {
        self.operations.pending.iter().any(|(_, operation)| matches!(operation, Operation::Send(to, _) if *to == peer))
    }

    fn is_accessing(&self, peer: usize) -> bool {
        self.operations.pending.iter().any(|(_, it)| matches!(it, Operation::Access(access) if access.peer == peer))
    }

    /// A software provider checks a write's key only when it begins, and a device for each packet. shm gets no writes.
    fn needs_quiescence(&self) -> bool {
        !(self.exposures.is_empty() || self.endpoint.provider.is_rdma() || self.endpoint.provider.is_shm())
    }

    fn cancel(&mut self, peer: usize, is_cut_off: bool) {
        if is_cut_off && self.endpoint.provider.is_tcp() {
            self.endpoint.sever(peer);
        }
    }

    fn release(&mut self, peer: usize, peers: &mut Peers, inbox: &mut dyn Inbox) {
        self.release_bulk(peer, &Error::transport("the peer went before the transfer ended"), peers, inbox);
    }
}
