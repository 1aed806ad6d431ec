//! Algorithms in which each rank hears from its predecessor and talks to its successor. They move the fewest bytes.

use super::star_scatter;
use crate::{Call, Operation, Region, Schedule, Side};

/// A pipeline's segments are no smaller than this, and no more than that many.
const SEGMENT_BYTES: usize = 128 << 10;
const MAX_SEGMENTS: usize = 256;

fn segments(call: &Call) -> usize {
    (call.bytes(call.output) / SEGMENT_BYTES).clamp(1, MAX_SEGMENTS)
}

pub(super) fn all_gather(call: &Call, schedule: &mut Schedule) {
    let team = &call.team;
    schedule.copy(call.input, call.received(team.rank()));
    for step in 1..team.size() {
        schedule.send(team.peer(team.after(1)), call.received(team.before(step - 1)));
        schedule.receive(team.peer(team.before(1)), call.received(team.before(step)));
        schedule.wait();
    }
}

/// Each block goes once round the ring, gathering operands, and ends with its owner. Needs a commutative reduction.
pub(super) fn reduce_scatter(call: &Call, schedule: &mut Schedule) {
    let (team, size) = (&call.team, call.team.size());
    let longest = (0..size).map(|rank| call.sent(rank).len()).max().filter(|_| size > 2).unwrap_or(0);
    let spare = [schedule.scratch(longest), schedule.scratch(longest)];
    let mut partial = call.sent(team.before(1));
    for step in 1..size {
        schedule.send(team.peer(team.after(1)), partial);
        let ours = call.sent(team.before(step + 1));
        partial = if step + 1 == size { call.output } else { spare[step % 2].part(0..ours.len()) };
        schedule.receive_combining(team.peer(team.before(1)), Side::Left, ours, partial);
        schedule.wait();
    }
    schedule.copy(partial, call.output);
}

pub(super) fn all_reduce(call: &Call, schedule: &mut Schedule) {
    let block = call.received(call.team.rank());
    reduce_scatter(&call.phase(Operation::ReduceScatter, &call.team, 0, call.input, block), schedule);
    all_gather(&call.phase(Operation::AllGather, &call.team, 0, block, call.output), schedule);
}

/// The root deals the blocks out, and they go round the ring, so that it sends each byte about twice.
pub(super) fn broadcast(call: &Call, schedule: &mut Schedule) {
    let (team, root) = (&call.team, call.root_rank());
    star_scatter(&call.phase(Operation::Scatter, team, root, call.output, call.received(team.rank())), schedule);
    for step in 1..team.size() {
        if team.after(1) != root {
            schedule.send(team.peer(team.after(1)), call.received(team.before(step - 1)));
        }
        if team.rank() != root {
            schedule.receive(team.peer(team.before(1)), call.received(team.before(step)));
        }
        schedule.wait();
    }
}

pub(super) fn pipeline_broadcast(call: &Call, schedule: &mut Schedule) {
    let (team, root, count) = (&call.team, call.root_rank(), segments(call));
    let receive = |schedule: &mut Schedule, index: usize| {
        if team.rank() != root && index < count {
            schedule.receive(team.peer(team.before(1)), call.output.block(index, count));
        }
    };
    receive(schedule, 0);
    for index in 0..count {
        schedule.wait_for_receives();
        receive(schedule, index + 1);
        if team.after(1) != root {
            schedule.send(team.peer(team.after(1)), call.output.block(index, count));
        }
    }
}

/// A pipeline from the first rank to the last.
pub(super) fn scan(call: &Call, schedule: &mut Schedule) {
    let (team, count) = (&call.team, segments(call));
    let earlier = team.rank().checked_sub(1).map(|rank| team.peer(rank));
    let later = (team.rank() + 1 < team.size()).then(|| team.peer(team.rank() + 1));
    let exclusive = call.operation == Operation::ExclusiveScan;
    let running = if exclusive { schedule.scratch(call.input.len()) } else { call.output };
    for index in 0..count {
        let [input, output, running]: [Region; 3] =
            [call.input, call.output, running].map(|all| all.block(index, count));
        match earlier {
            Some(earlier) if exclusive => {
                schedule.copy(input, running);
                schedule.receive(earlier, output);
                schedule.combine(output, running, running);
            }
            Some(earlier) => schedule.receive_combining(earlier, Side::Left, input, running),
            None => schedule.copy(input, running),
        }
        later.into_iter().for_each(|later| schedule.send(later, running));
    }
}
