//! Scalar, owned, awaited, detached and scoped collectives, and several at once.

use std::sync::{Arc, mpsc};

use polyrail::reduction::{Max, Sum};
use polyrail::{Comm, Result};

use crate::case::{Case, case};
use crate::support::{LARGE, THREADS, assert_pattern, next_report, on_threads, pattern};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(scalars).once(),
        case!(blocks_as_ranges).once(),
        case!(many_in_flight),
        case!(awaited_detached_and_dropped),
        case!(scoped),
        case!(tags_have_an_order_each),
        case!(threads_with_a_tag_each),
        case!(never_match_the_programs_messages),
    ]
}

fn sum_below(ranks: usize) -> usize {
    (0..ranks).sum()
}

fn scalars(world: &Comm) -> Result<()> {
    let (rank, size, last) = (world.rank(), world.size(), world.size() - 1);
    let ranks = Vec::from_iter(0..size);
    assert_eq!(world.broadcast_value(last, rank)?, last);
    assert_eq!(world.gather(last, rank)?, (rank == last).then(|| ranks.clone()));
    assert_eq!(world.scatter(0, if rank == 0 { &ranks } else { &[] })?, rank);
    assert_eq!(world.all_gather(rank)?, ranks);
    assert_eq!(world.all_to_all(&vec![rank; size])?, ranks);
    assert_eq!(world.reduce(last, rank, Sum)?, (rank == last).then_some(sum_below(size)));
    assert_eq!(world.all_reduce([rank, 1], Sum)?, [sum_below(size), size]);
    assert_eq!(world.reduce_scatter(&ranks, Sum)?, rank * size);
    assert_eq!(world.scan(rank, Sum)?, sum_below(rank + 1));
    assert_eq!(world.exclusive_scan(rank, Sum)?, (rank > 0).then_some(sum_below(rank)));
    assert_eq!([world.all(true)?, world.all(rank != last)?], [true, false]);
    assert_eq!([world.any(rank == last)?, world.any(false)?], [true, false]);
    let mut values = vec![rank; 2 * (size - rank)];
    world.broadcast_vec(size / 2, &mut values)?;
    assert_eq!(values, vec![size / 2; 2 * (size - size / 2)]);
    Ok(())
}

fn blocks_as_ranges(world: &Comm) -> Result<()> {
    let size = world.size();
    let (backwards, mut output) = (Vec::from_iter((0..size).rev().map(|at| 2 * at..2 * at + 1)), vec![99; 2 * size]);
    world.all_gather_varying_into(&[world.rank()], &mut output, &backwards)?;
    assert_eq!(output, Vec::from_iter((0..size).rev().flat_map(|rank| [rank, 99])));
    Ok(())
}

fn many_in_flight(world: &Comm) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let start = |round: usize| match round % 3 {
        0 => world.start().broadcast(round % size, vec![rank; round * 40]),
        1 => world.start().all_reduce_in_place(vec![round; round * 40], Sum),
        _ => world.start().scan_in_place(vec![round; round * 40], Sum),
    };
    let requests: Vec<_> = (0..60).map(start).collect();
    let found = world.start().all_gather_varying(vec![rank; rank]);
    assert_eq!(world.all_reduce(rank, Max)?, size - 1);
    for (round, request) in requests.into_iter().enumerate().rev() {
        let expected = [round % size, round * size, round * (rank + 1)][round % 3];
        assert_eq!(request.wait()?.0, vec![expected; round * 40]);
    }
    let ((_, found), _) = found.wait()?;
    assert!(found.blocks().eq((0..size).map(|rank| vec![rank; rank])));
    Ok(())
}

fn awaited_detached_and_dropped(world: &Comm) -> Result<()> {
    let (size, (report, reports)) = (world.size(), mpsc::channel());
    let (comm, witness) = (world.duplicate()?, Arc::new(()));
    let held = (witness.clone(), comm.clone());
    drop(comm.start().all_reduce_in_place(vec![1u32; 5000], move |left: u32, right: u32| {
        let _held = &held;
        left + right
    }));
    comm.start().all_gather_into(vec![7u8], vec![0; size]).detach(move |done| report.send(done).unwrap());
    let buffer = if world.rank() == 0 { pattern(5, LARGE).to_vec() } else { vec![0; LARGE] };
    let broadcast = comm.start().broadcast(0, buffer);
    drop(comm);
    assert_pattern(&pollster::block_on(broadcast)?.0, 5, LARGE);
    assert_eq!(next_report(world, &reports)?.0.1, vec![7; size]);
    world.engine().wait_outstanding();
    assert_eq!(Arc::strong_count(&witness), 1, "the reduction of a dropped collective was not freed");
    Ok(())
}

fn scoped(world: &Comm) -> Result<()> {
    let (rank, size, other) = (world.rank(), world.size(), world.duplicate()?);
    let (input, mut sums, mut ranks) = (vec![rank; 3000], vec![0; 3000], vec![rank; size]);
    world.scope(|scope| {
        scope.start().all_reduce_into(&input, &mut sums, Sum);
        let gathered = other.start().within(scope).all_gather_in_place(&mut ranks[..]);
        let found = scope.start().gather_varying(0, &input[..rank]);
        gathered.wait()?.0.reverse();
        assert_eq!(found.wait()?.0.1.counts, Vec::from_iter(0..if rank == 0 { size } else { 0 }));
        Ok(())
    })?;
    assert_eq!((sums, ranks), (vec![sum_below(size); 3000], Vec::from_iter((0..size).rev())));
    Ok(())
}

fn tags_have_an_order_each(world: &Comm) -> Result<()> {
    let mut tags = [0, 1, 1 << 16, u32::MAX];
    tags.rotate_left(world.rank() % 4);
    let start = |tag, round: u64| world.start().tag(tag).all_reduce_in_place(vec![u64::from(tag) + round], Sum);
    for (tag, requests) in tags.map(|tag| (tag, [start(tag, 0), start(tag, 1)])) {
        for (round, request) in (0..).zip(requests) {
            assert_eq!(request.wait()?.0, [(u64::from(tag) + round) * world.size() as u64]);
        }
    }
    Ok(())
}

fn threads_with_a_tag_each(world: &Comm) -> Result<()> {
    on_threads(|thread| {
        for round in (thread..10 * THREADS).step_by(THREADS) {
            assert_eq!(world.tagged(thread as u32).all_reduce(round, Sum)?, round * world.size());
        }
        Ok(())
    })
}

fn never_match_the_programs_messages(world: &Comm) -> Result<()> {
    let mut anything = world.from_any().start(vec![0u8; 64]);
    assert_eq!(world.all_reduce(1, Sum)?, world.size());
    world.barrier()?;
    assert!(!anything.test(), "a wildcard matched the message of a collective");
    Ok(())
}
