//! What the engine knows of one peer that it has dealt with.

use std::collections::{BinaryHeap, VecDeque};

use polyrail_link::{Error, ErrorKind};
use polyrail_strategy::Route;

use crate::bulk::Stream;
use crate::relay::RELAY;
use crate::{Context, Outgoing};

/// What an eager message costs in credit beyond its payload: about the memory of its envelope at the receiver.
pub(crate) const ENVELOPE_COST: usize = 160;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Present,
    /// It is shutting down: it sends no more messages, but its posted receives still match.
    Closing,
    Left,
    Failed(String),
}

pub(crate) struct Peer {
    /// Messages shorter than this may go eagerly. 0 until the gate is open, and once the peer is gone.
    pub(crate) eager_below: usize,
    /// The eager data that the peer still has room for.
    pub(crate) credit: usize,
    /// Credit that its messages no longer use, and that it has not been given back.
    pub(crate) owed: usize,
    pub(crate) traffic: crate::observe::Traffic,
    /// The cost of its eager messages that wait here.
    pub(crate) stored: usize,
    /// The cost of our offers that it has not matched.
    pub(crate) offered: usize,
    /// Whether the gate is open and messages may still come. Never while an observer must see each operation.
    pub(crate) may_send: bool,
    pub(crate) presence: Presence,
    /// Whether the rails have given up on it, be it after a failure or after it left.
    pub(crate) lost: bool,
    pub(crate) route: Option<Route>,
    /// The bulk moves under way with it.
    pub(crate) moves: usize,
    pub(crate) streams: BinaryHeap<Stream>,
    /// Whether its `Closed` is unanswered.
    pub(crate) awaits_farewell: bool,
    /// Whether it has answered our `Closed`.
    pub(crate) said_farewell: bool,
    /// The moves that were offered to it only for lack of credit, oldest first, each with the serial of its offer.
    pub(crate) awaiting_credit: VecDeque<(u32, u64)>,
    /// The communicators that are open here, and that it has said that it does not have.
    pub(crate) missing_communicators: usize,
    /// Once it is lost, the moves whose memory it may still access, and the rails that have yet to rule that out.
    pub(crate) exposed_moves: Vec<u32>,
    pub(crate) pending_disconnects: usize,
}

impl Peer {
    pub(crate) fn new(budget: usize) -> Self {
        Self {
            eager_below: 0,
            credit: budget,
            owed: 0,
            traffic: Default::default(),
            stored: 0,
            offered: 0,
            may_send: false,
            presence: Presence::Present,
            lost: false,
            route: None,
            moves: 0,
            streams: BinaryHeap::new(),
            awaits_farewell: false,
            said_farewell: false,
            awaiting_credit: VecDeque::new(),
            missing_communicators: 0,
            exposed_moves: Vec::new(),
            pending_disconnects: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn takes_eagerly(&self, to: &Outgoing, len: usize) -> bool {
        !to.synchronous && len < self.eager_below && len + ENVELOPE_COST <= self.credit
    }

    /// Adds the credit of a payload of `len` bytes to what it is owed, and returns the total.
    #[inline(always)]
    pub(crate) fn add_owed_credit(&mut self, len: usize) -> usize {
        self.owed += len + ENVELOPE_COST;
        self.owed
    }

    pub(crate) fn is_gone(&self) -> bool {
        matches!(self.presence, Presence::Left | Presence::Failed(_))
    }

    /// Whether a message may still come from it. One that is closing still plays its part in a multicast.
    pub(crate) fn may_send_in(&self, context: Context) -> bool {
        self.presence == Presence::Present || (self.presence == Presence::Closing && context == RELAY)
    }

    /// Why `rank`, which this is, will not do its part.
    pub(crate) fn absence(&self, rank: usize) -> Error {
        match &self.presence {
            Presence::Failed(cause) => ErrorKind::PeerFailed { rank, cause: cause.clone() }.into(),
            _ => ErrorKind::PeerLeft { rank }.into(),
        }
    }

    /// What an unmatched offer of `len` bytes counts against the budget that `try_start` respects.
    pub(crate) fn offer_cost(&self, len: usize) -> usize {
        len.min(self.eager_below) + ENVELOPE_COST
    }
}

/// The peers, each made when it is first needed.
pub(crate) struct Peers {
    table: Vec<Option<Box<Peer>>>,
    /// The credit that each starts with.
    pub(crate) budget: usize,
    /// The peers that are no longer `Present`.
    pub(crate) absent_count: usize,
}

impl Peers {
    pub(crate) fn new(size: usize, budget: usize) -> Self {
        Self { table: (0..size).map(|_| None).collect(), budget, absent_count: 0 }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.table.len()
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, rank: usize) -> &mut Peer {
        #[cold]
        fn meet(budget: usize) -> Box<Peer> {
            Box::new(Peer::new(budget))
        }
        self.table[rank].get_or_insert_with(|| meet(self.budget))
    }

    #[inline(always)]
    pub(crate) fn met(&mut self, rank: usize) -> Option<&mut Peer> {
        self.table.get_mut(rank)?.as_deref_mut()
    }

    pub(crate) fn known(&self) -> impl Iterator<Item = (usize, &Peer)> {
        self.table.iter().enumerate().filter_map(|(rank, peer)| Some((rank, peer.as_deref()?)))
    }
}
