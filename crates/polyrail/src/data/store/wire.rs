//! Transfers that are with the engine.
//!
//! Each begins with a header under the handle's tag, which holds a small value itself. A larger one follows on a channel
//! of its own, straight from and to the handles' memory.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use polyrail_data::{Action, HandleId, PARCEL_SIZE, Purpose, StepId};
use polyrail_engine::{Context, Multicast, Outcome};
use polyrail_link::ShrinkingSlab;
use polyrail_link::{Error, ErrorKind, Result};

use super::{Activity, Store};
use crate::data::value::Value;
use crate::engine::Core;

/// How many buffers for headers are kept for reuse.
const SPARE_PARCELS: usize = 1024;

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// That many operations have not ended. A payload that is still to be supplied counts as one.
    Sending(usize),
    /// The part of the merged send on the wire `parent` that serves its recipient at `index`.
    Delivering {
        parent: u32,
        index: u32,
        pending_count: u32,
    },
    Header {
        from: usize,
        purpose: Purpose,
    },
    Payload {
        from: usize,
        purpose: Purpose,
    },
}

pub(super) struct Wire {
    pub(super) step: StepId,
    pub(super) handle: HandleId,
    pub(super) stage: Stage,
    /// Room for the header. Its bytes stay put when the wire moves.
    pub(super) parcel: Vec<u8>,
    /// The length of the last message, or the first failure.
    pub(super) result: Result<usize>,
    /// Rarely needed, so kept out of line.
    pub(super) extra: Option<Box<Extra>>,
}

#[derive(Default)]
pub(super) struct Extra {
    pub(super) packed: Vec<u8>,
    /// Where another rank's contribution lands.
    pub(super) contribution: Option<Value>,
    /// The tree that has been announced for a value that is not ready.
    pub(super) routing: Option<Multicast>,
    /// The number of recipients of a merged send whose parts have not ended.
    pub(super) open_recipient_count: usize,
}

/// A communicator, a rank of the world and a tag.
pub(super) type Origin = (Context, usize, u64);

#[derive(Default)]
pub(super) struct Wires {
    pub(super) open: ShrinkingSlab<Wire>,
    spare: Vec<Vec<u8>>,
    /// The headers that a receive refused, for the next to take.
    pub(super) refused: BTreeMap<Origin, VecDeque<Vec<u8>>>,
    /// The tag of the last payload that was sent.
    pub(super) payloads: u64,
}

impl Wires {
    #[inline]
    pub(super) fn parcel(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_else(|| vec![0; PARCEL_SIZE])
    }

    /// The one that [`parcel`](Self::parcel) gives next.
    #[inline]
    pub(super) fn next_parcel(&mut self) -> &mut [u8] {
        if self.spare.is_empty() {
            self.spare.push(vec![0; PARCEL_SIZE]);
        }
        self.spare.last_mut().expect("there is one")
    }

    #[inline]
    pub(super) fn recycle(&mut self, parcel: Vec<u8>) {
        if self.spare.len() < SPARE_PARCELS && !parcel.is_empty() {
            self.spare.push(parcel);
        }
    }

    pub(super) fn unreceived(&self) -> impl Iterator<Item = Error> {
        let describe = |(_, rank, tag): &Origin| format!("a value from rank {rank} with tag {tag} fitted no handle");
        self.refused.keys().map(move |origin| ErrorKind::Unmatched(describe(origin)).into())
    }
}

#[cold]
fn describe_failed_send(error: Error, tag: u64) -> Error {
    error.during(format!("sending the handle with tag {tag}"))
}

impl Store {
    /// A send or a receive has been reported ready, for the first time or again.
    #[inline]
    pub(super) fn transfer(&mut self, core: &mut Core, step: StepId) {
        core.attribute_handles_to(self.ledger.step(step).task);
        match (self.activities.take(step.0), &self.ledger.step(step).action) {
            (Activity::Resume(id), _) => match self.wires.open[id as usize].stage {
                Stage::Sending(_) | Stage::Delivering { .. } => self.supply(core, id),
                Stage::Header { from, purpose } => self.land(core, id, from, purpose),
                Stage::Payload { from, purpose } => self.landed(core, id, from, purpose),
            },
            (Activity::AwaitHeader, _) => {}
            (_, Action::Receive { .. }) => self.receive(core, step),
            (_, Action::Confirm { .. }) => self.send_confirmation(core, step),
            _ => self.send(core, step),
        }
    }

    /// One of a wire's operations has ended.
    #[inline(never)]
    pub(super) fn reported(&mut self, core: &mut Core, id: u32, outcome: Outcome) {
        let wire = &mut self.wires.open[id as usize];
        if outcome.retained {
            let memory = wire.extra.as_mut().map(|extra| (take(&mut extra.packed), extra.contribution.take()));
            std::mem::forget((take(&mut wire.parcel), memory));
            self.slots.of(wire.handle).set_aside();
        }
        match (outcome.result, &mut wire.result, wire.stage) {
            (Ok(envelope), Ok(len), Stage::Header { .. }) => *len = envelope.len,
            (Err(error), result @ Ok(_), Stage::Sending(_) | Stage::Delivering { .. }) => {
                *result = Err(describe_failed_send(error, self.slots.of(wire.handle).tag));
            }
            (Err(error), result @ Ok(_), _) => *result = Err(error),
            _ => {}
        }
        match wire.stage {
            Stage::Sending(_) | Stage::Delivering { .. } => self.end_send_operation(core, id),
            Stage::Header { from, purpose } if purpose.is_stamped() => self.check_header(core, id, from, purpose),
            Stage::Header { from, purpose } => self.land(core, id, from, purpose),
            Stage::Payload { from, purpose } => self.landed(core, id, from, purpose),
        }
    }
}
