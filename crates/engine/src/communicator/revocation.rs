//! Ranks that give up on a communicator's collectives, so that nobody waits for them there.
//!
//! A revocation follows the messages that its rank sent before, so it fails only what can no longer complete.

use polyrail_link::{Error, ErrorKind, Link};
use polyrail_strategy::Place;
use serde::{Deserialize, Serialize};

use super::CommunicatorId;
use super::creation::EarlyFrame;
use crate::inbox::Violation;
use crate::state::State;
use crate::wire::Control;
use crate::{Channel, Core};

/// The bytes of a cause's text that peers are told. Every rail's frames hold this much.
const MAX_TEXT: usize = 480;

/// An error on the wire.
#[derive(Serialize, Deserialize)]
enum Cause<'a> {
    PeerFailed(usize, &'a str),
    PeerLeft(usize),
    Mismatch(&'a str),
    Panicked(&'a str),
    Other(&'a str),
}

fn truncate_text(text: &str) -> &str {
    let end = (0..=MAX_TEXT).rev().find(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}

fn encode_cause(error: &Error) -> Vec<u8> {
    let text = error.kind().to_string();
    let cause = match error.kind() {
        ErrorKind::PeerFailed { rank, cause } => Cause::PeerFailed(*rank, truncate_text(cause)),
        ErrorKind::PeerLeft { rank } => Cause::PeerLeft(*rank),
        ErrorKind::Mismatch(_) => Cause::Mismatch(truncate_text(&text)),
        ErrorKind::Panicked(_) => Cause::Panicked(truncate_text(&text)),
        _ => Cause::Other(truncate_text(&text)),
    };
    postcard::to_stdvec(&cause).expect("a cause is plain data")
}

pub(crate) fn decode_cause(bytes: &[u8]) -> Result<Error, Violation> {
    Ok(Error::from(match postcard::from_bytes(bytes).map_err(|_| Violation)? {
        Cause::PeerFailed(rank, cause) => ErrorKind::PeerFailed { rank, cause: cause.into() },
        Cause::PeerLeft(rank) => ErrorKind::PeerLeft { rank },
        Cause::Mismatch(text) => ErrorKind::Mismatch(text.into()),
        Cause::Panicked(text) => ErrorKind::Panicked(text.into()),
        Cause::Other(text) => ErrorKind::Transport(text.into()),
    }))
}

impl<L: Link> Core<L> {
    /// Tells `members` that this rank takes no more part in the communicator's collectives. Their unmatched operations
    /// with this rank fail with `cause`, and so do its own. Only the first call counts.
    pub fn revoke(&mut self, id: CommunicatorId, members: impl Iterator<Item = usize>, cause: &Error) {
        let state = &mut self.state;
        if state.check_open().is_ok() && state.record_revocation(id.0, state.rank, cause) {
            let communicator = state.communicators.open[id.0].number;
            state.send_cause(members, Control::Revoke { communicator }, cause);
            state.refuse_stored_messages(communicator, &[Channel::Collective], false);
            self.settle();
        }
    }

    /// The failure of a rank, which need not be a member, that other members have reported on this communicator.
    pub fn find_reported_failure(&self, id: CommunicatorId) -> Option<Error> {
        let open = &self.state.communicators.open[id.0];
        let mut causes = open.revocations.values().chain(&open.creation_failure);
        causes.find(|cause| matches!(cause.kind(), ErrorKind::PeerFailed { .. })).cloned()
    }

    /// Why this rank, or else `peer`, has revoked the communicator. A collective asks after each operation that it posts.
    #[inline(always)]
    pub fn find_revocation(&self, id: CommunicatorId, peer: usize) -> Option<&Error> {
        if self.state.communicators.revoked_count == 0 {
            return None;
        }
        let revocations = &self.state.communicators.open[id.0].revocations;
        revocations.get(&self.state.rank).or_else(|| revocations.get(&peer))
    }
}

impl State {
    /// Sends `control`, followed by `cause`, behind everything else to each of `members` that is still there.
    pub(super) fn send_cause(&mut self, members: impl Iterator<Item = usize>, control: Control, cause: &Error) {
        let cause = encode_cause(cause);
        for member in members {
            if member != self.rank && !self.peers.get(member).is_gone() {
                self.post_letter(member, Place::Last, control, &cause);
            }
        }
    }

    /// Cancels the collective operations that depend on `rank`. Returns false if it had revoked before.
    pub(super) fn record_revocation(&mut self, index: usize, rank: usize, cause: &Error) -> bool {
        let revocations = &mut self.communicators.open[index].revocations;
        if revocations.contains_key(&rank) {
            return false;
        }
        self.communicators.revoked_count += usize::from(revocations.is_empty());
        revocations.insert(rank, cause.clone());
        let is_own = rank == self.rank;
        self.cancel_collective_operations(index, cause, |pattern| is_own || pattern.sender() == rank);
        self.changed();
        true
    }

    pub(crate) fn handle_revoke(&mut self, peer: usize, number: u64, cause: Error) {
        match self.communicators.by_number.get(&number) {
            Some(&index) => _ = self.record_revocation(index, peer, &cause),
            None => _ = self.defer_early_frame(number, EarlyFrame::Revoke { peer, cause }),
        }
    }
}
