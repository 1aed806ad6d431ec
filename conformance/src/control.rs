//! The suite's own job, through which ranks agree on verdicts whatever has become of the job under test.

use std::time::Duration;

use polyrail::transport::{Exchange, async_trait};
use polyrail::{Comm, Result};

/// A line among all ranks. Rounds on one tag do not disturb those on another.
#[derive(Clone)]
pub(crate) struct Control {
    pub(crate) world: Comm,
    pub(crate) tag: u64,
    pub(crate) patience: Duration,
}

impl Control {
    /// Gives `mine` to every rank, and returns what each gave.
    pub(crate) fn gather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (world, ranks) = (&self.world, 0..self.world.size());
        ranks.clone().for_each(|rank| drop(world.to(rank).tag(self.tag).start(mine.to_vec())));
        ranks.map(|rank| Ok(world.from(rank).tag(self.tag).timeout(self.patience).recv()?.0)).collect()
    }
}

#[async_trait]
impl Exchange for Control {
    fn rank(&self) -> usize {
        self.world.rank()
    }

    fn size(&self) -> usize {
        self.world.size()
    }

    fn is_private(&self) -> bool {
        true
    }

    async fn all_gather(&mut self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.gather(&mine)
    }
}
