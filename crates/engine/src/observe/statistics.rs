//! The counters, which are always on.

use std::fmt;
use std::ops::Add;

use polyrail_link::Link;

use crate::Core;

/// Some transfers, and their payloads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// How many there were.
    pub messages: u64,
    /// Their bytes, without headers.
    pub bytes: u64,
}

impl Count {
    #[inline(always)]
    pub(crate) fn note(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len as u64;
    }
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

/// The counters of one peer.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) eager: Count,
    pub(crate) received: Count,
    pub(crate) offered: Count,
    pub(crate) accessed: Count,
    /// The frames sent that are neither of the above.
    pub(crate) control: u64,
    /// Its route's rail, which is remembered after it has gone.
    pub(crate) rail: Option<usize>,
}

impl Traffic {
    pub(crate) fn messages(&self) -> u64 {
        (self.eager + self.received + self.offered + self.accessed).messages
    }
}

/// The counters of the whole rank.
#[derive(Default)]
pub(crate) struct Totals {
    pub(crate) multicasts: u64,
    /// How many messages have ever been unexpected.
    pub(crate) stored: u64,
    unexpected: Count,
    peak_unexpected: Count,
}

impl Totals {
    /// A message has begun to wait for its receive, with `len` bytes of its payload here.
    #[inline]
    pub(crate) fn store(&mut self, len: usize) {
        self.stored += 1;
        self.unexpected.note(len);
        let (peak, now) = (&mut self.peak_unexpected, self.unexpected);
        *peak = Count { messages: peak.messages.max(now.messages), bytes: peak.bytes.max(now.bytes) };
    }

    #[inline]
    pub(crate) fn unstore(&mut self, len: usize) {
        self.unexpected.messages -= 1;
        self.unexpected.bytes -= len as u64;
    }
}

/// What a rank has moved so far. It prints as a report.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The ranks that it has had traffic with, in order.
    pub peers: Vec<PeerStatistics>,
    /// Its rails, in the order of `POLYRAIL_TRANSPORT`.
    pub rails: Vec<RailStatistics>,
    /// The sends of handles that the cache made needless.
    pub cache_hits: u64,
    /// The sends to several ranks through a tree that it has started.
    pub cooperative_sends: u64,
    /// The most messages that have waited here for their receives at once, and the most bytes of their payloads.
    pub peak_unexpected: Count,
}

/// The traffic with one rank. That of collectives, handles and cooperative sends is included.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStatistics {
    /// Its rank in the world.
    pub rank: usize,
    /// The sends posted to it.
    pub sent: Count,
    /// Its messages that receives have matched.
    pub received: Count,
    /// The gets, puts and atomics posted on its regions.
    pub one_sided: Count,
}

/// What this rank has put on one rail.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailStatistics {
    /// Its name in `POLYRAIL_TRANSPORT`.
    pub name: String,
    /// The messages whose envelopes it carried, and the bytes of payload that this rank sent or copied through it.
    pub moved: Count,
    /// The envelopes, and the protocol's own messages.
    pub frames: u64,
    /// The packets that they took.
    pub packets: u64,
}

impl RailStatistics {
    /// How many frames shared a packet, on average. It is 1 if nothing was packed, and 0 if nothing was sent.
    pub fn messages_per_packet(&self) -> f64 {
        self.frames as f64 / self.packets.max(1) as f64
    }
}

impl Statistics {
    /// The traffic with that rank of the world, if there was any.
    pub fn peer(&self, rank: usize) -> Option<&PeerStatistics> {
        self.peers.iter().find(|peer| peer.rank == rank)
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} messages, {} bytes", self.messages, self.bytes)
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for PeerStatistics { rank, sent, received, one_sided } in &self.peers {
            writeln!(f, "  peer {rank}: sent {sent}; received {received}; one-sided {one_sided}")?;
        }
        for rail in &self.rails {
            writeln!(f, "  rail {}: {}; {:.2} messages a packet", rail.name, rail.moved, rail.messages_per_packet())?;
        }
        writeln!(f, "  cache hits: {}", self.cache_hits)?;
        writeln!(f, "  cooperative sends: {}", self.cooperative_sends)?;
        writeln!(f, "  peak of unexpected data: {}", self.peak_unexpected)
    }
}

impl<L: Link> Core<L> {
    /// The counters so far, given the rails' names.
    pub fn statistics<'a>(&self, names: impl Iterator<Item = &'a str>) -> Statistics {
        let counts = self.gates.counts();
        let rail = |(name, counts): (&str, &polyrail_strategy::RailCounts)| RailStatistics {
            name: name.into(),
            moved: Count { messages: 0, bytes: counts.bulk_bytes },
            ..Default::default()
        };
        let (mut rails, mut peers): (Vec<_>, _) = (names.zip(&counts).map(rail).collect(), Vec::new());
        for (rank, Traffic { eager, received, offered, accessed, control, rail }) in
            self.state.peers.known().map(|(rank, peer)| (rank, &peer.traffic))
        {
            let sent = *eager + *offered;
            if let Some(rail) = rail.and_then(|rail| rails.get_mut(rail)) {
                rail.moved = rail.moved + Count { messages: sent.messages, bytes: eager.bytes };
                rail.frames += sent.messages + control;
            }
            if (sent + *received + *accessed).messages > 0 {
                peers.push(PeerStatistics { rank, sent, received: *received, one_sided: *accessed });
            }
        }
        for (rail, counts) in rails.iter_mut().zip(counts) {
            rail.packets = rail.frames.saturating_sub(counts.packets_saved);
        }
        let (totals, cache_hits) =
            (&self.state.totals, self.service.as_ref().map_or(0, |service| service.cache_hits()));
        Statistics {
            peers,
            rails,
            cache_hits,
            cooperative_sends: totals.multicasts,
            peak_unexpected: totals.peak_unexpected,
        }
    }
}
