//! Algorithms whose partners are at doubling distances, and that take a logarithmic number of rounds.

use super::distances;
use crate::{Call, Operation, Peer, Region, Schedule, Side};

/// Dissemination.
pub(super) fn barrier(call: &Call, schedule: &mut Schedule) {
    let team = &call.team;
    for distance in distances(team.size()) {
        schedule.send(team.peer(team.after(distance)), Region::EMPTY);
        schedule.receive(team.peer(team.before(distance)), Region::EMPTY);
        schedule.wait_for_receives();
    }
}

/// Runs an all-reduce among a power of two of the ranks. Each of the others leaves its part to its neighbour.
///
/// `body` gets this rank's operand, and its partner in each round with the side that the partner stands on.
fn in_hypercube(call: &Call, schedule: &mut Schedule, body: fn(&Call, &mut Schedule, Region, &[(Peer, Side)])) {
    let (team, rank) = (&call.team, call.team.rank());
    let corners = 1 << team.size().ilog2();
    let pairs = team.size() - corners;
    let neighbour = (rank < 2 * pairs).then(|| team.peer(rank ^ 1));
    let mut ours = call.input;
    if let Some(neighbour) = neighbour {
        if rank % 2 == 0 {
            schedule.send(neighbour, call.input);
            return schedule.receive(neighbour, call.output);
        }
        schedule.receive_combining(neighbour, Side::Left, ours, call.output);
        ours = call.output;
    }
    let corner = if neighbour.is_some() { rank / 2 } else { rank - pairs };
    let partner = |other: usize| (team.peer(other + pairs.min(other + 1)), Side::of(other, corner));
    let partners: Vec<_> = distances(corners).map(|distance| partner(corner ^ distance)).collect();
    if partners.is_empty() {
        schedule.copy(ours, call.output);
    }
    body(call, schedule, ours, &partners);
    if let Some(neighbour) = neighbour {
        schedule.send(neighbour, call.output);
    }
}

pub(super) fn all_reduce(call: &Call, schedule: &mut Schedule) {
    in_hypercube(call, schedule, |call, schedule, mut ours, partners| {
        for &(partner, side) in partners {
            schedule.send(partner, ours);
            schedule.receive_combining(partner, side, ours, call.output);
            ours = call.output;
        }
    });
}

/// Rabenseifner's: each round halves what a rank reduces, and the halves then come together the same way back.
pub(super) fn halving_all_reduce(call: &Call, schedule: &mut Schedule) {
    fn halve(schedule: &mut Schedule, ours: Region, result: Region, partners: &[(Peer, Side)]) {
        let Some((&(partner, side), later)) = partners.split_first() else { return };
        let [given, kept] = side.order(0, 1);
        schedule.send(partner, ours.block(given, 2));
        schedule.receive_combining(partner, side, ours.block(kept, 2), result.block(kept, 2));
        halve(schedule, result.block(kept, 2), result.block(kept, 2), later);
        schedule.send(partner, result.block(kept, 2));
        schedule.receive(partner, result.block(given, 2));
    }
    in_hypercube(call, schedule, |call, schedule, ours, partners| halve(schedule, ours, call.output, partners));
}

/// Bruck's: each round doubles the run of blocks, from this rank's on, that it holds.
pub(super) fn all_gather(call: &Call, schedule: &mut Schedule) {
    let (team, size) = (&call.team, call.team.size());
    let mut starts = vec![0];
    for step in 0..size {
        starts.push(starts[step] + call.received(team.after(step)).len());
    }
    let held = schedule.scratch(starts[size]);
    let run = |first: usize, count: usize| held.part(starts[first]..starts[first + count]);
    schedule.copy(call.input, run(0, 1));
    for distance in distances(size) {
        let count = distance.min(size - distance);
        schedule.send(team.peer(team.before(distance)), run(0, count));
        schedule.receive(team.peer(team.after(distance)), run(distance, count));
        schedule.wait_for_receives();
    }
    (0..size).for_each(|step| schedule.copy(run(step, 1), call.received(team.after(step))));
}

/// Bruck's: a block travels each distance that is a bit of how far it has to go.
pub(super) fn all_to_all(call: &Call, schedule: &mut Schedule) {
    let (team, size, len) = (&call.team, call.team.size(), call.sent(0).len());
    let (outgoing, incoming) = (schedule.scratch(size / 2 * len), schedule.scratch(size / 2 * len));
    // The block with `way` to go waits where the one that has come that far will end.
    let place = |way: usize| call.received(team.before(way));
    (0..size).for_each(|way| schedule.copy(call.sent(team.after(way)), place(way)));
    for distance in distances(size) {
        let moving = || (0..size).filter(|way| way & distance != 0).enumerate();
        let slot = |packet: Region, slot: usize| packet.part(slot * len..(slot + 1) * len);
        moving().for_each(|(index, way)| schedule.copy(place(way), slot(outgoing, index)));
        let filled = 0..moving().count() * len;
        schedule.send(team.peer(team.after(distance)), outgoing.part(filled.clone()));
        schedule.receive(team.peer(team.before(distance)), incoming.part(filled));
        moving().for_each(|(index, way)| schedule.copy(slot(incoming, index), place(way)));
    }
}

pub(super) fn scan(call: &Call, schedule: &mut Schedule) {
    let (team, rank, len) = (&call.team, call.team.rank(), call.input.len());
    let exclusive = call.operation == Operation::ExclusiveScan;
    // The reduction of the run of ranks that ends with this one.
    let running = if exclusive { schedule.scratch(len) } else { call.output };
    let theirs = schedule.scratch(len);
    schedule.copy(call.input, running);
    for distance in distances(team.size()) {
        if rank + distance < team.size() {
            schedule.send(team.peer(rank + distance), running);
        }
        if let Some(earlier) = rank.checked_sub(distance) {
            schedule.receive(team.peer(earlier), theirs);
            schedule.combine(theirs, running, running);
            match distance {
                1 if exclusive => schedule.copy(theirs, call.output),
                _ if exclusive => schedule.combine(theirs, call.output, call.output),
                _ => {}
            }
        }
    }
}
