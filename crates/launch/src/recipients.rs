//! Which processes of a rank get a signal. The rank's own process may be a wrapper that does not `exec` the program.

use polyrail_bootstrap::has_joined_job;
use rustix::process::Pid;

use crate::process::{Process, list_descendants};
use crate::signals::{JOB_CONTROL, NOTIFICATION};

pub(crate) fn has_joined(pid: Pid) -> bool {
    has_joined_job(pid.as_raw_nonzero().get())
}

/// The descendants of `keeper` that have joined a job. An mpiexec above them would die of many signals, or drop them.
pub(crate) fn list_joined_ranks(keeper: Pid) -> Vec<Process> {
    list_descendants(keeper, has_joined).into_iter().filter(|process| has_joined(process.pid)).collect()
}

/// The descendants of `keeper` that get `signal`, parents first.
pub(crate) fn list_recipients(keeper: Pid, signal: i32) -> Vec<Process> {
    if JOB_CONTROL.contains(&signal) {
        return list_descendants(keeper, |_| false);
    }
    // A process that has joined the job is the program, and its children are its own to signal.
    let mut processes = list_descendants(keeper, has_joined);
    let is_program = |process: &Process| process.handled.contains(signal) || has_joined(process.pid);
    // The default action would kill a wrapper, or a `tee` beside the program.
    if NOTIFICATION.contains(&signal) && processes.iter().any(is_program) {
        processes.retain(is_program);
    }
    processes
}
