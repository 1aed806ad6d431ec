//! Sending a value, or the confirmation of a cached copy.

use polyrail_data::{Action, HandleId, Header, INLINE_LIMIT, Recipient, StepId};
use polyrail_engine::{Channel, Memory, Outgoing, Posted};
use polyrail_link::{Result, Span};

use super::Store;
use super::slot::root_cause;
use super::wire::{Extra, Stage, Wire};
use crate::buffer::View;
use crate::data::form::Form;
use crate::engine::Core;

#[inline(always)]
pub(super) fn outgoing(form: &Form, recipient: &Recipient, tag: u64, synchronous: bool) -> Outgoing {
    Outgoing {
        priority: recipient.priority,
        synchronous,
        ..Outgoing::new(form.get_header_context(recipient.stamp.is_some()), form.peer(recipient.rank), tag)
    }
}

/// Has `wire` hear of an operation's end. Returns how many that leaves pending.
#[inline(always)]
fn track(core: &mut Core, posted: Posted, wire: u32) -> usize {
    let Posted::Op(op) = posted else { return 0 };
    core.report(op, wire);
    1
}

impl Store {
    /// Encodes `header` in `parcel` and sends it. Returns the number of operations that will be reported to `wire`.
    ///
    /// # Safety
    ///
    /// The buffer of `parcel` is neither freed nor accessed until those operations have been reported.
    #[inline(always)]
    pub(super) unsafe fn send_header(
        &mut self,
        core: &mut Core,
        (handle, to, synchronous): (HandleId, &Recipient, bool),
        header: Header<'_>,
        parcel: &mut [u8],
        wire: u32,
    ) -> Result<usize> {
        let slot = self.slots.of(handle);
        let outgoing = outgoing(&slot.form, to, slot.tag, synchronous);
        self.divergences.check(&(outgoing.context, outgoing.peer, outgoing.tag))?;
        let len = header.encode_stamped(to.stamp, parcel);
        // SAFETY: the caller guarantees that `parcel` stays valid and unchanged until the send has been reported.
        let posted = core.send(outgoing, unsafe { Memory::span(Span::of(&parcel[..len])) });
        Ok(track(core, posted, wire))
    }

    #[inline]
    pub(super) fn send(&mut self, core: &mut Core, step: StepId) {
        let Action::Send { handle, ref to, synchronous, contribution } = self.ledger.step(step).action else { return };
        let (slot, mut packed) = (self.slots.of(handle), Vec::new());
        // A write-back makes this rank's copy the owner's value.
        slot.is_modified &= contribution || to.iter().all(|to| to.stamp.is_none());
        let source = if contribution { slot.contribution(core) } else { slot.current() };
        let (form, signature) = (&*slot.form, slot.form.signature);
        // SAFETY: the step may read the value.
        let view = source.and_then(|span| unsafe { form.outgoing(span, &mut packed) });
        let mut result = view.as_ref().map(View::count).map_err(Clone::clone);

        let (cause, payload);
        let header = match view {
            Ok(view) => match view.contiguous().filter(|span| span.len() <= INLINE_LIMIT) {
                Some(span) => {
                    payload = None;
                    // SAFETY: the bytes are the value's, or `packed`.
                    Header::Inline { signature, value: unsafe { span.bytes() } }
                }
                None => {
                    self.wires.payloads += 1;
                    let len = view.count();
                    payload = Some(view);
                    Header::Follows { signature, len, tag: self.wires.payloads, early: false }
                }
            },
            Err(error) => {
                (cause, payload) = (root_cause(&error, core.rank()), None);
                Header::Failed { cause: cause.as_bytes() }
            }
        };
        // SAFETY: until the send has ended, the step keeps its turn on the value, and its wire keeps `packed`.
        let payload = payload.map(|view| unsafe { view.into_memory() });

        if contribution {
            self.ledger.complete_contribution_stamp(step);
        }
        let &[to] = self.ledger.step(step).recipients() else {
            return self.send_merged(core, step, handle, (header, result), payload, packed);
        };
        let (id, mut parcel) = (self.wires.open.vacant_key() as u32, self.wires.parcel());
        let destination = (handle, &to, synchronous && payload.is_none());
        // SAFETY: if the send does not end at once, the wire keeps the parcel until it has.
        let pending = match (unsafe { self.send_header(core, destination, header, &mut parcel, id) }, payload) {
            (Ok(pending), Some(payload)) => {
                let form = &self.slots.of(handle).form;
                let context = form.context.with(Channel::Payload);
                let outgoing = Outgoing { context, ..outgoing(form, &to, self.wires.payloads, synchronous) };
                let posted = core.send(outgoing, payload);
                pending + track(core, posted, id)
            }
            (Ok(pending), None) => pending,
            (Err(error), _) => {
                result = Err(error);
                0
            }
        };
        if pending == 0 {
            self.wires.recycle(parcel);
            self.send_deferred_confirmations(core, step, handle);
            return self.end_send(core, step, handle, result);
        }
        let extra = (!packed.is_empty()).then(|| Box::new(Extra { packed, ..Extra::default() }));
        self.wires.open.insert(Wire { step, handle, stage: Stage::Sending(pending), parcel, result, extra });
        self.send_deferred_confirmations(core, step, handle);
    }

    /// Sends the confirmations that have waited for the headers of `send`.
    #[inline(always)]
    pub(super) fn send_deferred_confirmations(&mut self, core: &mut Core, send: StepId, handle: HandleId) {
        for confirmation in self.ledger.mark_posted(send, handle) {
            self.transfer(core, confirmation);
        }
    }

    pub(super) fn send_confirmation(&mut self, core: &mut Core, step: StepId) {
        let Action::Confirm { handle, to } = self.ledger.step(step).action else { return };
        let (id, mut parcel) = (self.wires.open.vacant_key() as u32, self.wires.parcel());
        // SAFETY: if the send does not end at once, the wire keeps the parcel until it has.
        match unsafe { self.send_header(core, (handle, &to, false), Header::Unchanged, &mut parcel, id) } {
            Ok(pending @ 1..) => {
                let stage = Stage::Sending(pending);
                self.wires.open.insert(Wire { step, handle, stage, parcel, result: Ok(0), extra: None });
            }
            result => {
                self.wires.recycle(parcel);
                self.finish(core, step, result);
            }
        }
    }

    /// Counts one of the operations of a sending wire as ended, and ends the wire after the last.
    pub(super) fn end_send_operation(&mut self, core: &mut Core, id: u32) {
        match &mut self.wires.open[id as usize].stage {
            Stage::Sending(count @ 2..) => *count -= 1,
            Stage::Delivering { pending_count: count @ 2.., .. } => *count -= 1,
            &mut Stage::Delivering { parent, index, .. } => self.end_delivery(core, id, parent, index as usize),
            _ => {
                let Wire { step, handle, parcel, result, .. } = self.wires.open.remove(id as usize);
                self.wires.recycle(parcel);
                self.end_send(core, step, handle, result);
            }
        }
    }

    #[inline(always)]
    fn end_send(&mut self, core: &mut Core, step: StepId, handle: HandleId, result: Result<usize>) {
        let (slot, action) = (self.slots.of(handle), &self.ledger.step(step).action);
        if let Action::Send { contribution: true, .. } = action {
            slot.free_contribution(core);
        }
        if let (Some(traffic), Action::Send { to, .. }, &Ok(len)) = (&mut self.dry_run, action, &result) {
            to.iter().for_each(|recipient| traffic.count_send(slot.form.peer(recipient.rank), len));
        }
        self.finish(core, step, result);
    }
}
