//! Looking for a deadlock between ranks, once this rank's steps have made no progress for a while.

use std::time::{Duration, Instant};

use polyrail_data::{Header, Probe};
use polyrail_link::Nap;

use super::divergence::send_notice;
use super::send::outgoing;
use super::{Activity, Store};
use crate::engine::Core;

/// How long the steps stand still before they are analysed. A correct program that waits longer pays only for that.
const STALL_TIMEOUT: Duration = Duration::from_millis(100);
/// Added for each unfinished step, so that the analysis takes a small part of the idle time.
const TIMEOUT_PER_STEP: Duration = Duration::from_micros(10);
/// How long a wait for something other than steps lasts before it lifts the copy limit.
const THROTTLE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct StallTimer {
    progress_mark: [u64; 3],
    /// `None` once this stall has been analysed.
    deadline: Option<Instant>,
}

impl Store {
    /// Lets a receive go over the copy limit if the program stays blocked, since it may wait for a rank that waits for
    /// that transfer. Returns how long the rank may sleep before it must call this again.
    pub(super) fn check_copy_limit(&mut self, core: &mut Core) -> Nap {
        if !(self.ledger.is_short_of_room() && core.is_program_blocked()) {
            self.throttled_since = None;
            return Nap::UntilWoken;
        }
        let blocked_time = self.throttled_since.get_or_insert_with(Instant::now).elapsed();
        if let Some(time_left) = THROTTLE_TIMEOUT.checked_sub(blocked_time) {
            return Nap::AtMost(time_left);
        } else if !self.ledger.make_room_for_blocked_program() {
            return Nap::UntilWoken;
        }
        self.settle(core);
        Nap::Busy
    }

    /// Returns how long the rank may sleep before it must call this again.
    pub(super) fn check_for_stall(&mut self, core: &mut Core) -> Nap {
        let Some(progress_mark) = self.ledger.get_progress_mark() else { return Nap::UntilWoken };
        let now = Instant::now();
        self.stall_timer.take_if(|timer| timer.progress_mark != progress_mark);
        let timeout = STALL_TIMEOUT + TIMEOUT_PER_STEP * self.ledger.step_count() as u32;
        let timer = self.stall_timer.get_or_insert(StallTimer { progress_mark, deadline: Some(now + timeout) });
        if timer.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return timer.deadline.map_or(Nap::UntilWoken, |deadline| Nap::AtMost(deadline - now));
        }
        self.probe_for_deadlock(core);
        Nap::Busy
    }

    fn probe_for_deadlock(&mut self, core: &mut Core) {
        let actions = self.ledger.analyze_stall(core.rank());
        core.attribute_handles_to(None);
        for Probe { handle, to, label } in actions.probes {
            let slot = self.slots.of(handle);
            if self.divergences.check(&slot.get_origin(to.rank, true)).is_ok() {
                send_notice(core, outgoing(&slot.form, &to, slot.tag, false), Header::Probe { label }, to.stamp);
            }
        }
        for step in actions.blocked_receives {
            match self.activities.replace(step.0, Activity::AwaitHeader) {
                Activity::Nothing => {
                    core.attribute_handles_to(self.ledger.step(step).task);
                    self.receive(core, step);
                }
                // It has been posted before.
                activity => self.activities.set(step.0, activity),
            }
        }
        self.settle(core);
        self.say_if_busy(core);
        core.announce_change();
    }
}
