//! The messages on the frame communicator. The MPI tag is their header, so a frame travels with no bytes added.
#![forbid(unsafe_code)]

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use polyrail_link::Label;
use strum::FromRepr;

/// The largest message. It stays under 4 KiB with MPI's own header, and so needs no rendezvous inside MPI.
pub(crate) const MAX_MESSAGE: usize = 4000;
/// Each chunk costs a rendezvous inside MPI, which only this much copying hides. An urgent message can wait for two.
pub(crate) const MAX_CHUNK: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub(crate) enum Kind {
    /// A frame.
    Frame,
    /// A [`Place`], and then a small chunk.
    Chunk,
    /// A [`Descriptor`] of a chunk that was sent on the chunk communicator.
    Descriptor,
    /// Nothing but the header's credits.
    Credit,
    /// The sender's last message: it has closed its end.
    Closed,
    /// The sender's last message: it is failing, and may not finish its chunks.
    Failed,
}

/// What a tag says. It fits the 15 bits that every MPI offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// How many of the receiver's messages the sender has taken since it last said.
    pub(crate) credits: u8,
}

impl Header {
    #[inline]
    pub(crate) fn to_tag(self) -> c_int {
        u16::from_be_bytes([self.kind as u8, self.credits]).into()
    }

    #[inline]
    pub(crate) fn from_tag(tag: c_int) -> Option<Self> {
        let [kind, credits] = u16::try_from(tag).ok()?.to_be_bytes();
        Some(Self { kind: Kind::from_repr(kind)?, credits })
    }
}

/// A [`Label`] as it travels.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place([u64; 2]);

impl From<Label> for Place {
    fn from(label: Label) -> Self {
        Self([label.message, label.offset])
    }
}

impl From<Place> for Label {
    fn from(Place([message, offset]): Place) -> Self {
        Self { message, offset }
    }
}

/// What the target needs to post its half of a chunk.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Descriptor {
    pub(crate) place: Place,
    pub(crate) len: u32,
    pub(crate) tag: c_int,
}

/// The value at the start of `message`, and the bytes after it.
pub(crate) fn split<T: Pod>(message: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = message.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_header_fits_the_least_tag_bound_and_comes_back() {
        for kind in (0..).map_while(Kind::from_repr) {
            for header in [0, 1, u8::MAX].map(|credits| Header { kind, credits }) {
                assert!((0..=32767).contains(&header.to_tag()));
                assert_eq!(Header::from_tag(header.to_tag()), Some(header));
            }
        }
        assert_eq!([-1, 32767].map(Header::from_tag), [None, None]);
    }
}
