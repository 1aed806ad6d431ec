//! First-in, first-out queues of small integers, one for each pattern. The caller keeps each member's pattern.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::Pattern;
use crate::capacity::RETAINED_ENTRIES;

const NONE: u32 = u32::MAX;

/// A member of a circular list, so that the head also gives the tail.
#[derive(Clone, Copy)]
struct Node {
    previous: u32,
    next: u32,
}

pub(super) struct Queues {
    /// By member.
    nodes: Vec<Node>,
    /// The head of one queue that is kept out of the table, so that a run on one pattern hashes nothing. Or `NONE`.
    hot: u32,
    hot_key: Pattern,
    /// The other heads. Four bytes each keep a million within the cache.
    heads: HashTable<u32>,
}

impl Default for Queues {
    fn default() -> Self {
        Self { nodes: Vec::new(), hot: NONE, hot_key: Pattern::NONE, heads: HashTable::new() }
    }
}

impl Queues {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.hot == NONE && self.heads.is_empty()
    }

    #[inline(always)]
    fn is_hot(&self, key: Pattern) -> bool {
        self.hot != NONE && self.hot_key == key
    }

    #[inline]
    pub(super) fn head(&self, key: Pattern, key_of: impl Fn(u32) -> Pattern) -> Option<u32> {
        if self.is_hot(key) {
            Some(self.hot)
        } else {
            self.heads.find(key.hash(), |&head| key_of(head) == key).copied()
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, key: Pattern, member: u32, key_of: impl Fn(u32) -> Pattern) {
        if self.nodes.len() <= member as usize {
            self.grow(member);
        }
        let head = if self.is_hot(key) {
            self.hot
        } else if self.is_empty() {
            (self.hot, self.hot_key) = (member, key);
            member
        } else {
            self.head_or_insert(member, key_of)
        };
        let nodes = &mut self.nodes[..];
        let tail = if head == member { member } else { std::mem::replace(&mut nodes[head as usize].previous, member) };
        nodes[tail as usize].next = member;
        nodes[member as usize] = Node { previous: tail, next: head };
    }

    #[cold]
    fn grow(&mut self, member: u32) {
        let (len, wanted) = (self.nodes.len(), (member as usize + 1).next_multiple_of(64));
        polyrail_link::reserve_on_huge_pages(&mut self.nodes, wanted - len);
        self.nodes.resize(wanted, Node { previous: NONE, next: NONE });
    }

    #[inline(never)]
    fn head_or_insert(&mut self, member: u32, key_of: impl Fn(u32) -> Pattern) -> u32 {
        let key = key_of(member);
        match self.heads.entry(key.hash(), |&head| key_of(head) == key, |&head| key_of(head).hash()) {
            Entry::Occupied(head) => return *head.get(),
            Entry::Vacant(_) if self.hot == NONE => (self.hot, self.hot_key) = (member, key),
            Entry::Vacant(place) => _ = place.insert(member),
        }
        member
    }

    /// Returns the member that follows, or `NONE`.
    #[inline(always)]
    fn unlink(nodes: &mut [Node], member: u32) -> u32 {
        let Node { previous, next } = nodes[member as usize];
        if next == member {
            return NONE;
        }
        nodes[previous as usize].next = next;
        nodes[next as usize].previous = previous;
        next
    }

    /// Removes the head of a queue.
    #[inline(always)]
    pub(super) fn pop(&mut self, key: Pattern, key_of: impl Fn(u32) -> Pattern) -> Option<u32> {
        if self.is_hot(key) {
            let head = self.hot;
            self.hot = Self::unlink(&mut self.nodes, head);
            return Some(head);
        }
        if self.heads.is_empty() {
            None
        } else {
            let key = key.copied();
            self.advance_head(key.hash(), move |head| key_of(head) == key)
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, key: Pattern, member: u32) {
        if self.hot == member {
            self.hot = Self::unlink(&mut self.nodes, member);
        } else if self.is_hot(key) || self.advance_head(key.hash(), |head| head == member).is_none() {
            Self::unlink(&mut self.nodes, member);
        }
    }

    /// Removes the head in the table that `is_it` picks.
    #[inline(never)]
    fn advance_head(&mut self, hash: u64, is_it: impl Fn(u32) -> bool) -> Option<u32> {
        let mut entry = self.heads.find_entry(hash, |&head| is_it(head)).ok()?;
        let head = *entry.get();
        match Self::unlink(&mut self.nodes, head) {
            NONE => _ = entry.remove(),
            next => *entry.get_mut() = next,
        }
        Some(head)
    }

    /// Frees the memory of a burst that has drained. Every member is below `member_limit`.
    pub(super) fn release_excess(&mut self, member_limit: usize, key_of: impl Fn(u32) -> Pattern) {
        if self.nodes.len() > 2 * member_limit.max(RETAINED_ENTRIES) {
            self.nodes.truncate(member_limit);
            self.nodes.shrink_to_fit();
            self.heads.shrink_to(RETAINED_ENTRIES, |&head| key_of(head).hash());
        }
    }

    /// The members of the queue that starts at `head`, oldest first.
    pub(super) fn members(&self, head: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(head), move |&member| {
            Some(self.nodes[member as usize].next).filter(|&next| next != head)
        })
    }
}
