//! Noticing the death of a peer through libfabric, which reveals it only to a sender. The rail falls back on this
//! where TCP does not take the same way to the peer.
//!
//! Silence proves nothing, since a live peer may compute for days. A failed send does. So does a provider that once had
//! a connection to the peer, and now keeps refusing to send although its queues are nearly empty: it is reconnecting in
//! vain.

use std::time::{Duration, Instant};

use polyrail_fabric::{Carrier, Kind, Peers};
use polyrail_link::Nap;

use crate::port::Port;

const PROBES_PER_TIMEOUT: u32 = 8;
/// This many refusals in a row lose the peer.
const REFUSALS: u32 = 5;
/// With fewer operations than this in the library, a refusal is not for want of room.
const NEARLY_EMPTY: usize = 32;

pub(crate) struct Probes {
    /// Each peer, with the number of its last probes that were refused.
    peers: Vec<(usize, u32)>,
    period: Duration,
    last: Instant,
}

impl Probes {
    pub(crate) fn new(peer_timeout: Duration) -> Self {
        Self { peers: Vec::new(), period: peer_timeout / PROBES_PER_TIMEOUT, last: Instant::now() }
    }

    pub(crate) fn add(&mut self, peer: usize) {
        self.peers.push((peer, 0));
    }

    /// Probes each peer if it is time to.
    #[inline]
    pub(crate) fn poll(&mut self, peers: &mut Peers, port: &mut Port) {
        if self.peers.is_empty() || self.last.elapsed() < self.period {
            return;
        }
        self.last = Instant::now();
        self.peers.retain(|&(peer, _)| !peers.is_gone(peer));
        let refusals_count = port.endpoint.provider.has_connections() && port.under_way() < NEARLY_EMPTY;
        for (peer, refusals) in &mut self.peers {
            // A send that is under way serves as the probe.
            if port.is_sending_to(*peer) || peers.send(port, *peer, Kind::Probe, &[], &[]) {
                *refusals = 0;
            } else if refusals_count && peers.has_met(*peer) {
                *refusals += 1;
            }
            if *refusals == REFUSALS {
                peers.lose(*peer, "libfabric lost its connection, and cannot make another");
            }
        }
    }

    pub(crate) fn nap(&self) -> Nap {
        if self.peers.is_empty() {
            Nap::UntilWoken
        } else {
            Nap::AtMost(self.period.saturating_sub(self.last.elapsed()))
        }
    }
}
