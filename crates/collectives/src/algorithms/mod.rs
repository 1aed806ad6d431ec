//! The algorithms, by their pattern of messages.
//!
//! All but the rings combine operands in rank order, or do so when the reduction is not commutative. None depends on the
//! order in which messages arrive, and every rank gets the same bits.

mod direct;
mod doubling;
mod ring;
mod staged;
mod tree;

pub(crate) use direct::{fold, star_scatter};

use crate::{Algorithm, Call, Operation, Schedule};

/// 1, 2, 4 and so on, below `size`.
fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit)
}

/// Writes `call` by one of its operation's algorithms. Its output is complete for the steps that follow.
///
/// A barrier is a reduction of nothing.
pub(crate) fn write(algorithm: Algorithm, call: &Call, schedule: &mut Schedule) {
    use Algorithm::*;
    use Operation::*;
    let write: fn(&Call, &mut Schedule) = match (call.operation, algorithm) {
        (Barrier, Doubling) => doubling::barrier,
        (Barrier | AllReduce, Flat) => direct::flat_all_reduce,
        (AllReduce, Doubling) => doubling::all_reduce,
        (AllReduce | Reduce | ReduceScatter, Staged) if call.commutative && call.team.size() > 1 => staged::reduce,
        (AllReduce, Ring) if call.commutative => ring::all_reduce,
        (AllReduce, Halving | Ring | Staged) => doubling::halving_all_reduce,
        (AllReduce, Blocks) => direct::block_all_reduce,
        (Barrier | AllReduce, _) => {
            write(algorithm, &call.phase(Reduce, &call.team, 0, call.input, call.output), schedule);
            return write(algorithm, &call.phase(Broadcast, &call.team, 0, call.output, call.output), schedule);
        }
        (Broadcast, Tree) => tree::broadcast,
        (Broadcast, Staged) => staged::broadcast,
        (Broadcast, Ring) => ring::broadcast,
        (Broadcast, Pipeline) => ring::pipeline_broadcast,
        (Gather, Tree) => tree::gather,
        (Scatter, Tree) => tree::scatter,
        (Broadcast | Scatter | ScatterVarying, _) => direct::star_scatter,
        (Gather | GatherVarying, _) => direct::star_gather,
        (AllGather | AllGatherVarying, Doubling) => doubling::all_gather,
        (AllGather | AllGatherVarying, Ring) => ring::all_gather,
        (AllGather | AllGatherVarying, Staged) => staged::all_gather,
        (AllToAll, Doubling) => doubling::all_to_all,
        (AllGather | AllGatherVarying | AllToAll | AllToAllVarying, _) => direct::exchange,
        (Reduce, Tree) => tree::reduce,
        (Reduce, Blocks | Staged) => direct::block_reduce,
        (Reduce, _) => direct::star_reduce,
        (ReduceScatter, Ring) if call.commutative => ring::reduce_scatter,
        (ReduceScatter, Ring | Blocks | Staged) => direct::reduce_scatter,
        (ReduceScatter, _) => {
            let total = schedule.scratch(if call.team.rank() == 0 { call.input.len() } else { 0 });
            write(algorithm, &call.phase(Reduce, &call.team, 0, call.input, total), schedule);
            let scatter = Call { sent: call.sent, ..call.phase(Scatter, &call.team, 0, total, call.output) };
            return write(if call.sent.is_some() { Star } else { algorithm }, &scatter, schedule);
        }
        (Scan | ExclusiveScan, Doubling) => doubling::scan,
        (Scan | ExclusiveScan, _) => ring::scan,
        (operation, _) => unreachable!("{operation} has no algorithm"),
    };
    write(call, schedule);
    schedule.wait_for_receives();
}
