//! Random sends and receives, and the oracle that judges what they did.

use polyrail_engine::{Context, Envelope, Memory, MessageId, Multicast, Outgoing, Pattern, Posted, Target};
use polyrail_link::ErrorKind;

use crate::buffer::{BLANK, Buffer, is_all, noise};
use crate::cluster::{CONTEXTS, Cluster, Entry, Life, WORLD};

const TAGS: [u64; 3] = [0, 1, u64::MAX];
/// A shorter payload does not say which message it is, so such a send is never taken back.
const DISTINCT: usize = 4;
const MAX_LEN: usize = 70_000;

#[derive(Clone, Copy, Debug)]
struct Filter {
    context: Context,
    source: Option<usize>,
    tag: Option<u64>,
}

impl Filter {
    fn pattern(self) -> Pattern {
        Pattern::new(self.context, self.source, self.tag)
    }

    fn admits(self, sent: &Sent) -> bool {
        self.context == sent.to.context
            && self.source.is_none_or(|source| source == sent.from)
            && self.tag.is_none_or(|tag| tag == sent.to.tag)
    }
}

struct Sent {
    from: usize,
    to: Outgoing,
    payload: &'static [u8],
    /// `None` while a multicast has only been announced.
    entry: Option<Entry>,
    cooperative: bool,
}

struct Receive {
    filter: Filter,
    /// `None` for a claim that has not been received.
    entry: Option<Entry>,
}

#[derive(Default)]
pub(crate) struct Messages {
    /// In the order sent.
    sent: Vec<Sent>,
    /// In the order posted or claimed.
    receives: Vec<Receive>,
    claims: Vec<(usize, usize, MessageId, Envelope)>,
    /// Messages that matched and came back, by receiver. Later ones may have passed them meanwhile.
    returned: Vec<(usize, Envelope)>,
    /// Each with the first of its messages in `sent`, and their number.
    announced: Vec<(Multicast, usize, usize)>,
}

/// Mostly one below, at or one above a threshold.
fn pick_len(cluster: &mut Cluster, from: usize, to: usize) -> usize {
    let (eager, profile) = (cluster.cores[from].eager_limit(to).unwrap_or(0), cluster.conditions.profile);
    let thresholds = [
        1,
        24,
        24,
        eager,
        eager,
        profile.packet / 3,
        profile.max_frame,
        profile.min_chunk,
        profile.max_chunk,
        32 << 10,
    ];
    match cluster.random.u8(..10) {
        0 => cluster.random.usize(..MAX_LEN),
        1..4 => cluster.random.usize(..200),
        _ => (cluster.random.choice(thresholds).unwrap() + cluster.random.usize(..3)).saturating_sub(1),
    }
}

fn pick_context(cluster: &mut Cluster) -> Context {
    CONTEXTS[usize::from(cluster.one_in(8))]
}

fn pick_filter(cluster: &mut Cluster) -> Filter {
    let (source, tag) = (cluster.any_rank(), TAGS[cluster.random.usize(..TAGS.len())]);
    let (source, tag) = ((!cluster.one_in(3)).then_some(source), (!cluster.one_in(3)).then_some(tag));
    Filter { context: pick_context(cluster), source, tag }
}

fn pick_target(cluster: &mut Cluster) -> (Buffer, Target) {
    let kind = cluster.random.u8(..10);
    let buffer = Buffer::blank(if kind < 3 {
        0
    } else if kind == 3 {
        100
    } else {
        MAX_LEN
    });
    let memory = if kind < 3 { Memory::fresh::<u8>() } else { buffer.memory(kind < 8) };
    (buffer, Target { memory, element: if kind > 3 && cluster.one_in(6) { 3 } else { 1 } })
}

impl Messages {
    pub(crate) fn send(&mut self, cluster: &mut Cluster, from: usize) {
        let (peer, tag) = (cluster.any_rank(), TAGS[cluster.random.usize(..TAGS.len())]);
        let to = Outgoing {
            priority: cluster.random.i32(-1..2),
            synchronous: cluster.one_in(6),
            may_linger: !cluster.one_in(4),
            ..Outgoing::new(pick_context(cluster), peer, tag)
        };
        let payload = noise(self.sent.len(), pick_len(cluster, from, peer));
        let buffer = Buffer::holding(payload);
        let memory = buffer.memory(!cluster.one_in(4));
        let posted = cluster.cores[from].send(to, memory);
        assert!(matches!(posted, Posted::Op(_)) || !to.synchronous, "a synchronous send ended as it was posted");
        let entry = Some(cluster.enter(from, buffer, posted));
        self.sent.push(Sent { from, to, payload, entry, cooperative: false });
    }

    pub(crate) fn announce(&mut self, cluster: &mut Cluster, from: usize) {
        let (context, tag) = (pick_context(cluster), TAGS[cluster.random.usize(..TAGS.len())]);
        let len =
            if cluster.one_in(8) { (128 << 10) + cluster.random.usize(..2) } else { pick_len(cluster, from, from) };
        let mut recipients: Vec<(usize, i32)> =
            (0..cluster.size()).map(|rank| (rank, cluster.random.i32(..2) % 2)).collect();
        recipients.retain(|_| !cluster.one_in(5));
        cluster.random.shuffle(&mut recipients);
        let (first, payload) = (self.sent.len(), noise(self.sent.len(), len.max(DISTINCT)));
        let multicast = cluster.cores[from].announce(context, tag, payload.len(), &recipients);
        for &(peer, priority) in &recipients {
            let to = Outgoing { priority, ..Outgoing::new(context, peer, tag) };
            self.sent.push(Sent { from, to, payload, entry: None, cooperative: true });
        }
        if recipients.is_empty() {
            return cluster.cores[from].withdraw_multicast(multicast);
        }
        self.announced.push((multicast, first, recipients.len()));
    }

    /// Supplies the value of an announced multicast. Returns whether there was one.
    pub(crate) fn supply(&mut self, cluster: &mut Cluster) -> bool {
        let Some(index) = cluster.random.choice(0..self.announced.len()) else { return false };
        let (multicast, first, count) = self.announced.swap_remove(index);
        let (from, buffer) = (self.sent[first].from, Buffer::holding(self.sent[first].payload));
        let memory = buffer.memory(!cluster.one_in(4));
        let id = cluster.cores[from].multicast(multicast, memory);
        let entry = cluster.enter(from, buffer, Posted::Op(id));
        self.sent[first..][..count].iter_mut().for_each(|sent| sent.entry = Some(entry));
        true
    }

    pub(crate) fn receive(&mut self, cluster: &mut Cluster, rank: usize) {
        let (filter, (buffer, target)) = (pick_filter(cluster), pick_target(cluster));
        let id = cluster.cores[rank].receive(filter.pattern(), target);
        self.receives.push(Receive { filter, entry: Some(cluster.enter(rank, buffer, Posted::Op(id))) });
    }

    pub(crate) fn claim(&mut self, cluster: &mut Cluster, rank: usize) {
        let filter = pick_filter(cluster);
        if let Ok(Some((message, envelope))) = cluster.cores[rank].claim(filter.pattern()) {
            self.claims.push((rank, self.receives.len(), message, envelope));
            self.receives.push(Receive { filter, entry: None });
        }
    }

    /// Receives or returns a claimed message. Returns whether there was one.
    pub(crate) fn use_claim(&mut self, cluster: &mut Cluster) -> bool {
        let Some((rank, place, message, envelope)) = self.claims.pop() else { return false };
        if cluster.one_in(3) {
            cluster.cores[rank].unclaim(message);
        } else {
            let (buffer, target) = pick_target(cluster);
            let id = cluster.cores[rank].receive_claimed(message, target);
            let failed = cluster.cores[rank].has_failed(id);
            self.receives[place].entry = Some(cluster.enter(rank, buffer, Posted::Op(id)));
            if !failed {
                return true;
            }
        }
        self.returned.push((rank, envelope));
        true
    }

    /// Cancels, abandons or detaches a recent operation.
    pub(crate) fn disturb(&mut self, cluster: &mut Cluster) {
        let sends = self.sent.iter().rev().filter(|sent| sent.payload.len() >= DISTINCT).filter_map(|sent| sent.entry);
        let receives = self.receives.iter().rev().filter_map(|receive| receive.entry);
        let recent: Vec<Entry> = sends.take(4).chain(receives.take(6)).collect();
        match (cluster.random.choice(recent), cluster.random.u8(..7)) {
            (Some(entry), 0..2) => cluster.cancel(entry),
            (Some(entry), 2..4) if self.receives.iter().all(|other| other.entry != Some(entry)) => {
                cluster.detach(entry)
            }
            (Some(entry), 4..6) if self.sent.iter().all(|sent| sent.entry != Some(entry) || !sent.to.synchronous) => {
                cluster.buffer_send(entry)
            }
            (Some(entry), _) => cluster.abandon(entry),
            (None, _) => {}
        }
    }

    /// Ends the claims and the announcements, which only the program can.
    pub(crate) fn let_go(&mut self, cluster: &mut Cluster) {
        while self.use_claim(cluster) || self.supply(cluster) {}
    }

    /// Receives everything that is left, once the ranks are at rest.
    pub(crate) fn drain(&mut self, cluster: &mut Cluster) {
        for Receive { filter, entry } in &self.receives {
            let Some(entry) = entry.filter(|&entry| cluster.ledger[entry].result.is_none()) else { continue };
            let (rank, abandoned) = (cluster.ledger[entry].rank, cluster.ledger[entry].abandoned);
            let missed = cluster.cores[rank].probe(filter.pattern());
            assert!(abandoned || !matches!(missed, Ok(Some(_))), "receive {entry} waits beside {missed:?}");
            cluster.cancel(entry);
        }
        for (rank, context) in (0..cluster.size()).flat_map(|rank| CONTEXTS.map(|context| (rank, context))) {
            for source in (0..cluster.size()).map(Some) {
                let filter = Filter { context, source, tag: None };
                while let Ok(Some(_)) = cluster.cores[rank].probe(filter.pattern()) {
                    self.receives.push(Receive { filter, entry: Some(cluster.receive(rank, filter.pattern())) });
                }
            }
        }
        cluster.settle();
    }

    /// A rank that has gone leaves no operation waiting for it.
    pub(crate) fn check_nothing_waits_for(&self, cluster: &Cluster, gone: usize) {
        let sends = self.sent.iter().filter(|sent| sent.to.peer == gone && !sent.cooperative).map(|sent| sent.entry);
        let receives = self.receives.iter().filter(|it| it.filter.source == Some(gone)).map(|it| it.entry);
        for (entry, operation) in sends.chain(receives).flatten().map(|entry| (entry, &cluster.ledger[entry])) {
            assert!(operation.result.is_some() || operation.abandoned, "{entry} still waits for rank {gone}");
        }
    }

    /// For each message, the receive that kept it.
    fn takers(&self, cluster: &Cluster) -> Vec<Option<usize>> {
        let mut takers = vec![None; self.sent.len()];
        for (place, Receive { filter, entry }) in self.receives.iter().enumerate() {
            let Some(operation) = entry.map(|entry| &cluster.ledger[entry]) else { continue };
            if let Some(ErrorKind::BufferTooSmall { .. } | ErrorKind::PartialElement { .. }) = operation.error() {
                assert!(is_all(&operation.bytes, BLANK), "a receive that did not fit was written");
            }
            if let (Some(ErrorKind::PeerFailed { rank, .. } | ErrorKind::PeerLeft { rank }), Some(source)) =
                (operation.error(), filter.source)
            {
                assert_eq!(*rank, source, "receive {entry:?} failed for another rank's absence");
            }
            let Some(Envelope { peer, tag, len }) = operation.envelope().filter(|_| !operation.abandoned) else {
                continue;
            };
            let (payload, rest) = operation.bytes.split_at(len);
            assert!(is_all(rest, BLANK), "receive {entry:?} was written past its message");
            let is_it = |sent: &Sent| {
                (sent.from, sent.to.peer, sent.to.tag) == (peer, operation.rank, tag)
                    && filter.admits(sent)
                    && sent.payload == payload
            };
            let found = (0..self.sent.len()).find(|&index| takers[index].is_none() && is_it(&self.sent[index]));
            takers[found
                .unwrap_or_else(|| panic!("receive {entry:?} got {len} bytes that nobody sent, or got them twice"))] =
                Some(place);
        }
        takers
    }

    /// Judges the run, once every operation has ended.
    pub(crate) fn check(mut self, cluster: &Cluster, complete: bool) {
        let receives = self.receives.iter().filter_map(|receive| receive.entry).map(|entry| &cluster.ledger[entry]);
        let given_back = receives.filter(|operation| operation.abandoned);
        self.returned.extend(given_back.filter_map(|operation| Some((operation.rank, operation.envelope()?))));
        let takers = self.takers(cluster);
        for (index, sent) in self.sent.iter().enumerate() {
            let operation = &cluster.ledger[sent.entry.unwrap()];
            let (succeeded, received) = (operation.envelope().is_some(), takers[index].is_some());
            let cancelled = operation.error() == Some(&ErrorKind::Cancelled);
            assert!(!(cancelled && received), "message {index} was both cancelled and received");
            assert!(!complete || succeeded || cancelled, "message {index}: {:?}", operation.result);
            assert!(!complete || succeeded == received, "message {index} was lost");
            let sender_lived = cluster.lives[sent.from] != Life::Dead;
            let waited = sent.to.synchronous || sent.cooperative;
            if succeeded && !received && waited && sender_lived {
                let unnamed = cluster.lives[sent.to.peer] == Life::Closed(Ok(()));
                assert!(!unnamed, "message {index} was dropped, and no shutdown said so");
            }
            if let Some(place) = takers[index] {
                self.check_order(index, place, &takers);
            }
        }
    }

    /// The receive at `place` passed over no older message that had to come first.
    fn check_order(&self, index: usize, place: usize, takers: &[Option<usize>]) {
        let sent = &self.sent[index];
        for (earlier, older) in self.sent[..index].iter().enumerate() {
            let envelope = Envelope { peer: older.from, tag: older.to.tag, len: older.payload.len() };
            let precedes = (older.from, older.to.peer) == (sent.from, sent.to.peer)
                && (older.to.tag == sent.to.tag || older.to.priority == sent.to.priority)
                && self.receives[place].filter.admits(older)
                && !self.returned.contains(&(older.to.peer, envelope));
            // Where short messages are alike, the oracle cannot tell which of them a receive took.
            let is_known = |sent: &Sent| sent.payload.len() >= DISTINCT;
            let passed = takers[earlier].is_some_and(|its_place| its_place > place);
            assert!(!(precedes && passed && is_known(older) && is_known(sent)), "message {index} overtook {earlier}");
        }
    }
}

/// From any rank, with any tag.
pub(crate) fn anything() -> Pattern {
    Pattern::new(WORLD, None, None)
}
