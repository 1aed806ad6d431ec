//! Receives that wait for their messages.

use super::queues::Queues;
use super::{FAMILIES, Pattern};
use crate::op::Ops;
use crate::{Channel, Context};

#[derive(Default)]
pub(crate) struct PostedReceives {
    families: [Queues; FAMILIES],
    /// How many have a wildcard on each channel, so that a handler's receive slows no other traffic.
    wild: [u32; Context::CHANNELS],
}

impl PostedReceives {
    #[inline(always)]
    pub(crate) fn push(&mut self, pattern: Pattern, id: u32, ops: &Ops) {
        if pattern.family() == 0 {
            self.families[0].push(pattern, id, |id| ops[id as usize].pattern);
        } else {
            self.push_wild(id, ops);
        }
    }

    #[inline(never)]
    fn push_wild(&mut self, id: u32, ops: &Ops) {
        let pattern = ops[id as usize].pattern;
        self.wild[pattern.context.channel_index()] += 1;
        self.families[pattern.family()].push(pattern, id, |id| ops[id as usize].pattern);
    }

    pub(crate) fn remove(&mut self, id: u32, ops: &Ops) {
        let pattern = ops[id as usize].pattern;
        self.wild[pattern.context.channel_index()] -= u32::from(pattern.family() != 0);
        self.families[pattern.family()].remove(pattern, id);
    }

    /// Whether any receive on that channel has a wildcard.
    #[inline]
    pub(crate) fn has_wildcards(&self, channel: Channel) -> bool {
        self.wild[channel as usize] > 0
    }

    /// The oldest receive that was posted with exactly this pattern.
    pub(crate) fn find_oldest(&self, pattern: Pattern, ops: &Ops) -> Option<u32> {
        self.families[pattern.family()].head(pattern, |id| ops[id as usize].pattern)
    }

    /// Frees the memory of a burst that has drained.
    pub(crate) fn release_excess(&mut self, ops: &Ops) {
        self.families
            .iter_mut()
            .for_each(|queues| queues.release_excess(ops.slot_count(), |id| ops[id as usize].pattern));
    }

    /// Removes the oldest receive that matches `message`.
    #[inline(always)]
    pub(crate) fn pop(&mut self, message: Pattern, ops: &Ops) -> Option<u32> {
        if self.wild[message.context.channel_index()] == 0 {
            self.families[0].pop(message, |id| ops[id as usize].pattern)
        } else {
            self.pop_oldest(message.copied(), ops)
        }
    }

    #[inline(never)]
    fn pop_oldest(&mut self, message: Pattern, ops: &Ops) -> Option<u32> {
        let mut oldest: Option<u32> = None;
        for (family, queues) in self.families.iter().enumerate().filter(|(_, queues)| !queues.is_empty()) {
            let head = queues.head(message.widened(family), |id| ops[id as usize].pattern);
            oldest = head
                .filter(|&head| oldest.is_none_or(|oldest| ops[head as usize].order < ops[oldest as usize].order))
                .or(oldest);
        }
        oldest.inspect(|&id| self.remove(id, ops))
    }
}
