//! Receiving a value: its header, then memory for it, then its payload.

use polyrail_data::{Action, HandleId, Header, Purpose, Signature, StepId};
use polyrail_engine::{Channel, Layout, Memory, OpId, Pattern, Target};
use polyrail_link::{Error, ErrorKind, Result, Span};

use super::slot::Slot;
use super::wire::{Origin, Stage, Wire};
use super::{Activity, Store};
use crate::buffer::View;
use crate::data::form::Form;
use crate::data::user_code::free_value;
use crate::engine::Core;

/// Takes a payload of that size, and keeps nothing.
struct Sink(usize);

impl Layout for Sink {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&self, _: usize, len: usize, out: &mut Vec<u8>) {
        out.resize(out.len() + len, 0);
    }

    fn write(&mut self, _: usize, _: &[u8]) {}
}

#[cold]
pub(super) fn describe_invalid_header(len: usize) -> Error {
    Error::transport(format!("invalid handle header of {len} bytes"))
}

#[inline]
fn check_fit(form: &Form, signature: Signature, len: usize) -> Result<()> {
    #[cold]
    fn misfit(form: &Form, len: usize) -> Error {
        let ours = form.size().map(|size| format!(" of {size} bytes")).unwrap_or_default();
        let cause = format!("the value sent has {len} bytes, and another type or size than this {}{ours}", form.name);
        ErrorKind::Mismatch(cause).into()
    }
    if signature == form.signature && form.size().is_none_or(|size| size == len) {
        Ok(())
    } else {
        Err(misfit(form, len))
    }
}

/// Receives and discards the payload that follows `header` from `origin`, so that its sender does not wait forever.
#[cold]
pub(super) fn discard_payload(core: &mut Core, (context, peer, _): Origin, header: Option<Header<'_>>) {
    if let Some(Header::Follows { len, tag, .. }) = header {
        let pattern = Pattern::new(context.with(Channel::Payload), Some(peer), Some(tag));
        let op = core.receive(pattern, Target::of::<u8>(Memory::layout(Box::new(Sink(len)))));
        core.detach(op, Box::new(drop));
    }
}

/// Posts the receive of a header, to be reported with `cookie`.
///
/// # Safety
///
/// Until then, `parcel` is valid and nothing else touches it.
#[inline(always)]
pub(super) unsafe fn receive_header(
    core: &mut Core,
    slot: &Slot,
    from: usize,
    purpose: Purpose,
    parcel: Span,
    cookie: u32,
) -> OpId {
    let (context, peer, tag) = slot.get_origin(from, purpose.is_stamped());
    let pattern = Pattern::new(context, Some(peer), Some(tag));
    // SAFETY: the caller's promise.
    let op = core.receive(pattern, Target::of::<u8>(unsafe { Memory::span(parcel) }));
    core.report(op, cookie);
    op
}

impl Store {
    /// Posts the receive of a header, once there is room for a value of known size.
    #[inline]
    pub(super) fn receive(&mut self, core: &mut Core, step: StepId) {
        let Action::Receive { handle, from, purpose, .. } = self.ledger.step(step).action else { return };
        // Asking for room now, where the size is known, hands it out in the order of submission.
        let size = self.slots.of(handle).form.size();
        let size = size.filter(|_| purpose != Purpose::Validation && self.ledger.step(step).is_granted());
        if size.is_some_and(|size| !self.has_room(step, handle, purpose, size)) {
            return;
        }
        let (origin, parcel) = (self.slots.of(handle).get_origin(from, purpose.is_stamped()), self.wires.parcel());
        let result = self.divergences.check(&origin).map(|()| 0);
        let is_over = self.dry_run.is_some() || result.is_err();
        let wire = Wire { step, handle, stage: Stage::Header { from, purpose }, parcel, result, extra: None };
        let id = self.wires.open.insert(wire) as u32;
        if is_over || (!self.wires.refused.is_empty() && self.take_refused(id, origin)) {
            self.land(core, id, from, purpose);
        } else {
            self.post_header_receive(core, id, from, purpose);
        }
    }

    #[inline(always)]
    pub(super) fn post_header_receive(&mut self, core: &mut Core, id: u32, from: usize, purpose: Purpose) {
        let wire = &mut self.wires.open[id as usize];
        // SAFETY: the wire keeps the parcel's buffer, and does not access it, until the receive has been reported.
        unsafe { receive_header(core, self.slots.of(wire.handle), from, purpose, Span::of_mut(&mut wire.parcel), id) };
    }

    #[cold]
    fn take_refused(&mut self, id: u32, origin: Origin) -> bool {
        let Some(headers) = self.wires.refused.get_mut(&origin) else { return false };
        let (header, wire) = (headers.pop_front().unwrap_or_default(), &mut self.wires.open[id as usize]);
        if headers.is_empty() {
            self.wires.refused.remove(&origin);
        }
        wire.parcel[..header.len()].copy_from_slice(&header);
        wire.result = Ok(header.len());
        true
    }

    #[inline]
    fn has_room(&mut self, step: StepId, handle: HandleId, purpose: Purpose, size: usize) -> bool {
        purpose == Purpose::Contribution
            || self.slots.of(handle).value.is_some()
            || self.ledger.reserve(step, handle, size)
    }

    /// Acts on a header, as soon as the step has its handle and room.
    #[inline]
    pub(super) fn land(&mut self, core: &mut Core, id: u32, from: usize, purpose: Purpose) {
        let wire = &mut self.wires.open[id as usize];
        let step = wire.step;
        if !self.ledger.step(step).is_granted() {
            if purpose != Purpose::Unordered {
                self.activities.set(step.0, Activity::Resume(id));
            } else if self.receive_aside(core, id, from, purpose).is_none() {
                self.overtake(id);
            }
            return;
        } else if purpose == Purpose::Validation {
            return self.validate_copy(core, id, from);
        }
        core.attribute_handles_to(self.ledger.step(step).task);
        let parcel = std::mem::take(&mut wire.parcel);
        let result = match wire.result.clone() {
            _ if self.dry_run.is_some() => self.pretend(core, id, purpose).map(Some),
            Ok(len) => self.open_parcel(core, id, from, purpose, &parcel[..len]),
            Err(error) => Err(error),
        };
        self.wires.open[id as usize].parcel = parcel;
        if let Some(result) = result.transpose() {
            self.end_receive(core, id, from, purpose, result);
        }
    }

    /// Finishes a cache hit that the owner has confirmed. Any other outcome replaces or poisons the copy, and so first
    /// waits for exclusive access.
    fn validate_copy(&mut self, core: &mut Core, id: u32, from: usize) {
        let wire = &mut self.wires.open[id as usize];
        let (step, slot) = (wire.step, self.slots.of(wire.handle));
        let is_confirmed =
            wire.result.as_ref().is_ok_and(|&len| Header::decode(&wire.parcel[..len]) == Some(Header::Unchanged));
        if self.dry_run.is_some() || (is_confirmed && !slot.is_modified) {
            let parcel = self.wires.open.remove(id as usize).parcel;
            self.wires.recycle(parcel);
            return self.finish(core, step, Ok(0));
        } else if is_confirmed {
            let cause = "this rank's cached copy was written outside a task; flush the handle on every rank first";
            wire.result = Err(Error::invalid(cause));
        }
        wire.stage = Stage::Header { from, purpose: Purpose::Implied };
        self.activities.set(step.0, Activity::Resume(id));
        self.ledger.upgrade_validation(step);
    }

    /// Asks for the turn of an unordered receive.
    fn overtake(&mut self, id: u32) {
        let Wire { step, handle, .. } = self.wires.open[id as usize];
        self.activities.set(step.0, Activity::Resume(id));
        self.ledger.overtake(step, handle);
    }

    /// An unordered receive must not take its handle for a value that has yet to be made, which may depend on it. So
    /// such a value lands in a buffer first. `None` for any other header.
    #[cold]
    fn receive_aside(&mut self, core: &mut Core, id: u32, from: usize, purpose: Purpose) -> Option<()> {
        let wire = &self.wires.open[id as usize];
        let header = Header::decode(&wire.parcel[..*wire.result.as_ref().ok()?])?;
        let Header::Follows { signature, len, tag, early: true } = header else { return None };
        check_fit(&self.slots.of(wire.handle).form, signature, len).ok()?;
        self.receive_payload(core, id, (from, purpose), None, len, tag).ok()
    }

    /// Returns the size of the value if it has landed, and `None` if the receive goes on.
    #[inline(always)]
    fn open_parcel(
        &mut self,
        core: &mut Core,
        id: u32,
        from: usize,
        purpose: Purpose,
        message: &[u8],
    ) -> Result<Option<usize>> {
        let Wire { step, handle, .. } = self.wires.open[id as usize];
        let header = Header::decode(message).ok_or_else(|| describe_invalid_header(message.len()))?;
        let (signature, len) = match header {
            Header::Inline { signature, value } => (signature, value.len()),
            Header::Follows { signature, len, .. } => (signature, len),
            Header::Failed { cause } => return Err(ErrorKind::Poisoned(String::from_utf8_lossy(cause).into()).into()),
            _ => return Err(describe_invalid_header(message.len())),
        };
        let fits = check_fit(&self.slots.of(handle).form, signature, len);
        if fits.is_ok() && !self.has_room(step, handle, purpose, len) {
            self.activities.set(step.0, Activity::Resume(id));
            return Ok(None);
        }
        let landing =
            fits.and_then(|()| self.destination(core, id, purpose, Some(len))).and_then(|span| match header {
                Header::Inline { value, .. } => {
                    // SAFETY: the step has exclusive access to the value, and the bytes fit it.
                    unsafe { self.slots.of(handle).form.fill(core, span, value) }.map(|()| Some(len))
                }
                Header::Follows { tag, .. } => {
                    self.receive_payload(core, id, (from, purpose), Some(span), len, tag).map(|()| None)
                }
                _ => Ok(None),
            });
        landing.inspect_err(|_| self.refuse(core, handle, from, purpose, message))
    }

    /// The value that a wire fills, or the contribution that it brings.
    #[inline(always)]
    pub(super) fn destination(
        &mut self,
        core: &mut Core,
        id: u32,
        purpose: Purpose,
        incoming: Option<usize>,
    ) -> Result<Span> {
        let wire = &mut self.wires.open[id as usize];
        let handle = wire.handle;
        if purpose != Purpose::Contribution {
            return self.provide(core, handle, incoming);
        }
        let extra = wire.extra.get_or_insert_default();
        match &extra.contribution {
            Some(value) => Ok(value.span),
            None => {
                let value = self.slots.of(handle).form.blank(incoming.is_none(), |value| free_value(core, value))?;
                Ok(extra.contribution.insert(value).span)
            }
        }
    }

    /// The bytes land in `value`, or in the wire's buffer if there is none or they are packed.
    fn receive_payload(
        &mut self,
        core: &mut Core,
        id: u32,
        (from, purpose): (usize, Purpose),
        value: Option<Span>,
        len: usize,
        tag: u64,
    ) -> Result<()> {
        let wire = &mut self.wires.open[id as usize];
        let form = &self.slots.of(wire.handle).form;
        let view = if let (Some(span), Some(_)) = (value, form.size()) {
            // SAFETY: the step has the value alone.
            unsafe { form.rows(span) }?.view()
        } else {
            let packed = &mut wire.extra.get_or_insert_default().packed;
            *packed = bytemuck::allocation::try_zeroed_vec(len).map_err(|()| ErrorKind::OutOfMemory { bytes: len })?;
            View::of_mut(packed)
        };
        (wire.stage, wire.result) = (Stage::Payload { from, purpose }, Ok(len));
        let pattern = Pattern::new(form.context.with(Channel::Payload), Some(form.peer(from)), Some(tag));
        // SAFETY: until the receive has been reported, the step keeps its turn, and the wire what it owns.
        let op = core.receive(pattern, unsafe { view.into_target() });
        core.report(op, id);
        Ok(())
    }

    /// Keeps a value that the program asked for by itself, for its next receive. Any other is still with its sender,
    /// which must not wait for good.
    #[cold]
    fn refuse(&mut self, core: &mut Core, handle: HandleId, from: usize, purpose: Purpose, message: &[u8]) {
        let origin = self.slots.of(handle).get_origin(from, purpose.is_stamped());
        if purpose.is_stamped() {
            discard_payload(core, origin, Header::decode(message));
        } else {
            self.wires.refused.entry(origin).or_default().push_front(message.to_vec());
        }
    }

    /// The receive of a payload has ended.
    pub(super) fn landed(&mut self, core: &mut Core, id: u32, from: usize, purpose: Purpose) {
        let Wire { step, handle, ref result, .. } = self.wires.open[id as usize];
        let len = result.as_ref().ok().copied();
        if !self.ledger.step(step).is_granted() {
            return self.overtake(id);
        } else if len.is_some_and(|len| !self.has_room(step, handle, purpose, len)) {
            return self.activities.set(step.0, Activity::Resume(id));
        }
        let wire = &mut self.wires.open[id as usize];
        let packed = wire.extra.as_mut().map(|extra| std::mem::take(&mut extra.packed));
        let result = wire.result.clone().and_then(|len| {
            if let Some(packed) = packed.filter(|packed| !packed.is_empty()) {
                let span = self.destination(core, id, purpose, Some(len))?;
                // SAFETY: the step has the value alone.
                unsafe { self.slots.of(handle).form.fill(core, span, &packed) }?;
            }
            Ok(len)
        });
        self.end_receive(core, id, from, purpose, result);
    }

    #[inline(always)]
    fn end_receive(&mut self, core: &mut Core, id: u32, from: usize, purpose: Purpose, mut result: Result<usize>) {
        #[cold]
        fn during(error: Error, tag: u64, from: usize) -> Error {
            error.during(format!("receiving the handle with tag {tag} from rank {from}"))
        }
        let Wire { step, handle, parcel, extra, .. } = self.wires.open.remove(id as usize);
        self.wires.recycle(parcel);
        let slot = self.slots.of(handle);
        match (extra.and_then(|extra| extra.contribution), &result) {
            (Some(remote), &Ok(len)) => result = slot.absorb(core, remote).map(|()| len),
            (remote, _) => free_value(core, remote),
        }
        let result = result.map_err(|error| during(error, slot.tag, from));
        match (purpose, &result) {
            (Purpose::Contribution, Ok(_)) => {}
            (Purpose::Contribution, Err(error)) => slot.poison_contribution(core, error),
            _ => {
                slot.replaced(&result, core.rank());
                slot.is_modified = !purpose.is_stamped();
            }
        }
        if slot.value.is_none() {
            self.ledger.refund(handle);
        }
        self.finish(core, step, result);
    }
}
