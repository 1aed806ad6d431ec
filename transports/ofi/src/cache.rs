//! Turns off libfabric's registration cache.
//!
//! The cache keeps memory pinned and remotely writable after `fi_close`, and transfers stale pages once a range is
//! remapped by a raw system call. Only environment variables configure it, but a program may import its own memory
//! monitor, and a range that the monitor refuses to watch is not cached.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libfabric_sys::*;
use polyrail_link::Result;

use crate::library::{Object, check, library};
use crate::provider::{API_VERSION, Provider};

const REFUSAL: c_int = -(FI_ENOSYS as c_int);

/// Disables the cache for the rest of the process's life, unless the user has chosen a monitor. It fails if another
/// library in the process, such as MPI, already uses the cache.
pub(crate) fn disable_cache(provider: &Provider) -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    if std::env::var_os("FI_MR_CACHE_MONITOR").is_some() {
        return Ok(());
    }
    // If the monitor does not even start, verbs grants only the requested access. Other providers would fail to open.
    OUTCOME.get_or_init(|| import_monitor(if provider.is_verbs() { refuse_start } else { accept_start })).clone()
}

fn import_monitor(start: unsafe extern "C" fn(*mut fid_mem_monitor) -> c_int) -> Result<()> {
    let library = library()?;
    let operations = fi_ops_mem_monitor {
        size: size_of::<fi_ops_mem_monitor>(),
        start: Some(start),
        stop: Some(ignore_stop),
        subscribe: Some(refuse_range),
        unsubscribe: Some(ignore_range),
        valid: Some(report_invalid),
    };
    let mut monitor = fid_mem_monitor { export_ops: Box::leak(Box::new(operations)), ..Default::default() };
    monitor.fid.fclass = FI_CLASS_MEM_MONITOR as _;
    let monitor = Box::into_raw(Box::new(monitor));
    // SAFETY: `fi_open` stores a new object, and the monitor and its operations are never freed.
    unsafe {
        let name = c"mr_cache".as_ptr();
        let cache =
            Object::open("fi_open", |new| library.fi_open(API_VERSION, name, null_mut(), 0, 0, new, null_mut()))?;
        check("fi_import_fid", call!(cache.fid() => ops.bind(monitor.cast(), 0)))
    }
}

extern "C" fn accept_start(_: *mut fid_mem_monitor) -> c_int {
    0
}

extern "C" fn refuse_start(_: *mut fid_mem_monitor) -> c_int {
    REFUSAL
}

extern "C" fn ignore_stop(_: *mut fid_mem_monitor) {}

extern "C" fn refuse_range(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> c_int {
    REFUSAL
}

extern "C" fn ignore_range(_: *mut fid_mem_monitor, _: *const c_void, _: usize) {}

extern "C" fn report_invalid(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> bool {
    false
}
