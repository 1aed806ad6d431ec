//! Non-blocking operations on borrowed memory, none of which outlives its scope.

use std::panic::{AssertUnwindSafe, catch_unwind};

use polyrail::{Comm, Error, ErrorKind, Result};

use crate::case::{Case, case};
use crate::support::{LARGE, SIZES, SMALL, assert_fails, assert_pattern, finish, pattern, ring, share_key, unwind};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(waits_for_dropped_and_forgotten_requests),
        case!(wait_returns_the_borrow),
        case!(error_and_panic_cancel_unmatched_receives),
        case!(failed_operation_ends_the_scope),
        case!(cancelling_one_leaves_the_others),
        case!(panic_waits_for_sends_gets_and_puts),
        case!(failed_scope_still_delivers_its_sends_in_order),
        case!(send_recv_into_a_short_buffer_loses_no_message),
    ]
}

fn waits_for_dropped_and_forgotten_requests(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let (mut source, mut first, mut second) = (pattern(1, len).to_vec(), vec![0u8; len], vec![0u8; len]);
        world.scope(|scope| {
            std::mem::forget((scope.from(previous).start(&mut first), scope.to(next).start(&source)));
            drop((scope.from_any().start(&mut second), scope.to(next).start(&source)));
            Ok(())
        })?;
        source.copy_from_slice(pattern(2, len));
        assert_pattern(&first, 1, len);
        assert_pattern(&second, 1, len);
    }
    Ok(())
}

fn wait_returns_the_borrow(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let (mine, mut first, mut second) = ([world.rank()], [0], [0]);
    world.scope(|scope| {
        scope.to(next).start(&mine);
        let (value, status) = scope.from(previous).start(&mut first).wait()?;
        assert_eq!((*value, status.source), ([previous], previous));
        value[0] += 100;
        scope.to(previous).start(&*value);
        scope.from(next).start(&mut second);
        Ok(())
    })?;
    assert_eq!(second, [world.rank() + 100]);
    Ok(())
}

fn error_and_panic_cancel_unmatched_receives(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let mut buffer = [7u8];
    for panics in [false, true] {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            world.scope::<()>(|scope| {
                std::mem::forget(scope.from(previous).start(&mut buffer));
                if panics { unwind() } else { Err(Error::invalid("on purpose")) }
            })
        }));
        assert_eq!(outcome.ok(), (!panics).then(|| Err(Error::invalid("on purpose"))));
    }
    world.barrier()?;
    let sent = world.to(next).start(vec![1u8]);
    assert_eq!((world.from(previous).recv_value::<u8>()?.0, buffer), (1, [7]));
    finish([sent])
}

fn failed_operation_ends_the_scope(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let (sent, mut never, mut short) = (world.to(next).tag(1).start(pattern(1, SMALL)), [0u8], [0u8]);
    let outcome = world.scope(|scope| {
        scope.from(previous).tag(2).start(&mut never);
        scope.from(previous).tag(1).start(&mut short);
        Ok(())
    });
    assert_fails!(outcome, ErrorKind::BufferTooSmall { .. });
    assert_pattern(&world.from(previous).recv()?.0, 1, SMALL);
    finish([sent])
}

fn cancelling_one_leaves_the_others(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let (mut unwanted, mut wanted) = ([0u8], [0u8]);
    world.scope(|scope| {
        scope.from(previous).tag(1).start(&mut wanted);
        scope.from(previous).tag(2).start(&mut unwanted).cancel();
        scope.to(next).tag(1).start(&[1u8]);
        Ok(())
    })?;
    assert_eq!(wanted, [1]);
    Ok(())
}

fn panic_waits_for_sends_gets_and_puts(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose([pattern(1, LARGE), pattern(0, LARGE)].concat())?;
    let key = share_key(world, previous, next, region.key())?;
    let received = world.from(previous).start(vec![0u8; LARGE]);
    let (mut source, mut fetched) = (pattern(2, LARGE).to_vec(), vec![0u8; LARGE]);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        world.scope::<()>(|scope| {
            std::mem::forget((scope.get(&key, 0, &mut fetched), scope.put(&key, LARGE, &source)));
            let _sent = scope.to(next).start(&source);
            unwind()
        })
    }));
    source.copy_from_slice(pattern(3, LARGE));
    assert!(outcome.is_err(), "the scope swallowed the panic");
    assert_pattern(&fetched, 1, LARGE);
    assert_pattern(&received.wait()?.0, 2, LARGE);
    world.barrier()?;
    assert_pattern(&region.close().wait()?.0[LARGE..], 2, LARGE);
    Ok(())
}

/// No receive is posted before every scope has returned, and the borrowed memory has changed.
fn failed_scope_still_delivers_its_sends_in_order(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let mut sources = SIZES.map(|len| pattern(len, len).to_vec());
    let outcome = world.scope::<()>(|scope| {
        sources.iter().for_each(|source| drop(scope.to(next).synchronous().start(source)));
        Err(Error::invalid("on purpose"))
    });
    assert_fails!(outcome, ErrorKind::InvalidInput(_));
    sources.iter_mut().for_each(|source| source.fill(0));
    let later = world.to(next).start(pattern(1, SMALL));
    world.barrier()?;
    for (seed, len) in SIZES.into_iter().map(|len| (len, len)).chain([(1, SMALL)]) {
        assert_pattern(&world.from(previous).recv()?.0, seed, len);
    }
    finish([later])
}

fn send_recv_into_a_short_buffer_loses_no_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let mut source = pattern(1, LARGE).to_vec();
    let result = world.send_recv(world.to(next), &source, world.from(previous), &mut [0u8; SMALL]);
    assert_fails!(result, ErrorKind::BufferTooSmall { .. });
    source.fill(0);
    assert_pattern(&world.from(previous).recv()?.0, 1, LARGE);
    Ok(())
}
