//! Jobs under a seccomp filter, as in a container, and jobs that are watched for what they keep.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::harness::{as_ranks, polyrail};

/// Runs `command` on a thread that meets `action` at these system calls, as do all the processes that it starts.
fn filtered<T: Send>(
    calls: BTreeMap<i64, Vec<SeccompRule>>,
    action: SeccompAction,
    command: impl FnOnce() -> T + Send,
) -> T {
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, action, std::env::consts::ARCH.try_into().unwrap());
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    std::thread::scope(|threads| {
        let thread = threads.spawn(|| seccompiler::apply_filter(&program).map(|()| command()));
        thread.join().unwrap().unwrap()
    })
}

fn suite_passes_without(calls: &[i64], filter: &str) {
    let calls = calls.iter().map(|&call| (call, Vec::new())).collect();
    let suite = || polyrail(&[("POLYRAIL_TRANSPORT", "shm")], &["conformance", "-n", "2", filter]);
    filtered(calls, SeccompAction::Errno(libc::EPERM as u32), suite).with_code(0).saying("transport: shm,");
}

#[test]
fn cross_memory_attach_is_denied() {
    let calls = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_pidfd_getfd];
    suite_passes_without(&calls, "priority,automatic");
}

#[test]
fn only_writing_to_another_process_is_denied() {
    suite_passes_without(&[libc::SYS_process_vm_writev], "sizes:: priority,automatic");
}

#[test]
fn membarrier_is_denied() {
    suite_passes_without(&[libc::SYS_membarrier], "threads:: automatic");
}

/// The first thread earns the lock's bias, and the second cannot withdraw it in the usual way.
#[test]
fn membarrier_is_denied_after_the_start() {
    let body = || {
        polyrail::init()?.run(|world| {
            let exchange = || world.send_recv(world.to(0), &[7u8], world.from(0), &mut [0u8]).map(drop);
            let (calls, denial) =
                (BTreeMap::from([(libc::SYS_membarrier, Vec::new())]), SeccompAction::Errno(libc::EPERM as u32));
            (0..5).try_for_each(|_| {
                (0..2000).try_for_each(|_| exchange())?;
                filtered(calls.clone(), denial.clone(), exchange)
            })
        })
    };
    as_ranks(1, body, |ended| ended.with_code(0).with_finished_ranks(1));
}

/// What is never created cannot be left in /dev/shm or /tmp, however the job ends.
#[test]
fn no_file_is_ever_created() {
    let creating = |flags_at| {
        let flag = libc::O_CREAT as u64;
        let condition = SeccompCondition::new(flags_at, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(flag), flag);
        vec![SeccompRule::new(vec![condition.unwrap()]).unwrap()]
    };
    let calls = BTreeMap::from([
        (libc::SYS_openat, creating(2)),
        (libc::SYS_mkdirat, Vec::new()),
        (libc::SYS_mknodat, Vec::new()),
        (libc::SYS_shmget, Vec::new()),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, creating(1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mkdir, Vec::new()),
    ]);
    let run = |transport, args: &[&str]| {
        filtered(calls.clone(), SeccompAction::KillProcess, || polyrail(&[("POLYRAIL_TRANSPORT", transport)], args))
    };
    run("shm", &["run", "-n", "1", "sh", "-c", ": > /dev/null"]).with_code(128 + libc::SIGSYS);
    for transport in ["shm", "tcp"] {
        run(transport, &["conformance", "-n", "3", "pool_at_either_end", "priority,automatic"]).with_code(0);
    }
}

#[test]
fn ranks_listen_only_on_loopback_and_leave_the_program_alone() {
    for (transport, skipped) in [("shm", 1), ("tcp", 0)] {
        polyrail(&[("POLYRAIL_TRANSPORT", transport)], &["conformance", "-n", "2", "isolation::"])
            .with_code(0)
            .saying("ok    isolation::one_host_listens_only_on_loopback")
            .saying(&format!(" 0 failed, {skipped} skipped"));
    }
}

#[test]
fn stalled_receiver_stays_small() {
    const COUNT: usize = 30_000;
    static MESSAGE: [u8; 4000] = [7; 4000];
    let peak_kib = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let body = || {
        let job = polyrail::init()?;
        let (world, before) = (job.world(), peak_kib());
        world.barrier()?;
        if world.rank() == 0 {
            (0..COUNT).for_each(|_| drop(world.to(1).start(&MESSAGE)));
            world.to(1).tag(1).send(&[0u8])?;
        } else {
            // It follows all the others, so their envelopes are here.
            world.from(0).tag(1).recv::<u8>()?;
            let growth = peak_kib() - before;
            assert!(
                growth < 24 << 10,
                "it grew by {growth} KiB under {} KiB of messages",
                COUNT * MESSAGE.len() / 1024
            );
            (0..COUNT).try_for_each(|_| world.from(0).recv::<u8>().map(|(bytes, _)| assert!(MESSAGE == *bytes)))?;
        }
        job.shutdown()
    };
    as_ranks(2, body, |ended| ended.with_code(0).with_finished_ranks(2));
}
