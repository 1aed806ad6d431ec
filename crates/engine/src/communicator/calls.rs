//! The order of a communicator's collective calls, and the check that all ranks make the same ones.
//!
//! The messages of a call match on its [`CallId`]. Calls with tag 0 are numbered, and run concurrently. Calls with
//! another tag run one after another, so that nothing has to be remembered of a tag that is not in use.
//!
//! Each message also carries its call's [`Signature`], which the receiver compares with its own. Ranks that disagree
//! may wait for each other without exchanging any message, so a numbered call that stalls sends its signature to the
//! ranks that it waits for.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};

use polyrail_link::settings::Operation;
use polyrail_link::{Error, ErrorKind, Link, ReleaseExcess};
use polyrail_strategy::Place;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::CommunicatorId;
use crate::op::Role;
use crate::state::State;
use crate::wire::Control;
use crate::{Channel, Context, Core, OpId, Pattern};

/// The low bits of a collective's message tag, which take no part in matching.
pub(crate) const SIGNATURE_BITS: u32 = 31;
const DIGEST_BITS: u32 = SIGNATURE_BITS - 4;
/// The largest prime below 2^27. Calls that differ in one argument have different digests, unless by a multiple of it.
const DIGEST_MODULUS: u64 = 134_217_689;
const DIGEST_MULTIPLIER: u64 = 82_951_117;
/// The bit of a message tag that tells the program's tag from a sequence number.
const TAGGED: u64 = 1 << 63;

/// The operation of a collective call, and a digest of the arguments that all ranks must share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature(u32);

impl Signature {
    /// The signature of a call of `operation` with these arguments.
    pub fn new(operation: Operation, arguments: impl IntoIterator<Item = usize>) -> Self {
        let add = |digest, value: usize| (digest * DIGEST_MULTIPLIER + value as u64 % DIGEST_MODULUS) % DIGEST_MODULUS;
        Self((operation as u32) << DIGEST_BITS | arguments.into_iter().fold(0, add) as u32)
    }

    /// The signature that a collective's message with this tag carries.
    pub fn of_tag(tag: u64) -> Self {
        Self((tag % (1 << SIGNATURE_BITS)) as u32)
    }

    /// The signature as a number, for use among the arguments of another.
    pub fn to_bits(self) -> usize {
        self.0 as usize
    }

    /// The operation, unless a peer has sent an invalid one.
    pub fn operation(self) -> Option<Operation> {
        Operation::all().nth((self.0 >> DIGEST_BITS) as usize)
    }

    /// Says how this signature of `rank` differs from `other`, which is that of `peer`.
    pub fn describe_mismatch(self, rank: usize, other: Self, peer: usize) -> String {
        match (self.operation(), other.operation()) {
            (Some(local), Some(remote)) if local != remote => {
                format!("rank {peer} called {remote} where rank {rank} called {local}")
            }
            _ => format!("ranks {peer} and {rank} disagree on the root, the length, the element or the reduction"),
        }
    }
}

/// A collective call on one communicator, from [`Core::begin_call`] until [`Core::end_call`].
#[derive(Clone, Copy, Debug)]
pub enum CallId {
    /// The call with tag 0 that has this sequence number.
    Numbered(u64),
    /// The oldest call with this other tag.
    Tagged(u32),
}

impl CallId {
    /// The tag of the call's messages. Two numbered calls share one only if 2^32 are in flight.
    #[inline(always)]
    pub fn to_tag(self, signature: Signature) -> u64 {
        u64::from(signature.0)
            | match self {
                Self::Numbered(sequence) => u64::from(sequence as u32) << SIGNATURE_BITS,
                Self::Tagged(tag) => TAGGED | u64::from(tag) << SIGNATURE_BITS,
            }
    }
}

/// The operation and the program's tag of the collective that a message with this tag belongs to.
pub(crate) fn describe_call(tag: u64) -> Option<String> {
    let program_tag = if tag & TAGGED == 0 { 0 } else { (tag >> SIGNATURE_BITS) as u32 };
    Some(format!("{} with tag {program_tag}", Signature::of_tag(tag).operation()?))
}

#[derive(Default)]
pub(super) struct Calls {
    /// The sequence number of the first of `signatures`. Every earlier call has ended.
    oldest: u64,
    /// Of each numbered call from the oldest in flight on. `None` once it has ended.
    signatures: VecDeque<Option<Signature>>,
    /// For each tag with a call in progress, the operations that its later calls wait on.
    waiting_by_tag: FxHashMap<u32, VecDeque<u32>>,
    /// The sends and receives of the calls in flight, among others that have ended since.
    operations: Vec<u32>,
    /// The oldest numbered call at the last check, and how many checks have found it there since.
    stall: Option<(u64, u64)>,
}

impl<L: Link> Core<L> {
    /// Starts the next collective call with `tag`. It may post nothing before the returned operation, if any, has ended.
    #[inline(always)]
    pub fn begin_call(&mut self, id: CommunicatorId, tag: u32, signature: Signature) -> (CallId, Option<OpId>) {
        if tag != 0 {
            return (CallId::Tagged(tag), self.state.begin_tagged_call(id.0, tag));
        }
        self.state.communicators.sequenced_count += 1;
        let calls = &mut self.state.communicators.open[id.0].calls;
        let sequence = calls.oldest + calls.signatures.len() as u64;
        calls.signatures.push_back(Some(signature));
        (CallId::Numbered(sequence), None)
    }

    /// Notes that `op` is a send or receive of a call in flight, so that a revocation or a mismatch can cancel it.
    #[inline(always)]
    pub fn add_call_operation(&mut self, id: CommunicatorId, op: OpId) {
        let operations = &mut self.state.communicators.open[id.0].calls.operations;
        if operations.len() == operations.capacity() {
            return self.state.compact_call_operations(id.0, op.0);
        }
        operations.push(op.0);
    }

    /// Ends a call, none of whose operations is left.
    #[inline(always)]
    pub fn end_call(&mut self, id: CommunicatorId, call: CallId) {
        let communicators = &mut self.state.communicators;
        let calls = &mut communicators.open[id.0].calls;
        match call {
            CallId::Numbered(_) if calls.signatures.len() == 1 && calls.waiting_by_tag.is_empty() => {
                communicators.sequenced_count -= 1;
                calls.oldest += 1;
                calls.signatures.clear();
                calls.operations.clear();
            }
            _ => self.end_concurrent_call(id.0, call),
        }
    }

    #[inline(never)]
    fn end_concurrent_call(&mut self, index: usize, call: CallId) {
        let communicators = &mut self.state.communicators;
        let (calls, mut next_call) = (&mut communicators.open[index].calls, None);
        match call {
            CallId::Numbered(sequence) => {
                communicators.sequenced_count -= 1;
                calls.signatures[(sequence - calls.oldest) as usize] = None;
                while calls.signatures.front() == Some(&None) {
                    calls.signatures.pop_front();
                    calls.oldest += 1;
                }
            }
            CallId::Tagged(tag) => {
                next_call = calls.waiting_by_tag.get_mut(&tag).and_then(VecDeque::pop_front);
                if next_call.is_none() {
                    calls.waiting_by_tag.remove(&tag);
                }
            }
        }
        if calls.signatures.len() <= 1 && calls.waiting_by_tag.is_empty() {
            calls.signatures.release_excess();
            calls.waiting_by_tag.release_excess();
            if calls.signatures.is_empty() {
                calls.operations.clear();
                calls.operations.release_excess();
            }
        }
        if let Some(op) = next_call {
            self.state.finish(op);
            self.settle();
        }
    }

    /// Whether [`check_stalled_calls`](Self::check_stalled_calls) has anything to check.
    #[inline]
    pub fn has_numbered_calls(&self) -> bool {
        self.state.communicators.sequenced_count > 0
    }

    /// Sends the signature of each communicator's oldest numbered call to the ranks that it waits for, if it was the
    /// oldest at the last check too. Call it at regular intervals while idle.
    ///
    /// A rank that has not begun the call keeps nothing, so the signature is sent again each time the wait has doubled.
    pub fn check_stalled_calls(&mut self) {
        let (state, mut stalled) = (&mut self.state, Vec::new());
        for (index, open) in state.communicators.open.iter_mut() {
            let calls = &mut open.calls;
            let Some(&Some(signature)) = calls.signatures.front() else { continue };
            let check_count = calls.stall.filter(|stall| stall.0 == calls.oldest).map_or(0, |stall| stall.1 + 1);
            calls.stall = Some((calls.oldest, check_count));
            if check_count.is_power_of_two() {
                stalled.push((index, open.number, open.origin, calls.oldest, signature));
            }
        }
        for (index, communicator, origin, sequence, signature) in stalled {
            let patterns = state.iter_call_operations(index).map(|(_, pattern)| pattern);
            let awaited = patterns.filter(|pattern| belongs_to_call(pattern, sequence)).map(|pattern| pattern.sender());
            for peer in awaited.collect::<BTreeSet<_>>() {
                state.post_letter(
                    peer,
                    Place::Last,
                    Control::CheckCall { communicator, origin, sequence, signature },
                    &[],
                );
            }
        }
        self.settle();
    }
}

fn belongs_to_call(pattern: &Pattern, sequence: u64) -> bool {
    pattern.tag() == Some(CallId::Numbered(sequence).to_tag(Signature::default()))
}

impl State {
    #[inline(never)]
    fn begin_tagged_call(&mut self, index: usize, tag: u32) -> Option<OpId> {
        if let Entry::Vacant(entry) = self.communicators.open[index].calls.waiting_by_tag.entry(tag) {
            entry.insert(VecDeque::new());
            return None;
        }
        let op = self.admit_local(Role::Task);
        self.communicators.open[index].calls.waiting_by_tag.entry(tag).or_default().push_back(op);
        Some(OpId(op))
    }

    /// The unmatched sends and receives of the communicator's collectives. One may come more than once.
    fn iter_call_operations(&self, index: usize) -> impl Iterator<Item = (u32, Pattern)> {
        let open = &self.communicators.open[index];
        let context = Context::new(open.number, Channel::Collective);
        let unmatched = open.calls.operations.iter().filter(|&&op| self.is_unmatched(op));
        unmatched.map(|&op| (op, self.ops[op as usize].pattern)).filter(move |(_, pattern)| pattern.context == context)
    }

    /// Adds `op` to a full list, which then has room for as many again as are still unmatched.
    #[cold]
    fn compact_call_operations(&mut self, index: usize, op: u32) {
        let open = &mut self.communicators.open[index];
        let (context, mut operations) =
            (Context::new(open.number, Channel::Collective), std::mem::take(&mut open.calls.operations));
        operations.retain(|&op| self.is_unmatched(op) && self.ops[op as usize].pattern.context == context);
        operations.sort_unstable();
        operations.dedup();
        operations.reserve(operations.len() + 1);
        operations.push(op);
        self.communicators.open[index].calls.operations = operations;
    }

    pub(super) fn cancel_collective_operations(
        &mut self,
        index: usize,
        cause: &Error,
        is_chosen: impl Fn(&Pattern) -> bool,
    ) {
        let chosen = self.iter_call_operations(index).filter(|(_, pattern)| is_chosen(pattern));
        for (op, _) in chosen.collect::<Vec<_>>() {
            self.cancel(op, cause.clone());
        }
    }

    /// Answers if this rank will never send what `peer` waits for in that call, or receive what it offers.
    pub(crate) fn handle_check_call(
        &mut self,
        peer: usize,
        communicator: u64,
        origin: u64,
        sequence: u64,
        remote: Signature,
    ) {
        let Some(open) = self.communicators.find(communicator) else {
            return self.handle_communicator_query(peer, communicator, origin);
        };
        let position = sequence.checked_sub(open.calls.oldest);
        let signature = match position.map(|position| open.calls.signatures.get(position as usize)) {
            Some(None) => return,
            Some(Some(&Some(local))) if local == remote => return,
            Some(Some(&local)) => local,
            None => None,
        };
        self.post_letter(peer, Place::Last, Control::CallStatus { communicator, sequence, signature }, &[]);
    }

    /// The answer follows all that `peer` has sent, so if the ranks agree, nothing is unmatched any more.
    pub(crate) fn handle_call_status(&mut self, peer: usize, number: u64, sequence: u64, remote: Option<Signature>) {
        let Some(&index) = self.communicators.by_number.get(&number) else { return };
        let (calls, rank) = (&self.communicators.open[index].calls, self.rank);
        let position = sequence.checked_sub(calls.oldest);
        let Some(&Some(local)) = position.and_then(|position| calls.signatures.get(position as usize)) else { return };
        let text = match remote {
            Some(remote) => local.describe_mismatch(rank, remote, peer),
            None => format!(
                "rank {peer} has finished this call without rank {rank}, so they disagree on the operation, the root, \
                 the length, the element or the reduction"
            ),
        };
        let cause = Error::from(ErrorKind::Mismatch(text)).with_peer(peer);
        self.cancel_collective_operations(index, &cause, |pattern| {
            pattern.sender() == peer && belongs_to_call(pattern, sequence)
        });
    }
}
