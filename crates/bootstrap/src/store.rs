//! An exchange over a launcher's key-value store.
//!
//! A launcher lets each process connect once, and takes an exit without `finalize` as a crash. So all exchanges of a
//! process share one connection, which is finalised when the process exits.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use polyrail_link::failure::set_first_failure_listener;
use polyrail_link::fork::OwnerProcess;
use polyrail_link::{Error, ErrorKind, Exchange, Result, Settings, async_trait};

use crate::deadline::Deadline;
use crate::environment::Place;

/// A connection to a launcher.
pub(crate) trait Store: Send {
    fn place(&self) -> Place;

    /// See [`Exchange::is_private`].
    fn is_private(&self) -> bool;

    /// Publishes `mine` under a `key` that was not used before, waits for all ranks, and reads theirs.
    fn all_gather(&mut self, key: &str, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>>;

    /// Tells the launcher that this process ends in good order.
    fn finalize(&mut self);

    /// Tells a launcher that can use it that `peer` has failed before this rank. It must not block.
    fn report_peer_failure(&mut self, _peer: usize) {}

    /// Acts on a nonzero `exit_code`. Returns true if it has aborted the job, so that `finalize` must not follow.
    fn handle_failed_exit(&mut self, _exit_code: u8) -> bool {
        false
    }
}

struct Session {
    /// After a failure, the failure: the launcher and the ranks no longer agree on where they are.
    store: Result<Box<dyn Store>>,
    /// How many exchanges were opened.
    opened: u64,
    /// Whether other ranks may be waiting for this one.
    expected: bool,
}

static SESSION: Mutex<Option<Session>> = Mutex::new(None);
/// The process that connected, as opposed to its forks.
static OWNER: OnceLock<OwnerProcess> = OnceLock::new();

fn lock_session() -> Result<MutexGuard<'static, Option<Session>>> {
    if !OWNER.get_or_init(OwnerProcess::current).is_current() {
        return Err(Error::bootstrap("this process is a fork of a rank, and cannot use the rank's launcher"));
    }
    Ok(SESSION.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Opens an exchange on this process's connection, which `connect` makes the first time.
pub(crate) fn join<S: Store + 'static>(
    settings: &Settings,
    connect: impl FnOnce() -> Result<S>,
) -> Result<Box<dyn Exchange>> {
    let mut slot = lock_session()?;
    let session = match &mut *slot {
        Some(session) => session,
        None => {
            let store = match connect() {
                // Nothing was sent, so the program may try again with other settings.
                Err(cause) if matches!(cause.kind(), ErrorKind::Config(_)) => return Err(cause),
                store => store.map(|store| Box::new(store) as Box<dyn Store>),
            };
            register_exit_handler();
            set_first_failure_listener(|peer| try_with_store(|store, _| store.report_peer_failure(peer)));
            slot.insert(Session { store, opened: 0, expected: false })
        }
    };
    let store = session.store.as_ref().map_err(Error::clone)?;
    let (place, is_private) = (store.place(), store.is_private());
    session.opened += 1;
    session.expected = true;
    Ok(Box::new(Rounds { place, is_private, timeout: settings.start_timeout, instance: session.opened, round: 0 }))
}

/// Calls `action` with the store and `Session::expected`, unless this is a forked child or the store is in use.
fn try_with_store(action: impl FnOnce(&mut dyn Store, bool)) {
    if OWNER.get().is_some_and(|owner| owner.is_current())
        && let Ok(mut session) = SESSION.try_lock()
        && let Some(Session { store: Ok(store), expected, .. }) = &mut *session
    {
        action(&mut **store, *expected);
    }
}

/// A rank that exits halfway through an exchange does not finalise, so that the launcher ends those that wait for it.
fn handle_exit(exit_code: u8) {
    try_with_store(|store, is_expected| {
        let has_aborted = exit_code != 0 && store.place().size > 1 && store.handle_failed_exit(exit_code);
        if !has_aborted && !is_expected {
            store.finalize();
        }
    });
}

#[cfg(target_env = "gnu")]
fn register_exit_handler() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn run_handler(status: c_int, _: *mut c_void) {
        handle_exit(status as u8);
    }
    // SAFETY: the handler ignores its argument, and does not unwind.
    unsafe { on_exit(run_handler, std::ptr::null_mut()) };
}

/// Only glibc tells an exit handler the status.
#[cfg(not(target_env = "gnu"))]
fn register_exit_handler() {
    extern "C" fn run_handler() {
        handle_exit(0);
    }
    // SAFETY: the handler takes no arguments, and does not unwind.
    unsafe { libc::atexit(run_handler) };
}

struct Rounds {
    place: Place,
    is_private: bool,
    timeout: Duration,
    instance: u64,
    round: u64,
}

#[async_trait]
impl Exchange for Rounds {
    fn rank(&self) -> usize {
        self.place.rank
    }

    fn size(&self) -> usize {
        self.place.size
    }

    fn is_private(&self) -> bool {
        self.is_private
    }

    async fn all_gather(&mut self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let key = format!("polyrail-{}-{}", self.instance, self.round);
        let mut session = lock_session()?;
        let store = &mut session.as_mut().expect("an exchange comes from a session").store;
        let gathered =
            store.as_mut().map_err(|cause| cause.clone())?.all_gather(&key, &mine, Deadline::after(self.timeout));
        gathered
            .map_err(|cause| cause.during("meeting the other ranks"))
            .inspect_err(|cause| *store = Err(cause.clone()))
    }

    async fn finish(&mut self) -> Result<()> {
        if let Some(session) = &mut *lock_session()? {
            session.expected = false;
        }
        Ok(())
    }
}

/// The error for a rank that came to the barrier without having published under the same key.
pub(crate) fn unreadable(rank: usize, cause: Error) -> Error {
    let question = "do all ranks start their polyrail instances in the same order?";
    Error::bootstrap(format!("cannot read what rank {rank} gave: {cause}; {question}")).with_peer(rank)
}
