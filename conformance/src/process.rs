//! What this process owns, as the kernel tells it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::io::{FdFlags, fcntl_getfd};
use rustix::net::sockopt::socket_acceptconn;

/// What a library must leave as it found it.
pub(crate) struct Belongings {
    pub(crate) variables: BTreeSet<(OsString, OsString)>,
    /// Each signal that has a handler or is ignored, with that handler.
    pub(crate) signals: Vec<(i32, libc::sighandler_t)>,
    pub(crate) streams: BTreeSet<(RawFd, PathBuf)>,
    /// MPICH's launcher leaks its own to the ranks.
    listeners: Vec<SocketAddr>,
}

impl Belongings {
    pub(crate) fn now() -> Self {
        let handler = |signal| {
            // SAFETY: all zeroes are a valid `sigaction`, and without a new action the call only reads.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                (signal, action.sa_sigaction)
            }
        };
        Self {
            variables: std::env::vars_os().collect(),
            signals: (1..=libc::SIGRTMAX()).map(handler).filter(|(_, handler)| *handler != libc::SIG_DFL).collect(),
            streams: descriptors().into_iter().filter(|(number, _)| *number <= 2).collect(),
            listeners: listeners(),
        }
    }

    /// As they were at the first call, which the suite makes before it starts any job.
    pub(crate) fn at_first() -> &'static Self {
        static FIRST: OnceLock<Belongings> = OnceLock::new();
        FIRST.get_or_init(Self::now)
    }
}

/// The open descriptors, and what each refers to.
pub(crate) fn descriptors() -> BTreeSet<(RawFd, PathBuf)> {
    // Listed first, so that the directory's own descriptor is closed by the time that it would be looked up.
    let paths: Vec<_> =
        fs::read_dir("/proc/self/fd").expect("/proc is mounted").flatten().map(|it| it.path()).collect();
    let describe = |path: &PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, fs::read_link(path).ok()?));
    paths.iter().filter_map(describe).collect()
}

fn borrow<T>(number: RawFd, look: impl FnOnce(BorrowedFd<'_>) -> T) -> T {
    // SAFETY: callers only ask questions, so a descriptor that has been closed since gives at worst an error.
    look(unsafe { BorrowedFd::borrow_raw(number) })
}

/// Whether the descriptor would stay open across `exec`.
pub(crate) fn is_inherited(number: RawFd) -> bool {
    borrow(number, |descriptor| fcntl_getfd(descriptor).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC)))
}

/// The TCP addresses that this process has begun to listen on since the suite started.
pub(crate) fn new_listeners() -> Vec<SocketAddr> {
    listeners().into_iter().filter(|address| !Belongings::at_first().listeners.contains(address)).collect()
}

fn listeners() -> Vec<SocketAddr> {
    let address = |descriptor: BorrowedFd<'_>| {
        socket_acceptconn(descriptor).ok().filter(|&listens| listens)?;
        TcpListener::from(descriptor.try_clone_to_owned().ok()?).local_addr().ok()
    };
    descriptors().into_iter().filter_map(|(number, _)| borrow(number, address)).collect()
}

/// The files that this process's Unix sockets are bound to.
pub(crate) fn socket_files() -> Vec<PathBuf> {
    let file = |descriptor: BorrowedFd<'_>| {
        Some(UnixStream::from(descriptor.try_clone_to_owned().ok()?).local_addr().ok()?.as_pathname()?.into())
    };
    descriptors().into_iter().filter_map(|(number, _)| borrow(number, file)).collect()
}

/// Whether MPI, PMIx, libfabric or UCX is in this process.
pub(crate) fn has_foreign_library() -> bool {
    let maps = fs::read_to_string("/proc/self/maps").expect("/proc is mounted");
    ["/libmpi", "/libpmix", "/libfabric", "/libucp"].iter().any(|library| maps.contains(library))
}

/// The bytes of memory that this process occupies.
pub(crate) fn resident_bytes() -> usize {
    let sizes = fs::read_to_string("/proc/self/statm").expect("/proc is mounted");
    let pages: usize = sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok()).expect("statm has a second number");
    pages * rustix::param::page_size()
}
