//! Ranks that disagree on a call get an error even if none of their messages meet, and ranks that agree never do.

use std::time::Duration;

use polyrail::collective::{Algorithm, Operation};
use polyrail::reduction::Sum;
use polyrail::{Comm, ErrorKind, Result, Root, wait_all};

use super::inter;
use crate::case::{Case, case};
use crate::support::{LARGE, assert_fails};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(disagreement_fails_the_call_itself_and_blocks_no_rank).ranks(2).once(),
        case!(two_roots_of_an_inter_communicator_get_an_error).ranks(2).once(),
        case!(late_rank_is_no_disagreement).ranks(2).once(),
        case!(call_outlasts_any_number_of_later_ones).ranks(2).once(),
        case!(calls_with_one_tag_match_in_order),
        case!(revoke_ends_this_ranks_own_calls).ranks(2).once(),
        case!(rank_that_has_dropped_the_communicator_is_an_error).ranks(2).once(),
    ]
}

/// Calls a collective with a tag. The last argument is true on one rank, which then disagrees with the others.
type Call = fn(&Comm, u32, bool) -> Result<()>;

fn sum(comm: &Comm, tag: u32, len: usize) -> Result<()> {
    comm.tagged(tag).all_reduce_in_place(vec![1u8; len], Sum)
}

fn broadcast(comm: &Comm, tag: u32, root: usize, len: usize) -> Result<()> {
    comm.tagged(tag).broadcast(root % comm.size(), vec![1u8; len])
}

fn reduce(comm: &Comm, tag: u32, root: usize) -> Result<()> {
    comm.tagged(tag).reduce(root % comm.size(), 1u8, Sum).map(drop)
}

const DISAGREEMENTS: [(&str, Call); 11] = [
    ("lengths of all_reduce", |comm, tag, differs| sum(comm, tag, if differs { LARGE } else { 1 })),
    ("lengths of broadcast", |comm, tag, differs| broadcast(comm, tag, 0, if differs { LARGE } else { 1 })),
    (
        "broadcast in all_reduce",
        |comm, tag, differs| if differs { broadcast(comm, tag, 0, 1) } else { sum(comm, tag, 1) },
    ),
    (
        "all_reduce in broadcast",
        |comm, tag, differs| if differs { sum(comm, tag, 1) } else { broadcast(comm, tag, 0, 1) },
    ),
    (
        "reduce in broadcast",
        |comm, tag, differs| if differs { reduce(comm, tag, 0) } else { broadcast(comm, tag, 0, 1) },
    ),
    ("all are the root", |comm, tag, _| broadcast(comm, tag, comm.rank(), 1)),
    ("all are the root of a large broadcast", |comm, tag, _| broadcast(comm, tag, comm.rank(), LARGE)),
    ("nobody is the root", |comm, tag, _| broadcast(comm, tag, comm.rank() + 1, 1)),
    ("nobody is the root of reduce", |comm, tag, _| reduce(comm, tag, comm.rank() + 1)),
    ("elements of equal total size", |comm, tag, differs| match differs {
        true => comm.tagged(tag).broadcast(0, vec![[0u8; 4094]; 1]),
        false => comm.tagged(tag).broadcast(0, vec![0u8; 4094]),
    }),
    ("elements of all_gather_varying", |comm, tag, differs| match differs {
        true => comm.tagged(tag).all_gather_varying(&[[0u8; 9000]; 8]).map(drop),
        false => comm.tagged(tag).all_gather_varying(&[0u8; 8]).map(drop),
    }),
];

fn disagreement_fails_the_call_itself_and_blocks_no_rank(world: &Comm) -> Result<()> {
    for tag in [0, 7] {
        for (name, call) in DISAGREEMENTS {
            let comm = world.duplicate()?;
            let result = call(&comm, tag, world.rank() + 1 == world.size());
            let is_mismatch =
                result.as_ref().map_or_else(|error| matches!(error.kind(), ErrorKind::Mismatch(_)), |()| false);
            assert!(result.is_ok() || is_mismatch, "{name}, with tag {tag}: {result:?}");
            assert!(world.any(is_mismatch)?, "{name}, with tag {tag}: every rank succeeded");
            comm.revoke();
        }
    }
    Ok(())
}

fn two_roots_of_an_inter_communicator_get_an_error(world: &Comm) -> Result<()> {
    if let Some(comm) = inter(world, 1, 1)? {
        assert_fails!(comm.broadcast(Root::Me, &mut [0u8]), ErrorKind::Mismatch(_));
    }
    Ok(())
}

/// The others wait for long enough to compare their calls with each other, and with ranks that have finished.
fn late_rank_is_no_disagreement(world: &Comm) -> Result<()> {
    let last = world.size() - 1;
    if world.rank() == last {
        std::thread::sleep(Duration::from_millis(450));
    }
    let gathered = world.start().all_gather_varying(vec![1u8; world.rank()]);
    assert_eq!(world.broadcast_value(0, world.rank())?, 0);
    assert_eq!(world.broadcast_value(last, world.rank())?, last);
    assert_eq!(gathered.wait()?.0.1.counts, Vec::from_iter(0..world.size()));
    Ok(())
}

/// Rank 0 starts more broadcasts than 16 bits count, while its all-reduce waits for the last rank.
fn call_outlasts_any_number_of_later_ones(world: &Comm) -> Result<()> {
    const CALL_COUNT: usize = 66_000;
    let Some(pair) = world.subset(&[0, world.size() - 1])? else { return Ok(()) };
    // Rank 0 then sends the sum after all the broadcasts.
    let comm = pair.duplicate_with(pair.tuning().algorithm(Operation::AllReduce, Algorithm::Star))?;
    if comm.rank() == 1 {
        comm.from(0).recv::<u8>()?;
    }
    let sum = comm.start().all_reduce_in_place(vec![1usize], Sum);
    let start_broadcast = |index| comm.start().broadcast(0, vec![if comm.rank() == 0 { index } else { 0 }]);
    let broadcasts: Vec<_> = (0..CALL_COUNT).map(start_broadcast).collect();
    comm.to((comm.rank() == 0).then_some(1)).send(&[0u8])?;
    for (index, completion) in wait_all(broadcasts).into_iter().enumerate() {
        assert_eq!(completion?.0, [index]);
    }
    assert_eq!(sum.wait()?.0, [2]);
    Ok(())
}

fn calls_with_one_tag_match_in_order(world: &Comm) -> Result<()> {
    let lens = [1, 9000, 1, 2, 9000];
    let sums = lens.map(|len| world.start().tag(u32::MAX).all_reduce_in_place(vec![len; len], Sum));
    assert_eq!(world.tagged(u32::MAX).broadcast_value(world.size() - 1, world.rank())?, world.size() - 1);
    for (len, completion) in lens.into_iter().zip(wait_all(sums)) {
        assert_eq!(completion?.0, vec![len * world.size(); len]);
    }
    Ok(())
}

/// No other rank joins the call, or answers the revocation.
fn revoke_ends_this_ranks_own_calls(world: &Comm) -> Result<()> {
    let comm = world.duplicate()?;
    if world.rank() == 0 {
        let barrier = comm.start().barrier();
        comm.revoke();
        assert_fails!(barrier.wait(), ErrorKind::InvalidInput(text) if text.contains("revoked"));
    }
    world.barrier()?;
    comm.revoke();
    Ok(())
}

fn rank_that_has_dropped_the_communicator_is_an_error(world: &Comm) -> Result<()> {
    let comm = Some(world.duplicate()?).filter(|_| world.rank() == 0);
    world.barrier()?;
    if let Some(comm) = comm {
        let error = assert_fails!(comm.broadcast(1, &mut [0u8]), ErrorKind::InvalidInput(_));
        assert!(error.to_string().contains("has dropped this communicator"), "it failed with: {error}");
    }
    world.barrier()
}
