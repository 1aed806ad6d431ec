//! Finding cycles of transfers that wait for each other, which ranks with different sequences can create.
//!
//! This is edge chasing in the manner of Mitchell and Merritt. On a stalled rank, each send that waits for a receive
//! sends a *probe* ahead of its header, which the matching receive takes. A probe carries the greater of the send's own
//! label and the last label that its blocking receive has taken. A label that returns to the receive which blocks the
//! label's own send has travelled a cycle. A send takes a new, greater label whenever its blocking receive changes, so
//! the greatest label in a lasting cycle belongs to one of its members.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::record::Lock;
use crate::{Action, Conflict, HandleId, Ledger, Purpose, Recipient, SpaceId, Step, StepId};

/// A Lamport timestamp, and the world rank that made it.
pub type Label = [u64; 2];

/// A probe to send.
pub struct Probe {
    /// The handle of the blocked send.
    pub handle: HandleId,
    /// The recipient, with the stamp of the blocked send.
    pub to: Recipient,
    /// The label to pass on.
    pub label: Label,
}

/// What a stalled rank does to turn a deadlock into an error.
#[derive(Default)]
pub struct StallActions {
    /// The probes to send.
    pub probes: Vec<Probe>,
    /// The receives that wait for their handles, and match the next message from their senders. Posting them early
    /// reveals a wrong stamp.
    pub blocked_receives: Vec<StepId>,
}

/// A granted receive that other steps wait for. The oldest compares least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Blocker {
    sequence: u64,
    label: Label,
}

/// The oldest receives that the next reader and the next writer of a tag wait for.
#[derive(Default)]
struct TagBlockers {
    reader: Option<Blocker>,
    writer: Option<Blocker>,
}

fn select_oldest(first: Option<Blocker>, second: Option<Blocker>) -> Option<Blocker> {
    first.into_iter().chain(second).min()
}

#[derive(Default)]
pub(crate) struct DeadlockDetector {
    clock: u64,
    probe_count: u64,
    /// By the sequence numbers of a send and its blocker, and the recipient: the send's label, and the last one sent.
    labels: FxHashMap<(u64, u64, usize), (Label, Label)>,
    /// The sequence number of the blocker for which each of those labels was made.
    origins: FxHashMap<Label, u64>,
}

impl Ledger {
    /// A value that changes whenever a step is added or finishes, or a probe arrives. `None` if this rank cannot be
    /// stalled, because it has no transfers or is running a closure.
    pub fn get_progress_mark(&self) -> Option<[u64; 3]> {
        let mark = [self.sequence, self.steps.len() as u64, self.detector.probe_count];
        (self.has_transfers() && self.throttle.running == 0).then_some(mark)
    }

    /// The number of unfinished steps, to which the cost of [`analyze_stall`](Self::analyze_stall) is proportional.
    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Records the label of a probe that `receive` has taken. The error says that the label has travelled a cycle.
    pub fn record_probe(&mut self, receive: StepId, received: Label) -> Result<(), Conflict> {
        let (detector, step) = (&mut self.detector, &mut self.steps[receive.0 as usize]);
        detector.clock = detector.clock.max(received[0]);
        detector.probe_count += 1;
        if let Action::Receive { label, .. } = &mut step.action {
            *label = received;
        }
        if detector.origins.get(&received) == Some(&step.sequence) {
            return Err("this transfer is part of a cycle of transfers that wait for each other");
        }
        Ok(())
    }

    /// Finds the probes and the early receives for the present stall of this rank, which is `world_rank`.
    pub fn analyze_stall(&mut self, world_rank: usize) -> StallActions {
        self.spaces.iter_mut().for_each(|(_, space)| space.is_stalled = space.divergence.is_some());
        let (mut actions, mut detector) = (StallActions::default(), std::mem::take(&mut self.detector));
        let earlier_labels = std::mem::take(&mut detector.labels);
        detector.origins = FxHashMap::default();
        // Only the first send or receive for a tag and a rank is next in the order of matching.
        let (mut seen_sends, mut seen_receives) = (FxHashSet::default(), FxHashSet::default());
        for (id, step, blocker) in self.find_blockers() {
            if let Action::Receive { handle, from, purpose, .. } = step.action
                && purpose.is_stamped()
                && seen_receives.insert((self.get_tag_key(handle), from))
                && !step.is_granted()
            {
                actions.blocked_receives.push(id);
            }
            for (handle, to) in self.list_unposted_headers(id, step) {
                let is_next = seen_sends.insert((self.get_tag_key(handle), to.rank));
                let Some(blocker) = blocker.filter(|_| is_next) else { continue };
                let key = (step.sequence, blocker.sequence, to.rank);
                let (own_label, sent_label) = earlier_labels.get(&key).copied().unwrap_or_else(|| {
                    detector.clock += 1;
                    ([detector.clock, world_rank as u64], Label::default())
                });
                let label = own_label.max(blocker.label);
                detector.labels.insert(key, (own_label, label));
                detector.origins.insert(own_label, blocker.sequence);
                actions.probes.extend((label != sent_label).then_some(Probe { handle, to, label }));
            }
        }
        self.detector = detector;
        actions
    }

    /// Handles that reuse a tag wait for each other, so they share a key.
    fn get_tag_key(&self, handle: HandleId) -> (SpaceId, u64) {
        let record = &self.records[handle.0 as usize];
        (record.space, record.tag)
    }

    /// The ordered steps, oldest first, each with the oldest stamped receive that must finish before it can.
    fn find_blockers(&self) -> impl Iterator<Item = (StepId, &Step, Option<Blocker>)> {
        let is_ordered = |step: &Step| !matches!(step.action, Action::Receive { purpose: Purpose::Unordered, .. });
        let mut steps: Vec<_> = self.steps.iter().filter(|(_, step)| is_ordered(step)).collect();
        steps.sort_unstable_by_key(|(_, step)| step.sequence);
        let mut tags = FxHashMap::<_, TagBlockers>::default();
        steps.into_iter().map(move |(id, step)| {
            let mut blocker = None;
            match step.action {
                _ if !step.is_granted() => step.action.claims(|handle, lock| {
                    let tag = tags.entry(self.get_tag_key(handle)).or_default();
                    blocker = select_oldest(blocker, if lock == Lock::Exclusive { tag.writer } else { tag.reader });
                }),
                Action::Receive { purpose, label, .. } if purpose.is_stamped() => {
                    blocker = Some(Blocker { sequence: step.sequence, label });
                }
                _ => {}
            }
            step.action.claims(|handle, lock| {
                let tag = tags.entry(self.get_tag_key(handle)).or_default();
                tag.writer = select_oldest(tag.writer, blocker);
                tag.reader = select_oldest(tag.reader, blocker.filter(|_| lock != Lock::Shared));
            });
            (StepId(id as u32), step, blocker)
        })
    }

    /// The stamped headers that are sent when `step` is granted, in order.
    fn list_unposted_headers(&self, id: StepId, step: &Step) -> Vec<(HandleId, Recipient)> {
        let (Action::Send { handle, to, .. }, false) = (&step.action, step.is_posted) else { return Vec::new() };
        let values = to.iter().filter(|to| to.stamp.is_some()).map(|&to| (*handle, to));
        let confirmations = self.deferred_confirmations.get(&id).into_iter().flatten();
        let confirmations = confirmations.filter_map(|&id| match self.step(id).action {
            Action::Confirm { handle, to } => Some((handle, to)),
            _ => None,
        });
        values.chain(confirmations).collect()
    }
}
