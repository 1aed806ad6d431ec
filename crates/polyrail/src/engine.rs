//! What all communicators of one job share on this rank.

use std::os::fd::BorrowedFd;
use std::os::unix::thread::RawPthread;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use polyrail_link::{Error, ErrorKind, Pool, Result, Settings};

use crate::PoolBuffer;
use crate::rails::AnyRail;

pub(crate) type Core = polyrail_engine::Core<AnyRail>;
pub(crate) type Driver = polyrail_progress::Driver<AnyRail>;

/// The engines of this process. A send that ends at once keeps only an id, since counting a reference would wait for
/// the cache line that it has just written.
static ENGINES: RwLock<Vec<(EngineId, Weak<Driver>)>> = RwLock::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EngineId(u64);

impl EngineId {
    pub(crate) fn driver(self) -> Option<Arc<Driver>> {
        ENGINES.read().unwrap_or_else(PoisonError::into_inner).iter().find(|(id, _)| *id == self)?.1.upgrade()
    }
}

/// This rank's request engine: its progress, its pool and its settings. Clones are the same engine.
#[derive(Clone)]
pub struct Engine {
    pub(crate) driver: Arc<Driver>,
    pub(crate) id: EngineId,
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) transport: String,
    pub(crate) pool: Arc<Pool>,
    /// Where each rank of the world runs.
    pub(crate) hosts: Vec<polyrail_link::HostId>,
    /// Whether this host has more ranks than cores for them.
    pub(crate) crowded: bool,
}

impl Engine {
    pub(crate) fn new(driver: Arc<Driver>, shared: Shared) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = EngineId(NEXT.fetch_add(1, Ordering::Relaxed));
        let mut engines = ENGINES.write().unwrap_or_else(PoisonError::into_inner);
        engines.retain(|(_, driver)| driver.strong_count() > 0);
        engines.push((id, Arc::downgrade(&driver)));
        Self { driver, id, shared: Arc::new(shared) }
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// The rails in use, as `POLYRAIL_TRANSPORT` would name them.
    pub fn transport(&self) -> &str {
        &self.shared.transport
    }

    /// Whether this host has more ranks than cores for them.
    pub fn is_crowded(&self) -> bool {
        self.shared.crowded
    }

    /// The number of hosts in the job.
    pub fn host_count(&self) -> usize {
        self.shared.hosts.iter().collect::<std::collections::HashSet<_>>().len()
    }

    /// `len` zeroed elements that rails reach directly, so that a large transfer on the host takes one copy.
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<PoolBuffer<T>> {
        PoolBuffer::zeroed(&self.shared.pool, len)
    }

    /// Waits until every operation of this rank has ended and every callback has returned, detached ones and those
    /// that callbacks post included. It waits for no other rank to do the same.
    pub fn wait_outstanding(&self) {
        self.driver.wait_idle(None);
    }

    /// The same, for at most `timeout`.
    pub fn wait_outstanding_timeout(&self, timeout: Duration) -> Result<()> {
        let timed_out = || Error::from(ErrorKind::TimedOut).during("waiting for outstanding operations");
        self.driver.wait_idle(deadline(Some(timeout))).then_some(()).ok_or_else(timed_out)
    }

    /// Polls the rails and runs callbacks, up to `budget` times or until nothing moves. Returns whether anything did.
    ///
    /// With manual progress, only this and the waits move operations.
    pub fn progress(&self, budget: usize) -> bool {
        self.driver.progress(budget)
    }

    /// With manual progress, a descriptor for the program's own `poll` or `epoll`. See
    /// [`prepare_sleep`](Self::prepare_sleep).
    ///
    /// From then on an idle future sleeps instead of polling. If the program's loop is not running, a thread that only
    /// watches the descriptor wakes it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.driver.descriptor()
    }

    /// Returns true if the program may now sleep until the descriptor is readable, and will miss nothing. After false,
    /// and after each sleep, call [`progress`](Self::progress) and look at the requests again.
    pub fn prepare_sleep(&self) -> Result<bool> {
        self.driver.prepare_sleep()
    }

    /// The progress thread, for a runtime that places it itself. `None` with manual progress, and after shutdown.
    pub fn progress_thread(&self) -> Option<RawPthread> {
        self.driver.progress_thread()
    }
}

/// A time so far off that it overflows is none at all.
#[inline]
pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}
