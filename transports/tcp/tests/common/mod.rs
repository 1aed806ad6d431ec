//! Whole jobs on one thread, so that each test decides who polls when.

#![allow(dead_code, reason = "each test program uses a part")]

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use polyrail_bootstrap::{InProcess, in_process};
use polyrail_link::{
    Challenge, Config, Exchange, Flow, HostId, Inbox, Label, Link, Nap, Pool, Result, Secret, Setup, Span, Token,
    async_trait,
};
use polyrail_tcp::Tcp;
use rustix::event::{PollFd, PollFlags};

const DEADLINE: Duration = Duration::from_secs(30);

pub(crate) struct Rank {
    pub(crate) rail: Tcp,
    pub(crate) log: Log,
    pub(crate) address: SocketAddr,
}

impl Rank {
    pub(crate) fn poll(&mut self) -> bool {
        self.rail.poll(&mut self.log)
    }

    /// Whether a sleep that began now would end within `time`.
    pub(crate) fn wakes_within(&mut self, time: Duration) -> bool {
        self.rail.arm() == Nap::Busy || {
            let mut waits = [PollFd::from_borrowed_fd(self.rail.descriptor().unwrap(), PollFlags::IN)];
            rustix::event::poll(&mut waits, Some(&time.try_into().unwrap())).unwrap() == 1
        }
    }
}

/// All that a rail has reported.
#[derive(Default)]
pub(crate) struct Log {
    pub(crate) frames: Vec<(usize, Vec<u8>)>,
    /// Where chunks go, by message. Chunks of other messages go to `staged`.
    pub(crate) places: HashMap<u64, Vec<u8>>,
    pub(crate) placed: usize,
    pub(crate) staged: Vec<(Label, Vec<u8>)>,
    pub(crate) landed: Vec<Result<()>>,
    pub(crate) finished: Vec<(Token, Result<()>)>,
    pub(crate) lost: Vec<(usize, String)>,
}

impl Inbox for Log {
    fn frame(&mut self, peer: usize, frame: &[u8]) -> Flow {
        assert!(self.lost.iter().all(|(lost, _)| *lost != peer), "a frame came after its peer was lost");
        self.frames.push((peer, frame.into()));
        Flow::Continue
    }

    fn chunk(&mut self, _: usize, label: Label, bytes: &[u8]) -> Flow {
        self.staged.push((label, bytes.into()));
        Flow::Continue
    }

    fn place(&mut self, _: usize, label: Label, len: usize) -> Option<Span> {
        let place = self.places.get_mut(&label.message)?;
        self.placed += 1;
        Some(Span::new(place.as_mut_ptr(), place.len()).part(label.offset as usize, len))
    }

    fn landed(&mut self, _: Label, _: usize, outcome: Result<()>) {
        self.landed.push(outcome);
    }

    fn finished(&mut self, token: Token, outcome: Result<()>) {
        self.finished.push((token, outcome));
    }

    fn lost(&mut self, peer: usize, cause: &str) {
        self.lost.push((peer, cause.into()));
    }
}

/// An exchange that notes the address that its rank announces.
struct Tap(InProcess, Option<SocketAddr>);

#[async_trait]
impl Exchange for Tap {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn is_private(&self) -> bool {
        true
    }

    async fn all_gather(&mut self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if let Ok((_, _, addresses)) =
            postcard::from_bytes::<Result<(Challenge, Duration, Vec<_>), String>>(&mine).unwrap()
        {
            assert_eq!(addresses.len(), 1, "a job on one host listens on loopback alone");
            self.1 = addresses.first().copied().filter(|address: &SocketAddr| address.ip().is_loopback());
        }
        self.0.all_gather(mine).await
    }
}

/// Opens one rail for each secret.
pub(crate) fn try_open(secrets: &[&str], argument: Option<&str>) -> Vec<Result<Rank>> {
    let config = Config::default().peer_timeout(Duration::from_secs(2)).shutdown_timeout(Duration::from_secs(20));
    let settings = config.resolve_with([]).unwrap();
    let (hosts, pool) = (vec![HostId::current().unwrap(); secrets.len()], Pool::new(1 << 20).unwrap());
    let open = |exchange, secret: &str| {
        let (mut tap, secret) = (Tap(exchange, None), Secret::from(secret));
        let mut setup = Setup::new(&mut tap, &hosts, &secret, &settings, &pool);
        setup.argument = argument;
        let rail = pollster::block_on(Tcp::open(&mut setup))?;
        Ok(Rank { rail, log: Log::default(), address: tap.1.unwrap() })
    };
    std::thread::scope(|scope| {
        let ranks = in_process(secrets.len()).into_iter().zip(secrets);
        let threads: Vec<_> = ranks.map(|(exchange, secret)| scope.spawn(move || open(exchange, secret))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) fn job(size: usize) -> Vec<Rank> {
    try_open(&vec!["secret"; size], None).into_iter().map(Result::unwrap).collect()
}

/// Two ranks that have exchanged a frame each way, and forgotten it.
pub(crate) fn connected_pair() -> Vec<Rank> {
    let mut ranks = job(2);
    for (from, to) in [(0, 1), (1, 0)] {
        deliver(&mut ranks, from, to, b"hello");
        ranks[to].log.frames.clear();
    }
    ranks
}

/// Repeats `step` until it returns true.
#[track_caller]
pub(crate) fn until(mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < DEADLINE, "no progress");
        std::thread::yield_now();
    }
}

/// Polls every rank until `done`.
#[track_caller]
pub(crate) fn run(ranks: &mut [Rank], mut done: impl FnMut(&mut [Rank]) -> bool) {
    until(|| {
        ranks.iter_mut().for_each(|rank| _ = rank.poll());
        done(ranks)
    });
}

/// Sends one frame, and waits for it to arrive.
#[track_caller]
pub(crate) fn deliver(ranks: &mut [Rank], from: usize, to: usize, frame: &[u8]) {
    let before = ranks[to].log.frames.len();
    run(ranks, |ranks| ranks[from].rail.try_send(to, frame, &[]));
    run(ranks, |ranks| ranks[to].log.frames.len() > before);
    assert_eq!(ranks[to].log.frames[before..], [(from, frame.to_vec())]);
}

pub(crate) fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
