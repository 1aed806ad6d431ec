//! The engine without its rails: what a rail's poll may change, and how operations end.

use std::collections::VecDeque;
use std::task::Waker;

use polyrail_link::{Error, ErrorKind, ReleaseExcess, Result, ShrinkingSlab};
use polyrail_strategy::Place;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::bulk::Move;
use crate::communicator::Communicators;
use crate::matching::{PostedReceives, Unexpected};
use crate::observe::{Observation, Probes, Totals};
use crate::one_sided::{Leases, Regions};
use crate::op::{CompletionQueue, Notify, Op, Ops, Role, Stage};
use crate::peer::{Peers, Presence};
use crate::probe_waiters::ProbeWaiters;
use crate::relay::{Announcement, Name, Note, RELAY, Relays};
use crate::shutdown::Phase;
use crate::timeouts::Timeouts;
use crate::wakers::DeferredWakers;
use crate::wire::Control;
use crate::{Callback, Context, Memory, OpId, Outcome, Pattern};

/// A frame that waits for the rails to be free.
pub(crate) struct Letter {
    pub(crate) peer: usize,
    pub(crate) place: Place,
    /// Its bytes are the next of `State::enclosures`.
    pub(crate) len: usize,
}

/// What the rails must be asked to do, once they are not being polled.
pub(crate) enum Chore {
    /// Decide who moves which part of this move.
    Divide(u32),
    /// Answer a request for a lease.
    Grant {
        peer: usize,
        secret: u64,
        lease: u32,
    },
    Revoke {
        rail: usize,
        exposure: u64,
    },
    EndRegion(u32),
    /// Fetch the multicast that this receive has matched.
    JoinMulticast(u32, Announcement),
    TellRoot(Name, Note),
    Disconnect(usize),
}

pub(crate) struct State {
    pub(crate) rank: usize,
    pub(crate) phase: Phase,
    /// Whether this is the copy in a forked child, which is `Down`.
    pub(crate) is_forked: bool,
    pub(crate) peers: Peers,
    pub(crate) ops: Ops,
    /// The operations that have not ended, and how many of them are standing receives.
    pub(crate) pending: usize,
    pub(crate) standing: usize,
    /// Counts postings, arrivals and offers.
    pub(crate) serial: u64,
    pub(crate) failures: u64,

    pub(crate) posted: PostedReceives,
    pub(crate) unexpected: Unexpected,
    /// The unexpected offers, by their sender and its serial, for retraction.
    pub(crate) offers: FxHashMap<(usize, u64), u32>,
    /// The claimed messages whose sends have been cancelled since, with the reason.
    pub(crate) cancelled_claims: FxHashMap<u32, Error>,
    /// For each given-back receive that is still arriving, the receive that has matched its message since.
    pub(crate) heirs: FxHashMap<u32, u32>,
    pub(crate) probe_waiters: ProbeWaiters,
    pub(crate) communicators: Communicators,
    pub(crate) timeouts: Timeouts,

    pub(crate) moves: ShrinkingSlab<Move>,
    /// The peers that have streams.
    pub(crate) streaming: VecDeque<usize>,
    pub(crate) regions: Regions,
    pub(crate) leases: Leases,
    pub(crate) relays: Relays,
    /// Whether the rails closed without proving that access had ended.
    pub(crate) retained: bool,

    pub(crate) letters: Vec<Letter>,
    pub(crate) enclosures: Vec<u8>,
    pub(crate) chores: VecDeque<Chore>,
    pub(crate) runnable: VecDeque<u32>,
    /// Whether any of the four above may hold something.
    pub(crate) unsettled: bool,

    pub(crate) desk: crate::service::Desk,
    pub(crate) queues: Slab<CompletionQueue>,
    pub(crate) due: VecDeque<(Callback, Outcome)>,
    pub(crate) wakers: DeferredWakers,
    /// Woken by any change.
    pub(crate) watchers: Vec<Waker>,
    /// What never matched, for the error of shutdown.
    pub(crate) unmatched: crate::shutdown::Unmatched,

    pub(crate) observation: Option<Box<Observation>>,
    pub(crate) totals: Totals,
    pub(crate) probes: Probes,
}

impl State {
    pub(crate) fn new(rank: usize, peers: Peers, relays: Relays) -> Self {
        Self {
            rank,
            phase: Phase::Open,
            is_forked: false,
            peers,
            ops: Ops::default(),
            pending: 0,
            standing: 0,
            serial: 0,
            failures: 0,
            posted: PostedReceives::default(),
            unexpected: Unexpected::default(),
            offers: FxHashMap::default(),
            cancelled_claims: FxHashMap::default(),
            heirs: FxHashMap::default(),
            probe_waiters: ProbeWaiters::default(),
            communicators: Communicators::default(),
            timeouts: Timeouts::default(),
            moves: ShrinkingSlab::default(),
            streaming: VecDeque::new(),
            regions: Regions::default(),
            leases: Leases::default(),
            relays,
            retained: false,
            letters: Vec::new(),
            enclosures: Vec::new(),
            chores: VecDeque::new(),
            runnable: VecDeque::new(),
            unsettled: false,
            desk: Default::default(),
            queues: Slab::new(),
            due: VecDeque::new(),
            wakers: DeferredWakers::default(),
            watchers: Vec::new(),
            unmatched: Default::default(),
            observation: None,
            totals: Totals::default(),
            probes: Probes::default(),
        }
    }

    #[inline]
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    #[inline(always)]
    pub(crate) fn admit(&mut self, role: Role, pattern: Pattern, memory: Memory) -> (u32, &mut Op) {
        let memory = memory.in_registers();
        self.pending += 1;
        if role == Role::Standing {
            self.standing += 1;
        }
        self.ops.insert(role, pattern, memory)
    }

    /// An operation without a peer or memory.
    pub(crate) fn admit_local(&mut self, role: Role) -> u32 {
        self.admit(role, Pattern::NONE, Memory::default()).0
    }

    /// An operation that fails as it is posted, with an error that names it.
    #[cold]
    pub(crate) fn reject(&mut self, error: Error) -> OpId {
        let id = self.admit_local(Role::Task);
        self.fail(id, error);
        OpId(id)
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.phase == Phase::Open { Ok(()) } else { Err(self.describe_closure()) }
    }

    /// The error of an operation that this rank does not carry out, since it is not open.
    #[cold]
    pub(crate) fn describe_closure(&self) -> Error {
        if self.is_forked {
            Error::invalid(format!("this process is a forked child of rank {}, and cannot use its job", self.rank))
        } else {
            ErrorKind::ShutDown.into()
        }
    }

    /// Lets operations with `rank` skip all checks, unless one of the checks could fail or must be observed.
    pub(crate) fn update_fast_path(&mut self, rank: usize) {
        let (is_usable, is_own) = (self.phase == Phase::Open && self.observation.is_none(), rank == self.rank);
        let peer = self.peers.get(rank);
        let is_connected = peer.route.is_some() || is_own;
        peer.may_send =
            is_usable && is_connected && peer.presence == Presence::Present && peer.missing_communicators == 0;
    }

    /// Frees the memory that a burst has left in the tables which do not shrink by themselves.
    pub(crate) fn release_excess_memory(&mut self) {
        self.posted.release_excess(&self.ops);
        self.letters.release_excess();
        self.chores.release_excess();
        self.runnable.release_excess();
        self.due.release_excess();
        self.heirs.release_excess();
    }

    /// A rank that is closing still plays its part in a multicast.
    #[inline]
    pub(crate) fn check_open_for(&self, context: Context) -> Result<()> {
        if self.phase == Phase::Closing && context == RELAY { Ok(()) } else { self.check_open() }
    }

    /// Ends an operation that lent its memory to others, which have all ended.
    pub(crate) fn end_composite(&mut self, id: u32, result: Result<()>) {
        if let Some(error) = result.err().or_else(|| self.retained.then(|| ErrorKind::ShutDown.into())) {
            self.set_error(id, error);
        }
        if self.retained {
            std::mem::forget(std::mem::take(&mut self.ops[id as usize].memory));
        }
        self.end(id, if self.retained { Stage::Retained } else { Stage::Done });
    }

    /// Ends an operation that no rail and no queue refers to.
    #[inline(always)]
    pub(crate) fn finish(&mut self, id: u32) {
        self.end(id, Stage::Done);
    }

    #[cold]
    pub(crate) fn fail(&mut self, id: u32, error: Error) {
        self.set_error(id, error);
        self.finish(id);
    }

    pub(crate) fn set_error(&mut self, id: u32, mut error: Error) {
        let op = &mut self.ops[id as usize];
        if let (None, Some(peer)) = (error.peer(), op.pattern.peer()) {
            error = error.with_peer(peer);
        }
        let error = match op.describe() {
            Some(operation) => error.during(operation),
            None => error,
        };
        if self.phase != Phase::Open
            && op.role != Role::Standing
            && op.stage != Stage::Waiting
            && op.pattern.context != RELAY
        {
            self.unmatched.note(|| error.to_string());
        }
        op.error = Some(error);
        self.failures += 1;
    }

    #[inline(always)]
    pub(crate) fn end(&mut self, id: u32, stage: Stage) {
        let op = &mut self.ops[id as usize];
        op.stage = stage;
        self.pending -= 1;
        if op.role == Role::Standing {
            self.standing -= 1;
        }
        match op.notify {
            Notify::Nobody => {}
            Notify::Queue(..) | Notify::Callback(_) if self.observation.is_none() => self.notify_program(id),
            _ => self.notify(id),
        }
        self.changed();
    }

    #[inline(never)]
    pub(crate) fn clear_notify(&mut self, id: u32) {
        if let Notify::Waker(replaced) = std::mem::take(&mut self.ops[id as usize].notify) {
            self.wakers.discard(replaced);
        }
    }

    /// The two kinds that every message of a program may ask for, in a frame that saves few registers.
    #[inline(never)]
    fn notify_program(&mut self, id: u32) {
        let notify = &mut self.ops[id as usize].notify;
        if let Notify::Queue(queue, cookie) = *notify {
            std::mem::forget(std::mem::take(notify));
            let queue = &mut self.queues[queue.0 as usize];
            queue.cookies.push_back(cookie);
            if let Some(waker) = queue.waker.take() {
                self.wakers.push(waker);
            }
        } else if let Notify::Callback(callback) = std::mem::take(notify) {
            match self.ops.reap(id) {
                Some(envelope) => self.due.push_back((callback, Outcome::plain(envelope))),
                None => self.due.push_back((callback, self.ops.remove(id))),
            }
        }
    }

    /// Tells whoever asked that the operation has ended.
    #[inline(never)]
    pub(crate) fn notify(&mut self, id: u32) {
        if self.observation.is_some() {
            self.observe_end(id);
        }
        if matches!(self.ops[id as usize].notify, Notify::Queue(..) | Notify::Callback(_)) {
            return self.notify_program(id);
        }
        match std::mem::take(&mut self.ops[id as usize].notify) {
            Notify::Nobody | Notify::Observer | Notify::Queue(..) | Notify::Callback(_) => {}
            Notify::Waker(waker) => self.wakers.push(waker),

            Notify::Dropped(release) => {
                let outcome = self.ops.remove(id);
                if let Err(error) = &outcome.result {
                    self.note_unobserved(error);
                }
                self.due.push_back((release, outcome));
            }
            Notify::Task(task) => {
                self.runnable.push_back(task);
                self.unsettled = true;
            }
            Notify::Service(cookie) => {
                self.desk.reports.push_back((OpId(id), cookie));
                self.unsettled = true;
            }
            given_back @ Notify::GivenBack(_) => {
                self.ops[id as usize].notify = given_back;
                if let Some(heir) = self.heirs.remove(&id) {
                    self.inherit(heir, id);
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn changed(&mut self) {
        if !self.watchers.is_empty() {
            self.wake_watchers();
        }
    }

    #[cold]
    fn wake_watchers(&mut self) {
        self.wakers.extend(self.watchers.drain(..));
    }

    /// Sends a control frame ahead of all messages.
    pub(crate) fn tell(&mut self, peer: usize, control: Control) {
        self.post_letter(peer, Place::First, control, &[]);
    }

    pub(crate) fn post_letter(&mut self, peer: usize, place: Place, control: Control, trailing: &[u8]) {
        control.encoded(|head| self.post_frame(peer, place, head, trailing));
    }

    #[inline]
    pub(crate) fn post_frame(&mut self, peer: usize, place: Place, head: &[u8], trailing: &[u8]) {
        self.letters.push(Letter { peer, place, len: head.len() + trailing.len() });
        self.enclosures.extend_from_slice(head);
        if !trailing.is_empty() {
            self.enclosures.extend_from_slice(trailing);
        }
        self.unsettled = true;
    }

    pub(crate) fn add_chore(&mut self, chore: Chore) {
        self.chores.push_back(chore);
        self.unsettled = true;
    }
}
