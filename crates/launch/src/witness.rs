//! Tells a signal for the launcher's whole process group from one for the launcher alone.
//!
//! The ranks stay in that group, so that they can use the terminal and job control reaches them. They must not be sent a
//! signal that they have already, but `siginfo_t` does not say whom `kill` addressed. So the group has one more member,
//! which blocks all signals: what is pending there was sent to the group.
//!
//! That process is `cat`, which idles until the launcher's end of its input closes. A fork of the launcher would not do,
//! since `pkill -f` and `pidof` would select it with the launcher, and the signal would never reach the ranks.

use std::process::{Child, Command, Stdio};

use polyrail_link::signals::with_signals_blocked;
use rustix::process::Pid;

use crate::process::{Process, SignalSet, is_proc_usable};

pub(crate) struct GroupWitness(Child);

impl GroupWitness {
    /// Returns `None` on a system without `cat` or /proc.
    pub(crate) fn start() -> Option<Self> {
        let mut command = Command::new("cat");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        is_proc_usable().then(|| with_signals_blocked(|| command.spawn()))?.ok().map(Self)
    }

    /// Returns the signals that the group has been sent since the last call.
    pub(crate) fn take_signals(witness: &mut Option<Self>) -> SignalSet {
        let mut signals = SignalSet::default();
        // Only a new process has none pending. It starts before the old one is read, so that no signal is missed.
        while let Some(old) = witness.take_if(|witness| witness.read_pending() != SignalSet::default()) {
            *witness = Self::start();
            signals = signals.union(old.read_pending());
        }
        signals
    }

    fn read_pending(&self) -> SignalSet {
        Process::read(Pid::from_child(&self.0)).map(|process| process.pending).unwrap_or_default()
    }
}

impl Drop for GroupWitness {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
