//! Bad arguments, ranks that disagree, and ranks that fail.

use polyrail::collective::{Algorithm, Operation};
use polyrail::reduction::{Max, Sum};
use polyrail::{Comm, ErrorKind, Result, Root};

use super::inter;
use crate::case::{Case, case};
use crate::start::Start;
use crate::support::{assert_fails, unwind};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(bad_arguments_change_nothing).ranks(2).once(),
        case!(inter_has_no_scans_and_nothing_in_place).ranks(2).once(),
        case!(ranks_that_disagree_get_an_error).ranks(2),
        case!(panic_in_a_reduction_fails_it_everywhere).ranks(2),
        case!(starting failure_reaches_every_rank_and_survivors_go_on).ranks(2),
        case!(starting survivors_agree_although_another_fails).ranks(3).once(),
    ]
}

fn bad_arguments_change_nothing(world: &Comm) -> Result<()> {
    let size = world.size();
    if world.rank() == 0 {
        assert_fails!(world.broadcast(size, &mut [0u8]), ErrorKind::BadRank { .. });
        let refused = [
            world.broadcast(Root::Sibling, &mut [0u8]),
            world.all_reduce_into(&[1], &mut [0, 0], Sum),
            world.all_gather_into(&[1], vec![0; size + 1]),
            world.gather_into(0, &[1, 2], vec![0; size]),
            world.all_gather_varying_into(&[1], &mut [0], &[1]),
            world.all_gather_varying_into(&[1], &mut [0], &vec![0..1; size]),
            world.scatter_varying(0, &[1], &vec![usize::MAX; size]).map(drop),
            world.all_gather([0u8; 0]).map(drop),
            world.subset(&[0, 0]).map(drop),
            world.between(&[0], &[]).map(drop),
            world.merge(true).map(drop),
        ];
        for result in refused {
            assert!(assert_fails!(result, ErrorKind::InvalidInput(_)).operation().is_some());
        }
        let failure = world.start().all_to_all_in_place(vec![7; size + 1]).wait().expect_err("the blocks are unequal");
        assert_eq!(failure.into_buffer(), Some(vec![7; size + 1]));
    }
    assert_eq!(world.all_reduce(1, Sum)?, size);
    Ok(())
}

fn inter_has_no_scans_and_nothing_in_place(world: &Comm) -> Result<()> {
    let Some(comm) = inter(world, 1, 1)? else { return Ok(()) };
    assert_fails!(comm.scan_into(&[1], &mut [0], Sum), ErrorKind::InvalidInput(_));
    assert_fails!(comm.all_reduce_in_place(&mut [1], Sum), ErrorKind::InvalidInput(_));
    comm.barrier()
}

/// Runs a collective that must fail on this rank or fail the next, and returns the error's text.
fn failure_of(world: &Comm, call: impl Fn(&Comm, bool) -> Result<()>) -> Result<polyrail::Error> {
    let comm = world.duplicate()?;
    let error = call(&comm, world.rank() == 1).and_then(|()| comm.barrier()).expect_err("it must fail");
    assert_eq!(comm.barrier().map_err(|again| again.kind().clone()), Err(error.kind().clone()));
    Ok(error)
}

fn ranks_that_disagree_get_an_error(world: &Comm) -> Result<()> {
    let of_lengths = |short: usize, long: usize| {
        move |comm: &Comm, odd: bool| comm.all_reduce_in_place(vec![1u64; if odd { long } else { short }], Sum)
    };
    let errors = [
        ("length", failure_of(world, of_lengths(1, 2))?),
        ("length", failure_of(world, of_lengths(9000, 8000))?),
        (
            "element",
            failure_of(world, |comm, odd| {
                if odd { comm.all_reduce(1f64, Sum).map(drop) } else { comm.all_reduce(1u64, Sum).map(drop) }
            })?,
        ),
        ("called", failure_of(world, |comm, odd| if odd { comm.barrier() } else { comm.all(true).map(drop) })?),
        (
            "reduction",
            failure_of(world, |comm, odd| {
                if odd { comm.all_reduce(1, Max) } else { comm.all_reduce(1, Sum) }.map(drop)
            })?,
        ),
    ];
    for (word, error) in errors {
        assert!(matches!(error.kind(), ErrorKind::Mismatch(text) if text.contains(word)), "no {word} in: {error}");
    }
    // Rank 2 hears from rank 1, which forwards the data of rank 0, and takes that for the root's.
    if let Some(three) = world.subset(&Vec::from_iter(0..world.size().min(3)))?.filter(|three| three.size() == 3) {
        let chain = three.duplicate_with(three.tuning().algorithm(Operation::Broadcast, Algorithm::Pipeline))?;
        let error = failure_of(&chain, |comm, _| comm.broadcast(comm.rank() / 2, &mut [0u8]))?;
        assert!(matches!(error.kind(), ErrorKind::Mismatch(text) if text.contains("root")), "no root in: {error}");
    }
    Ok(())
}

fn panic_in_a_reduction_fails_it_everywhere(world: &Comm) -> Result<()> {
    for len in [1, 9000] {
        let error = failure_of(world, |comm, _| comm.all_reduce_in_place(vec![1u64; len], |_, _| unwind()))?;
        assert!(matches!(error.kind(), ErrorKind::Panicked(text) if text.contains("on purpose")), "it gave: {error}");
    }
    Ok(())
}

fn failure_reaches_every_rank_and_survivors_go_on(start: &Start) -> Result<()> {
    const WORDS: usize = 20_000;
    let job = start.job()?;
    let world = job.world();
    let (victim, tuned) = (world.size() / 2, world.duplicate_with(world.tuning().host_priority(0))?);
    world.barrier()?;
    if world.rank() == victim {
        let _begun = tuned.start().all_reduce_in_place(vec![1usize; WORDS], Sum);
        job.abort("on purpose");
        return Ok(());
    }
    let mut calls = std::iter::repeat_with(|| tuned.all_reduce_in_place(vec![1usize; WORDS], Sum));
    let error = calls.find_map(Result::err).expect("the calls never end");
    assert!(matches!(error.kind(), ErrorKind::PeerFailed { rank, .. } if *rank == victim), "it failed with: {error}");
    let rest = tuned.survivors()?;
    assert_eq!(rest.all_gather(world.rank())?, Vec::from_iter((0..world.size()).filter(|&rank| rank != victim)));
    job.shutdown()
}

/// Rank 0 has failed. Rank 1 fails once it hears that the last rank has revoked, while some are still in a collective.
fn survivors_agree_although_another_fails(start: &Start) -> Result<()> {
    let job = start.job()?;
    let (world, last) = (job.world(), job.world().size() - 1);
    start.meet()?;
    if world.rank() > 0 && world.rank() < last {
        assert_fails!(world.broadcast_value(last, 0u8), _);
    }
    if world.rank() < 2 {
        job.abort("on purpose");
        return Ok(());
    }
    let rest = world.survivors()?;
    assert_eq!(rest.all_gather(world.rank())?, Vec::from_iter(2..=last));
    job.shutdown()
}
