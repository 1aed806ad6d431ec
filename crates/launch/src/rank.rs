//! One rank's process, as the launcher holds it.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use polyrail_link::{CpuMask, Error};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{SendFlags, send};
use rustix::process::{Pid, Signal, kill_process};

use crate::process::{SignalSet, list_descendants};
use crate::recipients::{has_joined, list_joined_ranks, list_recipients};
use crate::signals::JOB_CONTROL;
use crate::{Launch, Program, keeper};

/// What the launcher holds for each rank: its two outputs, its PMI socket and its keeper's socket.
pub(crate) const DESCRIPTORS: usize = 4;

/// An outer launcher's variables that would lead a rank's libraries past this one.
const OUTER: [&str; 5] = ["PMI_PORT", "PMI_ID", "PMI_SPAWNED", "PMIX_NAMESPACE", "PMIX_RANK"];

/// Dropping it kills the rank and its descendants, and waits for that.
pub(crate) struct Rank {
    keeper: Child,
    /// Until the keeper has exited.
    pub(crate) socket: Option<UnixStream>,
    /// The status of the rank's own process.
    process_status: Option<ExitStatus>,
    /// The same, once no program that it has left behind is still acting on a signal.
    pub(crate) status: Option<ExitStatus>,
    /// The processes that have got signals, and those signals.
    signalled: HashMap<Pid, SignalSet>,
    /// Whether it is another launcher, which starts the ranks.
    delegates: bool,
}

/// The launcher's ends of what a rank writes to.
pub(crate) struct Ends {
    pub(crate) pmi: UnixStream,
    pub(crate) stdout: OwnedFd,
    pub(crate) stderr: OwnedFd,
}

impl Rank {
    pub(crate) fn start(
        launch: &Launch,
        program: &Program,
        rank: usize,
        cores: Option<CpuMask>,
    ) -> io::Result<(Self, Ends)> {
        let (pmi, their_pmi) = UnixStream::pair()?;
        let (socket, their_socket) = UnixStream::pair()?;
        let (stdout, their_stdout) = io::pipe()?;
        let (stderr, their_stderr) = io::pipe()?;
        let (pmi_number, socket_number) = (their_pmi.as_raw_fd(), their_socket.as_raw_fd());

        let mut command = Command::new(&program.path);
        command.args(&program.args).stdout(their_stdout).stderr(their_stderr);
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        for name in OUTER {
            command.env_remove(name);
        }
        command.envs(launch.variables.iter().cloned());
        if !launch.delegates {
            command.env("PMI_FD", pmi_number.to_string());
            command.envs(["PMI_RANK", "MPI_LOCALRANKID"].map(|name| (name, rank.to_string())));
            command.envs(["PMI_SIZE", "MPI_LOCALNRANKS"].map(|name| (name, launch.count_ranks().to_string())));
        }
        // SAFETY: the closure only makes system calls, and both descriptors stay open until `spawn` returns.
        unsafe {
            command.pre_exec(move || {
                if let Some(cores) = &cores {
                    // If the allowed cores have just changed, the rank runs unbound.
                    let _ = cores.set_affinity();
                }
                fcntl_setfd(BorrowedFd::borrow_raw(pmi_number), FdFlags::empty())?;
                keeper::split(socket_number)
            })
        };
        let started = Self {
            keeper: command.spawn()?,
            socket: Some(socket),
            process_status: None,
            status: None,
            signalled: HashMap::new(),
            delegates: launch.delegates,
        };
        Ok((started, Ends { pmi, stdout: stdout.into(), stderr: stderr.into() }))
    }

    /// Reads the status that the keeper sends, or the end of its socket.
    pub(crate) fn read_keeper(&mut self) {
        let mut raw = [0; 4];
        if self.socket.as_ref().is_some_and(|mut socket| socket.read_exact(&mut raw).is_err()) {
            self.socket = None;
            // A keeper that is killed takes its rank with it.
            raw = libc::SIGKILL.to_ne_bytes();
        }
        self.process_status.get_or_insert(ExitStatus::from_raw(i32::from_ne_bytes(raw)));
    }

    /// Returns the rank's status if it has ended since the last call.
    pub(crate) fn poll_exit(&mut self) -> Option<ExitStatus> {
        let status =
            self.process_status.filter(|&status| self.status.is_none() && !self.has_signalled_program(status))?;
        Some(*self.status.insert(status))
    }

    /// Whether only a call of `poll_exit` will show the rank's end, since the keeper has sent its status already.
    pub(crate) fn needs_polling(&self) -> bool {
        self.process_status.is_some() && self.status.is_none()
    }

    /// A signal kills a wrapper script at once, while the program under it may still be writing a checkpoint.
    fn has_signalled_program(&self, status: ExitStatus) -> bool {
        let is_awaited = |pid: Pid| {
            let signals = self.signalled.get(&pid);
            signals.is_some_and(|signals| {
                status.signal().is_some_and(|signal| signals.contains(signal)) || has_joined(pid)
            })
        };
        !self.signalled.is_empty()
            && self.socket.is_some()
            && list_descendants(Pid::from_child(&self.keeper), |_| false).iter().any(|process| is_awaited(process.pid))
    }

    /// Sends `signal` to the rank's program. With `skips_group`, the launcher's process group has got it already.
    pub(crate) fn signal(&mut self, signal: i32, skips_group: bool) {
        let Some((socket, named)) = self.socket.as_ref().zip(Signal::from_named_raw(signal)) else { return };
        let keeper = Pid::from_child(&self.keeper);
        let recipients = match self.delegates {
            false => list_recipients(keeper, signal),
            // An mpiexec that has got the signal forwards it by its own rules, and only it can suspend its ranks.
            true if skips_group || JOB_CONTROL.contains(&signal) => Vec::new(),
            true => list_joined_ranks(keeper),
        };
        if recipients.is_empty() && !skips_group {
            // The keeper needs no /proc to signal the rank's own process.
            let _ = send(socket, &[signal as u8], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
        for process in recipients {
            // SAFETY: neither call takes a pointer.
            let is_in_group = unsafe { libc::getpgid(process.pid.as_raw_nonzero().get()) == libc::getpgrp() };
            if !(skips_group && is_in_group) {
                let _ = kill_process(process.pid, named);
            }
            if !process.ignored.contains(signal) && !JOB_CONTROL.contains(&signal) {
                self.signalled.entry(process.pid).or_default().insert(signal);
            }
        }
    }

    /// Kills the rank and its descendants.
    pub(crate) fn kill(&self) {
        if let Some(socket) = &self.socket {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.kill();
        let _ = self.keeper.wait();
    }
}

/// Says why a rank did not start, and what may help.
pub(crate) fn explain(program: &Program, rank: usize, cause: &io::Error) -> Error {
    let program = Path::new(&program.path);
    let is_bare = program.parent() == Some(Path::new(""));
    let advice = match Errno::from_io_error(cause) {
        Some(Errno::NOENT) if is_bare && program.is_file() => format!("; did you mean ./{}?", program.display()),
        Some(Errno::NOENT) if program.is_file() => "; its interpreter is missing".into(),
        Some(Errno::MFILE) => "; raise the descriptor limit with `ulimit -n`".into(),
        Some(Errno::AGAIN) => "; the limit on processes (`ulimit -u`) may be too low".into(),
        _ => String::new(),
    };
    Error::bootstrap(format!("cannot start {program:?} as rank {rank}: {cause}{advice}"))
}
