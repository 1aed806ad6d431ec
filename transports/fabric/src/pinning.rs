//! When a rail may register the program's memory with an RDMA device, which pins its pages.

use polyrail_link::{Error, Result};
use rustix::process::{Resource, getrlimit};

/// Registering and deregistering cost system calls at both ends, so shorter messages are copied.
pub const MIN_PINNED_MESSAGE: usize = 128 << 10;
/// The number of `CAP_IPC_LOCK`, which exempts a thread from `RLIMIT_MEMLOCK`.
const CAP_IPC_LOCK: u32 = 14;

/// Checks that `RLIMIT_MEMLOCK` allows `len` more bytes to be pinned.
///
/// The libraries register their own buffers as they need them, and stall or abort if they cannot. So callers add the
/// library's reserve to `len`.
pub fn check_memlock_limit(len: usize) -> Result<()> {
    let Some(limit) = getrlimit(Resource::Memlock).current else { return Ok(()) };
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let get_field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    let capabilities = get_field("CapEff:").and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    let pinned_kib: u64 = get_field("VmPin:").and_then(|size| size.parse().ok()).unwrap_or(0);
    let (required_kib, limit_kib) = (pinned_kib + (len as u64).div_ceil(1024), limit / 1024);
    if required_kib <= limit_kib || capabilities >> CAP_IPC_LOCK & 1 == 1 {
        return Ok(());
    }
    Err(Error::transport(format!(
        "RDMA needs at least {required_kib} KiB of locked memory, but `ulimit -l` is {limit_kib}"
    )))
}
