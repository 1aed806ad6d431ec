//! A forked child is never the rank.

use std::io::Read;
use std::time::Duration;

use polyrail::{ErrorKind, Result};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::harness::as_ranks;

/// `None` in the child.
fn fork_process() -> Option<Pid> {
    // SAFETY: the test harness's other thread only waits, and holds no lock that the child needs.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "fork has failed");
    Pid::from_raw(pid)
}

fn exit_child(has_passed: bool) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(i32::from(!has_passed)) }
}

fn assert_child_passes(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child has ended with {status:?}");
}

#[test]
fn child_can_neither_use_nor_end_the_job() {
    let body = || {
        let job = polyrail::init()?;
        let (world, peer) = (job.world(), 1 - job.world().rank());
        for index in 0..40u8 {
            let len = 1 << (index % 23);
            let (received, sent) = (world.from(peer).start(vec![0u8; len]), world.to(peer).start(vec![index; len]));
            if world.rank() == 0 && index % 3 == 0 {
                let Some(child) = fork_process() else {
                    let is_refused =
                        |result: Result<()>| result.is_err_and(|error| error.to_string().contains("forked child"));
                    let has_passed = is_refused(world.to(peer).send(&[0u8])) && is_refused(world.barrier());
                    drop((received, sent, job));
                    exit_child(has_passed);
                };
                assert_child_passes(child);
            }
            assert!(received.wait()?.0 == vec![index; len], "message {index} is wrong");
            sent.wait()?;
        }
        job.shutdown()
    };
    as_ranks(2, body, |ended| ended.with_code(0).with_finished_ranks(2));
}

#[test]
fn child_changes_no_pool_buffer_of_its_parent() {
    let body = || {
        polyrail::init()?.run(|world| {
            let mut buffer = world.engine().allocate::<u8>(33 << 20)?;
            buffer.fill(1);
            let Some(child) = fork_process() else {
                let has_passed = buffer[0] == 1 && world.engine().allocate::<u8>(8).is_err();
                buffer[0] = 2;
                drop(buffer);
                exit_child(has_passed);
            };
            assert_child_passes(child);
            assert_eq!((buffer[0], buffer[20 << 20]), (1, 1));
            Ok(())
        })
    };
    as_ranks(1, body, |ended| ended.with_code(0).with_finished_ranks(1));
}

/// The child lives until rank 0 has seen the death.
#[test]
fn child_does_not_hide_its_parents_death() {
    let body = || {
        polyrail::init()?.run(|world| {
            let (mut exit_reader, exit_writer) = std::io::pipe().unwrap();
            if world.rank() == 1 {
                world.barrier()?;
                let Some(child) = fork_process() else {
                    // SAFETY: `alarm` has no preconditions. It ends a child that rank 0 fails to kill.
                    unsafe { libc::alarm(60) };
                    let _writer = exit_writer;
                    exit_child(exit_reader.read(&mut [0]).is_ok());
                };
                world.to(0).send_value(child.as_raw_pid())?;
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            world.barrier()?;
            let child = Pid::from_raw(world.from(1).recv_value()?.0).unwrap();
            let error = world.from(1).timeout(Duration::from_secs(20)).recv::<u8>().unwrap_err();
            // The launcher may have ended it already.
            let _ = kill_process(child, Signal::KILL);
            assert!(matches!(error.kind(), ErrorKind::PeerFailed { rank: 1, .. }), "{error}");
            Ok(())
        })
    };
    as_ranks(2, body, |ended| ended.with_code(128 + Signal::KILL.as_raw()).with_finished_ranks(1));
}
