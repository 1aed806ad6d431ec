//! Chunks that are copied through ordered messages, so that neither end registers the program's memory.
//!
//! Each fragment starts with the chunk's label and length. One chunk at a time is copied to a peer.

use polyrail_link::{Error, Inbox, Label, Span, Started, Token};

use crate::{Carrier, Duty, Kind, LABEL_LEN, Peers, decode_label, encode_label};

const FRAGMENT_HEADER_LEN: usize = LABEL_LEN + size_of::<u64>();

/// A chunk that is being sent.
pub(crate) struct OutgoingChunk {
    peer: usize,
    header: [u8; FRAGMENT_HEADER_LEN],
    unsent: Span,
    fragment_len: usize,
    duty: Duty,
}

/// A chunk that is being received.
pub(crate) struct IncomingChunk {
    unfilled: Span,
    duty: Duty,
}

fn skip_bytes(span: Span, count: usize) -> Span {
    span.part(count, span.len() - count)
}

impl Peers {
    /// Sends a chunk by copying it into messages that have at most `max_payload` bytes after their header.
    ///
    /// # Safety
    ///
    /// `body` is readable during the call and, after [`Started::Pending`], until `token` has finished.
    pub unsafe fn copy_chunk(
        &mut self,
        carrier: &mut impl Carrier,
        peer: usize,
        (label, body, token): (Label, Span, Token),
        max_payload: usize,
    ) -> Started {
        if self.all[peer].has_outgoing_chunk {
            return Started::Full;
        }
        let mut header = [0; FRAGMENT_HEADER_LEN];
        header[..LABEL_LEN].copy_from_slice(&encode_label(label));
        header[LABEL_LEN..].copy_from_slice(&(body.len() as u64).to_ne_bytes());
        self.start_bulk(peer, token, body, |peers, duty| {
            let fragment_len = max_payload - FRAGMENT_HEADER_LEN;
            let mut chunk = OutgoingChunk { peer, header, unsent: body, fragment_len, duty };
            peers.send_fragments(carrier, &mut chunk);
            if chunk.unsent.is_empty() && !peers.is_gone(peer) {
                return Started::Done;
            }
            peers.all[peer].has_outgoing_chunk = true;
            peers.outgoing_chunks.push(chunk);
            Started::Pending
        })
    }

    /// Sends as much of `chunk` as the window takes. Returns whether any was sent.
    fn send_fragments(&mut self, carrier: &mut impl Carrier, chunk: &mut OutgoingChunk) -> bool {
        let initial_len = chunk.unsent.len();
        while !chunk.unsent.is_empty() {
            let len = chunk.unsent.len().min(chunk.fragment_len);
            // SAFETY: the caller of `copy_chunk` keeps the bytes readable until the chunk's duty is settled.
            let bytes = unsafe { chunk.unsent.part(0, len).bytes() };
            if !self.send(carrier, chunk.peer, Kind::Fragment, &chunk.header, bytes) {
                break;
            }
            chunk.unsent = skip_bytes(chunk.unsent, len);
        }
        chunk.unsent.len() < initial_len
    }

    /// Continues the chunks that waited for their window. Returns whether anything was sent.
    pub(crate) fn resume_chunks(&mut self, carrier: &mut impl Carrier, inbox: &mut dyn Inbox) -> bool {
        let (mut chunks, mut moved) = (std::mem::take(&mut self.outgoing_chunks), false);
        chunks.iter_mut().for_each(|chunk| moved |= self.send_fragments(carrier, chunk));
        for OutgoingChunk { peer, duty, .. } in chunks.extract_if(.., |chunk| chunk.unsent.is_empty()) {
            self.all[peer].has_outgoing_chunk = false;
            let outcome = if self.is_gone(peer) { Err(make_interruption_error()) } else { Ok(()) };
            self.settle(peer, duty, outcome, inbox);
            moved = true;
        }
        self.outgoing_chunks = chunks;
        moved
    }

    pub(crate) fn receive_fragment(&mut self, peer: usize, fragment: &[u8], inbox: &mut dyn Inbox) {
        let Some((label, Some((&len, bytes)))) =
            decode_label(fragment).map(|(it, rest)| (it, rest.split_first_chunk()))
        else {
            return self.lose(peer, format!("it sent a fragment of only {} bytes", fragment.len()));
        };
        let len = u64::from_ne_bytes(len) as usize;
        if self.all[peer].incoming_chunk.is_none() && self.is_welcome(peer) {
            let Some((duty, unfilled)) = Duty::for_chunk(inbox, peer, label, len) else {
                return self.lose(peer, format!("it sent a chunk of {len} bytes, which exceeds the limit"));
            };
            self.all[peer].incoming_chunk = Some(Box::new(IncomingChunk { unfilled, duty }));
        }
        let Some(chunk) = &mut self.all[peer].incoming_chunk else { return };
        if bytes.len() > chunk.unfilled.len() {
            return self.lose(peer, format!("it sent a fragment past the end of its chunk of {len} bytes"));
        }
        // SAFETY: the duty keeps the destination writable until it is settled, and `bytes` is the library's memory.
        unsafe { chunk.unfilled.write(bytes) };
        chunk.unfilled = skip_bytes(chunk.unfilled, bytes.len());
        if let Some(chunk) = self.all[peer].incoming_chunk.take_if(|chunk| chunk.unfilled.is_empty()) {
            self.settle(peer, chunk.duty, Ok(()), inbox);
        }
    }

    /// Fails the chunk that `peer`, which has gone, was sending.
    pub(crate) fn fail_incoming_chunk(&mut self, peer: usize, inbox: &mut dyn Inbox) {
        if let Some(chunk) = self.all[peer].incoming_chunk.take() {
            self.settle(peer, chunk.duty, Err(make_interruption_error()), inbox);
        }
    }
}

fn make_interruption_error() -> Error {
    Error::transport("the peer disconnected in the middle of a chunk")
}
