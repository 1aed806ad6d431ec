//! Any-source receives and probes, and the ranks that they can no longer hear from.

use std::collections::VecDeque;

use polyrail_link::{Error, ErrorKind, Link, Result};
use rustc_hash::FxHashMap;

use crate::op::{Notify, Role};
use crate::peer::Presence;
use crate::shutdown::Phase;
use crate::state::State;
use crate::{Channel, Context, Core, Group, Pattern};

/// The waits that only a send from this rank to itself could end, each with the error for it.
#[derive(Default)]
struct SenderlessWaits {
    receives: Vec<(u32, Error)>,
    probes: Vec<(usize, Error)>,
    newest_order: Option<u64>,
}

impl<L: Link> Core<L> {
    /// Watches every rank that an any-source receive in `context` waits for, and reports the next failure among them.
    pub(crate) fn watch_any_source(&mut self, context: Context) -> Result<()> {
        let Some(open) = self.state.find_any_source_communicator(context) else { return Ok(()) };
        if !std::mem::replace(&mut open.is_watched, true) {
            open.peers.clone().members().for_each(|rank| _ = self.connect(rank));
            return self.watch_any_source(context);
        }
        open.unreported.pop_front().map_or(Ok(()), Err)
    }

    /// A quick test that is false if [`find_senderless_wait`](Self::find_senderless_wait) would find nothing.
    #[inline]
    pub fn may_have_senderless_waits(&self) -> bool {
        let state = &self.state;
        (state.peers.absent_count > 0 || state.communicators.revoked_count > 0)
            && (state.posted.has_wildcards(Channel::User) || !state.probe_waiters.waiters.is_empty())
    }

    /// Identifies the newest any-source receive or probe that somebody waits for without a timeout, although every
    /// other member of its communicator has gone. A receive counts as waited for once it has a waker.
    pub fn find_senderless_wait(&mut self) -> Option<u64> {
        self.state.collect_senderless_waits().newest_order
    }

    /// Fails all such receives and probes.
    pub fn fail_senderless_waits(&mut self) {
        let state = &mut self.state;
        let SenderlessWaits { receives, probes, .. } = state.collect_senderless_waits();
        receives.into_iter().for_each(|(id, error)| state.withdraw(id, error));
        probes.into_iter().for_each(|(id, error)| state.probe_waiters.waiters[id].failure = Some(error));
        state.probe_waiters.wake_all(&mut state.wakers);
        self.settle();
    }
}

impl State {
    fn find_any_source_communicator(&mut self, context: Context) -> Option<&mut super::Communicator> {
        self.communicators.find(context.communicator()).filter(|_| context.channel() == Channel::User)
    }

    /// The failures so far among `group`.
    pub(super) fn collect_failures(&self, group: &Group) -> VecDeque<Error> {
        let absent = self.peers.known().take_while(|_| self.peers.absent_count > 0);
        let failed = absent.filter(|(_, peer)| matches!(peer.presence, Presence::Failed(_)));
        failed.filter(|&(rank, _)| group.position(rank).is_some()).map(|(rank, peer)| peer.absence(rank)).collect()
    }

    /// Fails the oldest any-source receive of each communicator that `rank` belongs to, or else the next one.
    pub(crate) fn report_failure(&mut self, rank: usize) {
        let error = self.peers.get(rank).absence(rank);
        for (_, open) in self.communicators.open.iter_mut().filter(|(_, open)| open.peers.position(rank).is_some()) {
            open.unreported.push_back(error.clone());
        }
        self.deliver_failure_reports();
    }

    /// Reports the failure of a peer again, if the any-source receive `id` has ended with it and nobody will see that.
    pub(crate) fn restore_failure_report(&mut self, id: u32) {
        let op = &self.ops[id as usize];
        if let (Role::Receive, None, Some(kind @ ErrorKind::PeerFailed { .. })) =
            (op.role, op.pattern.peer(), op.error.as_ref().map(|error| error.kind().clone()))
            && let Some(open) = self.find_any_source_communicator(op.pattern.context)
        {
            open.unreported.push_front(kind.into());
            self.deliver_failure_reports();
        }
    }

    fn deliver_failure_reports(&mut self) {
        for id in self.posted_where(|op| op.role == Role::Receive && op.pattern.peer().is_none()) {
            let open = self.find_any_source_communicator(self.ops[id as usize].pattern.context);
            if let Some(error) = open.and_then(|open| open.unreported.pop_front()) {
                self.withdraw(id, error);
            }
        }
        self.probe_waiters.wake_all(&mut self.wakers);
    }

    /// Why the last other member of the communicator of `context` will not send, if none of them will.
    fn find_last_absence(&mut self, context: Context) -> Option<Error> {
        let peers = self.find_any_source_communicator(context).map(|open| open.peers.clone());
        let (peers, mut absence) = (peers.unwrap_or_else(|| Group::world(self.peers.size())), None);
        for rank in peers.members() {
            if rank == self.rank {
            } else if self.peers.get(rank).presence == Presence::Present {
                absence = Some(self.find_missing_cause(context, rank)?);
            } else {
                absence = Some(self.peers.get(rank).absence(rank));
            }
        }
        absence
    }

    /// While shutting down, fails the any-source receives that no rank is left to match.
    pub(crate) fn fail_unmatchable_receives(&mut self) {
        if self.phase == Phase::Open {
            return;
        }
        let mut is_unmatchable = FxHashMap::default();
        for id in self.posted_where(|op| op.pattern.peer().is_none()) {
            let (context, rank) = (self.ops[id as usize].pattern.context, self.rank);
            let check = || {
                let is_alone = |open: &mut super::Communicator| open.peers.members().all(|member| member == rank);
                self.peers.size() == 1
                    || self.find_any_source_communicator(context).is_some_and(is_alone)
                    || self.find_last_absence(context).is_some()
            };
            if *is_unmatchable.entry(context).or_insert_with(check) {
                self.withdraw(id, ErrorKind::ShutDown.into());
            }
        }
    }

    fn collect_senderless_waits(&mut self) -> SenderlessWaits {
        let is_any_source = |pattern: Pattern| pattern.peer().is_none() && pattern.context.channel() == Channel::User;
        let mut absences = FxHashMap::default();
        let mut find_absence = |state: &mut Self, pattern: Pattern| {
            absences.entry(pattern.context).or_insert_with(|| state.find_last_absence(pattern.context)).clone()
        };
        let mut waits = SenderlessWaits::default();
        for id in self.posted_where(|op| is_any_source(op.pattern) && !self.timeouts.contains(op.order)) {
            waits.receives.extend(find_absence(self, self.ops[id as usize].pattern).map(|error| (id, error)));
        }
        // Whoever waits for all outstanding operations asks to be woken by any change.
        let is_all_awaited = !self.watchers.is_empty() && waits.receives.len() == self.pending - self.standing;
        waits.receives.retain(|&(id, _)| match &self.ops[id as usize].notify {
            Notify::Waker(_) => true,
            Notify::Queue(queue, _) => self.queues[queue.0 as usize].waker.is_some(),
            _ => is_all_awaited,
        });
        waits.newest_order = waits.receives.iter().map(|&(id, _)| self.ops[id as usize].order).max();
        let probes = self.probe_waiters.waiters.iter().map(|(id, waiter)| (id, waiter.probe, waiter.order));
        for (id, probe, order) in probes.collect::<Vec<_>>() {
            if !probe.has_timeout
                && is_any_source(probe.pattern)
                && let Some(error) = find_absence(self, probe.pattern)
            {
                waits.probes.push((id, error));
                waits.newest_order = waits.newest_order.max(Some(order));
            }
        }
        waits
    }
}
