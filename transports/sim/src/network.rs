//! Everything that is on its way, and the clock.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use polyrail_link::{Access, Direction, Label, Span, Token};

use crate::{Conditions, Sim};

/// A network between some ranks. Clones are the same network.
#[derive(Clone)]
pub struct Network(pub(crate) Arc<Mutex<World>>);

/// What one rank has put on the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Frames, where a packet counts as one.
    pub frames: usize,
    /// The bytes of frames, chunks and transfers that came from its memory.
    pub bytes: usize,
}

pub(crate) enum Payload {
    Copied(Vec<u8>),
    /// Read only on arrival.
    Lent(Span, Token),
}

pub(crate) enum Event {
    Frame(Vec<u8>),
    Chunk(Label, Payload),
    /// Happens at the rank that started it.
    Transfer {
        direction: Direction,
        exposure: u64,
        offset: usize,
        local: Span,
        token: Token,
    },
    Finished {
        token: Token,
        succeeded: bool,
    },
    Lost,
}

#[derive(Default)]
pub(crate) struct Host {
    pub(crate) down: bool,
    /// By time and serial, with the other rank.
    pub(crate) events: BTreeMap<(u64, u64), (usize, Event)>,
    pub(crate) exposures: HashMap<u64, (Span, Access)>,
    pub(crate) traffic: Traffic,
}

/// One direction between two ranks.
#[derive(Default)]
pub(crate) struct Path {
    pub(crate) frames: usize,
    pub(crate) chunks: usize,
    /// When the latest frame arrives.
    pub(crate) last_frame: u64,
}

pub(crate) struct World {
    pub(crate) conditions: Conditions,
    pub(crate) random: fastrand::Rng,
    pub(crate) now: u64,
    pub(crate) serial: u64,
    pub(crate) hosts: Vec<Host>,
    pub(crate) paths: HashMap<(usize, usize), Path>,
}

impl World {
    pub(crate) fn path(&mut self, from: usize, to: usize) -> &mut Path {
        self.paths.entry((from, to)).or_default()
    }

    pub(crate) fn after_a_delay(&mut self) -> u64 {
        self.now + self.random.u64(1..=self.conditions.max_delay)
    }

    pub(crate) fn schedule(&mut self, time: u64, at: usize, other: usize, event: Event) {
        self.serial += 1;
        self.hosts[at].events.insert((time, self.serial), (other, event));
    }

    /// Takes a rank off the network. Nothing touches its memory afterwards.
    pub(crate) fn take_down(&mut self, rank: usize) {
        if std::mem::replace(&mut self.hosts[rank].down, true) {
            return;
        }
        self.hosts[rank].exposures.clear();
        for (from, event) in std::mem::take(&mut self.hosts[rank].events).into_values() {
            if let Event::Chunk(_, Payload::Lent(_, token)) = event {
                self.schedule(self.now, from, rank, Event::Finished { token, succeeded: false });
            }
        }
        for other in (0..self.hosts.len()).filter(|&other| other != rank) {
            self.hosts[other]
                .events
                .retain(|_, (from, event)| *from != rank || !matches!(event, Event::Chunk(_, Payload::Lent(..))));
            self.schedule(self.now + self.conditions.max_delay, other, rank, Event::Lost);
        }
    }
}

impl Network {
    /// A network of `size` ranks.
    pub fn new(size: usize, conditions: Conditions, seed: u64) -> Self {
        let (random, hosts) = (fastrand::Rng::with_seed(seed), (0..size).map(|_| Host::default()).collect());
        Self(Arc::new(Mutex::new(World { conditions, random, now: 0, serial: 0, hosts, paths: HashMap::new() })))
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The rail of one rank. Make each once.
    pub fn rail(&self, rank: usize) -> Sim {
        Sim::new(self.clone(), rank)
    }

    /// The ticks so far.
    pub fn now(&self) -> u64 {
        self.world().now
    }

    /// Moves the clock on by one tick.
    pub fn tick(&self) {
        self.world().now += 1;
    }

    /// Cuts a rank off for good, as if its process had been killed.
    pub fn kill(&self, rank: usize) {
        self.world().take_down(rank);
    }

    /// What a rank has sent so far.
    pub fn traffic(&self, rank: usize) -> Traffic {
        self.world().hosts[rank].traffic
    }
}
