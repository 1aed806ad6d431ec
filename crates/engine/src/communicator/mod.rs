//! What the engine knows of each communicator that exists on this rank.
//!
//! Nothing is kept for a communicator that has been freed. A frame that names an unknown one is therefore either early
//! or late. It can be early only while this rank is creating a communicator, since no rank finishes a creation before
//! every member has begun it. So such frames wait for the creations in progress, and are refused otherwise.

mod any_source;
mod calls;
mod creation;
mod revocation;

use std::collections::VecDeque;

pub use calls::{CallId, Signature};
pub(crate) use calls::{SIGNATURE_BITS, describe_call};
pub use creation::CreationId;
use polyrail_link::{Error, Link, ReleaseExcess, ShrinkingSlab};
use polyrail_strategy::Place;
pub(crate) use revocation::decode_cause;
use rustc_hash::FxHashMap;

use self::calls::Calls;
use self::creation::{Creation, EarlyFrame};
use crate::matching::{Body, Message};
use crate::state::State;
use crate::wire::{Control, Refusal};
use crate::{Channel, Context, Core, Group, Pattern};

/// The channels whose messages only a [`Core::open_communicator`]'s owner can receive.
const OWNED_CHANNELS: [Channel; 4] = [Channel::User, Channel::Active, Channel::Collective, Channel::Internal];

/// A communicator that is open on this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommunicatorId(usize);

struct Communicator {
    number: u64,
    /// Identifies the kind of call that created it. See [`Core::begin_creation`].
    origin: u64,
    ref_count: usize,
    /// The ranks that its any-source receives may hear from.
    peers: Group,
    /// Whether the rails watch all of `peers`.
    is_watched: bool,
    /// The failures of peers that no any-source receive has reported yet.
    unreported: VecDeque<Error>,
    /// Why each rank, this one included, takes no more part in its collectives.
    revocations: FxHashMap<usize, Error>,
    /// The members that do not have it, since they failed to create it or have freed it.
    missing: FxHashMap<usize, Error>,
    /// Why a creation with its origin has failed on some rank.
    creation_failure: Option<Error>,
    calls: Calls,
}

#[derive(Default)]
pub(crate) struct Communicators {
    open: ShrinkingSlab<Communicator>,
    by_number: FxHashMap<u64, usize>,
    /// The open communicators that have any revocation.
    revoked_count: usize,
    /// The collective calls in flight with tag 0, on all of them.
    sequenced_count: usize,
    /// In progress on this rank, oldest first.
    creations: Vec<Creation>,
    creation_count: u64,
}

impl Communicators {
    fn find(&mut self, number: u64) -> Option<&mut Communicator> {
        self.open.get_mut(*self.by_number.get(&number)?)
    }
}

impl<L: Link> Core<L> {
    /// Opens communicator `number`, whose any-source receives may hear from `peers`. The world, which is number 0, has
    /// any `origin`. Every other must be opened during the [creation](Self::begin_creation) with that `origin`.
    pub fn open_communicator(&mut self, number: u64, origin: u64, peers: Group) -> CommunicatorId {
        let state = &mut self.state;
        // In a dry run, all communicators may get one number.
        if let Some(&index) = state.communicators.by_number.get(&number) {
            self.retain_communicator(CommunicatorId(index));
            return CommunicatorId(index);
        }
        let unreported = state.collect_failures(&peers);
        let (revocations, missing, calls) = Default::default();
        let index = state.communicators.open.insert(Communicator {
            number,
            origin,
            ref_count: 1,
            peers,
            is_watched: false,
            unreported,
            revocations,
            missing,
            creation_failure: None,
            calls,
        });
        state.communicators.by_number.insert(number, index);
        state.apply_early_frames(index);
        self.settle();
        CommunicatorId(index)
    }

    /// Keeps the communicator open for one more [`release_communicator`](Self::release_communicator).
    #[inline]
    pub fn retain_communicator(&mut self, id: CommunicatorId) {
        self.state.communicators.open[id.0].ref_count += 1;
    }

    /// Frees the communicator if this was its last reference, and refuses the messages that wait on it.
    pub fn release_communicator(&mut self, id: CommunicatorId) {
        let (state, index) = (&mut self.state, id.0);
        state.communicators.open[index].ref_count -= 1;
        if state.communicators.open[index].ref_count > 0 {
            return;
        }
        let freed = state.communicators.open.remove(index);
        state.communicators.by_number.remove(&freed.number);
        state.communicators.by_number.release_excess();
        state.communicators.revoked_count -= usize::from(!freed.revocations.is_empty());
        for &rank in freed.missing.keys() {
            state.peers.get(rank).missing_communicators -= 1;
            state.update_fast_path(rank);
        }
        state.refuse_stored_messages(freed.number, &OWNED_CHANNELS, freed.revocations.is_empty());
        self.settle();
    }
}

impl State {
    /// Whether a receive may still be posted for a message that arrives in `context` and matches none now.
    #[inline(always)]
    pub(crate) fn is_receivable(&mut self, context: Context) -> bool {
        (context.communicator() == 0 && self.communicators.revoked_count == 0) || self.check_receivable(context)
    }

    #[inline(never)]
    fn check_receivable(&mut self, context: Context) -> bool {
        let (number, rank) = (context.communicator(), self.rank);
        match self.communicators.find(number) {
            Some(open) if open.revocations.is_empty() => true,
            Some(open) => context.channel() != Channel::Collective || !open.revocations.contains_key(&rank),
            None if number == 0 || !OWNED_CHANNELS.contains(&context.channel()) => true,
            None => self.defer_early_frame(number, EarlyFrame::Message),
        }
    }

    /// Why `rank` will never use the communicator of `context`, if it has said so.
    pub(crate) fn find_missing_cause(&mut self, context: Context, rank: usize) -> Option<Error> {
        if self.peers.get(rank).missing_communicators == 0 || !OWNED_CHANNELS.contains(&context.channel()) {
            return None;
        }
        self.communicators.find(context.communicator())?.missing.get(&rank).cloned()
    }

    fn refuse_stored_messages(&mut self, number: u64, channels: &[Channel], reports_collectives: bool) {
        for &channel in channels {
            let any_message = Pattern::new(Context::new(number, channel), None, None);
            while let Some(id) = self.unexpected.find(&any_message) {
                let message = self.unstore(id);
                if channel == Channel::Collective && reports_collectives {
                    self.note_never_received(&message);
                }
                self.refuse_message(message);
            }
        }
    }

    /// Drops a message whose communicator has been freed or revoked here, and lets its sender know.
    #[cold]
    pub(crate) fn refuse_message(&mut self, message: Message) {
        let sender = message.pattern.sender();
        // What polyrail itself sent is left over only after a failure, which has been reported.
        if matches!(message.pattern.context.channel(), Channel::User | Channel::Active) {
            self.note_never_received(&message);
        }
        match &message.body {
            Body::Eager(_) => self.release_credit(sender, message.len),
            // Behind this rank's revocation, which has the cause.
            Body::Offered(offer) if !self.peers.get(sender).is_gone() => {
                let refusal = Control::Refuse { sender: offer.sender, reason: Refusal::NoCommunicator };
                self.post_letter(sender, Place::Last, refusal, &[]);
            }
            Body::Lent(send) => self.fail(*send, describe_missing_communicator(sender)),
            _ => self.release_body(message),
        }
    }
}

/// The error of an operation with `rank`, which has said that it does not have the communicator.
fn describe_missing_communicator(rank: usize) -> Error {
    Error::invalid(format!("rank {rank} has dropped this communicator, or failed to create it")).with_peer(rank)
}
