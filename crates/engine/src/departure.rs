//! Peers that shut down or fail, and the operations that depended on them.

use polyrail_link::{Error, Link, Token};

use crate::Core;
use crate::bulk::Step;
use crate::op::{Op, Stage};
use crate::peer::Presence;
use crate::relay::RELAY;
use crate::shutdown::Phase;
use crate::state::{Chore, State};
use crate::wire::Control;

/// Marks the token of a disconnection, whose other bits are the peer's rank. Any other token is the id of a move.
const DISCONNECT_TOKEN: u64 = 1 << 63;

pub(crate) fn get_disconnected_rank(token: Token) -> Option<usize> {
    token.0.checked_sub(DISCONNECT_TOKEN).map(|rank| rank as usize)
}

impl<L: Link> Core<L> {
    /// The error that an operation with `peer` would get, if it has failed or shut down.
    pub fn absence(&mut self, peer: usize) -> Option<Error> {
        self.connect(peer);
        Some(self.state.peers.get(peer))
            .filter(|known| known.presence != Presence::Present)
            .map(|known| known.absence(peer))
    }

    /// Tells the rails to give up on a lost peer. They may take a while to prove that it has left this rank's memory.
    pub(crate) fn disconnect_peer(&mut self, rank: usize) {
        let rail_count = self.gates.disconnect(rank, Token(DISCONNECT_TOKEN | rank as u64));
        self.state.peers.get(rank).pending_disconnects = rail_count + 1;
        self.state.handle_access_ended(rank);
    }
}

impl State {
    /// The posted receives that `chosen` picks, oldest first.
    pub(crate) fn posted_where(&self, chosen: impl Fn(&Op) -> bool) -> Vec<u32> {
        let ops = self.ops.iter().take_while(|_| self.pending > 0);
        let mut found: Vec<u32> =
            ops.filter(|(_, op)| op.stage == Stage::Posted && chosen(op)).map(|(id, _)| id).collect();
        found.sort_unstable_by_key(|&id| self.ops[id as usize].order);
        found
    }

    pub(crate) fn withdraw_all(&mut self, error: &Error, chosen: impl Fn(&Op) -> bool) {
        for id in self.posted_where(chosen) {
            self.withdraw(id, error.clone());
        }
    }

    /// Fails the moves with `rank` that `chosen` picks.
    fn fail_moves(&mut self, rank: usize, chosen: impl Fn(Step) -> bool) {
        let error = self.peers.get(rank).absence(rank);
        let moves = self.moves.iter().filter(|(_, moving)| moving.peer == rank && chosen(moving.step));
        for id in moves.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            self.fail_move(id, error.clone());
        }
    }

    /// `rank` will send no more messages.
    fn fall_silent(&mut self, rank: usize, presence: Presence) {
        self.peers.absent_count += usize::from(self.peers.get(rank).presence == Presence::Present);
        let peer = self.peers.get(rank);
        (peer.presence, peer.may_send) = (presence, false);
        if peer.is_gone() {
            peer.eager_below = 0;
        }
        let (error, still_relays) = (peer.absence(rank), peer.may_send_in(RELAY));
        self.withdraw_all(&error, |op| {
            op.pattern.peer() == Some(rank) && !(still_relays && op.pattern.context == RELAY)
        });
        if self.peers.get(rank).is_gone() {
            self.fail_questions(&error, |peer| peer == rank);
        }
        self.fail_unmatchable_receives();
        self.probe_waiters.wake_all(&mut self.wakers);
        self.changed();
    }

    pub(crate) fn peer_is_closing(&mut self, rank: usize) {
        if self.peers.get(rank).presence == Presence::Present {
            self.fall_silent(rank, Presence::Closing);
        }
    }

    /// `rank` has ended all its operations. Its last chunks may still be on their way.
    pub(crate) fn peer_has_closed(&mut self, rank: usize) {
        polyrail_link::log!(DEBUG, peer = rank, "a peer has left");
        self.fall_silent(rank, Presence::Left);
        self.fail_moves(rank, |step| matches!(step, Step::Offered { .. } | Step::Attaching));
        self.drop_lessee(rank);
        self.drop_leases_from(rank);
        self.peers.get(rank).awaits_farewell = self.phase < Phase::Closed;
        self.say_farewell_if_due(rank);
    }

    pub(crate) fn say_farewell_if_due(&mut self, rank: usize) {
        let peer = self.peers.get(rank);
        if peer.moves == 0 && std::mem::take(&mut peer.awaits_farewell) {
            self.tell(rank, Control::Farewell);
        }
    }

    /// Nothing more comes from `rank`, and nothing reaches it.
    #[cold]
    pub(crate) fn lose(&mut self, rank: usize, cause: &str) {
        let peer = self.peers.get(rank);
        if std::mem::replace(&mut peer.lost, true) {
            return;
        }
        (peer.route, peer.awaits_farewell, peer.awaiting_credit) = (None, false, Default::default());
        let (streams, left) = (std::mem::take(&mut peer.streams), peer.presence == Presence::Left);
        self.add_chore(Chore::Disconnect(rank));
        self.hold_exposed_moves(rank);
        self.streaming.retain(|&other| other != rank);
        if !left {
            // Later, peers exit without a close message, or fail as a consequence of this rank's failure.
            if self.phase < Phase::Closed {
                polyrail_link::failure::report_peer_failure(rank, cause);
            }
            self.fall_silent(rank, Presence::Failed(cause.into()));
            self.report_failure(rank);
        }
        self.fail_moves(rank, |_| true);
        streams.into_iter().for_each(|stream| self.let_go(stream.id));
        self.drop_leases_from(rank);
    }

    /// Keeps the memory that `rank` has tickets for from being handed back, until [`Self::handle_access_ended`].
    fn hold_exposed_moves(&mut self, rank: usize) {
        let exposed = self.moves.iter().filter(|(_, moving)| moving.peer == rank && moving.exposure.is_some());
        let exposed: Vec<u32> = exposed.map(|(id, _)| id as u32).collect();
        exposed.iter().for_each(|&id| self.hold(id));
        self.peers.get(rank).exposed_moves = exposed;
    }

    /// One more rail has proved that the lost peer `rank` cannot access this rank's memory.
    pub(crate) fn handle_access_ended(&mut self, rank: usize) {
        let peer = self.peers.get(rank);
        peer.pending_disconnects -= 1;
        if peer.pending_disconnects == 0 {
            std::mem::take(&mut peer.exposed_moves).into_iter().for_each(|id| self.let_go(id));
            self.drop_lessee(rank);
        }
    }
}
