//! A value in segments, which a rank passes on as it gets them.

use std::collections::VecDeque;

use polyrail_link::{Error, ErrorKind, Link, Span};

use super::{Lane, Name};
use crate::{Core, Memory, OpId, Posted, Target, TaskId};

const MIN_SEGMENT: usize = 128 << 10;
const MAX_SEGMENTS: usize = 64;

/// Its owner keeps the memory valid, and otherwise unused, until [`is_idle`](Self::is_idle).
pub(super) struct Segments {
    name: Name,
    span: Span,
    /// The segments that are here.
    present: usize,
    /// The receives of those that follow them.
    arriving: VecDeque<OpId>,
    /// Why the first of those failed. The others are then only waited out.
    broken: Option<Error>,
    /// Each child that lacks some, and the segments that it has been sent.
    children: Vec<(usize, usize)>,
    leaving: VecDeque<OpId>,
}

impl Segments {
    /// # Safety
    ///
    /// `span` is valid, and writable unless it is `complete`, for as long as the value is not idle. Nothing else writes it.
    pub(super) unsafe fn new(name: Name, span: Span, complete: bool) -> Self {
        let (arriving, broken, children, leaving) = Default::default();
        let mut segments = Self { name, span, present: 0, arriving, broken, children, leaving };
        segments.present = if complete { segments.count() } else { 0 };
        segments
    }

    fn size(&self) -> usize {
        self.span.len().div_ceil(MAX_SEGMENTS).max(MIN_SEGMENT)
    }

    /// An empty value has one too, so that nobody has it before the sender has supplied it.
    fn count(&self) -> usize {
        self.span.len().div_ceil(self.size()).max(1)
    }

    fn memory(&self, index: usize) -> Memory {
        let offset = index * self.size();
        // SAFETY: the promise of `new`. A segment is received once, and sent only after that.
        unsafe { Memory::span(self.span.part(offset, self.size().min(self.span.len() - offset))) }
    }

    pub(super) fn present(&self) -> usize {
        self.present
    }

    pub(super) fn is_complete(&self) -> bool {
        self.present == self.count()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.arriving.is_empty() && self.leaving.is_empty()
    }

    pub(super) fn fetch_from<L: Link>(&mut self, core: &mut Core<L>, source: usize) {
        for index in self.present + self.arriving.len()..self.count() {
            let receive = core.receive(self.name.from(source, Lane::Segments), Target::of::<u8>(self.memory(index)));
            self.arriving.push_back(receive);
        }
    }

    pub(super) fn serve(&mut self, child: usize, from: usize) {
        self.children.push((child, from));
    }

    /// Takes what has ended and sends what can be. Returns the source's failure, once no receive from it is left.
    pub(super) fn advance<L: Link>(&mut self, core: &mut Core<L>, task: TaskId) -> Option<Error> {
        while let Some(outcome) = self.arriving.front().and_then(|&op| core.take(op)) {
            self.arriving.pop_front();
            match outcome.result {
                _ if self.broken.is_some() => {}
                Ok(envelope) if envelope.len == self.memory(self.present).size() => self.present += 1,
                Ok(_) => self.broken = Some(Error::transport("a relay sent a segment of the wrong size")),
                Err(error) => self.broken = Some(error),
            }
        }
        for child in 0..self.children.len() {
            let (rank, sent) = self.children[child];
            for index in sent..self.present {
                if let Posted::Op(op) = core.send(self.name.to(rank, Lane::Segments), self.memory(index)) {
                    self.leaving.push_back(op);
                }
            }
            self.children[child].1 = sent.max(self.present);
        }
        let count = self.count();
        self.children.retain(|&(_, sent)| sent < count);
        // A child that has failed is the root's concern, and it sees that for itself.
        while self.leaving.front().is_some_and(|&op| core.take(op).is_some()) {
            self.leaving.pop_front();
        }
        self.arriving.front().into_iter().chain(self.leaving.front()).for_each(|&op| core.resume_on(op, task));
        self.broken.take_if(|_| self.arriving.is_empty())
    }

    pub(super) fn cancel<L: Link>(&mut self, core: &mut Core<L>) {
        self.children.clear();
        self.arriving.iter().chain(&self.leaving).for_each(|&op| core.cancel(op, ErrorKind::Cancelled.into()));
    }
}
