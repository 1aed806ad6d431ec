//! The simplest algorithm for every operation, on any communicator.

use crate::algorithms::{fold, write};
use crate::{Algorithm, Call, Component, Offer, Operation, Region, Schedule, Site, Team, Tuning};

const PRIORITY: usize = 10;

pub(crate) struct Basic;

impl Component for Basic {
    fn name(&self) -> &str {
        "basic"
    }

    fn offer(&self, _: &Team, _: &Site, _: &Tuning) -> Option<Offer> {
        Some(Offer::new(PRIORITY, Operation::all()))
    }

    fn plan(&self, call: &Call, schedule: &mut Schedule) {
        match call.operation {
            Operation::Barrier | Operation::AllReduce | Operation::ReduceScatter if call.team.is_inter() => {
                reduce_across(call, schedule);
            }
            operation => write(operation.algorithms()[0], call, schedule),
        }
    }
}

/// Each group's leader reduces the other group's operands, and hands the result round its own.
fn reduce_across(call: &Call, schedule: &mut Schedule) {
    let total = total_of_other_group(call, schedule);
    schedule.send(call.team.peer(0), call.input);
    if call.team.rank() == 0 {
        fold(call, schedule, Region::EMPTY, total, 0);
    }
    write(Algorithm::Star, &hand_round(call, total), schedule);
}

/// Where a leader keeps the reduction of the other group.
pub(super) fn total_of_other_group(call: &Call, schedule: &mut Schedule) -> Region {
    let apart = call.operation == Operation::ReduceScatter && call.team.rank() == 0;
    if apart { schedule.scratch(call.input.len()) } else { call.output }
}

/// The call that takes `total` from a leader to its group.
pub(super) fn hand_round<'a>(call: &Call<'a>, total: Region) -> Call<'a> {
    let operation = match (call.operation, call.sent) {
        (Operation::ReduceScatter, Some(_)) => Operation::ScatterVarying,
        (Operation::ReduceScatter, None) => Operation::Scatter,
        _ => Operation::Broadcast,
    };
    Call { sent: call.sent, ..call.phase(operation, &call.team.local(), 0, total, call.output) }
}
