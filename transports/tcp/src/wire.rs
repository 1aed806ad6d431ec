//! The records of an authenticated connection.
//!
//! Each starts with a little-endian word: the payload's length in 24 bits, the padding before the payload in 6, and in
//! the top bit the mark of a chunk, whose label follows. More padding fills the record to whole cache lines.
//!
//! The padding gives a large payload the same place in a line as it has in the sender's memory. The kernel's copy
//! takes up to twice as long otherwise.

use std::io;

use polyrail_link::Label;

/// 64 KiB of payload, with room for the headers of the layers above.
pub(crate) const MAX_FRAME: usize = (64 << 10) + 256;
pub(crate) const MAX_CHUNK: usize = 1 << 20;

pub(crate) const LINE: usize = 64;
const WORD: usize = 4;
const LABEL: usize = 16;
/// No payload starts later than this in its record.
pub(crate) const MAX_HEADER: usize = WORD + LABEL + LINE;
pub(crate) static PADDING: [u8; LINE] = [0; LINE];

const LEN_BITS: u32 = 24;
const CHUNK_BIT: u32 = 1 << 31;

/// What precedes a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) len: usize,
    /// A frame has none.
    pub(crate) label: Option<Label>,
    lead: usize,
}

impl Header {
    /// The header for a payload that lies, or is taken to lie, at `address`.
    #[inline]
    pub(crate) fn new(len: usize, label: Option<Label>, address: Option<usize>) -> Self {
        let bare = Self { len, label, lead: 0 };
        Self { lead: address.map_or(0, |address| address.wrapping_sub(bare.size()) % LINE), ..bare }
    }

    /// Where the payload starts.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        WORD + if self.label.is_some() { LABEL } else { 0 } + self.lead
    }

    /// The padding after the payload.
    #[inline]
    pub(crate) fn tail(&self) -> usize {
        (self.size() + self.len).wrapping_neg() % LINE
    }

    /// Its first [`size`](Self::size) bytes count.
    #[inline]
    pub(crate) fn encode(&self) -> [u8; MAX_HEADER] {
        let mut bytes = [0; MAX_HEADER];
        let mut word = self.len as u32 | (self.lead as u32) << LEN_BITS;
        if let Some(Label { message, offset }) = self.label {
            word |= CHUNK_BIT;
            bytes[WORD..][..LABEL].copy_from_slice(&(u128::from(offset) << 64 | u128::from(message)).to_le_bytes());
        }
        bytes[..WORD].copy_from_slice(&word.to_le_bytes());
        bytes
    }

    /// The header at the start of `bytes`, or `None` until it is whole.
    #[inline]
    pub(crate) fn parse(bytes: &[u8]) -> io::Result<Option<Self>> {
        let Some((word, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let word = u32::from_le_bytes(*word);
        let (len, lead) = (word as usize % (1 << LEN_BITS), ((word & !CHUNK_BIT) >> LEN_BITS) as usize);
        let label = match (word & CHUNK_BIT != 0, len, lead) {
            (false, 1..=MAX_FRAME, ..LINE) => None,
            (true, 1..=MAX_CHUNK, ..LINE) => {
                let Some(label) = rest.first_chunk().copied().map(u128::from_le_bytes) else { return Ok(None) };
                Some(Label { message: label as u64, offset: (label >> 64) as u64 })
            }
            _ => {
                return Err(io::Error::other(format!(
                    "it sent a record of {len} bytes, which the rail does not allow"
                )));
            }
        };
        Ok(Some(Self { len, label, lead }).filter(|header| header.size() <= bytes.len()))
    }
}
