//! Keeps the program's signals away from threads that polyrail and the libraries under it start.

/// Runs `action` with all asynchronous signals blocked. Threads that it spawns inherit that mask, and so never take a
/// signal that is meant for the program.
pub fn with_signals_blocked<T>(action: impl FnOnce() -> T) -> T {
    struct RestoreMask(libc::sigset_t);
    impl Drop for RestoreMask {
        fn drop(&mut self) {
            // SAFETY: the set is the mask that `pthread_sigmask` returned on this thread.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
        }
    }
    // SAFETY: all zeroes is a valid `sigset_t`, and every call gets a whole one.
    let _restore = unsafe {
        let (mut blocked, mut previous) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut previous);
        RestoreMask(previous)
    };
    action()
}
