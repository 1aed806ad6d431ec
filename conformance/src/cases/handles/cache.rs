//! A value goes to a rank once, until it is written again.

use polyrail::data::{Flow, Handle, Overwrite, Read, Write};
use polyrail::{Comm, ErrorKind, Result};

use super::{MEDIUM, everywhere, number, patterned};
use crate::case::{Case, case};
use crate::support::{MOMENT, assert_fails};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_value_is_sent_again_only_after_a_write_or_a_flush).ranks(2),
        case!(the_setting_switches_it_off).ranks(2).once().config(|config| config.cache(false)),
        case!(a_hit_still_completes).ranks(2),
        case!(communicators_are_not_confused).ranks(2),
        case!(a_local_write_on_the_owner_refreshes_cached_copies).ranks(2),
        case!(a_receive_on_the_owner_refreshes_cached_copies).ranks(2),
        case!(a_refresh_waits_for_earlier_readers_and_a_hit_does_not).ranks(2).once(),
        case!(a_locally_written_copy_fails_its_reader).ranks(2).once(),
    ]
}

/// How often the owner, rank 0, sends the value for three tasks on rank 1. All ranks give that answer.
fn sends_for_three_reads(flow: &Flow, bytes: &Handle<[u8]>) -> Result<u64> {
    let sent = || flow.statistics().bytes_to.get(&1).copied().unwrap_or(0);
    let before = sent();
    (0..3).try_for_each(|_| flow.task(Read(bytes)).on(1).run(|bytes| assert_eq!(bytes.len(), MEDIUM)))?;
    flow.wait_all()?;
    let sends = everywhere(&number(flow, 99, 0, (sent() - before) / MEDIUM as u64)?)?;
    flow.wait_all().map(|()| sends)
}

fn a_value_is_sent_again_only_after_a_write_or_a_flush(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    flow.set_cache(true);
    let (bytes, hits) = (patterned(&flow, 1, 0, MEDIUM)?, flow.statistics().cache_hits);
    assert_eq!([sends_for_three_reads(&flow, &bytes)?, sends_for_three_reads(&flow, &bytes)?], [1, 0]);
    assert_eq!(bytes.is_cached(1), world.rank() < 2);
    assert_eq!(flow.statistics().cache_hits - hits, if world.rank() == 0 { 5 } else { 0 });
    let invalidations: [&dyn Fn() -> Result<()>; 3] = [
        &|| flow.task(Write(&bytes)).run(|bytes| bytes.fill(1)),
        &|| {
            bytes.flush();
            Ok(())
        },
        &|| {
            flow.flush_all();
            Ok(())
        },
    ];
    for invalidate in invalidations {
        invalidate().and(flow.wait_all())?;
        assert!(!bytes.is_cached(1) && flow.statistics().copy_bytes == 0);
        assert_eq!(sends_for_three_reads(&flow, &bytes)?, 1);
    }
    flow.set_cache(false);
    assert_eq!((sends_for_three_reads(&flow, &bytes)?, flow.statistics().copy_bytes), (3, 0));
    flow.set_cache(world.engine().settings().cache);
    Ok(())
}

fn the_setting_switches_it_off(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let expected = if world.engine().settings().cache { 1 } else { 3 };
    assert_eq!(sends_for_three_reads(&flow, &patterned(&flow, 1, 0, MEDIUM)?)?, expected);
    Ok(())
}

/// The second fetch moves nothing, but is complete only when the first has brought the value.
fn a_hit_still_completes(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    flow.set_cache(true);
    let value = number(&flow, 1, 0, 5)?;
    let held = (world.rank() == 0).then(|| value.write()).transpose()?;
    let (first, mut second) = (value.fetch(1), value.fetch(1));
    assert_eq!(second.test(), world.rank() != 1);
    world.barrier()?;
    drop(held);
    assert_eq!((second.wait()?, first.wait()?), (0, if world.rank() < 2 { 8 } else { 0 }));
    flow.wait_all()
}

/// Submits a task on every rank that compares all of `bytes` with `expected`.
fn check_on_every_rank(flow: &Flow, bytes: &Handle<[u8]>, expected: u8) -> Result<()> {
    let check = move |bytes: &[u8]| assert!(bytes.iter().all(|&byte| byte == expected), "expected {expected}");
    (0..flow.comm().size()).try_for_each(|rank| flow.task(Read(bytes)).on(rank).run(check))
}

fn a_local_write_on_the_owner_refreshes_cached_copies(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    for len in [8, MEDIUM] {
        let bytes = flow.vector::<u8>(len).register(1, 0)?;
        let writes: [&dyn Fn(u8) -> Result<()>; 3] = [
            &|byte| bytes.write().map(|mut bytes| bytes.fill(byte)),
            &|byte| bytes.overwrite().map(|mut bytes| bytes.fill(byte)),
            &|byte| flow.acquire(Write(&bytes)).map(|pending| pending.run(move |bytes| bytes.fill(byte))),
        ];
        check_on_every_rank(&flow, &bytes, 0)?;
        for (write, byte) in writes.into_iter().zip(1..) {
            (world.rank() == 0).then(|| write(byte)).transpose()?;
            (0..2).try_for_each(|_| check_on_every_rank(&flow, &bytes, byte))?;
        }
    }
    flow.wait_all()
}

/// The unordered receive is submitted before the copies are cached, and completes after that.
fn a_receive_on_the_owner_refreshes_cached_copies(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    for (len, is_ordered) in [(8, true), (MEDIUM, true), (8, false)] {
        let bytes = flow.vector::<u8>(len).register(1, 0)?;
        let unordered = (world.rank() == 0 && !is_ordered).then(|| bytes.from(1).unordered().start());
        bytes.fetch_all().wait()?;
        world.barrier()?;
        if world.rank() == 0 {
            unordered.unwrap_or_else(|| bytes.from(1).start()).wait()?;
        } else if world.rank() == 1 {
            bytes.overwrite()?.fill(3);
            bytes.to(0).send()?;
        }
        check_on_every_rank(&flow, &bytes, 3)?;
        flow.wait_all()?;
    }
    Ok(())
}

fn a_refresh_waits_for_earlier_readers_and_a_hit_does_not(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    flow.set_cache(true);
    let value = number(&flow, 1, 0, 5)?;
    value.fetch(1).wait()?;
    let reader = (world.rank() == 1).then(|| value.read()).transpose()?;
    value.fetch(1).wait()?;
    if world.rank() == 0 {
        *value.write()? = 6;
    }
    let mut refresh = value.fetch(1);
    world.barrier()?;
    if let Some(reader) = reader {
        assert!(!refresh.wait_timeout(MOMENT) && *reader == 5, "the copy changed under a reader");
    }
    refresh.wait()?;
    assert_eq!(everywhere(&value)?, 6);
    flow.wait_all()
}

fn a_locally_written_copy_fails_its_reader(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    flow.set_cache(true);
    let value = number(&flow, 1, 0, 5)?;
    assert_eq!(everywhere(&value)?, 5);
    if world.rank() == 1 {
        *value.write()? = 6;
    }
    // The owner waits for the result of this task, and so gets its failure.
    flow.task(Write(&value)).on(1).run(|_| unreachable!("its input differs from the owner's value"))?;
    let result = flow.wait_all();
    assert_eq!(result.is_err_and(|error| error.to_string().contains("tag 1")), world.rank() < 2);
    flow.task(Overwrite(&value)).run(|value| *value = 7)?;
    assert_eq!(everywhere(&value)?, 7);
    flow.wait_all()
}

/// The same tag, owner and recipient mean other ranks in a communicator whose order is reversed.
fn communicators_are_not_confused(world: &Comm) -> Result<()> {
    let reversed = world.subset(&(0..world.size()).rev().collect::<Vec<_>>())?.expect("every rank is in it");
    let flows = [world, &reversed, &world.duplicate()?].map(Flow::new);
    let register = |(flow, index): (&Flow, u64)| number(flow, 1, 0, 100 * index + world.rank() as u64);
    let values = flows.iter().zip(0..).map(register).collect::<Result<Vec<_>>>()?;
    values.iter().for_each(|value| drop(value.fetch(1)));
    let expected = [0, 100 + super::last(world) as u64, 200];
    for (value, expected) in values.iter().zip(expected).rev() {
        assert_eq!(everywhere(value)?, expected);
    }
    assert_fails!(flows[0].task((Read(&values[0]), Write(&values[1]))).start(), ErrorKind::InvalidInput(_));
    flows.iter().try_for_each(Flow::wait_all)
}
