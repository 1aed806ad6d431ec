//! A timeout takes effect in every form of call, and loses no message.

use std::sync::mpsc;
use std::time::Duration;

use polyrail::{Comm, ErrorKind, Result};

use crate::case::{Case, case};
use crate::support::{LARGE, MOMENT, SMALL, assert_fails, assert_pattern, finish, next_report, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(non_blocking_receive_times_out),
        case!(non_blocking_send_times_out),
        case!(timeout_of_a_finished_operation_cancels_no_other),
        case!(waiting_for_room_times_out).ranks(2).config(|config| config.unexpected_limit(0)),
        case!(send_recv_that_times_out_consumes_no_message),
    ]
}

fn non_blocking_receive_times_out(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports)) = (ring(world), mpsc::channel());
    let source = world.from(previous).timeout(MOMENT);
    assert_fails!(source.start_vec::<u8>().wait(), ErrorKind::TimedOut);
    assert_fails!(pollster::block_on(source.start(vec![0u8])), ErrorKind::TimedOut);
    source.start(vec![0u8]).detach(move |completion| _ = report.send(completion));
    assert_fails!(next_report(world, &reports), ErrorKind::TimedOut);
    let (mut tested, mut buffer) = (source.start(vec![0u8]), [0u8]);
    while !tested.test() {}
    assert_fails!(tested.wait(), ErrorKind::TimedOut);
    let scoped = world.scope(|scope| {
        source.within(scope).start(&mut buffer);
        Ok(())
    });
    assert_fails!(scoped, ErrorKind::TimedOut);
    world.barrier()?;
    let sent = world.to(next).start(vec![7u8]);
    assert_eq!(world.from(previous).timeout(Duration::MAX).start_vec::<u8>().wait()?.0, [7]);
    finish([sent])
}

fn non_blocking_send_times_out(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let destination = world.to(next).timeout(MOMENT);
    assert_fails!(destination.start(pattern(1, LARGE)).wait(), ErrorKind::TimedOut);
    assert_fails!(destination.synchronous().start(pattern(1, SMALL)).wait(), ErrorKind::TimedOut);
    world.barrier()?;
    assert!(world.from(previous).try_probe()?.is_none(), "a send that timed out has arrived");
    Ok(())
}

/// The second receive takes over the request slot of the first.
fn timeout_of_a_finished_operation_cancels_no_other(world: &Comm) -> Result<()> {
    let rank = world.rank();
    let first = world.from(rank).timeout(10 * MOMENT).start_vec::<u8>();
    world.to(rank).start(vec![1u8]).detach(drop);
    if first.wait().is_err() {
        world.from(rank).recv::<u8>()?;
    }
    let mut second = world.from(rank).start_vec::<u8>();
    assert!(!second.wait_timeout(20 * MOMENT), "a receive without a timeout has ended");
    world.to(rank).send_value(2u8)?;
    assert_eq!(second.wait()?.0, [2]);
    Ok(())
}

fn waiting_for_room_times_out(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let sends: Vec<_> = std::iter::from_fn(|| world.to(next).try_start(pattern(1, SMALL)).ok()).collect();
    assert_fails!(world.to(next).timeout(MOMENT).wait_for_room(), ErrorKind::TimedOut);
    assert_fails!(pollster::block_on(world.to(next).timeout(MOMENT).room()), ErrorKind::TimedOut);
    for _ in 0..world.all_gather(sends.len())?[previous] {
        world.from(previous).recv::<u8>()?;
    }
    finish(sends)
}

fn send_recv_that_times_out_consumes_no_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let sent = [1, 2].map(|seed| world.to(next).tag(1).start(pattern(seed, SMALL)));
    world.from(previous).tag(1).probe()?;
    let unreceived = world.to(next).tag(2).synchronous().timeout(MOMENT);
    let result = world.send_recv(unreceived, &[0u8], world.from(previous).tag(1), &mut [0u8; SMALL]);
    assert_fails!(result, ErrorKind::TimedOut);
    for seed in [1, 2] {
        assert_pattern(&world.from(previous).tag(1).recv()?.0, seed, SMALL);
    }
    finish(sent)
}
