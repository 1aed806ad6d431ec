//! The expensive half of an asymmetric fence, whose other half is only a compiler fence.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

pub use rustix::thread::MembarrierCommand;

/// Twice the period of the slowest timer interrupt, which drains the store buffer of the core that takes it.
const TIMER_FALLBACK: Duration = Duration::from_millis(20);

/// Makes every thread in the scope of `command` pass a full fence. Returns false if `membarrier` was refused, as by a
/// seccomp filter, so that it took the slow path of waiting for timer interrupts.
pub fn fence_other_threads(command: MembarrierCommand) -> bool {
    let has_succeeded = rustix::thread::membarrier(command).is_ok();
    if !has_succeeded {
        fence(Ordering::SeqCst);
        std::thread::sleep(TIMER_FALLBACK);
    }
    has_succeeded
}
