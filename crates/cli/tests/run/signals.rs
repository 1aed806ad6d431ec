//! Each signal reaches each program once, and no process outlives the job.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::harness::{
    Launcher, POLYRAIL, around, assert_gone, command, get_state, list_launchers, print_report, run_if_child, shell,
    start_script, wait_until,
};

/// All that are forwarded, except the pair for job control, and SIGUSR2, which ends `report_signals`.
const SIGNALS: [Signal; 9] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::XCPU,
    Signal::USR1,
    Signal::ALARM,
    Signal::WINCH,
    Signal::URG,
];
const DIRECT: &str = r#"exec "$0" run -n 2 "$@""#;
const WRAPPED: &str = r#"ulimit -c 0; exec "$0" run -n 2 sh -c '"$@"; exit $?' wrapper "$@""#;

/// Reports each signal that this process gets, until SIGUSR2. With the role `rank`, it joins the job first.
fn report_signals(role: &str) {
    static COUNTS: [AtomicU32; 32] = [const { AtomicU32::new(0) }; 32];
    extern "C" fn count_signal(signal: i32) {
        COUNTS[signal as usize].fetch_add(1, Ordering::SeqCst);
    }
    let _job = (role == "rank").then(|| polyrail::init().unwrap());
    for signal in SIGNALS.into_iter().chain([Signal::USR2, Signal::CONT]) {
        // SAFETY: the handler only changes an atomic.
        unsafe { libc::signal(signal.as_raw(), count_signal as *const () as libc::sighandler_t) };
    }
    print_report(std::process::id());
    let mut is_last_pass = false;
    while !is_last_pass {
        is_last_pass = COUNTS[libc::SIGUSR2 as usize].swap(0, Ordering::SeqCst) > 0;
        std::thread::sleep(Duration::from_millis(5));
        for (signal, count) in COUNTS.iter().enumerate().filter(|&(signal, _)| signal != libc::SIGUSR2 as usize) {
            (0..count.swap(0, Ordering::SeqCst)).for_each(|_| print_report(signal));
        }
    }
    print_report("finished");
}

fn expect_on_both_ranks(launcher: &mut Launcher, signals: &[Signal]) {
    let mut expected: Vec<_> = signals.repeat(2).iter().map(|signal| signal.as_raw().to_string()).collect();
    expected.sort();
    assert_eq!(launcher.read_reports(expected.len()), expected);
}

#[track_caller]
fn expect_no_more_signals(launcher: Launcher) -> Option<i32> {
    launcher.signal(Signal::USR2);
    let finished = launcher.finish();
    assert_eq!(finished.get_reports(), ["finished"; 2], "{}", finished.stderr);
    finished.code
}

fn check_each_signal_arrives_once(send: impl Fn(&Launcher, Signal)) {
    run_if_child(report_signals);
    for (role, script) in [("rank", DIRECT), ("rank", WRAPPED), ("program", WRAPPED)] {
        println!("{role}: {script}");
        let mut launcher = start_script(role, script);
        launcher.read_reports(2);
        SIGNALS.into_iter().for_each(|signal| send(&launcher, signal));
        expect_on_both_ranks(&mut launcher, &SIGNALS);
        assert_eq!(expect_no_more_signals(launcher) == Some(0), script == DIRECT);
    }
}

#[test]
fn signal_to_the_launcher_arrives_once() {
    check_each_signal_arrives_once(Launcher::signal);
}

#[test]
fn signal_to_the_process_group_arrives_once() {
    check_each_signal_arrives_once(Launcher::signal_group);
}

#[test]
fn signal_to_the_launcher_and_then_its_group_arrives_once_as_under_timeout() {
    check_each_signal_arrives_once(|launcher, signal| {
        launcher.signal(signal);
        launcher.signal_group(signal);
    });
}

#[test]
fn signal_to_the_process_group_reaches_a_program_that_has_left_it() {
    run_if_child(report_signals);
    let mut launcher = start_script("program", r#"exec "$0" run -n 2 setsid "$@""#);
    launcher.read_reports(2);
    launcher.signal_group(Signal::TERM);
    expect_on_both_ranks(&mut launcher, &[Signal::TERM]);
    assert_eq!(expect_no_more_signals(launcher), Some(0));
}

#[test]
fn signal_to_a_launch_through_mpiexec_arrives_once() {
    run_if_child(|role| {
        if role == "rank" {
            return report_signals(role);
        }
        let mut mpiexec = std::process::Command::new("bash");
        mpiexec.args(["-c", &format!(r#"{role} -n 2 "$@""#), POLYRAIL]);
        let launch = polyrail::Launch::through(&mpiexec, std::env::current_exe().unwrap());
        let outcome = launch.args(std::env::args().skip(1)).env("ROLE", "rank").run().unwrap();
        std::process::exit(outcome.code().into());
    });
    for mpiexec in list_launchers() {
        println!("{mpiexec}");
        let mut launcher = start_script(&mpiexec, r#"exec "$@""#);
        launcher.read_reports(2);
        SIGNALS.into_iter().for_each(|signal| launcher.signal(signal));
        expect_on_both_ranks(&mut launcher, &SIGNALS);
        assert_eq!(expect_no_more_signals(launcher), Some(0));
    }
}

#[test]
fn sigusr1_kills_neither_a_wrapper_nor_a_child_of_the_rank() {
    run_if_child(|role| {
        let mut child = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        report_signals(role);
        assert!(child.wait().unwrap().success());
    });
    let mut launcher = start_script("rank", r#"exec "$0" run -n 2 bash -o pipefail -c '"$@" | cat' wrapper "$@""#);
    launcher.read_reports(2);
    for _ in 0..2 {
        launcher.signal(Signal::USR1);
        expect_on_both_ranks(&mut launcher, &[Signal::USR1]);
    }
    assert_eq!(expect_no_more_signals(launcher), Some(0));
}

#[test]
fn program_may_write_a_checkpoint_after_sigterm_has_killed_its_wrapper() {
    // Longer than the launcher gives to other ranks after a failure, and to leftover processes.
    let program = "trap 'sleep $((PMI_RANK * 3)); echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done";
    let mut launcher = Launcher::start(&mut command("-n 2", &["sh", "-c", r#"bash -c "$0"; exit $?"#, program]));
    launcher.lines(2);
    launcher.signal(Signal::TERM);
    assert_eq!(launcher.finish().expect(143, "").sorted_lines(), ["saved"; 2]);
}

#[test]
fn sigtstp_stops_the_whole_job_and_sigcont_resumes_it() {
    run_if_child(report_signals);
    let mut launcher = start_script("rank", WRAPPED);
    let pids = [launcher.read_reports(2), vec![launcher.0.id().to_string()]].concat();
    for send in [Launcher::signal, Launcher::signal_group] {
        send(&launcher, Signal::TSTP);
        wait_until("the job has stopped", || pids.iter().all(|pid| get_state(pid) == Some('T')));
        send(&launcher, Signal::CONT);
        expect_on_both_ranks(&mut launcher, &[Signal::CONT]);
    }
    assert_eq!(expect_no_more_signals(launcher), Some(0));
}

#[test]
fn ctrl_c_at_a_terminal_arrives_once_and_the_second_kills() {
    run_if_child(report_signals);
    let script = r#"SHELL=/bin/bash exec script --quiet --return --command "exec ${0@Q} run -n 2 ${*@Q}" /dev/null"#;
    let mut launcher = start_script("rank", script);
    launcher.read_reports(2);
    launcher.0.stdin.as_mut().unwrap().write_all(b"\x03").unwrap();
    expect_on_both_ranks(&mut launcher, &[Signal::INT]);
    // The kernel merges a signal with one that the launcher has not taken yet, so type until it takes effect.
    let mut terminal = launcher.0.stdin.take().unwrap();
    std::thread::spawn(move || {
        while terminal.write_all(b"\x03").is_ok() {
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    assert_eq!(launcher.finish().code, Some(137));
}

#[test]
fn a_stalled_reader_does_not_hold_up_a_signal() {
    let mut launcher = shell("-n 2", "exec yes");
    launcher.lines(1);
    launcher.signal(Signal::TERM);
    assert_eq!(launcher.0.wait().unwrap().code(), Some(143));
    launcher.finish();
}

#[test]
fn signals_are_passed_on_and_a_second_interrupt_kills() {
    let mut launcher =
        shell("-n 2", "trap 'echo 1' USR1; trap 'echo 2' INT; sleep 600 & echo 0; while :; do wait; done");
    assert_eq!(launcher.lines(2), ["0", "0"]);
    for (signal, line) in [(Signal::USR1, "1"), (Signal::INT, "2")] {
        launcher.signal(signal);
        assert_eq!(launcher.lines(2), [line, line]);
    }
    launcher.signal(Signal::INT);
    launcher.finish().expect(137, "second SIGINT");
}

#[test]
fn an_ignored_signal_stays_ignored() {
    let finished = around(r#"exec nohup "$0" run -n 1 sh -c 'kill -HUP $$; echo alive'"#).finish();
    assert_eq!(finished.expect(0, "").sorted_lines(), ["alive"]);
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    for kill in [kill_process, kill_process_group] {
        let mut launcher = shell("-n 2", "sleep 600 & setsid -f sh -c \"echo $$ $! \\$\\$; exec sleep 600\"; wait");
        let pids = launcher.lines(2);
        kill(Pid::from_child(&launcher.0), Signal::KILL).unwrap();
        assert_eq!(launcher.finish().code, None);
        assert_gone(&pids);
    }
}

#[test]
fn what_a_rank_leaves_behind_may_finish_but_not_stay() {
    let mut launcher = shell("-n 1", "setsid sleep 600 & echo $!; (sleep 0.05; echo late) &");
    let pids = launcher.lines(1);
    assert_eq!(launcher.finish().expect(0, "").sorted_lines(), ["late"]);
    assert_gone(&pids);
}
