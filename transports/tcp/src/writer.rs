//! Writes frames and chunks to a connection, and keeps the one record that did not fit.

use std::io::{self, IoSlice};

use polyrail_link::{Label, Span, Started, Token};

use crate::socket::Stream;
use crate::wire::{Header, PADDING};

/// Up to this size, joining a record's parts costs less than the kernel's handling of a list of them.
const JOINED: usize = 2048;

/// The sending half of a connection.
#[derive(Default)]
pub(crate) struct Writer {
    /// Whether the socket refused bytes, and has not been writable since.
    full: bool,
    /// The rest of a frame, or of a chunk's header.
    copied: Vec<u8>,
    /// The rest of a chunk, still in the sender's own memory.
    lent: Option<(Span, Token)>,
    /// The rest of that chunk's padding.
    padding: usize,
}

impl Writer {
    /// Whether nothing more is taken until [`flush`](Self::flush) has made room.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.full
    }

    /// Whether part of a record has yet to be written.
    pub(crate) fn has_rest(&self) -> bool {
        !self.copied.is_empty() || self.lent.is_some()
    }

    /// Returns whether the frame was taken.
    #[inline]
    pub(crate) fn frame(
        &mut self,
        stream: &Stream,
        scratch: &mut Vec<u8>,
        head: &[u8],
        body: &[u8],
    ) -> io::Result<bool> {
        if self.full {
            return Ok(false);
        }
        let address = (body.len() > JOINED).then(|| body.as_ptr().addr().wrapping_sub(head.len()));
        let header = Header::new(head.len() + body.len(), None, address);
        let parts = [&header.encode()[..header.size()], head, body, &PADDING[..header.tail()]];
        let len = header.size() + header.len + header.tail();
        let written = write(stream, scratch, parts, len)?;
        self.full = written < len;
        if self.full && written > 0 {
            self.keep(&parts, written);
        }
        Ok(written > 0)
    }

    /// # Safety
    ///
    /// As for [`Link::send_chunk`](polyrail_link::Link::send_chunk).
    pub(crate) unsafe fn chunk(
        &mut self,
        stream: &Stream,
        scratch: &mut Vec<u8>,
        label: Label,
        body: Span,
        token: Token,
    ) -> io::Result<Started> {
        if self.full {
            return Ok(Started::Full);
        }
        let header = Header::new(body.len(), Some(label), Some(body.as_ptr().addr()));
        // SAFETY: the caller's promise.
        let parts = [&header.encode()[..header.size()], unsafe { body.bytes() }, &PADDING[..header.tail()]];
        let len = header.size() + header.len + header.tail();
        let written = write(stream, scratch, parts, len)?;
        self.full = written < len;
        if !self.full {
            return Ok(Started::Done);
        }
        if written == 0 {
            return Ok(Started::Full);
        }
        self.copied.extend_from_slice(parts[0]);
        (self.lent, self.padding) = (Some((body, token)), header.tail());
        self.skip(written);
        Ok(Started::Pending)
    }

    /// Writes what it can of the rest. Returns the token of a chunk that this finished.
    pub(crate) fn flush(&mut self, stream: &Stream) -> io::Result<Option<Token>> {
        if self.has_rest() {
            // SAFETY: lent memory stays readable until its token has finished.
            let lent = self.lent.map_or(&[][..], |(span, _)| unsafe { span.bytes() });
            let written = stream.write_parts(&[&self.copied, lent, &PADDING[..self.padding]].map(IoSlice::new))?;
            self.skip(written);
        }
        let finished = self.lent.take_if(|(span, _)| span.len() + self.padding == 0).map(|(_, token)| token);
        self.full = self.has_rest();
        if !self.full {
            self.copied = Vec::new();
        }
        Ok(finished)
    }

    /// Drops the bytes of the rest that have been written.
    fn skip(&mut self, written: usize) {
        let beyond = written - self.copied.drain(..written.min(self.copied.len())).len();
        if let Some((span, _)) = &mut self.lent {
            let sent = beyond.min(span.len());
            (*span, self.padding) = (span.part(sent, span.len() - sent), self.padding - (beyond - sent));
        }
    }

    /// Forgets the rest. Returns the token of a chunk that this cut short.
    pub(crate) fn abandon(&mut self) -> Option<Token> {
        std::mem::take(self).lent.map(|(_, token)| token)
    }

    #[cold]
    fn keep(&mut self, parts: &[&[u8]], mut written: usize) {
        for part in parts {
            self.copied.extend_from_slice(&part[written.min(part.len())..]);
            written = written.saturating_sub(part.len());
        }
    }
}

/// Writes what it can of a record of `len` bytes.
#[inline]
fn write<const N: usize>(stream: &Stream, scratch: &mut Vec<u8>, parts: [&[u8]; N], len: usize) -> io::Result<usize> {
    if len > JOINED {
        return stream.write_parts(&parts.map(IoSlice::new));
    }
    scratch.clear();
    parts.iter().for_each(|part| scratch.extend_from_slice(part));
    stream.write(scratch)
}
