//! UCX's context and worker.

use std::ffi::{CString, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{null, null_mut};

use polyrail_link::{Error, Result};
use ucx_sys::*;

use crate::library::{check, library};

/// The version of the interface that this crate uses, whichever headers it was built with.
const API_VERSION: (u32, u32) = (1, 13);

/// A context with its one worker, which any one thread at a time may use.
pub(crate) struct Worker {
    pub(crate) ucp: &'static Library,
    pub(crate) context: ucp_context_h,
    pub(crate) handle: ucp_worker_h,
}

impl Worker {
    /// Without `rma` UCX neither makes nor serves gets and puts.
    pub(crate) fn new(options: &[(String, String)], ranks: usize, rma: bool) -> Result<Self> {
        let ucp = library()?;
        let mut worker = Self { ucp, context: null_mut(), handle: null_mut() };
        let features = ucp_params_t {
            field_mask: (UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS).into(),
            features: (UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | if rma { UCP_FEATURE_RMA } else { 0 }).into(),
            estimated_num_eps: ranks,
            ..Default::default()
        };
        let threads = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut config = null_mut();
        // SAFETY: each call gets what the one before made, and C strings that outlive it.
        unsafe {
            check("reading the UCX_* variables", ucp.ucp_config_read(null(), null(), &mut config))?;
            let set = |(option, value): &(String, String)| {
                let c_string = |text: &str| CString::new(text).map_err(Error::config);
                let status = ucp.ucp_config_modify(config, c_string(option)?.as_ptr(), c_string(value)?.as_ptr());
                check(&format!("setting UCX_{option} to {value:?}"), status)
            };
            let started = options.iter().try_for_each(set).and_then(|()| {
                let (major, minor) = API_VERSION;
                let status = ucp.ucp_init_version(major, minor, &features, config, &mut worker.context);
                check("finding transports (see UCX_TLS and UCX_NET_DEVICES)", status)
            });
            ucp.ucp_config_release(config);
            started?;
            check("ucp_worker_create", ucp.ucp_worker_create(worker.context, &threads, &mut worker.handle))?;
        }
        Ok(worker)
    }

    /// What peers need to make an endpoint to this worker.
    pub(crate) fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (null_mut(), 0);
        // SAFETY: the library gives `len` bytes, which stay until their release.
        unsafe {
            check("ucp_worker_get_address", self.ucp.ucp_worker_get_address(self.handle, &mut address, &mut len))?;
            let copy = std::slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            self.ucp.ucp_worker_release_address(self.handle, address);
            Ok(copy)
        }
    }

    /// A copy of the worker's descriptor, which may outlive it.
    pub(crate) fn descriptor(&self) -> Result<OwnedFd> {
        let mut raw = -1;
        // SAFETY: the descriptor is open while the worker lives.
        unsafe {
            check("ucp_worker_get_efd", self.ucp.ucp_worker_get_efd(self.handle, &mut raw))?;
            BorrowedFd::borrow_raw(raw).try_clone_to_owned().map_err(Error::transport)
        }
    }

    /// Has progress call `cb` with each whole active message of this `id`.
    ///
    /// # Safety
    ///
    /// `cb` may be called with `arg` as long as the worker lives.
    pub(crate) unsafe fn on_message(&self, id: u32, cb: ucp_am_recv_callback_t, arg: *mut c_void) -> Result<()> {
        let fields = UCP_AM_HANDLER_PARAM_FIELD_ID
            | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
            | UCP_AM_HANDLER_PARAM_FIELD_CB
            | UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let handler = ucp_am_handler_param_t { field_mask: fields.into(), id, flags: UCP_AM_FLAG_WHOLE_MSG, cb, arg };
        // SAFETY: the caller's promise.
        check("setting a handler", unsafe { self.ucp.ucp_worker_set_am_recv_handler(self.handle, &handler) })
    }

    /// Prepares the descriptor for a sleep. Returns false if the library has work.
    pub(crate) fn arm(&self) -> bool {
        // SAFETY: the worker is alive.
        unsafe { self.ucp.ucp_worker_arm(self.handle) == UCS_OK }
    }

    /// Destroys the worker ahead of the context. Only the drop may follow.
    pub(crate) fn stop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the worker is alive, and its handle is forgotten.
            unsafe { self.ucp.ucp_worker_destroy(std::mem::replace(&mut self.handle, null_mut())) }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
        if !self.context.is_null() {
            // SAFETY: the context is alive, and all that was made from it has gone.
            unsafe { self.ucp.ucp_cleanup(self.context) }
        }
    }
}
