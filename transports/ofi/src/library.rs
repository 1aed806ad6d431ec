//! Loading libfabric, its error codes, and ownership of its objects.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libfabric_sys::{FI_EAGAIN, FILE_NAME, Library, call, fid};
use polyrail_fabric::start_library;
use polyrail_link::{Error, Result};

/// The library. It is never unloaded, since it may have patched the process's memory calls.
pub(crate) fn library() -> Result<&'static Library> {
    static LOADED: LazyLock<Result<Library>> = LazyLock::new(|| {
        // SAFETY: a library of this name is libfabric, whose constructors may run at any time.
        start_library(|| unsafe { Library::new(FILE_NAME) }).0.map_err(|cause| {
            Error::transport(format!("cannot load libfabric ({cause}); install it, or add it to LD_LIBRARY_PATH"))
        })
    });
    LOADED.as_ref().map_err(Error::clone)
}

/// A C string of the library's, or nothing for a null pointer.
///
/// # Safety
///
/// `text` is null or a C string.
pub(crate) unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

/// The error for a failure of `what`, with a code of either sign.
#[cold]
pub(crate) fn failure(what: &str, code: c_int) -> Error {
    let code = code.abs();
    // SAFETY: the function takes any number, and returns a C string.
    let meaning = library().map(|library| unsafe { text(library.fi_strerror(code)) }).unwrap_or_default();
    Error::transport(format!("{what} failed in libfabric: {meaning} (error {code})"))
}

pub(crate) fn check(what: &str, code: c_int) -> Result<()> {
    if code < 0 { Err(failure(what, code)) } else { Ok(()) }
}

/// Whether the library took an operation. False asks for another try after a poll.
#[inline]
pub(crate) fn accepted(what: &str, code: isize) -> Result<bool> {
    match code {
        0 => Ok(true),
        _ if code == -(FI_EAGAIN as isize) => Ok(false),
        _ => Err(failure(what, code as c_int)),
    }
}

/// A libfabric object, closed on drop. `T` starts with a `fid`.
pub(crate) struct Object<T>(*mut T);

impl<T> Object<T> {
    /// The object that `open` stores through its argument.
    ///
    /// # Safety
    ///
    /// Unless it fails, `open` stores a new object. The result is dropped before the objects that it was opened on.
    pub(crate) unsafe fn open(what: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = null_mut();
        check(what, open(&raw mut object))?;
        Ok(Self(object))
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut T {
        self.0
    }

    pub(crate) fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    pub(crate) fn bind<U>(&self, other: &Object<U>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        check("fi_bind", unsafe { call!(self.fid() => ops.bind(other.fid(), flags)) })
    }

    /// # Safety
    ///
    /// `argument` points to what `command` takes.
    pub(crate) unsafe fn control(&self, what: &str, command: u32, argument: *mut c_void) -> Result<()> {
        // SAFETY: the object is open, and the caller promises the rest.
        check(what, unsafe { call!(self.fid() => ops.control(command as c_int, argument)) })
    }

    /// Closes it ahead of its drop, which is all that may follow. Returns whether the library agreed.
    pub(crate) fn close(&mut self) -> bool {
        let object = std::mem::replace(&mut self.0, null_mut()).cast::<fid>();
        // SAFETY: the object was open, and nothing points to it any more.
        object.is_null() || unsafe { call!(object => ops.close()) } == 0
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close();
    }
}
