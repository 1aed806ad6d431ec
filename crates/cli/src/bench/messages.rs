//! The workloads of sends and receives between two ranks.

use std::time::Instant;

use polyrail::{Comm, Result};

use super::buffer::{check, check_stamp, pattern, stamp};
use super::sampling::Trial;

pub(super) const RATE_WINDOW: usize = 256;
pub(super) const STREAM_WINDOW: usize = 16;
const BULK_COUNT: usize = 64;
const ACK_TAG: u64 = 0;
pub(super) const DATA_TAG: u64 = 1;
const URGENT_TAG: u64 = 2;

pub(super) fn signal_from(world: &Comm, sender: usize) -> Result<()> {
    if world.rank() == sender {
        world.to(1 - sender).tag(ACK_TAG).send(&[0u8; 0])
    } else {
        world.from(sender).tag(ACK_TAG).recv_into(&mut [0u8; 0]).map(drop)
    }
}

/// Moves one whole message between the workload's buffers, and checks every byte.
fn verify(world: &Comm, out: &mut [u8], into: &mut [u8]) -> Result<()> {
    let expected = pattern(out.len());
    if world.rank() == 0 {
        out.copy_from_slice(&expected);
        return world.to(1).tag(DATA_TAG).send(out);
    }
    world.from(0).tag(DATA_TAG).recv_into(&mut *into)?;
    check(*into == expected)
}

pub(super) fn latency(trial: Trial) -> Result<f64> {
    let (world, out, into) = (trial.world, &mut *trial.buffer(1)?, &mut *trial.buffer(1)?);
    let peer = 1 - world.rank();
    let cost = trial.time(2, |step| {
        for sender in 0..2 {
            if sender != peer {
                stamp(out, step);
                world.to(peer).tag(DATA_TAG).send(&*out)?;
            } else {
                world.from(peer).tag(DATA_TAG).recv_into(&mut *into)?;
                check_stamp(into, step)?;
            }
        }
        Ok(())
    })?;
    verify(world, out, into).map(|()| cost)
}

pub(super) fn window(trial: Trial, count: usize) -> Result<f64> {
    let (Trial { world, n, .. }, out, into) = (trial, &mut *trial.buffer(count)?, &mut *trial.buffer(count)?);
    let cost = trial.time(count, |step| {
        if world.rank() == 0 {
            world.scope(|scope| {
                for (message, value) in out.chunks_exact_mut(n).zip(step..) {
                    stamp(message, value);
                    scope.to(1).tag(DATA_TAG).start(&*message);
                }
                Ok(())
            })?;
        } else {
            world.scope(|scope| {
                into.chunks_exact_mut(n).for_each(|message| drop(scope.from(0).tag(DATA_TAG).start(message)));
                Ok(())
            })?;
            into.chunks_exact(n).zip(step..).try_for_each(|(message, value)| check_stamp(message, value))?;
        }
        signal_from(world, 1)
    })?;
    verify(world, &mut out[..n], &mut into[..n]).map(|()| cost)
}

pub(super) fn fresh(trial: Trial) -> Result<f64> {
    let (world, mut out, mut into) = (trial.world, trial.buffer(1)?, trial.buffer(1)?);
    let cost = trial.time(1, |step| {
        if world.rank() == 0 {
            out.words().iter_mut().enumerate().for_each(|(index, word)| *word = step + index as u64);
            return world.to(1).tag(DATA_TAG).send(&out);
        }
        world.from(0).tag(DATA_TAG).recv_into(&mut into)?;
        check(
            into.words().iter().enumerate().fold(0, |wrong, (index, word)| wrong | (word ^ (step + index as u64))) == 0,
        )
    })?;
    verify(world, &mut out, &mut into).map(|()| cost)
}

pub(super) fn matching(trial: Trial, receives_first: bool) -> Result<f64> {
    let (Trial { world, n, .. }, mut out, mut into) = (trial, trial.buffer(8)?, trial.buffer(8)?);
    let mut order: Vec<usize> = (0..n).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let cost = trial.time(n, |step| {
        if world.rank() == 0 {
            world.scope(|scope| {
                receives_first.then(|| signal_from(world, 1)).transpose()?;
                for (word, tag) in out.words().chunks_exact_mut(1).zip(0..) {
                    word[0] = step + tag;
                    scope.to(1).tag(DATA_TAG + tag).start(&*word);
                }
                (!receives_first).then(|| signal_from(world, 0)).transpose()
            })?;
        } else {
            // Each word can be lent once, in any order.
            let mut words: Vec<Option<&mut [u64; 1]>> =
                into.words().iter_mut().map(|word| Some(std::array::from_mut(word))).collect();
            world.scope(|scope| {
                (!receives_first).then(|| signal_from(world, 0)).transpose()?;
                for (tag, word) in order.iter().filter_map(|&tag| Some((tag as u64, words[tag].take()?))) {
                    scope.from(0).tag(DATA_TAG + tag).start(word);
                }
                receives_first.then(|| signal_from(world, 1)).transpose()
            })?;
            into.words().iter().zip(step..).try_for_each(|(&word, value)| check(word == value))?;
        }
        signal_from(world, 1)
    })?;
    verify(world, &mut out, &mut into).map(|()| cost)
}

pub(super) fn urgent(trial: Trial) -> Result<f64> {
    let (Trial { world, n, .. }, out, into) = (trial, &mut *trial.buffer(BULK_COUNT)?, &mut *trial.buffer(BULK_COUNT)?);
    let peer = 1 - world.rank();
    let (ask, answer) = (world.to(peer).tag(URGENT_TAG).priority(1), world.from(peer).tag(URGENT_TAG));
    let cost = trial.time_part(1, |step| {
        if world.rank() == 0 {
            return world.scope(|scope| {
                signal_from(world, 1)?;
                let start = Instant::now();
                for (message, value) in out.chunks_exact_mut(n).zip(step..) {
                    stamp(message, value);
                    scope.to(1).tag(DATA_TAG).start(&*message);
                }
                ask.send_value(step)?;
                answer.recv_value::<u64>()?;
                Ok(Some(start.elapsed()))
            });
        }
        world.scope(|scope| {
            into.chunks_exact_mut(n).for_each(|message| drop(scope.from(0).tag(DATA_TAG).start(message)));
            signal_from(world, 1)?;
            ask.send_value(answer.recv_value::<u64>()?.0)
        })?;
        into.chunks_exact(n).zip(step..).try_for_each(|(message, value)| check_stamp(message, value)).map(|()| None)
    })?;
    verify(world, &mut out[..n], &mut into[..n]).map(|()| cost)
}
