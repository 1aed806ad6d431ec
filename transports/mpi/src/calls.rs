//! The MPI calls that polyrail makes, with their return codes checked.
//!
//! Each is a method of [`Calls`], which proves that this thread may be inside MPI now.

use std::ffi::{CStr, c_int, c_void};
use std::marker::PhantomData;
use std::ptr;

use mpi::ffi::{self, MPI_Comm, MPI_Request, MPI_Status};
use polyrail_link::{Error, Result, Span};

/// Makes an MPI call, and turns its code into a result that names it.
macro_rules! checked {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::calls::outcome(mpi::ffi::$function($($argument),*), stringify!($function))
    };
}
pub(crate) use checked;

const SUCCESS: c_int = ffi::MPI_SUCCESS as c_int;
/// The least `MPI_TAG_UB` that the standard allows.
const LEAST_TAG_BOUND: c_int = 32767;

#[inline]
pub(crate) fn outcome(code: c_int, call: &str) -> Result<()> {
    if code == SUCCESS { Ok(()) } else { Err(failure(code, call)) }
}

#[cold]
fn failure(code: c_int, call: &str) -> Error {
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    // SAFETY: the buffer has the length that MPI asks for. If the call fails, the text stays empty.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut 0) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Error::transport(format!("{call} failed with code {code}: {text}"))
}

fn count(len: usize) -> Result<c_int> {
    c_int::try_from(len).map_err(|_| Error::transport(format!("{len} is more than one MPI call can count")))
}

/// A communicator that has not been freed.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct Comm(pub(crate) MPI_Comm);

/// An operation that MPI has been given.
#[repr(transparent)]
pub(crate) struct Request(MPI_Request);

// SAFETY: a handle means the same on every thread, and is used only through `Calls`.
unsafe impl Send for Comm {}
// SAFETY: as for `Send`.
unsafe impl Sync for Comm {}
// SAFETY: as for `Comm`.
unsafe impl Send for Request {}

impl Comm {
    pub(crate) fn world() -> Self {
        // SAFETY: a constant.
        Self(unsafe { ffi::RSMPI_COMM_WORLD })
    }
}

impl Request {
    /// No operation.
    #[inline]
    pub(crate) fn none() -> Self {
        // SAFETY: a constant.
        Self(unsafe { ffi::RSMPI_REQUEST_NULL })
    }
}

/// The source and tag that a receive matches, or the destination and tag of a send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub(crate) rank: c_int,
    pub(crate) tag: c_int,
}

impl Envelope {
    #[inline]
    pub(crate) fn new(peer: usize, tag: c_int) -> Self {
        // Ranks come from MPI, so they fit.
        Self { rank: peer as c_int, tag }
    }

    #[inline]
    pub(crate) fn any() -> Self {
        // SAFETY: constants.
        unsafe { Self { rank: ffi::RSMPI_ANY_SOURCE, tag: ffi::RSMPI_ANY_TAG } }
    }
}

/// Room for what [`Calls::test_some`] finds.
#[derive(Default)]
pub(crate) struct Completions {
    indices: Vec<c_int>,
    statuses: Vec<MPI_Status>,
    /// Each completed request's index and outcome, by rising index.
    pub(crate) found: Vec<(usize, Result<()>)>,
}

/// The right to call MPI.
pub(crate) struct Calls(PhantomData<*const ()>);

impl Calls {
    /// # Safety
    ///
    /// While the value lives, MPI is initialised and its thread level lets this thread call it.
    pub(crate) unsafe fn assume() -> Self {
        Self(PhantomData)
    }

    /// This process's rank, and the number of ranks.
    pub(crate) fn rank_and_size(&self, comm: Comm) -> Result<(usize, usize)> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: each call writes one integer.
        unsafe { checked!(MPI_Comm_rank(comm.0, &mut rank)).and(checked!(MPI_Comm_size(comm.0, &mut size)))? };
        Ok((rank as usize, size as usize))
    }

    pub(crate) fn joins_two_groups(&self, comm: Comm) -> Result<bool> {
        let mut flag = 0;
        // SAFETY: the call writes one integer.
        unsafe { checked!(MPI_Comm_test_inter(comm.0, &mut flag))? };
        Ok(flag != 0)
    }

    /// The largest tag.
    pub(crate) fn tag_bound(&self) -> Result<c_int> {
        let (mut value, mut found) = (ptr::null_mut::<c_int>(), 0);
        let slot = (&raw mut value).cast::<c_void>();
        // SAFETY: this attribute's value is a pointer to an integer that MPI keeps.
        unsafe {
            checked!(MPI_Comm_get_attr(Comm::world().0, ffi::MPI_TAG_UB as c_int, slot, &mut found))?;
            Ok(if found == 0 { LEAST_TAG_BOUND } else { *value })
        }
    }

    /// # Safety
    ///
    /// `copy` stays in place, unread, until the request completes.
    pub(crate) unsafe fn start_duplicate(&self, comm: Comm, copy: *mut Comm) -> Result<Request> {
        let mut request = Request::none();
        // SAFETY: the caller's promise.
        unsafe { checked!(MPI_Comm_idup(comm.0, copy.cast(), &mut request.0))? };
        Ok(request)
    }

    pub(crate) fn return_errors(&self, comm: Comm) -> Result<()> {
        // SAFETY: both handles are valid.
        unsafe { checked!(MPI_Comm_set_errhandler(comm.0, ffi::RSMPI_ERRORS_RETURN)) }
    }

    /// # Safety
    ///
    /// No copy of the handle is used again.
    pub(crate) unsafe fn free(&self, mut comm: Comm) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked!(MPI_Comm_free(&mut comm.0)) }
    }

    /// Starts to fill `all` with every rank's `mine`, which all have one length.
    ///
    /// # Safety
    ///
    /// `all` has room for that, and both spans stay valid and are left alone until the request completes.
    pub(crate) unsafe fn start_all_gather(&self, comm: Comm, mine: Span, all: Span) -> Result<Request> {
        let (mut request, len) = (Request::none(), count(mine.len())?);
        let (from, to) = (mine.as_ptr().cast(), all.as_ptr().cast());
        // SAFETY: the caller's promise.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            checked!(MPI_Iallgather(from, len, byte, to, len, byte, comm.0, &mut request.0))?;
        }
        Ok(request)
    }

    /// # Safety
    ///
    /// `bytes` stays readable and unchanged until the request completes.
    #[inline]
    pub(crate) unsafe fn send(&self, comm: Comm, to: Envelope, bytes: Span) -> Result<Request> {
        let (mut request, start, len) = (Request::none(), bytes.as_ptr().cast(), count(bytes.len())?);
        // SAFETY: the caller's promise.
        unsafe { checked!(MPI_Isend(start, len, ffi::RSMPI_UINT8_T, to.rank, to.tag, comm.0, &mut request.0))? };
        Ok(request)
    }

    /// A send that completes only once it has matched its receive.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    pub(crate) unsafe fn send_matched(&self, comm: Comm, to: Envelope, bytes: Span) -> Result<Request> {
        let (mut request, start, len) = (Request::none(), bytes.as_ptr().cast(), count(bytes.len())?);
        // SAFETY: the caller's promise.
        unsafe { checked!(MPI_Issend(start, len, ffi::RSMPI_UINT8_T, to.rank, to.tag, comm.0, &mut request.0))? };
        Ok(request)
    }

    /// # Safety
    ///
    /// `room` stays writable, and is left alone, until the request completes.
    #[inline]
    pub(crate) unsafe fn receive(&self, comm: Comm, from: Envelope, room: Span) -> Result<Request> {
        let (mut request, start, len) = (Request::none(), room.as_ptr().cast(), count(room.len())?);
        // SAFETY: the caller's promise.
        unsafe { checked!(MPI_Irecv(start, len, ffi::RSMPI_UINT8_T, from.rank, from.tag, comm.0, &mut request.0))? };
        Ok(request)
    }

    /// Whether the request has completed.
    pub(crate) fn test(&self, request: &mut Request) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the request is live or null.
        unsafe { checked!(MPI_Test(&mut request.0, &mut done, ffi::RSMPI_STATUS_IGNORE))? };
        Ok(done != 0)
    }

    /// The envelope and length of the message, if the receive has completed.
    #[inline]
    pub(crate) fn test_receive(&self, request: &mut Request) -> Result<Option<(Envelope, usize)>> {
        let (mut done, mut len, mut status) = (0, 0, blank_status());
        // SAFETY: the request is live or null, and the status is read only once it is filled.
        unsafe {
            checked!(MPI_Test(&mut request.0, &mut done, &mut status))?;
            if done == 0 {
                return Ok(None);
            }
            checked!(MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut len))?;
        }
        Ok(Some((Envelope { rank: status.MPI_SOURCE, tag: status.MPI_TAG }, len as usize)))
    }

    /// Finds the requests that have completed.
    pub(crate) fn test_some(&self, requests: &mut [Request], completions: &mut Completions) -> Result<()> {
        let Completions { indices, statuses, found } = completions;
        if indices.len() < requests.len() {
            indices.resize(requests.len(), 0);
            statuses.resize(requests.len(), blank_status());
        }
        let (len, first, mut done) = (count(requests.len())?, requests.as_mut_ptr().cast(), 0);
        // SAFETY: the requests are live, and both arrays have room for all of them.
        let code = unsafe { ffi::MPI_Testsome(len, first, &mut done, indices.as_mut_ptr(), statuses.as_mut_ptr()) };
        let some_failed = code == ffi::MPI_ERR_IN_STATUS as c_int;
        if !some_failed {
            outcome(code, "MPI_Testsome")?;
        }
        for (&index, status) in indices.iter().zip(&*statuses).take(done.max(0) as usize) {
            // MPI fills in the error fields only when one of them matters.
            let code = if some_failed { status.MPI_ERROR } else { SUCCESS };
            found.push((index as usize, outcome(code, "an MPI request")));
        }
        found.sort_unstable_by_key(|&(index, _)| index);
        Ok(())
    }

    /// Ends a posted receive. The standard makes this wait a local one.
    pub(crate) fn cancel_receive(&self, request: &mut Request) -> Result<()> {
        // SAFETY: the request is a live receive.
        unsafe {
            checked!(MPI_Cancel(&mut request.0))?;
            checked!(MPI_Wait(&mut request.0, ffi::RSMPI_STATUS_IGNORE))
        }
    }
}

#[inline]
fn blank_status() -> MPI_Status {
    // SAFETY: a status is a record of integers.
    unsafe { std::mem::zeroed() }
}
