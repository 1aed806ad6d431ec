//! A handle, and what all ranks do to one together.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use polyrail_data::{HandleId, Ledger, TicketId, Urgency};
use polyrail_link::{Error, ErrorKind, Result};

use super::flow::with_store;
use super::store::Store;
use super::value::Value;
use super::{Data, Flow, Storage, Transfer};
use crate::Failure;
use crate::engine::{Core, Driver};

/// A value that one rank owns, and of which others get copies. Made by a [`Shape`](super::Shape).
///
/// Reads, writes, sends and receives on it take effect in the order submitted: readers together, a writer alone.
///
/// When a task or a receive fails, what it should have written is *poisoned*. Whatever needs that value then fails
/// with [`ErrorKind::Poisoned`], on any rank, until it is overwritten, received or [recovered](Self::recover).
///
/// # Dropping it
///
/// What was submitted runs to its end, and then the memory is freed. The tag can be registered again at once.
pub struct Handle<T: Data + ?Sized> {
    pub(super) raw: Registered,
    pub(super) data: PhantomData<fn(&T) -> &T>,
}

/// A handle of any type.
pub(super) struct Registered {
    pub(super) flow: Flow,
    /// The flow's. Each pointer on the way to its lock would delay every guard and message.
    driver: Arc<Driver>,
    pub(super) id: HandleId,
    pub(super) tag: u64,
    retired: bool,
}

impl Drop for Registered {
    fn drop(&mut self) {
        if !self.retired {
            self.with(|store, _| store.ledger.retire(self.id));
        }
    }
}

impl Registered {
    pub(super) fn new(flow: &Flow, id: HandleId, tag: u64) -> Self {
        Self { flow: flow.clone(), driver: Arc::clone(&flow.comm().engine().driver), id, tag, retired: false }
    }

    #[inline(always)]
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Store, &mut Core) -> T) -> T {
        with_store(&self.driver, action)
    }

    pub(super) fn check_flow(&self, flow: &Flow) -> Result<()> {
        if self.flow.identity() == flow.identity() {
            return Ok(());
        }
        Err(Error::invalid(format!("the handle with tag {} belongs to another communicator", self.tag)))
    }

    #[cold]
    pub(super) fn during(&self, error: Error, operation: &str) -> Error {
        error.during(format!("{operation} the handle with tag {}", self.tag))
    }

    fn submit(&self, operation: &str, submit: &dyn Fn(&mut Ledger, TicketId) -> Result<()>) -> Transfer {
        let during = |error| self.during(error, operation);
        Transfer::submit(&self.flow, |store, _, ticket| submit(&mut store.ledger, ticket).map_err(during))
    }

    fn copy_from(&self, source: &Self) -> Transfer {
        Transfer::submit(&self.flow, |store, _, ticket| {
            source.check_flow(&self.flow)?;
            let (from, to) = (store.form(source.id), store.form(self.id));
            if from.signature != to.signature {
                return Err(ErrorKind::Mismatch(format!("a {} cannot be copied to a {}", from.name, to.name)).into());
            }
            store.ledger.copy(source.id, self.id, ticket)
        })
    }

    fn unregister(mut self) -> (Option<Value>, Result<()>) {
        self.retired = true;
        self.with(|store, _| store.begin_unregistering(self.id));
        let _blocked = self.flow.blocked();
        self.flow.until(|store| store.finish_unregistering(self.id)).into_parts()
    }
}

impl<T: Data + ?Sized> Handle<T> {
    /// Its tag.
    pub fn tag(&self) -> u64 {
        self.raw.tag
    }

    /// The rank that owns it, after all that has been submitted.
    pub fn owner(&self) -> usize {
        self.raw.with(|store, _| store.ledger.owner(self.raw.id))
    }

    /// Gives `rank` the owner's value, unless it is cached there. Collective in order.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn fetch(&self, rank: usize) -> Transfer {
        self.fetch_by_priority([(rank, 0)])
    }

    /// Gives every rank the owner's value. Collective in order.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn fetch_all(&self) -> Transfer {
        self.fetch_by_priority((0..self.raw.flow.comm().size()).map(|rank| (rank, 0)))
    }

    /// Gives these ranks the owner's value, each with its priority. Collective in order.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn fetch_by_priority(&self, ranks: impl IntoIterator<Item = (usize, i32)>) -> Transfer {
        let (id, ranks): (_, Vec<_>) = (self.raw.id, ranks.into_iter().collect());
        self.raw.submit("fetching", &|ledger, ticket| {
            let urgency = |priority| Urgency { priority, synchronous: false };
            ranks.iter().try_for_each(|&(rank, priority)| ledger.fetch(id, rank, urgency(priority), ticket))
        })
    }

    /// Sends the routing of this rank's latest sends of the handle, while their value is still being made. The tree and
    /// the recipients' copies are then in place when it is ready. Later sends no longer merge with these.
    ///
    /// Call it after submitting the value's last reader, and before its next writer. It is local, and returns whether
    /// routing has gone ahead. That takes several recipients, a value that is not packed and too large for a header, and
    /// no earlier send of the handle still waiting.
    pub fn announce(&self) -> bool {
        self.raw.with(|store, core| store.announce(core, self.raw.id))
    }

    /// Moves the value to `owner`, which owns it from here on, and flushes. Collective in order.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn migrate(&self, owner: usize) -> Transfer {
        self.raw.submit("migrating", &|ledger, ticket| ledger.migrate(self.raw.id, owner, ticket))
    }

    /// Replaces the value with that of `source`, which has the same shape. Collective in order.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn copy_from(&self, source: &Self) -> Transfer {
        self.raw.copy_from(&source.raw)
    }

    /// Ends the open reduction: the contributions travel up a tree, and the owner combines them into the value.
    /// Collective in order. Any other use of the handle, and [`Flow::wait_all`], do this too.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn reduce(&self) -> Transfer {
        self.raw.submit("reducing", &|ledger, ticket| ledger.reduce(self.raw.id, None, ticket))
    }

    /// The same, through a tree in which a rank has up to `arity` children.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn reduce_with_arity(&self, arity: usize) -> Transfer {
        self.raw.submit("reducing", &|ledger, ticket| ledger.reduce(self.raw.id, Some(arity), ticket))
    }

    /// Frees the copies after their last uses, so that the next use sends the value again. Collective in order.
    pub fn flush(&self) {
        self.raw.with(|store, _| store.ledger.flush(self.raw.id));
    }

    /// Whether the value is cached on `rank`, after all that has been submitted. Only that rank and the owner know.
    pub fn is_cached(&self, rank: usize) -> bool {
        self.raw.with(|store, _| store.ledger.is_cached(self.raw.id, rank))
    }

    /// Ends the poisoning of this rank's value, whatever it then holds. It takes its turn like a write.
    pub fn recover(&self) {
        self.raw.with(|store, _| store.ledger.recover(self.raw.id));
    }

    /// Waits for all that was submitted on the handle. Gives the value on its owner and where storage was adopted.
    ///
    /// # Errors
    ///
    /// If the value is poisoned. The failure carries the storage.
    pub fn unregister(self) -> Result<Option<Storage<T>>, Failure<Storage<T>>> {
        let (value, health) = self.raw.unregister();
        // SAFETY: the values of this handle are of type `T`.
        let storage = value.map(|value| unsafe { Storage::new(value) });
        match health {
            Ok(()) => Ok(storage),
            Err(error) => Err(Failure { error, buffer: storage }),
        }
    }
}

impl Flow {
    /// Gives each handle's owner the value that `root` has. Collective in order, though a rank may leave out the handles
    /// that it has not registered. The transfer completes on every rank, even one with nothing to move.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn scatter<'h, T: Data + ?Sized>(
        &self,
        root: usize,
        handles: impl IntoIterator<Item = &'h Handle<T>>,
    ) -> Transfer {
        let handles: Vec<_> = handles.into_iter().map(|handle| &handle.raw).collect();
        self.for_each("scatter", root, &handles, Ledger::deliver)
    }

    /// Gives `root` the value of each handle's owner. Otherwise like [`scatter`](Self::scatter).
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn gather<'h, T: Data + ?Sized>(
        &self,
        root: usize,
        handles: impl IntoIterator<Item = &'h Handle<T>>,
    ) -> Transfer {
        let handles: Vec<_> = handles.into_iter().map(|handle| &handle.raw).collect();
        self.for_each("gather", root, &handles, |ledger, id, root, ticket| {
            ledger.fetch(id, root, Urgency::default(), ticket)
        })
    }

    fn for_each(
        &self,
        operation: &str,
        root: usize,
        handles: &[&Registered],
        submit: fn(&mut Ledger, HandleId, usize, TicketId) -> Result<()>,
    ) -> Transfer {
        Transfer::submit(self, |store, _, ticket| {
            self.comm().locate(root, operation)?;
            handles.iter().try_for_each(|handle| handle.check_flow(self)).map_err(|error| error.during(operation))?;
            handles.iter().try_for_each(|handle| submit(&mut store.ledger, handle.id, root, ticket))
        })
    }
}

impl<T: Data + ?Sized> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("tag", &self.tag()).finish_non_exhaustive()
    }
}
