//! The first message of every transfer. It says what comes, so that the receiver can check it and only then allocate.

use std::hash::{Hash, Hasher};

use crate::stamp::STAMP_SIZE;
use crate::{Label, Stamp};

/// The largest size of that message in bytes.
pub const PARCEL_SIZE: usize = WORD + INLINE_LIMIT + STAMP_SIZE;
/// A value up to this size travels in it.
pub const INLINE_LIMIT: usize = 248;

const WORD: usize = size_of::<u64>();
const KIND_MASK: u64 = 0b111;
const INLINE: u64 = 0;
const FOLLOWS: u64 = 1;
const FAILED: u64 = 2;
const EARLY: u64 = 3;
const UNCHANGED: u64 = 4;
const PROBE: u64 = 5;
const DIVERGED: u64 = 6;

/// Tells types and shapes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(u64);

impl Signature {
    /// The signature of whatever describes a type.
    pub fn of(description: impl Hash) -> Self {
        let mut hasher = rustc_hash::FxHasher::default();
        description.hash(&mut hasher);
        Self(hasher.finish() & !KIND_MASK)
    }
}

/// What the first message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Header<'a> {
    /// Here is the value, of at most [`INLINE_LIMIT`] bytes.
    Inline { signature: Signature, value: &'a [u8] },
    /// A value of `len` bytes follows, under a tag that this sender uses only once. If this is `early`, the value
    /// has yet to be made.
    Follows { signature: Signature, len: usize, tag: u64, early: bool },
    /// There is no value. The cause is cut to fit.
    Failed { cause: &'a [u8] },
    /// The receiver's cached copy is current.
    Unchanged,
    /// The send is blocked, and its header follows later. See [`Probe`](crate::Probe).
    Probe { label: Label },
    /// The sender has found that the two ranks disagree, and sends nothing more under this tag.
    Diverged { cause: &'a [u8] },
}

impl<'a> Header<'a> {
    /// Writes the message to [`PARCEL_SIZE`] bytes, and returns its length.
    #[inline]
    pub fn encode(self, parcel: &mut [u8]) -> usize {
        let numbers;
        let (word, body) = match self {
            Self::Inline { signature, value } => (signature.0 | INLINE, value),
            Self::Follows { signature, len, tag, early } => {
                numbers = [(len as u64).to_le_bytes(), tag.to_le_bytes()];
                (signature.0 | if early { EARLY } else { FOLLOWS }, numbers.as_flattened())
            }
            Self::Failed { cause } => (FAILED, &cause[..cause.len().min(INLINE_LIMIT)]),
            Self::Unchanged => (UNCHANGED, &[][..]),
            Self::Probe { label } => {
                numbers = label.map(u64::to_le_bytes);
                (PROBE, numbers.as_flattened())
            }
            Self::Diverged { cause } => (DIVERGED, &cause[..cause.len().min(INLINE_LIMIT)]),
        };
        parcel[..WORD].copy_from_slice(&word.to_le_bytes());
        parcel[WORD..][..body.len()].copy_from_slice(body);
        WORD + body.len()
    }

    /// Writes the message as [`encode`](Self::encode) does, followed by `stamp` if there is one.
    #[inline]
    pub fn encode_stamped(self, stamp: Option<Stamp>, parcel: &mut [u8]) -> usize {
        let len = self.encode(parcel);
        let Some(stamp) = stamp else { return len };
        parcel[len..][..STAMP_SIZE].copy_from_slice(&stamp.encode());
        len + STAMP_SIZE
    }

    /// Reads a message that ends in a stamp. Also returns the length of the message without the stamp.
    #[inline]
    pub fn decode_stamped(message: &'a [u8]) -> Option<(Self, Stamp, usize)> {
        let (header, stamp) = message.split_last_chunk()?;
        Some((Self::decode(header)?, Stamp::decode(*stamp), header.len()))
    }

    /// Reads a message.
    #[inline]
    pub fn decode(message: &'a [u8]) -> Option<Self> {
        let (word, body) = message.split_first_chunk()?;
        let word = u64::from_le_bytes(*word);
        let signature = Signature(word & !KIND_MASK);
        match (word & KIND_MASK, body.as_chunks()) {
            (INLINE, _) => Some(Self::Inline { signature, value: body }),
            (kind @ (FOLLOWS | EARLY), (&[len, tag], [])) => Some(Self::Follows {
                signature,
                len: u64::from_le_bytes(len).try_into().ok()?,
                tag: u64::from_le_bytes(tag),
                early: kind == EARLY,
            }),
            (FAILED, _) => Some(Self::Failed { cause: body }),
            (UNCHANGED, ([], [])) => Some(Self::Unchanged),
            (PROBE, (&[time, rank], [])) => Some(Self::Probe { label: [time, rank].map(u64::from_le_bytes) }),
            (DIVERGED, _) => Some(Self::Diverged { cause: body }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_survive_the_wire_and_a_long_cause_is_cut() {
        let (signature, mut parcel) = (Signature::of("f64"), [0; PARCEL_SIZE]);
        let inline = |value| Header::Inline { signature, value };
        let follows = |early| Header::Follows { signature, len: usize::MAX, tag: u64::MAX, early };
        let failed = |cause| Header::Failed { cause };
        let unchanged =
            [inline(&[]), inline(&[7; INLINE_LIMIT]), follows(false), follows(true)].map(|header| (header, header));
        for (sent, received) in unchanged.into_iter().chain([(failed(&[1; 999]), failed(&[1; INLINE_LIMIT]))]) {
            let len = sent.encode(&mut parcel);
            assert_eq!(Header::decode(&parcel[..len]), Some(received));
        }
    }

    #[test]
    fn stamped_headers_are_decoded_as_encoded() {
        let counts =
            Stamp { operation: 1, write_count: u32::MAX, write_digest: 3, shared_write_count: 4, ..Stamp::default() };
        let cases = [
            (Header::Inline { signature: Signature::of("u8"), value: &[7; INLINE_LIMIT] }, counts),
            (Header::Unchanged, Stamp { is_owner: true, ..counts }),
            (Header::Probe { label: [5, u64::MAX] }, Stamp { is_cached: true, ..counts }),
            (Header::Diverged { cause: b"cause" }, Stamp { is_incomplete: true, ..counts }),
        ];
        for (header, stamp) in cases {
            let mut parcel = [0; PARCEL_SIZE];
            let len = header.encode_stamped(Some(stamp), &mut parcel);
            assert_eq!(Header::decode_stamped(&parcel[..len]), Some((header, stamp, len - STAMP_SIZE)));
        }
    }

    #[test]
    fn garbage_is_no_header() {
        for garbage in [&[0; 7][..], &[3; 8], &[1; 23], &[1; 25], &[4; 9], &[5; 16], &[7; 8]] {
            assert_eq!(Header::decode(garbage), None);
        }
    }
}
