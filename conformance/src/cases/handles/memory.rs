//! The limit on copies, and holding a submitter back.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use polyrail::data::{Flow, Handle, Read, Write};
use polyrail::settings::Size;
use polyrail::{Comm, Config, Result};

use super::{MEDIUM, everywhere, number, patterned};
use crate::case::{Case, case};
use crate::support::{LARGE, MOMENT, assert_pattern};

const LIMIT: usize = 3 * MEDIUM;
const WINDOW: usize = 16;

pub(super) fn cases() -> Vec<Case> {
    let limited = |config: Config| config.copy_limit(Size(LIMIT));
    vec![
        case!(transfers_wait_for_room).ranks(2).config(limited),
        case!(a_task_larger_than_the_limit_still_runs).ranks(2).once().config(limited),
        case!(limit_does_not_deadlock_a_barrier).ranks(2).once().config(limited),
        case!(a_submitter_can_be_held_back).once().config(|config| config.task_window(WINDOW)),
    ]
}

fn inputs(flow: &Flow) -> Result<Vec<Handle<[u8]>>> {
    (0..12).map(|tag| patterned(flow, tag, 0, MEDIUM)).collect()
}

fn transfers_wait_for_room(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let inputs = inputs(&flow)?;
    let mut fetches: Vec<_> = inputs.iter().map(|input| input.fetch(1)).collect();
    if world.rank() == 1 {
        inputs[..3].iter().try_for_each(|input| input.read().map(drop))?;
        assert!(!fetches[3].wait_timeout(MOMENT), "a fourth copy came");
    }
    for (tag, input) in inputs.iter().enumerate() {
        flow.task(Read(input)).on(1).run(move |input| assert_pattern(input, tag, MEDIUM)).map(|()| input.flush())?;
    }
    flow.wait_all()?;
    assert_eq!(flow.statistics().peak_copy_bytes, if world.rank() == 1 { LIMIT } else { 0 });
    Ok(())
}

fn a_task_larger_than_the_limit_still_runs(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (inputs, total) = (inputs(&flow)?, number(&flow, 99, 1, 0)?);
    for half in inputs.chunks(6) {
        flow.task((half.iter().map(Read).collect::<Vec<_>>(), Write(&total)))
            .run(|(inputs, total)| *total += inputs.concat().len() as u64)?;
        flow.flush_all();
    }
    flow.wait_for_room();
    flow.wait_all()?;
    assert_eq!(flow.statistics().peak_copy_bytes, if world.rank() == 1 { 6 * MEDIUM } else { 0 });
    assert_eq!(everywhere(&total)?, 12 * MEDIUM as u64);
    flow.wait_all()
}

/// Rank 0 enters the barrier only once rank 1 has taken every value.
fn limit_does_not_deadlock_a_barrier(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let inputs = (0..5).map(|tag| patterned(&flow, tag, 0, LARGE)).collect::<Result<Vec<_>>>()?;
    inputs.iter().for_each(|input| drop(input.fetch(1)));
    if world.rank() == 0 {
        flow.wait_all()?;
    }
    world.barrier()?;
    flow.wait_all()
}

fn a_submitter_can_be_held_back(world: &Comm) -> Result<()> {
    let (flow, done) = (Flow::new(world), Arc::new(AtomicUsize::new(0)));
    let value = number(&flow, 1, world.rank(), 0)?;
    for submitted in 1..=200 {
        let counter = Arc::clone(&done);
        flow.acquire(Write(&value))?.run(move |_| _ = counter.fetch_add(1, Relaxed));
        if submitted < 100 {
            flow.wait_for_room()
        } else {
            pollster::block_on(flow.room())
        }
        assert!(submitted - done.load(Relaxed) < WINDOW);
    }
    flow.wait_all()
}
