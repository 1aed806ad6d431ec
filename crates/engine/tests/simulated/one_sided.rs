//! Random gets, puts and atomics against regions that close, and the oracle that judges them.
//!
//! A region starts with a counter, then has bytes that nothing writes, and ends with room in which no two puts overlap.

use polyrail_engine::{Atomic, Exposing, Posted, RegionKey, Registration, Remote, RemoteAction};
use polyrail_link::{Access, ErrorKind};

use crate::buffer::{Buffer, noise};
use crate::cluster::{Cluster, Entry};

const COUNTER: usize = 8;
const CONSTANT: usize = 40_000;
const SIZE: usize = 120_000;

struct Region {
    key: RegionKey,
    terms: Exposing,
    /// It passes to the operation that closes the region.
    buffer: Option<Buffer>,
    close: Option<Entry>,
    /// Where the next put goes.
    unwritten: usize,
    notices: Vec<Entry>,
}

#[derive(Clone, Copy)]
struct Visit {
    region: usize,
    action: RemoteAction,
    offset: usize,
    len: usize,
    allowed: bool,
    entry: Entry,
}

#[derive(Default)]
pub(crate) struct OneSided {
    regions: Vec<Region>,
    visits: Vec<Visit>,
    /// The puts that have not been seen to end.
    unseen: Vec<usize>,
}

fn initial() -> Vec<u8> {
    [&[0; COUNTER], noise(0, SIZE - COUNTER)].concat()
}

impl OneSided {
    pub(crate) fn expose(&mut self, cluster: &mut Cluster, rank: usize) {
        let registrations = [Registration::Eager, Registration::OnFirstUse, Registration::PerTransfer];
        let terms = Exposing {
            access: if cluster.one_in(5) { Access::ReadOnly } else { Access::ReadWrite },
            registration: cluster.random.choice(registrations).unwrap(),
            notify: cluster.one_in(3),
        };
        let buffer = Buffer::holding(&initial());
        // SAFETY: the buffer is kept until the region's close has ended.
        if let Ok(key) = unsafe { cluster.cores[rank].expose(buffer.span(), terms, cluster.random.u64(..)) } {
            let (buffer, unwritten) = (Some(buffer), CONSTANT);
            self.regions.push(Region { key, terms, buffer, close: None, unwritten, notices: Vec::new() });
        }
    }

    pub(crate) fn visit(&mut self, cluster: &mut Cluster, rank: usize) {
        let Some(index) = cluster.random.choice(self.regions.len().saturating_sub(3)..self.regions.len()) else {
            return self.expose(cluster, rank);
        };
        let region = &mut self.regions[index];
        let lens = [0, 1, 895, 896, 897, cluster.conditions.profile.max_chunk + 1, cluster.random.usize(..30_000)];
        let len = cluster.random.choice(lens).unwrap();
        let (action, offset, len) = match cluster.random.u8(..10) {
            0 => (RemoteAction::Get, SIZE - len + 1, len),
            1 => (RemoteAction::Atomic(Atomic::Add(1)), cluster.random.choice([4, SIZE, usize::MAX - 7]).unwrap(), 8),
            2..4 => (RemoteAction::Atomic(Atomic::Add(1)), 0, 8),
            4..7 => (RemoteAction::Get, cluster.random.usize(COUNTER..CONSTANT - len), len),
            _ => (RemoteAction::Put, region.unwritten, len),
        };
        region.unwritten += if action == RemoteAction::Put { len } else { 0 };
        let allowed = offset.saturating_add(len) <= SIZE
            && (action == RemoteAction::Get || region.terms.access == Access::ReadWrite)
            && (offset == 0 || !matches!(action, RemoteAction::Atomic(_)));
        let buffer = Buffer::holding(noise(self.visits.len() + 1, len));
        let memory = buffer.memory(!cluster.one_in(4));
        let posted = cluster.cores[rank].access(Remote { key: &region.key, offset, action, memory });
        self.unseen.extend((action == RemoteAction::Put).then_some(self.visits.len()));
        let entry = cluster.enter(rank, buffer, posted);
        self.visits.push(Visit { region: index, action, offset, len, allowed, entry });
    }

    /// Waits for a notice, or drops the latest such wait.
    pub(crate) fn listen(&mut self, cluster: &mut Cluster) {
        let Some(region) = self.regions.iter_mut().rfind(|region| region.terms.notify) else { return };
        if let Some(&entry) = region.notices.last().filter(|_| cluster.one_in(3)) {
            return cluster.abandon(entry);
        }
        let id = cluster.cores[region.key.owner()].next_notice(&region.key);
        region.notices.push(cluster.enter(region.key.owner(), Buffer::blank(0), Posted::Op(id)));
    }

    /// Closes the oldest open region. Returns whether there was one.
    pub(crate) fn close(&mut self, cluster: &mut Cluster) -> bool {
        let Some(region) = self.regions.iter_mut().find(|region| region.close.is_none()) else { return false };
        let id = cluster.cores[region.key.owner()].close_region(&region.key);
        region.close = Some(cluster.enter(region.key.owner(), region.buffer.take().unwrap(), Posted::Op(id)));
        true
    }

    /// A put is visible at its target from the moment that it has ended.
    pub(crate) fn check_new_puts(&mut self, cluster: &Cluster) {
        for index in self.unseen.extract_if(.., |&mut index| cluster.ledger[self.visits[index].entry].result.is_some())
        {
            let Visit { region, offset, len, entry, .. } = self.visits[index];
            if let (Some(buffer), Some(_)) = (&self.regions[region].buffer, cluster.ledger[entry].envelope()) {
                assert!(buffer.bytes()[offset..][..len] == *noise(index + 1, len), "put {entry} ended too soon");
            }
        }
    }

    /// While its region and both ranks are open, an access ends, and succeeds if it is allowed.
    pub(crate) fn check_open_regions(&self, cluster: &mut Cluster) {
        for (index, region) in self.regions.iter().enumerate().filter(|(_, region)| region.close.is_none()) {
            let mut finished = 0;
            for Visit { allowed, entry, .. } in self.visits.iter().filter(|visit| visit.region == index) {
                let result = &cluster.ledger[*entry].result;
                assert_eq!(result.as_ref().map(Result::is_ok), Some(*allowed), "access {entry}: {result:?}");
                finished += usize::from(*allowed);
            }
            let kept = region.notices.iter().map(|&entry| &cluster.ledger[entry]);
            let heard = kept.filter(|notice| !notice.abandoned && notice.envelope().is_some()).count();
            let core = &mut cluster.cores[region.key.owner()];
            let next = |_: &usize| {
                let id = core.next_notice(&region.key);
                core.cancel(id, ErrorKind::Cancelled.into());
                core.take(id).unwrap().result.is_ok()
            };
            let notices = heard + (0..).take_while(next).count();
            assert_eq!(notices, if region.terms.notify { finished } else { 0 }, "notices of region {index}");
        }
    }

    /// Judges the run, once every operation has ended.
    pub(crate) fn check(self, cluster: &Cluster, anyone_died: bool) {
        for (index, region) in self.regions.iter().enumerate() {
            let (found, mut expected) = (&cluster.ledger[region.close.unwrap()].bytes, initial());
            let mut tickets = Vec::new();
            for (name, visit) in self.visits.iter().enumerate().filter(|(_, visit)| visit.region == index) {
                let (Visit { action, offset, len, allowed, entry, .. }, operation) =
                    (*visit, &cluster.ledger[visit.entry]);
                match (operation.error(), action) {
                    (None, _) if !allowed => panic!("access {entry} should have been refused"),
                    (None, RemoteAction::Get) => assert!(operation.bytes == expected[offset..][..len], "get {entry}"),
                    (None, RemoteAction::Put) => expected[offset..][..len].copy_from_slice(noise(name + 1, len)),
                    (None, _) => tickets.push(u64::from_ne_bytes(operation.bytes[..].try_into().unwrap())),
                    (Some(ErrorKind::Denied(_)), _) => assert!(operation.bytes == noise(name + 1, len)),
                    // A death may leave part of a put behind.
                    (Some(_), RemoteAction::Put) if anyone_died && allowed => {
                        expected[offset..][..len].copy_from_slice(&found[offset..][..len]);
                    }
                    (Some(_), _) => {}
                }
            }
            assert!(found[COUNTER..] == expected[COUNTER..], "region {index} differs from the puts that succeeded");
            tickets.sort_unstable();
            assert!(tickets.is_sorted_by(|a, b| a < b), "two atomics saw the same value: {tickets:?}");
            assert!(anyone_died || found[..COUNTER] == (tickets.len() as u64).to_ne_bytes(), "the counter is wrong");
        }
    }
}
