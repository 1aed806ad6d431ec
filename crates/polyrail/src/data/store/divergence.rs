//! Checking stamps, and what follows when two ranks have submitted different sequences.
//!
//! After that, a message under the handle's tag may belong to any operation. So all later stamped transfers of that tag
//! between the two ranks fail, and what the peer still sends is discarded, so that its sends do not wait forever.

use std::collections::BTreeMap;

use polyrail_data::{Header, PARCEL_SIZE, Purpose, Stamp};
use polyrail_engine::{Memory, OpId, Outcome, Outgoing, Pattern, Posted, Target};
use polyrail_link::{Error, ErrorKind, Result};
use slab::Slab;

use super::Store;
use super::receive::{describe_invalid_header, discard_payload};
use super::wire::Origin;
use crate::engine::Core;

/// Sets the cookies of the receives that discard headers apart from those of wires.
pub(super) const DRAIN: u32 = 1 << 30;

/// Sends a header that belongs to no step, and ignores the outcome.
pub(super) fn send_notice(core: &mut Core, to: Outgoing, header: Header<'_>, stamp: Option<Stamp>) {
    let mut message = vec![0; PARCEL_SIZE];
    let len = header.encode_stamped(stamp, &mut message);
    message.truncate(len);
    if let Posted::Op(op) = core.send(to, Memory::layout(Box::new(message))) {
        core.detach(op, Box::new(drop));
    }
}

#[derive(Default)]
pub(super) struct Divergences {
    errors: BTreeMap<Origin, Error>,
    /// The posted receives that discard headers.
    drains: Slab<(Origin, OpId)>,
}

impl Divergences {
    /// Fails if the transfers of `origin` have diverged.
    #[inline(always)]
    pub(super) fn check(&self, origin: &Origin) -> Result<()> {
        if self.errors.is_empty() { Ok(()) } else { self.errors.get(origin).cloned().map_or(Ok(()), Err) }
    }

    /// Records the `conflict` that `header` has revealed, and tells the peer unless it already knows.
    #[cold]
    fn record(&mut self, core: &mut Core, origin: Origin, header: Header<'_>, conflict: &str) -> Error {
        let (context, peer, tag) = origin;
        let ranks = format!("ranks {} and {}", peer.min(core.rank()), peer.max(core.rank()));
        let cause = format!("{ranks} submitted different sequences on the handle with tag {tag}: {conflict}");
        let error = Error::from(ErrorKind::Mismatch(cause)).with_peer(peer);
        self.errors.insert(origin, error.clone());
        if !matches!(header, Header::Diverged { .. }) {
            let notice = Header::Diverged { cause: conflict.as_bytes() };
            send_notice(core, Outgoing::new(context, peer, tag), notice, Some(Stamp::default()));
        }
        discard_payload(core, origin, Some(header));
        self.post_drain(core, origin);
        error
    }

    fn post_drain(&mut self, core: &mut Core, origin @ (context, peer, tag): Origin) {
        let target = Target::of::<u8>(Memory::zeroed::<[u8; PARCEL_SIZE]>());
        let op = core.receive_standing(Pattern::new(context, Some(peer), Some(tag)), target);
        core.report(op, DRAIN + self.drains.insert((origin, op)) as u32);
    }

    /// Discards the header that the drain at `index` has received, and its payload.
    #[cold]
    pub(super) fn continue_drain(&mut self, core: &mut Core, index: u32, outcome: Outcome) {
        let (origin, _) = self.drains.remove(index as usize);
        let (Ok(envelope), Some(blob)) = (outcome.result, outcome.blob) else { return };
        let message = blob.into_vec::<u8>();
        discard_payload(core, origin, Header::decode_stamped(&message[..envelope.len]).map(|(header, ..)| header));
        if self.errors.contains_key(&origin) {
            self.post_drain(core, origin);
        }
    }

    /// Forgets the divergences on the communicators for which `is_live` returns false.
    pub(super) fn retain(&mut self, core: &mut Core, is_live: impl Fn(u64) -> bool) {
        self.errors.retain(|(context, ..), _| is_live(context.communicator()));
        for (_, &(_, op)) in self.drains.iter().filter(|(_, (origin, _))| !self.errors.contains_key(origin)) {
            core.cancel(op, ErrorKind::Cancelled.into());
        }
    }
}

impl Store {
    /// Checks the stamped header that the wire `id` has received, and lets the receive go on.
    pub(super) fn check_header(&mut self, core: &mut Core, id: u32, from: usize, purpose: Purpose) {
        let wire = &mut self.wires.open[id as usize];
        let Ok(len) = wire.result else { return self.land(core, id, from, purpose) };
        let Some((header, stamp, header_len)) = Header::decode_stamped(&wire.parcel[..len]) else {
            wire.result = Err(describe_invalid_header(len));
            return self.land(core, id, from, purpose);
        };
        let has_value = matches!(header, Header::Inline { .. } | Header::Follows { .. });
        let checked = match (header, self.ledger.check_stamp(wire.step, stamp, has_value)) {
            (Header::Diverged { cause }, _) => Err(str::from_utf8(cause).unwrap_or("the other rank gave no cause")),
            (_, Err(conflict)) => Err(conflict),
            (Header::Unchanged, _) if purpose != Purpose::Validation => {
                Err("only the reader submitted a write, flush or cache setting that invalidated its cached copy")
            }
            (Header::Probe { label }, _) => match self.ledger.record_probe(wire.step, label) {
                Ok(()) => return self.post_header_receive(core, id, from, purpose),
                Err(conflict) => Err(conflict),
            },
            _ => Ok(header_len),
        };
        wire.result = checked.map_err(|conflict| {
            let origin = self.slots.of(wire.handle).get_origin(from, true);
            let error = self.divergences.record(core, origin, header, conflict);
            self.ledger.note_divergence(wire.step, error.clone());
            error
        });
        self.land(core, id, from, purpose);
    }
}
