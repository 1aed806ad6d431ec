//! The limit on memory for copies.
//!
//! Receives get room oldest first. Waiting alone could deadlock, since a task may need more than the limit, or what
//! fills it may be freed only by a later flush. So when the program is stuck on a receive, and nothing older or running
//! could still make room, that receive goes over the limit.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::{Event, HandleId, Ledger, StepId};

#[derive(Default)]
pub(crate) struct Throttle {
    limit: Option<usize>,
    pub(crate) used: usize,
    pub(crate) peak: usize,
    /// The receives that wait for room, by their submissions.
    waiting: BTreeMap<(u64, StepId), (HandleId, usize)>,
    /// How many steps of each submission have not finished. Kept only with a limit.
    unfinished: BTreeMap<u64, usize>,
    /// How many steps and threads are blocked.
    pub(crate) demand: usize,
    /// How many of the program's closures are due or running.
    pub(crate) running: usize,
}

impl Throttle {
    pub(crate) fn new(limit: Option<usize>) -> Self {
        Self { limit, ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_off(&self) -> bool {
        self.limit.is_none()
    }

    #[inline]
    pub(crate) fn began(&mut self, serial: u64) {
        if self.limit.is_some() {
            *self.unfinished.entry(serial).or_default() += 1;
        }
    }

    #[inline]
    pub(crate) fn ended(&mut self, serial: u64) {
        if self.limit.is_some()
            && let Entry::Occupied(mut steps) = self.unfinished.entry(serial)
        {
            *steps.get_mut() -= 1;
            if *steps.get() == 0 {
                steps.remove();
            }
        }
    }

    fn is_stuck_on(&self, serial: u64) -> bool {
        self.demand > 0 && self.running == 0 && self.unfinished.keys().next().is_none_or(|&oldest| serial <= oldest)
    }
}

impl Ledger {
    /// Whether a receive may allocate a copy of `bytes` now. If not, it is reported ready again when it may.
    pub fn reserve(&mut self, step: StepId, handle: HandleId, bytes: usize) -> bool {
        let may = self.throttle.is_off() || self.record(handle).charge.is_some();
        if !may {
            self.throttle.waiting.insert((self.step(step).serial, step), (handle, bytes));
        }
        may
    }

    /// Counts a copy of `bytes` against the limit, in place of what was counted for the handle before.
    pub fn charge(&mut self, handle: HandleId, bytes: usize) {
        self.refund(handle);
        self.record(handle).charge = Some(bytes);
        self.throttle.used = self.throttle.used.saturating_add(bytes);
        self.throttle.peak = self.throttle.peak.max(self.throttle.used);
    }

    /// Stops counting a handle's copy.
    pub fn refund(&mut self, handle: HandleId) {
        self.throttle.used = self.throttle.used.saturating_sub(self.record(handle).charge.take().unwrap_or(0));
    }

    /// Gives room to the oldest receive that waits, if it may have it. Call it only when there are no events.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.is_short_of_room() && self.admit_oldest()
    }

    fn admit_oldest(&mut self) -> bool {
        let throttle = &mut self.throttle;
        let Some((&(serial, step), &(handle, bytes))) = throttle.waiting.first_key_value() else { return false };
        let fits = throttle.limit.is_none_or(|limit| throttle.used.saturating_add(bytes) <= limit);
        let admitted = fits || throttle.is_stuck_on(serial);
        if admitted {
            throttle.waiting.pop_first();
            self.charge(handle, bytes);
            self.events.push_back(Event::Ready(step));
        }
        admitted
    }

    /// As [`make_room`](Self::make_room), for a program that is stuck in a wait for something other than steps.
    pub fn make_room_for_blocked_program(&mut self) -> bool {
        self.set_waiting(true);
        let is_admitted = self.make_room();
        self.set_waiting(false);
        is_admitted
    }

    /// Whether any receive waits for room.
    #[inline]
    pub fn is_short_of_room(&self) -> bool {
        !self.throttle.waiting.is_empty()
    }

    /// Says that the program has begun, or has ceased, to wait for steps to finish.
    #[inline]
    pub fn set_waiting(&mut self, waiting: bool) {
        self.throttle.demand = if waiting { self.throttle.demand + 1 } else { self.throttle.demand - 1 };
    }
}
