//! An algorithm for each size and rank count, on a network where a message costs as much as some kilobytes.

use crate::Algorithm::*;
use crate::Operation::*;
use crate::algorithms::write;
use crate::{Algorithm, Call, Component, Offer, Operation, Schedule, Site, Team, Tuning};

/// Up to this many bytes, the rounds matter more than the bytes that they repeat.
const SMALL: usize = 32 << 10;
/// From this size on, a block is worth a message of its own.
const BLOCK: usize = 16 << 10;
/// Up to this size, blocks are worth forwarding to save messages.
const TINY_BLOCK: usize = 256;
/// So many ranks may as well talk directly.
const FEW: usize = 4;
/// No rank talks to more than so many where it need not.
const MANY: usize = 64;

pub(crate) struct Tuned;

impl Component for Tuned {
    fn name(&self) -> &str {
        "tuned"
    }

    fn offer(&self, team: &Team, _: &Site, tuning: &Tuning) -> Option<Offer> {
        let operations = Operation::all().filter(|operation| operation.algorithms().len() > 1);
        (!team.is_inter()).then(|| Offer::new(tuning.tuned_priority, operations))
    }

    fn plan(&self, call: &Call, schedule: &mut Schedule) {
        write(call.tuning.forced(call.operation).unwrap_or_else(|| choose(call)), call, schedule);
    }
}

/// The bytes of all the ranks' blocks, or of the one vector. Every rank gets the same number.
pub(super) fn volume(call: &Call) -> usize {
    let size = call.team.size();
    match call.operation {
        Gather => call.bytes(call.input) * size,
        Scatter => call.bytes(call.output) * size,
        AllGather | AllGatherVarying => (0..size).map(|rank| call.bytes(call.received(rank))).sum(),
        GatherVarying | ScatterVarying | AllToAllVarying => 0,
        _ => call.bytes(call.input),
    }
}

pub(super) fn choose(call: &Call) -> Algorithm {
    let (size, bytes) = (call.team.size(), volume(call));
    let (small, block) = (bytes <= SMALL, bytes / size);
    match call.operation {
        Broadcast if small || size <= 2 || block < BLOCK => Tree,
        Broadcast if block >= 16 * BLOCK => Pipeline,
        Broadcast => Ring,
        Gather | Scatter if size > FEW && block < BLOCK / 4 => Tree,
        AllGather | AllGatherVarying if size <= FEW => Flat,
        AllGather | AllGatherVarying if block < BLOCK / 4 => Doubling,
        AllGather | AllGatherVarying => Ring,
        AllToAll if size > 2 * FEW && block <= TINY_BLOCK => Doubling,
        Reduce if block < BLOCK || size <= 2 || size > MANY => Tree,
        Reduce => Blocks,
        AllReduce if small => Doubling,
        AllReduce if size.is_power_of_two() || block < BLOCK => Halving,
        ReduceScatter if size > FEW && (small || (size > MANY && !call.commutative)) => Tree,
        ReduceScatter if size <= MANY => Blocks,
        AllReduce | ReduceScatter => Ring,
        Barrier => Doubling,
        Scan | ExclusiveScan if block < 8 * BLOCK => Doubling,
        operation => operation.algorithms()[0],
    }
}
