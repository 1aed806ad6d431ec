//! Runs a test as the ranks of an MPI job, and records what a rail reports.

use std::collections::HashMap;
use std::process::{Command, Output};
use std::{env, thread};

use polyrail_link::{Config, Exchange, Flow, HostId, Inbox, Label, Link, Pool, Result, Secret, Setup, Span, Token};
use polyrail_mpi::{Communicator, Mpi};

const INSIDE: &str = "MPI_RAIL_TEST_RANK";

/// Runs the calling test again on `ranks` ranks. Each of those runs `body` and gets `None`.
pub(crate) fn launch(ranks: usize, adjust: fn(&mut Command) -> &mut Command, body: impl FnOnce()) -> Option<Output> {
    if env::var_os(INSIDE).is_some() {
        body();
        return None;
    }
    let mut command = polyrail_mpi::mpiexec(ranks, &Config::default().resolve().unwrap()).unwrap();
    command.arg(env::current_exe().unwrap()).args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    Some(adjust(&mut command).env(INSIDE, "1").env("MPIEXEC_TIMEOUT", "60").output().unwrap())
}

/// As [`launch`], and every rank must pass.
pub(crate) fn on_ranks(ranks: usize, body: impl FnOnce()) {
    all_passed(ranks, launch(ranks, |command| command, body));
}

pub(crate) fn all_passed(ranks: usize, job: Option<Output>) {
    if let Some(Output { status, stdout, stderr }) = job {
        let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        assert!(status.success() && text.matches("1 passed").count() == ranks, "{status}\n{text}");
    }
}

/// A rail, and all that it has reported.
pub(crate) struct Rank {
    pub(crate) rank: usize,
    pub(crate) rail: Mpi,
    pub(crate) seen: Seen,
}

impl Rank {
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let settings = config.resolve()?;
        let communicator = Communicator::world(&settings)?;
        let (mut exchange, hosts) = (communicator.clone(), vec![HostId::current()?; communicator.size()]);
        let (secret, pool) = (Secret::random()?, Pool::new(1 << 20)?);
        let mut setup = Setup::new(&mut exchange, &hosts, &secret, &settings, &pool);
        let rail = pollster::block_on(polyrail_mpi::open(&mut setup, &communicator))?;
        Ok(Self { rank: communicator.rank(), rail, seen: Seen::default() })
    }

    pub(crate) fn poll_until(&mut self, mut done: impl FnMut(&mut Mpi, &Seen) -> bool) {
        while !done(&mut self.rail, &self.seen) {
            if !self.rail.poll(&mut self.seen) {
                thread::yield_now();
            }
        }
    }

    /// Swaps one frame with the other of two ranks.
    pub(crate) fn swap(&mut self, frame: &[u8]) {
        let peer = 1 - self.rank;
        self.poll_until(|rail, _| rail.try_send(peer, frame, &[]));
        self.poll_until(|_, seen| !seen.frames.is_empty());
        assert_eq!(self.seen.frames.remove(0), (peer, frame.to_vec()));
    }
}

#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) frames: Vec<(usize, Vec<u8>)>,
    /// By message. Those with an odd offset are refused a placement.
    pub(crate) chunks: HashMap<u64, Vec<u8>>,
    pub(crate) landed: usize,
    pub(crate) finished: usize,
    pub(crate) lost: Vec<(usize, String)>,
}

impl Inbox for Seen {
    fn frame(&mut self, peer: usize, frame: &[u8]) -> Flow {
        self.frames.push((peer, frame.to_vec()));
        Flow::Continue
    }

    fn chunk(&mut self, _: usize, label: Label, bytes: &[u8]) -> Flow {
        self.chunks.insert(label.message, bytes.to_vec());
        self.landed += 1;
        Flow::Continue
    }

    fn place(&mut self, _: usize, label: Label, len: usize) -> Option<Span> {
        label.offset.is_multiple_of(2).then(|| Span::of_mut(self.chunks.entry(label.message).or_insert(vec![0; len])))
    }

    fn landed(&mut self, _: Label, _: usize, outcome: Result<()>) {
        outcome.unwrap();
        self.landed += 1;
    }

    fn finished(&mut self, _: Token, outcome: Result<()>) {
        outcome.unwrap();
        self.finished += 1;
    }

    fn lost(&mut self, peer: usize, cause: &str) {
        self.lost.push((peer, cause.into()));
    }
}
