//! Deadlines of sends and receives that have not matched.
//!
//! An operation that ends leaves its entry behind, so that completion costs nothing more. An entry names its operation
//! by index and by `order`, which is never reused, and stale entries are dropped in batches.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Duration;

use polyrail_link::{ErrorKind, Link, Nap};

use crate::state::State;
use crate::{Core, OpId};

/// Stale entries are dropped once there are this many more entries than twice the pending operations.
const STALE_ALLOWANCE: usize = 64;

#[derive(Default)]
pub(crate) struct Timeouts {
    /// Each operation's index, by its deadline and its `order`.
    deadlines: BTreeMap<(Duration, u64), u32>,
    orders: BTreeSet<u64>,
    /// When to wake those that wait for any change, even if there is none.
    watcher_deadline: Option<Duration>,
    /// The earliest of all these deadlines.
    next_deadline: Option<Duration>,
}

impl Timeouts {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.next_deadline.is_none()
    }

    /// Whether the unmatched operation with this `order` has a timeout.
    pub(crate) fn contains(&self, order: u64) -> bool {
        self.orders.contains(&order)
    }

    fn update_next_deadline(&mut self) {
        let first = self.deadlines.first_key_value().map(|(&(deadline, _), _)| deadline);
        self.next_deadline = first.into_iter().chain(self.watcher_deadline).min();
    }
}

impl<L: Link> Core<L> {
    /// Cancels a send or receive with [`ErrorKind::TimedOut`] if it has not matched after `timeout`.
    pub fn set_timeout(&mut self, op: OpId, timeout: Duration) {
        let (state, deadline) = (&mut self.state, self.gates.read_clock().saturating_add(timeout));
        if !state.is_unmatched(op.0) {
            return;
        }
        if state.timeouts.deadlines.len() > 2 * state.pending + STALE_ALLOWANCE {
            state.drop_stale_timeouts();
        }
        let order = state.ops[op.0 as usize].order;
        state.timeouts.deadlines.insert((deadline, order), op.0);
        state.timeouts.orders.insert(order);
        state.timeouts.update_next_deadline();
    }

    /// Wakes `waker` at the next change of any kind, or after `timeout` at the latest.
    pub fn wake_on_change_within(&mut self, waker: &Waker, timeout: Duration) {
        self.wake_on_change(waker);
        let (timeouts, deadline) = (&mut self.state.timeouts, self.gates.read_clock().saturating_add(timeout));
        timeouts.watcher_deadline = Some(timeouts.watcher_deadline.map_or(deadline, |known| known.min(deadline)));
        timeouts.update_next_deadline();
    }

    /// Cancels the operations whose deadlines have passed. Returns whether any deadline had.
    #[inline(never)]
    pub(crate) fn expire_timeouts(&mut self) -> bool {
        if self.state.pending == self.state.standing {
            self.state.drop_stale_timeouts();
        }
        let now = self.gates.read_clock();
        if self.state.timeouts.next_deadline.is_none_or(|deadline| now < deadline) {
            return false;
        }
        while let Some(entry) = self.state.timeouts.deadlines.first_entry().filter(|entry| entry.key().0 <= now) {
            let ((_, order), op) = entry.remove_entry();
            self.state.timeouts.orders.remove(&order);
            if self.state.is_timeout_live(op, order) {
                self.state.cancel(op, ErrorKind::TimedOut.into());
            }
        }
        self.state.timeouts.watcher_deadline.take_if(|deadline| *deadline <= now);
        self.state.timeouts.update_next_deadline();
        true
    }

    /// The longest sleep that misses no deadline.
    pub(crate) fn get_timeout_nap(&self) -> Nap {
        let until = |deadline: Duration| Nap::AtMost(deadline.saturating_sub(self.gates.read_clock()));
        self.state.timeouts.next_deadline.map_or(Nap::UntilWoken, until)
    }
}

impl State {
    fn is_timeout_live(&self, op: u32, order: u64) -> bool {
        self.is_unmatched(op) && self.ops[op as usize].order == order
    }

    fn drop_stale_timeouts(&mut self) {
        let mut timeouts = std::mem::take(&mut self.timeouts);
        timeouts.deadlines.retain(|(_, order), op| self.is_timeout_live(*op, *order) || !timeouts.orders.remove(order));
        timeouts.update_next_deadline();
        self.timeouts = timeouts;
    }
}
