//! Where a team's ranks run.

use std::hash::Hash;
use std::sync::Arc;

use polyrail_link::Pool;
use rustc_hash::FxHashMap;

use crate::Team;

/// Where the job runs.
#[derive(Debug)]
pub struct Machine {
    /// A number for the host of each rank of the world.
    hosts: Vec<u32>,
    pub(crate) pool: Option<Arc<Pool>>,
    crowded: bool,
}

/// Numbers the distinct values in the order in which they first appear.
fn numbered<T: Hash + Eq>(values: impl Iterator<Item = T>) -> Vec<u32> {
    let mut numbers = FxHashMap::default();
    let number = |value| {
        let next = numbers.len() as u32;
        *numbers.entry(value).or_insert(next)
    };
    values.map(number).collect()
}

impl Machine {
    /// `pool` is given where ranks on one host share memory. `crowded` says whether this rank's host has more ranks than cores.
    pub fn new(hosts: &[impl Hash + Eq], pool: Option<Arc<Pool>>, crowded: bool) -> Self {
        Self { hosts: numbered(hosts.iter()), pool, crowded }
    }
}

/// The hosts of a team's own group.
#[derive(Debug)]
pub struct Site {
    /// By rank. Hosts are numbered in the order of their first ranks.
    hosts: Vec<u32>,
    /// The first rank on each host.
    pub(crate) leaders: Vec<usize>,
    /// The ranks on this rank's host.
    pub(crate) neighbours: Vec<usize>,
    shares_memory: bool,
    /// Whether this rank's host shares memory among more ranks than cores. Only its neighbours are sure to agree.
    pub(crate) crowded: bool,
}

impl Site {
    /// A host with more than `ranks_per_host` of the team's ranks counts as several.
    pub(crate) fn new(machine: &Machine, team: &Team, ranks_per_host: Option<usize>) -> Self {
        let mut seen = FxHashMap::<u32, usize>::default();
        let hosts = numbered(team.group().members().map(|member| {
            let earlier = seen.entry(machine.hosts[member]).and_modify(|count| *count += 1).or_default();
            (machine.hosts[member], ranks_per_host.and_then(|most| earlier.checked_div(most)))
        }));
        let mut leaders = Vec::new();
        for (rank, &host) in hosts.iter().enumerate() {
            leaders.extend((host as usize == leaders.len()).then_some(rank));
        }
        let neighbours = (0..hosts.len()).filter(|&rank| hosts[rank] == hosts[team.rank()]).collect();
        Self {
            hosts,
            leaders,
            neighbours,
            shares_memory: machine.pool.is_some(),
            crowded: machine.crowded && machine.pool.is_some(),
        }
    }

    /// The number of hosts.
    pub fn host_count(&self) -> usize {
        self.leaders.len()
    }

    /// The host of `rank`. Hosts are numbered from 0, in the order of their first ranks.
    ///
    /// # Panics
    ///
    /// If there is no such rank.
    pub fn host(&self, rank: usize) -> usize {
        self.hosts[rank] as usize
    }

    /// Whether ranks on one host talk through the `shm` rail.
    pub fn shares_memory(&self) -> bool {
        self.shares_memory
    }

    /// Whether each host has one run of consecutive ranks.
    pub(crate) fn is_in_rank_order(&self) -> bool {
        self.hosts.is_sorted()
    }
}
