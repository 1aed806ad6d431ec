//! Owner computes, migration and copies.

use std::sync::mpsc;

use polyrail::data::{Flow, Mode, Overwrite, Read, Write};
use polyrail::{Comm, ErrorKind, Result};

use super::{MEDIUM, Text, everywhere, last, number, patterned};
use crate::case::{Case, case};
use crate::support::{assert_fails, assert_pattern};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_chain_gives_the_serial_result),
        case!(the_runner_is_the_owner_a_choice_or_the_policy).ranks(2),
        case!(an_overwritten_value_is_not_fetched).ranks(2),
        case!(a_task_takes_any_number_of_handles),
        case!(the_executor_gets_the_work_and_its_priority),
        case!(ownership_migrates),
        case!(values_are_copied_between_handles),
    ]
}

fn a_chain_gives_the_serial_result(world: &Comm) -> Result<()> {
    let (flow, size) = (Flow::new(world), world.size());
    let cells = (0..=size).map(|index| number(&flow, index as u64, index % size, 1)).collect::<Result<Vec<_>>>()?;
    let (mut serial, mix) = (vec![1; size + 1], |to: &mut u64, from: u64| *to = (*to * 3 + from) % 1_000_003);
    for step in 0..4 * cells.len() {
        let (from, to) = (step % cells.len(), (step + 1) % cells.len());
        let task = flow.task((Read(&cells[from]), Write(&cells[to])));
        if step % 3 == 0 { task.synchronous() } else { task }.run(move |(from, to)| mix(to, *from))?;
        let from = serial[from];
        mix(&mut serial[to], from);
    }
    assert_eq!(cells.iter().map(everywhere).collect::<Result<Vec<_>>>()?, serial);
    flow.wait_all()
}

/// Each task writes the rank that ran it, which must then reach the owner.
fn the_runner_is_the_owner_a_choice_or_the_policy(world: &Comm) -> Result<()> {
    let (flow, me) = (Flow::new(world), world.rank() as u64);
    let (small, large) = (number(&flow, 1, 0, 9)?, patterned(&flow, 2, 1, MEDIUM)?);
    flow.task((Write(&small), Read(&large))).run(move |(small, _)| *small = me)?;
    assert_eq!(everywhere(&small)?, 0);
    flow.task((Write(&small), Write(&large))).run(move |(small, _)| *small = me)?;
    assert_eq!(everywhere(&small)?, 1);
    flow.task(Write(&small)).on(last(world)).run(move |small| *small = me + 100)?;
    assert_eq!(everywhere(&small)?, last(world) as u64 + 100);
    let by_reader = flow.clone().policy(|handles| handles.iter().find(|h| h.mode == Mode::Read).map_or(0, |h| h.owner));
    by_reader.task((Write(&small), Read(&large))).run(move |(small, _)| *small = me)?;
    assert_eq!(everywhere(&small)?, 1);
    let pending = by_reader.task((Write(&small), Read(&large))).on(small.owner()).start()?;
    assert_eq!(pending.is_some(), me == 0);
    if let Some(pending) = pending {
        assert_pattern(pollster::block_on(pending)?.get().1, 2, MEDIUM);
    }
    flow.wait_all()
}

fn an_overwritten_value_is_not_fetched(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (value, before) = (number(&flow, 1, 0, 9)?, flow.statistics().sends);
    flow.task(Overwrite(&value)).on(1).run(|value| *value = 4)?;
    flow.wait_all()?;
    assert_eq!(flow.statistics().sends - before, u64::from(world.rank() == 1));
    assert_eq!(everywhere(&value)?, 4);
    flow.wait_all()
}

fn a_task_takes_any_number_of_handles(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let parts = (0..40).map(|tag| number(&flow, tag, tag as usize % world.size(), tag)).collect::<Result<Vec<_>>>()?;
    let sum = number(&flow, 40, 0, 0)?;
    flow.task(parts.iter().map(Write).collect::<Vec<_>>())
        .run(|parts| parts.into_iter().for_each(|part| *part += 1))?;
    flow.task((parts.iter().map(Read).collect::<Vec<_>>(), Write(&sum)))
        .run(|(parts, sum)| *sum = parts.into_iter().sum())?;
    assert_eq!(everywhere(&sum)?, 820);
    flow.wait_all()
}

fn the_executor_gets_the_work_and_its_priority(world: &Comm) -> Result<()> {
    let (queue, ready) = mpsc::channel();
    let flow = Flow::new(world).executor(move |work| _ = queue.send(work));
    let (input, output) = (number(&flow, 1, 0, 6)?, number(&flow, 2, last(world), 7)?);
    flow.task((Read(&input), Write(&output))).priority(-3).run(|(input, output)| *output *= input)?;
    if world.rank() == last(world) {
        let work = crate::support::next_report(world, &ready);
        assert_eq!(work.priority(), -3);
        std::thread::scope(|scope| drop(scope.spawn(|| work.run())));
    }
    assert_eq!(everywhere(&output)?, 42);
    assert!(ready.try_recv().is_err());
    flow.wait_all()
}

fn ownership_migrates(world: &Comm) -> Result<()> {
    let (flow, me) = (Flow::new(world), world.rank());
    let trail = flow.packed::<Text>().register(1, 0)?;
    let route: Vec<usize> = (0..world.size()).rev().chain([0, last(world)]).collect();
    for &owner in &route {
        trail.fetch((owner + 2) % world.size());
        trail.migrate(owner);
        assert_eq!(trail.owner(), owner);
        flow.task(Write(&trail)).run(move |trail| trail.0.push(me as u8 % 128))?;
    }
    flow.wait_all()?;
    assert_eq!(flow.statistics().copy_bytes, 0);
    let expected = (me == last(world)).then(|| Text(route.iter().map(|&rank| rank as u8 % 128).collect()));
    assert_eq!(trail.unregister()?.as_deref(), expected.as_ref());
    Ok(())
}

fn values_are_copied_between_handles(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let register = |index: usize| patterned(&flow, index as u64, index % world.size(), MEDIUM);
    let chain = (0..=world.size()).map(register).collect::<Result<Vec<_>>>()?;
    let end = &chain[world.size()];
    end.fetch_all();
    chain.windows(2).for_each(|pair| drop(pair[1].copy_from(&pair[0])));
    end.fetch_all();
    assert_pattern(&end.read()?, 0, MEDIUM);
    assert_fails!(end.copy_from(&patterned(&flow, 99_999, 0, 7)?).wait(), ErrorKind::Mismatch(_));
    let texts = flow.packed::<Text>();
    let (from, to) =
        (texts.register_with(100_000, 0, |text| text.0.push(b'a'))?, texts.register(100_001, last(world))?);
    to.copy_from(&from).wait()?;
    assert!(world.rank() != last(world) || to.read()?.0 == b"a");
    flow.wait_all()
}
