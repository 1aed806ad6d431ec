//! Everything on its way to one peer.

use std::time::Duration;

use polyrail_link::{Link, Profile};
use smallvec::SmallVec;

use crate::backlog::Backlog;
use crate::packet::Packet;

/// The rail frames that one gate may send in one flush.
pub(crate) const DRAIN_BUDGET: usize = 256;
/// From this size on, a copy into the backlog costs more than waiting for a peer that is reading.
const INSIST_FROM: usize = 1 << 10;
/// That is a few microseconds, and is spent once on a peer that is not.
const ATTEMPTS: usize = 200;

/// Where a frame belongs in a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Ahead of all messages.
    First,
    /// Where the strategy puts it, but behind older messages of the same flow or the same priority.
    Message {
        /// A hash of what it matches on. A collision merely keeps more order.
        flow: u64,
        /// The sender's priority.
        priority: i32,
    },
    /// Behind everything sent so far.
    Last,
}

/// How to send a frame.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    /// Its place in the backlog, should it have to wait.
    pub place: Place,
    /// Whether it may wait in a packet for frames that follow it closely.
    pub may_linger: bool,
}

/// What became of a frame. Its bytes have been copied in both cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// A rail has it.
    Out,
    /// It waits at the gate for a flush, or for room.
    Held,
}

/// How a peer is reached.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The index of the rail that carries its frames and transfers.
    pub rail: usize,
    /// That rail's profile, with chunk sizes that suit every rail that shares the bulk.
    pub profile: Profile,
}

/// The frames sent since the last poll, on a rail that packs.
#[derive(Clone, Copy)]
pub(crate) struct Burst {
    pub(crate) poll: u64,
    pub(crate) last_sent: Duration,
    pub(crate) top_urgency: i32,
}

pub(crate) struct Gate {
    pub(crate) route: Route,
    /// The rails that share chunks, the next in turn first.
    pub(crate) bulk_rails: SmallVec<[usize; 2]>,
    pub(crate) packs: bool,
    /// Whether `Gates::waiting` lists it.
    pub(crate) listed: bool,
    /// Whether the rails know of the peer.
    pub(crate) connected: bool,
    pub(crate) burst: Option<Burst>,
    /// Leaves before the backlog.
    pub(crate) packet: Packet,
    pub(crate) backlog: Backlog,
    /// How many frames have left after waiting.
    pub(crate) released: u64,
    /// How many of those shared a packet with an earlier one.
    pub(crate) packed: u64,
}

impl Gate {
    pub(crate) fn new(route: Route, bulk_rails: SmallVec<[usize; 2]>, packet_size: usize) -> Self {
        Self {
            route,
            bulk_rails,
            packs: packet_size > 0,
            listed: false,
            connected: false,
            burst: None,
            packet: Packet::new(packet_size),
            backlog: Backlog::default(),
            released: 0,
            packed: 0,
        }
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.packet.frames() + self.backlog.len()
    }

    /// Tries for a moment to send a large frame, after all that waits, on a rail where trying is cheap.
    pub(crate) fn insist(&mut self, peer: usize, rail: &mut impl Link, head: &[u8], body: &[u8]) -> bool {
        if body.len() < INSIST_FROM || self.route.profile.packet > 0 {
            return false;
        }
        self.drain(peer, rail, DRAIN_BUDGET);
        let attempt = |_| {
            std::hint::spin_loop();
            rail.try_send(peer, head, body)
        };
        self.held() == 0 && (0..ATTEMPTS).any(attempt)
    }

    /// Hands the rail as much as it takes, up to `budget` of its frames.
    pub(crate) fn drain(&mut self, peer: usize, rail: &mut impl Link, budget: usize) {
        for _ in 0..budget {
            while self.backlog.front().is_some_and(|frame| self.packet.try_add(frame, &[])) {
                self.backlog.pop();
            }
            if self.packet.frames() > 0 {
                if !rail.try_send(peer, self.packet.bytes(), &[]) {
                    break;
                }
                self.released += self.packet.frames() as u64;
                self.packed += self.packet.frames() as u64 - 1;
                self.packet.clear();
            } else if self.backlog.front().is_some_and(|frame| rail.try_send(peer, frame, &[])) {
                self.released += 1;
                self.backlog.pop();
            } else {
                break;
            }
        }
    }
}
