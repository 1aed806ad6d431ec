//! The ledger, and the lives of its handles.

use std::collections::VecDeque;

use polyrail_link::{Error, ErrorKind, ReleaseExcess, Result, Settings, ShrinkingSlab};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::deadlock::DeadlockDetector;
use crate::history::{DroppedHandles, History};
use crate::record::{Lock, Record};
use crate::space::{Space, SpaceSettings};
use crate::throttle::Throttle;
use crate::ticket::Ticket;
use crate::{HandleId, SpaceId, Step, StepId, TicketId};

/// What the ledger's owner must act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The step has its handles, or the memory that it waited for. An unordered receive is also ready at once.
    Ready(StepId),
    /// Every step of the ticket has finished.
    Completed(TicketId),
    /// Nothing uses the retired handle any more, so it can be [removed](Ledger::remove).
    Drained(HandleId),
}

/// One rank's handles, and the steps that wait for them. Ranks are those of each handle's communicator.
pub struct Ledger {
    pub(crate) records: ShrinkingSlab<Record>,
    pub(crate) steps: ShrinkingSlab<Step>,
    pub(crate) tickets: ShrinkingSlab<Ticket>,
    pub(crate) spaces: Slab<Space>,
    pub(crate) communicators: FxHashMap<u64, SpaceId>,
    /// By communicator, the changed settings of the spaces that have no users at present.
    pub(crate) retained_settings: FxHashMap<u64, SpaceSettings>,
    /// The confirmations that follow the headers of each send.
    pub(crate) deferred_confirmations: FxHashMap<StepId, Vec<StepId>>,
    dropped_handles: DroppedHandles,
    pub(crate) detector: DeadlockDetector,
    pub(crate) events: VecDeque<Event>,
    /// The handles whose open sends could leave, but wait a moment for more recipients.
    pub(crate) lingering: VecDeque<HandleId>,
    pub(crate) throttle: Throttle,
    /// The program's task that causes the steps made from now on.
    pub current_task: Option<u64>,
    /// The sends that the cache has made needless, on all communicators.
    pub cache_hits: u64,
    /// Counts submissions.
    pub(crate) serial: u64,
    /// Counts steps.
    pub(crate) sequence: u64,
    pub(crate) transfers: usize,
    /// The failure that a space still kept when it was forgotten.
    pub(crate) orphaned: Option<Error>,
    pub(crate) cache: bool,
    pub(crate) cooperative: bool,
    pub(crate) priorities: bool,
}

impl Ledger {
    /// A ledger without handles.
    pub fn new(settings: &Settings) -> Self {
        Self {
            records: ShrinkingSlab::default(),
            steps: ShrinkingSlab::default(),
            tickets: ShrinkingSlab::default(),
            spaces: Slab::new(),
            communicators: FxHashMap::default(),
            retained_settings: FxHashMap::default(),
            deferred_confirmations: FxHashMap::default(),
            dropped_handles: DroppedHandles::default(),
            detector: DeadlockDetector::default(),
            events: VecDeque::new(),
            lingering: VecDeque::new(),
            throttle: Throttle::new(settings.copy_limit.map(|limit| limit.0)),
            serial: 0,
            sequence: 0,
            current_task: None,
            cache_hits: 0,
            transfers: 0,
            orphaned: None,
            cache: settings.cache,
            cooperative: settings.cooperative_sends,
            priorities: settings.priorities,
        }
    }

    /// The oldest event.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Shrinks the queue of events after a burst. Returns the present capacities for handles, steps and tickets, below
    /// which all their numbers lie.
    #[inline]
    pub fn release_memory(&mut self) -> [usize; 3] {
        self.events.release_excess();
        [self.records.capacity(), self.steps.capacity(), self.tickets.capacity()]
    }

    /// Whether there may be events, now or once room is made or lingering sends are closed.
    #[inline]
    pub fn is_astir(&self) -> bool {
        !self.events.is_empty() || self.has_lingering() || self.is_short_of_room()
    }

    /// Whether any send or receive has not finished.
    #[inline]
    pub fn has_transfers(&self) -> bool {
        self.transfers > 0
    }

    /// Switches the merging of sends on or off.
    pub fn set_cooperative(&mut self, cooperative: bool) {
        self.cooperative = cooperative;
    }

    #[inline]
    pub(crate) fn record(&mut self, handle: HandleId) -> &mut Record {
        &mut self.records[handle.0 as usize]
    }

    /// The rank that owns a handle after all that has been submitted.
    pub fn owner(&self, handle: HandleId) -> usize {
        self.records[handle.0 as usize].owner
    }

    /// A new handle of `size` bytes, or 0 if that varies. It waits for a retired one with its tag to drain.
    pub fn register(
        &mut self,
        space: SpaceId,
        tag: u64,
        owner: usize,
        size: usize,
        reducible: bool,
    ) -> Result<HandleId> {
        self.check_rank(space, owner)?;
        let former = self.space(space).handles.get(&tag).copied();
        if former.is_some_and(|former| !self.record(former).retired) {
            return Err(Error::invalid("another handle of this communicator has that tag"));
        }
        let communicator = self.space(space).communicator;
        let history = History::new(self.dropped_handles.may_contain(communicator, tag));
        let is_heir = former.is_some();
        let record = Record { space, tag, owner, size, reducible, history, is_heir, ..Record::default() };
        let handle = HandleId(self.records.insert(record) as u32);
        if let Some(former) = former {
            self.record(former).heir = Some(handle);
            self.record(handle).last_unposted_send = self.record(former).last_unposted_send;
            self.record(handle).turns.try_take(Lock::Exclusive);
        }
        self.space(space).handles.insert(tag, handle);
        self.space(space).users += 1;
        Ok(handle)
    }

    /// Says that nothing more will be submitted on a handle.
    pub fn retire(&mut self, handle: HandleId) {
        self.flush(handle);
        self.close_send(handle);
        let record = &mut self.records[handle.0 as usize];
        record.retired = true;
        if record.history.has_shared_writes(record.owner) {
            self.dropped_handles.insert(self.spaces[record.space.0 as usize].communicator, record.tag);
        }
        self.report_if_drained(handle);
    }

    #[inline]
    pub(crate) fn report_if_drained(&mut self, handle: HandleId) {
        if self.record(handle).is_drained() {
            self.events.push_back(Event::Drained(handle));
        }
    }

    /// Forgets a handle that has drained.
    pub fn remove(&mut self, handle: HandleId) {
        self.refund(handle);
        let record = self.records.remove(handle.0 as usize);
        match record.heir {
            Some(heir) => {
                self.record(heir).is_heir = false;
                self.release(heir);
            }
            None => {
                let handles = &mut self.space(record.space).handles;
                handles.remove(&record.tag);
                handles.release_excess();
            }
        }
        self.leave(record.space);
    }

    #[inline]
    pub(crate) fn check_rank(&mut self, space: SpaceId, rank: usize) -> Result<()> {
        let size = self.space(space).size;
        if rank < size { Ok(()) } else { Err(ErrorKind::BadRank { rank, size }.into()) }
    }
}
