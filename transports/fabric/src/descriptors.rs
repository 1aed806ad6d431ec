//! Keeps a library's file descriptors out of child processes.
//!
//! libfabric, UCX and MPI open descriptors without `O_CLOEXEC`, and do not list them. Those opened at start-up are
//! found by comparing the descriptor table before and after. Later ones are recognised as connections to or from one of
//! the job's listeners, or as members of one of the library's epoll sets.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use polyrail_link::foreign::keeping_signal_handlers;
use polyrail_link::fork::{AfterFork, ForkHandler, ForkSide, register_fork_handler};
use polyrail_link::signals::with_signals_blocked;
use polyrail_link::{Result, Setup};
use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use socket2::SockRef;

use crate::watch::now;

const SCAN_PERIOD: Duration = Duration::from_secs(1);
/// A scan visits every descriptor, so one for each new connection would take quadratic time in a large job.
const MAX_IMMEDIATE_SCANS: usize = 64;

/// Runs `start`, which loads or initialises a library, so that the library neither replaces the program's signal
/// handlers, nor starts a thread that takes signals, nor opens a descriptor that survives `exec`.
pub fn start_library<T>(start: impl FnOnce() -> T) -> (T, LibraryDescriptors) {
    keeping_signal_handlers(|| LibraryDescriptors::capture(|| with_signals_blocked(start)))
}

/// Recognises the descriptors that a library opens after its start.
#[derive(Clone, Default)]
pub struct LibraryDescriptors {
    listeners: Arc<Listeners>,
    epoll_sets: Vec<RawFd>,
    next_scan: Duration,
    immediate_scan_count: usize,
}

/// The addresses on which the library accepts TCP connections.
#[derive(Default)]
struct Listeners {
    local: Vec<SocketAddr>,
    /// Those of every rank.
    remote: HashSet<SocketAddr>,
}

impl LibraryDescriptors {
    /// Runs `start`, and sets `FD_CLOEXEC` on the descriptors that were opened without it meanwhile.
    pub fn capture<T>(start: impl FnOnce() -> T) -> (T, Self) {
        let list_inheritable = || list_descriptors().into_iter().filter(|&number| is_inheritable(number));
        let before: BTreeSet<RawFd> = list_inheritable().collect();
        let outcome = start();
        let mut opened: Vec<RawFd> = list_inheritable().filter(|number| !before.contains(number)).collect();
        opened.iter().copied().for_each(set_close_on_exec);
        let local = opened.iter().filter_map(|&number| get_listen_address(number)).flat_map(expand_wildcard).collect();
        opened.retain(|number| {
            fs::read_link(format!("/proc/self/fd/{number}"))
                .is_ok_and(|target| target.as_os_str() == "anon_inode:[eventpoll]")
        });
        let listeners = Arc::new(Listeners { local, remote: HashSet::new() });
        (outcome, Self { listeners, epoll_sets: opened, ..Self::default() })
    }

    /// The addresses on which the library listens in this process.
    pub fn listen_addresses(&self) -> &[SocketAddr] {
        &self.listeners.local
    }

    /// Exchanges the listeners' addresses among all ranks, so that outgoing connections are recognised too.
    pub async fn share_listeners(&mut self, setup: &mut Setup<'_>) -> Result<()> {
        let local = self.listeners.local.clone();
        let mut remote = HashSet::new();
        for (addresses, host) in setup.share(Ok(local.clone())).await?.into_iter().zip(setup.hosts) {
            let is_local_host = *host == setup.hosts[setup.rank];
            remote.extend(addresses.into_iter().filter(|address| is_local_host || !address.ip().is_loopback()));
        }
        self.listeners = Arc::new(Listeners { local, remote });
        Ok(())
    }

    /// Closes the library's TCP sockets in every forked child, where they would hide this process's death.
    pub(crate) fn close_sockets_on_fork(&self) {
        register_fork_handler(Arc::downgrade(&self.listeners) as _);
    }

    /// Sets `FD_CLOEXEC` on the descriptors of a new connection: at once in a small job, or else at the next
    /// [`scan_if_due`](Self::scan_if_due).
    #[cold]
    pub fn request_scan(&mut self) {
        self.next_scan = Duration::ZERO;
        if self.immediate_scan_count < MAX_IMMEDIATE_SCANS {
            self.immediate_scan_count += 1;
            self.scan();
        }
    }

    /// Sets `FD_CLOEXEC` on the library's new descriptors, once in each scan period.
    #[inline]
    pub fn scan_if_due(&mut self) {
        if !(self.epoll_sets.is_empty() && self.listeners.remote.is_empty()) && now() >= self.next_scan {
            self.next_scan = now() + SCAN_PERIOD;
            self.scan();
        }
    }

    #[cold]
    fn scan(&self) {
        self.listeners.find_sockets(is_inheritable).into_iter().for_each(set_close_on_exec);
        for set in &self.epoll_sets {
            let details = fs::read_to_string(format!("/proc/self/fdinfo/{set}")).unwrap_or_default();
            let members = details.lines().filter_map(|line| line.strip_prefix("tfd:")?.split_whitespace().next());
            members.filter_map(|number| number.parse().ok()).for_each(set_close_on_exec);
        }
    }
}

impl Listeners {
    /// The listeners, and the connections to or from them, among the descriptors that pass `filter`.
    fn find_sockets(&self, filter: impl Fn(RawFd) -> bool) -> Vec<RawFd> {
        if self.local.is_empty() && self.remote.is_empty() {
            return Vec::new();
        }
        let is_match = |socket: SockRef<'_>| {
            let local = socket.local_addr().ok()?.as_socket()?;
            let is_accepted = expand_wildcard(local).iter().any(|address| self.local.contains(address));
            Some(is_accepted || self.remote.contains(&socket.peer_addr().ok()?.as_socket()?))
        };
        let mut numbers = list_descriptors();
        numbers.retain(|&number| filter(number) && is_match(SockRef::from(&borrow(number))) == Some(true));
        numbers
    }
}

impl ForkHandler for Listeners {
    fn prepare_fork(self: Arc<Self>) -> AfterFork {
        // The search runs in the child, where no other thread can open or close a descriptor.
        Box::new(move |side| {
            if side == ForkSide::Child
                && let Ok(placeholder) = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            {
                for number in self.find_sockets(|_| true) {
                    // SAFETY: `number` stays open, so the library can still close it, and only refers to another file.
                    unsafe { libc::dup3(placeholder.as_raw_fd(), number, libc::O_CLOEXEC) };
                }
            }
        })
    }
}

/// The numbers of the descriptors that are open in this process.
pub fn list_descriptors() -> Vec<RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn borrow(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: callers only query the descriptor or set `FD_CLOEXEC`, which fails with `EBADF` if it has been closed.
    unsafe { BorrowedFd::borrow_raw(number) }
}

fn is_inheritable(number: RawFd) -> bool {
    fcntl_getfd(borrow(number)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Sets `FD_CLOEXEC` on descriptor `number`, if that is open.
pub fn set_close_on_exec(number: RawFd) {
    if number >= 0 {
        let _ = fcntl_setfd(borrow(number), FdFlags::CLOEXEC);
    }
}

fn get_listen_address(number: RawFd) -> Option<SocketAddr> {
    let descriptor = borrow(number);
    let socket = SockRef::from(&descriptor);
    socket.is_listener().ok()?.then(|| socket.local_addr().ok()?.as_socket())?
}

/// The addresses that reach a socket which is bound to `address`.
fn expand_wildcard(address: SocketAddr) -> Vec<SocketAddr> {
    if !address.ip().is_unspecified() {
        return vec![address];
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.iter().map(|interface| SocketAddr::new(interface.ip(), address.port())).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    fn make_inheritable<T: AsFd>(socket: T) -> T {
        fcntl_setfd(&socket, FdFlags::empty()).unwrap();
        socket
    }

    #[test]
    fn only_the_librarys_sockets_are_closed_on_exec() {
        let listen = || make_inheritable(TcpListener::bind("127.0.0.1:0").unwrap());
        let connect = |listener: &TcpListener| {
            let outgoing = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            [outgoing, listener.accept().unwrap().0].map(make_inheritable)
        };
        let program_listener = listen();
        let (library_listener, mut descriptors) = LibraryDescriptors::capture(listen);
        let local = descriptors.listen_addresses().to_vec();
        assert_eq!(local, [library_listener.local_addr().unwrap()]);
        descriptors.listeners = Arc::new(Listeners { remote: local.iter().copied().collect(), local });

        let (library_sockets, program_sockets) = (connect(&library_listener), connect(&program_listener));
        descriptors.request_scan();
        assert!(!is_inheritable(library_listener.as_raw_fd()) && is_inheritable(program_listener.as_raw_fd()));
        assert!(library_sockets.iter().all(|socket| !is_inheritable(socket.as_raw_fd())));
        assert!(program_sockets.iter().all(|socket| is_inheritable(socket.as_raw_fd())));
    }
}
