//! Recovery ends after a death at any point of any collective, and of any call that creates a communicator.
//!
//! Each seed picks a simulated network, a program, the rank that dies and the frame at which it does.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use polyrail::reduction::Sum;
use polyrail::testing::Ranks;
use polyrail::transport::{Connector, Inbox, Label, Link, Nap, Profile, Setup, Span, Started, Token, async_trait};
use polyrail::{Comm, Config, ErrorKind, Result};
use polyrail_sim::{Conditions, Network, Sim};

/// A simulated network on which one rank dies instead of sending one of its frames.
#[derive(Clone)]
struct FailingNetwork {
    network: Network,
    killed_rank: usize,
    /// The frames that `killed_rank` sends before it dies.
    frame_budget: Arc<AtomicUsize>,
}

struct FailingRail {
    rail: Sim,
    shared: FailingNetwork,
    rank: usize,
}

impl FailingRail {
    fn is_dead(&self) -> bool {
        self.rank == self.shared.killed_rank && self.shared.frame_budget.load(Ordering::Relaxed) == 0
    }
}

#[async_trait]
impl Connector for FailingNetwork {
    fn name(&self) -> &str {
        "failing"
    }

    async fn open(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>> {
        Ok(Box::new(FailingRail { rail: self.network.rail(setup.rank), shared: self.clone(), rank: setup.rank }))
    }
}

// SAFETY: it forwards to a rail that keeps the contract.
unsafe impl Link for FailingRail {
    fn profile(&self) -> Profile {
        self.rail.profile()
    }

    fn reaches(&self, peer: usize) -> bool {
        self.rail.reaches(peer)
    }

    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        let is_taken = self.rail.try_send(peer, head, body);
        if is_taken
            && self.rank == self.shared.killed_rank
            && !self.is_dead()
            && self.shared.frame_budget.fetch_sub(1, Ordering::Relaxed) == 1
        {
            self.shared.network.kill(self.rank);
        }
        is_taken
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        // SAFETY: the caller keeps `body` readable.
        unsafe { self.rail.send_chunk(peer, label, body, token) }
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        self.rail.poll(inbox)
    }

    fn arm(&mut self) -> Nap {
        self.rail.arm()
    }

    fn disconnect(&mut self, peer: usize) {
        self.rail.disconnect(peer);
    }

    fn close(&mut self, orderly: bool) -> bool {
        self.rail.close(orderly)
    }
}

type Step = fn(&Comm, usize) -> Result<()>;

/// Each is given the communicator and a length.
const COLLECTIVES: [Step; 12] = [
    |comm, _| comm.barrier(),
    |comm, len| comm.broadcast(comm.size() - 1, vec![0u64; len]),
    |comm, len| comm.gather_into(0, vec![0u64; len], vec![0; len * comm.size()]),
    |comm, len| comm.scatter_into(comm.size() / 2, vec![0u64; len * comm.size()], vec![0; len]),
    |comm, len| comm.all_gather_in_place(vec![0u64; len * comm.size()]),
    |comm, len| comm.all_gather_varying(vec![0u64; len]).map(drop),
    |comm, len| comm.all_to_all_in_place(vec![0u64; len * comm.size()]),
    |comm, len| comm.reduce_in_place(0, vec![0u64; len], Sum),
    |comm, len| comm.all_reduce_in_place(vec![0u64; len], Sum),
    |comm, len| comm.tagged(3).reduce_scatter_in_place(vec![0u64; len * comm.size()], Sum),
    |comm, len| comm.scan_in_place(vec![0u64; len], Sum),
    |comm, len| Ok(comm.start().tag(4).exclusive_scan_in_place(vec![0u64; len], Sum).wait().map(drop)?),
];

type Creation = fn(&Comm) -> Result<Option<Comm>>;

const CREATIONS: [Creation; 6] = [
    |comm| Ok(Some(comm.clone())),
    |comm| comm.duplicate().map(Some),
    |comm| comm.duplicate_with(comm.tuning().host_priority(0)).map(Some),
    |comm| comm.split(comm.rank() % 2, 0),
    |comm| comm.subset(&Vec::from_iter((1..comm.size()).rev())),
    |comm| {
        let inter = comm.between(&[0], &Vec::from_iter(1..comm.size()))?.expect("every rank is in a group");
        inter.merge(true).map(Some).inspect_err(|_| inter.revoke())
    },
];

/// Receives from the previous rank, which fails if that one lacks the communicator.
fn exchange_in_ring(comm: &Comm) -> Result<()> {
    let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    comm.to(next).start(vec![0u8]).detach(drop);
    comm.from(previous).recv::<u8>().map(drop)
}

/// Runs the program of `seed` until it fails, and recovers as the manual says. Returns the survivors.
fn run_and_recover(world: &Comm, seed: u64) -> Result<Vec<usize>> {
    let (mut random, program) = (fastrand::Rng::with_seed(seed), seed as usize % (CREATIONS.len() + 1));
    if let Some(create) = CREATIONS.get(program) {
        let (collective, len) = (random.choice(COLLECTIVES).unwrap(), random.choice([1, 3000]).unwrap());
        // On the world, a rank that has begun to recover would never send.
        let has_exchange = random.bool() && program > 0;
        let run_step = || {
            if let Some(comm) = create(world)? {
                let exchanged = if has_exchange { exchange_in_ring(&comm) } else { Ok(()) };
                exchanged.and_then(|()| collective(&comm, len)).inspect_err(|_| comm.revoke())?;
            }
            world.barrier()
        };
        let error = std::iter::repeat_with(run_step).find_map(Result::err).expect("the steps never end");
        if !matches!(error.kind(), ErrorKind::PeerFailed { .. }) {
            return Err(error);
        }
    }
    // The last program is only this loop, so that the rank dies in `survivors` itself.
    loop {
        let survivors = world.survivors()?;
        if survivors.size() < world.size() {
            return survivors.all_gather(world.rank());
        }
    }
}

fn check_seed(seed: u64) {
    let mut random = fastrand::Rng::with_seed(!seed);
    let size = random.usize(3..=7);
    let (killed_rank, frame_budget) = (random.usize(..size), Arc::new(AtomicUsize::new(random.usize(1..40))));
    let network =
        FailingNetwork { network: Network::new(size, Conditions::from_seed(seed), seed), killed_rank, frame_budget };
    let config = Config::default().transport("failing").spin(Duration::from_micros(100));
    let ranks = Ranks::new(size).config(config).deadline(Duration::from_secs(30));
    let (results, end) = (Mutex::new(Vec::new()), std::sync::Barrier::new(size));
    ranks.builder(move |builder| builder.transport(network.clone())).run_jobs(|job| {
        let world = job.world();
        std::thread::scope(|threads| {
            if world.rank() == killed_rank {
                // It waits in some call until its job is aborted.
                threads.spawn(|| run_and_recover(&world, seed));
            } else {
                // The others then wait for this rank, so the test ends at its deadline.
                let result = run_and_recover(&world, seed).inspect_err(|error| println!("seed {seed}: {error:?}"));
                results.lock().unwrap().push(result);
            }
            end.wait();
            job.abort("the test has ended");
        });
    });
    let expected = Ok(Vec::from_iter((0..size).filter(|&rank| rank != killed_rank)));
    assert_eq!(results.into_inner().unwrap(), vec![expected; size - 1], "seed {seed}");
}

/// `SEEDS=17..18` runs one seed again, and `SEEDS=0..100000` looks further.
#[test]
fn every_survivor_gets_the_same_group() {
    let range = std::env::var("SEEDS").unwrap_or_else(|_| "0..2000".into());
    let (first, end) = range.split_once("..").expect("SEEDS is a range, as in 0..1000");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        check_seed(seed);
    }
}
