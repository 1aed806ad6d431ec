//! Sequential consistency, by guard, future and callback.

use std::sync::mpsc;

use polyrail::data::{Flow, Read, Write};
use polyrail::{Comm, ErrorKind, Result};

use super::number;
use crate::case::{Case, case};
use crate::support::{MOMENT, THREADS, assert_fails, next_report, on_threads};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(readers_run_together_and_writers_alone),
        case!(sends_and_receives_take_their_turns).ranks(2),
        case!(an_unordered_receive_holds_nothing_back).ranks(2),
        case!(a_callback_can_wait_for_a_receive).ranks(2),
        case!(threads_share_a_handle),
        case!(a_long_chain_runs_on_an_inline_executor).once(),
        case!(nonsense_is_refused).ranks(2).once(),
    ]
}

fn readers_run_together_and_writers_alone(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (value, (report, reports)) = (number(&flow, 1, world.rank(), 1)?, mpsc::channel());
    let (guard, mut future) = (value.read()?, pollster::block_on(flow.acquire(Read(&value))?)?);
    flow.acquire(Write(&value))?.run(|value| *value *= 10);
    drop(flow.acquire(Write(&value))?);
    flow.acquire(Read(&value))?.detach(move |granted| _ = report.send(granted.map(|mut granted| *granted.get())));
    let later = flow.acquire(Write(&value))?;
    world.engine().progress(8);
    assert!((*guard, *future.get()) == (1, 1) && reports.try_recv().is_err());
    drop((guard, future));
    assert_eq!(next_report(world, &reports)?, 10);
    *later.wait()?.get() += 1;
    assert_eq!(*value.read()?, 11);
    flow.wait_all()
}

/// All of it is submitted while the handle is held, so none of it may block.
fn sends_and_receives_take_their_turns(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (value, seen) = (number(&flow, 1, world.rank(), 0)?, flow.vector::<u64>(20).register(2, world.rank())?);
    let held = value.write()?;
    for round in 0..20 {
        if world.rank() == 0 {
            flow.acquire(Write(&value))?.run(|value| *value += 1);
            value.to(1).priority(round as i32 % 3).submit()?;
        } else if world.rank() == 1 {
            value.from(0).submit()?;
            flow.acquire((Read(&value), Write(&seen)))?.run(move |(value, seen)| seen[round] = *value);
        }
    }
    drop(held);
    assert!(world.rank() != 1 || seen.read()?.iter().copied().eq(1..=20));
    flow.wait_all()
}

/// The answer depends on a send that is submitted after its receive.
fn an_unordered_receive_holds_nothing_back(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let value = number(&flow, 1, world.rank(), 5)?;
    if world.rank() == 0 {
        let (mut answer, reading) = (value.from(1).unordered().start(), value.read()?);
        value.to(1).send()?;
        world.from(1).recv::<u8>()?;
        assert!(!answer.wait_timeout(MOMENT) && *reading == 5, "it landed under a reader");
        drop(reading);
        assert_eq!((answer.wait()?, *value.read()?), (8, 6));
    } else if world.rank() == 1 {
        value.from(0).recv()?;
        *value.write()? += 1;
        value.to(0).submit()?;
        world.to(0).send(&[0u8])?;
    }
    flow.wait_all()
}

fn a_callback_can_wait_for_a_receive(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (first, second) = (number(&flow, 1, 0, 1)?, super::patterned(&flow, 2, 0, super::MEDIUM)?);
    let (report, reports) = mpsc::channel();
    first.fetch(1).detach(move |fetched| _ = report.send(fetched.and_then(|_| second.fetch(1).wait())));
    assert_eq!(next_report(world, &reports)?, if world.rank() < 2 { super::MEDIUM } else { 0 });
    flow.wait_all()
}

fn threads_share_a_handle(world: &Comm) -> Result<()> {
    let flow = Flow::new(world).executor(|work| work.run());
    let count = number(&flow, 1, world.rank(), 0)?;
    on_threads(|_| {
        (0..30).try_for_each(|_| {
            *count.write()? += 1;
            flow.acquire(Write(&count)).map(|pending| pending.run(|count| *count += 1))
        })
    })?;
    pollster::block_on(flow.finished())?;
    assert_eq!(*count.read()?, 60 * THREADS as u64);
    Ok(())
}

fn a_long_chain_runs_on_an_inline_executor(world: &Comm) -> Result<()> {
    let flow = Flow::new(world).executor(|work| work.run());
    let count = number(&flow, 1, 0, 0)?;
    let first = flow.task(Write(&count)).start()?;
    (0..20_000).try_for_each(|_| flow.task(Write(&count)).run(|count| *count += 1))?;
    first.into_iter().for_each(|first| first.run(|count| *count = 1));
    assert_eq!(super::everywhere(&count)?, 20_001);
    flow.wait_all()
}

fn nonsense_is_refused(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (ours, theirs) = (number(&flow, 1, world.rank(), 1)?, number(&flow, 2, (world.rank() + 1) % world.size(), 2)?);
    assert_fails!(flow.acquire((Read(&ours), Write(&ours))), ErrorKind::InvalidInput(_));
    assert_fails!(flow.task((Write(&ours), Write(&ours))).start(), ErrorKind::InvalidInput(_));
    assert_fails!(flow.task(Write(&ours)).on(world.size()).start(), ErrorKind::BadRank { .. });
    assert_fails!(flow.task(polyrail::data::Reduce(&ours)).start(), ErrorKind::InvalidInput(_));
    assert!(assert_fails!(theirs.read(), ErrorKind::InvalidInput(_)).to_string().contains("no value"));
    assert_fails!(ours.to(world.rank()).send(), ErrorKind::InvalidInput(_));
    assert_fails!(ours.from(world.size()).submit(), ErrorKind::BadRank { .. });
    assert_fails!(ours.migrate(usize::MAX).wait(), ErrorKind::BadRank { .. });
    assert_eq!(flow.acquire((Read(&ours), Read(&ours)))?.wait()?.get(), (&1, &1));
    let inner = flow.clone();
    flow.acquire(Read(&ours))?.try_run(move |_| inner.wait_all());
    assert_fails!(flow.wait_all(), ErrorKind::InvalidInput(_));
    Ok(())
}
