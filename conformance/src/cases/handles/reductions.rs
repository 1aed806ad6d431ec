//! Ranks accumulate privately, and those that did join a tree.

use polyrail::data::{Flow, Read, Reduce, Write};
use polyrail::{Comm, ErrorKind, Result};

use super::{Text, everywhere, last, number, sums};
use crate::case::{Case, case};
use crate::support::{MOMENT, assert_fails};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_dot_product_ends_at_the_next_read),
        case!(every_arity_gives_the_sum),
        case!(only_contributors_take_part).ranks(3),
        case!(the_identity_need_not_be_zero),
        case!(a_synchronous_task_sends_its_contribution_synchronously).ranks(2).once(),
    ]
}

fn a_dot_product_ends_at_the_next_read(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let parts = (1..=20).map(|tag| number(&flow, tag, tag as usize % world.size(), tag)).collect::<Result<Vec<_>>>()?;
    let (dot, total) = (sums(&flow).register_with(0, 0, |dot| *dot = 1000)?, number(&flow, 21, last(world), 0)?);
    for _ in 0..2 {
        parts
            .iter()
            .try_for_each(|part| flow.task((Read(part), Reduce(&dot))).run(|(part, dot)| *dot += part * part))?;
        flow.task((Read(&dot), Write(&total))).run(|(dot, total)| *total += dot)?;
    }
    assert_eq!(everywhere(&total)?, (1000 + 2870) + (1000 + 2 * 2870));
    flow.wait_all()
}

fn every_arity_gives_the_sum(world: &Comm) -> Result<()> {
    let (flow, size, me) = (Flow::new(world), world.size(), world.rank());
    let add = |sums: &mut [usize], more: &[usize]| sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
    let shape = flow.vector(500).reduction(|_| {}, add);
    for (arity, owner) in [(1, 0), (2, size / 2), (3, size - 1), (usize::MAX, 0)] {
        let sums = shape.register(1, owner)?;
        (0..size).try_for_each(|rank| flow.task(Reduce(&sums)).on(rank).run(move |sums| add(sums, &[me + 1; 500])))?;
        assert_fails!(sums.reduce_with_arity(0).wait(), ErrorKind::InvalidInput(_));
        let moved = sums.reduce_with_arity(arity).wait()? / (500 * size_of::<usize>());
        if me == owner {
            assert_eq!((moved, &*sums.read()?), (arity.min(size - 1), &[size * (size + 1) / 2; 500][..]));
        }
    }
    flow.wait_all()
}

fn only_contributors_take_part(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let sum = sums(&flow).register(1, 0)?;
    assert_eq!(sum.reduce().wait()?, 0);
    (0..3).try_for_each(|_| flow.task(Reduce(&sum)).on(2).run(|sum| *sum += 5))?;
    assert_eq!(sum.reduce().wait()?, if matches!(world.rank(), 0 | 2) { 8 } else { 0 });
    flow.task(Reduce(&sum)).on(1).run(|sum| *sum += 1)?;
    flow.wait_all()?;
    assert!(world.rank() != 0 || *sum.read()? == 16);
    Ok(())
}

fn the_identity_need_not_be_zero(world: &Comm) -> Result<()> {
    let (flow, me) = (Flow::new(world), world.rank() as u64);
    let least = flow.value().reduction(|least| *least = u64::MAX, |least, other| *least = *other.min(least));
    let least = least.register_with(1, last(world), |least| *least = 99)?;
    let text = flow.packed::<Text>().reduction(|_| {}, |text, more| text.0.extend(&more.0)).register(2, 0)?;
    for rank in 0..world.size() {
        flow.task((Reduce(&least), Reduce(&text))).on(rank).run(move |(least, text)| {
            *least = (me + 7).min(*least);
            text.0.extend([b'x'; 200]);
        })?;
    }
    text.fetch_all();
    assert_eq!((everywhere(&least)?, text.read()?.0.len()), (7, 200 * world.size()));
    flow.wait_all()
}

fn a_synchronous_task_sends_its_contribution_synchronously(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let sum = sums(&flow).register(1, 0)?;
    if let Some(pending) = flow.task(Reduce(&sum)).on(1).synchronous().start()? {
        *pending.wait()?.get() += 4;
    }
    let mut sent = (world.rank() == 1).then(|| sum.reduce());
    assert!(sent.as_mut().is_none_or(|sent| !sent.wait_timeout(MOMENT)), "the owner has not posted its receive");
    world.barrier()?;
    assert_eq!(everywhere(&sum)?, 4);
    flow.wait_all()
}
