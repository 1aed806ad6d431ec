//! Sends and receives that two ranks make themselves, under a handle's tag and past the cache.

use polyrail_data::TicketId;
use polyrail_link::Result;

use super::handle::Registered;
use super::store::Store;
use super::{Data, Handle, Transfer};
use crate::engine::Core;

/// Where this rank's value goes, and how. Made by [`Handle::to`].
#[derive(Clone, Copy)]
#[must_use = "nothing is sent until `send`, `start` or `submit` is called"]
pub struct Sending<'h> {
    handle: &'h Registered,
    rank: usize,
    priority: i32,
    synchronous: bool,
}

/// Where this rank's next value comes from. Made by [`Handle::from`].
#[derive(Clone, Copy)]
#[must_use = "nothing is received until `recv`, `start` or `submit` is called"]
pub struct Receiving<'h> {
    handle: &'h Registered,
    rank: usize,
    ordered: bool,
}

impl<T: Data + ?Sized> Handle<T> {
    /// Begins a send of this rank's value. It takes its turn like a read.
    #[inline]
    pub fn to(&self, rank: usize) -> Sending<'_> {
        Sending { handle: &self.raw, rank, priority: 0, synchronous: false }
    }

    /// Begins a receive into this rank's value. It takes its turn like a write.
    ///
    /// A value of another type or size fails it with [`Mismatch`](crate::ErrorKind::Mismatch), and can still be received
    /// by a handle that fits.
    #[inline]
    pub fn from(&self, rank: usize) -> Receiving<'_> {
        Receiving { handle: &self.raw, rank, ordered: true }
    }
}

impl Sending<'_> {
    /// Higher is more urgent. The default is 0.
    #[inline]
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Makes the send end only once its receive has matched. It never merges into a tree.
    #[inline]
    pub fn synchronous(self) -> Self {
        Self { synchronous: true, ..self }
    }

    /// Blocks until the value has been sent, and gives its size.
    pub fn send(self) -> Result<usize> {
        self.start().wait()
    }

    /// Submits the send, and never blocks.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn start(self) -> Transfer {
        Transfer::submit(&self.handle.flow, |store, core, ticket| self.post(store, core, Some(ticket)))
    }

    /// The same without a completion of its own, which costs less. [`Flow::wait_all`](super::Flow::wait_all) covers it.
    pub fn submit(self) -> Result<()> {
        self.handle.with(|store, core| self.post(store, core, None))
    }

    #[inline(always)]
    fn post(self, store: &mut Store, core: &mut Core, ticket: Option<TicketId>) -> Result<()> {
        let to = store.ledger.recipient(self.rank, self.priority, ticket);
        store
            .submit_send(core, self.handle.id, to, self.synchronous)
            .map_err(|error| self.handle.during(error, "sending"))
    }
}

impl Receiving<'_> {
    /// Opts out of sequential consistency. The receive holds nothing back while it waits. When the value comes, it lands
    /// as soon as those who have the handle let go, ahead of all that wait for it.
    #[inline]
    pub fn unordered(self) -> Self {
        Self { ordered: false, ..self }
    }

    /// Blocks until the value has landed, and gives its size.
    pub fn recv(self) -> Result<usize> {
        self.start().wait()
    }

    /// Submits the receive, and never blocks.
    ///
    /// If the transfer is dropped, it still runs to its end.
    pub fn start(self) -> Transfer {
        Transfer::submit(&self.handle.flow, |store, core, ticket| self.post(store, core, Some(ticket)))
    }

    /// The same without a completion of its own, which costs less. [`Flow::wait_all`](super::Flow::wait_all) covers it.
    pub fn submit(self) -> Result<()> {
        self.handle.with(|store, core| self.post(store, core, None))
    }

    #[inline(always)]
    fn post(self, store: &mut Store, core: &mut Core, ticket: Option<TicketId>) -> Result<()> {
        let posted = store.submit_receive(core, self.handle.id, self.rank, self.ordered, ticket);
        posted.map_err(|error| self.handle.during(error, "receiving"))
    }
}
