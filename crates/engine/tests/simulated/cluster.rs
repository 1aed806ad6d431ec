//! The ranks of one job, and a ledger of their operations.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use polyrail_engine::{Callback, Channel, Context, Core, Envelope, Group, Memory, OpId, Outcome, Outgoing};
use polyrail_engine::{Pattern, Posted, Target};
use polyrail_link::settings::StrategyName;
use polyrail_link::{Config, ErrorKind, Result};
use polyrail_sim::{Conditions, Network, Sim};
use polyrail_strategy::Strategies;

use crate::buffer::Buffer;

pub(crate) const WORLD: Context = Context::new(0, Channel::User);
pub(crate) const CONTEXTS: [Context; 2] = [WORLD, Context::new(1, Channel::User)];
const MAX_ROUNDS: usize = 200_000;

#[derive(Debug, PartialEq)]
pub(crate) enum Life {
    Open,
    Closing,
    /// What its shutdown returned.
    Closed(Result<()>),
    Dead,
}

/// An operation's place in the ledger. Places are in the order of posting.
pub(crate) type Entry = usize;
type Report = (Entry, Outcome);

pub(crate) struct Operation {
    pub(crate) rank: usize,
    /// Until the outcome has been taken, or left to a callback.
    id: Option<OpId>,
    pub(crate) buffer: Buffer,
    pub(crate) abandoned: bool,
    pub(crate) cancelled: bool,
    pub(crate) result: Option<Result<Envelope>>,
    /// What its memory held when it ended.
    pub(crate) bytes: Vec<u8>,
}

impl Operation {
    pub(crate) fn envelope(&self) -> Option<Envelope> {
        self.result.as_ref()?.as_ref().ok().copied()
    }

    pub(crate) fn error(&self) -> Option<&ErrorKind> {
        Some(self.result.as_ref()?.as_ref().err()?.kind())
    }
}

pub(crate) struct Cluster {
    pub(crate) cores: Vec<Core<Sim>>,
    pub(crate) lives: Vec<Life>,
    pub(crate) ledger: Vec<Operation>,
    pub(crate) network: Network,
    pub(crate) conditions: Conditions,
    pub(crate) random: fastrand::Rng,
    /// By rank, the entries whose outcomes are still to be taken.
    open: Vec<Vec<Entry>>,
    called_back: (Sender<Report>, Receiver<Report>),
}

impl Cluster {
    pub(crate) fn new(size: usize, conditions: Conditions, seed: u64, mut config: impl FnMut() -> Config) -> Self {
        let network = Network::new(size, conditions, seed);
        let start = |rank| {
            let (settings, clock) = (config().resolve_with([]).unwrap(), network.clone());
            let clock = Box::new(move || Duration::from_micros(clock.now()));
            let strategy = Strategies::named(settings.strategy);
            let mut core = Core::new(rank, size, vec![network.rail(rank)], strategy, &settings, clock);
            for context in CONTEXTS {
                core.open_communicator(context.communicator(), 0, Group::world(size));
            }
            core
        };
        Self {
            cores: (0..size).map(start).collect(),
            lives: (0..size).map(|_| Life::Open).collect(),
            ledger: Vec::new(),
            network,
            conditions,
            random: fastrand::Rng::with_seed(!seed),
            open: vec![Vec::new(); size],
            called_back: channel(),
        }
    }

    /// Default settings on a network where everything takes one round.
    pub(crate) fn lockstep(size: usize) -> Self {
        Self::new(size, Conditions::lockstep(), 0, Config::default)
    }

    /// A network and settings that the seed picks. Each rank has its own where it may.
    pub(crate) fn erratic(size: usize, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed ^ 0x5eed);
        let unexpected_limit = [0, 64 << 10, 32 << 20][random.usize(..3)];
        let strategies = [StrategyName::Fifo, StrategyName::Aggregate, StrategyName::Priority];
        Self::new(size, Conditions::from_seed(seed), seed, || {
            Config::default()
                .unexpected_limit(unexpected_limit)
                .strategy(strategies[random.usize(..3)])
                .direct(random.u8(..4) > 0)
                .funnel(random.u8(..6) == 0)
                .synchronous(random.u8(..10) == 0)
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.cores.len()
    }

    pub(crate) fn any_rank(&mut self) -> usize {
        self.random.usize(..self.cores.len())
    }

    pub(crate) fn one_in(&mut self, count: usize) -> bool {
        self.random.usize(..count) == 0
    }

    /// Enters an operation on `buffer` in the ledger.
    pub(crate) fn enter(&mut self, rank: usize, buffer: Buffer, posted: Posted) -> Entry {
        let (entry, id) = (self.ledger.len(), if let Posted::Op(id) = posted { Some(id) } else { None });
        let (abandoned, cancelled, result, bytes) = Default::default();
        self.ledger.push(Operation { rank, id, buffer, abandoned, cancelled, result, bytes });
        if id.is_some() {
            self.open[rank].push(entry);
        } else {
            let result = Ok(Envelope { peer: rank, tag: 0, len: self.ledger[entry].buffer.span().len() });
            self.end(entry, Outcome { result, blob: None, retained: false });
        }
        entry
    }

    pub(crate) fn send(&mut self, rank: usize, to: Outgoing, bytes: &[u8]) -> Entry {
        let buffer = Buffer::holding(bytes);
        let posted = self.cores[rank].send(to, buffer.memory(true));
        self.enter(rank, buffer, posted)
    }

    /// Posts a receive of any length.
    pub(crate) fn receive(&mut self, rank: usize, pattern: Pattern) -> Entry {
        let id = self.cores[rank].receive(pattern, Target::of::<u8>(Memory::fresh::<u8>()));
        self.enter(rank, Buffer::blank(0), Posted::Op(id))
    }

    fn end(&mut self, entry: Entry, outcome: Outcome) {
        let operation = &mut self.ledger[entry];
        assert!(!outcome.retained, "the simulated rail always lets go");
        assert!(operation.result.replace(outcome.result).is_none(), "operation {entry} ended twice");
        let bytes = operation.buffer.retire();
        (operation.id, operation.bytes) = (None, outcome.blob.map_or(bytes, |blob| blob.into_vec()));
    }

    pub(crate) fn cancel(&mut self, entry: Entry) {
        let operation = &mut self.ledger[entry];
        if let Some(id) = operation.id {
            operation.cancelled = true;
            self.cores[operation.rank].cancel(id, ErrorKind::Cancelled.into());
        }
    }

    /// Does nothing unless it is a send that has not matched.
    pub(crate) fn buffer_send(&mut self, entry: Entry) {
        let operation = &self.ledger[entry];
        operation.id.into_iter().for_each(|id| self.cores[operation.rank].buffer_send(id));
    }

    fn leave_to_callback(&mut self, entry: Entry, leave: fn(&mut Core<Sim>, OpId, Callback)) -> bool {
        let (operation, report) = (&mut self.ledger[entry], self.called_back.0.clone());
        let Some(id) = operation.id.take() else { return false };
        leave(&mut self.cores[operation.rank], id, Box::new(move |outcome| _ = report.send((entry, outcome))));
        true
    }

    pub(crate) fn detach(&mut self, entry: Entry) {
        self.leave_to_callback(entry, Core::detach);
    }

    pub(crate) fn abandon(&mut self, entry: Entry) {
        self.ledger[entry].abandoned |= self.leave_to_callback(entry, Core::abandon);
    }

    /// Takes the outcomes that `rank` has, and runs its callbacks.
    pub(crate) fn collect(&mut self, rank: usize) {
        for entry in std::mem::take(&mut self.open[rank]) {
            match self.ledger[entry].id.map(|id| self.cores[rank].take(id)) {
                Some(Some(outcome)) => self.end(entry, outcome),
                Some(None) => self.open[rank].push(entry),
                None => {}
            }
        }
        self.cores[rank].due().drain(..).for_each(|(callback, outcome)| callback(outcome));
        while let Ok((entry, outcome)) = self.called_back.1.try_recv() {
            self.end(entry, outcome);
        }
    }

    pub(crate) fn is_running(&self, rank: usize) -> bool {
        matches!(self.lives[rank], Life::Open | Life::Closing)
    }

    /// Polls a rank without taking its outcomes, and takes it through its shutdown. Returns whether anything moved.
    pub(crate) fn poll(&mut self, rank: usize) -> bool {
        let moved = self.is_running(rank) && self.cores[rank].poll();
        let closes = self.lives[rank] == Life::Closing && self.cores[rank].has_closed();
        if closes {
            self.lives[rank] = Life::Closed(self.cores[rank].close());
        }
        moved || closes
    }

    /// Gives each of `ranks` a poll, and moves the clock.
    pub(crate) fn round_of(&mut self, ranks: impl IntoIterator<Item = usize>) -> bool {
        self.network.tick();
        ranks.into_iter().fold(false, |moved, rank| {
            let moved = self.poll(rank) || moved;
            self.collect(rank);
            moved
        })
    }

    pub(crate) fn round(&mut self) -> bool {
        self.round_of(0..self.size())
    }

    /// Runs until nothing more will happen.
    pub(crate) fn settle(&mut self) {
        let (mut last_moved, patience) = (self.network.now(), self.conditions.max_delay + 3 * self.size() as u64);
        for _ in 0..MAX_ROUNDS {
            if self.round() {
                last_moved = self.network.now();
            } else if self.network.now() > last_moved + patience {
                return;
            }
        }
        panic!("the ranks never came to rest");
    }

    pub(crate) fn shut_down(&mut self, rank: usize) {
        if self.lives[rank] == Life::Open {
            self.lives[rank] = Life::Closing;
            self.cores[rank].begin_closing();
        }
    }

    /// Ends a rank at once. With `last_words` it first tries to tell its peers.
    pub(crate) fn kill(&mut self, rank: usize, last_words: bool) {
        if !self.is_running(rank) {
            return;
        }
        if last_words {
            self.cores[rank].begin_failing("it gave up");
            (0..self.random.usize(..40)).for_each(|_| _ = self.cores[rank].poll());
        }
        self.network.kill(rank);
        self.lives[rank] = Life::Dead;
        // What it leaves unmatched is only a consequence.
        let _ = self.cores[rank].close();
        self.collect(rank);
    }

    /// Shuts every rank down. That must need no timeout, and end every operation.
    pub(crate) fn finish(&mut self) {
        (0..self.size()).for_each(|rank| self.shut_down(rank));
        self.settle();
        assert!(!self.lives.contains(&Life::Closing), "shutdown hangs: {:?}", self.lives);
        for (entry, operation) in self.ledger.iter().enumerate() {
            assert!(operation.result.is_some(), "operation {entry} of rank {} never ended", operation.rank);
            match operation.error() {
                Some(ErrorKind::PeerFailed { rank, cause }) if self.lives[operation.rank] != Life::Dead => {
                    let blameless = self.lives[*rank] != Life::Dead || cause.contains("protocol");
                    assert!(!blameless, "operation {entry} blames rank {rank}: {cause}");
                }
                Some(ErrorKind::Cancelled) => assert!(operation.cancelled || operation.abandoned, "{entry} cancelled"),
                _ => {}
            }
        }
    }

    /// The same, where nothing may be left unmatched.
    pub(crate) fn finish_cleanly(&mut self) {
        self.finish();
        assert!(self.lives.iter().all(|life| *life == Life::Closed(Ok(()))), "{:?}", self.lives);
    }
}
