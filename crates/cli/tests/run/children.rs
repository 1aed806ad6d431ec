//! A child process of a rank is not the rank.

use std::process::Command;

use crate::harness::{list_launchers, print_report, run_if_child, start_script};

/// Two ranks that meet at `MASTER_ADDR`, in a network namespace of their own.
const WITH_MASTER_ADDR: &str = r#"PATH=$PATH:/usr/sbin:/sbin POLYRAIL_SECRET=s WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 \
    exec unshare --net --map-root-user sh -c 'ip link set lo up; shift 2; RANK=1 "$@" & RANK=0 "$@" && wait $!' -"#;

/// Runs this test again through the shell `script`, in which "$@" is the program.
fn run_child(role: &str, script: &str) {
    let mut child = Command::new("sh");
    child.args(["-c", script, env!("CARGO_BIN_EXE_polyrail")]).args(std::env::args());
    assert!(child.env("ROLE", role).status().unwrap().success());
}

#[test]
fn spawned_program_runs_alone_and_a_wrapped_one_is_the_rank() {
    run_if_child(|role| {
        let job = polyrail::init().unwrap();
        print_report(format_args!("{role} {}/{}", job.world().rank(), job.world().size()));
        if role == "rank" {
            run_child("child", r#""$@"; exit $?"#);
        }
        job.run(|world| world.barrier()).unwrap();
    });
    for launcher in list_launchers().into_iter().chain([WITH_MASTER_ADDR.into()]) {
        println!("{launcher}");
        let script = format!(r#"POLYRAIL_START_TIMEOUT=20s {launcher} -n 2 sh -c '"$@"; exit $?' wrapper "$@""#);
        let reports = start_script("rank", &script).finish().expect(0, "").get_reports();
        assert_eq!(reports, ["child 0/1", "child 0/1", "rank 0/2", "rank 1/2"]);
    }
}

#[test]
fn rank_may_launch_a_job_of_its_own() {
    run_if_child(|role| {
        let job = polyrail::init().unwrap();
        print_report(format_args!("{role} {}/{}", job.world().rank(), job.world().size()));
        // The inner rank 0 can get the very same PMI_* values as this one.
        if role == "outer" && job.world().rank() == 0 {
            run_child("inner", r#"exec "$0" run -n 2 "$@""#);
        }
        job.run(|world| world.barrier()).unwrap();
    });
    let reports = start_script("outer", r#"exec "$0" run -n 2 "$@""#).finish().expect(0, "").get_reports();
    assert_eq!(reports, ["inner 0/2", "inner 1/2", "outer 0/2", "outer 1/2"]);
}

#[test]
fn child_leaves_the_trace_file_of_the_job_alone() {
    run_if_child(|role| {
        let job = polyrail::init().unwrap();
        assert_eq!(job.engine().settings().trace.is_some(), role == "rank");
        if role == "rank" {
            run_child("child", r#"exec "$@""#);
        }
    });
    let path = format!("{}/children-{}.json", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    start_script("rank", &format!(r#"POLYRAIL_TRACE={path:?} exec "$0" run -n 1 "$@""#)).finish().expect(0, "");
    std::fs::remove_file(path).unwrap();
}

/// The descriptors of this process that are connected sockets.
fn list_connections() -> Vec<i32> {
    let is_connected = |&descriptor: &i32| {
        let (mut address, mut length) = ([0u64; 16], 128);
        // SAFETY: `address` has room for `length` bytes, and the call accepts any descriptor number.
        unsafe { libc::getpeername(descriptor, address.as_mut_ptr().cast(), &mut length) == 0 }
    };
    (3..256).filter(is_connected).collect()
}

#[test]
fn forked_child_has_no_connection_to_the_launcher_and_does_not_end_the_job() {
    run_if_child(|_| {
        // mpiexec may leak sockets of its own to the ranks.
        let pmi_descriptor = std::env::var("PMI_FD").map_or(-1, |number| number.parse().unwrap());
        let leaked: Vec<_> = list_connections().into_iter().filter(|&number| number != pmi_descriptor).collect();
        polyrail::init().unwrap().shutdown().unwrap();
        assert_ne!(list_connections(), leaked);
        let mut status = 0;
        // SAFETY: the child only allocates, which the C library allows after `fork`, and `status` is a valid `int`.
        unsafe {
            match libc::fork() {
                0 => libc::exit(if list_connections() == leaked { 3 } else { 4 }),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(libc::WEXITSTATUS(status), 3);
        polyrail::init().unwrap().run(|world| world.barrier()).unwrap();
    });
    for launcher in list_launchers().into_iter().chain([WITH_MASTER_ADDR.into()]) {
        println!("{launcher}");
        start_script("rank", &format!(r#"{launcher} -n 2 "$@""#)).finish().expect(0, "");
    }
}

#[test]
fn threads_that_start_up_creates_block_signals() {
    run_if_child(|_| {
        let list_threads = || std::fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
        let own_threads: Vec<_> = list_threads().collect();
        let _job = polyrail::init().unwrap();
        for thread in list_threads().filter(|thread| !own_threads.contains(thread)) {
            let status = std::fs::read_to_string(thread.join("status")).unwrap();
            let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
            assert_ne!(u64::from_str_radix(mask, 16).unwrap() & 1 << (libc::SIGUSR1 - 1), 0, "{status}");
        }
    });
    for launcher in list_launchers() {
        start_script("rank", &format!(r#"{launcher} -n 1 "$@""#)).finish().expect(0, "");
    }
}
