//! The watch on peers that run on this host, where the kernel knows better than any library who has died.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use serde::{Deserialize, Serialize};

/// A process, as those of its own PID namespace name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    namespace: u64,
    id: i32,
}

impl Process {
    pub(crate) fn current() -> Option<Self> {
        Some(Self {
            namespace: std::fs::metadata("/proc/self/ns/pid").ok()?.ino(),
            id: getpid().as_raw_nonzero().get(),
        })
    }

    /// Whether both, if on one host, mean the same by a process id.
    pub(crate) fn can_see(self, other: Self) -> bool {
        self.namespace == other.namespace
    }
}

#[derive(Default)]
pub(crate) struct Processes {
    running: Vec<(usize, OwnedFd)>,
    /// Those that had ended before they were watched.
    ended: Vec<usize>,
}

impl Processes {
    /// Starts to watch `peer`. Returns false if the kernel will not.
    pub(crate) fn add(&mut self, peer: usize, process: Process) -> bool {
        match Pid::from_raw(process.id).map(|id| pidfd_open(id, PidfdFlags::empty())) {
            Some(Ok(handle)) => self.running.push((peer, handle)),
            Some(Err(Errno::SRCH)) => self.ended.push(peer),
            _ => return false,
        }
        true
    }

    /// The peers that have ended since the last call.
    pub(crate) fn ended(&mut self) -> Vec<usize> {
        let mut states: Vec<_> = self.running.iter().map(|(_, handle)| PollFd::new(handle, PollFlags::IN)).collect();
        if poll(&mut states, Some(&Timespec::default())).is_ok_and(|ready| ready > 0) {
            let fired = states.iter().zip(&self.running).filter(|(state, _)| state.revents().contains(PollFlags::IN));
            self.ended.extend(fired.map(|(_, (peer, _))| *peer));
            self.running.retain(|(peer, _)| !self.ended.contains(peer));
        }
        std::mem::take(&mut self.ended)
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn an_ended_process_is_reported_once_whenever_the_watch_began() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let process = Process { namespace: 0, id: child.id() as i32 };
        let mut watch = Processes::default();
        assert!(watch.add(3, process));
        assert_eq!(watch.ended(), []);
        child.wait().unwrap();
        assert_eq!(watch.ended(), [3]);
        assert!(watch.add(4, process));
        assert_eq!(watch.ended(), [4]);
        assert_eq!(watch.ended(), []);
    }
}
