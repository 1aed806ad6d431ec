//! What starts every message.

use bytemuck::{Pod, Zeroable};
use polyrail_link::Label;

/// What a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Kind {
    /// A frame for the engine.
    Frame,
    /// A label and a whole chunk.
    Chunk,
    /// A piece of a chunk that is too long for one message.
    Fragment,
    /// A chunk that waits in the sender's memory, in the rail's own format.
    Offer,
    /// The answer to an offer, in the rail's own format.
    Receipt,
    /// Asks for a [`Kind::Credit`] once all earlier messages have been taken.
    Flush,
    /// The sender's last message: it is about to close its end, or answers one who is.
    Farewell,
    /// Only a header, which says how much the sender has taken.
    Credit,
    /// Asks for a [`Kind::Credit`] at once.
    Query,
    /// The sender counts the receiver as failed, and has stopped accessing its memory.
    Reset,
    /// The header of a chunk that the library's own rendezvous protocol moves.
    Rendezvous,
    /// Only a header, which tests the way to the peer, or keeps it awake.
    Probe,
}

impl Kind {
    /// Whether it has a position in the sender's stream, so that its loss leaves a gap.
    #[inline]
    pub(crate) fn is_ordered(self) -> bool {
        self as u8 <= Self::Farewell as u8
    }
}

/// The first bytes of every message, in the byte order of the job's hosts.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// Shows that the sender knows the job's secret.
    pub(crate) proof: u64,
    /// The sender's rank above the kind's byte.
    origin: u32,
    /// Where the message starts in the sender's stream.
    pub(crate) position: u16,
    /// How far the sender has got in the receiver's stream.
    pub(crate) taken: u16,
}

impl Header {
    /// Its size on the wire.
    pub const LEN: usize = size_of::<Self>();
    /// The number of ranks that it can tell apart.
    pub(crate) const RANKS: usize = 1 << 24;

    #[inline]
    pub(crate) fn new(proof: u64, sender: usize, kind: Kind, position: u16, taken: u16) -> Self {
        Self { proof, origin: (sender as u32) << 8 | kind as u32, position, taken }
    }

    #[inline]
    pub(crate) fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = message.split_at_checked(Self::LEN)?;
        Some((bytemuck::pod_read_unaligned(header), rest))
    }

    #[inline]
    pub(crate) fn sender(self) -> usize {
        (self.origin >> 8) as usize
    }

    /// What the message is, if it is anything.
    #[inline]
    pub fn kind(self) -> Option<Kind> {
        Kind::from_repr(self.origin as u8)
    }

    /// Its form on the wire.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// The short form of a frame's [`Header`], for where no stranger can send: the sender, and the counters' low bits.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct Brief(u32);

impl Brief {
    /// Its size on the wire.
    pub(crate) const LEN: usize = size_of::<Self>();
    /// The number of ranks that it can tell apart.
    pub const RANKS: usize = 1 << (32 - 2 * Self::BITS);
    /// Enough for four windows.
    const BITS: u32 = 10;
    const MASK: u16 = (1 << Self::BITS) - 1;

    /// The short form of `header`, if that is a frame's.
    #[inline]
    pub fn of(header: Header) -> Option<Self> {
        let [position, taken] = [header.position, header.taken].map(|counter| u32::from(counter & Self::MASK));
        let fields = ((header.sender() as u32) << Self::BITS | taken) << Self::BITS | position;
        (header.kind() == Some(Kind::Frame)).then_some(Self(fields))
    }

    #[inline]
    pub(crate) fn sender(self) -> usize {
        (self.0 >> (2 * Self::BITS)) as usize
    }

    /// The whole `position` and `taken`, given values that they are not below, and not far above.
    #[inline]
    pub(crate) fn counters(self, (position, taken): (u16, u16)) -> (u16, u16) {
        let widen = |low: u32, floor: u16| floor.wrapping_add((low as u16).wrapping_sub(floor) & Self::MASK);
        (widen(self.0, position), widen(self.0 >> Self::BITS, taken))
    }
}

/// The size of a label on the wire.
pub const LABEL_LEN: usize = 16;

/// A label's form on the wire.
pub fn encode_label(label: Label) -> [u8; LABEL_LEN] {
    bytemuck::cast([label.message, label.offset])
}

/// The label at the start of `bytes`, and what follows it.
pub fn decode_label(bytes: &[u8]) -> Option<(Label, &[u8])> {
    let (label, rest) = bytes.split_at_checked(LABEL_LEN)?;
    let [message, offset] = bytemuck::pod_read_unaligned(label);
    Some((Label { message, offset }, rest))
}
