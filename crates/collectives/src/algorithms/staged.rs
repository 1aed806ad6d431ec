//! Algorithms for one host. Data is copied once into a few slots that the neighbours map, and they read or reduce it
//! where it lies. The slots stay in the cache however large the payload is, and no system call is made.

use std::ops::Range;

use super::direct::others;
use crate::{Call, Operation, Region, Schedule, Side};

const SLOT_BYTES: usize = 128 << 10;
/// A broadcast's root may be this many slots ahead of its slowest reader.
const BROADCAST_SLOTS: usize = 8;
/// One slot is being filled, one is being read, and one allows for a reader that is late.
const SLOTS: usize = 3;

/// Slots that are used in turn. The schedule waits for a slot's readers before it is filled again.
struct Slots {
    all: Region,
    count: usize,
    used: usize,
}

impl Slots {
    fn new(schedule: &mut Schedule, count: usize, len: usize) -> Self {
        Self { all: schedule.shared(count * len), count, used: 0 }
    }

    fn next(&mut self, len: usize) -> Region {
        self.used += 1;
        self.all.block((self.used - 1) % self.count, self.count).part(0..len)
    }

    fn filled(&mut self, schedule: &mut Schedule, from: Region) -> Region {
        let slot = self.next(from.len());
        schedule.copy(from, slot);
        slot
    }
}

/// The elements of a slot, and the slotfuls that cover blocks of up to `longest` elements.
fn slotfuls(call: &Call, longest: usize) -> (usize, impl Iterator<Item = Range<usize>> + use<>) {
    let len = (SLOT_BYTES / call.element).min(longest).max(1);
    (len, (0..longest.div_ceil(len).max(1)).map(move |index| index * len..(index + 1) * len))
}

/// As much of `range` as the block has.
fn within(block: Region, range: &Range<usize>) -> Region {
    block.part(range.start.min(block.len())..range.end.min(block.len()))
}

fn publish(call: &Call, schedule: &mut Schedule, slot: Region) {
    others(call).for_each(|rank| schedule.send(call.team.peer(rank), slot));
}

/// Receives that range of every other rank's block. `own` is this rank's.
fn collect(call: &Call, schedule: &mut Schedule, own: Region, range: &Range<usize>) {
    others(call).for_each(|rank| schedule.receive(call.team.peer(rank), within(call.received(rank), range)));
    schedule.copy(own, within(call.received(call.team.rank()), range));
    schedule.wait_for_receives();
}

pub(super) fn broadcast(call: &Call, schedule: &mut Schedule) {
    let (len, ranges) = slotfuls(call, call.output.len());
    let parts = ranges.map(|range| within(call.output, &range));
    if let Some(root) = call.root() {
        return parts.for_each(|part| {
            schedule.receive(call.team.peer(root), part);
            schedule.wait_for_receives();
        });
    }
    let mut slots = Slots::new(schedule, BROADCAST_SLOTS, len);
    for part in parts {
        let slot = slots.filled(schedule, part);
        publish(call, schedule, slot);
    }
}

pub(super) fn all_gather(call: &Call, schedule: &mut Schedule) {
    let longest = (0..call.team.size()).map(|rank| call.received(rank).len()).max();
    let (len, ranges) = slotfuls(call, longest.unwrap_or(0));
    let mut slots = Slots::new(schedule, SLOTS, len);
    for range in ranges {
        let own = within(call.input, &range);
        let slot = slots.filled(schedule, own);
        publish(call, schedule, slot);
        collect(call, schedule, own, &range);
    }
}

/// A reduce, an all-reduce or a reduce-scatter, whose reduction is commutative, among two ranks or more.
///
/// Each block goes once round the ring of slots, gathering operands, and ends with its owner.
pub(super) fn reduce(call: &Call, schedule: &mut Schedule) {
    let (team, size) = (&call.team, call.team.size());
    let scatters = call.operation == Operation::ReduceScatter;
    let block = |rank: usize| if scatters { call.sent(rank) } else { call.input.block(rank, size) };
    let (len, ranges) = slotfuls(call, (0..size).map(|rank| block(rank).len()).max().unwrap_or(0));
    let mut slots = Slots::new(schedule, SLOTS, len);
    for range in ranges {
        let mut partial = slots.filled(schedule, within(block(team.before(1)), &range));
        for step in 2..=size {
            schedule.send(team.peer(team.after(1)), partial);
            let ours = within(block(team.before(step)), &range);
            partial = if scatters && step == size { within(call.output, &range) } else { slots.next(ours.len()) };
            schedule.absorb(team.peer(team.before(1)), Side::Left, ours, partial);
        }
        match (call.operation, call.root()) {
            (Operation::AllReduce, _) => {
                publish(call, schedule, partial);
                collect(call, schedule, partial, &range);
            }
            (Operation::Reduce, Some(root)) => schedule.send(team.peer(root), partial),
            (Operation::Reduce, None) => collect(call, schedule, partial, &range),
            _ => {}
        }
    }
}
