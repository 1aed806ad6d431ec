//! What makes a launcher report the rank that failed first, and not one that failed because of it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;
use rustix::stdio::{stderr, stdout};

use crate::log;

/// How long a rank whose failure its peers have noticed may take to exit, and still give the job its status.
pub const FAILED_RANK_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// One failure spreads to all ranks, and each rank would warn of every other.
const MAX_WARNINGS: usize = 3;

static FAILURE_COUNT: AtomicUsize = AtomicUsize::new(0);
static LISTENER: OnceLock<fn(usize)> = OnceLock::new();

/// Has [`report_peer_failure`] call `listener` with the first peer that fails. It must not block. Only the first call
/// has an effect.
pub fn set_first_failure_listener(listener: fn(usize)) {
    LISTENER.get_or_init(|| listener);
}

/// Logs that `peer` has failed, and tells the launcher, which must not take this rank's exit for the first failure.
pub fn report_peer_failure(peer: usize, cause: &str) {
    let earlier_count = FAILURE_COUNT.fetch_add(1, Ordering::Relaxed);
    if let (0, Some(listener)) = (earlier_count, LISTENER.get()) {
        listener(peer);
    }
    if earlier_count < MAX_WARNINGS {
        log!(WARN, peer, cause, "a peer has failed");
    } else {
        log!(INFO, peer, cause, "a peer has failed");
    }
}

/// An mpiexec gives the job the status of the first failing rank to exit. If a peer has failed before this rank, this
/// gives the peer time to be that one. mpiexec then kills this process.
pub fn wait_for_failed_peer() {
    if FAILURE_COUNT.load(Ordering::Relaxed) > 0 {
        std::thread::sleep(FAILED_RANK_EXIT_TIMEOUT);
    }
}

/// Hydra discards what it has not read when a rank aborts, such as the message that explains the failure.
pub fn wait_for_output_to_drain() {
    // SAFETY: a null stream flushes all of the C library's streams, as `exit` is about to.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    let start = Instant::now();
    for stream in [stdout(), stderr()] {
        let is_pipe = fstat(stream).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo);
        while is_pipe && ioctl_fionread(stream).is_ok_and(|unread| unread > 0) && start.elapsed() < OUTPUT_DRAIN_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
