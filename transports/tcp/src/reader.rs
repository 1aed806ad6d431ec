//! Cuts a connection's bytes into frames and chunks.

use std::io;

use bytemuck::{Pod, Zeroable};
use polyrail_link::{Flow, Inbox, Label, Span};

use crate::wire::{Header, LINE, MAX_FRAME, MAX_HEADER};

/// One read takes in a largest frame.
const BUFFER: usize = MAX_HEADER + MAX_FRAME + LINE;
/// What a read takes in when a chunk is likely to come, since payload in the buffer costs a second copy.
const PEEK: usize = 256;
/// Above this size, copying a record costs more than another read.
const LARGE: usize = 16 << 10;
const READS_PER_POLL: usize = 4;
const SPARE_BUFFERS: usize = 4;

/// A stream that never blocks.
///
/// # Safety
///
/// A read initialises as many bytes as it returns, and touches no others.
pub(crate) unsafe trait Source {
    /// Fills `direct` and then `buffer` with what has arrived, which may be nothing. The stream's end is an error.
    ///
    /// # Safety
    ///
    /// `direct` is writable.
    unsafe fn read(&mut self, direct: Span, buffer: &mut [u8]) -> io::Result<usize>;
}

/// Buffers that all connections share: one holds a buffer only while it has part of a record.
#[derive(Default)]
pub(crate) struct Spares(Vec<Vec<Line>>);

/// A buffer is made of these, so that it is aligned as the records in the kernel's memory are.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// A chunk on its way into the receiver's own memory.
struct Placement {
    label: Label,
    span: Span,
    filled: usize,
}

impl Placement {
    fn missing(&self) -> Span {
        self.span.part(self.filled, self.span.len() - self.filled)
    }
}

/// The receiving half of a connection.
#[derive(Default)]
pub(crate) struct Reader {
    /// Its first `held` bytes are the start of a record.
    buffer: Vec<Line>,
    held: usize,
    /// What has yet to come of the last record's padding.
    padding: usize,
    /// The size of that record, once it is known to be delivered from the buffer; until then 0.
    record: usize,
    placement: Option<Placement>,
    /// Whether the latest record was a large chunk, so that another is likely to follow.
    in_bulk: bool,
}

impl Reader {
    /// Delivers a bounded part of what has arrived, and returns whether there was anything.
    #[inline]
    pub(crate) fn pull(
        &mut self,
        source: &mut impl Source,
        spares: &mut Spares,
        peer: usize,
        inbox: &mut dyn Inbox,
    ) -> io::Result<bool> {
        if self.buffer.is_empty() {
            self.buffer = spares.0.pop().unwrap_or_default();
        }
        let moved = self.read_and_deliver(source, peer, inbox);
        if self.held == 0 {
            let buffer = std::mem::take(&mut self.buffer);
            if spares.0.len() < SPARE_BUFFERS {
                spares.0.push(buffer);
            }
        }
        moved
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn memory(&self) -> usize {
        self.buffer.capacity() * LINE
    }

    /// Gives up the unfinished placement, if there is one, and returns its label and length.
    pub(crate) fn abandon(&mut self) -> Option<(Label, usize)> {
        self.placement.take().map(|placement| (placement.label, placement.span.len()))
    }

    #[inline]
    fn read_and_deliver(&mut self, source: &mut impl Source, peer: usize, inbox: &mut dyn Inbox) -> io::Result<bool> {
        for reads in 0..READS_PER_POLL {
            let direct = self.placement.as_ref().map_or(Span::EMPTY, Placement::missing);
            let room = self.room();
            let room = &mut bytemuck::cast_slice_mut(&mut self.buffer)[self.held..room];
            let asked = direct.len() + room.len();
            // SAFETY: a placement is ours to write until it has landed.
            let count = unsafe { source.read(direct, room) }?;
            if count == 0 {
                return Ok(reads > 0);
            }
            self.held += count.saturating_sub(direct.len());
            self.advance_placement(count.min(direct.len()), inbox);
            if self.deliver(peer, inbox)? == Flow::Pause || count < asked {
                break;
            }
        }
        Ok(true)
    }

    /// How far the next read may fill the buffer, which grows to that.
    #[inline]
    fn room(&mut self) -> usize {
        let room = match self.record {
            // Stopping soon after a large record leaves little to move to the front.
            record if self.in_bulk || record > LARGE => record + PEEK,
            _ => BUFFER,
        };
        let lines = room.max(BUFFER).div_ceil(LINE);
        if self.buffer.len() < lines {
            self.buffer.reserve_exact(lines - self.buffer.len());
            self.buffer.resize(lines, Line::zeroed());
        }
        room
    }

    #[inline]
    fn advance_placement(&mut self, count: usize, inbox: &mut dyn Inbox) {
        let Some(placement) = &mut self.placement else { return };
        placement.filled += count;
        if placement.missing().is_empty() {
            let (label, len) = (placement.label, placement.filled);
            self.placement = None;
            inbox.landed(label, len, Ok(()));
        }
    }

    /// Delivers every whole record in the buffer, and moves what is left to its front.
    #[inline]
    fn deliver(&mut self, peer: usize, inbox: &mut dyn Inbox) -> io::Result<Flow> {
        let (mut start, mut flow) = (0, Flow::Continue);
        loop {
            let (arrived, skipped): (&[u8], _) =
                (bytemuck::cast_slice(&self.buffer), self.padding.min(self.held - start));
            (start, self.padding) = (start + skipped, self.padding - skipped);
            let Some(header @ Header { len, label, .. }) = Header::parse(&arrived[start..self.held])? else { break };
            let header_len = header.size();
            let payload = &arrived[start + header_len..self.held.min(start + header_len + len)];
            let is_new = std::mem::replace(&mut self.record, 0) == 0;
            self.in_bulk = label.is_some() && len > LARGE;
            if let Some(label) = label
                && is_new
                && let Some(span) = inbox.place(peer, label, len)
            {
                let (span, arrived) = (span.part(0, len), payload.len());
                // SAFETY: a placement is ours to write until it has landed, and is not the rail's own buffer.
                unsafe { span.write(payload) };
                self.placement = Some(Placement { label, span, filled: 0 });
                self.advance_placement(arrived, inbox);
                (start, self.padding) = (start + header_len + arrived, header.tail());
                continue;
            }
            if payload.len() < len {
                self.record = header_len + len;
                break;
            }
            let wish = match label {
                None => inbox.frame(peer, payload),
                Some(label) => inbox.chunk(peer, label, payload),
            };
            if wish == Flow::Pause {
                flow = wish;
            }
            (start, self.padding) = (start + header_len + len, header.tail());
        }
        if start != 0 && start != self.held {
            bytemuck::cast_slice_mut::<_, u8>(&mut self.buffer).copy_within(start..self.held, 0);
        }
        self.held -= start;
        Ok(flow)
    }
}
