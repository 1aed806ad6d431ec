//! Detects a message that the library has lost, as it can when a connection is reset while both ranks live.
//!
//! A timeout alone would be wrong, since a live peer may compute for days. So a sender whose messages stay
//! unacknowledged sends a [`Kind::Query`], which the peer answers with a [`Kind::Credit`] when it polls. If several
//! answers in a row acknowledge nothing new, a message is lost. The sender then fails the peer, and informs it with a
//! [`Kind::Reset`].

use std::time::Duration;

use crate::watch::PERIOD;
use crate::{Carrier, Kind, Peers};

/// This many answers in a row that acknowledge nothing new prove a loss. One could merely have overtaken the message.
const MAX_STALE_ANSWERS: u32 = 3;
/// Queries and resets accumulate at a peer that does not poll, so their interval doubles up to this many periods.
const MAX_INTERVAL_PERIODS: u32 = 64;

/// The state of the queries, or after a failure of the resets, to one peer.
#[derive(Default)]
pub(crate) struct DeliveryCheck {
    /// The acknowledged position when the timer was started.
    acknowledged: u16,
    /// `None` while the timer is stopped.
    due: Option<Duration>,
    interval: Duration,
    awaits_answer: bool,
    stale_answer_count: u32,
}

impl DeliveryCheck {
    /// Restarts the timer after an attempt to send. A refused message is tried again within one `period`.
    fn schedule_retry(&mut self, now: Duration, period: Duration, was_sent: bool) {
        let limit = if was_sent { period.saturating_mul(MAX_INTERVAL_PERIODS) } else { period };
        self.interval = self.interval.saturating_mul(2).max(PERIOD).min(limit);
        self.due = Some(now.saturating_add(self.interval));
    }
}

impl Peers {
    /// Sends the queries and resets that are due at `now`.
    pub(crate) fn check_delivery(&mut self, carrier: &mut impl Carrier, now: Duration) {
        for index in 0..self.contacts.len() {
            let peer = self.contacts[index];
            if !self.is_gone(peer) {
                self.query_if_due(carrier, peer, now);
            } else if self.all[peer].needs_reset {
                self.reset_if_due(carrier, peer, now);
            }
        }
    }

    fn query_if_due(&mut self, carrier: &mut impl Carrier, peer: usize, now: Duration) {
        let (period, state) = (self.check_period, &mut self.all[peer]);
        let (check, acknowledged) = (&mut state.delivery, state.window.acknowledged());
        if state.window.is_drained() || check.acknowledged != acknowledged {
            *check = DeliveryCheck { acknowledged, ..DeliveryCheck::default() };
        } else if check.stale_answer_count == MAX_STALE_ANSWERS {
            self.lose(peer, "a message to it was lost, as happens when a connection is reset");
        } else if now >= *check.due.get_or_insert(now.saturating_add(period)) && !carrier.is_sending_to(peer) {
            let was_sent = self.send(carrier, peer, Kind::Query, &[], &[]);
            let check = &mut self.all[peer].delivery;
            check.awaits_answer |= was_sent;
            check.schedule_retry(now, period, was_sent);
        }
    }

    /// Notes a [`Kind::Credit`] from `peer`. The next check finds out whether it acknowledged anything.
    pub(crate) fn record_answer(&mut self, peer: usize) {
        let check = &mut self.all[peer].delivery;
        if std::mem::take(&mut check.awaits_answer) {
            (check.due, check.interval) = (None, self.check_period);
            check.stale_answer_count += 1;
        }
    }

    /// A reset promises that this rank no longer accesses the peer's memory. It is repeated, since it can be lost too.
    fn reset_if_due(&mut self, carrier: &mut impl Carrier, peer: usize, now: Duration) {
        if self.all[peer].delivery.due <= Some(now) && !carrier.is_accessing(peer) {
            let was_sent = carrier.carry(peer, self.header(peer, Kind::Reset), &[], &[]) == Ok(true);
            self.all[peer].delivery.schedule_retry(now, self.check_period, was_sent);
        }
    }
}
