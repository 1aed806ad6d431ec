//! The `latency` workload on data that is not contiguous.

use polyrail::{GridMut, Pack, Result};

use super::buffer::{check, pattern};
use super::messages::DATA_TAG;
use super::sampling::Trial;

/// The message is the left half of a matrix whose rows have two blocks.
pub(super) fn strided(trial: Trial, block: usize) -> Result<f64> {
    let (world, block) = (trial.world, block.min(trial.n));
    let (peer, expected) = (1 - world.rank(), pattern(trial.n / block * 2 * block));
    let mut matrix = if peer == 1 { expected.clone() } else { vec![0; expected.len()] };
    let cost = trial.time(2, |_| {
        (0..2).try_for_each(|sender| {
            let half = GridMut::new(&mut matrix, 2 * block).block(.., ..block);
            if sender == peer {
                world.from(peer).tag(DATA_TAG).recv_into(half).map(drop)
            } else {
                world.to(peer).tag(DATA_TAG).send(half)
            }
        })
    })?;
    check(matrix.chunks(block).zip(expected.chunks(block)).step_by(2).all(|(ours, theirs)| ours == theirs))
        .map(|()| cost)
}

struct Bytes(Vec<u8>);

impl Pack for Bytes {
    fn pack(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.extend_from_slice(&self.0);
        Ok(())
    }

    fn unpack(bytes: &[u8]) -> Result<Self> {
        Ok(Self(bytes.into()))
    }
}

pub(super) fn packed(trial: Trial) -> Result<f64> {
    let (world, peer) = (trial.world, 1 - trial.world.rank());
    let mut value = Bytes(if peer == 1 { pattern(trial.n) } else { Vec::new() });
    let cost = trial.time(2, |_| {
        for sender in 0..2 {
            if sender == peer {
                value = world.from(peer).tag(DATA_TAG).recv_packed()?.0;
            } else {
                world.to(peer).tag(DATA_TAG).send_packed(&value)?;
            }
        }
        Ok(())
    })?;
    check(value.0 == pattern(trial.n)).map(|()| cost)
}
