//! Components, and which of them serves each operation.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;

use polyrail_link::settings::Algorithms;
use polyrail_link::{Error, Result, Settings};
use rustc_hash::FxBuildHasher;
use strum::EnumCount;

use crate::components::{Basic, Host, Inter, Tuned};
use crate::{Algorithm, Call, Operation, Schedule, Site, Team};

/// A supplier of schedules. Its answers must depend only on what it is given, and be the same on every rank.
///
/// It must not call polyrail, since it may be asked under the engine's lock.
pub trait Component: Send + Sync + 'static {
    /// A short name.
    fn name(&self) -> &str;

    /// What it would do for a new communicator, if anything.
    fn offer(&self, team: &Team, site: &Site, tuning: &Tuning) -> Option<Offer>;

    /// Writes this rank's steps for a call of an operation that it offered. They are reused for calls that are alike.
    fn plan(&self, call: &Call, schedule: &mut Schedule);
}

/// The operations that a [`Component`] would serve.
#[derive(Clone, Debug)]
pub struct Offer {
    priority: usize,
    operations: Vec<Operation>,
}

impl Offer {
    /// For each operation the highest priority wins, and among equals the component that was added last. 0 declines.
    pub fn new(priority: usize, operations: impl IntoIterator<Item = Operation>) -> Self {
        Self { priority, operations: operations.into_iter().collect() }
    }
}

/// What a communicator selects its collectives by. The world's comes from the `POLYRAIL_COLL_*` settings, and a new
/// communicator inherits its parent's.
#[derive(Clone)]
#[must_use]
pub struct Tuning {
    pub(crate) tuned_priority: usize,
    pub(crate) host_priority: usize,
    pub(crate) inter_priority: usize,
    pub(crate) inter_crossover: usize,
    pub(crate) ranks_per_host: Option<usize>,
    algorithms: Algorithms,
    added: Vec<Arc<dyn Component>>,
}

const BUILT_IN: [&dyn Component; 4] = [&Basic, &Tuned, &Host, &Inter];

impl Tuning {
    /// What the settings ask for.
    pub fn new(settings: &Settings) -> Self {
        Self {
            tuned_priority: settings.coll_tuned_priority,
            host_priority: settings.coll_host_priority,
            inter_priority: settings.coll_inter_priority,
            inter_crossover: settings.coll_inter_crossover,
            ranks_per_host: settings.coll_ranks_per_host,
            algorithms: settings.coll_algorithms.clone(),
            added: Vec::new(),
        }
    }

    /// Adds a component of the program's own.
    pub fn component(mut self, component: impl Component) -> Self {
        self.added.push(Arc::new(component));
        self
    }

    /// Makes `tuned` serve `operation` with one of [its algorithms](Operation::algorithms).
    pub fn algorithm(mut self, operation: Operation, algorithm: Algorithm) -> Self {
        self.algorithms.0.insert(operation, algorithm);
        self
    }

    /// The priority of `tuned`. 0 switches it off.
    pub fn tuned_priority(self, tuned_priority: usize) -> Self {
        Self { tuned_priority, ..self }
    }

    /// The priority of `host`. 0 switches it off.
    pub fn host_priority(self, host_priority: usize) -> Self {
        Self { host_priority, ..self }
    }

    /// The priority of `inter`. 0 switches it off.
    pub fn inter_priority(self, inter_priority: usize) -> Self {
        Self { inter_priority, ..self }
    }

    /// `inter` declines when both groups are smaller than this.
    pub fn inter_crossover(self, inter_crossover: usize) -> Self {
        Self { inter_crossover, ..self }
    }

    /// Counts each run of this many ranks on a host as a host of its own.
    pub fn ranks_per_host(self, ranks: usize) -> Self {
        Self { ranks_per_host: Some(ranks), ..self }
    }

    /// Whether the program has added a component, whose choices only a comparison among the ranks can vouch for.
    #[doc(hidden)]
    pub fn has_added(&self) -> bool {
        !self.added.is_empty()
    }

    /// Checks that each forced algorithm is one that its operation has.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        let wrong = self.algorithms.0.iter().find(|(operation, forced)| !operation.algorithms().contains(forced));
        wrong
            .map_or(Ok(()), |(operation, forced)| Err(Error::invalid(format!("{operation} has no algorithm {forced}"))))
    }

    pub(crate) fn forced(&self, operation: Operation) -> Option<Algorithm> {
        self.algorithms.0.get(&operation).copied()
    }

    fn components(&self) -> impl Iterator<Item = &dyn Component> {
        BUILT_IN.into_iter().chain(self.added.iter().map(|component| &**component))
    }
}

impl fmt::Debug for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let components: Vec<_> = self.components().map(Component::name).collect();
        f.debug_struct("Tuning")
            .field("components", &components)
            .field("algorithms", &self.algorithms)
            .finish_non_exhaustive()
    }
}

/// For each operation, the winner's place among the tuning's components.
pub(crate) struct Selection([usize; Operation::COUNT]);

impl Selection {
    pub(crate) fn new(team: &Team, site: &Site, tuning: &Tuning) -> Self {
        let mut best = [(1, 0); Operation::COUNT];
        for (place, component) in tuning.components().enumerate() {
            let Some(Offer { priority, operations }) = component.offer(team, site, tuning) else { continue };
            for operation in operations {
                best[operation as usize] = best[operation as usize].max((priority, place));
            }
        }
        Self(best.map(|(_, place)| place))
    }

    pub(crate) fn component<'a>(&self, tuning: &'a Tuning, operation: Operation) -> &'a dyn Component {
        tuning.components().nth(self.0[operation as usize]).expect("the selection was made from this tuning")
    }

    pub(crate) fn fingerprint(&self, tuning: &Tuning) -> u64 {
        let names: Vec<_> = tuning.components().map(Component::name).collect();
        let priorities = [tuning.tuned_priority, tuning.host_priority, tuning.inter_priority];
        FxBuildHasher.hash_one((
            self.0,
            names,
            priorities,
            tuning.inter_crossover,
            tuning.ranks_per_host,
            &tuning.algorithms,
        ))
    }
}
