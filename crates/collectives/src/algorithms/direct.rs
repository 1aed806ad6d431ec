//! Algorithms in which data goes straight from its source to its destination.

use crate::{Call, Operation, Region, Schedule, Side};

/// The peers that a rank has messages under way with.
const WINDOW: usize = 64;
/// The operands that are received side by side take no more room than this, unless the host is crowded.
const STAGED_BYTES: usize = 32 << 10;
const CROWDED_STAGED_BYTES: usize = 1 << 20;

/// The other peers, from this rank's successor on, so that not everyone turns to rank 0 first.
pub(super) fn others<'a>(call: &'a Call) -> impl Iterator<Item = usize> + 'a {
    let (team, peers) = (&call.team, call.team.peer_count());
    (1..=peers).map(move |step| (team.rank() + step) % peers).filter(|&rank| !team.is_me(rank))
}

fn in_windows(call: &Call, schedule: &mut Schedule, mut post: impl FnMut(&mut Schedule, usize)) {
    for (posted, rank) in others(call).enumerate() {
        if posted > 0 && posted % WINDOW == 0 {
            schedule.wait();
        }
        post(schedule, rank);
    }
}

/// Also a broadcast, in which every block is the whole.
pub(crate) fn star_scatter(call: &Call, schedule: &mut Schedule) {
    let team = &call.team;
    if let Some(root) = call.root() {
        return schedule.receive(team.peer(root), call.output);
    }
    in_windows(call, schedule, |schedule, rank| schedule.send(team.peer(rank), call.sent(rank)));
    if !team.is_inter() {
        schedule.copy(call.sent(team.rank()), call.output);
    }
}

pub(super) fn star_gather(call: &Call, schedule: &mut Schedule) {
    let team = &call.team;
    if let Some(root) = call.root() {
        return schedule.send(team.peer(root), call.input);
    }
    in_windows(call, schedule, |schedule, rank| schedule.receive(team.peer(rank), call.received(rank)));
    if !team.is_inter() {
        schedule.copy(call.input, call.received(team.rank()));
    }
}

/// Sends every peer its block and receives one from each.
pub(super) fn exchange(call: &Call, schedule: &mut Schedule) {
    let (team, rank, peers) = (&call.team, call.team.rank(), call.team.peer_count());
    // Both groups of an inter-communicator count round one circle, so that their windows face each other.
    let circle = peers.max(team.size());
    let exists = |other: &usize| *other < peers && !team.is_me(*other);
    for first in (0..circle).step_by(WINDOW) {
        if first > 0 {
            schedule.wait();
        }
        let steps = first..circle.min(first + WINDOW);
        for to in steps.clone().map(|step| (rank + step) % circle).filter(exists) {
            schedule.send(team.peer(to), call.sent(to));
        }
        for from in steps.map(|step| (rank + circle - step) % circle).filter(exists) {
            schedule.receive(team.peer(from), call.received(from));
        }
    }
    if !team.is_inter() {
        schedule.copy(call.sent(rank), call.received(rank));
    }
}

/// Reduces one operand from each peer, with `ours` in this rank's place, going round from rank `first`.
pub(crate) fn fold(call: &Call, schedule: &mut Schedule, ours: Region, into: Region, first: usize) {
    let (team, peers, len) = (&call.team, call.team.peer_count(), into.len());
    if peers == 2 && !team.is_inter() {
        let other = team.after(1);
        return schedule.receive_combining(team.peer(other), Side::of(other, team.rank()), ours, into);
    }
    let room = if call.site.crowded { CROWDED_STAGED_BYTES } else { STAGED_BYTES };
    let batch = (room / call.bytes(into).max(1)).clamp(1, WINDOW).min(peers);
    let slots = schedule.scratch(if batch > 1 { batch * len } else { 0 });
    // In place, `ours` must last until its turn, and may be on its way to the others.
    let partial = if into.overlaps(call.input) { schedule.scratch(len) } else { into };
    let order: Vec<usize> = (first..peers).chain(0..first).collect();
    let mut total = None;
    for ranks in order.chunks(batch) {
        let operand = |slot: usize| if team.is_me(ranks[slot]) { ours } else { slots.block(slot, batch) };
        for (slot, &rank) in ranks.iter().enumerate().filter(|&(_, &rank)| batch > 1 && !team.is_me(rank)) {
            schedule.receive(team.peer(rank), operand(slot));
        }
        schedule.wait_for_receives();
        for (slot, &rank) in ranks.iter().enumerate() {
            let result = if Some(&rank) == order.last() { into } else { partial };
            match (total.replace(result), batch > 1 || team.is_me(rank)) {
                (None, true) => total = Some(operand(slot)),
                (None, false) => schedule.receive(team.peer(rank), result),
                (Some(left), true) => schedule.combine(left, operand(slot), result),
                (Some(left), false) => schedule.receive_combining(team.peer(rank), Side::Right, left, result),
            }
        }
    }
    schedule.wait_for_receives();
    schedule.copy(total.unwrap_or(into), into);
}

pub(super) fn star_reduce(call: &Call, schedule: &mut Schedule) {
    match call.root() {
        Some(root) => schedule.send(call.team.peer(root), call.input),
        None => fold(call, schedule, call.input, call.output, 0),
    }
}

pub(super) fn flat_all_reduce(call: &Call, schedule: &mut Schedule) {
    others(call).for_each(|rank| schedule.send(call.team.peer(rank), call.input));
    fold(call, schedule, call.input, call.output, 0);
}

pub(super) fn reduce_scatter(call: &Call, schedule: &mut Schedule) {
    let rank = call.team.rank();
    others(call).for_each(|rank| schedule.send(call.team.peer(rank), call.sent(rank)));
    fold(call, schedule, call.sent(rank), call.output, if call.commutative { rank } else { 0 });
}

/// Reduces this rank's block into `block`, and returns the call that gathers the blocks.
fn reduce_blocks<'a>(call: &Call<'a>, schedule: &mut Schedule, block: Region, gather: Operation) -> Call<'a> {
    reduce_scatter(&call.phase(Operation::ReduceScatter, &call.team, 0, call.input, block), schedule);
    call.phase(gather, &call.team, call.root_rank(), block, call.output)
}

pub(super) fn block_all_reduce(call: &Call, schedule: &mut Schedule) {
    let block = call.received(call.team.rank());
    exchange(&reduce_blocks(call, schedule, block, Operation::AllGather), schedule);
}

pub(super) fn block_reduce(call: &Call, schedule: &mut Schedule) {
    let (rank, size) = (call.team.rank(), call.team.size());
    let block = match call.root() {
        Some(_) => schedule.scratch(call.input.block(rank, size).len()),
        None => call.received(rank),
    };
    star_gather(&reduce_blocks(call, schedule, block, Operation::Gather), schedule);
}
