//! One process plays one rank of a large job of data handles.

use std::process::Command;
use std::sync::mpsc;

use polyrail::data::{Flow, Read, Reduce, Write};
use polyrail::{Config, ErrorKind, Job, Result};

const LEN: usize = 3000;

fn fake(rank: usize) -> Result<Job> {
    Job::builder().config(Config::default().cache(true).fake_size(1000).fake_rank(rank)).init()
}

#[test]
fn tasks_and_callbacks_run_although_nothing_moves() -> Result<()> {
    let job = fake(700)?;
    let (world, (report, reports)) = (job.world(), mpsc::channel());
    let flow = Flow::new(&world);
    assert_eq!((world.rank(), world.size()), (700, 1000));
    let (ours, theirs) = (flow.vector::<u8>(LEN).register(1, 700)?, flow.vector::<u8>(LEN).register(2, 3)?);
    let sum = flow.value::<u64>().reduction(|_| {}, |sum, more| *sum += more).register(3, 700)?;
    let ran = report.clone();
    flow.task((Read(&theirs), Write(&ours))).run(move |(theirs, _)| _ = ran.send(Ok(theirs.len())))?;
    ours.fetch_all().detach(move |moved| _ = report.send(moved));
    flow.task(Reduce(&sum)).on(999).run(|sum| *sum += 1)?;
    flow.wait_all().and(world.barrier())?;
    assert_eq!(reports.try_iter().collect::<Result<Vec<_>>>()?, [LEN, 999 * LEN]);
    assert_eq!((flow.statistics().bytes_to.len(), *sum.read()?), (999, 0));
    assert_eq!(sum.to(5).send()?, 8);
    job.shutdown()
}

#[test]
fn the_output_gives_the_traffic_and_says_that_it_is_not_real() {
    let mut test = Command::new(std::env::current_exe().unwrap());
    let output = test.args(["--nocapture", "tasks_and_callbacks_run"]).output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    for part in ["not real", "send 1000 values (2997008 bytes) to 999 ranks", "receive 2 (3008 bytes)"] {
        assert!(text.contains(part), "no '{part}' in: {text}");
    }
}

#[test]
fn the_rank_must_be_in_the_job() {
    assert!(fake(1000).is_err_and(|error| matches!(error.kind(), ErrorKind::Config(_))));
}
