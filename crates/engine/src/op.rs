//! An operation, from its posting until its outcome is taken.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::{Index, IndexMut};
use std::task::Waker;

use polyrail_link::{Error, Result};

use crate::capacity::{OverflowSlots, RETAINED_ENTRIES};
use crate::matching::Pattern;
use crate::{Blob, Memory};

/// An operation whose outcome has not been taken. The number is reused afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(pub(crate) u32);

/// A queue of completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueId(pub(crate) u32);

/// The operations that have ended for one [`QueueId`].
#[derive(Default)]
pub(crate) struct CompletionQueue {
    pub(crate) cookies: VecDeque<u64>,
    pub(crate) waker: Option<Waker>,
}

/// The result of posting an operation that may end at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It has succeeded.
    Done,
    /// It has succeeded, but its bytes wait at the gate for a flush.
    Held,
    /// Its outcome follows.
    Op(OpId),
}

/// The message that an operation moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The other rank.
    pub peer: usize,
    /// The tag, or the offset in the region.
    pub tag: u64,
    /// The number of bytes.
    pub len: usize,
}

/// How an operation ended.
#[derive(Debug)]
pub struct Outcome {
    /// What it moved, or why it failed.
    pub result: Result<Envelope>,
    /// The message, if the receive allocated for it.
    pub blob: Option<Blob>,
    /// Whether a rail may still touch the memory, which must then never be freed or reused.
    pub retained: bool,
}

impl Outcome {
    /// A success that hands nothing over.
    #[inline(always)]
    pub fn plain(envelope: Envelope) -> Self {
        Self { result: Ok(envelope), blob: None, retained: false }
    }
}

/// What to run, outside the engine, when an operation has ended.
pub type Callback = Box<dyn FnOnce(Outcome) + Send>;

/// Who hears that an operation has ended.
#[derive(Default)]
pub(crate) enum Notify {
    #[default]
    Nobody,
    /// Nobody but the observer, which hears of the end whatever replaces this.
    Observer,
    Waker(Waker),
    Callback(Callback),
    /// A callback that only frees the buffer, so that nobody would hear of a failure.
    Dropped(Callback),
    Queue(QueueId, u64),
    Task(u32),
    Service(u32),
    /// A receive that was given back. The callback frees its buffer once another receive has the message.
    GivenBack(Callback),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Send,
    Receive,
    /// A receive that is always posted, so that nobody waits for it.
    Standing,
    Get,
    Put,
    Atomic,
    Close,
    /// The owner's wait for a transfer on its region.
    Notice,
    Task,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// A receive in the posted queues.
    Posted,
    /// A send to this rank itself, whose message this is.
    Lent(u32),
    /// Its memory is with this bulk move.
    Moving(u32),
    /// A receive that matched the message of this one, which was given back while it was arriving.
    Inheriting(u32),
    /// A small get or put that waits for its answer.
    Asking,
    /// A task, a close or a notice.
    Waiting,
    Done,
    /// Done, but a rail could not prove that it had let go of the memory.
    Retained,
    /// No operation. The next free slot is this one.
    Free(u32),
}

/// Among many, each is a cache miss, and processors fetch an aligned pair of lines together.
#[repr(align(128))]
pub(crate) struct Op {
    pub(crate) memory: Memory,
    /// What a receive asks for, and from its match on what it got.
    pub(crate) pattern: Pattern,
    pub(crate) len: usize,
    /// A receive's place among posted receives, and from its match on the message's place among arrivals. For a send
    /// that waits for its receive, the serial of its offer.
    pub(crate) order: u64,
    pub(crate) element: u32,
    pub(crate) role: Role,
    pub(crate) stage: Stage,
    pub(crate) notify: Notify,
    pub(crate) error: Option<Error>,
}

/// The operations by number.
///
/// A free slot keeps its fields, with nothing to drop, so that an operation is set up and reaped where it lies. Moving
/// a whole `Op` just after its fields were stored would stall the processor for longer than matching takes.
pub(crate) struct Ops {
    slots: Vec<Op>,
    /// The first free slot below `RETAINED_ENTRIES`, or `NO_SLOT`.
    free: u32,
    overflow: OverflowSlots,
    /// Free slots that are kept for standing receives. One that is renewed in a burst would take a high slot otherwise,
    /// and keep the table large afterwards.
    standing_slots: Vec<u32>,
}

const NO_SLOT: u32 = u32::MAX;

impl Default for Ops {
    fn default() -> Self {
        Self { slots: Vec::new(), free: NO_SLOT, overflow: OverflowSlots::default(), standing_slots: Vec::new() }
    }
}

impl Ops {
    #[inline(always)]
    pub(crate) fn insert(&mut self, role: Role, pattern: Pattern, memory: ManuallyDrop<Memory>) -> (u32, &mut Op) {
        let id = if (self.free as usize) < self.slots.len() { self.free } else { self.grow() };
        let op = &mut self.slots[id as usize];
        let Stage::Free(next) = op.stage else { unreachable!("the free list holds only free slots") };
        self.free = next;
        std::mem::forget(std::mem::replace(&mut op.memory, ManuallyDrop::into_inner(memory)));
        (op.role, op.pattern, op.stage, op.len) = (role, pattern, Stage::Waiting, 0);
        (id, op)
    }

    /// Returns a free slot that is in no list.
    #[cold]
    fn grow(&mut self) -> u32 {
        if let Some(id) = self.overflow.pop(self.slots.len()) {
            return id;
        }
        polyrail_link::reserve_on_huge_pages(&mut self.slots, 1);
        let (memory, notify, stage) = (Memory::default(), Notify::Nobody, Stage::Free(NO_SLOT));
        self.slots.push(Op {
            memory,
            pattern: Pattern::NONE,
            len: 0,
            order: 0,
            element: 1,
            role: Role::Task,
            stage,
            notify,
            error: None,
        });
        self.slots.len() as u32 - 1
    }

    #[inline(always)]
    fn free_slot(&mut self, id: u32) {
        if id as usize >= RETAINED_ENTRIES {
            return self.free_overflow_slot(id);
        }
        self.slots[id as usize].stage = Stage::Free(std::mem::replace(&mut self.free, id));
    }

    #[cold]
    fn free_overflow_slot(&mut self, id: u32) {
        self.slots[id as usize].stage = Stage::Free(NO_SLOT);
        self.overflow.push(id, &mut self.slots, |op| matches!(op.stage, Stage::Free(_)));
    }

    pub(crate) fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// Frees an operation that has succeeded on borrowed memory. Any other is left as it is.
    #[inline(always)]
    pub(crate) fn reap(&mut self, id: u32) -> Option<Envelope> {
        let op = &mut self.slots[id as usize];
        if !(matches!(op.stage, Stage::Done) && op.error.is_none() && op.memory.is_borrowed()) {
            return None;
        }
        let envelope = op.pattern.envelope(op.len);
        self.free_slot(id);
        Some(envelope)
    }

    /// Frees an operation that has ended.
    #[inline(never)]
    pub(crate) fn remove(&mut self, id: u32) -> Outcome {
        let op = &mut self.slots[id as usize];
        let (retained, blob) = (op.stage == Stage::Retained, std::mem::take(&mut op.memory).into_blob());
        let outcome = match op.error.take() {
            None => Outcome { result: Ok(op.pattern.envelope(op.len)), blob, retained },
            Some(error) => Outcome { result: Err(error), blob: None, retained },
        };
        if op.role == Role::Standing && (id as usize) < RETAINED_ENTRIES {
            op.stage = Stage::Free(NO_SLOT);
            self.standing_slots.push(id);
        } else {
            self.free_slot(id);
        }
        outcome
    }

    /// Makes the next insertion take the slot of an earlier standing receive, if there is one.
    pub(crate) fn prefer_standing_slot(&mut self) {
        self.standing_slots.pop().into_iter().for_each(|id| self.free_slot(id));
    }

    pub(crate) fn get(&self, id: u32) -> Option<&Op> {
        self.slots.get(id as usize)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut Op> {
        self.slots.get_mut(id as usize)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &Op)> {
        (0..).zip(&self.slots)
    }

    pub(crate) fn pair(&mut self, first: u32, second: u32) -> Option<[&mut Op; 2]> {
        self.slots.get_disjoint_mut([first as usize, second as usize]).ok()
    }
}

impl Index<usize> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: usize) -> &Op {
        &self.slots[id]
    }
}

impl IndexMut<usize> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, id: usize) -> &mut Op {
        &mut self.slots[id]
    }
}

impl Op {
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done | Stage::Retained)
    }

    /// The operation in words. `None` for a task, whose errors name it themselves.
    pub(crate) fn describe(&self) -> Option<String> {
        let Envelope { peer, tag: offset, len } = self.pattern.envelope(self.len);
        Some(match self.role {
            Role::Send => format!("send of {len} bytes to {}", self.pattern),
            Role::Receive | Role::Standing => format!("receive from {}", self.pattern),
            Role::Get => format!("get of {len} bytes at offset {offset} from rank {peer}"),
            Role::Put => format!("put of {len} bytes at offset {offset} to rank {peer}"),
            Role::Atomic => format!("atomic at offset {offset} on rank {peer}"),
            Role::Close => "closing a region".into(),
            Role::Notice => "waiting for a transfer on a region".into(),
            Role::Task => return None,
        })
    }
}
