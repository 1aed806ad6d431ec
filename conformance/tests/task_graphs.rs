//! Random task graphs on a seeded network give the serial result, whatever the settings of data handles. So do
//! pruned graphs, and a graph that differs on one rank gives an error or the serial result of one of its versions.
//!
//! `SEEDS=0..1000` runs more than the usual few.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use polyrail::data::{Flow, Handle, Overwrite, Read, Reduce, Write};
use polyrail::settings::Size;
use polyrail::testing::Ranks;
use polyrail::{Comm, Config, Result};

const HANDLES: usize = 10;
const STEPS: usize = 60;
const STALL_DURATION: Duration = Duration::from_millis(350);
/// Handles have these lengths in turn: eager, by rendezvous and inline.
const LENGTHS: [usize; 3] = [40, 700, 3];

#[derive(Clone, Debug)]
enum Step {
    Task {
        reads: Vec<usize>,
        writes: Vec<usize>,
        overwrites: Vec<usize>,
        reduces: Vec<usize>,
        options: Options,
    },
    Fetch {
        handle: usize,
        rank: usize,
    },
    FetchAll(usize),
    Migrate {
        handle: usize,
        owner: usize,
    },
    Copy {
        from: usize,
        to: usize,
    },
    EndReduction {
        handle: usize,
        arity: usize,
    },
    Flush(usize),
    FlushAll,
    Announce,
    WaitForRoom,
    /// The owner keeps the handle for long enough that the other ranks look for a deadlock.
    Stall(usize),
    /// The owner writes the handle outside a task.
    LocalWrite(usize),
}

/// The steps that one rank submits, each with its index in the serial program.
type Program = Vec<(usize, Step)>;

#[derive(Clone, Debug)]
struct Options {
    runner: Option<usize>,
    priority: i32,
    synchronous: bool,
}

fn random_step(random: &mut Rng, ranks: usize) -> Step {
    let (handle, rank) = (random.usize(..HANDLES), random.usize(..ranks));
    match random.u8(..28) {
        0 => Step::Fetch { handle, rank },
        1 => Step::FetchAll(handle),
        2 => Step::Migrate { handle, owner: rank },
        3 => Step::Copy {
            from: handle,
            to: if handle < LENGTHS.len() { handle + LENGTHS.len() } else { handle - LENGTHS.len() },
        },
        4 => Step::EndReduction { handle, arity: random.usize(1..4) },
        5 => Step::Flush(handle),
        6 => Step::FlushAll,
        7 => Step::WaitForRoom,
        8..12 => Step::Announce,
        _ => {
            // The first handle is read by most, and the last is reduced into by many, so that trees form.
            let mut unused: Vec<usize> = (1..HANDLES - 1).collect();
            random.shuffle(&mut unused);
            unused.extend([HANDLES - 1].iter().filter(|_| random.u8(..8) == 0));
            let mut pick = |most: usize| unused.split_off(unused.len() - random.usize(..=most));
            let [mut reads, mut writes, overwrites, mut reduces] = [2, 2, 1, 1].map(&mut pick);
            if random.u8(..6) > 0 { &mut reads } else { &mut writes }.push(0);
            let is_taken = [&reads, &writes, &overwrites, &reduces].iter().any(|list| list.contains(&(HANDLES - 1)));
            reduces.extend((!is_taken).then_some(HANDLES - 1));
            let (runner, synchronous) = (random.bool().then_some(rank), random.u8(..8) == 0);
            let options = Options { runner, priority: random.i32(-2..3), synchronous };
            Step::Task { reads, writes, overwrites, reduces, options }
        }
    }
}

type Values<'a> = (Vec<&'a [u64]>, Vec<&'a mut [u64]>, Vec<&'a mut [u64]>, Vec<&'a mut [u64]>);

/// Every output depends on every element of every input, and on the step.
fn kernel(step: usize, (reads, writes, overwrites, reduces): Values<'_>) {
    let inputs = reads.iter().copied().chain(writes.iter().map(|value| &**value));
    let digest = inputs.flatten().fold(step as u64, |digest, element| digest.rotate_left(5).wrapping_mul(31) ^ element);
    for value in writes.into_iter().chain(overwrites) {
        value.iter_mut().zip(0..).for_each(|(element, index)| *element = digest ^ index);
    }
    reduces.into_iter().flatten().for_each(|element| *element = element.wrapping_add(digest));
}

fn initial(handle: usize) -> Vec<u64> {
    vec![handle as u64; LENGTHS[handle % LENGTHS.len()]]
}

fn serial(steps: &Program) -> Vec<Vec<u64>> {
    let mut values: Vec<Vec<u64>> = (0..HANDLES).map(initial).collect();
    for &(index, ref step) in steps {
        match step {
            Step::Task { reads, writes, overwrites, reduces, .. } => {
                let mut unlent: Vec<_> = values.iter_mut().map(|value| Some(&mut value[..])).collect();
                let mut lend =
                    |list: &[usize]| list.iter().filter_map(|&handle| unlent[handle].take()).collect::<Vec<_>>();
                let reads = lend(reads).into_iter().map(|value| &*value).collect();
                kernel(index, (reads, lend(writes), lend(overwrites), lend(reduces)));
            }
            &Step::Copy { from, to } => values[to] = values[from].clone(),
            &Step::LocalWrite(handle) => values[handle].fill(index as u64),
            _ => {}
        }
    }
    values
}

fn parallel(world: &Comm, steps: &Program, on_the_spot: bool, prunes: bool) -> Result<Vec<Vec<u64>>> {
    let flow = if on_the_spot { Flow::new(world).executor(|work| work.run()) } else { Flow::new(world) };
    let register = |handle: usize| {
        let shape = flow.vector(initial(handle).len()).reduction(
            |_| {},
            |sums: &mut [u64], more| sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.wrapping_add(*more)),
        );
        shape.register_with(handle as u64, handle % world.size(), |value| value.copy_from_slice(&initial(handle)))
    };
    let handles = (0..HANDLES).map(register).collect::<Result<Vec<_>>>()?;
    for (index, step) in steps {
        if !prunes || takes_part(world.rank(), &handles, step) {
            submit(&flow, &handles, *index, step)?;
        }
    }
    handles.iter().for_each(|handle| drop(handle.fetch_all()));
    flow.wait_all()?;
    let values = handles.iter().map(|handle| Ok(handle.read()?.to_vec())).collect();
    flow.flush_all();
    assert_eq!(flow.statistics().copy_bytes, 0);
    values
}

/// Whether `rank` must submit `step`. It may prune a task with several handles that it neither runs nor owns data of.
fn takes_part(rank: usize, handles: &[Handle<[u64]>], step: &Step) -> bool {
    let Step::Task { reads, writes, overwrites, options, .. } = step else { return true };
    let used = [&reads[..], writes, overwrites].concat();
    used.len() == 1
        || options.runner.is_none_or(|runner| runner == rank)
        || used.iter().any(|&handle| handles[handle].owner() == rank)
}

fn submit(flow: &Flow, handles: &[Handle<[u64]>], index: usize, step: &Step) -> Result<()> {
    fn each<'h, A>(handles: &'h [Handle<[u64]>], list: &[usize], mode: fn(&'h Handle<[u64]>) -> A) -> Vec<A> {
        list.iter().map(|&handle| mode(&handles[handle])).collect()
    }
    match *step {
        Step::Task { ref reads, ref writes, ref overwrites, ref reduces, ref options } => {
            let inputs = (each(handles, reads, Read), each(handles, writes, Write));
            let accesses = (inputs.0, inputs.1, each(handles, overwrites, Overwrite), each(handles, reduces, Reduce));
            let task = options.runner.into_iter().fold(flow.task(accesses), |task, rank| task.on(rank));
            let task = if options.synchronous { task.synchronous() } else { task };
            task.priority(options.priority).run(move |values| kernel(index, values))?;
        }
        Step::Fetch { handle, rank } => drop(handles[handle].fetch(rank)),
        Step::FetchAll(handle) => drop(handles[handle].fetch_all()),
        Step::Migrate { handle, owner } => drop(handles[handle].migrate(owner)),
        Step::Copy { from, to } => drop(handles[to].copy_from(&handles[from])),
        Step::EndReduction { handle, arity } => drop(handles[handle].reduce_with_arity(arity)),
        Step::Flush(handle) => handles[handle].flush(),
        Step::Announce => handles.iter().for_each(|handle| _ = handle.announce()),
        Step::FlushAll => flow.flush_all(),
        Step::WaitForRoom => flow.wait_for_room(),
        Step::LocalWrite(handle) if handles[handle].owner() == flow.comm().rank() => {
            flow.acquire(Write(&handles[handle]))?.run(move |value| value.fill(index as u64));
        }
        Step::Stall(handle) if handles[handle].owner() == flow.comm().rank() => {
            let pending = flow.acquire(Write(&handles[handle]))?;
            std::thread::spawn(move || pending.wait().map(|_granted| std::thread::sleep(STALL_DURATION)));
        }
        Step::LocalWrite(_) | Step::Stall(_) => {}
    }
    Ok(())
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..32 };
    let (start, end) = text.split_once("..").expect("SEEDS is a range, such as 0..1000");
    start.trim().parse().expect("SEEDS starts with a number")..end.trim().parse().expect("SEEDS ends with a number")
}

/// Any 16 seeds in a row cover every combination of the four settings, and every size of job.
fn create_job(seed: u64, min_rank_count: usize) -> (Ranks, Program, Rng, usize) {
    let (mut random, on) = (Rng::with_seed(seed), |setting: u32| seed >> setting & 1 == 0);
    let rank_count = min_rank_count.max(1 + ((seed + seed / 16 * 3) % 8) as usize);
    let steps = (0..STEPS).map(|index| (index, random_step(&mut random, rank_count))).collect();
    let config = Config::default()
        .transport(format!("sim:{seed}").as_str())
        .copy_limit(on(0).then(|| Size(random.usize(..20_000))))
        .priorities(on(1))
        .cooperative_sends(on(2))
        .cache(on(3))
        .synchronous(random.u8(..4) == 0)
        .task_window(random.usize(1..40));
    println!("seed {seed}, on {rank_count} ranks");
    (Ranks::new(rank_count).config(config), steps, random, rank_count)
}

fn assert_serial_result(seed: u64, ranks: Ranks, steps: &Program, on_the_spot: bool, prunes: bool) {
    let expected = serial(steps);
    ranks.run(|world| {
        let values =
            parallel(&world, steps, on_the_spot, prunes).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(values == expected, "seed {seed} went wrong on rank {}: {steps:#?}", world.rank());
    });
}

#[test]
fn random_task_graphs_give_the_serial_result() {
    for seed in seeds() {
        let (ranks, steps, mut random, _) = create_job(seed, 1);
        assert_serial_result(seed, ranks, &steps, random.bool(), false);
    }
}

#[test]
fn a_stalled_task_graph_is_not_mistaken_for_a_deadlock() {
    for seed in seeds().step_by(7) {
        let (ranks, mut steps, mut random, _) = create_job(seed, 3);
        // No task reduces into handle 0, so a local access to it ends no reduction.
        steps.insert(random.usize(..STEPS), (0, Step::Stall(0)));
        assert_serial_result(seed, ranks, &steps, random.bool(), false);
    }
}

/// These have no reductions, whose contributors must all submit the operation that ends them.
#[test]
fn pruned_task_graphs_with_local_writes_give_the_serial_result() {
    for seed in seeds() {
        let (ranks, mut steps, mut random, rank_count) = create_job(seed, 3);
        for (_, step) in &mut steps {
            match step {
                Step::Task { reduces, options, .. } => {
                    (*reduces, options.runner) = (Vec::new(), Some(random.usize(..rank_count)));
                }
                Step::Announce if random.u8(..4) > 0 => *step = Step::LocalWrite(random.usize(..3)),
                _ => {}
            }
        }
        assert_serial_result(seed, ranks, &steps, random.bool(), true);
    }
}

/// Swaps, removes, repeats or replaces one step, or exchanges the modes of a task.
fn mutate_program(steps: &mut Program, random: &mut Rng, rank_count: usize) {
    let index = random.usize(1..STEPS);
    match (random.u8(..5), &mut steps[index].1) {
        (0, Step::Task { writes, overwrites, .. }) => std::mem::swap(writes, overwrites),
        (1, step) => *step = random_step(random, rank_count),
        (2, _) => drop(steps.remove(index)),
        (3, _) => steps.insert(index, steps[index].clone()),
        _ => steps.swap(index - 1, index),
    }
}

/// About one seed in 200, though none of the usual ones, ends in a wait for an operation that another rank could still
/// submit. No rank can prove that to be a deadlock, so the job then reaches its deadline.
#[test]
fn a_rank_with_a_different_sequence_never_causes_a_wrong_result() {
    for seed in seeds() {
        let (ranks, steps, mut random, rank_count) = create_job(seed, 2);
        let (mut mutated, mutated_rank) = (steps.clone(), random.usize(..rank_count));
        mutate_program(&mut mutated, &mut random, rank_count);
        let run_rank = |world: Comm| {
            parallel(&world, if world.rank() == mutated_rank { &mutated } else { &steps }, seed % 3 == 0, false)
        };
        match ranks.try_run(run_rank) {
            Ok(results) => {
                let is_result_of = |steps| results.iter().all(|values| *values == serial(steps));
                assert!(is_result_of(&steps) || is_result_of(&mutated), "seed {seed} gave a wrong result");
            }
            Err(error) => assert!(error.to_string().contains("with tag"), "seed {seed} names no handle: {error}"),
        }
    }
}
