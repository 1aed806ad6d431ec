//! Messages that wait for their receives.

use std::collections::BTreeMap;

use polyrail_link::Ticket;
use smallvec::SmallVec;

use super::queues::Queues;
use super::{FAMILIES, Key, Pattern};
use crate::capacity::{OverflowSlots, RETAINED_ENTRIES};
use crate::relay::Announcement;

/// The one key of the list of arrivals.
const ALL: Pattern = Pattern::NONE;
/// A payload this small needs no allocation.
const INLINE: usize = 24;
/// This many slots keep a payload buffer of up to `MAX_REUSED_BUFFER` bytes, so that small messages do not allocate.
const SLOTS_WITH_BUFFERS: u32 = 1 << 10;
const MAX_REUSED_BUFFER: usize = 4 << 10;

pub(crate) struct Message {
    pub(crate) pattern: Pattern,
    pub(crate) len: usize,
    /// Its place among all arrivals.
    pub(crate) order: u64,
    pub(crate) body: Body,
}

impl Message {
    fn vacant() -> Self {
        Self { pattern: ALL, len: 0, order: 0, body: Body::Eager(SmallVec::new()) }
    }

    /// The bytes of its payload that it holds.
    #[inline]
    pub(crate) fn stored_bytes(&self) -> usize {
        if matches!(self.body, Body::Eager(_)) { self.len } else { 0 }
    }
}

/// Where a message's payload is.
pub(crate) enum Body {
    /// Here, at the cost of the sender's credit.
    Eager(SmallVec<[u8; INLINE]>),
    /// At the sender.
    Offered(Offer),
    /// At the sender of a multicast.
    Announced(Announcement),
    /// In the memory of this send to ourselves.
    Lent(u32),
    /// In the memory of this receive, which was given back. It may still be arriving.
    GivenBack(u32),
}

pub(crate) struct Offer {
    pub(crate) sender: u32,
    pub(crate) serial: u64,
    /// Whether `trailing` is the payload itself, not a ticket for it.
    pub(crate) tiny: bool,
    /// Whether the payload came after the offer, at the cost of the sender's credit.
    pub(crate) holds_credit: bool,
    pub(crate) trailing: Ticket,
}

#[derive(Clone, Copy, PartialEq)]
enum Listed {
    Arrived,
    Returned,
    /// A matched probe holds it.
    Claimed,
    /// No message. The body is eager and empty.
    Free,
}

#[derive(Default)]
pub(crate) struct Unexpected {
    /// A message is set up and read where it lies, as an operation is.
    messages: Vec<(Message, Listed)>,
    /// The slots from `used` on are free as well. Starting afresh when all are free keeps a burst side by side.
    free: Vec<u32>,
    used: u32,
    /// The free slots that `free` and `used` do not cover.
    overflow: OverflowSlots,
    count: u32,
    arrivals: Queues,
    /// A family is indexed only once a receive of it skips the oldest arrival, and until none is left.
    families: [Queues; FAMILIES],
    /// Messages that matched once and came back, under their pattern in each family and their order.
    returned: BTreeMap<(Key, u64), u32>,
}

#[inline]
fn key_of(messages: &[(Message, Listed)], family: usize) -> impl Fn(u32) -> Pattern + Copy {
    move |id| messages[id as usize].0.pattern.widened(family)
}

impl Unexpected {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: u32) -> &Message {
        &self.messages[id as usize].0
    }

    /// Every message, claimed ones too, oldest first.
    pub(crate) fn all(&self) -> Vec<u32> {
        let mut all: Vec<u32> =
            (0..).zip(&self.messages).filter(|(_, slot)| slot.1 != Listed::Free).map(|(id, _)| id).collect();
        all.sort_unstable_by_key(|&id| self.get(id).order);
        all
    }

    pub(crate) fn set_body(&mut self, id: u32, body: Body) {
        self.messages[id as usize].0.body = body;
    }

    pub(crate) fn get_body_mut(&mut self, id: u32) -> &mut Body {
        &mut self.messages[id as usize].0.body
    }

    pub(crate) fn is_listed(&self, id: u32) -> bool {
        self.messages[id as usize].1 != Listed::Claimed
    }

    /// Adds the newest message.
    #[inline]
    pub(crate) fn push(&mut self, message: Message) -> u32 {
        let pattern = message.pattern;
        let id = self.vacancy();
        self.messages[id as usize].0 = message;
        self.list(id, pattern)
    }

    /// The same for an eager one.
    #[inline(always)]
    pub(crate) fn push_eager(&mut self, pattern: Pattern, order: u64, payload: &[u8]) -> u32 {
        let id = self.vacancy();
        let message = &mut self.messages[id as usize].0;
        (message.pattern, message.len, message.order) = (pattern, payload.len(), order);
        if let Body::Eager(bytes) = &mut message.body {
            match payload.len() {
                8 => bytes.extend_from_slice(&payload[..8]),
                len if len <= bytes.capacity() => bytes.extend_from_slice(payload),
                _ => *bytes = SmallVec::from_vec(payload.into()),
            }
        }
        self.list(id, pattern)
    }

    /// A slot whose body is eager and empty.
    #[inline(always)]
    fn vacancy(&mut self) -> u32 {
        self.count += 1;
        self.free.pop().unwrap_or_else(|| {
            if self.used as usize >= self.messages.len().min(RETAINED_ENTRIES) {
                return self.grow();
            }
            self.used += 1;
            self.used - 1
        })
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.overflow.pop(self.messages.len()).unwrap_or_else(|| {
            polyrail_link::reserve_on_huge_pages(&mut self.messages, 1);
            self.messages.push((Message::vacant(), Listed::Free));
            self.used = self.messages.len().min(RETAINED_ENTRIES) as u32;
            self.messages.len() as u32 - 1
        })
    }

    #[inline(always)]
    fn list(&mut self, id: u32, pattern: Pattern) -> u32 {
        self.messages[id as usize].1 = Listed::Arrived;
        self.arrivals.push(ALL, id, |_| ALL);
        for (family, queues) in self.families.iter_mut().enumerate().filter(|(_, queues)| !queues.is_empty()) {
            queues.push(pattern.widened(family), id, key_of(&self.messages, family));
        }
        id
    }

    /// Adds a message at the place that it had before it matched.
    pub(crate) fn put_back(&mut self, message: Message) -> u32 {
        let (pattern, order) = (message.pattern, message.order);
        let id = self.vacancy();
        self.messages[id as usize] = (message, Listed::Returned);
        self.returned.extend((0..FAMILIES).map(|family| ((pattern.widened(family).key(), order), id)));
        id
    }

    /// The oldest message that matches.
    #[inline(always)]
    pub(crate) fn find(&mut self, wanted: &Pattern) -> Option<u32> {
        if self.returned.is_empty() {
            let oldest = self.arrivals.head(ALL, |_| ALL)?;
            if self.get(oldest).pattern.widened(wanted.family()) == *wanted {
                return Some(oldest);
            }
        }
        self.search(wanted)
    }

    #[inline(never)]
    fn search(&mut self, wanted: &Pattern) -> Option<u32> {
        let arrived = self.find_arrived(wanted);
        if self.returned.is_empty() {
            return arrived;
        }
        let returned = self.returned.range((wanted.key(), 0)..=(wanted.key(), u64::MAX)).next().map(|(_, &id)| id);
        arrived.into_iter().chain(returned).min_by_key(|&id| self.get(id).order)
    }

    #[inline]
    fn find_arrived(&mut self, wanted: &Pattern) -> Option<u32> {
        let family = wanted.family();
        if self.families[family].is_empty() {
            let oldest = self.arrivals.head(ALL, |_| ALL)?;
            for id in self.arrivals.members(oldest) {
                let key_of = key_of(&self.messages, family);
                self.families[family].push(key_of(id), id, key_of);
            }
        }
        self.families[family].head(*wanted, key_of(&self.messages, family))
    }

    /// Keeps a message from every receive, until it is removed.
    #[inline(always)]
    pub(crate) fn claim(&mut self, id: u32) {
        let (message, listed) = &mut self.messages[id as usize];
        match std::mem::replace(listed, Listed::Claimed) {
            Listed::Arrived => {
                self.arrivals.remove(ALL, id);
                for (family, queues) in self.families.iter_mut().enumerate().filter(|(_, queues)| !queues.is_empty()) {
                    queues.remove(message.pattern.widened(family), id);
                }
            }
            Listed::Returned => (0..FAMILIES).for_each(|family| {
                self.returned.remove(&(message.pattern.widened(family).key(), message.order));
            }),
            Listed::Claimed | Listed::Free => {}
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: u32) -> Message {
        self.claim(id);
        let message = std::mem::replace(&mut self.messages[id as usize].0, Message::vacant());
        self.free_slot(id);
        message
    }

    /// Drops an eager message.
    #[inline(always)]
    pub(crate) fn remove_eager(&mut self, id: u32) {
        self.claim(id);
        if let Body::Eager(bytes) = &mut self.messages[id as usize].0.body {
            if bytes.spilled() && (id >= SLOTS_WITH_BUFFERS || bytes.capacity() > MAX_REUSED_BUFFER) {
                *bytes = SmallVec::new();
            }
            bytes.clear();
        }
        self.free_slot(id);
    }

    #[inline(always)]
    fn free_slot(&mut self, id: u32) {
        self.messages[id as usize].1 = Listed::Free;
        self.count -= 1;
        if id as usize >= RETAINED_ENTRIES {
            self.free_overflow_slot(id);
        } else {
            self.free.push(id);
        }
        if self.count == 0 {
            self.free.clear();
            self.used = 0;
        }
    }

    #[cold]
    fn free_overflow_slot(&mut self, id: u32) {
        self.overflow.push(id, &mut self.messages, |(_, listed)| *listed == Listed::Free);
        self.arrivals.release_excess(self.messages.len(), |_| ALL);
        for (family, queues) in self.families.iter_mut().enumerate() {
            queues.release_excess(self.messages.len(), key_of(&self.messages, family));
        }
    }
}
