//! Communicators that are being created, and creations that fail on some members only.
//!
//! A member whose creation fails may not know the number that the others got. So it names the creation's origin, and
//! each other member asks it about its own communicators of that origin. One that it does not have is *missing* there,
//! and every operation that needs that member fails, as if it had died.

use polyrail_link::{Error, Link};
use polyrail_strategy::Place;

use super::{Communicator, CommunicatorId, OWNED_CHANNELS, describe_missing_communicator};
use crate::Core;
use crate::state::State;
use crate::wire::Control;

/// A creation in progress, until [`Core::end_creation`].
#[derive(Debug)]
pub struct CreationId(u64);

/// What has arrived for a communicator that this rank may be about to open.
pub(super) enum EarlyFrame {
    /// Messages, which wait among the unexpected ones.
    Message,
    Revoke {
        peer: usize,
        cause: Error,
    },
}

pub(super) struct Creation {
    id: u64,
    origin: u64,
    /// Each with its communicator's number.
    early_frames: Vec<(u64, EarlyFrame)>,
    /// The members on which a creation with this origin has failed.
    failures: Vec<(usize, Error)>,
    /// The peers that have asked whether this rank has a communicator with this origin, and its number.
    queries: Vec<(usize, u64)>,
}

impl<L: Link> Core<L> {
    /// Notes that this rank starts to create a communicator. No member may finish before every other has started.
    ///
    /// `origin` is the same on all members. It differs between calls that a rank could wait in after one has failed.
    /// If the creation runs collectives on a `parent`, a member that has revoked that may already have failed in them.
    pub fn begin_creation(&mut self, origin: u64, parent: Option<CommunicatorId>) -> CreationId {
        let communicators = &mut self.state.communicators;
        let revocations = parent.iter().flat_map(|parent| &communicators.open[parent.0].revocations);
        let failures = revocations.map(|(&peer, cause)| (peer, cause.clone())).collect();
        communicators.creation_count += 1;
        let (id, (early_frames, queries)) = (communicators.creation_count, Default::default());
        communicators.creations.push(Creation { id, origin, early_frames, failures, queries });
        CreationId(id)
    }

    /// Ends a creation. If it has failed here, the other `members` are told, since it may have succeeded there.
    pub fn end_creation(&mut self, id: CreationId, members: impl Iterator<Item = usize>, failure: Option<&Error>) {
        let state = &mut self.state;
        let creations = &mut state.communicators.creations;
        let position = creations.partition_point(|creation| creation.id < id.0);
        let Creation { origin, early_frames, queries, .. } = creations.remove(position);
        // Ahead of the refusals below, which it explains.
        if let Some(cause) = failure.filter(|_| state.check_open().is_ok()) {
            state.send_cause(members, Control::CreationFailed { origin }, cause);
        }
        for (number, frame) in early_frames {
            if state.communicators.by_number.contains_key(&number) {
            } else if let Some(older) = state.communicators.creations[..position].last_mut() {
                older.early_frames.push((number, frame));
            } else {
                state.refuse_stored_messages(number, &OWNED_CHANNELS, false);
            }
        }
        if state.check_open().is_ok() {
            queries.into_iter().for_each(|(peer, number)| state.handle_communicator_query(peer, number, origin));
        }
        self.settle();
    }
}

impl State {
    /// Keeps `frame` until the creations that are now in progress have ended. Returns false if there are none.
    pub(super) fn defer_early_frame(&mut self, number: u64, frame: EarlyFrame) -> bool {
        let Some(newest) = self.communicators.creations.last_mut() else { return false };
        if !matches!((newest.early_frames.last(), &frame), (Some((last, _)), EarlyFrame::Message) if *last == number) {
            newest.early_frames.push((number, frame));
        }
        true
    }

    /// Applies what arrived for the communicator at `index` before it was open.
    pub(super) fn apply_early_frames(&mut self, index: usize) {
        let Communicator { number, origin, .. } = self.communicators.open[index];
        let frames = self.communicators.creations.iter().flat_map(|creation| &creation.early_frames);
        let revocations = frames.filter_map(|(named, frame)| match frame {
            EarlyFrame::Revoke { peer, cause } if *named == number => Some((*peer, cause.clone())),
            _ => None,
        });
        for (peer, cause) in revocations.collect::<Vec<_>>() {
            self.handle_revoke(peer, number, cause);
        }
        let failures = self.find_creation(origin).map(|creation| creation.failures.clone());
        failures.into_iter().flatten().for_each(|(peer, cause)| self.query_member(index, peer, cause));
    }

    fn find_creation(&mut self, origin: u64) -> Option<&mut Creation> {
        self.communicators.creations.iter_mut().find(|creation| creation.origin == origin)
    }

    pub(crate) fn handle_creation_failed(&mut self, peer: usize, origin: u64, cause: Error) {
        if let Some(creation) = self.find_creation(origin) {
            creation.failures.push((peer, cause.clone()));
        }
        let affected = self.communicators.open.iter().filter(|(_, open)| open.origin == origin);
        for index in affected.map(|(index, _)| index).collect::<Vec<_>>() {
            self.query_member(index, peer, cause.clone());
        }
    }

    /// Asks `peer`, on which a creation has failed with `cause`, whether it lacks the communicator at `index`.
    fn query_member(&mut self, index: usize, peer: usize, cause: Error) {
        let open = &mut self.communicators.open[index];
        open.creation_failure = Some(cause);
        if peer != self.rank && open.peers.position(peer).is_some() && !open.missing.contains_key(&peer) {
            let query = Control::QueryCommunicator { communicator: open.number, origin: open.origin };
            self.tell(peer, query);
        }
    }

    /// The error of an operation with `peer`, which has said that it does not have communicator `number`.
    pub(crate) fn explain_missing_communicator(&mut self, number: u64, peer: usize) -> Error {
        let failure = self.communicators.find(number).and_then(|open| open.creation_failure.clone());
        failure.unwrap_or_else(|| describe_missing_communicator(peer))
    }

    /// Answers only if this rank does not have the communicator, and is not about to.
    pub(crate) fn handle_communicator_query(&mut self, peer: usize, communicator: u64, origin: u64) {
        if communicator == 0 || self.communicators.by_number.contains_key(&communicator) {
        } else if let Some(creation) = self.find_creation(origin) {
            creation.queries.push((peer, communicator));
        } else {
            self.post_letter(peer, Place::Last, Control::NoCommunicator { communicator }, &[]);
        }
    }

    pub(crate) fn handle_no_communicator(&mut self, peer: usize, number: u64) {
        let Some(&index) = self.communicators.by_number.get(&number) else { return };
        let cause = self.explain_missing_communicator(number, peer);
        if self.communicators.open[index].missing.insert(peer, cause.clone()).is_some() {
            return;
        }
        self.peers.get(peer).missing_communicators += 1;
        self.update_fast_path(peer);
        self.record_revocation(index, peer, &cause);
        self.cancel_unmatched(&cause, |pattern| {
            pattern.context.communicator() == number
                && pattern.peer() == Some(peer)
                && OWNED_CHANNELS.contains(&pattern.context.channel())
        });
        self.probe_waiters.wake_all(&mut self.wakers);
    }
}
