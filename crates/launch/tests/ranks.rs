//! The launcher and the PMI client together. Each test starts this program again as its ranks.

use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use pollster::block_on;
use polyrail_bootstrap::{detect, is_launched};
use polyrail_launch::{Launch, Outcome};
use polyrail_link::{Config, ErrorKind, Exchange, Result, Secret};

const DEADLINE: Duration = Duration::from_secs(30);
const AS_RANK: &str = "LAUNCH_TEST_RANK";

/// Runs `body` in `ranks` processes, each through the shell `script`, in which "$@" is the program.
fn launch(ranks: usize, script: &str, body: impl FnOnce()) -> Outcome {
    if std::env::var_os(AS_RANK).is_some() {
        body();
        std::process::exit(0);
    }
    let (program, test) = (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
    let launch = Launch::new("sh", ranks).args(["-c", &format!("exec >/dev/null; {script}"), "sh"]).args([program]);
    launch.args(["--exact", &test, "--nocapture"]).env(AS_RANK, "1").deadline(DEADLINE).run().unwrap()
}

fn join() -> Result<Box<dyn Exchange>> {
    assert!(is_launched());
    Ok(detect(&Config::default().resolve()?)?.unwrap())
}

fn check_round(exchange: &mut dyn Exchange, length: usize) {
    let value_of = |rank: usize| -> Vec<u8> { (0..length * rank).map(|at| (at + rank) as u8).collect() };
    let gathered = block_on(exchange.all_gather(value_of(exchange.rank()))).unwrap();
    assert!(gathered.into_iter().eq((0..exchange.size()).map(value_of)));
}

#[test]
fn exchanges_coexist_and_programs_follow_each_other() {
    let outcome = launch(3, r#""$@" && "$@""#, || {
        let (mut first, mut second) = (join().unwrap(), join().unwrap());
        assert_eq!((first.size(), first.is_private()), (3, true));
        for length in [0, 1, 700, 20_000] {
            check_round(&mut *first, length);
            check_round(&mut *second, length + 1);
        }
        block_on(first.finish()).unwrap();
        drop((first, second));
        check_round(&mut *join().unwrap(), 5);
    });
    assert_eq!(outcome.code(), 0);
}

#[test]
fn a_rank_that_exits_early_fails_those_that_wait_for_it() {
    let outcome = launch(3, r#"[ $PMI_RANK = 1 ] || "$@""#, || {
        let error = block_on(join().unwrap().all_gather(Vec::new())).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::PeerFailed { rank: 1, .. }), "{error}");
    });
    assert_eq!(outcome.code(), 0);
}

#[test]
fn exchanges_used_in_different_orders_are_an_error() {
    let outcome = launch(2, r#""$@""#, || {
        let mut exchanges = [join().unwrap(), join().unwrap()];
        let error = block_on(exchanges[exchanges[0].rank()].all_gather(Vec::new())).unwrap_err();
        assert!(error.to_string().contains("same order"), "{error}");
    });
    assert_eq!(outcome.code(), 0);
}

#[test]
fn a_launcher_that_cannot_be_reached_is_an_error() {
    let srun = r#"unset PMI_FD PMI_SIZE; SLURM_STEP_NUM_TASKS=4 ADVICE=--mpi=pmi2 "$@""#;
    let script = format!(r#"PMI_FD=999 ADVICE='unset PMI_FD' "$@" && PMI_FD= ADVICE='PMI_*' "$@" && {{ {srun}; }}"#);
    let outcome = launch(2, &script, || {
        let error = join().err().unwrap().to_string();
        assert!(error.contains(&std::env::var("ADVICE").unwrap()), "{error}");
    });
    assert_eq!(outcome.code(), 0);
}

#[test]
fn a_program_may_supply_the_missing_secret_and_meet_at_master_addr() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let script = format!(r#"PMI_FD= RANK=$PMI_RANK WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} "$@""#);
    let outcome = launch(3, &script, || {
        let join_with = |config: Config| detect(&config.resolve_with([]).unwrap()).map(Option::unwrap);
        assert!(join_with(Config::default()).is_err_and(|error| error.to_string().contains("POLYRAIL_SECRET")));
        for length in [0, 50_000] {
            let mut exchange = join_with(Config::default().secret(Secret::from("shared"))).unwrap();
            assert!(!exchange.is_private());
            check_round(&mut *exchange, length);
        }
    });
    assert_eq!(outcome.code(), 0);
}

#[test]
fn this_launcher_wins_over_an_outer_one() {
    let mut outer = Command::new(std::env::current_exe().unwrap());
    outer.args(["--exact", "exchanges_coexist_and_programs_follow_each_other"]);
    outer.envs([("SLURM_STEP_NUM_TASKS", "8"), ("PMIX_NAMESPACE", "outer"), ("PMIX_RANK", "5"), ("PMI_FD", "999")]);
    let output = outer.envs([("RANK", "5"), ("WORLD_SIZE", "8")]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
}

#[test]
fn the_deadline_ends_ranks_that_ignore_sigterm() {
    let stubborn = Launch::new("sh", 2).args(["-c", "trap '' TERM; sleep 600"]);
    let outcome = stubborn.deadline(Duration::from_millis(100)).run().unwrap();
    assert_eq!((outcome.code(), outcome.failed_rank()), (124, None));
    assert_eq!(outcome.statuses().iter().filter_map(ExitStatusExt::signal).count(), 2);
}

#[test]
fn signals_end_the_launching_program_again_afterwards() {
    let outcome = launch(1, r#"exec "$@""#, || {
        assert_eq!(Launch::new("true", 1).run().unwrap().code(), 0);
        signal_hook::low_level::raise(libc::SIGTERM).unwrap();
    });
    assert_eq!((outcome.code(), outcome.failed_rank()), (143, Some(0)));
}
