//! Sends of one value that have merged. Each recipient has a wire of its own, and so its own result.

use polyrail_data::{HandleId, Header, INLINE_LIMIT, StepId};
use polyrail_engine::{Channel, Memory};
use polyrail_link::Result;

use super::slot::root_cause;
use super::wire::{Extra, Stage, Wire};
use super::{Activity, Store};
use crate::engine::Core;

impl Store {
    /// Sends `header` to every recipient of `step`, and `payload` through a tree. `packed` may hold the payload.
    pub(super) fn send_merged(
        &mut self,
        core: &mut Core,
        step: StepId,
        handle: HandleId,
        (header, result): (Header<'_>, Result<usize>),
        payload: Option<Memory>,
        packed: Vec<u8>,
    ) {
        let id = self.begin_merged_send(core, step, handle, header, result);
        let extra = self.wires.open[id as usize].extra.get_or_insert_default();
        extra.packed = packed;
        match extra.routing.take().zip(payload) {
            Some((routing, payload)) => {
                let op = core.multicast(routing, payload);
                core.report(op, id);
            }
            None => self.end_send_operation(core, id),
        }
    }

    /// Sends the headers, and the routing if a payload follows them. Returns the wire of the whole send, which counts
    /// one operation for each recipient and one for the payload.
    fn begin_merged_send(
        &mut self,
        core: &mut Core,
        step: StepId,
        handle: HandleId,
        header: Header<'_>,
        result: Result<usize>,
    ) -> u32 {
        let recipient_count = self.ledger.step(step).recipients().len();
        let extra = Some(Box::new(Extra { open_recipient_count: recipient_count, ..Extra::default() }));
        let stage = Stage::Sending(recipient_count + 1);
        let parent = self.wires.open.insert(Wire { step, handle, stage, parcel: Vec::new(), result, extra }) as u32;
        let (mut children, mut routes) = (Vec::new(), Vec::new());
        for index in 0..recipient_count {
            let to = self.ledger.step(step).recipients()[index];
            let (id, mut parcel) = (self.wires.open.vacant_key() as u32, self.wires.parcel());
            // SAFETY: the recipient's wire keeps the parcel until the send has been reported.
            let result = unsafe { self.send_header(core, (handle, &to, false), header, &mut parcel, id) };
            let is_routed = result.is_ok() && matches!(header, Header::Follows { .. });
            // The additional operation is the delivery of the payload.
            let pending_count = result.as_ref().map_or(1, |&pending| pending as u32 + 1);
            let stage = Stage::Delivering { parent, index: index as u32, pending_count };
            self.wires.open.insert(Wire { step, handle, stage, parcel, result, extra: None });
            if is_routed {
                children.push(id);
                routes.push((self.slots.of(handle).form.peer(to.rank), to.priority));
            } else {
                self.end_send_operation(core, id);
            }
        }
        if let Header::Follows { len, tag, .. } = header {
            let context = self.slots.of(handle).form.context.with(Channel::Payload);
            let (routing, deliveries) = core.announce_tracked(context, tag, len, &routes);
            self.wires.open[parent as usize].extra.get_or_insert_default().routing = Some(routing);
            for (id, delivery) in children.into_iter().zip(deliveries) {
                match delivery {
                    Some(op) => core.report(op, id),
                    None => self.end_send_operation(core, id),
                }
            }
        }
        self.send_deferred_confirmations(core, step, handle);
        parent
    }

    /// Ends the wire `id`, which serves the recipient at `index` of the merged send on `parent`.
    pub(super) fn end_delivery(&mut self, core: &mut Core, id: u32, parent: u32, index: usize) {
        let Wire { step, parcel, result, .. } = self.wires.open.remove(id as usize);
        self.wires.recycle(parcel);
        let wire = &mut self.wires.open[parent as usize];
        let open_count = &mut wire.extra.get_or_insert_default().open_recipient_count;
        *open_count -= 1;
        // The last recipient completes with the step, so that the handle is free by then.
        if *open_count > 0 || result.is_err() {
            self.ledger.finish_recipient(step, index, &wire.result.clone().and_then(|len| result.map(|_| len)));
            core.announce_change();
        }
        self.end_send_operation(core, parent);
    }

    /// Sends the headers and the routing of a handle's open send ahead of its value. Returns whether it could.
    pub(in crate::data) fn announce(&mut self, core: &mut Core, handle: HandleId) -> bool {
        let (step, form) = (self.ledger.close_for_routing(handle), &self.slots.of(handle).form);
        let Some((step, len)) = step.zip(form.size().filter(|&size| size > INLINE_LIMIT)) else { return false };
        core.attribute_handles_to(self.ledger.step(step).task);
        self.wires.payloads += 1;
        let header = Header::Follows { signature: form.signature, len, tag: self.wires.payloads, early: true };
        let id = self.begin_merged_send(core, step, handle, header, Ok(len));
        self.activities.set(step.0, Activity::Resume(id));
        true
    }

    /// A send that was announced has its turn.
    pub(super) fn supply(&mut self, core: &mut Core, id: u32) {
        let wire = &mut self.wires.open[id as usize];
        let extra = wire.extra.get_or_insert_default();
        let (slot, routing) = (self.slots.of(wire.handle), extra.routing.take().expect("it was announced"));
        // SAFETY: the step has been granted read access to the value.
        let op = match slot.current().and_then(|span| unsafe { slot.form.outgoing(span, &mut extra.packed) }) {
            // SAFETY: until the multicast has ended, the step keeps its turn on the value, and the wire keeps `packed`.
            Ok(view) => core.multicast(routing, unsafe { view.into_memory() }),
            Err(error) => {
                let cause = root_cause(&error, core.rank());
                wire.result = Err(error);
                core.poison_multicast(routing, &cause)
            }
        };
        core.report(op, id);
    }
}
