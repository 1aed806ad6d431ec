//! Inter-communicators through their leaders: one message crosses each way, and trees do the rest.

use super::Tuned;
use super::basic::{hand_round, total_of_other_group};
use crate::Operation::*;
use crate::{Call, Component, Offer, Operation, Region, Schedule, Site, Team, Tuning};

pub(crate) struct Inter;

impl Component for Inter {
    fn name(&self) -> &str {
        "inter"
    }

    fn offer(&self, team: &Team, _: &Site, tuning: &Tuning) -> Option<Offer> {
        let operations = [Barrier, Broadcast, Gather, Scatter, AllGather, Reduce, AllReduce, ReduceScatter];
        let large = team.remote_size()?.max(team.size()) >= tuning.inter_crossover;
        large.then(|| Offer::new(tuning.inter_priority, operations))
    }

    fn plan(&self, call: &Call, schedule: &mut Schedule) {
        let (team, leads) = (&call.team, call.team.rank() == 0);
        match (call.operation, call.root()) {
            (Broadcast | Scatter, None) => schedule.send(team.peer(0), call.input),
            (Gather | Reduce, None) => schedule.receive(team.peer(0), call.output),
            (Broadcast | Scatter, Some(root)) => {
                let whole = call.operation == Scatter && leads;
                let arrived = if whole { schedule.scratch(team.size() * call.output.len()) } else { call.output };
                if leads {
                    schedule.receive(team.peer(root), arrived);
                }
                Tuned.plan(&call.phase(call.operation, &team.local(), 0, arrived, call.output), schedule);
            }
            (Gather | Reduce, Some(root)) => send_across(call, schedule, call.operation, root),
            (operation, _) => {
                send_across(call, schedule, if operation == AllGather { Gather } else { Reduce }, 0);
                let total = total_of_other_group(call, schedule);
                if leads {
                    schedule.receive(team.peer(0), total);
                    schedule.wait_for_receives();
                }
                Tuned.plan(&hand_round(call, total), schedule);
            }
        }
    }
}

/// Gathers or reduces this group's inputs at its leader, who sends the result to `peer` of the other group.
fn send_across(call: &Call, schedule: &mut Schedule, operation: Operation, peer: usize) {
    let (team, leads) = (&call.team, call.team.rank() == 0);
    let blocks = if operation == Gather { team.size() } else { 1 };
    let collected = if leads { schedule.scratch(blocks * call.input.len()) } else { Region::EMPTY };
    Tuned.plan(&call.phase(operation, &team.local(), 0, call.input, collected), schedule);
    if leads {
        schedule.send(team.peer(peer), collected);
    }
}
