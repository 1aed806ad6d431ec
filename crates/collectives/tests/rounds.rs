//! On a lockstep network, where a tick is a round, collectives take logarithmic time and state.

use std::time::Duration;

use polyrail_collectives::reduction::Sum;
use polyrail_collectives::{
    Apply, Arguments, Buffers, Collectives, Kernel, Machine, Operation, Root, Team, Tuning, Turn, Varying,
};
use polyrail_engine::{CommunicatorId, Core, Group};
use polyrail_link::{Config, Span};
use polyrail_sim::{Conditions, Network, Sim};
use polyrail_strategy::Strategies;

struct Cluster {
    network: Network,
    ranks: Vec<(Core<Sim>, Collectives)>,
}

impl Cluster {
    fn new(size: usize, ranks_per_host: usize) -> Self {
        let network = Network::new(size, Conditions::lockstep(), 0);
        let settings = Config::default().resolve_with([]).unwrap();
        let hosts = Vec::from_iter((0..size).map(|rank| rank / ranks_per_host));
        let start = |rank| {
            let (rails, strategy) = (vec![network.rail(rank)], Strategies::named(settings.strategy));
            let mut core = Core::new(rank, size, rails, strategy, &settings, Box::new(|| Duration::ZERO));
            assert_eq!(core.open_communicator(0, 0, Group::world(size)), CommunicatorId::default());
            let (machine, team) = (Machine::new(&hosts, None, false), Team::new(Group::world(size), None, rank));
            (core, Collectives::of_world(machine, team, Tuning::new(&settings)))
        };
        Self { ranks: (0..size).map(start).collect(), network }
    }

    /// Runs `operation` in place on one word for each rank, or on none. Returns the rounds that it took.
    fn rounds(&mut self, operation: Operation, root: usize, words: &mut [usize]) -> u64 {
        let (start, output) = (self.network.now(), words.len() / self.ranks.len());
        let (root, element) = (Root::Rank(root), size_of::<usize>());
        let arguments = Arguments {
            operation,
            root,
            element,
            input: None,
            output,
            reduction: 0,
            commutative: true,
            has_tag: false,
        };
        let (words, mut runs) = (Span::of_mut(words), Vec::new());
        for (rank, (core, collectives)) in self.ranks.iter_mut().enumerate() {
            let mut run = collectives.plan(&arguments, &Varying::default()).unwrap();
            // SAFETY: each rank has its own word, and all runs end before this function returns.
            unsafe {
                let kernel = Some(Kernel::new(&Sum, Apply::of::<usize, Sum>()));
                let output = words.part(rank * output * element, output * element);
                let mut turn = Turn::begin(core, CommunicatorId::default(), 0, run.signature());
                collectives.begin(core, &mut run, &mut turn, &Buffers { input: Span::EMPTY, output, kernel });
            }
            runs.push((rank, run));
        }
        while self.network.now() < start + 100 {
            runs.retain_mut(|(rank, run)| {
                let core = &mut self.ranks[*rank].0;
                core.poll();
                let result = run.advance(core);
                core.flush();
                result.transpose().unwrap().is_none()
            });
            if runs.is_empty() {
                return self.network.now() - start;
            }
            self.network.tick();
        }
        panic!("{operation} does not end");
    }
}

fn check(size: usize, ranks_per_host: usize, most_rounds: u64) {
    let mut cluster = Cluster::new(size, ranks_per_host);
    let (mut copies, mut sums) = (Vec::from_iter(0..size), Vec::from_iter(0..size));
    let rounds = [
        cluster.rounds(Operation::Barrier, 0, &mut []),
        cluster.rounds(Operation::Broadcast, 21, &mut copies),
        cluster.rounds(Operation::AllReduce, 0, &mut sums),
    ];
    assert!(rounds.iter().all(|&rounds| rounds <= most_rounds), "{size} ranks took {rounds:?} rounds");
    assert_eq!((copies, sums), (vec![21; size], vec![(0..size).sum(); size]));
    let known = cluster.ranks.iter().map(|(core, _)| core.known_peers()).max().unwrap();
    assert!(known <= 4 * size.ilog2() as usize, "one of {size} ranks holds state for {known} peers");
}

#[test]
fn a_host_for_each_rank() {
    check(32, 1, 5);
    check(100, 1, 8);
    check(1024, 1, 10);
}

#[test]
fn sixteen_ranks_on_each_host() {
    check(1024, 16, 4 + 6 + 4);
}
