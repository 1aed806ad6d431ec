//! The workloads of get and put. Rank 1 waits in each sample's closing barrier.

use polyrail::{RegionKey, Result};

use super::buffer::{check, check_stamp, pattern, stamp};
use super::sampling::Trial;

const EXPOSED_BYTE: u8 = 0x5a;

pub(super) fn put(trial: Trial) -> Result<f64> {
    measure(trial, |key, out, step| {
        stamp(out, step);
        trial.world.put_from(key, 0, &*out)
    })
}

pub(super) fn get(trial: Trial) -> Result<f64> {
    measure(trial, |key, out, step| {
        stamp(out, step);
        trial.world.get_into(key, 0, &mut *out)?;
        check_stamp(out, u64::from_ne_bytes([EXPOSED_BYTE; 8]))
    })
}

fn measure(trial: Trial, mut access: impl FnMut(&RegionKey, &mut [u8], u64) -> Result<()>) -> Result<f64> {
    let (world, out, mut exposed) = (trial.world, &mut *trial.buffer(1)?, trial.buffer(1)?);
    exposed.fill(EXPOSED_BYTE);
    let region = world.expose(exposed)?;
    let (peer, mut key) = (1 - world.rank(), [region.key()]);
    world.send_recv(world.to(peer), &[region.key()], world.from(peer), &mut key)?;
    let cost = trial.time(1, |step| if peer == 1 { access(&key[0], out, step) } else { Ok(()) })?;

    // Every byte must travel both ways.
    let expected = pattern(trial.n);
    if peer == 1 {
        out.copy_from_slice(&expected);
        world.put_from(&key[0], 0, &*out)?;
        out.fill(0);
        world.get_into(&key[0], 0, &mut *out)?;
    }
    world.barrier()?;
    let exposed = region.close().wait()?.0;
    check(if peer == 1 { *out == expected } else { *exposed == expected }).map(|()| cost)
}
