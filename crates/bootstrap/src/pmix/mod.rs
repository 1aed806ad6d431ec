//! A client of PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` speak. Its wire format is libpmix's own affair.

mod library;

use std::ffi::{CStr, CString, c_void};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::mpsc::{Sender, channel};

use polyrail_link::failure::wait_for_failed_peer;
use polyrail_link::foreign::keeping_signal_handlers;
use polyrail_link::signals::with_signals_blocked;
use polyrail_link::{Error, Result, Settings};

use self::library::{Info, Library, OPERATION_SUCCEEDED, Process, RANK_WILDCARD, SCOPE_GLOBAL, SUCCESS};
use self::library::{Status, Taken, Value};
use crate::deadline::Deadline;
use crate::environment::{Environment, Place};
use crate::private_socket::close_in_children;
use crate::store::{Store, unreadable};

pub(crate) struct Client {
    library: Library,
    process: Process,
    place: Place,
}

/// What libpmix may use until a fence calls back, which can be long after the wait for it was given up.
struct Fence {
    everyone: Process,
    collect: Info,
    done: Sender<Status>,
}

impl Client {
    pub(crate) fn connect(environment: &Environment, settings: &Settings) -> Result<Self> {
        let connect = || {
            let library = Library::load(settings.pmix_library.as_deref())?;
            let mut process = Process { namespace: [0; 256], rank: 0 };
            // SAFETY: `process` is writable, and there are no options.
            let status = with_signals_blocked(|| unsafe { (library.init)(&mut process, null_mut(), 0) });
            library.check("PMIx_Init", status).map_err(|cause| {
                Error::bootstrap(format!(
                    "{cause}; set POLYRAIL_PMIX_LIBRARY to the launcher's own libpmix, or, to run alone, unset \
                     PMIX_NAMESPACE"
                ))
            })?;
            close_server_socket_in_children(environment);
            let Taken::Number(size) = get(&library, Process { rank: RANK_WILDCARD, ..process }, c"pmix.job.size")?
            else {
                return Err(Error::bootstrap("the launcher does not give the job's size"));
            };
            Ok(Self { place: Place::new(process.rank as usize, size as usize)?, library, process })
        };
        keeping_signal_handlers(connect).map_err(|cause| cause.during("reaching the launcher through PMIx"))
    }

    /// Waits for all ranks, and brings what they have committed to this host.
    fn fence(&self, deadline: Deadline) -> Result<()> {
        unsafe extern "C" fn fenced(status: Status, fence: *mut c_void) {
            // SAFETY: this is the box from below, and libpmix calls back once.
            let fence = unsafe { Box::from_raw(fence.cast::<Fence>()) };
            let _ = fence.done.send(status);
        }

        let (done, outcome) = channel();
        let everyone = Process { rank: RANK_WILDCARD, ..self.process };
        let fence = Box::into_raw(Box::new(Fence { everyone, collect: Info::flag(c"pmix.collect"), done }));
        // SAFETY: the box lives until the callback, which comes exactly if the call returns `SUCCESS`.
        unsafe {
            let (everyone, collect) = (&raw const (*fence).everyone, &raw const (*fence).collect);
            match (self.library.fence)(everyone, 1, collect, 1, fenced, fence.cast()) {
                SUCCESS => {}
                OPERATION_SUCCEEDED => fenced(SUCCESS, fence.cast()),
                failure => fenced(failure, fence.cast()),
            }
        }
        loop {
            if let Ok(status) = outcome.recv_timeout(deadline.begin_wait().map_err(Error::bootstrap)?) {
                return self.library.check("PMIx_Fence", status);
            }
        }
    }
}

/// libpmix does not expose its socket, so it is found by its peer address: `PMIX_SERVER_URI41`, for example, holds
/// `NAME;tcp4://127.0.0.1:PORT`.
pub(crate) fn close_server_socket_in_children(environment: &Environment) {
    let uris = environment.get_all("PMIX_SERVER_URI");
    let servers: Vec<SocketAddr> = uris.filter_map(|uri| uri.split_once("://")?.1.parse().ok()).collect();
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for descriptor in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        // SAFETY: the descriptor is only queried, so one that has been closed meanwhile gives at worst an error.
        let peer = rustix::net::getpeername(unsafe { BorrowedFd::borrow_raw(descriptor) });
        if peer.ok().flatten().and_then(|peer| peer.try_into().ok()).is_some_and(|peer| servers.contains(&peer)) {
            close_in_children(descriptor);
        }
    }
}

/// Reads a value that is on this host, and does not wait for one that is not.
fn get(library: &Library, owner: Process, key: &CStr) -> Result<Taken> {
    let mut value = null_mut();
    // SAFETY: all arguments outlive the call, and on success the value is the caller's.
    unsafe {
        library
            .check("PMIx_Get", (library.get)(&owner, key.as_ptr(), &Info::flag(c"pmix.immediate"), 1, &mut value))?;
        Ok(Value::take(value))
    }
}

impl Store for Client {
    fn place(&self) -> Place {
        self.place
    }

    fn is_private(&self) -> bool {
        true
    }

    fn all_gather(&mut self, key: &str, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        let key = CString::new(key).map_err(Error::bootstrap)?;
        // A last byte keeps an empty value from being taken for a missing one.
        let padded = [mine, &[0]].concat();
        // SAFETY: the key and the bytes outlive the call, which copies them.
        unsafe {
            self.library
                .check("PMIx_Put", (self.library.put)(SCOPE_GLOBAL, key.as_ptr(), &mut Value::borrowing(&padded)))?;
            self.library.check("PMIx_Commit", (self.library.commit)())?;
        }
        self.fence(deadline)?;
        let read = |rank: usize| match get(&self.library, Process { rank: rank as u32, ..self.process }, &key)? {
            Taken::Bytes(mut bytes) => {
                bytes.pop();
                Ok(bytes)
            }
            _ => Err(Error::bootstrap("its value is damaged")),
        };
        (0..self.place.size).map(|rank| read(rank).map_err(|cause| unreadable(rank, cause))).collect()
    }

    fn finalize(&mut self) {
        // SAFETY: it balances the one `PMIx_Init`. The library counts them, so an MPI in this process is not affected.
        unsafe { (self.library.finalize)(null(), 0) };
    }

    fn handle_failed_exit(&mut self, _exit_code: u8) -> bool {
        wait_for_failed_peer();
        false
    }
}
