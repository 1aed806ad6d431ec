//! Payloads that follow their offers once there is credit for them.
//!
//! A small message that finds no credit goes as an offer. Without this, a receiver that has fallen behind would pay a
//! round trip for each such message, one after another.

use crate::bulk::Step;
use crate::inbox::Violation;
use crate::matching::{Body, Offer};
use crate::peer::ENVELOPE_COST;
use crate::state::State;
use crate::wire::Control;

/// Entries of offers that have matched are dropped once there are this many more than twice the moves with the peer.
const STALE_ALLOWANCE: usize = 64;

impl State {
    /// Notes that move `id` was offered to `rank` only for lack of credit.
    pub(crate) fn queue_payload(&mut self, rank: usize, id: u32, serial: u64) {
        let (peer, moves) = (self.peers.get(rank), &self.moves);
        if peer.awaiting_credit.len() > 2 * peer.moves + STALE_ALLOWANCE {
            peer.awaiting_credit
                .retain(|&(id, serial)| moves.get(id as usize).is_some_and(|found| found.is_offer(serial)));
        }
        peer.awaiting_credit.push_back((id, serial));
    }

    /// Sends `rank` the payloads of its oldest such offers, as far as its credit allows.
    pub(crate) fn send_queued_payloads(&mut self, rank: usize) {
        let mut scratch = Vec::new();
        while let Some(&(id, serial)) = self.peers.get(rank).awaiting_credit.front() {
            let sending = self.moves.get_mut(id as usize).filter(|found| found.is_offer(serial));
            if let Some(sending) = sending
                && let Step::Offered { place, .. } = sending.step
            {
                let (len, peer) = (sending.len, self.peers.get(rank));
                let Some(credit) = peer.credit.checked_sub(len + ENVELOPE_COST) else { return };
                peer.credit = credit;
                let memory = std::mem::take(&mut sending.memory);
                self.post_letter(rank, place, Control::Payload { serial }, memory.read(0, len, &mut scratch));
                self.moves[id as usize].memory = memory;
            }
            self.peers.get(rank).awaiting_credit.pop_front();
        }
    }

    /// Stores a payload with its offer. If that has matched meanwhile, the credit goes straight back.
    pub(crate) fn handle_payload(&mut self, rank: usize, serial: u64, payload: &[u8]) -> Result<(), Violation> {
        let Some(&id) = self.offers.get(&(rank, serial)) else {
            self.release_credit(rank, payload.len());
            return Ok(());
        };
        let stored = self.peers.get(rank).stored + payload.len() + ENVELOPE_COST;
        let is_valid = stored <= self.peers.budget && payload.len() == self.unexpected.get(id).len;
        match self.unexpected.get_body_mut(id) {
            Body::Offered(offer @ Offer { tiny: false, .. }) if is_valid => {
                (offer.tiny, offer.holds_credit, offer.trailing) = (true, true, payload.into());
            }
            _ => return Err(Violation),
        }
        self.peers.get(rank).stored = stored;
        Ok(())
    }
}
