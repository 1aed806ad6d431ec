//! The frames that engines exchange. The first byte tells the kinds apart.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::relay::Announcement;
use crate::{Atomic, Context, Signature};

const EAGER: u8 = 1;
const CONTROL: u8 = 2;
const QUESTION: u8 = 3;
const ANSWER: u8 = 4;
/// An eager frame is its kind and context in one word, the tag in another, and then the payload.
pub(crate) const EAGER_HEADER: usize = 16;
const MAX_CONTROL: usize = 96;

/// The frames that are not worth a layout of their own. Some are followed by trailing bytes.
///
/// `sender`, `receiver` and `id` are the numbers that each end gave its half of a bulk move.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// A message waits at the sender. A ticket for it may follow.
    Offer { context: u64, tag: u64, len: usize, sender: u32, serial: u64 },
    /// An offer that is followed by its payload, which is no larger than an envelope.
    TinyOffer { context: u64, tag: u64, sender: u32, serial: u64 },
    /// A message that goes to several ranks waits at the sender.
    Announce { context: u64, tag: u64, len: usize, announcement: Announcement },
    /// Send the bytes `from..to`, in whole elements. A ticket for the receiver's buffer may follow.
    Accept { sender: u32, receiver: u32, from: usize, to: usize, element: u32 },
    /// This many bytes of your move are done.
    Moved { id: u32, bytes: usize },
    /// Drop that offer if it is unmatched.
    Retract { serial: u64 },
    /// That offer will never match.
    Refuse { sender: u32, reason: Refusal },
    /// The payload of that offer follows, at the cost of credit.
    Payload { serial: u64 },
    /// Forget the ticket of that offer if it is unmatched, since its payload is about to move to other memory.
    DropTicket { serial: u64 },
    /// I have forgotten the ticket of your move.
    TicketDropped { sender: u32 },
    /// There is room for this much more eager data.
    Credit(usize),

    /// I take no more part in that communicator's collectives. The cause follows.
    Revoke { communicator: u64 },
    /// I wait for you in that collective call, which has this signature here.
    CheckCall { communicator: u64, origin: u64, sequence: u64, signature: Signature },
    /// That call has this other signature here, or else has ended.
    CallStatus { communicator: u64, sequence: u64, signature: Option<Signature> },
    /// I have failed to create a communicator with that origin. The cause follows.
    CreationFailed { origin: u64 },
    /// Do you have that communicator?
    QueryCommunicator { communicator: u64, origin: u64 },
    /// I do not have that communicator, and never will.
    NoCommunicator { communicator: u64 },

    /// May I use that region?
    Attach { secret: u64, lease: u32 },
    /// Yes, until it is recalled. A ticket may follow.
    Grant { lease: u32, terms: Terms },
    /// There is no such region.
    Deny { lease: u32 },
    /// The region is closing: release it when your transfers have ended.
    Recall { secret: u64 },
    /// I have finished with the region.
    Release { region: u32 },
    /// Send me the bytes `from..to` of what starts at `offset`. A ticket for my buffer may follow.
    Get { region: u32, offset: usize, from: usize, to: usize, id: u32 },
    /// Read the bytes `from..to` with the ticket that follows, into what starts at `offset`.
    Take { region: u32, offset: usize, from: usize, to: usize, id: u32 },
    /// Apply this, and send me the old value.
    Atomic { region: u32, offset: usize, atomic: Atomic, id: u32 },
    /// The old value for your atomic follows.
    Reply { id: u32 },
    /// I have finished a transfer on your region.
    Touched { region: u32, offset: usize, len: usize, wrote: bool },

    /// I am shutting down, and have sent all my envelopes.
    Closing,
    /// All my operations have ended.
    Closed,
    /// Everything that you sent before `Closed` has arrived.
    Farewell,
    /// I am giving up. The cause follows.
    Failed,

    /// The frame of an envelope follows.
    Stamped(crate::Stamp),
}

/// Why an offer will never match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// Its sender asked for that.
    Retracted,
    /// Its receiver is shutting down.
    Closing,
    /// Its receiver has freed or revoked the communicator, or never had it.
    NoCommunicator,
}

/// What a lease on a region allows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// The owner's number for the region.
    pub(crate) region: u32,
    pub(crate) len: usize,
    pub(crate) writable: bool,
    /// The region's address modulo 8, which decides where atomics are possible.
    pub(crate) misalignment: u8,
    /// Whether the owner wants to hear of each transfer.
    pub(crate) notify: bool,
    /// Whether to release the lease as soon as it is idle.
    pub(crate) brief: bool,
}

pub(crate) enum Frame<'a> {
    Eager { context: Context, tag: u64, payload: &'a [u8] },
    Other(&'a [u8]),
}

/// A frame that is no eager message, with its trailing bytes.
pub(crate) enum Other<'a> {
    Question(Question, &'a [u8]),
    Answer(Answer, &'a [u8]),
    Control(Control, &'a [u8]),
}

/// A small put, whose bytes follow, or else a small get.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Question([u64; 3]);

/// Ends a small put, or a small get whose bytes follow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Answer(u64);

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(crate) fn parse(bytes: &'a [u8]) -> Self {
        match split::<[u64; 2]>(bytes).map(|(header, payload)| (header.map(u64::from_le), payload)) {
            Some(([first, tag], payload)) if first as u8 == EAGER => {
                Self::Eager { context: Context(first >> 8), tag, payload }
            }
            _ => Self::Other(bytes),
        }
    }
}

impl<'a> Other<'a> {
    #[inline(always)]
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        match bytes.split_first()? {
            (&QUESTION, _) => split(bytes).map(|(question, data)| Self::Question(question, data)),
            (&ANSWER, _) => split(bytes).map(|(answer, data)| Self::Answer(answer, data)),
            (&CONTROL, rest) => {
                postcard::take_from_bytes(rest).ok().map(|(control, trailing)| Self::Control(control, trailing))
            }
            _ => None,
        }
    }
}

#[inline(always)]
fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    bytes.split_at_checked(size_of::<T>()).map(|(head, rest)| (bytemuck::pod_read_unaligned(head), rest))
}

impl Question {
    #[inline(always)]
    pub(crate) fn new(region: u32, offset: usize, wanted: usize, op: u32) -> Self {
        let first = u64::from(op) << 32 | (wanted as u64) << 8 | u64::from(QUESTION);
        Self([first, u64::from(region), offset as u64].map(u64::to_le))
    }

    /// The region, the offset, and the bytes that a get wants.
    #[inline(always)]
    pub(crate) fn range(&self) -> (u32, usize, usize) {
        let [first, region, offset] = self.0.map(u64::from_le);
        (region as u32, offset as usize, (first as u32 >> 8) as usize)
    }

    #[inline(always)]
    pub(crate) fn answer(&self) -> Answer {
        Answer((u64::from_le(self.0[0]) >> 32 << 32 | u64::from(ANSWER)).to_le())
    }
}

impl Answer {
    /// The initiator's operation.
    #[inline(always)]
    pub(crate) fn op(&self) -> u32 {
        (u64::from_le(self.0) >> 32) as u32
    }
}

#[inline(always)]
pub(crate) fn eager_header(context: Context, tag: u64) -> [u8; EAGER_HEADER] {
    bytemuck::cast([(context.0 << 8 | u64::from(EAGER)).to_le(), tag.to_le()])
}

impl Control {
    /// Passes the encoded frame to `consume`.
    #[inline]
    pub(crate) fn encoded<T>(&self, consume: impl FnOnce(&[u8]) -> T) -> T {
        let mut bytes = [CONTROL; MAX_CONTROL];
        let len = postcard::to_slice(self, &mut bytes[1..]).expect("every control frame fits").len();
        consume(&bytes[..=len])
    }
}
