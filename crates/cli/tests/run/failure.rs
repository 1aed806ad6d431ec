//! A failing rank ends the job with its own status.

use std::io::Write;
use std::time::Duration;

use crate::harness::{list_launchers, run_if_child, shell, start_script};

#[test]
fn the_first_failure_is_named_and_ends_the_others() {
    let script = "if [ $PMI_RANK = 1 ]; then echo why >&2; exit 7; fi; sleep 600";
    shell("-n 3", script).finish().expect(7, "why\npolyrail: rank 1 exited with status 7\n");
    shell("-n 2", "[ $PMI_RANK = 0 ] && kill -9 $$; sleep 600").finish().expect(137, "rank 0 was killed by SIGKILL");
}

#[test]
fn with_keep_going_the_others_finish() {
    let finished = shell("-n 2 --keep-going", "[ $PMI_RANK = 0 ] && exit 3; sleep 1; echo survived").finish();
    assert_eq!(finished.expect(3, "rank 0 exited").sorted_lines(), ["survived"]);
}

#[test]
fn an_abort_ends_the_job_and_garbage_does_not() {
    shell("-n 2 --keep-going", "echo cmd=abort exitcode=9 >&$PMI_FD; sleep 600").finish().expect(9, "aborted");
    shell("-n 2", "echo nonsense >&$PMI_FD; cat <&$PMI_FD").finish().expect(0, "hung up on rank 1");
}

/// Rank 1 fails as the first word of `role` says, and the other ranks are `sleeping` or `waiting` for it.
fn fail_on_rank_1(role: &str) {
    let (failure, peers) = role.split_once(' ').unwrap();
    let job = polyrail::init().unwrap();
    let world = job.world();
    world.barrier().unwrap();
    let exit_code = match (world.rank(), failure) {
        (1, "panic") => panic!("injected panic"),
        (1, "exit") => 7,
        (1, "error") => job.run(|_| Err(polyrail::Error::invalid("injected error"))).unwrap_or(8),
        (1, _) => {
            job.abort("injected abort");
            // The other ranks know of the failure well before this one exits.
            std::thread::sleep(Duration::from_secs(u64::from(peers == "waiting")));
            9
        }
        _ if peers == "waiting" => job.run(|world| world.barrier().map(|()| 0)).unwrap_or(1),
        _ => loop {
            std::thread::park();
        },
    };
    // One write, since Open MPI does not keep lines whole.
    std::io::stderr().write_all(format!("rank {} exits\n", world.rank()).as_bytes()).unwrap();
    std::process::exit(exit_code);
}

fn check_status_of_rank_1(peers: &str, transport: &str, launchers: Vec<String>) {
    run_if_child(fail_on_rank_1);
    let failures = [
        ("abort", 9, "rank 1 exits"),
        ("panic", 101, "injected panic"),
        ("exit", 7, "rank 1 exits"),
        ("error", 8, "rank 1 exits"),
    ];
    for launcher in launchers {
        let script = format!(r#"POLYRAIL_TRANSPORT={transport} {launcher} -n 4 "$@""#);
        let jobs = failures.map(|(failure, ..)| start_script(&format!("{failure} {peers}"), &script));
        for (job, (failure, exit_code, message)) in jobs.into_iter().zip(failures) {
            println!("{failure}: {launcher}");
            job.finish().expect(exit_code, message);
        }
    }
}

#[test]
fn failing_rank_ends_sleeping_ranks_under_every_launcher() {
    check_status_of_rank_1("sleeping", "tcp", list_launchers());
}

#[test]
fn status_is_the_failing_ranks_even_if_its_peers_exit_first() {
    check_status_of_rank_1("waiting", "tcp", list_launchers());
}

/// `polyrail run` starts the `mpiexec` of the MPI library that is linked.
#[cfg(feature = "mpi")]
#[test]
fn status_is_the_failing_ranks_on_the_mpi_transport() {
    for peers in ["sleeping", "waiting"] {
        check_status_of_rank_1(peers, "mpi", vec![format!(r#"{} "$0" run"#, crate::harness::CONFINE)]);
    }
}
