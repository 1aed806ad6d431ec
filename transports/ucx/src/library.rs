//! Loading UCX, its status codes and its requests.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;

use polyrail_fabric::start_library;
use polyrail_link::{Error, Result};
use ucx_sys::{FILE_NAME, Library, UCS_ERR_LAST, UCS_INPROGRESS, UCS_OK, ucs_status_ptr_t, ucs_status_t};

use crate::logging::install_log_filter;

/// The library. It is never unloaded, since it patches the process's memory calls.
pub(crate) fn library() -> Result<&'static Library> {
    static LOADED: LazyLock<Result<Library>> = LazyLock::new(|| {
        // SAFETY: a library of this name is UCX, whose constructors may run at any time.
        start_library(|| unsafe { Library::new(FILE_NAME) }).0.inspect(install_log_filter).map_err(|cause| {
            Error::transport(format!("cannot load UCX ({cause}); install it, or add it to LD_LIBRARY_PATH"))
        })
    });
    LOADED.as_ref().map_err(Error::clone)
}

/// The major and minor version of the library that is loaded.
pub(crate) fn get_version(ucp: &Library) -> (u32, u32) {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the function only stores three numbers.
    unsafe { ucp.ucp_get_version(&mut major, &mut minor, &mut 0) };
    (major, minor)
}

#[cold]
pub(crate) fn failure(what: &str, status: ucs_status_t) -> Error {
    // SAFETY: the function takes any number, and returns a C string.
    let meaning = library().map(|ucp| unsafe { CStr::from_ptr(ucp.ucs_status_string(status)) }).unwrap_or_default();
    Error::transport(format!("{what} failed in UCX: {} (status {status})", meaning.to_string_lossy()))
}

#[inline]
pub(crate) fn check(what: &str, status: ucs_status_t) -> Result<()> {
    if status == UCS_OK { Ok(()) } else { Err(failure(what, status)) }
}

/// An operation that has started. Dropping it does not stop the operation.
pub(crate) enum Request {
    Ended(ucs_status_t),
    Running(NonNull<c_void>, &'static Library),
}

impl Request {
    /// # Safety
    ///
    /// `returned` is what a non-blocking call of `ucp` just returned. The result is dropped before the worker.
    #[inline]
    pub(crate) unsafe fn new(ucp: &'static Library, returned: ucs_status_ptr_t) -> Self {
        match NonNull::new(returned) {
            Some(request) if request.addr().get() < UCS_ERR_LAST as usize => Self::Running(request, ucp),
            _ => Self::Ended(returned.addr() as ucs_status_t),
        }
    }

    /// How it ended, if it has.
    #[inline]
    pub(crate) fn status(&self) -> Option<ucs_status_t> {
        match self {
            Self::Ended(status) => Some(*status),
            Self::Running(request, ucp) => {
                // SAFETY: the request has not been freed.
                Some(unsafe { ucp.ucp_request_check_status(request.as_ptr()) }).filter(|&it| it != UCS_INPROGRESS)
            }
        }
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if let Self::Running(request, ucp) = self {
            // SAFETY: the request is ours, and its worker is alive.
            unsafe { ucp.ucp_request_free(request.as_ptr()) }
        }
    }
}
