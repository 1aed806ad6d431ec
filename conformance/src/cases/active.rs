//! Active messages, which need no receive.

use std::sync::mpsc;

use polyrail::{Comm, ErrorKind, Result};

use crate::case::{Case, case};
use crate::support::{SIZES, assert_fails, assert_pattern, finish, next_report, pattern, ring, unwind};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(handler_gets_each_message_in_order),
        case!(early_messages_wait_for_their_handler),
        case!(handler_replies),
        case!(handler_outlives_its_panic),
        case!(handler_and_tag_together_are_refused).once(),
        case!(handler_has_as_much_stack_as_the_main_thread).when(|mode| mode.has_thread()).once(),
    ]
}

fn handler_gets_each_message_in_order(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports)) = (ring(world), mpsc::channel());
    world.register(1, move |_, bytes: Vec<u8>, status| _ = report.send((bytes, status.source)))?;
    assert_fails!(world.register(1, |_, _: Vec<u8>, _| {}), ErrorKind::InvalidInput(_));
    let lens = || SIZES.into_iter().rev().chain(0..300);
    let sent: Vec<_> = lens().map(|len| world.to(next).handler(1).start(pattern(len, len))).collect();
    for len in lens() {
        let (bytes, source) = next_report(world, &reports);
        assert_pattern(&bytes, len, len);
        assert_eq!(source, previous);
    }
    assert!(world.unregister(1) && !world.unregister(1));
    finish(sent)
}

fn early_messages_wait_for_their_handler(world: &Comm) -> Result<()> {
    let ((next, previous), (report, reports)) = (ring(world), mpsc::channel());
    let sent = [world.to(next).handler(2).start(vec![1u32]), world.to(next).tag(2).start(vec![2])];
    assert_eq!(world.from(previous).recv::<u32>()?.0, [2], "a receive took an active message");
    world.register(2, move |_, values: Vec<u32>, _| _ = report.send(values))?;
    assert_eq!(next_report(world, &reports), [1]);
    world.unregister(2);
    finish(sent)
}

fn handler_replies(world: &Comm) -> Result<()> {
    world.register(3, |world, values: Vec<usize>, status| {
        world.to(status.source).start(vec![values[0] + world.rank()]).detach(drop);
    })?;
    for rank in 0..world.size() {
        world.to(rank).handler(3).send_value(100usize)?;
        assert_eq!(world.from(rank).recv_value::<usize>()?.0, 100 + rank);
    }
    world.barrier()?;
    world.unregister(3);
    Ok(())
}

fn handler_outlives_its_panic(world: &Comm) -> Result<()> {
    let (report, reports) = mpsc::channel();
    world.register(4, move |_, bytes: Vec<u8>, _| if bytes == [0] { unwind() } else { _ = report.send(bytes) })?;
    let sent = [0u8, 1].map(|byte| world.to(ring(world).0).handler(4).start(vec![byte]));
    assert_eq!(next_report(world, &reports), [1]);
    world.unregister(4);
    finish(sent)
}

fn handler_and_tag_together_are_refused(world: &Comm) -> Result<()> {
    let destination = world.to(world.rank());
    assert_fails!(destination.handler(1).tag(2).send("request"), ErrorKind::InvalidInput(_));
    assert_fails!(destination.tag(2).handler(1).start("request").wait(), ErrorKind::InvalidInput(_));
    Ok(())
}

/// The calling thread makes no call meanwhile, so the handler runs on the progress thread.
fn handler_has_as_much_stack_as_the_main_thread(world: &Comm) -> Result<()> {
    let (report, reports) = mpsc::channel();
    world.register(1, move |_, bytes: Vec<u8>, _| {
        let mut frame = [0u8; 3 << 20];
        frame.fill(bytes[0]);
        _ = report.send(std::hint::black_box(&mut frame)[0]);
    })?;
    let sent = world.to(world.rank()).handler(1).start(vec![7u8]);
    assert_eq!(reports.recv(), Ok(7));
    world.unregister(1);
    finish([sent])
}
