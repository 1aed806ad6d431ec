//! The workloads of collectives, on any number of ranks.

use polyrail::Result;
use polyrail::reduction::Sum;

use super::buffer::{check, check_stamp, pattern, stamp};
use super::sampling::Trial;

pub(super) fn broadcast(trial: Trial) -> Result<f64> {
    let (world, buffer) = (trial.world, &mut *trial.buffer(1)?);
    let cost = trial.time(1, |step| {
        let root = step as usize % world.size();
        if world.rank() == root {
            stamp(buffer, step);
        }
        world.broadcast(root, &mut *buffer)?;
        check_stamp(buffer, step)
    })?;

    let expected = pattern(trial.n);
    if world.rank() == 0 {
        buffer.copy_from_slice(&expected);
    }
    world.broadcast(0, &mut *buffer)?;
    check(*buffer == expected).map(|()| cost)
}

pub(super) fn all_reduce(trial: Trial) -> Result<f64> {
    let (world, mut input, mut output) = (trial.world, trial.buffer(1)?, trial.buffer(1)?);
    let (mine, sums): (&mut [f64], &mut [f64]) =
        (bytemuck::cast_slice_mut(input.words()), bytemuck::cast_slice_mut(output.words()));
    let (last, size) = (mine.len() - 1, world.size() as f64);
    let cost = trial.time(1, |step| {
        mine[last] = step as f64;
        world.all_reduce_into(&*mine, &mut *sums, Sum)?;
        check(sums[last] == step as f64 * size)
    })?;

    // Whole numbers, whose sums are exact in any order.
    mine.iter_mut().enumerate().for_each(|(index, value)| *value = (index + world.rank()) as f64);
    world.all_reduce_into(&*mine, &mut *sums, Sum)?;
    let expected = (0..=last).map(|index| size * (index as f64 + (size - 1.0) / 2.0));
    check(sums.iter().copied().eq(expected)).map(|()| cost)
}

pub(super) fn all_to_all(trial: Trial) -> Result<f64> {
    let (world, n, rank) = (trial.world, trial.n, trial.world.rank());
    let (out, incoming) = (&mut *trial.buffer(world.size())?, &mut *trial.buffer(world.size())?);
    let cost = trial.time(1, |step| {
        out.chunks_mut(n).for_each(|block| stamp(block, step + rank as u64));
        world.all_to_all_into(&*out, &mut *incoming)?;
        incoming.chunks(n).zip(step..).try_for_each(|(block, expected)| check_stamp(block, expected))
    })?;

    let noise = pattern(n + world.size().pow(2));
    let block = |from: usize, to: usize| &noise[from * world.size() + to..][..n];
    out.chunks_mut(n).enumerate().for_each(|(to, bytes)| bytes.copy_from_slice(block(rank, to)));
    world.all_to_all_into(&*out, &mut *incoming)?;
    check(incoming.chunks(n).enumerate().all(|(from, bytes)| bytes == block(from, rank))).map(|()| cost)
}
