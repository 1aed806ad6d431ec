//! A small process between the launcher and each rank, so that nothing outlives the job.
//!
//! A killed launcher cannot clean up, and the kernel's parent-death signal reaches only children. So each rank is the
//! child of a keeper, which adopts whatever the rank orphans, new sessions included. The keeper has a socket to the
//! launcher. It sends the rank's wait status there, and passes each byte that it receives to the rank as a signal. When
//! the socket closes, for whatever reason, it kills all its descendants. It exits when it has none left.
//!
//! The keeper is a fork of a program that may have threads, and never execs: it must not allocate, lock or panic.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, read};
use rustix::net::{SendFlags, send};
use rustix::process::{
    Pid, Resource, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, getppid, getrlimit, kill_process,
    set_child_subreaper, set_parent_process_death_signal, setpgid, wait, waitid,
};

/// Forks. The new process returns, to become the rank, and this one stays behind as its keeper.
///
/// # Safety
///
/// Call it only between fork and exec, with an open `socket`.
pub(crate) unsafe fn split(socket: RawFd) -> io::Result<()> {
    let keeper = getpid();
    set_child_subreaper(Some(keeper))?;
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and this process has one thread, which is about to exec or exit.
    let forked = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        // If it were ignored, the rank's status would be lost.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::fork()
    };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(rank) = Pid::from_raw(forked) else {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // SAFETY: `sigprocmask` filled the set above.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
        return if getppid() == Some(keeper) { Ok(()) } else { Err(Errno::SRCH.into()) };
    };
    // The rank stays in the launcher's group, for the terminal's sake. The keeper must survive a kill of that group.
    let _ = setpgid(None, None);
    let _ = rustix::thread::set_name(c"keeper");
    // SAFETY: this process never returns to the code that owns its other descriptors, and keeps the socket as number 0.
    let (launcher, signals) = unsafe {
        libc::dup2(socket, 0);
        close_from(1);
        let signals = libc::signalfd(-1, all.as_ptr(), 0);
        (BorrowedFd::borrow_raw(0), (signals >= 0).then(|| OwnedFd::from_raw_fd(signals)))
    };
    let mut keeper = Keeper { launcher, rank: Some(rank) };
    if let Some(signals) = signals {
        keeper.watch(&signals);
    }
    while keeper.kill_children() && keeper.reap(WaitOptions::empty()) {}
    // SAFETY: it ends the process without running the launcher's exit handlers.
    unsafe { libc::_exit(0) }
}

/// # Safety
///
/// Nothing may use the descriptors from `first` on afterwards.
unsafe fn close_from(first: RawFd) {
    // SAFETY: the caller gives them up.
    unsafe {
        // Linux has had this call since 5.9.
        if libc::syscall(libc::SYS_close_range, first, RawFd::MAX, 0) != 0 {
            let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
            for descriptor in first..limit.unwrap_or(RawFd::MAX) {
                libc::close(descriptor);
            }
        }
    }
}

struct Keeper<'a> {
    launcher: BorrowedFd<'a>,
    /// Until it is reaped, after which its number may be another process's.
    rank: Option<Pid>,
}

impl Keeper<'_> {
    /// Serves until no descendant is left or the launcher hangs up.
    fn watch(&mut self, signals: &OwnedFd) {
        while self.reap(WaitOptions::NOHANG) {
            let mut polled = [PollFd::new(&self.launcher, PollFlags::IN), PollFd::new(signals, PollFlags::IN)];
            let _ = poll(&mut polled, None);
            let [has_order, has_signal] = polled.map(|polled| !polled.revents().is_empty());
            if has_signal {
                let _ = read(signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            }
            if has_order {
                let mut number = [0];
                let Ok(1) = read(self.launcher, &mut number) else { return };
                if let Some((rank, signal)) = self.rank.zip(Signal::from_named_raw(number[0].into())) {
                    let _ = kill_process(rank, signal);
                }
            }
        }
    }

    /// Reaps the children that have ended, waiting for the first unless told not to. Says whether any are left.
    fn reap(&mut self, mut options: WaitOptions) -> bool {
        loop {
            match wait(options) {
                Ok(Some((child, status))) => {
                    if self.rank.take_if(|rank| *rank == child).is_some() {
                        let _ = send(self.launcher, &status.as_raw().to_ne_bytes(), SendFlags::NOSIGNAL);
                    }
                }
                Ok(None) | Err(Errno::INTR) => return true,
                Err(_) => return false,
            }
            options = WaitOptions::NOHANG;
        }
    }

    /// Kills one generation, whose children then become the keeper's. Says whether anything could be killed.
    fn kill_children(&self) -> bool {
        let kill = |child: Pid| {
            // /proc may be another PID namespace's, whose numbers mean other processes here.
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(child), peek).is_ok() && kill_process(child, Signal::KILL).is_ok()
        };
        let mut list = [0; 4096];
        let file = rustix::fs::open(c"/proc/thread-self/children", OFlags::RDONLY, Mode::empty());
        let length = file.and_then(|file| read(file, &mut list)).unwrap_or(0);
        let words = list[..length].split(|&byte| byte == b' ');
        let listed = words.filter_map(|word| Pid::from_raw(str::from_utf8(word).ok()?.parse().ok()?));
        listed.chain(self.rank).filter(|&child| kill(child)).count() > 0
    }
}
