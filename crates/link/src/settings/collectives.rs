//! The names of collective operations and their algorithms.

use std::collections::BTreeMap;

use strum::{Display, EnumCount, EnumIter, EnumString, IntoEnumIterator};

use super::Value;

/// A collective operation. The varying ones move blocks of unequal length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, EnumIter, EnumCount)]
#[strum(ascii_case_insensitive, serialize_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each has the name of its method")]
pub enum Operation {
    Barrier,
    Broadcast,
    Gather,
    GatherVarying,
    Scatter,
    ScatterVarying,
    AllGather,
    AllGatherVarying,
    AllToAll,
    AllToAllVarying,
    Reduce,
    AllReduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
}

/// A pattern of messages. Each serves several operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(ascii_case_insensitive, serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Algorithm {
    /// One rank talks to all the others.
    Star,
    /// Every rank talks to every other, in one round.
    Flat,
    /// A binomial tree.
    Tree,
    /// Partners at doubling distances: recursive doubling, dissemination or Bruck's.
    Doubling,
    /// Recursive halving, and then doubling.
    Halving,
    /// Blocks go round a ring.
    Ring,
    /// Each rank reduces one block, which the others send it directly.
    Blocks,
    /// Segments flow down a chain.
    Pipeline,
    /// Segments are copied once into memory that the ranks on a host map, and are read or reduced there.
    Staged,
}

impl Operation {
    /// Every operation.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Self::iter()
    }

    /// The algorithms that it has on an intra-communicator.
    pub fn algorithms(self) -> &'static [Algorithm] {
        use Algorithm::*;
        match self {
            Self::Barrier => &[Star, Flat, Tree, Doubling],
            Self::Broadcast => &[Star, Tree, Ring, Pipeline, Staged],
            Self::Gather | Self::Scatter => &[Star, Tree],
            Self::GatherVarying | Self::ScatterVarying => &[Star],
            Self::AllGather | Self::AllGatherVarying => &[Flat, Doubling, Ring, Staged],
            Self::AllToAll => &[Flat, Doubling],
            Self::AllToAllVarying => &[Flat],
            Self::Reduce => &[Star, Tree, Blocks, Staged],
            Self::AllReduce => &[Star, Flat, Tree, Doubling, Halving, Ring, Blocks, Staged],
            Self::ReduceScatter => &[Star, Tree, Ring, Blocks, Staged],
            Self::Scan | Self::ExclusiveScan => &[Pipeline, Doubling],
        }
    }
}

/// The algorithms that are forced on some operations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Algorithms(pub BTreeMap<Operation, Algorithm>);

impl<const N: usize> From<[(Operation, Algorithm); N]> for Algorithms {
    fn from(pairs: [(Operation, Algorithm); N]) -> Self {
        Self(pairs.into())
    }
}

impl Value for Algorithms {
    fn parse(text: &str) -> Option<Self> {
        let pair = |text: &str| {
            let (name, algorithm) = text.split_once('=')?;
            let bare = |name: &str| name.trim().replace(['_', '-'], "").to_lowercase();
            let operation = Operation::all().find(|operation| bare(&operation.to_string()) == bare(name))?;
            let algorithm = algorithm.trim().parse().ok()?;
            operation.algorithms().contains(&algorithm).then_some((operation, algorithm))
        };
        if text.eq_ignore_ascii_case("auto") {
            return Some(Self::default());
        }
        text.split(',').map(pair).collect::<Option<_>>().map(Self)
    }

    fn show(&self) -> String {
        let pairs: Vec<_> = self.0.iter().map(|(operation, algorithm)| format!("{operation}={algorithm}")).collect();
        if pairs.is_empty() { "auto".into() } else { pairs.join(",") }
    }

    fn accepts() -> String {
        let choices = Operation::all().filter(|operation| operation.algorithms().len() > 1).map(|operation| {
            let names: Vec<_> = operation.algorithms().iter().map(Algorithm::to_string).collect();
            format!("{operation}={}", names.join("/"))
        });
        format!("auto, or a list with commas of {}", choices.collect::<Vec<_>>().join(", "))
    }
}
