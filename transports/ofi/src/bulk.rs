//! Transfers, and the chunks of software providers, which both travel by RMA.
//!
//! The sender of a chunk registers it and sends an offer with its key. The receiver reads it straight into its place,
//! and answers with a receipt.

use std::rc::Rc;

use libfabric_sys::{FI_MR_LOCAL, FI_READ, FI_REMOTE_READ, FI_WRITE};
use polyrail_fabric::{Duty, Kind, Peers, decode_label, encode_label};
use polyrail_link::{Direction, Error, Inbox, Label, Result, Span, Started, Ticket, Transfer};

use crate::endpoint::Local;
use crate::port::{EAGER_SIZE, Operation, Port};
use crate::registry::{Region, Remote};

/// Set in a receipt for a chunk that was not read.
const UNREAD: u64 = 1 << 63;

/// A chunk of ours that a peer may read.
pub(crate) struct Loan {
    peer: usize,
    duty: Duty,
    region: Region,
}

/// A peer's chunk that has its place.
pub(crate) struct Fetch {
    peer: usize,
    loan: u64,
    ticket: Ticket,
    into: Span,
    duty: Duty,
}

/// A read or write that the library holds.
pub(crate) struct Access {
    pub(crate) peer: usize,
    /// Taken early if the access is released.
    duty: Option<Duty>,
    /// The peer's loan that it reads.
    loan: Option<u64>,
    keys: Option<Keys>,
    bounce: Option<Bounce>,
}

/// What both ends of an access need until it completes.
type Keys = (Option<Rc<Region>>, Remote);

/// A registered slot that stands in for a short local buffer, since a copy costs less than a registration.
struct Bounce {
    slot: Local,
    /// Where a read's bytes belong.
    destination: Option<Span>,
}

impl Access {
    pub(crate) fn drop_keys(&mut self) {
        self.keys = None;
    }

    pub(crate) fn leak_duty(&mut self) {
        std::mem::forget(self.duty.take());
    }
}

impl Port {
    /// Offers `body` to `peer`, if the library has room. It is declined if `body` cannot be registered.
    ///
    /// # Safety
    ///
    /// `body` is readable until `duty` is settled.
    pub(crate) unsafe fn offer(
        &mut self,
        peers: &mut Peers,
        peer: usize,
        label: Label,
        body: Span,
        duty: Duty,
    ) -> Started {
        // SAFETY: the caller's promise; the loan drops its region before its duty is settled.
        let registered = unsafe { self.registry.register(&self.endpoint, body, FI_REMOTE_READ) };
        let Ok((ticket, region)) = registered.and_then(|region| Ok((region.ticket(&self.endpoint)?, region))) else {
            return Started::Declined;
        };
        let terms = bytemuck::cast([self.loans.vacant_key() as u64, body.len() as u64]);
        if !peers.send(self, peer, Kind::Offer, [encode_label(label), terms].as_flattened(), &ticket) {
            return Started::Full;
        }
        self.loans.insert(Loan { peer, duty, region });
        Started::Pending
    }

    pub(crate) fn take_offer(&mut self, peer: usize, offer: &[u8], peers: &mut Peers, inbox: &mut dyn Inbox) {
        let Some((label, Some((terms, ticket)))) =
            decode_label(offer).map(|(it, rest)| (it, rest.split_at_checked(16)))
        else {
            return peers.lose(peer, "it sent a malformed offer");
        };
        let [loan, len]: [u64; 2] = bytemuck::pod_read_unaligned(terms);
        if peers.is_welcome(peer)
            && !peers.is_gone(peer)
            && let Some((duty, into)) = Duty::for_chunk(inbox, peer, label, len as usize)
        {
            self.fetches.push_back(Fetch { peer, loan, ticket: ticket.into(), into, duty });
        } else {
            self.receipts.push_back((peer, loan | UNREAD));
        }
    }

    pub(crate) fn take_receipt(&mut self, peer: usize, receipt: &[u8], peers: &mut Peers, inbox: &mut dyn Inbox) {
        let Ok(receipt) = bytemuck::try_pod_read_unaligned::<u64>(receipt) else { return };
        let key = (receipt & !UNREAD) as usize;
        if self.loans.get(key).is_some_and(|loan| loan.peer == peer) {
            let refusal = || Error::transport("the peer has given up on this rank");
            self.end_loan(key, if receipt & UNREAD == 0 { Ok(()) } else { Err(refusal()) }, peers, inbox);
        }
    }

    fn end_loan(&mut self, key: usize, outcome: Result<()>, peers: &mut Peers, inbox: &mut dyn Inbox) {
        let Loan { peer, duty, region } = self.loans.remove(key);
        drop(region);
        peers.settle(peer, duty, outcome, inbox);
    }

    /// Starts a transfer. One that cannot start, perhaps because its memory cannot be registered, is declined.
    ///
    /// # Safety
    ///
    /// As for [`Link::transfer`](polyrail_link::Link::transfer).
    pub(crate) unsafe fn transfer(&mut self, peer: usize, transfer: Transfer<'_>, duty: Duty) -> Started {
        let Transfer { direction, ticket, offset, local, .. } = transfer;
        // SAFETY: the caller keeps `local` valid until `duty` is settled.
        match unsafe { self.post_access(peer, direction, ticket, offset, local) } {
            Ok(Some(access)) => {
                self.operations.pending.insert(Operation::Access(Access { duty: Some(duty), ..access }));
                Started::Pending
            }
            Ok(None) => Started::Full,
            Err(_) => Started::Declined,
        }
    }

    /// Posts a read or write, if the library has room.
    ///
    /// # Safety
    ///
    /// The caller at once inserts the result among the operations, with a duty that keeps `local` valid.
    unsafe fn post_access(
        &mut self,
        peer: usize,
        direction: Direction,
        ticket: &[u8],
        offset: usize,
        local: Span,
    ) -> Result<Option<Access>> {
        let remote = Remote::new(&self.endpoint, ticket)?;
        let is_read = direction == Direction::Read;
        let (buffer, region, bounce) = if self.endpoint.provider.demands(FI_MR_LOCAL) && local.len() <= EAGER_SIZE {
            let slot = self.slots.take(&self.endpoint, &mut self.registry)?;
            if !is_read {
                // SAFETY: the slot is unused and holds `EAGER_SIZE` bytes, and the caller keeps `local` readable.
                unsafe { slot.span.write(local.bytes()) };
            }
            let bounce = Bounce { slot, destination: is_read.then_some(local) };
            (Local { span: slot.span.part(0, local.len()), ..slot }, None, Some(bounce))
        } else {
            // SAFETY: the access holds the registration, and drops it before the duty is settled.
            let region =
                unsafe { self.registry.cover(&self.endpoint, local, if is_read { FI_READ } else { FI_WRITE }) }?;
            (Region::local(region.as_deref(), local), region, None)
        };
        let (range, context) = (remote.range(offset, local.len()), self.operations.next_context());
        // SAFETY: the access keeps `buffer` and `context` valid until the completion, and the ticket is live.
        let posted = unsafe { self.endpoint.access(peer, direction, buffer, range, context) };
        if let Some(bounce) = bounce.as_ref().filter(|_| posted != Ok(true)) {
            self.slots.give_back(bounce.slot);
        }
        Ok(posted?.then_some(Access { peer, duty: None, loan: None, keys: Some((region, remote)), bounce }))
    }

    pub(crate) fn finish_access(
        &mut self,
        access: Access,
        outcome: Result<()>,
        peers: &mut Peers,
        inbox: &mut dyn Inbox,
    ) {
        let Access { peer, duty, loan, keys, bounce } = access;
        drop(keys);
        if let Some(Bounce { slot, destination }) = bounce {
            if let Some(destination) = destination.filter(|_| outcome.is_ok() && duty.is_some()) {
                // SAFETY: the duty keeps the destination writable, and the library has filled that much of the slot.
                unsafe { destination.write(slot.span.part(0, destination.len()).bytes()) };
            }
            self.slots.give_back(slot);
        }
        self.receipts.extend(loan.filter(|_| outcome.is_ok()).map(|loan| (peer, loan)));
        if let Some(duty) = duty {
            peers.settle(peer, duty, outcome, inbox);
        }
    }

    /// Gives the library the reads and receipts that wait. Returns whether any went.
    #[inline]
    pub(crate) fn resume_bulk(&mut self, peers: &mut Peers, inbox: &mut dyn Inbox) -> bool {
        let waiting = (self.fetches.len(), self.receipts.len());
        // Each gets one try, so that a stuck peer holds up no other.
        for _ in 0..waiting.0 {
            let fetch = self.fetches.pop_front().expect("counted above");
            self.fetch(fetch, peers, inbox);
        }
        for _ in 0..waiting.1 {
            let (peer, loan) = self.receipts.pop_front().expect("counted above");
            if !peers.send(self, peer, Kind::Receipt, &loan.to_ne_bytes(), &[]) {
                self.receipts.push_back((peer, loan));
            }
        }
        waiting != (self.fetches.len(), self.receipts.len())
    }

    fn fetch(&mut self, fetch: Fetch, peers: &mut Peers, inbox: &mut dyn Inbox) {
        let peer = fetch.peer;
        let posted = match peers.is_gone(peer) {
            true => Err(Error::transport("the peer went before its chunk was read")),
            // SAFETY: the duty keeps the place valid, and is inserted below.
            false => unsafe { self.post_access(peer, Direction::Read, &fetch.ticket, 0, fetch.into) },
        };
        match posted {
            Ok(Some(access)) => {
                let access = Access { duty: Some(fetch.duty), loan: Some(fetch.loan), ..access };
                self.operations.pending.insert(Operation::Access(access));
            }
            Ok(None) => self.fetches.push_back(fetch),
            Err(cause) => peers.settle(peer, fetch.duty, Err(cause), inbox),
        }
    }

    /// Fails what waits for `peer`, which is quiescent, and which the library will never fail by itself.
    pub(crate) fn release_bulk(&mut self, peer: usize, cause: &Error, peers: &mut Peers, inbox: &mut dyn Inbox) {
        let lent: Vec<usize> = self.loans.iter().filter(|(_, loan)| loan.peer == peer).map(|(key, _)| key).collect();
        for key in lent {
            self.end_loan(key, Err(cause.clone()), peers, inbox);
        }
        // On shm an access takes its next step only when the peer has taken one. Elsewhere data may still be arriving,
        // so only the library's completion proves the end.
        if self.endpoint.provider.is_shm() && peers.has_closed(peer) {
            for duty in self.accesses().filter(|access| access.peer == peer).filter_map(|access| access.duty.take()) {
                peers.settle(peer, duty, Err(cause.clone()), inbox);
            }
        }
    }
}
