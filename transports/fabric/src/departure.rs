//! Peers that have gone: when the engine is informed, and when the memory that they could reach is given back.
//!
//! Time proves nothing, since a peer may be stopped for any length of it. Memory is given back only when the peer is
//! *quiescent*, and the library has been polled for what it had already received from that peer.

use std::time::{Duration, Instant};

use polyrail_link::{Error, Inbox};

use crate::watch::Loss;
use crate::{Carrier, Duty, Peers};

/// The polls that drain what the library has received. Its queues hold no more messages than this.
const DRAINING_POLLS: u32 = 1024;
/// What a poll that found nothing counts for.
const IDLE_POLL_WEIGHT: u32 = 256;
/// How long the library has to send the answer to a farewell, and to fail its operations, before they are cancelled.
const CANCEL_DELAY: Duration = Duration::from_secs(1);

/// A peer that has gone, until its operations have been released.
pub(crate) struct Departure {
    pub(crate) peer: usize,
    /// Taken when it is reported.
    pub(crate) cause: Option<String>,
    /// An error makes the engine lose the peer, so these wait for the report.
    failures: Vec<(Duty, Error)>,
    polls_left: u32,
    noticed: Instant,
    is_cancelled: bool,
    is_quiescent: bool,
    is_cut_off: bool,
}

impl Departure {
    pub(crate) fn is_draining(&self) -> bool {
        self.polls_left > 0
    }
}

impl Peers {
    /// Notes that `peer` has gone, or that its connection has failed. Later polls report it.
    #[cold]
    pub fn lose(&mut self, peer: usize, cause: impl ToString) {
        let state = &mut self.all[peer];
        if std::mem::replace(&mut state.gone, true) {
            return;
        }
        state.needs_reset = !std::mem::replace(&mut state.muted, true);
        state.delivery = Default::default();
        self.add_contact(peer);
        self.watch.expect_close(peer);
        self.departures.push(Departure {
            peer,
            cause: Some(cause.to_string()),
            failures: Vec::new(),
            polls_left: DRAINING_POLLS,
            noticed: Instant::now(),
            is_cancelled: false,
            is_quiescent: false,
            is_cut_off: false,
        });
    }

    /// Takes a kernel's report on a peer.
    pub(crate) fn record_loss(&mut self, Loss { peer, cause, is_cut_off }: Loss) {
        self.lose(peer, cause);
        self.watch.forget(peer);
        let state = &mut self.all[peer];
        state.needs_reset = false;
        state.cut_off |= is_cut_off;
        state.closed |= !is_cut_off;
    }

    /// Loses `peer`, and reports the failure of `duty` no sooner than that loss.
    #[cold]
    pub(crate) fn fail_duty(&mut self, peer: usize, duty: Duty, error: Error, inbox: &mut dyn Inbox) {
        self.lose(peer, &error);
        let error = error.with_peer(peer);
        match self.departures.iter_mut().find(|departure| departure.peer == peer && departure.cause.is_some()) {
            Some(departure) => departure.failures.push((duty, error)),
            None => duty.report(peer, Err(error), inbox),
        }
    }

    /// Whether `peer` can neither start nor continue an access to this rank's memory. Where no kernel can be asked,
    /// the only evidence is the failure of the library's connection.
    fn is_quiescent(&self, peer: usize) -> bool {
        let state = &self.all[peer];
        state.closed || state.cut_off || state.has_sent_reset || !self.watch.is_watching(peer)
    }

    /// Takes the next step with each departure. `busy` says whether the poll before it moved anything.
    #[cold]
    pub(crate) fn advance_departures(&mut self, carrier: &mut impl Carrier, busy: bool, inbox: &mut dyn Inbox) -> bool {
        let (mut index, mut moved) = (0, false);
        while let Some(&Departure { peer, .. }) = self.departures.get(index) {
            let (is_quiescent, is_cut_off) = (self.is_quiescent(peer), self.is_cut_off(peer));
            // Its host may yet fall silent, and the access would then have to be cancelled.
            let awaits_live_peer = self.all[peer].needs_reset && carrier.is_accessing(peer);
            let departure = &mut self.departures[index];
            departure.polls_left = departure.polls_left.saturating_sub(if busy { 1 } else { IDLE_POLL_WEIGHT });
            let became_quiescent = is_quiescent && !std::mem::replace(&mut departure.is_quiescent, true);
            let became_cut_off = is_cut_off && !std::mem::replace(&mut departure.is_cut_off, true);
            let is_overdue =
                !departure.is_cancelled && departure.cause.is_none() && departure.noticed.elapsed() >= CANCEL_DELAY;
            if is_overdue || became_cut_off {
                (departure.is_cancelled, departure.polls_left) = (true, DRAINING_POLLS);
                carrier.cancel(peer, is_cut_off);
            } else if became_quiescent {
                departure.polls_left = DRAINING_POLLS;
            }
            let is_drained = !departure.is_draining();
            let is_over = is_drained && is_quiescent && departure.is_cancelled && !awaits_live_peer;
            // The engine frees exposed memory once it has lost the peers that held the ticket.
            if let Some(cause) =
                departure.cause.take_if(|_| is_drained && (is_quiescent || !carrier.needs_quiescence()))
            {
                let failures = std::mem::take(&mut departure.failures);
                self.dismiss(peer);
                inbox.lost(peer, &cause);
                failures.into_iter().for_each(|(duty, error)| duty.report(peer, Err(error), inbox));
                self.fail_incoming_chunk(peer, inbox);
                moved = true;
            }
            if is_over {
                self.departures.swap_remove(index);
                carrier.release(peer, self, inbox);
                moved = true;
            } else {
                index += 1;
            }
        }
        moved
    }
}
