//! Ranks that share a host, where a message costs little and a round costs a cache miss or a context switch.
//!
//! Across hosts it works on two levels: within each host, and among one leader of each.

use super::{Tuned, tuned};
use crate::Algorithm::*;
use crate::Operation::*;
use crate::algorithms::write;
use crate::{Algorithm, Call, Component, Offer, Operation, Region, Schedule, Site, Team, Tuning};

/// So many ranks may all talk to each other at once. For more, a star sends far fewer messages.
const FEW: usize = 4;
/// The most ranks that one rank serves directly.
const MANY: usize = 64;
/// A rank takes in at most this many bytes in a flat reduction.
const FLAT_BYTES: usize = 8 << 10;
/// From this size on, a block is worth a message of its own.
const BLOCK: usize = 4 << 10;
/// A smaller block is copied through the ring at least as fast as its readers can be told where it lies.
const STAGED_FROM: usize = (32 << 10) + 1;

pub(crate) struct Host;

impl Component for Host {
    fn name(&self) -> &str {
        "host"
    }

    fn offer(&self, team: &Team, site: &Site, tuning: &Tuning) -> Option<Offer> {
        let operations: &[Operation] = match site.host_count() {
            _ if team.is_inter() => return None,
            1 if site.shares_memory() => &[
                Barrier,
                Broadcast,
                Gather,
                Scatter,
                AllGather,
                AllGatherVarying,
                AllToAll,
                Reduce,
                AllReduce,
                ReduceScatter,
            ],
            hosts if (2..team.size()).contains(&hosts) => &[Barrier, Broadcast, Reduce, AllReduce],
            _ => return None,
        };
        let free = operations.iter().copied().filter(|&operation| tuning.forced(operation).is_none());
        Some(Offer::new(tuning.host_priority, free))
    }

    fn plan(&self, call: &Call, schedule: &mut Schedule) {
        let reorders = matches!(call.operation, Reduce | AllReduce) && !call.site.is_in_rank_order();
        match call.site.host_count() {
            1 => within_host(call, schedule),
            _ if reorders && !call.commutative => Tuned.plan(call, schedule),
            _ => across_hosts(call, schedule),
        }
    }
}

fn within_host(call: &Call, schedule: &mut Schedule) {
    let chosen = call.site.shares_memory().then(|| choose(call)).flatten();
    write(chosen.unwrap_or_else(|| tuned::choose(call)), call, schedule);
}

/// `None` where a host is no different from a network.
fn choose(call: &Call) -> Option<Algorithm> {
    let (size, bytes, crowded) = (call.team.size(), tuned::volume(call), call.site.crowded);
    let few = size <= FEW;
    let blocks = bytes / size >= BLOCK;
    let stages = crowded && size > 2 && bytes / size >= STAGED_FROM;
    Some(match call.operation {
        _ if size > MANY => return None,
        Barrier | AllReduce if few && bytes * (size - 1) <= FLAT_BYTES => Flat,
        // Between cores that share no cache, filling a slot costs twice a copy through the rail. Many readers repay that.
        Broadcast if bytes >= STAGED_FROM && size > if crowded { 2 } else { 2 * FEW - 1 } => Staged,
        AllGather | AllGatherVarying if stages => Staged,
        Reduce | AllReduce | ReduceScatter if stages && call.commutative => Staged,
        Reduce if blocks && size > 2 => Blocks,
        // Ranks that share a core share its cache too, which blocks from all of them at once would overflow.
        AllReduce if blocks && crowded && size > 2 => Halving,
        AllReduce if blocks => Blocks,
        Barrier | AllReduce | Broadcast | Reduce if crowded => Star,
        Broadcast | Reduce if size <= 2 * FEW && bytes <= BLOCK => Star,
        Gather | Scatter => Star,
        AllGather | AllGatherVarying if crowded || few || blocks => Flat,
        AllToAll => Flat,
        ReduceScatter => Blocks,
        _ => return None,
    })
}

fn across_hosts(call: &Call, schedule: &mut Schedule) {
    let (team, site, root) = (&call.team, call.site, call.root_rank());
    // The root leads its own host, which saves a hop.
    let mut leaders = site.leaders.clone();
    leaders[site.host(root)] = root;
    let leader = site.neighbours.partition_point(|&rank| rank < leaders[site.host(team.rank())]);
    let (leaders, neighbours) = (team.subset(&leaders), team.subset(&site.neighbours).expect("a rank is on its host"));

    let mut operand = call.input;
    if call.operation != Broadcast {
        operand = match (call.operation, &leaders) {
            (_, None) => Region::EMPTY,
            (Reduce, _) if call.root().is_some() => schedule.scratch(call.input.len()),
            _ => call.output,
        };
        within_host(&call.phase(Reduce, &neighbours, leader, call.input, operand), schedule);
    }
    if let Some(leaders) = &leaders {
        Tuned.plan(&call.phase(call.operation, leaders, site.host(root), operand, call.output), schedule);
    }
    if call.operation != Reduce {
        within_host(&call.phase(Broadcast, &neighbours, leader, call.output, call.output), schedule);
    }
}
