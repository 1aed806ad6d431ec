//! Keeps UCX from printing errors that the rail recovers from, and a warning that does not apply.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_uint, c_void};

use ucx_sys::{
    Library, UCS_LOG_FUNC_RC_CONTINUE, UCS_LOG_FUNC_RC_STOP, UCS_LOG_LEVEL_ERROR, ucs_log_func_rc_t, ucs_log_level_t,
};

use crate::options::kernel_copies_on_fork;

thread_local!(static SUPPRESSES_ERRORS: Cell<bool> = const { Cell::new(false) });

/// Puts the filter in front of UCX's log handlers. Call it once.
pub(crate) fn install_log_filter(ucp: &Library) {
    // SAFETY: the filter lives as long as the process. It differs from `ucs_log_func_t` only in omitting the trailing
    // arguments, whose `va_list` has no portable Rust type, and C's calling conventions let a callee ignore those.
    unsafe { ucp.ucs_log_push_handler(Some(std::mem::transmute_copy(&(filter_message as *const c_void)))) }
}

/// Runs `action` without the errors that UCX would print on this thread meanwhile.
pub(crate) fn without_error_logs<T>(action: impl FnOnce() -> T) -> T {
    SUPPRESSES_ERRORS.set(true);
    let outcome = action();
    SUPPRESSES_ERRORS.set(false);
    outcome
}

unsafe extern "C" fn filter_message(
    _file: *const c_char,
    _line: c_uint,
    function: *const c_char,
    level: ucs_log_level_t,
) -> ucs_log_func_rc_t {
    // SAFETY: UCX passes the name of the logging function as a C string.
    let is_fork_warning = !function.is_null() && unsafe { CStr::from_ptr(function) } == c"uct_ib_fork_warn";
    match (level == UCS_LOG_LEVEL_ERROR && SUPPRESSES_ERRORS.get()) || (is_fork_warning && kernel_copies_on_fork()) {
        true => UCS_LOG_FUNC_RC_STOP,
        false => UCS_LOG_FUNC_RC_CONTINUE,
    }
}
