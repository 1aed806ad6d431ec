//! The quick way for small values that the program sends and receives itself.
//!
//! It serves a handle that is free, with a value that travels in its header. Such a value gains nothing from waiting for
//! a tree. Whatever does not go as expected is given a step and a wire, and goes on in the usual way.

use polyrail_data::{HandleId, Header, PARCEL_SIZE, Purpose, Recipient, TicketId};
use polyrail_engine::{Memory, OpId, Outcome, Posted};
use polyrail_link::{Result, Span};

use super::Store;
use super::receive::receive_header;
use super::send::outgoing;
use super::wire::{Stage, Wire};
use crate::engine::Core;

/// Sets the cookies of mailboxes apart from those of wires.
pub(super) const MAILBOX: u32 = 1 << 31;
/// Mailboxes are never freed, so receives beyond this number go the usual way.
const MAX_MAILBOXES: usize = 4096;

/// A receive without a step. It is set up and read where it lies.
struct Mailbox {
    parcel: Vec<u8>,
    handle: HandleId,
    from: usize,
    ticket: Option<TicketId>,
}

#[derive(Default)]
pub(super) struct Mailboxes {
    all: Vec<Mailbox>,
    free: Vec<u32>,
}

impl Mailboxes {
    /// Whether one is free.
    #[inline(always)]
    fn provide(&mut self) -> bool {
        !self.free.is_empty() || self.grow()
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let may = self.all.len() < MAX_MAILBOXES;
        if may {
            self.free.push(self.all.len() as u32);
            self.all.push(Mailbox { parcel: vec![0; PARCEL_SIZE], handle: HandleId(0), from: 0, ticket: None });
        }
        may
    }
}

impl Store {
    /// Submits a send of this rank's value, past the cache.
    #[inline(always)]
    pub(in crate::data) fn submit_send(
        &mut self,
        core: &mut Core,
        handle: HandleId,
        to: Recipient,
        synchronous: bool,
    ) -> Result<()> {
        let slot = self.slots.of(handle);
        let is_due = self.dry_run.is_none() && slot.poison.is_none() && self.ledger.may_send_at_once(handle, to.rank);
        let Some(span) = slot.inline_value().filter(|_| is_due) else {
            return self.ledger.send(handle, to, synchronous);
        };
        let parcel = self.wires.next_parcel();
        // SAFETY: nothing writes the value, and nothing can begin to while the engine is locked.
        let len = Header::Inline { signature: slot.form.signature, value: unsafe { span.bytes() } }.encode(parcel);
        core.attribute_handles_to(self.ledger.current_task);
        // SAFETY: if the send does not end at once, a wire takes the parcel and keeps it until it has.
        let memory = unsafe { Memory::span(Span::of(&parcel[..len])) };
        match core.send(outgoing(&slot.form, &to, slot.tag, synchronous), memory) {
            Posted::Op(op) => self.await_send(core, op, (handle, to, synchronous), span.len()),
            Posted::Done | Posted::Held => self.ledger.sent_at_once(handle, to, span.len()),
        }
        Ok(())
    }

    #[inline(never)]
    fn await_send(
        &mut self,
        core: &mut Core,
        op: OpId,
        (handle, to, synchronous): (HandleId, Recipient, bool),
        len: usize,
    ) {
        let (step, parcel) = (self.ledger.send_under_way(handle, to, synchronous), self.wires.parcel());
        let wire = Wire { step, handle, stage: Stage::Sending(1), parcel, result: Ok(len), extra: None };
        core.report(op, self.wires.open.insert(wire) as u32);
        // It may have failed already, after the last poll that there will be.
        self.settle(core);
    }

    /// Submits a receive into this rank's value, past the cache.
    #[inline(always)]
    pub(in crate::data) fn submit_receive(
        &mut self,
        core: &mut Core,
        handle: HandleId,
        from: usize,
        ordered: bool,
        ticket: Option<TicketId>,
    ) -> Result<()> {
        let slot = self.slots.of(handle);
        let suits = ordered && self.dry_run.is_none() && self.wires.refused.is_empty() && slot.inline_value().is_some();
        if !(suits && self.mailboxes.provide() && self.ledger.try_begin_receive(handle, from, ticket)) {
            return self.ledger.receive(handle, from, ordered, ticket);
        }
        let id = self.mailboxes.free.pop().expect("one has been provided");
        let mailbox = &mut self.mailboxes.all[id as usize];
        (mailbox.handle, mailbox.from, mailbox.ticket) = (handle, from, ticket);
        slot.is_modified = true;
        core.attribute_handles_to(self.ledger.current_task);
        // SAFETY: the mailbox keeps the parcel, untouched, until the receive has been reported.
        let op = unsafe {
            receive_header(core, slot, from, Purpose::Explicit, Span::of_mut(&mut mailbox.parcel), MAILBOX | id)
        };
        if core.is_done(op) {
            self.settle(core);
        }
        Ok(())
    }

    /// The receive of a mailbox has ended.
    #[inline(always)]
    pub(super) fn open_mailbox(&mut self, core: &mut Core, id: u32, outcome: Outcome) {
        self.mailboxes.free.push(id);
        let Mailbox { ref parcel, handle, ticket, .. } = self.mailboxes.all[id as usize];
        let slot = self.slots.of(handle);
        if let Ok(envelope) = &outcome.result
            && let Some(Header::Inline { signature, value }) = Header::decode(&parcel[..envelope.len])
            && let Some(span) = slot.inline_value()
            && (signature, value.len(), &slot.poison) == (slot.form.signature, span.len(), &None)
        {
            // SAFETY: the receive has the value alone.
            unsafe { span.write(value) };
            self.ledger.received_plainly(handle, ticket, span.len());
            core.announce_change();
        } else {
            self.forward_mail(core, id, outcome);
        }
    }

    #[cold]
    fn forward_mail(&mut self, core: &mut Core, id: u32, outcome: Outcome) {
        let Mailbox { ref mut parcel, handle, from, ticket } = self.mailboxes.all[id as usize];
        let (step, parcel) =
            (self.ledger.receive_under_way(handle, from, ticket), std::mem::replace(parcel, self.wires.parcel()));
        let stage = Stage::Header { from, purpose: Purpose::Explicit };
        let wire = self.wires.open.insert(Wire { step, handle, stage, parcel, result: Ok(0), extra: None });
        self.reported(core, wire as u32, outcome);
    }
}
