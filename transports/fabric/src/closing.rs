//! Leaving the job.
//!
//! Closing a library's endpoint drops whatever it still holds, so peers first confirm what they took. A farewell is its
//! sender's last message, and is answered with another. Then nothing arrives while the endpoint closes, which libfabric's
//! `ofi_rxm` does not survive without a shared receive queue.

use std::time::{Duration, Instant};

use polyrail_link::Nap;
use polyrail_link::foreign::{Backoff, Unheard};

use crate::{Carrier, Kind, Peers};

/// How long a farewell waits for its answer. A peer that computes may give none.
const ANSWER_TIME: Duration = Duration::from_millis(200);
/// How long the library may hold a farewell. It may have to connect first.
const SENDING_TIME: Duration = Duration::from_secs(1);
/// The most polls that go to the last arrivals.
const LAST_POLLS: usize = 64;

impl Peers {
    /// If `orderly`, waits until peers have taken all that was sent to them. Then tells them that this end closes.
    ///
    /// Peers take a closed door as proof that this rank accesses no memory, so drop `self` only after the endpoint.
    pub fn leave(&mut self, carrier: &mut impl Carrier, orderly: bool) {
        let known = |peers: &Self| (0..peers.size()).filter(|&peer| peers.has_met(peer)).collect::<Vec<_>>();
        if orderly {
            let is_behind = |peers: &Self, peer: usize| !peers.all[peer].window.is_drained();
            let mut behind = known(self);
            behind.retain(|&peer| self.is_welcome(peer) && is_behind(self, peer));
            let limit = self.close_timeout;
            self.tell(carrier, behind, Kind::Flush, |peers, _, peer, waited| waited < limit && is_behind(peers, peer));
        }
        self.all.iter_mut().for_each(|peer| peer.needs_reset = false);
        self.tell(carrier, known(self), Kind::Farewell, |_, carrier, peer, waited| {
            waited < ANSWER_TIME || (waited < SENDING_TIME && carrier.is_sending_to(peer))
        });
        (0..LAST_POLLS).all(|_| self.poll(carrier, &mut Unheard));
    }

    /// Sends `kind` to each of `untold`, and polls while any of them is there and `is_awaited` after so long a time.
    fn tell<C: Carrier>(
        &mut self,
        carrier: &mut C,
        mut untold: Vec<usize>,
        kind: Kind,
        is_awaited: impl Fn(&Self, &C, usize, Duration) -> bool,
    ) {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        let mut awaited = untold.clone();
        while !awaited.is_empty() {
            untold.retain(|&peer| !self.send(carrier, peer, kind, &[], &[]));
            if self.poll(carrier, &mut Unheard) {
                backoff.moved();
            } else if let Nap::AtMost(nap) = backoff.nap() {
                std::thread::sleep(nap);
            }
            let waited = start.elapsed();
            // The answer to a farewell has yet to leave when its peer counts as gone.
            let is_there = |peer| !self.is_gone(peer) || (waited < ANSWER_TIME && carrier.is_sending_to(peer));
            awaited.retain(|&peer| is_there(peer) && is_awaited(self, carrier, peer, waited));
        }
    }
}
