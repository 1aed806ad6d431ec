//! How a workload is timed: the median of seven samples of at least 30 ms.

use std::time::{Duration, Instant};

use polyrail::{Comm, Result};

use super::buffer::{Buffer, Memory};

const SAMPLES: usize = 7;
const SAMPLE_SECONDS: f64 = 0.03;
/// A step that takes longer than this is sampled only once.
const SLOW_STEP_SECONDS: f64 = 0.2;
const TIME_TAG: u64 = u64::MAX;

/// One case on one job.
#[derive(Clone, Copy)]
pub(super) struct Trial<'a> {
    pub(super) world: &'a Comm,
    pub(super) n: usize,
    pub(super) memory: Memory,
}

impl Trial<'_> {
    /// Room for `count` messages.
    pub(super) fn buffer(&self, count: usize) -> Result<Buffer> {
        Buffer::new(self.world, self.memory, count * self.n)
    }

    /// The seconds for one of the `operations` in a step. Each step gets a new number.
    pub(super) fn time(&self, operations: usize, mut step: impl FnMut(u64) -> Result<()>) -> Result<f64> {
        self.time_part(operations, |number| step(number).map(|()| None))
    }

    /// The same for steps that may say how much of their time counts.
    pub(super) fn time_part(
        &self,
        operations: usize,
        mut step: impl FnMut(u64) -> Result<Option<Duration>>,
    ) -> Result<f64> {
        let mut number = 0;
        let mut sample = |steps: usize| -> Result<(f64, f64)> {
            let mut charged = None;
            self.world.barrier()?;
            let start = Instant::now();
            for _ in 0..steps {
                number += 1;
                if let Some(part) = step(number)? {
                    *charged.get_or_insert(Duration::ZERO) += part;
                }
            }
            self.world.barrier()?;
            let wall = self.of_first_rank(start.elapsed().as_secs_f64())?;
            Ok((charged.map_or(wall, |charged| charged.as_secs_f64()), wall))
        };
        sample(1)?;
        let mut steps = 1;
        let wall = loop {
            match sample(steps)?.1 {
                wall if wall < SAMPLE_SECONDS => steps *= 2,
                wall => break wall,
            }
        };
        let samples = if wall > SLOW_STEP_SECONDS { 1 } else { SAMPLES };
        let mut costs =
            (0..samples).map(|_| Ok(sample(steps)?.0 / (steps * operations) as f64)).collect::<Result<Vec<_>>>()?;
        costs.sort_by(f64::total_cmp);
        Ok(costs[samples / 2])
    }

    fn of_first_rank(&self, value: f64) -> Result<f64> {
        if self.world.rank() > 0 {
            return Ok(self.world.from(0).tag(TIME_TAG).recv_value()?.0);
        }
        (1..self.world.size()).try_for_each(|rank| self.world.to(rank).tag(TIME_TAG).send_value(value)).map(|()| value)
    }
}
