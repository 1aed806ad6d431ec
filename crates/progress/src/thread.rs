//! The threads that polyrail starts to run the program's callbacks and handlers.

use std::io;
use std::thread::JoinHandle;

use polyrail_link::signals::with_signals_blocked;
use rustix::process::{Resource, getrlimit};

/// The usual limit of a main thread's stack.
const MIN_STACK_SIZE: u64 = 8 << 20;
/// Stands in for a limit that is larger, or absent.
const MAX_STACK_SIZE: u64 = 256 << 20;
/// Under `RLIMIT_AS`, a larger stack than the minimum takes at most this fraction of the limit.
const ADDRESS_SPACE_DIVISOR: u64 = 64;

/// Spawns a thread that takes none of the program's signals, and has as much stack as the main thread may have.
pub fn spawn_thread<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    let [stack_limit, address_limit] =
        [Resource::Stack, Resource::As].map(|limit| getrlimit(limit).current.unwrap_or(u64::MAX));
    let stack_size = stack_limit.min(address_limit / ADDRESS_SPACE_DIVISOR).clamp(MIN_STACK_SIZE, MAX_STACK_SIZE);
    let rank = polyrail_link::logging::rank();
    let builder = std::thread::Builder::new().name("polyrail".into()).stack_size(stack_size as usize);
    with_signals_blocked(|| {
        builder.spawn(move || {
            polyrail_link::logging::set_rank(rank);
            body()
        })
    })
}
