//! Checks that cost follows the work, by instruction counts, which do not depend on the machine's load.
//!
//! Without arguments it runs itself under callgrind, for each workload at two sizes, and fails if the cost of one item
//! grows. With a workload and a count it runs that once.

use std::process::{Command, ExitCode};
use std::time::Duration;

use polyrail::reduction::Sum;
use polyrail::settings::Progress;
use polyrail::testing::Ranks;
use polyrail::{Comm, Config, Request, Result, wait_all, wait_any};

const SCALE: u64 = 8;
/// Linear growth gives 1, and quadratic growth up to `SCALE`.
const MAX_COST_RATIO: f64 = 1.6;

struct Workload {
    name: &'static str,
    rank_count: usize,
    item_count: u64,
    run: fn(&Comm, u64) -> Result<()>,
}

const WORKLOADS: [Workload; 8] = [
    Workload { name: "posted-receives", rank_count: 1, item_count: 2000, run: match_posted_receives },
    Workload { name: "unexpected-messages", rank_count: 1, item_count: 2000, run: match_unexpected_messages },
    Workload { name: "wait-any", rank_count: 1, item_count: 1000, run: drain_with_wait_any },
    Workload { name: "handlers", rank_count: 1, item_count: 1000, run: register_handlers },
    Workload { name: "pool-buffers", rank_count: 1, item_count: 2000, run: allocate_pool_buffers },
    Workload { name: "collective-tags", rank_count: 2, item_count: 500, run: start_tagged_collectives },
    Workload { name: "revocations", rank_count: 2, item_count: 500, run: revoke_with_pending_receives },
    Workload { name: "threads", rank_count: 1, item_count: 25, run: wake_blocked_threads },
];

fn complete_all<B: Send + 'static>(requests: impl IntoIterator<Item = Request<B>>) -> Result<()> {
    Ok(wait_all(requests).into_iter().try_for_each(|completion| completion.map(drop))?)
}

/// Each has a tag of its own, and every second one takes any source.
fn post_receives(comm: &Comm, count: u64) -> Vec<Request<Vec<u64>>> {
    let source = |tag| if tag % 2 == 0 { comm.from(comm.rank()) } else { comm.from_any() };
    (0..count).map(|tag| source(tag).tag(tag).start(vec![0])).collect()
}

/// In the reverse order of the receives.
fn post_sends(comm: &Comm, count: u64) -> Vec<Request<Vec<u64>>> {
    (0..count).rev().map(|tag| comm.to(comm.rank()).tag(tag).start(vec![tag])).collect()
}

fn match_posted_receives(comm: &Comm, count: u64) -> Result<()> {
    complete_all(post_receives(comm, count).into_iter().chain(post_sends(comm, count)))
}

fn match_unexpected_messages(comm: &Comm, count: u64) -> Result<()> {
    complete_all(post_sends(comm, count).into_iter().chain(post_receives(comm, count)))
}

fn drain_with_wait_any(comm: &Comm, count: u64) -> Result<()> {
    let mut receives = post_receives(comm, count);
    complete_all(post_sends(comm, count))?;
    Ok(std::iter::from_fn(|| wait_any(&mut receives)).try_for_each(|(_, completion)| completion.map(drop))?)
}

fn register_handlers(comm: &Comm, count: u64) -> Result<()> {
    (0..count).try_for_each(|id| comm.register(id, |_, _: Vec<u8>, _| {}))?;
    assert!((0..count).all(|id| comm.unregister(id)));
    Ok(())
}

/// Frees every second buffer, and then allocates larger ones.
fn allocate_pool_buffers(comm: &Comm, count: u64) -> Result<()> {
    let allocate = |len| (0..count).map(|_| comm.engine().allocate::<u8>(len)).collect::<Result<Vec<_>>>();
    let _retained: Vec<_> = allocate(128)?.into_iter().step_by(2).collect();
    allocate(256).map(drop)
}

fn start_tagged_collectives(comm: &Comm, count: u64) -> Result<()> {
    complete_all((0..count).map(|index| comm.start().tag(index as u32 / 2).all_reduce_in_place(vec![index], Sum)))
}

fn revoke_with_pending_receives(comm: &Comm, count: u64) -> Result<()> {
    let receives = post_receives(comm, 4 * count);
    (0..count).try_for_each(|_| comm.duplicate().map(|duplicate| duplicate.revoke()))?;
    complete_all(receives.into_iter().chain(post_sends(comm, 4 * count)))
}

/// Each thread blocks in a matched probe or in a scope, and they are woken one at a time.
fn wake_blocked_threads(comm: &Comm, count: u64) -> Result<()> {
    let receive = |tag: u64| {
        comm.to(0).tag(u64::MAX).send_value(tag)?;
        match tag % 2 {
            0 => comm.from(0).tag(tag).claim()?.recv::<u64>().map(drop),
            _ => comm.scope(|scope| {
                scope.from(0).tag(tag).start(vec![0u64]);
                Ok(())
            }),
        }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|tag| scope.spawn(move || receive(tag))).collect();
        (0..count).try_for_each(|_| comm.from(0).tag(u64::MAX).recv::<u64>().map(drop))?;
        (0..).zip(threads).try_for_each(|(tag, thread)| {
            comm.to(0).tag(tag).send_value(tag)?;
            thread.join().expect("the thread does not panic")
        })
    })
}

fn count_instructions(workload: &Workload, item_count: u64) -> f64 {
    let mut command = Command::new("valgrind");
    command.args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--fair-sched=yes"]);
    command.arg(std::env::current_exe().unwrap()).args([workload.name, &item_count.to_string()]);
    let output = command.output().expect("valgrind must be installed");
    let report = String::from_utf8_lossy(&output.stderr);
    let total = report.lines().find_map(|line| line.split_once("Collected : ")?.1.trim().parse().ok());
    total.filter(|_| output.status.success()).unwrap_or_else(|| panic!("{} has failed:\n{report}", workload.name))
}

fn main() -> ExitCode {
    if let [name, item_count] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        let workload = WORKLOADS.iter().find(|workload| workload.name == name).expect("the workload exists");
        // A rank that sleeps at once executes no instructions while it waits.
        let config = Config::default().progress(Progress::Manual).spin(Duration::ZERO).pool_size(1 << 30);
        let ranks = Ranks::new(workload.rank_count).config(config.transport("shm"));
        ranks.run(|world| (workload.run)(&world, item_count.parse().unwrap()).unwrap());
        return ExitCode::SUCCESS;
    }
    let is_linear = |workload: &&Workload| {
        let (fixed_cost, counts) =
            (count_instructions(workload, 0), [workload.item_count, SCALE * workload.item_count]);
        let [small, large] = counts.map(|count| (count_instructions(workload, count) - fixed_cost) / count as f64);
        println!("{}: {small:.0} instructions an item at {}, {large:.0} at {}", workload.name, counts[0], counts[1]);
        large < MAX_COST_RATIO * small
    };
    let failed: Vec<_> =
        WORKLOADS.iter().filter(|workload| !is_linear(workload)).map(|workload| workload.name).collect();
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("the cost of one item grows with their number in: {}", failed.join(", "));
    ExitCode::FAILURE
}
