//! One message to many ranks.

use polyrail_engine::Multicast;
use polyrail_link::Result;

use crate::buffer::PostedBuffer;
use crate::request::Progress;
use crate::{Comm, Request, SendBuffer};

/// Where a cooperative send goes. Made by [`Comm::to_many`].
#[must_use = "nothing is sent until `start` or `announce` is called"]
pub struct Destinations<'c> {
    comm: &'c Comm,
    ranks: Vec<(usize, i32)>,
    tag: u64,
}

impl Comm {
    /// Begins a send of one message to several ranks, which pass it on to each other in a tree.
    ///
    /// They post ordinary receives, and see it in order with this rank's other messages. Each costs the sender a few
    /// small messages, so the tree pays for values from some tens of kilobytes on.
    pub fn to_many(&self, ranks: impl IntoIterator<Item = usize>) -> Destinations<'_> {
        self.to_many_by_priority(ranks.into_iter().map(|rank| (rank, 0)))
    }

    /// The same with a priority for each rank. The most urgent are nearest the root.
    pub fn to_many_by_priority(&self, ranks: impl IntoIterator<Item = (usize, i32)>) -> Destinations<'_> {
        Destinations { comm: self, ranks: ranks.into_iter().collect(), tag: 0 }
    }
}

impl Destinations<'_> {
    /// As [`Destination::tag`](crate::Destination::tag).
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Starts to send `buffer`. If the request is dropped, the send still completes.
    pub fn start<B: SendBuffer + Send + 'static>(self, buffer: B) -> Request<B> {
        let comm = self.comm;
        match self.announce(buffer.view().count() * size_of::<B::Element>()) {
            Ok(announced) => announced.start(buffer),
            Err(error) => Request::new(comm, PostedBuffer::new(buffer), Progress::Failed(error)),
        }
    }

    /// Sends the routing for a message of `len` bytes that is not ready yet. It takes its place in the order now,
    /// and a recipient's [`wait_outstanding`](crate::Engine::wait_outstanding) may wait for it.
    pub fn announce(mut self, len: usize) -> Result<Announced> {
        for (rank, _) in &mut self.ranks {
            *rank = self.comm.locate(*rank, "multicast")?;
        }
        let multicast = self.comm.driver().with(|core| core.announce(self.comm.0.context, self.tag, len, &self.ranks));
        Ok(Announced { comm: self.comm.clone(), multicast: Some(multicast) })
    }
}

/// A cooperative send whose routing has gone out. Dropping it fails the recipients' receives.
#[derive(Debug)]
#[must_use = "the recipients wait for `start`"]
pub struct Announced {
    comm: Comm,
    multicast: Option<Multicast>,
}

impl Announced {
    /// Supplies the message, of the announced length. If the request is dropped, the send still completes.
    pub fn start<B: SendBuffer + Send + 'static>(mut self, buffer: B) -> Request<B> {
        let mut buffer = PostedBuffer::new(buffer);
        // SAFETY: the request keeps the buffer, or hands it to the engine, until the outcome has been taken.
        let memory = unsafe { buffer.get_mut().view().into_memory() };
        let multicast = self.multicast.take().expect("only `start` and `drop` take it");
        let op = self.comm.driver().with(|core| core.multicast(multicast, memory));
        Request::new(&self.comm, buffer, Progress::Pending(op, crate::request::finish_send))
    }
}

impl Drop for Announced {
    fn drop(&mut self) {
        if let Some(multicast) = self.multicast.take() {
            self.comm.driver().hand_over(|core| core.withdraw_multicast(multicast));
        }
    }
}
