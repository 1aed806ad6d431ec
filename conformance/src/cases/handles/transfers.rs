//! Sends and receives in every form, and scatter and gather.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use polyrail::data::{Flow, Transfer, Write};
use polyrail::{Comm, ErrorKind, Result};

use super::{MEDIUM, last, number, patterned};
use crate::case::{Case, case};
use crate::start::Start;
use crate::support::{LARGE, MOMENT, assert_fails, assert_pattern, next_report, pattern, ring};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_token_goes_round_in_every_form).ranks(2),
        case!(data_may_come_before_its_receive_and_in_any_order).ranks(2),
        case!(thousands_of_small_values_wait_at_once).ranks(2).once(),
        case!(a_synchronous_send_waits_for_its_receive).ranks(2),
        case!(waiting_for_outstanding_operations_covers_them).ranks(2),
        case!(starting shutdown_delivers_what_was_submitted).ranks(2).once(),
        case!(scatter_and_gather_call_back_once_on_every_rank),
        case!(more_than_two_gibibytes).ranks(2).once().slow(),
    ]
}

fn a_token_goes_round_in_every_form(world: &Comm) -> Result<()> {
    let (flow, (next, previous)) = (Flow::new(world), ring(world));
    let forms: [fn(Transfer) -> Result<usize>; 5] = [
        Transfer::wait,
        pollster::block_on,
        |mut transfer| {
            while !transfer.test() {
                std::thread::yield_now();
            }
            transfer.wait()
        },
        |transfer| {
            transfer.detach(|moved| assert!(moved.is_ok()));
            Ok(0)
        },
        |_dropped| Ok(0),
    ];
    for len in [1, MEDIUM] {
        let token = flow.vector::<usize>(len).register(1, 0)?;
        for (lap, complete) in forms.into_iter().enumerate() {
            let receive = || complete(token.from(previous).start());
            (world.rank() > 0).then(receive).transpose()?;
            flow.acquire(Write(&token))?.run(|token| token.iter_mut().for_each(|count| *count += 1));
            complete(if lap % 2 == 0 { token.to(next) } else { token.to(next).synchronous() }.start())?;
            (world.rank() == 0).then(receive).transpose()?;
        }
        assert!(world.rank() > 0 || *token.read()? == vec![forms.len() * world.size(); len]);
    }
    flow.wait_all()
}

fn data_may_come_before_its_receive_and_in_any_order(world: &Comm) -> Result<()> {
    let (flow, lengths) = (Flow::new(world), [8, MEDIUM, LARGE]);
    let handles =
        lengths.iter().zip(0..).map(|(&len, tag)| patterned(&flow, tag, 0, len)).collect::<Result<Vec<_>>>()?;
    if world.rank() == 0 {
        handles.iter().cycle().take(9).try_for_each(|handle| handle.to(1).submit())?;
    }
    world.barrier()?;
    for (tag, handle) in handles.iter().enumerate().rev().filter(|_| world.rank() == 1) {
        for _ in 0..3 {
            handle.overwrite()?.fill(0);
            assert_eq!(handle.from(0).recv()?, lengths[tag]);
            assert_pattern(&handle.read()?, tag, lengths[tag]);
        }
    }
    flow.wait_all()
}

/// More than the quick way takes, and in the opposite order to their receives.
fn thousands_of_small_values_wait_at_once(world: &Comm) -> Result<()> {
    let (flow, me) = (Flow::new(world), world.rank());
    let count = if me < 2 { 4200 } else { 0 };
    let values = (0..count).map(|tag| number(&flow, tag, me, tag * me as u64)).collect::<Result<Vec<_>>>()?;
    match me {
        0 => values.iter().try_for_each(|value| value.from(1).submit())?,
        _ => values.iter().rev().try_for_each(|value| value.to(0).submit())?,
    }
    values.iter().try_for_each(|value| value.read().map(|read| assert_eq!(*read, value.tag())))?;
    flow.wait_all()
}

fn a_synchronous_send_waits_for_its_receive(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    for len in [8, 300] {
        let bytes = patterned(&flow, 1, 0, len)?;
        let mut sent = (world.rank() == 0).then(|| bytes.to(1).synchronous().start());
        assert!(sent.as_mut().is_none_or(|sent| !sent.wait_timeout(MOMENT)));
        world.barrier()?;
        let moved = sent.or_else(|| (world.rank() == 1).then(|| bytes.from(0).start())).map(Transfer::wait);
        assert_eq!(moved.transpose()?, (world.rank() < 2).then_some(len));
    }
    flow.wait_all()
}

/// The send waits for a task, so at first the engine has no operation for it.
fn waiting_for_outstanding_operations_covers_them(world: &Comm) -> Result<()> {
    let (flow, calls) = (Flow::new(world), Arc::new(AtomicUsize::new(0)));
    let (value, counter) = (number(&flow, 1, 0, 1)?, Arc::clone(&calls));
    let writing = flow.task(Write(&value)).start()?;
    value.fetch(1).detach(move |_| _ = counter.fetch_add(1, Relaxed));
    if let Some(writing) = writing {
        assert_fails!(world.engine().wait_outstanding_timeout(MOMENT), ErrorKind::TimedOut);
        writing.run(|value| *value = 2);
    }
    world.engine().wait_outstanding();
    assert!(calls.load(Relaxed) == 1 && (world.rank() > 1 || *value.read()? == 2));
    flow.wait_all()
}

fn shutdown_delivers_what_was_submitted(start: &Start) -> Result<()> {
    let job = start.job()?;
    let (flow, rank) = (Flow::new(&job.world()), job.world().rank());
    let bytes = flow.vector::<u8>(LARGE).register(1, 0)?;
    flow.task(Write(&bytes)).on(1).run(|bytes| bytes.copy_from_slice(pattern(3, LARGE)))?;
    bytes.fetch_all();
    job.shutdown()?;
    assert_pattern(&bytes.read()?, 3, LARGE);
    assert_fails!(bytes.to(usize::from(rank == 0)).send(), ErrorKind::ShutDown);
    let (small, (report, reports)) = (number(&flow, 2, rank, 0)?, mpsc::channel());
    for transfer in [small.to(usize::from(rank == 0)).start(), small.from(usize::from(rank == 0)).start()] {
        let report = report.clone();
        transfer.detach(move |moved| _ = report.send(moved));
        assert_fails!(reports.try_recv().expect("nothing else would call it"), ErrorKind::ShutDown);
    }
    Ok(())
}

/// With three ranks or more, the last owns nothing and registers nothing.
fn scatter_and_gather_call_back_once_on_every_rank(world: &Comm) -> Result<()> {
    let (flow, owners) = (Flow::new(world), last(world).max(2).min(world.size()));
    let (count, root) = (if world.rank() < owners { 5 } else { 0 }, 0);
    let register = |index: usize| flow.vector::<usize>(100).register(index as u64, index % owners);
    let blocks = (0..count).map(register).collect::<Result<Vec<_>>>()?;
    for (index, block) in blocks.iter().enumerate().filter(|_| world.rank() == root) {
        block.overwrite()?.fill(index);
    }
    let (report, reports) = mpsc::channel();
    let reporter = |name: &'static str| {
        let report = report.clone();
        move |moved| _ = report.send((name, moved))
    };
    flow.scatter(root, &blocks).detach(reporter("scatter"));
    for block in &blocks {
        flow.task(Write(block)).run(|block| block.iter_mut().for_each(|element| *element = *element * 2 + 1))?;
    }
    flow.gather(root, &blocks).detach(reporter("gather"));
    flow.wait_all()?;
    let moves = |index: &usize| index % owners != root && [root, index % owners].contains(&world.rank());
    let bytes = Ok((0..count).filter(moves).count() * 100 * size_of::<usize>());
    let mut calls: Vec<_> = reports.try_iter().collect();
    calls.sort_by_key(|call| call.0);
    assert_eq!(calls, [("gather", bytes.clone()), ("scatter", bytes)]);
    for (index, block) in blocks.iter().enumerate().filter(|_| world.rank() == root) {
        assert_eq!(*block.read()?, [index * 2 + 1; 100]);
    }
    flow.gather(world.size(), &blocks).detach(reporter("bad root"));
    assert_fails!(next_report(world, &reports).1, ErrorKind::BadRank { .. });
    flow.wait_all()
}

fn more_than_two_gibibytes(world: &Comm) -> Result<()> {
    const LEN: usize = (2 << 30) + 4099;
    let flow = Flow::new(world);
    let bytes =
        flow.vector::<u8>(LEN).register_with(1, 0, |bytes| bytes[LEN - 5000..].copy_from_slice(pattern(1, 5000)))?;
    bytes.fetch(1).wait()?;
    if world.rank() == 1 {
        assert_pattern(&bytes.read()?[LEN - 5000..], 1, 5000);
    }
    flow.wait_all()
}
