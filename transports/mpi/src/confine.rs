//! Keeps the ranks of an Open MPI job on one host from listening to the network, whoever started them.
//!
//! Open MPI's TCP transport listens on every interface even when shared memory carries all the traffic. The tool
//! interface can switch it off without a change to the process's environment.

use std::ffi::{CStr, CString};
use std::{env, ptr};

use mpi::ffi;
use polyrail_link::{Error, Result};

use crate::calls::checked;

/// Runs `init`, which initialises MPI, without the TCP transport if the job has no use for it.
pub(crate) fn without_idle_listeners<T>(init: impl FnOnce() -> T) -> T {
    let ranks = env::var_os("OMPI_COMM_WORLD_SIZE");
    let one_host = ranks.is_some() && ranks == env::var_os("OMPI_COMM_WORLD_LOCAL_SIZE");
    // SAFETY: the tool interface may start before MPI does.
    let start_tools = || unsafe { checked!(MPI_T_init_thread(ffi::RSMPI_THREAD_SERIALIZED, &mut 0)) };
    if !one_host || env::var_os("OMPI_MCA_btl").is_some() || start_tools().is_err() {
        return init();
    }
    if let Err(error) = exclude_tcp() {
        polyrail_link::log!(WARN, %error, "Open MPI's TCP transport stays on");
    }
    let outcome = init();
    // Any earlier, and the library would forget the value. A failure only leaves some memory in use.
    // SAFETY: the tool interface was started above.
    let _ = unsafe { checked!(MPI_T_finalize()) };
    outcome
}

fn exclude_tcp() -> Result<()> {
    let (mut index, mut handle, mut capacity) = (0, ptr::null_mut(), 0);
    // SAFETY: the tool interface is running. This variable is a string, which fits the capacity that comes with its
    // handle.
    unsafe {
        checked!(MPI_T_cvar_get_index(c"btl".as_ptr(), &mut index))?;
        checked!(MPI_T_cvar_handle_alloc(index, ptr::null_mut(), &mut handle, &mut capacity))?;
        let mut value = vec![0u8; capacity as usize + 1];
        checked!(MPI_T_cvar_read(handle, value.as_mut_ptr().cast()))?;
        let selection = CStr::from_bytes_until_nul(&value).map_err(Error::transport)?.to_string_lossy();
        if let Some(narrower) = minus_tcp(&selection) {
            checked!(MPI_T_cvar_write(handle, CString::new(narrower).map_err(Error::transport)?.as_ptr().cast()))?;
        }
        checked!(MPI_T_cvar_handle_free(&mut handle))
    }
}

/// The selection of transports without TCP, unless someone has listed those to use or ruled out shared memory.
fn minus_tcp(selection: &str) -> Option<String> {
    let excluded = if selection.is_empty() { "" } else { selection.strip_prefix('^')? };
    let names: Vec<&str> = excluded.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    let deliberate = names.iter().any(|name| ["sm", "vader", "tcp"].contains(name));
    (!deliberate).then(|| format!("^{}", [&names[..], &["tcp"]].concat().join(",")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcp_is_excluded_only_where_nobody_chose_it() {
        assert_eq!(minus_tcp("").as_deref(), Some("^tcp"));
        assert_eq!(minus_tcp("^uct, ofi").as_deref(), Some("^uct,ofi,tcp"));
        assert_eq!(["self,tcp", "^vader", "^ofi,sm"].map(minus_tcp), [None, None, None]);
    }
}
