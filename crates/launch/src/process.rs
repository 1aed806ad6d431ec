//! What /proc says about the processes of a job.

use std::collections::HashSet;
use std::fs;

use rustix::process::{Pid, getpid};

/// A set of signal numbers, laid out as in /proc.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct SignalSet(u64);

impl SignalSet {
    pub(crate) fn contains(self, signal: i32) -> bool {
        (1..=64).contains(&signal) && self.0 >> (signal - 1) & 1 == 1
    }

    pub(crate) fn insert(&mut self, signal: i32) {
        self.0 |= 1 << (signal - 1);
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A snapshot of a process that has not exited.
pub(crate) struct Process {
    pub(crate) pid: Pid,
    /// The signals that it catches, or blocks in order to read them.
    pub(crate) handled: SignalSet,
    pub(crate) ignored: SignalSet,
    pub(crate) pending: SignalSet,
}

impl Process {
    pub(crate) fn read(pid: Pid) -> Option<Self> {
        let status = fs::read(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
        let status = String::from_utf8_lossy(&status);
        let get_field = |name: &str| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        let get_set = |name| SignalSet(get_field(name).and_then(|set| u64::from_str_radix(set, 16).ok()).unwrap_or(0));
        // The state is the main thread's, which may exit before the others.
        let has_exited = get_field("State:")?.starts_with(['Z', 'X']) && get_field("Threads:") == Some("1");
        let handled = get_set("SigCgt:").union(get_set("SigBlk:"));
        (!has_exited).then(|| Self { pid, handled, ignored: get_set("SigIgn:"), pending: get_set("ShdPnd:") })
    }
}

/// False if /proc is missing, or is another PID namespace's, whose numbers mean other processes here.
pub(crate) fn is_proc_usable() -> bool {
    fs::read_link("/proc/self").is_ok_and(|pid| pid.as_os_str() == &*getpid().as_raw_nonzero().to_string())
}

/// The descendants of the subreaper `root`, parents first, without those below a process for which `is_leaf` holds.
pub(crate) fn list_descendants(root: Pid, is_leaf: impl Fn(Pid) -> bool) -> Vec<Process> {
    let (mut descendants, mut visited, mut stack) = (Vec::new(), HashSet::new(), Vec::new());
    // The children of a process that exits meanwhile move to `root`, so that is read until it has no new ones.
    while is_proc_usable() {
        stack.extend(list_children(root).into_iter().filter(|&pid| visited.insert(pid)));
        if stack.is_empty() {
            break;
        }
        while let Some(pid) = stack.pop() {
            descendants.extend(Process::read(pid));
            if !is_leaf(pid) {
                stack.extend(list_children(pid).into_iter().filter(|&pid| visited.insert(pid)));
            }
        }
    }
    descendants
}

fn list_children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{}/task", parent.as_raw_nonzero())).into_iter().flatten().flatten();
    let lists: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}
