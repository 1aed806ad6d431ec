//! The engine with its rails: opening gates, and polling.

use std::os::fd::BorrowedFd;

use polyrail_link::{Link, Nap, Result, Settings, ShrinkingSlab};
use polyrail_strategy::{Clock, Dispatch, Gates, Route, Strategies};

use crate::Context;
use crate::bulk::Owner;
use crate::op::Role;
use crate::peer::{ENVELOPE_COST, Peers};
use crate::relay::Relays;
use crate::shutdown::Phase;
use crate::state::{Chore, Letter, State};
use crate::task::Running;
use crate::wire::EAGER_HEADER;

const MIN_BUDGET: usize = 16 << 10;
/// No peer gets more than this fraction of the memory for unexpected messages.
const MIN_SHARES: usize = 8;
const SELF_EAGER_LIMIT: usize = 16 << 10;
/// The buffer for outgoing control frames is kept up to this size.
const MAX_RETAINED_FRAME_BYTES: usize = 4 << 20;

/// One rank's engine over rails of type `L`.
pub struct Core<L> {
    pub(crate) state: State,
    pub(crate) gates: Gates<L>,
    pub(crate) tasks: ShrinkingSlab<Running<L>>,
    /// `None` also while it is in use.
    pub(crate) service: Option<Box<dyn crate::Service<L>>>,
    /// Whether a task is being advanced, further up the stack.
    pub(crate) in_task: bool,
    pub(crate) scratch: Vec<u8>,
    pub(crate) eager_limit: Option<usize>,
    pub(crate) synchronous: bool,
    pub(crate) direct: bool,
    pub(crate) dry_run: bool,
    pub(crate) funnelled: bool,
    /// Whether a poll is under way. When funnelled, nothing else touches the rails.
    pub(crate) polling: bool,
    /// Whether the last poll left the bulk alone, to return sooner.
    skipped_bulk: bool,
}

impl<L: Link> Core<L> {
    /// The engine of `rank` among `size`.
    pub fn new(
        rank: usize,
        size: usize,
        rails: Vec<L>,
        strategy: Strategies,
        settings: &Settings,
        clock: Clock,
    ) -> Self {
        let budget = (settings.unexpected_limit.0 / size.max(MIN_SHARES)).max(MIN_BUDGET);
        Self {
            state: State::new(rank, Peers::new(size, budget), Relays::new(settings.unexpected_limit.0 / 2)),
            gates: Gates::new(size, rails, strategy, clock, settings.funnel),
            tasks: ShrinkingSlab::default(),
            service: None,
            in_task: false,
            scratch: Vec::new(),
            eager_limit: settings.eager_limit.map(|limit| limit.0),
            synchronous: settings.synchronous,
            direct: settings.direct,
            dry_run: settings.fake_size.is_some(),
            funnelled: settings.funnel,
            polling: false,
            skipped_bulk: false,
        }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.state.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.state.peers.size()
    }

    /// The number of ranks that this one holds state for.
    pub fn known_peers(&self) -> usize {
        self.state.peers.known().count()
    }

    /// The largest message that goes to `peer` before its receive is posted, while there is credit.
    pub fn eager_limit(&mut self, peer: usize) -> Option<usize> {
        self.connect(peer);
        self.state.peers.get(peer).eager_below.checked_sub(1)
    }

    /// Opens the gate to `rank`. `None` if it is this rank or has gone.
    #[inline]
    pub(crate) fn connect(&mut self, rank: usize) -> Option<Route> {
        self.state.peers.get(rank).route.or_else(|| self.open_gate(rank))
    }

    #[inline(always)]
    fn is_connected(&mut self, rank: usize) -> bool {
        self.state.peers.get(rank).route.is_some() || self.open_gate(rank).is_some()
    }

    #[cold]
    fn open_gate(&mut self, rank: usize) -> Option<Route> {
        if self.state.peers.get(rank).lost || self.state.phase == Phase::Down {
            return None;
        }
        let route = if rank == self.state.rank { None } else { self.gates.connect(rank) };
        let observed = self.state.observation.is_some();
        let header = EAGER_HEADER + if observed { crate::observe::STAMP_ROOM } else { 0 };
        let (preferred, possible) = match route {
            Some(Route { profile, .. }) => (profile.eager_limit, profile.max_frame - header),
            None if rank == self.state.rank => (SELF_EAGER_LIMIT, usize::MAX),
            None => {
                self.state.lose(rank, "no rail of POLYRAIL_TRANSPORT reaches it");
                return None;
            }
        };
        let limit =
            self.eager_limit.unwrap_or(preferred).min(possible).min(self.state.peers.budget / 2 - ENVELOPE_COST);
        let open = self.state.phase == Phase::Open;
        let peer = self.state.peers.get(rank);
        polyrail_link::log!(
            DEBUG,
            peer = rank,
            rail = route.map(|route| route.rail),
            eager_limit = limit,
            "opened a gate"
        );
        peer.route = route;
        peer.traffic.rail = route.map(|route| route.rail);
        peer.eager_below = if open && !self.synchronous && !peer.is_gone() { limit + 1 } else { 0 };
        self.state.update_fast_path(rank);
        route
    }

    /// Opens the gate to `rank`, and checks that both ends can still start an operation.
    pub(crate) fn reach(&mut self, context: Context, rank: usize) -> Result<()> {
        self.state.check_open_for(context)?;
        self.connect(rank);
        let peer = self.state.peers.get(rank);
        if peer.is_gone() {
            return Err(peer.absence(rank));
        }
        self.state.find_missing_cause(context, rank).map_or(Ok(()), Err)
    }

    /// Whether the rails may be called now.
    #[inline]
    pub(crate) fn may_touch_rails(&self) -> bool {
        self.polling || !self.funnelled
    }

    /// Does a bounded amount of work. Returns whether anything moved.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        let pending = self.state.pending;
        let mut moved = self.gates.poll(&mut self.state);
        if self.state.unsettled || !self.state.streaming.is_empty() || !self.state.timeouts.is_empty() {
            moved |= self.follow_up(self.state.pending < pending);
        }
        if moved {
            self.state.changed();
        }
        moved
    }

    #[inline(never)]
    fn follow_up(&mut self, completed: bool) -> bool {
        self.polling = true;
        let mut moved = (!self.state.timeouts.is_empty() && self.expire_timeouts()) || self.state.unsettled;
        self.settle();
        // Whoever waits for what has just completed should not wait for a chunk as well.
        self.skipped_bulk = completed && !self.skipped_bulk;
        if !self.skipped_bulk {
            moved |= self.gates.flush();
            moved |= self.pump();
            self.settle();
        }
        self.polling = false;
        self.gates.flush() || moved
    }

    /// Carries out what the state has asked of the rails and the tasks.
    #[inline(always)]
    pub(crate) fn settle(&mut self) {
        if self.state.unsettled && self.may_touch_rails() {
            self.settle_all();
        }
    }

    #[inline(never)]
    fn settle_all(&mut self) {
        while std::mem::take(&mut self.state.unsettled) {
            while let Some(chore) = self.state.chores.pop_front() {
                match chore {
                    Chore::Divide(id) => self.divide(id),
                    Chore::Grant { peer, secret, lease } => self.grant(peer, secret, lease),

                    Chore::Revoke { rail, exposure } => self.gates.rail(rail).revoke(exposure),
                    Chore::EndRegion(id) => self.state.end_region(id),
                    Chore::JoinMulticast(receive, announcement) => self.join_multicast(receive, announcement),
                    Chore::TellRoot(name, note) => self.tell_root(name, note),
                    Chore::Disconnect(peer) => self.disconnect_peer(peer),
                }
            }
            self.run_service();
            self.send_letters();
            self.run_tasks();
        }
    }

    #[inline(always)]
    fn send_letters(&mut self) {
        // Losing an unreachable peer may write more meanwhile.
        let (mut sent, mut offset) = (0, 0);
        while let Some(&Letter { peer, place, len }) = self.state.letters.get(sent) {
            if self.is_connected(peer) {
                self.state.peers.get(peer).traffic.control += 1;
                self.gates.send(
                    peer,
                    Dispatch { place, may_linger: true },
                    &self.state.enclosures[offset..][..len],
                    &[],
                );
            }
            (sent, offset) = (sent + 1, offset + len);
        }
        self.state.letters.clear();
        self.state.enclosures.clear();
        if self.state.enclosures.capacity() > MAX_RETAINED_FRAME_BYTES {
            self.state.enclosures = Vec::new();
        }
    }

    /// Hands the rails what lingers at the gates.
    #[inline]
    pub fn flush(&mut self) {
        if !self.funnelled && self.gates.flush() {
            self.state.changed();
        }
    }

    /// Whether so many offers wait here that their acknowledgements should share packets.
    #[inline]
    pub fn has_offer_backlog(&self) -> bool {
        const MIN_OFFER_COUNT: usize = 256;
        self.state.offers.len() >= MIN_OFFER_COUNT
    }

    /// Prepares the rails for a sleep on [`descriptors`](Self::descriptors).
    pub fn arm(&mut self) -> Nap {
        if self.poll() || self.gates.flush() {
            self.state.changed();
            return Nap::Busy;
        }
        self.flush_observer();
        self.state.release_excess_memory();
        self.prepare_service_for_sleep().min(self.gates.arm()).min(self.get_timeout_nap())
    }

    /// Whether an idle poll makes no system call.
    pub fn polls_are_free(&self) -> bool {
        self.gates.polls_are_free()
    }

    /// What a sleeper waits on.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.gates.descriptors()
    }

    /// Whether no operation, here or at a peer, can be waiting for this rank to poll.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        let state = &self.state;
        state.pending == 0
            && self.gates.is_drained()
            && !state.unsettled
            && state.due.is_empty()
            && state.watchers.is_empty()
            && state.regions.is_empty()
            && state.leases.is_empty()
    }

    /// Whether every operation but the standing receives has ended, and everything sent is with a rail.
    pub fn is_idle(&self) -> bool {
        self.state.pending == self.state.standing && self.gates.is_drained() && !self.state.desk.busy
    }

    /// Whether a message is arriving for a standing receive, so that others may be waiting behind it.
    pub fn is_serving(&self) -> bool {
        let state = &self.state;
        let is_standing = |owner| matches!(owner, Owner::Op(op) if state.ops[op as usize].role == Role::Standing);
        state.standing > 0 && state.moves.iter().any(|(_, moving)| is_standing(moving.owner))
    }
}
