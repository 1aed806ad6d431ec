//! Keeps a socket to the launcher that polyrail does not own from the rank's children.
//!
//! A child that held it open would hide the rank's death from the launcher, and could speak for the rank.

use std::os::fd::RawFd;
use std::sync::Arc;

use polyrail_link::fork::{AfterFork, ForkHandler, ForkSide, register_fork_handler};

/// Its owner, an MPI library or libpmix, may close it at any time, so it is identified by more than its number.
#[derive(PartialEq)]
struct PrivateSocket {
    descriptor: RawFd,
    device: libc::dev_t,
    inode: libc::ino_t,
}

impl PrivateSocket {
    fn identify(descriptor: RawFd) -> Option<Self> {
        // SAFETY: all zeroes is a valid `stat`, and `fstat` accepts any descriptor number.
        unsafe {
            let mut stat = std::mem::zeroed();
            (libc::fstat(descriptor, &mut stat) == 0).then_some(Self {
                descriptor,
                device: stat.st_dev,
                inode: stat.st_ino,
            })
        }
    }
}

impl ForkHandler for PrivateSocket {
    fn prepare_fork(self: Arc<Self>) -> AfterFork {
        Box::new(move |side| {
            if side == ForkSide::Child && Self::identify(self.descriptor).as_ref() == Some(&self) {
                // SAFETY: the number still names the launcher's socket, and the child has no other thread. It stays
                // open, as a placeholder that fails all I/O, so that its owner cannot write to a file opened later.
                unsafe {
                    let placeholder = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
                    libc::dup3(placeholder, self.descriptor, libc::O_CLOEXEC);
                    libc::close(placeholder);
                }
            }
        })
    }
}

/// Closes `descriptor` in every child of this process, on `exec` and on `fork`.
pub(crate) fn close_in_children(descriptor: RawFd) {
    let Some(socket) = PrivateSocket::identify(descriptor) else { return };
    // SAFETY: the call accepts any descriptor number, and changes only whether `exec` keeps it.
    unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    let handler: Arc<dyn ForkHandler> = Arc::new(socket);
    register_fork_handler(Arc::downgrade(&handler));
    // The connection lasts until the process exits.
    std::mem::forget(handler);
}
