//! Keeps the child of a `fork` from acting as its parent's rank.
//!
//! `O_CLOEXEC` covers a child that calls `exec`. One that does not would keep the rank's sockets open, and so hide the
//! rank's death, and would share its rings. The `pthread_atfork` handlers here take both away from the child.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use rustix::fs::{Mode, OFlags};

static FORK_DEPTH: AtomicU64 = AtomicU64::new(0);
static HANDLERS: Mutex<Vec<Weak<dyn ForkHandler>>> = Mutex::new(Vec::new());
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static FORK_IN_PROGRESS: Cell<Option<ForkState>> = const { Cell::new(None) };
}

/// The locks that the forking thread holds from before the `fork` until after it.
struct ForkState {
    continuations: Vec<AfterFork>,
    descriptors: MutexGuard<'static, BTreeSet<RawFd>>,
    _handlers: MutexGuard<'static, Vec<Weak<dyn ForkHandler>>>,
}

/// The process in which `fork` has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkSide {
    /// The process that called `fork`.
    Parent,
    /// The new process, whose only thread is the one that called `fork`.
    Child,
}

/// Runs in both processes, on the forking thread, before `fork` returns.
pub type AfterFork = Box<dyn FnOnce(ForkSide)>;

/// State that must be consistent at the moment of a `fork`, and disabled in the child.
pub trait ForkHandler: Send + Sync {
    /// Runs on the forking thread before the `fork`, typically to take a lock that the result releases.
    fn prepare_fork(self: Arc<Self>) -> AfterFork;
}

/// Calls `handler` around every `fork` of this process, until it is dropped.
pub fn register_fork_handler(handler: Weak<dyn ForkHandler>) {
    install_handlers();
    let mut handlers = lock(&HANDLERS);
    handlers.retain(|handler| handler.strong_count() > 0);
    handlers.push(handler);
}

/// The process that created a value, as opposed to a forked child that inherited a copy of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerProcess(u64);

impl OwnerProcess {
    /// The calling process.
    pub fn current() -> Self {
        install_handlers();
        Self(FORK_DEPTH.load(Ordering::Relaxed))
    }

    /// Returns false in a forked child of the owner. It makes no system call.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORK_DEPTH.load(Ordering::Relaxed)
    }
}

/// A descriptor that a forked child does not keep open, as with POSIX's `O_CLOFORK`, which Linux lacks.
///
/// In the child the number stays valid, but reads and writes on it fail with `EBADF`.
#[derive(Debug)]
pub struct CloseOnFork<T: AsFd>(T);

impl<T: AsFd> CloseOnFork<T> {
    /// Wraps `owner`, which must own its descriptor and keep the same one for as long as it is wrapped.
    pub fn new(owner: T) -> Self {
        install_handlers();
        lock(&DESCRIPTORS).insert(owner.as_fd().as_raw_fd());
        Self(owner)
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        lock(&DESCRIPTORS).remove(&self.0.as_fd().as_raw_fd());
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> DerefMut for CloseOnFork<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn lock<T>(mutex: &'static Mutex<T>) -> MutexGuard<'static, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn install_handlers() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the three functions take no arguments, and stay valid for the life of the process.
    INSTALLED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(prepare), Some(resume_parent), Some(detach_child)) });
}

extern "C" fn prepare() {
    let handlers = lock(&HANDLERS);
    let continuations = handlers.iter().filter_map(Weak::upgrade).map(ForkHandler::prepare_fork).collect();
    // Last, since rails open and close descriptors under the locks that the handlers take.
    let descriptors = lock(&DESCRIPTORS);
    FORK_IN_PROGRESS.set(Some(ForkState { continuations, descriptors, _handlers: handlers }));
}

extern "C" fn resume_parent() {
    finish_fork(ForkSide::Parent);
}

extern "C" fn detach_child() {
    FORK_DEPTH.fetch_add(1, Ordering::Relaxed);
    finish_fork(ForkSide::Child);
}

fn finish_fork(side: ForkSide) {
    let Some(ForkState { continuations, descriptors, _handlers }) = FORK_IN_PROGRESS.take() else { return };
    if side == ForkSide::Child
        && let Ok(placeholder) = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
    {
        for &descriptor in descriptors.iter() {
            // SAFETY: a live `CloseOnFork` owns `descriptor`, which stays open and only changes what it refers to.
            unsafe { libc::dup3(placeholder.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
        }
    }
    drop(descriptors);
    continuations.into_iter().for_each(|continuation| continuation(side));
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn forked_child_neither_writes_to_a_socket_nor_keeps_it_open() {
        let (local, mut remote) = UnixStream::pair().unwrap();
        let (mut local, owner) = (CloseOnFork::new(local), OwnerProcess::current());
        let (mut exit_reader, mut exit_writer) = std::io::pipe().unwrap();
        // SAFETY: the child makes only system calls, and ends in `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_detached = local.write(b"child").is_err() && !owner.is_current();
            let _ = exit_reader.read(&mut [0]);
            // SAFETY: `_exit` runs nothing that the parent's other threads could have left locked.
            unsafe { libc::_exit(i32::from(!is_detached)) };
        }
        local.write_all(b"parent").unwrap();
        drop(local);
        let mut received = String::new();
        remote.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
        let end_of_stream = remote.read_to_string(&mut received);
        exit_writer.write_all(&[0]).unwrap();
        let mut status = -1;
        // SAFETY: `status` is a valid `int`.
        unsafe { libc::waitpid(child, &mut status, 0) };
        end_of_stream.unwrap();
        assert_eq!((received.as_str(), status, owner.is_current()), ("parent", 0, true));
    }
}
