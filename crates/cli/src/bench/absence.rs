//! What happens while a rank makes no call.

use std::time::{Duration, Instant};

use polyrail::{Error, Result};
use rustix::time::{ClockId, clock_gettime};

use super::buffer::{check, pattern};
use super::messages::DATA_TAG;
use super::sampling::Trial;

/// Both ranks post a transfer, and compute for 2 ms and 2 ms a MiB. The cost is rank 0's wait afterwards.
pub(super) fn overlap(trial: Trial) -> Result<f64> {
    let (world, mut buffer) = (trial.world, trial.buffer(1)?);
    let computation = Duration::from_millis(2) * (1 + (trial.n >> 20) as u32);
    if world.rank() == 1 {
        buffer.copy_from_slice(&pattern(trial.n));
    }
    let cost = trial.time_part(1, |_| {
        world.barrier()?;
        let end = world.scope(|scope| {
            if world.rank() == 1 {
                scope.to(0).tag(DATA_TAG).start(&buffer);
            } else {
                scope.from(1).tag(DATA_TAG).start(&mut buffer);
            }
            let start = Instant::now();
            while start.elapsed() < computation {}
            Ok(Instant::now())
        })?;
        Ok(Some(end.elapsed()))
    })?;
    check(*buffer == pattern(trial.n)).map(|()| cost)
}

/// Rank 1 posts a receive straight after a wait, and sleeps. The cost is rank 0's synchronous send to it.
pub(super) fn measure_takeover(trial: Trial) -> Result<f64> {
    const SLEEP: Duration = Duration::from_millis(5);
    let (world, mut buffer) = (trial.world, trial.buffer(1)?);
    trial.time_part(1, |_| {
        world.scope(|scope| {
            world.barrier()?;
            if world.rank() == 1 {
                scope.from(0).tag(DATA_TAG).start(&mut buffer);
                std::thread::sleep(SLEEP);
                return Ok(None);
            }
            // Long enough for rank 1 to have left the barrier.
            let start = Instant::now();
            while start.elapsed() < SLEEP / 100 {}
            world.to(1).tag(DATA_TAG).synchronous().send(&buffer)?;
            Ok(Some(start.elapsed()))
        })
    })
}

/// The percentage of a core that rank 0's process uses while it is blocked for N milliseconds.
pub(super) fn idle(Trial { world, n, .. }: Trial) -> Result<f64> {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    world.barrier()?;
    let (start, before) = (Instant::now(), used());
    if world.rank() == 1 {
        std::thread::sleep(Duration::from_millis(n as u64));
    }
    world.barrier()?;
    Ok(100.0 * (used() - before).as_secs_f64() / start.elapsed().as_secs_f64())
}

/// The MiB by which rank 0's peak memory grows when it stalls for a second under N blocking sends of 200 bytes.
pub(super) fn stalled(Trial { world, n, .. }: Trial) -> Result<f64> {
    let mut message = [0u64; 25];
    world.barrier()?;
    let before = kibibytes("VmRSS:")?;
    if world.rank() == 0 {
        std::thread::sleep(Duration::from_secs(1));
    }
    for number in 0..n as u64 {
        if world.rank() == 1 {
            world.to(0).tag(DATA_TAG).send(&[number; 25])?;
        } else {
            world.from(1).tag(DATA_TAG).recv_into(&mut message)?;
            check(message == [number; 25])?;
        }
    }
    Ok((kibibytes("VmHWM:")? - before) / 1024.0)
}

fn kibibytes(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status").map_err(Error::invalid)?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.trim_end_matches("kB").trim().parse().ok());
    value.ok_or_else(|| Error::invalid(format!("/proc/self/status has no {field}")))
}
