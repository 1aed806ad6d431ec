//! The few functions and types of libpmix that a client needs, laid out as the PMIx standard's ABI has them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;

use polyrail_link::{Error, Result};

use crate::environment::ancestors;

const NAME: &str = "libpmix.so.2";

pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
/// A non-blocking call has finished at once, and will not call back.
pub(super) const OPERATION_SUCCEEDED: Status = -157;
pub(super) const RANK_WILDCARD: u32 = u32::MAX - 1;
pub(super) const SCOPE_GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Process {
    pub(super) namespace: [c_char; 256],
    pub(super) rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
pub(super) struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    bytes: ByteObject,
    /// Stand for the largest and the most aligned of the members that are not used here.
    largest: [usize; 3],
    most_aligned: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ByteObject {
    start: *const u8,
    length: usize,
}

/// A value that libpmix returned, as far as it is of a type that is used here.
pub(super) enum Taken {
    Number(u32),
    Bytes(Vec<u8>),
    Other,
}

impl Value {
    /// It points into `bytes`, which must outlive its use.
    pub(super) fn borrowing(bytes: &[u8]) -> Self {
        Self { kind: BYTE_OBJECT, data: Data { bytes: ByteObject { start: bytes.as_ptr(), length: bytes.len() } } }
    }

    /// Copies a value and frees it. Older libraries have no function for that, only a macro that calls `free`.
    ///
    /// # Safety
    ///
    /// `value` came from a successful `PMIx_Get`, and is not used again.
    pub(super) unsafe fn take(value: *mut Self) -> Taken {
        // SAFETY: the kind says which member is live, and libpmix allocated the value and its bytes with `malloc`.
        unsafe {
            let taken = match value.as_ref() {
                Some(Self { kind: UINT32, data }) => Taken::Number(data.number),
                Some(Self { kind: BYTE_OBJECT, data }) if !data.bytes.start.is_null() => {
                    let bytes = std::slice::from_raw_parts(data.bytes.start, data.bytes.length).to_vec();
                    libc::free(data.bytes.start.cast_mut().cast());
                    Taken::Bytes(bytes)
                }
                _ => Taken::Other,
            };
            libc::free(value.cast());
            taken
        }
    }
}

/// `pmix_info_t`.
#[repr(C)]
pub(super) struct Info {
    key: [u8; 512],
    directives: u32,
    value: Value,
}

impl Info {
    /// An option that is switched on.
    pub(super) fn flag(name: &CStr) -> Self {
        let mut key = [0; 512];
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        Self { key, directives: 0, value: Value { kind: BOOL, data: Data { flag: true } } }
    }
}

type Callback = unsafe extern "C" fn(Status, *mut c_void);

pub(super) struct Library {
    pub(super) init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> Status,
    pub(super) finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    pub(super) put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    pub(super) commit: unsafe extern "C" fn() -> Status,
    pub(super) fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize, Callback, *mut c_void) -> Status,
    pub(super) get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Library {
    /// Loads the `chosen` file. Without one it is the system's, which an MPI in this process then shares, and failing
    /// that the launcher's own.
    pub(super) fn load(chosen: Option<&str>) -> Result<Self> {
        let loaded = match chosen {
            Some(path) => Self::open(path),
            None => Self::open(NAME).or_else(|cause| launchers_own().map_or(Err(cause), |path| Self::open(&path))),
        };
        loaded.map_err(|cause| {
            Error::bootstrap(format!("{cause}; install libpmix, or give its path in POLYRAIL_PMIX_LIBRARY"))
        })
    }

    fn open(path: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the signatures are those of pmix.h. The library is never unloaded, so its functions stay valid.
        unsafe {
            let library = ManuallyDrop::new(libloading::Library::new(path)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    pub(super) fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::bootstrap(format!("{call} failed with {name} ({status})")))
    }
}

/// The file that the nearest ancestor has loaded. An MPI from conda or Spack keeps it off the loader's path.
fn launchers_own() -> Option<String> {
    ancestors().find_map(|directory| {
        let maps = std::fs::read_to_string(format!("{directory}/maps")).ok()?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths.find(|path| path.contains(NAME)).map(String::from)
    })
}
