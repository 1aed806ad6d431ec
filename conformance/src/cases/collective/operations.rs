//! Every operation and every algorithm against the serial oracle.

use polyrail::collective::{Algorithm, Operation};
use polyrail::{Comm, Result};

use super::inter;
use super::oracle::check;
use crate::case::{Case, case};
use crate::support::MOMENT;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(as_selected),
        case!(every_algorithm).once(),
        case!(every_algorithm_on_all_sizes).ranks(6).once(),
        case!(every_algorithm_without_buffering).config(|config| config.synchronous(true)).once(),
        case!(two_levels).ranks(3).once(),
        case!(large_payloads).once(),
        case!(staged_payloads_go_round_their_slots).ranks(3).once().skip_if(
            |world| !world.engine().transport().split('+').any(|rail| rail == "shm"),
            "its slots are for shared memory",
        ),
        case!(barrier_waits_for_the_last).ranks(2).once(),
        case!(inter_one_and_the_rest).ranks(2).once(),
        case!(inter_one_and_three).ranks(4).once(),
        case!(inter_two_and_three).ranks(5).once(),
    ]
}

/// Nothing, fewer elements than ranks, and enough to be reduced straight out of the rail.
const LENGTHS: [usize; 3] = [0, 2, 1201];

fn check_all(comm: &Comm, lengths: &[usize]) -> Result<()> {
    Operation::all().try_for_each(|operation| lengths.iter().try_for_each(|&len| check(comm, operation, len)))
}

fn as_selected(world: &Comm) -> Result<()> {
    check_all(world, &[2])
}

fn forcing(world: &Comm, operation: Operation, algorithm: Algorithm) -> Result<Comm> {
    world.duplicate_with(world.tuning().algorithm(operation, algorithm))
}

fn every_algorithm(world: &Comm) -> Result<()> {
    check_algorithms(world, &LENGTHS)
}

/// The two parts of each split run side by side, and between them have every size up to the world's.
fn every_algorithm_on_all_sizes(world: &Comm) -> Result<()> {
    for boundary in 0..=world.size() / 2 {
        let part = world.split(usize::from(world.rank() < boundary), 0)?.expect("it gave a colour");
        check_algorithms(&part, &[part.size() + 1])?;
    }
    Ok(())
}

/// Every send waits for its receive, as a large one does.
fn every_algorithm_without_buffering(world: &Comm) -> Result<()> {
    check_algorithms(world, &[world.size() + 1])
}

fn check_algorithms(world: &Comm, lengths: &[usize]) -> Result<()> {
    for operation in Operation::all() {
        for &algorithm in operation.algorithms() {
            let comm = forcing(world, operation, algorithm)?;
            lengths.iter().try_for_each(|&len| check(&comm, operation, len))?;
        }
    }
    Ok(())
}

fn two_levels(world: &Comm) -> Result<()> {
    let comm = world.duplicate_with(world.tuning().ranks_per_host(2).host_priority(99))?;
    for operation in [Operation::Barrier, Operation::Broadcast, Operation::Reduce, Operation::AllReduce] {
        LENGTHS.iter().try_for_each(|&len| check(&comm, operation, len))?;
    }
    Ok(())
}

fn large_payloads(world: &Comm) -> Result<()> {
    const WORDS: usize = 40_001;
    check(world, Operation::AllReduce, WORDS)?;
    check(world, Operation::AllToAll, WORDS / world.size())?;
    // Several segments, on few ranks since each is the root in turn.
    let Some(few) = world.subset(&Vec::from_iter(0..world.size().min(3)))? else { return Ok(()) };
    for operation in [Operation::Broadcast, Operation::Scan, Operation::ExclusiveScan] {
        check(&forcing(&few, operation, Algorithm::Pipeline)?, operation, WORDS)?;
    }
    Ok(())
}

/// Each block fills more slots than there are, and ends within one.
fn staged_payloads_go_round_their_slots(world: &Comm) -> Result<()> {
    use Operation::*;
    const BLOCK: usize = 3 * (128 << 10) / 8 + 1001;
    let Some(three) = world.subset(&[0, 1, 2])? else { return Ok(()) };
    for operation in Operation::all().filter(|operation| operation.algorithms().contains(&Algorithm::Staged)) {
        let len = if matches!(operation, Broadcast | Reduce | AllReduce) { 3 * BLOCK + 1 } else { BLOCK };
        check(&forcing(&three, operation, Algorithm::Staged)?, operation, len)?;
    }
    Ok(())
}

/// One rank holds back while the others, who are in the barrier, check that it has not ended.
fn barrier_waits_for_the_last(world: &Comm) -> Result<()> {
    let forced = Operation::Barrier.algorithms().iter().map(|&algorithm| forcing(world, Operation::Barrier, algorithm));
    let two_levels = world.duplicate_with(world.tuning().ranks_per_host(2));
    for (round, comm) in forced.chain([two_levels]).enumerate() {
        let (comm, late) = (comm?, (2 * round + 1) % world.size());
        let early = (comm.rank() != late).then(|| comm.start().barrier()).map(|mut barrier| {
            assert!(!barrier.wait_timeout(MOMENT), "the barrier ended without rank {late}");
            barrier
        });
        world.barrier()?;
        early.unwrap_or_else(|| comm.start().barrier()).wait()?;
    }
    Ok(())
}

/// Once through the leaders, and once directly.
fn check_inter(world: &Comm, first: usize, second: usize) -> Result<()> {
    let Some(comm) = inter(world, first, second)? else { return Ok(()) };
    for priority in [0, 40] {
        check_all(&comm.duplicate_with(comm.tuning().inter_crossover(1).inter_priority(priority))?, &LENGTHS)?;
    }
    Ok(())
}

fn inter_one_and_the_rest(world: &Comm) -> Result<()> {
    inter(world, world.size() - 1, 1)?.map_or(Ok(()), |comm| check_all(&comm, &[3]))
}

fn inter_one_and_three(world: &Comm) -> Result<()> {
    check_inter(world, 1, 3)
}

fn inter_two_and_three(world: &Comm) -> Result<()> {
    check_inter(world, 2, 3)
}
