//! Ranks that submit different sequences get an error that names the handle, and ranks that prune tasks do not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use polyrail::data::{Flow, Handle, Overwrite, Read, Reduce, Write};
use polyrail::testing::Ranks;
use polyrail::{Comm, Config, Error, ErrorKind, Result};

/// One value travels in its header, and the other waits at its sender for the receive.
const LENGTHS: [usize; 2] = [1, 20_000];

/// A submission on the handles `A`, `B` and `C`, which ranks 0, 1 and 0 own. The `usize` is a rank.
#[derive(Clone, Copy, Debug)]
enum Operation {
    ReadA(usize),
    WriteA(usize),
    OverwriteA(usize),
    ReduceA(usize),
    ReadAWriteB,
    ReadBWriteA,
    ReadCWriteA,
    FetchA(usize),
    MigrateA(usize),
    FlushA,
    DisableCache,
}

use Operation::*;

const TAGS: [u64; 3] = [71, 72, 73];

fn create_ranks(size: usize, seed: usize, cache: bool) -> Ranks {
    let config = Config::default().transport(format!("sim:{seed}").as_str()).cache(cache);
    Ranks::new(size).config(config).deadline(Duration::from_secs(30))
}

fn register_vector(flow: &Flow, tag: u64, owner: usize, len: usize) -> Result<Handle<[u64]>> {
    flow.vector(len).reduction(|_| {}, |sum: &mut [u64], term| sum[0] += term[0]).register(tag, owner)
}

fn submit_operation(flow: &Flow, [a, b, c]: &[Handle<[u64]>; 3], operation: Operation) -> Result<()> {
    match operation {
        ReadA(rank) => flow.task(Read(a)).on(rank).run(|_| {})?,
        WriteA(rank) => flow.task(Write(a)).on(rank).run(|a| a[0] += 5)?,
        OverwriteA(rank) => flow.task(Overwrite(a)).on(rank).run(|a| a.fill(7))?,
        ReduceA(rank) => flow.task(Reduce(a)).on(rank).run(|a| a[0] += 1)?,
        ReadAWriteB => flow.task((Read(a), Write(b))).run(|(a, b)| b[0] += a[0])?,
        ReadBWriteA => flow.task((Read(b), Write(a))).run(|(b, a)| a[0] += b[0])?,
        ReadCWriteA => flow.task((Read(c), Write(a))).run(|(c, a)| a[0] += c[0])?,
        FetchA(rank) => drop(a.fetch(rank)),
        MigrateA(rank) => drop(a.migrate(rank)),
        FlushA => a.flush(),
        DisableCache => flow.set_cache(false),
    }
    Ok(())
}

/// The result of `wait_all` on each rank. No rank exits before all have one, so an exit cannot end a deadlock.
fn run_sequences(sequences: &[&[Operation]], len: usize, cache: bool) -> Vec<Result<()>> {
    let barrier = Barrier::new(sequences.len());
    create_ranks(sequences.len(), len, cache).run_jobs(|job| {
        let flow = Flow::new(&job.world());
        let handles = [0, 1, 2].map(|index| register_vector(&flow, TAGS[index], index % 2, len).unwrap());
        for &operation in sequences[job.world().rank()] {
            submit_operation(&flow, &handles, operation).unwrap();
        }
        let result = flow.wait_all();
        barrier.wait();
        job.abort("the test has ended");
        result
    })
}

fn is_named_mismatch(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Mismatch(_))
        && TAGS.iter().any(|tag| error.to_string().contains(&format!("handle with tag {tag}")))
}

#[track_caller]
fn assert_mismatch(sequences: &[&[Operation]], cache_settings: &[bool]) {
    for (len, &cache) in LENGTHS.into_iter().flat_map(|len| cache_settings.iter().map(move |cache| (len, cache))) {
        let results = run_sequences(sequences, len, cache);
        let is_reported = results.iter().any(|result| result.as_ref().is_err_and(is_named_mismatch));
        assert!(is_reported, "{sequences:?} with len={len}, cache={cache} gave {results:?}");
    }
}

const ANY_CACHE: &[bool] = &[true, false];
const CACHE_ON: &[bool] = &[true];

#[test]
fn reordered_tasks_are_a_mismatch() {
    assert_mismatch(&[&[ReadAWriteB, WriteA(0)], &[WriteA(0), ReadAWriteB]], ANY_CACHE);
    assert_mismatch(&[&[WriteA(0), ReadA(1), ReadA(1)], &[ReadA(1), WriteA(0), ReadA(1)]], ANY_CACHE);
    assert_mismatch(&[&[WriteA(0), ReadCWriteA, ReadA(1)], &[ReadCWriteA, WriteA(0), ReadA(1)]], ANY_CACHE);
    assert_mismatch(&[&[ReadAWriteB, ReadA(1)], &[ReadA(1), ReadAWriteB]], ANY_CACHE);
    assert_mismatch(&[&[ReadBWriteA, ReadA(1)], &[ReadA(1), ReadBWriteA]], ANY_CACHE);
}

#[test]
fn missing_and_extra_tasks_are_a_mismatch() {
    assert_mismatch(&[&[ReadAWriteB, WriteA(0), ReadAWriteB], &[ReadAWriteB, ReadAWriteB]], CACHE_ON);
    assert_mismatch(&[&[ReadAWriteB, ReadAWriteB], &[ReadAWriteB, WriteA(0), ReadAWriteB]], ANY_CACHE);
    assert_mismatch(&[&[ReadA(1), FetchA(1)], &[FetchA(1)]], ANY_CACHE);
    assert_mismatch(&[&[FetchA(1)], &[ReadA(1), FetchA(1)]], ANY_CACHE);
}

#[test]
fn different_modes_and_runners_are_a_mismatch() {
    assert_mismatch(&[&[ReadA(1)], &[WriteA(1)]], ANY_CACHE);
    assert_mismatch(&[&[WriteA(0), ReadA(1)], &[OverwriteA(0), ReadA(1)]], ANY_CACHE);
    assert_mismatch(&[&[OverwriteA(1)], &[ReduceA(1)]], ANY_CACHE);
    assert_mismatch(&[&[WriteA(0), ReadA(1)], &[WriteA(1), ReadA(1)]], ANY_CACHE);
}

#[test]
fn different_reductions_are_a_mismatch() {
    assert_mismatch(&[&[ReduceA(1), ReduceA(1)], &[ReduceA(1)]], CACHE_ON);
    assert_mismatch(&[&[ReduceA(1), ReadA(0), ReduceA(1)], &[ReduceA(1), ReduceA(1)]], CACHE_ON);
}

/// In a binary tree, rank 3 contributes through rank 1, which must pass on what rank 3 has submitted.
#[test]
fn a_missing_contribution_below_an_inner_node_is_a_mismatch() {
    let (complete, incomplete) = ([ReduceA(3), ReduceA(1), ReduceA(2), ReduceA(3)], 1..);
    let results = run_sequences(&[&complete, &complete, &complete, &complete[incomplete]], 200, true);
    assert!(results[0].as_ref().is_err_and(is_named_mismatch), "{results:?}");
}

#[test]
fn different_flushes_cache_settings_and_migrations_are_a_mismatch() {
    for operation in [FlushA, DisableCache] {
        assert_mismatch(&[&[ReadA(1), operation, ReadA(1)], &[ReadA(1), ReadA(1)]], CACHE_ON);
        assert_mismatch(&[&[ReadA(1), ReadA(1)], &[ReadA(1), operation, ReadA(1)]], CACHE_ON);
    }
    assert_mismatch(&[&[MigrateA(1), WriteA(1)], &[WriteA(1)]], ANY_CACHE);
    assert_mismatch(&[&[FetchA(1)], &[MigrateA(1)]], ANY_CACHE);
}

#[test]
fn deadlocks_between_different_sequences_are_a_mismatch() {
    // Each rank sends only after it has received.
    assert_mismatch(&[&[ReadBWriteA, ReadAWriteB], &[ReadAWriteB, ReadBWriteA]], CACHE_ON);
    // Rank 0 waits for a result, and rank 1 for the input.
    assert_mismatch(&[&[OverwriteA(1)], &[WriteA(1)]], CACHE_ON);
    // Rank 0 waits for a result that rank 1 never submits.
    assert_mismatch(&[&[OverwriteA(1), FetchA(1)], &[FetchA(1)]], CACHE_ON);
    // Each rank's send waits for a receive that is not posted.
    assert_mismatch(&[&[FetchA(1)], &[OverwriteA(1), FetchA(1)]], CACHE_ON);
}

/// Each rank submits the two tasks in which it takes part, in an order that no pair of ranks can find wrong.
#[test]
fn a_dependency_cycle_through_three_ranks_is_a_mismatch() {
    let results = create_ranks(3, 0, true).run_jobs(|job| {
        let (flow, rank) = (Flow::new(&job.world()), job.world().rank());
        let handles = [0, 1, 2].map(|owner| register_vector(&flow, TAGS[owner], owner, 1).unwrap());
        // With this many handles, a task is not compared with the tasks of its inputs' owners.
        for writer in [rank, (rank + 1) % 3] {
            let inputs: Vec<_> = (0..20).map(|_| Read(&handles[(writer + 2) % 3])).collect();
            flow.task((inputs, Write(&handles[writer]))).run(|_| {}).unwrap();
        }
        let result = flow.wait_all();
        job.world().barrier().unwrap();
        job.abort("the test has ended");
        result
    });
    assert!(results.iter().all(Result::is_err), "{results:?}");
    assert!(results.iter().any(|result| result.as_ref().is_err_and(is_named_mismatch)), "{results:?}");
}

#[test]
fn a_task_does_not_run_on_a_mismatched_input() {
    let has_run = Arc::new(AtomicBool::new(false));
    let result = create_ranks(2, 0, true).try_run(|world| {
        let (flow, has_run) = (Flow::new(&world), Arc::clone(&has_run));
        let value = register_vector(&flow, TAGS[0], 0, 1)?;
        if world.rank() == 1 {
            flow.task(Write(&value)).run(|value| value[0] = 5)?;
        }
        flow.task(Read(&value)).on(1).run(move |_| has_run.store(true, Relaxed))?;
        flow.wait_all().and_then(|()| world.barrier())
    });
    assert!(result.is_err_and(|error| is_named_mismatch(&error)) && !has_run.load(Relaxed));
}

/// Runs a task on rank 1 that reads `value`, and compares what it reads with `expected`.
fn check_on_rank_1(flow: &Flow, value: &Handle<[u64]>, expected: u64) -> Result<()> {
    flow.task(Read(value)).on(1).run(move |value| assert_eq!(value[0], expected))
}

fn run_with_every_setting(size: usize, body: impl Fn(&Comm, usize) -> Result<()> + Sync) {
    for (len, cache) in LENGTHS.into_iter().flat_map(|len| [(len, true), (len, false)]) {
        let result = create_ranks(size, len, cache).try_run(|world| body(&world, len));
        assert_eq!(result.map(drop), Ok(()), "len={len}, cache={cache}");
    }
}

#[test]
fn a_rank_that_lacks_a_handle_of_a_writing_task_reads_the_new_value() {
    run_with_every_setting(2, |world, len| {
        let flow = Flow::new(world);
        let shared = register_vector(&flow, 1, 0, len)?;
        let private = (world.rank() == 0).then(|| register_vector(&flow, 2, 0, len)).transpose()?;
        for expected in 0..3 {
            check_on_rank_1(&flow, &shared, expected)?;
            if let Some(private) = &private {
                flow.task((Read(private), Write(&shared))).run(|(_, shared)| shared[0] += 1)?;
            }
        }
        flow.wait_all()
    });
}

#[test]
fn a_rank_may_register_a_handle_late_and_again() {
    run_with_every_setting(2, |world, len| {
        let flow = Flow::new(world);
        let input = register_vector(&flow, 2, 1, len)?;
        let owned = (world.rank() == 0).then(|| register_vector(&flow, 1, 0, len)).transpose()?;
        for round in 0..3 {
            owned.iter().try_for_each(|value| flow.task(Write(value)).run(|value| value[0] += 1))?;
            let temporary = (world.rank() == 1).then(|| register_vector(&flow, 1, 0, len)).transpose()?;
            let value = owned.as_ref().or(temporary.as_ref()).unwrap();
            check_on_rank_1(&flow, value, 2 * round + 1)?;
            flow.task((Read(&input), Write(value))).run(|(_, value)| value[0] += 1)?;
        }
        flow.wait_all()
    });
}

#[test]
fn a_contributor_may_prune_the_contributions_of_other_ranks() {
    run_with_every_setting(4, |world, len| {
        let flow = Flow::new(world);
        let sum = register_vector(&flow, 1, 0, len)?;
        for rank in (1..4).filter(|&rank| world.rank() == 0 || world.rank() == rank) {
            let term = register_vector(&flow, 1 + rank as u64, rank, 1)?;
            flow.task((Read(&term), Reduce(&sum))).on(rank).run(move |(_, sum)| sum[0] += rank as u64)?;
        }
        sum.reduce_with_arity(usize::MAX);
        check_on_rank_1(&flow, &sum, 6)?;
        flow.wait_all()
    });
}

/// Rank 1 has no flow for a moment, and rank 0 always has one.
#[test]
fn the_cache_setting_and_allocated_tags_outlive_the_last_flow() {
    let tags = create_ranks(2, 0, true).try_run(|world| {
        let first = Flow::new(&world);
        first.set_cache(false);
        first.allocate_tags(10)?;
        let _retained = (world.rank() == 0).then_some(first);
        let flow = Flow::new(&world);
        let value = register_vector(&flow, 1, 0, 1)?;
        (0..2).try_for_each(|_| check_on_rank_1(&flow, &value, 0))?;
        flow.wait_all().and_then(|()| flow.allocate_tags(10))
    });
    assert!(tags.as_ref().is_ok_and(|tags| tags[0] == tags[1]), "{tags:?}");
}
