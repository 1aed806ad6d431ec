//! The handles and tasks of one communicator.

use std::alloc::Layout;
use std::fmt;
use std::ops::{DerefMut, Range};
use std::sync::Arc;
use std::task::Waker;

use polyrail_data::{Candidate, SpaceId, Statistics};
use polyrail_link::{Error, Result};

use super::form::Allocator;
use super::store::Store;
use super::value::Value;
use super::{Work, work};
use crate::Comm;
use crate::engine::{Core, Driver, EngineId};
use crate::waiting::or_watch;

pub(super) type Executor = Arc<dyn Fn(Work) + Send + Sync>;
type Policy = Arc<dyn Fn(&[Candidate]) -> usize + Send + Sync>;

/// The sequence of tasks and transfers on one communicator's handles. Any thread may use it.
///
/// All flows of a communicator share its handles, tags, cache and statistics, and differ only in their executor,
/// allocator and policy.
#[derive(Clone)]
pub struct Flow(Arc<Shared>);

struct Shared {
    comm: Comm,
    space: SpaceId,
    options: Options,
}

#[derive(Clone, Default)]
pub(super) struct Options {
    pub(super) executor: Option<Executor>,
    pub(super) allocator: Option<Allocator>,
    pub(super) policy: Option<Policy>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.comm.driver().with(|core| Store::enter(core, |store, _| store.ledger.leave(self.space)));
    }
}

/// Tells the memory throttle, while it lives, that the program is blocked.
pub(super) struct Blocked<'f>(&'f Flow);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.0.with(|store, _| store.ledger.set_waiting(false));
    }
}

impl Flow {
    /// The flow of `comm`. It sends nothing.
    pub fn new(comm: &Comm) -> Self {
        Self::with_options(comm, Options::default())
    }

    fn with_options(comm: &Comm, options: Options) -> Self {
        let space = comm.driver().with(|core| {
            core.install(|| Store::new(comm.engine().settings()));
            Store::enter(core, |store, core| store.open_space(core, comm))
        });
        Self(Arc::new(Shared { comm: comm.clone(), space, options }))
    }

    /// Hands each task that is ready to `spawn`, which should queue it for a thread to [run](Work::run).
    ///
    /// `spawn` is called by whichever thread made the task ready, and must not block. Without an executor, tasks run
    /// one at a time, as [callbacks](crate::Request::detach) do.
    #[must_use]
    pub fn executor(self, spawn: impl Fn(Work) + Send + Sync + 'static) -> Self {
        Self::with_options(self.comm(), Options { executor: Some(Arc::new(spawn)), ..self.options().clone() })
    }

    /// Takes the memory for this flow's plain values, vectors and tiles from `allocate`. Dropping what it returns frees
    /// it. A packed value manages its own memory.
    ///
    /// `allocate` may run under the engine's lock, where the only call allowed into polyrail is
    /// [`Engine::allocate`](crate::Engine::allocate).
    #[must_use]
    pub fn allocator<B>(self, allocate: impl Fn(Layout) -> Result<B> + Send + Sync + 'static) -> Self
    where
        B: DerefMut<Target = [u8]> + Send + 'static,
    {
        let allocator: Allocator =
            Arc::new(move |layout, value| allocate(layout).map(|storage| Value::create_in(value, storage)));
        Self::with_options(self.comm(), Options { allocator: Some(allocator), ..self.options().clone() })
    }

    /// Lets `choose` pick the rank for each task that names none, in place of
    /// [`default_runner`](super::default_runner). It must give the same answer on every rank.
    #[must_use]
    pub fn policy(self, choose: impl Fn(&[Candidate]) -> usize + Send + Sync + 'static) -> Self {
        Self::with_options(self.comm(), Options { policy: Some(Arc::new(choose)), ..self.options().clone() })
    }

    /// Its communicator.
    #[inline]
    pub fn comm(&self) -> &Comm {
        &self.0.comm
    }

    /// `count` tags that are not allocated yet, from 2⁶³ up. Ranks that make the same calls get the same ranges.
    pub fn allocate_tags(&self, count: u64) -> Result<Range<u64>> {
        self.with(|store, _| store.ledger.allocate_tags(self.space(), count))
    }

    /// Gives back one range that was allocated.
    pub fn free_tags(&self, tags: Range<u64>) -> Result<()> {
        self.with(|store, _| store.ledger.free_tags(self.space(), tags))
    }

    /// [Flushes](super::Handle::flush) every handle that is cached. Collective in order.
    pub fn flush_all(&self) {
        self.with(|store, _| store.ledger.flush_all(self.space()));
    }

    /// Switches the cache on, or flushes it and switches it off, for the life of the communicator. Collective in order.
    pub fn set_cache(&self, on: bool) {
        self.with(|store, _| store.ledger.set_cache(self.space(), on));
    }

    /// Says whether this rank's later sends may merge into trees, on all communicators.
    pub fn set_cooperative_sends(&self, on: bool) {
        self.with(|store, _| store.ledger.set_cooperative(on));
    }

    /// What this rank has sent and saved so far. It counts for as long as the communicator has a flow or a handle.
    pub fn statistics(&self) -> Statistics {
        self.with(|store, _| store.ledger.statistics(self.space()))
    }

    /// Ends the open reductions, and waits for all this rank's tasks, transfers and their callbacks. It does not wait
    /// for other ranks to do the same.
    ///
    /// # Errors
    ///
    /// The first failure, since the last call, of a task or of a transfer that nobody waited for. If another rank
    /// has submitted a different sequence and this rank then stalls, the [`Mismatch`](crate::ErrorKind::Mismatch) is
    /// returned without waiting for the remaining operations, which may never complete.
    pub fn wait_all(&self) -> Result<()> {
        let _blocked = self.prepare_to_finish()?;
        self.until(|store| self.outcome(store))
    }

    /// The same without blocking. Dropping the future stops nothing.
    pub async fn finished(&self) -> Result<()> {
        let _blocked = self.prepare_to_finish()?;
        self.comm().driver().condition(watch(|store| self.outcome(store))).await
    }

    /// Holds a submitter back while a transfer waits for memory, or `POLYRAIL_TASK_WINDOW` tasks and transfers are
    /// unfinished.
    #[inline]
    pub fn wait_for_room(&self) {
        if self.is_full() {
            let _blocked = self.blocked();
            self.until(|store| self.has_ample_room(store));
        }
    }

    /// The same without blocking. Dropping the future changes nothing.
    pub async fn room(&self) {
        if self.is_full() {
            let _blocked = self.blocked();
            self.comm().driver().condition(watch(|store| self.has_ample_room(store))).await;
        }
    }

    fn prepare_to_finish(&self) -> Result<Blocked<'_>> {
        if work::is_inside(self) {
            return Err(Error::invalid("a task or a callback cannot wait for all tasks, of which it is one"));
        }
        self.with(|store, _| store.ledger.close_reductions(self.space()));
        Ok(self.blocked())
    }

    fn outcome(&self, store: &mut Store) -> Option<Result<()>> {
        store.ledger.take_outcome(self.space()).inspect(|_| store.release_memory())
    }

    /// A task or a callback is never held back, since it may be what takes the room.
    fn is_full(&self) -> bool {
        let window = self.comm().engine().settings().task_window;
        self.with(|store, _| store.ledger.is_short_of_room() || store.ledger.unfinished(self.space()) >= window)
            && !work::is_inside(self)
    }

    /// Waiting for more than one place lets the submitter work in batches.
    fn has_ample_room(&self, store: &mut Store) -> Option<()> {
        let enough = self.comm().engine().settings().task_window / 4 * 3;
        let has_room = !store.ledger.is_short_of_room() && store.ledger.unfinished(self.space()) <= enough;
        (has_room || store.ledger.is_stalled(self.space())).then_some(())
    }

    pub(super) fn blocked(&self) -> Blocked<'_> {
        self.with(|store, _| store.ledger.set_waiting(true));
        Blocked(self)
    }

    /// Blocks until `check` gives a value.
    pub(super) fn until<T>(&self, check: impl FnMut(&mut Store) -> Option<T>) -> T {
        self.comm().until(watch(check))
    }

    #[inline(always)]
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Store, &mut Core) -> T) -> T {
        with_store(self.comm().driver(), action)
    }

    #[inline]
    pub(super) fn space(&self) -> SpaceId {
        self.0.space
    }

    /// The same for all flows of one communicator on one rank.
    #[inline]
    pub(super) fn identity(&self) -> (EngineId, SpaceId) {
        (self.comm().engine().id, self.space())
    }

    #[inline]
    pub(super) fn options(&self) -> &Options {
        &self.0.options
    }
}

/// Uses the store on behalf of the program's current task.
#[inline(always)]
pub(super) fn with_store<T>(driver: &Driver, action: impl FnOnce(&mut Store, &mut Core) -> T) -> T {
    let mut result = None;
    let for_this_task = |store: &mut Store, core: &mut Core| {
        store.ledger.current_task = crate::observe::current_task();
        let result = action(store, core);
        store.ledger.current_task = None;
        result
    };
    driver.hand_over(|core| result = Some(Store::enter(core, for_this_task)));
    result.expect("the action has run")
}

/// A check for the driver's waits that looks again after any change.
fn watch<T>(mut check: impl FnMut(&mut Store) -> Option<T>) -> impl FnMut(&mut Core, Option<&Waker>) -> Option<T> {
    move |core, waker| or_watch(Store::enter(core, |store, _| check(store)), core, waker)
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Flow").field(self.comm()).finish()
    }
}
