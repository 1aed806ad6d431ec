//! One rank's steps in one collective.

use crate::region::Buffer;
use crate::{Call, Peer, Region, Team};

/// From this size on, an operand is reduced straight out of the rail.
const STREAM_FROM: usize = 4 << 10;
/// A larger element might not fit one chunk, and cannot be reduced in parts.
const LARGEST_STREAMED: usize = 128;

/// Which operand of a reduction a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// It stands for lower ranks.
    Left,
    /// It stands for higher ranks.
    Right,
}

impl Side {
    pub(crate) fn of(theirs: usize, ours: usize) -> Self {
        if theirs < ours { Self::Left } else { Self::Right }
    }

    pub(crate) fn order<T>(self, theirs: T, ours: T) -> [T; 2] {
        if self == Self::Left { [theirs, ours] } else { [ours, theirs] }
    }
}

/// A region in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) buffer: Buffer,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Send {
        peer: usize,
        from: Place,
    },
    Receive {
        peer: usize,
        into: Place,
    },
    /// A receive that reduces each piece as it arrives.
    Absorb {
        peer: usize,
        side: Side,
        ours: Place,
        into: Place,
    },
    Copy {
        from: Place,
        into: Place,
    },
    Combine {
        left: Place,
        right: Place,
        into: Place,
    },
    /// Waits for the sends of the steps before `sends_before`, and perhaps for all receives.
    Wait {
        sends_before: usize,
        for_receives: bool,
    },
}

/// The steps that this rank takes, in order. Sends and receives only start, and the schedule ends when all have ended.
///
/// A step first waits for the earlier ones whose memory it would disturb or needs, so no schedule can race. Messages
/// between two ranks match in the order written, and both ends must give the same length.
///
/// # Panics
///
/// A step panics if it names this rank itself, writes the input, or has regions of unequal length. The program's call
/// then fails with that message.
#[derive(Debug)]
pub struct Schedule {
    steps: Vec<Step>,
    team: Team,
    element: usize,
    /// The elements of each [`Buffer`].
    lengths: [usize; 4],
    /// What the sends that may be under way read, each with its step.
    sent: Vec<(Region, usize)>,
    /// What the receives that may be under way write.
    awaited: Vec<Region>,
    staging: Region,
    reduces: bool,
    /// When crowded, a receiver would rather copy from the sender's memory than wait for the sender to run.
    streams: bool,
}

impl Schedule {
    pub(crate) fn new(call: &Call, input: usize, output: usize) -> Self {
        use crate::Operation::*;
        Self {
            steps: Vec::new(),
            team: call.team.clone(),
            element: call.element,
            lengths: [input, output, 0, 0],
            sent: Vec::new(),
            awaited: Vec::new(),
            staging: Region::EMPTY,
            reduces: matches!(call.operation, Reduce | AllReduce | ReduceScatter | Scan | ExclusiveScan),
            streams: !call.site.crowded,
        }
    }

    /// `len` elements of scratch memory, with any contents.
    pub fn scratch(&mut self, len: usize) -> Region {
        self.reserve(Buffer::Scratch, len)
    }

    /// The same from the pool, so that ranks on this host receive from it with a plain copy. It is private memory where
    /// the schedule needs very little, or the pool is full.
    pub fn shared(&mut self, len: usize) -> Region {
        self.reserve(Buffer::Shared, len)
    }

    fn reserve(&mut self, buffer: Buffer, len: usize) -> Region {
        let start = self.lengths[buffer as usize];
        let end = start.checked_add(len).filter(|end| end.checked_mul(self.element).is_some());
        self.lengths[buffer as usize] = end.expect("scratch memory fits the address space");
        Region { buffer, start, len }
    }

    /// Starts to send.
    pub fn send(&mut self, peer: Peer, from: Region) {
        let step = Step::Send { peer: self.other(peer), from: self.read(from) };
        self.sent.extend((!from.is_empty()).then_some((from, self.steps.len())));
        self.steps.push(step);
    }

    /// Starts to receive.
    pub fn receive(&mut self, peer: Peer, into: Region) {
        let step = Step::Receive { peer: self.other(peer), into: self.write(into) };
        self.steps.push(step);
        self.awaited.push(into);
    }

    /// Receives an operand, waits for it, and stores its reduction with `ours`. `into` may be `ours`.
    pub fn receive_combining(&mut self, peer: Peer, side: Side, ours: Region, into: Region) {
        if self.streams && !self.is_being_sent(into) && into.len() * self.element >= STREAM_FROM {
            self.absorb(peer, side, ours, into);
        } else {
            self.receive_then_combine(peer, side, ours, into);
        }
    }

    /// The same, out of the rail or the sender's shared memory wherever the elements allow.
    pub(crate) fn absorb(&mut self, peer: Peer, side: Side, ours: Region, into: Region) {
        if self.element > LARGEST_STREAMED || into.is_empty() {
            return self.receive_then_combine(peer, side, ours, into);
        }
        self.check_operands(ours, into);
        let step = Step::Absorb { peer: self.other(peer), side, ours: self.read(ours), into: self.write(into) };
        self.steps.push(step);
        self.awaited.push(into);
        self.wait_for_receives();
    }

    fn receive_then_combine(&mut self, peer: Peer, side: Side, ours: Region, into: Region) {
        let theirs = if self.is_being_sent(into) || into.overlaps(ours) { self.staging(into.len()) } else { into };
        self.receive(peer, theirs);
        self.wait_for_receives();
        let [left, right] = side.order(theirs, ours);
        self.combine(left, right, into);
    }

    fn is_being_sent(&self, region: Region) -> bool {
        self.sent.iter().any(|(sent, _)| sent.overlaps(region))
    }

    /// Copies, unless the two are the same.
    pub fn copy(&mut self, from: Region, into: Region) {
        assert_eq!(from.len(), into.len(), "a copy needs regions of one length");
        if from != into && from.overlaps(into) {
            let detour = self.scratch(from.len());
            self.copy(from, detour);
            self.copy(detour, into);
        } else if from != into && !into.is_empty() {
            let step = Step::Copy { from: self.read(from), into: self.write(into) };
            self.steps.push(step);
        }
    }

    /// Reduces element by element. `into` may be either operand.
    pub fn combine(&mut self, left: Region, right: Region, into: Region) {
        if [left, right, into].iter().any(|region| !region.is_empty()) {
            self.check_operands(left, into);
            self.check_operands(right, into);
            let step = Step::Combine { left: self.read(left), right: self.read(right), into: self.write(into) };
            self.steps.push(step);
        }
    }

    /// Waits for every receive so far.
    pub fn wait_for_receives(&mut self) {
        if !self.awaited.is_empty() {
            self.steps.push(Step::Wait { sends_before: 0, for_receives: true });
            self.awaited.clear();
        }
    }

    /// Waits for every send and receive so far.
    pub fn wait(&mut self) {
        self.steps.pop_if(|step| matches!(step, Step::Wait { .. }));
        self.steps.push(Step::Wait { sends_before: usize::MAX, for_receives: true });
        self.sent.clear();
        self.awaited.clear();
    }

    /// The steps, of which the last waits for everything, and the bytes of private and of shared scratch memory.
    pub(crate) fn finish(mut self) -> (Box<[Step]>, [usize; 2]) {
        self.wait();
        (
            self.steps.into(),
            [Buffer::Scratch, Buffer::Shared].map(|buffer| self.lengths[buffer as usize] * self.element),
        )
    }

    fn staging(&mut self, len: usize) -> Region {
        if self.staging.len() < len {
            self.staging = self.scratch(len);
        }
        self.staging.part(0..len)
    }

    fn other(&self, peer: Peer) -> usize {
        assert!(self.team.is_other(peer), "a schedule talks only to the other ranks of its team");
        peer.0
    }

    fn check_operands(&self, operand: Region, into: Region) {
        assert!(self.reduces, "this operation has no reduction");
        assert_eq!(operand.len(), into.len(), "a reduction needs regions of one length");
    }

    /// Makes `region` ready to be read.
    fn read(&mut self, region: Region) -> Place {
        let Region { buffer, start, len } = region;
        assert!(start + len <= self.lengths[buffer as usize], "a region belongs to the call that it came from");
        if self.awaited.iter().any(|awaited| awaited.overlaps(region)) {
            self.wait_for_receives();
        }
        Place { buffer, offset: start * self.element, len: len * self.element }
    }

    /// Makes `region` ready to be written.
    fn write(&mut self, region: Region) -> Place {
        assert!(region.buffer != Buffer::Input || region.is_empty(), "a schedule cannot write its input");
        // Not for later sends, which may need the very receive that is being written.
        if let Some(last) = self.sent.iter().rposition(|(sent, _)| sent.overlaps(region)) {
            self.steps.push(Step::Wait { sends_before: self.sent[last].1 + 1, for_receives: false });
            self.sent.drain(..=last);
        }
        self.read(region)
    }
}
