//! Frames that a rail had no room for, most urgent first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use crate::Place;

/// Two messages that share either kind of lane leave in the order sent.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Flow(u64),
    Priority(i32),
}

fn lanes(place: Place) -> impl Iterator<Item = Lane> {
    match place {
        Place::Message { flow, priority } => Some([Lane::Flow(flow), Lane::Priority(priority)]),
        Place::First | Place::Last => None,
    }
    .into_iter()
    .flatten()
}

struct Entry {
    serial: u64,
    len: usize,
    place: Place,
}

/// The frames of one urgency, back to back.
#[derive(Default)]
struct Level {
    entries: VecDeque<Entry>,
    bytes: Vec<u8>,
    /// Where the first entry's bytes start.
    start: usize,
    /// How many of the newest entries `Backlog::newest` does not cover.
    unindexed: usize,
}

#[derive(Default)]
pub(crate) struct Backlog {
    levels: BTreeMap<i64, Level>,
    /// The serial and level of each lane's newest frame. Filled only when a frame could overtake another.
    newest: FxHashMap<Lane, (u64, i64)>,
    /// The levels that have unindexed entries.
    grown: BTreeSet<i64>,
    pushed: u64,
    len: usize,
}

impl Backlog {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn push(&mut self, place: Place, urgency: i32, head: &[u8], body: &[u8]) {
        let at = match place {
            Place::First => i64::MAX,
            Place::Last => i64::MIN,
            Place::Message { .. } => self.highest_allowed(place, urgency.into()),
        };
        let level = self.levels.entry(at).or_default();
        if level.unindexed == 0 {
            self.grown.insert(at);
        }
        self.pushed += 1;
        self.len += 1;
        level.entries.push_back(Entry { serial: self.pushed, len: head.len() + body.len(), place });
        level.unindexed += 1;
        level.bytes.extend_from_slice(head);
        level.bytes.extend_from_slice(body);
    }

    pub(crate) fn front(&self) -> Option<&[u8]> {
        let (_, level) = self.levels.last_key_value()?;
        Some(&level.bytes[level.start..][..level.entries.front()?.len])
    }

    pub(crate) fn pop(&mut self) {
        let Some(mut top) = self.levels.last_entry() else { return };
        let level = top.get_mut();
        level.start += level.entries.pop_front().map_or(0, |entry| entry.len);
        self.len -= 1;
        if level.entries.is_empty() {
            self.grown.remove(&top.remove_entry().0);
            if self.len == 0 {
                self.newest = FxHashMap::default();
            }
        } else if level.start > level.bytes.len() / 2 {
            level.bytes.drain(..level.start);
            level.start = 0;
        }
    }

    /// `wanted`, or the level of an older frame that this one must follow, if that is lower.
    fn highest_allowed(&mut self, place: Place, wanted: i64) -> i64 {
        if self.levels.first_key_value().is_none_or(|(&lowest, _)| wanted <= lowest) {
            return wanted;
        }
        self.index();
        let still_queued = |&&(serial, level): &&(u64, i64)| {
            self.levels.get(&level).and_then(|level| level.entries.front()).is_some_and(|first| first.serial <= serial)
        };
        lanes(place)
            .filter_map(|lane| self.newest.get(&lane).filter(still_queued))
            .map(|at| at.1)
            .fold(wanted, i64::min)
    }

    fn index(&mut self) {
        let mostly_stale = self.newest.len() > 4 * self.len + 1024;
        if mostly_stale {
            self.newest = FxHashMap::default();
            self.grown.extend(self.levels.keys());
        }
        while let Some(at) = self.grown.pop_first() {
            let Some(level) = self.levels.get_mut(&at) else { continue };
            let count = if mostly_stale { usize::MAX } else { level.unindexed };
            for entry in level.entries.iter().rev().take(count) {
                for lane in lanes(entry.place) {
                    let newest = self.newest.entry(lane).or_insert((entry.serial, at));
                    *newest = (*newest).max((entry.serial, at));
                }
            }
            level.unindexed = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(backlog: &mut Backlog, name: u8, flow: u64, priority: i32, urgency: i32) {
        backlog.push(Place::Message { flow, priority }, urgency, &[name], &[]);
    }

    fn take(backlog: &mut Backlog) -> Option<u8> {
        let name = backlog.front()?[0];
        backlog.pop();
        Some(name)
    }

    #[test]
    fn an_urgent_message_overtakes_other_tags_only() {
        let mut backlog = Backlog::default();
        push(&mut backlog, 0, 1, 0, 0);
        push(&mut backlog, 1, 1, 5, 5);
        push(&mut backlog, 2, 2, 9, 9);
        backlog.push(Place::Last, 0, &[3], &[]);
        backlog.push(Place::First, 0, &[4], &[]);
        assert_eq!(std::iter::from_fn(|| take(&mut backlog)).collect::<Vec<_>>(), [4, 2, 0, 1, 3]);
    }

    #[test]
    fn no_strategy_reorders_a_tag_or_a_priority() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut backlog, mut sent, mut left) = (Backlog::default(), Vec::new(), Vec::new());
            for name in 0..200 {
                let (flow, priority) = (random.u64(..8), random.i32(-2..3));
                push(&mut backlog, name, flow, priority, if seed % 2 == 0 { priority } else { random.i32(..) });
                sent.push((flow, priority));
                left.extend((0..random.u8(..3) / 2).filter_map(|_| take(&mut backlog)));
            }
            left.extend(std::iter::from_fn(|| take(&mut backlog)));
            assert_eq!(left.len(), sent.len());
            for (at, &early) in left.iter().enumerate() {
                for &late in left[at..].iter().filter(|&&late| late < early) {
                    let (a, b) = (sent[early as usize], sent[late as usize]);
                    assert!(a.0 != b.0 && a.1 != b.1, "seed {seed}: {early} overtook {late}");
                }
            }
        }
    }
}
