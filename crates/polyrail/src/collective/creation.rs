//! What all calls that create a communicator have in common.
//!
//! A communicator takes a number that one of its members has drawn, so that no two ranks need to agree on which are free.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use polyrail_collectives::{Collectives, Team, Tuning};
use polyrail_engine::{Context, CreationId, Group};
use polyrail_link::{Error, ErrorKind, Result};

use crate::Comm;

/// Added to a communicator's number, for the temporary one on which its members compare their tunings.
const VERIFIER_NUMBER: u64 = Context::COMMUNICATORS / 2;

/// The tags of the messages on a communicator's internal channel.
#[derive(Clone, Copy)]
pub(super) enum InternalTag {
    /// The digest of the ranks that the sender passed to `subset` or `between`.
    SubsetDigest,
    /// The outcome of that call, from its first rank.
    SubsetOutcome,
    /// The sender has called `survivors`.
    Presence,
    /// The number and the members that the sender holds for the communicator of survivors.
    Survivors,
}

/// Tells apart the creations on one parent that can be in progress on different ranks at the same time.
#[derive(Hash)]
pub(super) enum CreationKind {
    /// By collectives on the parent.
    AllRanks,
    /// Among the ranks that have this digest.
    Subset(u64),
    Survivors,
}

/// The creation of a communicator from `parent`, while it is in progress on this rank.
pub(super) struct Creation<'c> {
    parent: &'c Comm,
    origin: u64,
    id: Option<CreationId>,
}

pub(super) fn compute_digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(super) fn is_departure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerFailed { .. } | ErrorKind::PeerLeft { .. })
}

impl Comm {
    /// Runs `body`, in which no member may finish before every other has started. If it fails or panics, the ranks on
    /// which it has succeeded learn that this one lacks the communicator.
    pub(super) fn run_creation<T>(&self, kind: CreationKind, body: impl FnOnce(&Creation) -> Result<T>) -> Result<T> {
        let parent = matches!(kind, CreationKind::AllRanks).then_some(self.0.id);
        let origin = compute_digest((self.0.context.communicator(), kind));
        let id = Some(self.driver().with(|core| core.begin_creation(origin, parent)));
        let mut creation = Creation { parent: self, origin, id };
        let result = body(&creation);
        creation.end(result.as_ref().err());
        result
    }

    pub(super) fn draw_number(&self) -> Result<u64> {
        self.0.collectives.draw_number(self.world_rank())
    }

    pub(super) fn require_intra(&self, operation: &str) -> Result<()> {
        let refusal = || Error::invalid("an inter-communicator must be merged first").during(operation);
        self.remote_size().map_or(Ok(()), |_| Err(refusal()))
    }
}

impl Creation<'_> {
    fn end(&mut self, failure: Option<&Error>) {
        if let Some(id) = self.id.take() {
            let members = self.parent.0.collectives.team().everyone();
            self.parent.driver().with(|core| core.end_creation(id, members, failure));
        }
    }

    /// Opens the communicator of these ranks of the world, among which this one is.
    pub(super) fn open_with_members(&self, number: u64, local: Vec<usize>, remote: Option<Vec<usize>>) -> Result<Comm> {
        let (parent, local) = (self.parent, Group::new(local));
        let rank = local.position(parent.world_rank()).expect("a rank creates only what it belongs to");
        let team = Team::new(local, remote.map(Group::new), rank);
        self.open_verified(number, parent.0.collectives.derive(number, team, parent.tuning()), false)
    }

    /// Opens a communicator, and compares the ranks' selections unless those follow from the job's settings alone.
    pub(super) fn open_verified(&self, number: u64, collectives: Collectives, is_retuned: bool) -> Result<Comm> {
        let engine = self.parent.engine();
        let open = |number, collectives| Comm::open(engine.clone(), number, self.origin, Arc::new(collectives));
        let comm = open(number, collectives);
        let collectives = &comm.0.collectives;
        if !is_retuned && !collectives.tuning().has_added() {
            return Ok(comm);
        }
        let (number, trusted) = (number | VERIFIER_NUMBER, Tuning::new(engine.settings()));
        let verifier = open(number, collectives.derive(number, collectives.team().clone(), trusted));
        match verifier.gather_from_both_groups(collectives.fingerprint()) {
            Ok((local, remote)) if local.iter().chain(remote.iter().flatten()).any(|&other| other != local[0]) => {
                let cause = "the ranks disagree on the tuning of collectives, or on what its components offer";
                return Err(Error::from(ErrorKind::Mismatch(cause.into())).during("making a communicator"));
            }
            Ok(_) => {}
            // Other ranks may have finished, so this one keeps the communicator too. Its first collective fails.
            Err(error) if is_departure(&error) => comm.resign(&error),
            Err(error) => return Err(error),
        }
        Ok(comm)
    }
}

impl Drop for Creation<'_> {
    fn drop(&mut self) {
        if self.id.is_some() {
            let cause = format!("rank {} panicked while it created a communicator", self.parent.world_rank());
            self.end(Some(&ErrorKind::Panicked(cause).into()));
        }
    }
}
