//! The workloads of data handles.

use polyrail::Result;
use polyrail::data::{Flow, Read, Write};

use super::buffer::{check, check_stamp, pattern, stamp};
use super::messages::{RATE_WINDOW, signal_from};
use super::sampling::Trial;

const PAGE: usize = 4096;
const TASK_HANDLES: usize = 64;
const TASKS_PER_FLUSH: usize = 1024;

/// Each message has a handle of its own, which is written and read through guards.
pub(super) fn rate(trial: Trial) -> Result<f64> {
    let (world, flow) = (trial.world, Flow::new(trial.world));
    let shape = flow.vector::<u8>(trial.n);
    // A buffer starts on a page. Small values would then all share one set of the cache, as those of `rate` do not.
    let register =
        |tag| if trial.n < PAGE { shape.register(tag, 0) } else { Ok(shape.adopt(tag, 0, trial.buffer(1)?)?) };
    let handles = (0..RATE_WINDOW as u64).map(register).collect::<Result<Vec<_>>>()?;
    let cost = trial.time(RATE_WINDOW, |step| {
        if world.rank() == 0 {
            for (handle, value) in handles.iter().zip(step..) {
                stamp(&mut handle.write()?, value);
                handle.to(1).submit()?;
            }
            flow.wait_all()?;
        } else {
            handles.iter().try_for_each(|handle| handle.from(0).submit())?;
            flow.wait_all()?;
            handles.iter().zip(step..).try_for_each(|(handle, value)| check_stamp(&handle.read()?, value))?;
        }
        signal_from(world, 1)
    })?;
    if world.rank() == 0 {
        handles[0].write()?.copy_from_slice(&pattern(trial.n));
    }
    handles[0].fetch(1).wait()?;
    check(*handles[0].read()? == *pattern(trial.n)).map(|()| cost)
}

/// The ranks own alternate counters. Each task adds to one what it has read from the other rank's.
pub(super) fn tasks(trial: Trial) -> Result<f64> {
    let flow = Flow::new(trial.world);
    let register = |index: usize| flow.value::<u64>().register(index as u64, index % 2);
    let counters = (0..TASK_HANDLES).map(register).collect::<Result<Vec<_>>>()?;
    let add = |to: u64, from: u64| to.wrapping_add(from).wrapping_add(1);
    let mut expected = [0; TASK_HANDLES];
    let cost = trial.time(trial.n, |_| {
        for task in 0..trial.n {
            let (from, to) = ((task + TASK_HANDLES / 2 + 1) % TASK_HANDLES, task % TASK_HANDLES);
            flow.task((Read(&counters[from]), Write(&counters[to]))).run(move |(from, to)| *to = add(*to, *from))?;
            expected[to] = add(expected[to], expected[from]);
            if task % TASKS_PER_FLUSH == 0 {
                flow.flush_all();
                flow.wait_for_room();
            }
        }
        flow.wait_all()
    })?;
    let mut own = counters.iter().zip(expected).skip(trial.world.rank()).step_by(2);
    own.try_for_each(|(counter, expected)| check(*counter.read()? == expected)).map(|()| cost)
}
