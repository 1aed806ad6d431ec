//! Communicators.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use polyrail_collectives::{Collectives, Machine, Team, Tuning};
use polyrail_engine::{Channel, CommunicatorId, Context, Envelope, Group};
use polyrail_link::{Error, ErrorKind, Result};

use crate::engine::Driver;
use crate::{Destination, Engine, RecvBuffer, SendBuffer, Source, Status};

/// A group of ranks with a space of tags of its own. Clones are the same communicator, and any thread may use one.
#[derive(Clone)]
pub struct Comm(pub(crate) Arc<Members>);

pub(crate) struct Members {
    pub(crate) engine: Engine,
    pub(crate) id: CommunicatorId,
    /// The context of the program's own messages.
    pub(crate) context: Context,
    /// The ranks that `to` and `from` name.
    pub(crate) peers: Group,
    pub(crate) rank: usize,
    pub(crate) collectives: Arc<Collectives>,
    /// Whether each handler of active messages is still wanted.
    pub(crate) handlers: Mutex<HashMap<u64, Arc<AtomicBool>>>,
}

impl Drop for Members {
    fn drop(&mut self) {
        self.engine.driver.hand_over(|core| core.release_communicator(self.id));
    }
}

/// A rank, or `None` for no rank at all, as at the edge of a grid. An operation with `None` succeeds and does nothing.
#[diagnostic::on_unimplemented(message = "a rank is a `usize` or an `Option<usize>`, not `{Self}`")]
pub trait Neighbour: Into<Option<usize>> {}

impl Neighbour for usize {}
impl Neighbour for Option<usize> {}

impl Comm {
    /// The world of a job that has just started.
    pub(crate) fn new(engine: Engine, number: u64, peers: Group, rank: usize) -> Self {
        let shares_memory = engine.transport().split('+').any(|rail| rail == "shm");
        let machine =
            Machine::new(&engine.shared.hosts, shares_memory.then(|| engine.shared.pool.clone()), engine.is_crowded());
        let collectives = Collectives::of_world(machine, Team::new(peers, None, rank), Tuning::new(engine.settings()));
        Self::open(engine, number, 0, Arc::new(collectives))
    }

    /// Opens communicator `number` in the engine. See `Core::open_communicator` for `origin`.
    pub(crate) fn open(engine: Engine, number: u64, origin: u64, collectives: Arc<Collectives>) -> Self {
        let id = engine.driver.with(|core| core.open_communicator(number, origin, collectives.team().peers().clone()));
        Self::assemble(engine, id, Context::new(number, Channel::User), collectives)
    }

    /// The same communicator, for messages of polyrail's own that must not meet the program's.
    pub(crate) fn get_internal_comm(&self) -> Self {
        let Members { engine, id, context, collectives, .. } = &*self.0;
        engine.driver.with(|core| core.retain_communicator(*id));
        Self::assemble(engine.clone(), *id, context.with(Channel::Internal), collectives.clone())
    }

    fn assemble(engine: Engine, id: CommunicatorId, context: Context, collectives: Arc<Collectives>) -> Self {
        let (peers, rank) = (collectives.team().peers().clone(), collectives.team().rank());
        Self(Arc::new(Members { engine, id, context, peers, rank, collectives, handlers: Mutex::default() }))
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks. On an inter-communicator, that of this rank's own group.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.collectives.team().size()
    }

    /// On an inter-communicator, the number of ranks in the other group, which are those that `to` and `from` name.
    #[inline]
    pub fn remote_size(&self) -> Option<usize> {
        self.0.collectives.team().remote_size()
    }

    /// This rank in the world.
    pub fn world_rank(&self) -> usize {
        self.0.collectives.team().group().member(self.rank()).expect("a rank is in its own group")
    }

    /// The world's name for each rank that `to` and `from` name. Errors name ranks that way.
    pub fn world_ranks(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.peers.members()
    }

    /// The engine under this communicator.
    #[inline]
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// Begins a send to `rank`. Without a tag it uses 0.
    #[inline]
    pub fn to(&self, rank: impl Neighbour) -> Destination<'_> {
        Destination::new(self, rank.into())
    }

    /// Begins a receive from `rank`. Without a tag it matches any.
    #[inline]
    pub fn from(&self, rank: impl Neighbour) -> Source<'_> {
        Source::new(self, rank.into().map_or(crate::receive::Sender::Nobody, crate::receive::Sender::Rank))
    }

    /// Begins a receive from any rank. The death of each rank fails one such receive.
    ///
    /// Once every other rank of the communicator has failed or shut down, a wait for such a receive or probe fails too,
    /// as soon as the process has been idle for a second. One with a [`timeout`](Source::timeout) keeps waiting, for a
    /// message from this rank itself.
    #[inline]
    pub fn from_any(&self) -> Source<'_> {
        Source::new(self, crate::receive::Sender::Any)
    }

    /// Sends and receives at once, so that ranks which exchange in a ring cannot deadlock.
    ///
    /// If it fails, no message has been consumed. If the receive fails other than by its timeout, the send is still
    /// delivered.
    ///
    /// ```
    /// polyrail::testing::ranks(3, |world| {
    ///     let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    ///     let mut theirs = [0];
    ///     world.send_recv(world.to(next), &[world.rank()], world.from(previous), &mut theirs).unwrap();
    ///     assert_eq!(theirs, [previous]);
    /// });
    /// ```
    pub fn send_recv(
        &self,
        to: Destination<'_>,
        data: impl SendBuffer,
        from: Source<'_>,
        into: impl RecvBuffer,
    ) -> Result<Status> {
        let timeout = from.timeout.into_iter().chain(to.timeout).min();
        from.check()?;
        to.check()?;
        // The send's timeout is applied here, so that it lapses if the receive fails for another reason.
        let mut to = to;
        to.timeout = None;
        self.scope(|scope| {
            let (mut received, mut sent) = (from.within(scope).start(into), to.within(scope).start(data));
            let is_timeout = |error: &Error| *error.kind() == ErrorKind::TimedOut;
            if !scope.succeeds(timeout) && received.get_error().as_ref().is_none_or(is_timeout) {
                sent.cancel_with(ErrorKind::TimedOut);
                received.cancel_with(ErrorKind::TimedOut);
                let has_timed_out = received.get_error().is_some();
                if let Err(error) = sent.wait().map_err(Error::from)
                    && !(has_timed_out && is_timeout(&error))
                {
                    received.undo();
                    return Err(error);
                }
            }
            Ok(received.wait()?.1)
        })
    }

    #[inline(always)]
    pub(crate) fn driver(&self) -> &Driver {
        &self.0.engine.driver
    }

    /// The world's name for a peer.
    #[inline(always)]
    pub(crate) fn locate(&self, rank: usize, operation: &str) -> Result<usize> {
        #[cold]
        fn bad_rank(rank: usize, size: usize, operation: &str) -> Error {
            Error::from(ErrorKind::BadRank { rank, size }).during(operation)
        }
        self.0.peers.member(rank).ok_or_else(|| bad_rank(rank, self.0.peers.size(), operation))
    }

    /// The status of a message that came from `envelope.peer`.
    #[inline(always)]
    pub(crate) fn arrival(&self, envelope: Envelope) -> Status {
        Status {
            source: self.0.peers.position(envelope.peer).unwrap_or(self.rank()),
            tag: envelope.tag,
            len: envelope.len,
        }
    }

    /// The status of what this rank did itself.
    #[inline(always)]
    pub(crate) fn own_status(&self, tag: u64, len: usize) -> Status {
        Status { source: self.rank(), tag, len }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
