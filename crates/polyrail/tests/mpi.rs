//! polyrail inside a program that uses MPI itself.
#![cfg(feature = "mpi")]

#[path = "mpi/collectives.rs"]
mod collectives;

use std::time::Duration;
use std::{env, thread};

use polyrail::mpi::topology::Color;
use polyrail::mpi::traits::*;
use polyrail::mpi::{self, Threading};
use polyrail::settings::Progress;
use polyrail::{Comm, Config, Job};

/// Runs the calling test again on `ranks` ranks under mpiexec, each of which runs `body`.
fn on_ranks(ranks: usize, body: impl FnOnce()) {
    const INSIDE: &str = "MPI_ADOPTION_TEST_RANK";
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let settings = Config::default().transport("mpi").resolve_with([]).unwrap();
    let launch = polyrail::launcher(env::current_exe().unwrap(), ranks, &settings).unwrap();
    let launch = launch.args(["--exact", "--nocapture", "--quiet", thread::current().name().unwrap()]);
    let launch = launch.env(INSIDE, "1").env("POLYRAIL_TRANSPORT", "").deadline(Duration::from_secs(60));
    assert_eq!(launch.run().unwrap().code(), 0);
}

/// Passes a message of `len` words around the ring, and runs `meanwhile` while it travels.
fn pass_around(world: &Comm, len: usize, meanwhile: impl FnOnce()) {
    let (rank, size) = (world.rank(), world.size());
    let sent = world.to((rank + 1) % size).start(vec![rank; len]);
    meanwhile();
    let (words, status) = world.from_any().recv::<usize>().unwrap();
    assert_eq!(status.source, (rank + size - 1) % size);
    assert!(words == vec![status.source; len]);
    sent.wait().unwrap();
}

#[test]
fn the_programs_wildcard_receives_and_polyrails_never_take_each_others_messages() {
    on_ranks(4, || {
        let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        let theirs = universe.world();
        let (next, previous) = ((theirs.rank() + 1) % 4, (theirs.rank() + 3) % 4);
        let mut last = 0i32;
        mpi::request::scope(|scope| {
            // It stays posted while a job starts, runs and ends on the same communicator.
            let mut pending = theirs.any_process().immediate_receive_into(scope, &mut last);
            let job = Job::builder().adopt(&theirs).unwrap();
            assert_eq!((job.world().rank(), job.engine().transport()), (theirs.rank() as usize, "mpi"));
            pass_around(&job.world(), 100_000, || theirs.barrier());
            job.shutdown().unwrap();
            pending = pending.test().expect_err("the program's receive matched a message of polyrail's");
            theirs.barrier();
            theirs.process_at_rank(next).send(&theirs.rank());
            pending.wait();
        });
        assert_eq!(last, previous);

        let job = Job::builder().adopt(&theirs).unwrap();
        for round in 0..40 {
            pass_around(&job.world(), 1 << (round % 18), || {
                mpi::request::scope(|scope| {
                    let sent = theirs.process_at_rank(next).immediate_send_with_tag(scope, &round, round);
                    let (value, status) = theirs.any_process().receive::<i32>();
                    assert_eq!((value, status.tag(), status.source_rank()), (round, round, previous));
                    sent.wait();
                });
            });
        }
        job.shutdown().unwrap();
        theirs.barrier();
        assert!(theirs.any_process().immediate_probe().is_none());
    });
}

#[test]
fn each_part_of_a_split_communicator_runs_a_job_of_its_own() {
    on_ranks(4, || {
        let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        let rank = universe.world().rank();
        let half = universe.world().split_by_color_with_key(Color::with_value(rank % 2), -rank).unwrap();
        let job = Job::builder().adopt(&half).unwrap();
        drop(half);
        assert_eq!((job.world().rank(), job.world().size()), (usize::from(rank < 2), 2));
        pass_around(&job.world(), 5000, || {});
        job.shutdown().unwrap();
    });
}

#[test]
fn a_single_threaded_mpi_takes_manual_progress() {
    on_ranks(2, || {
        let universe = mpi::initialize().unwrap();
        let refusal = Job::builder().adopt(&universe.world()).unwrap_err().to_string();
        assert!(refusal.contains("MPI_THREAD_MULTIPLE") && refusal.contains("POLYRAIL_PROGRESS=manual"), "{refusal}");
        let job = Job::builder().config(Config::default().progress(Progress::Manual)).adopt(&universe.world()).unwrap();
        pass_around(&job.world(), 100_000, || universe.world().barrier());
        job.shutdown().unwrap();
    });
}

#[cfg(feature = "shm")]
#[test]
fn an_adopted_communicator_can_start_another_transport() {
    on_ranks(2, || {
        let universe = mpi::initialize().unwrap();
        let job = Job::builder().config(Config::default().transport("shm")).adopt(&universe.world()).unwrap();
        assert_eq!(job.engine().transport(), "shm");
        pass_around(&job.world(), 100_000, || universe.world().barrier());
        job.shutdown().unwrap();
    });
}

#[cfg(feature = "shm")]
#[test]
fn another_transport_leaves_mpi_uninitialised() {
    on_ranks(2, || {
        let job = polyrail::init().unwrap();
        assert_eq!(job.world().size(), 2);
        pass_around(&job.world(), 1, || drop(polyrail::transports(&Config::default().resolve().unwrap())));
        job.shutdown().unwrap();
        assert!(!mpi::environment::is_initialized());
    });
}
