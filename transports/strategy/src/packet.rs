//! Several frames in one: a zero byte, then each frame after its 32-bit length. No frame of the engine starts with zero.

use polyrail_link::{Flow, Inbox, Label, Result, Span, Token};

use crate::losses::{Loss, Losses};

const MARK: u8 = 0;
const LENGTH: usize = size_of::<u32>();

/// A packet being filled.
pub(crate) struct Packet {
    bytes: Vec<u8>,
    frames: usize,
    limit: usize,
}

impl Packet {
    pub(crate) fn new(limit: usize) -> Self {
        Self { bytes: Vec::new(), frames: 0, limit }
    }

    #[inline]
    pub(crate) fn frames(&self) -> usize {
        self.frames
    }

    /// Whether a frame is small enough that copying it costs less than sending it alone.
    #[inline]
    pub(crate) fn suits(&self, len: usize) -> bool {
        len < self.limit / 3
    }

    /// Adds a frame, if it suits and fits.
    #[inline(always)]
    pub(crate) fn try_add(&mut self, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        if !self.suits(len) || self.bytes.len().max(1) + LENGTH + len > self.limit {
            return false;
        }
        if self.frames == 0 {
            self.bytes.push(MARK);
        }
        self.bytes.extend_from_slice(&(len as u32).to_le_bytes());
        append(&mut self.bytes, head);
        append(&mut self.bytes, body);
        self.frames += 1;
        true
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.frames = 0;
    }
}

/// The lengths of a header and of a word are copied without a call.
#[inline(always)]
fn append(bytes: &mut Vec<u8>, more: &[u8]) {
    match more.len() {
        8 => bytes.extend_from_slice(&more[..8]),
        16 => bytes.extend_from_slice(&more[..16]),
        _ => bytes.extend_from_slice(more),
    }
}

/// Hands on the frames of each packet one by one, and everything else as it is.
pub(crate) struct Unpacker<'a, I> {
    pub(crate) inbox: &'a mut I,
    /// Where losses wait, if they must.
    pub(crate) losses: Option<&'a mut Losses>,
}

impl<I: Inbox> Unpacker<'_, I> {
    #[cold]
    fn lose(&mut self, loss: Loss) {
        match &mut self.losses {
            Some(losses) => losses.hold(loss),
            None => loss.report(self.inbox),
        }
    }

    #[inline(never)]
    fn unpack(&mut self, peer: usize, mut rest: &[u8]) -> Flow {
        let mut flow = Flow::Continue;
        while !rest.is_empty() {
            let split =
                rest.split_first_chunk().and_then(|(len, tail)| tail.split_at_checked(u32::from_le_bytes(*len) as _));
            let Some((frame, tail)) = split else {
                self.inbox.lost(peer, "it sent a malformed packet");
                break;
            };
            flow = self.inbox.frame(peer, frame);
            rest = tail;
        }
        flow
    }
}

impl<I: Inbox> Inbox for Unpacker<'_, I> {
    #[inline]
    fn frame(&mut self, peer: usize, frame: &[u8]) -> Flow {
        match frame {
            [MARK, frames @ ..] => self.unpack(peer, frames),
            _ => self.inbox.frame(peer, frame),
        }
    }

    fn chunk(&mut self, peer: usize, label: Label, bytes: &[u8]) -> Flow {
        self.inbox.chunk(peer, label, bytes)
    }

    fn place(&mut self, peer: usize, label: Label, len: usize) -> Option<Span> {
        self.inbox.place(peer, label, len)
    }

    fn landed(&mut self, label: Label, len: usize, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.inbox.landed(label, len, Ok(())),
            Err(error) => self.lose(Loss::Placement(label, len, error)),
        }
    }

    fn finished(&mut self, token: Token, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.inbox.finished(token, Ok(())),
            Err(error) => self.lose(Loss::Token(token, error)),
        }
    }

    fn lost(&mut self, peer: usize, cause: &str) {
        self.lose(Loss::Peer(peer, cause.into()));
    }
}
