//! What makes ranks notice that they disagree on a call.
//!
//! Every message carries its call's [`Signature`]. That is enough if each rank but rank 0 waits for a message from a
//! lower rank, directly or through others: the lowest rank that disagrees with rank 0 then gets a wrong signature, or
//! none. Operations that have no such dependency of their own get empty messages that add it.

use polyrail_engine::Signature;

use crate::Operation::*;
use crate::{Arguments, Call, Region, Schedule, Team};

pub(crate) fn compute_signature(arguments: &Arguments, call: &Call) -> Signature {
    let (inter, is_root) = (call.team.is_inter(), call.root().is_none());
    let digest = |lengths: &mut dyn Iterator<Item = usize>| Signature::new(call.operation, lengths).to_bits();
    let length = match call.operation {
        GatherVarying | ScatterVarying | AllToAllVarying => 0,
        AllGatherVarying if inter => 0,
        AllGatherVarying => digest(&mut (0..call.team.size()).map(|rank| call.received(rank).len())),
        ReduceScatter if !inter => digest(&mut (0..call.team.size()).map(|rank| call.sent(rank).len())),
        Gather if is_root => call.received(0).len(),
        Scatter if is_root => call.sent(0).len(),
        Scatter => call.output.len(),
        // Between two groups each direction has a length of its own, and only the sum is the same in both.
        AllGather | AllToAll => call.sent(0).len() + call.received(0).len(),
        _ => call.input.len().max(call.output.len()),
    };
    // By its rank in the world, since each group of an inter-communicator has a rank of every number.
    let group = if is_root { call.team.group() } else { call.team.peers() };
    let root = group.member(call.root_rank()).filter(|_| has_root(call)).unwrap_or(0);
    Signature::new(call.operation, [arguments.reduction.into(), call.element, root, length])
}

fn has_root(call: &Call) -> bool {
    matches!(call.operation, Broadcast | Gather | GatherVarying | Scatter | ScatterVarying | Reduce)
}

/// Adds the empty messages of the check. They must be the schedule's first, so that no mismatch can hold them back.
pub(crate) fn add_check_messages(arguments: &Arguments, call: &Call, schedule: &mut Schedule) {
    let (team, is_root) = (&call.team, call.root().is_none());
    // The engine finds ranks that wait for each other in vain only among calls with tag 0.
    let needs_chain = arguments.has_tag || matches!(call.operation, Gather | GatherVarying | Reduce);
    if team.is_inter() {
        let is_sole_root = has_root(call) && is_root;
        if needs_chain && !is_sole_root {
            add_chain(&team.local(), schedule);
        }
        if is_sole_root || (team.rank() == 0 && (has_root(call) || needs_chain)) {
            let peer = team.peer(call.root().filter(|_| has_root(call)).unwrap_or(0));
            schedule.send(peer, Region::EMPTY);
            schedule.receive(peer, Region::EMPTY);
        }
    } else if needs_chain {
        add_chain(team, schedule);
    } else if has_root(call) && call.root_rank() != 0 {
        // Every other rank waits for the root.
        if is_root {
            schedule.receive(team.peer(0), Region::EMPTY);
        } else if team.rank() == 0 {
            schedule.send(team.peer(call.root_rank()), Region::EMPTY);
        }
    }
}

/// Makes each rank of `team` wait for the one before it.
fn add_chain(team: &Team, schedule: &mut Schedule) {
    if team.rank() + 1 < team.size() {
        schedule.send(team.peer(team.rank() + 1), Region::EMPTY);
    }
    if let Some(previous) = team.rank().checked_sub(1) {
        schedule.receive(team.peer(previous), Region::EMPTY);
    }
}
