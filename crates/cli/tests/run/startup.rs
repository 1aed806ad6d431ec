//! Start-up under launchers that offer no PMI, and while the job is suspended.

use std::io::Write;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{print_report, run_if_child, start_script};

fn report_size(_: &str) {
    let job = polyrail::init().unwrap();
    print_report(job.world().size());
}

#[test]
fn launcher_without_pmi_is_an_error_and_not_many_copies_of_rank_0() {
    run_if_child(report_size);
    for (variables, advice) in [
        ("FLUX_JOB_SIZE=4 FLUX_TASK_RANK=0", "-o pmi=simple"),
        ("PALS_RANKID=3 PALS_LOCAL_SIZE=1", "--pmi=pmix"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2 PMI_SIZE=2", "--pmi=pmix"),
        ("ALPS_APP_PE=1", "--pmi=pmix"),
        ("RANK=1 MASTER_ADDR=127.0.0.1", "WORLD_SIZE is not set"),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1", "to run alone, unset SLURM_STEP_NUM_TASKS"),
    ] {
        start_script("rank", &format!(r#"{variables} exec "$@""#)).finish().expect(101, advice);
    }
    for variables in ["FLUX_JOB_SIZE=1", "PALS_RANKID=0 PALS_LOCAL_SIZE=1", "ALPS_APP_PE=0"] {
        assert_eq!(start_script("rank", &format!(r#"{variables} exec "$@""#)).finish().get_reports(), ["1"]);
    }
}

#[test]
fn program_typed_into_the_shell_of_srun_pty_runs_alone() {
    run_if_child(report_size);
    let type_command = |command: &str| {
        // With `MpiDefault=pmix`, the shell has PMIx's variables too.
        let step = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0 SLURM_PTY_PORT=1 PMIX_NAMESPACE=step PMIX_RANK=0 HISTFILE=";
        let terminal = "SHELL=/bin/bash exec script --quiet --command 'exec bash --norc' /dev/null";
        let mut shell = start_script("rank", &format!(r#"PROGRAM="${{*@Q}}" {step} {terminal}"#));
        let mut keyboard = shell.0.stdin.take().unwrap();
        writeln!(keyboard, "{command} eval $PROGRAM; exit").unwrap();
        shell.finish()
    };
    assert_eq!(type_command("").get_reports(), ["1"]);
    // A step that is started from that shell inherits SLURM_PTY_PORT.
    let step = type_command("SLURM_STEP_ID=1 PMIX_NAMESPACE=");
    assert!(String::from_utf8_lossy(&step.stdout).contains("--mpi=pmi2"));
}

#[test]
fn time_spent_suspended_does_not_count_towards_the_start_timeout() {
    run_if_child(|_| {
        let rank = std::env::var("PMI_RANK").unwrap();
        print_report("starting");
        if rank == "0" {
            std::io::stdin().read_line(&mut String::new()).unwrap();
        }
        polyrail::init().unwrap().run(|world| world.barrier()).unwrap();
    });
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let master =
        format!("PMI_FD= RANK=$PMI_RANK WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} POLYRAIL_SECRET=s");
    let mut jobs = ["", &master].map(|variables| {
        start_script(
            "rank",
            &format!(r#"POLYRAIL_START_TIMEOUT=4s exec "$0" run -n 2 sh -c '{variables} exec "$@"' - "$@""#),
        )
    });
    for job in &mut jobs {
        job.read_reports(2);
        // Rank 1 begins to wait meanwhile.
        std::thread::sleep(Duration::from_millis(200));
        job.signal_group(Signal::STOP);
    }
    std::thread::sleep(Duration::from_secs(4));
    for mut job in jobs {
        job.signal_group(Signal::CONT);
        job.0.stdin.take().unwrap().write_all(b"\n").unwrap();
        job.finish().expect(0, "");
    }
}
