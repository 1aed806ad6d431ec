//! What the engine is owed when bulk data has moved.

use polyrail_link::{Inbox, Label, Result, Span, Token};

/// The most that a rail may take as one chunk. It bounds what a peer can make a rank allocate.
pub const LARGEST_CHUNK: usize = 1 << 20;

/// The report that ends a chunk or a transfer.
#[derive(Debug)]
#[must_use]
pub enum Duty {
    /// One of ours, of this many bytes.
    Finish(Token, usize),
    /// A chunk of this many bytes, on its way to the place that the engine gave.
    Land(Label, usize),
    /// A chunk that has no place, on its way into the buffer.
    HandOver(Label, Vec<u8>),
}

impl Duty {
    /// Finds room for a chunk of `len` bytes from `peer`, unless no chunk is that long. The span lives as long as the duty.
    pub fn for_chunk(inbox: &mut dyn Inbox, peer: usize, label: Label, len: usize) -> Option<(Self, Span)> {
        if len > LARGEST_CHUNK {
            return None;
        }
        if let Some(place) = inbox.place(peer, label, len) {
            return Some((Self::Land(label, len), place.part(0, len)));
        }
        let mut staged = vec![0; len];
        let span = Span::of_mut(&mut staged);
        Some((Self::HandOver(label, staged), span))
    }

    pub(crate) fn report(self, peer: usize, outcome: Result<()>, inbox: &mut dyn Inbox) {
        match self {
            Self::Finish(token, _) => inbox.finished(token, outcome),
            Self::Land(label, len) => inbox.landed(label, len, outcome),
            Self::HandOver(label, staged) if outcome.is_ok() => _ = inbox.chunk(peer, label, &staged),
            Self::HandOver(..) => {}
        }
    }
}
