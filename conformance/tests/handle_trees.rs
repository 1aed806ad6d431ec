//! What the transfers of handles cost, and the order in which they arrive, on the simulated network.

use std::sync::{Barrier, mpsc};

use polyrail::data::{Flow, Read, Write};
use polyrail::settings::Progress;
use polyrail::testing::Ranks;
use polyrail::transport::{Connector, Link, Setup, async_trait};
use polyrail::{Comm, Config, Result};
use polyrail_sim::{Conditions, Network};

const RANKS: usize = 64;
const LEN: usize = 200_000;

/// The sim rail, on a network that the test can look at.
struct Watched(Network);

#[async_trait]
impl Connector for Watched {
    fn name(&self) -> &str {
        "watched"
    }

    async fn open(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>> {
        Ok(Box::new(self.0.rail(setup.rank)))
    }
}

/// Ranks on a network that takes `window` frames at a time from one to another, and packs none together.
fn watched(ranks: usize, window: usize, config: Config) -> (Ranks, Network) {
    let mut conditions = Conditions::lockstep();
    (conditions.self_clocked, conditions.window, conditions.profile.packet) = (true, window, 0);
    let network = Network::new(ranks, conditions, 0);
    let shared = network.clone();
    let ranks = Ranks::new(ranks).config(config.transport("watched"));
    (ranks.builder(move |builder| builder.transport(Watched(shared.clone()))), network)
}

/// One task writes a value on rank 0, and one on each other rank reads it. A higher rank is more urgent.
fn read_everywhere(world: &Comm, routed_early: bool) -> Result<()> {
    let flow = Flow::new(world);
    let value = flow.vector::<u8>(LEN).register(1, 0)?;
    let writing = flow.task(Write(&value)).start()?;
    for rank in 1..RANKS {
        flow.task(Read(&value)).on(rank).priority(rank as i32).run(|value| assert!(*value == [7; LEN]))?;
    }
    assert!(!routed_early || value.announce() == (world.rank() == 0));
    writing.into_iter().for_each(|writing| writing.run(|value| value.fill(7)));
    flow.wait_all()
}

#[test]
fn the_owner_sends_six_copies_to_reach_63_ranks_and_the_most_urgent_is_its_first_relay() {
    for (priorities, routed_early, first_relay) in [(true, false, RANKS - 1), (false, true, 1)] {
        let config = Config::default().cooperative_sends(true).priorities(priorities);
        let (ranks, network) = watched(RANKS, usize::MAX, config);
        ranks.run(|world| read_everywhere(&world, routed_early).unwrap());
        let copies: Vec<usize> = (0..RANKS).map(|rank| network.traffic(rank).bytes / LEN).collect();
        assert_eq!((copies[0], copies[first_relay], copies.iter().sum()), (6, 5, 63), "{copies:?}");
    }
}

const VALUES: usize = 12;

/// Rank 0 submits a task for each value, of which only the last is urgent, before rank 1 takes anything off the
/// network. Returns how many values arrive ahead of that one.
fn arrivals_before_the_urgent(len: usize, priorities: bool) -> Option<usize> {
    let (ranks, _) = watched(2, 1, Config::default().priorities(priorities).progress(Progress::Manual));
    let submitted = Barrier::new(2);
    let arrivals = |world: Comm| -> Result<Vec<usize>> {
        let (flow, (report, reports)) = (Flow::new(&world), mpsc::channel());
        for index in 0..VALUES {
            let (value, report) = (flow.vector::<u8>(len).register(index as u64, 0)?, report.clone());
            let task = flow.task(Read(&value)).on(1).priority(i32::from(index == VALUES - 1));
            task.run(move |_| report.send(index).unwrap())?;
        }
        submitted.wait();
        flow.wait_all().map(|()| reports.try_iter().collect())
    };
    ranks.run(|world| arrivals(world).unwrap())[1].iter().position(|&index| index == VALUES - 1)
}

#[test]
fn an_urgent_value_overtakes_those_that_wait_unless_priorities_are_off() {
    for len in [8, 3000, LEN] {
        let overtaken = [true, false].map(|priorities| arrivals_before_the_urgent(len, priorities));
        assert!(matches!(overtaken, [Some(0..=1), Some(last)] if last == VALUES - 1), "{len} bytes: {overtaken:?}");
    }
}
