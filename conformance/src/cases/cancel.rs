//! Cancelling and timing out: a message is either received or withdrawn, never both and never neither.

use std::time::Duration;

use polyrail::{Comm, Completion, ErrorKind, Result};

use crate::case::{Case, case};
use crate::support::{LARGE, MOMENT, SIZES, SMALL, assert_fails, assert_pattern, finish, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(unmatched_receive),
        case!(unmatched_send),
        case!(matched_operations_succeed),
        case!(blocking_calls_time_out),
        case!(receive_races_its_match),
        case!(send_races_its_match),
        case!(timeout_races_its_match),
    ]
}

const ROUNDS: usize = 60;

fn racing_len(round: usize) -> usize {
    [8, SMALL, 70_000][round % 3]
}

/// The buffer of an operation that succeeded, or `None` for one that was cancelled.
fn unless_cancelled<B>(completion: Completion<B>) -> Result<Option<B>> {
    match completion {
        Ok((buffer, _)) => Ok(Some(buffer)),
        Err(failure) if *failure.error().kind() == ErrorKind::Cancelled => Ok(None),
        Err(failure) => Err(failure.into()),
    }
}

fn unmatched_receive(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for source in [world.from(previous), world.from_any().tag(0)] {
        let mut request = source.start(vec![7u8]);
        request.cancel();
        request.cancel();
        let failure = request.wait().expect_err("nothing was sent");
        assert_eq!(*failure.error().kind(), ErrorKind::Cancelled);
        assert_eq!(failure.into_buffer(), Some(vec![7]));
    }
    world.barrier()?;
    let sent = world.to(next).start(vec![1u8]);
    assert_eq!(world.from(previous).recv_value::<u8>()?.0, 1);
    finish([sent])
}

fn unmatched_send(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let mut request = world.to(next).synchronous().start(pattern(1, len).to_vec());
        request.cancel();
        let failure = request.wait().expect_err("no receive was posted");
        assert_eq!(*failure.error().kind(), ErrorKind::Cancelled);
        assert_pattern(&failure.into_buffer().unwrap_or_default(), 1, len);
    }
    world.barrier()?;
    let sent = world.to(next).start(pattern(2, 3));
    assert_pattern(&world.from(previous).recv()?.0, 2, 3);
    finish([sent])
}

fn matched_operations_succeed(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let mut received = world.from(previous).tag(1).start(vec![0u8; len]);
        world.barrier()?;
        let mut sent = world.to(next).tag(1).start(pattern(len, len));
        // It follows the message, which has therefore matched when it arrives.
        world.send_recv(world.to(next).tag(2), &[0u8], world.from(previous).tag(2), &mut [0u8])?;
        world.barrier()?;
        received.cancel();
        sent.cancel();
        assert_pattern(&received.wait()?.0, len, len);
        sent.wait()?;
    }
    Ok(())
}

fn blocking_calls_time_out(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let from = world.from(previous).tag(1).timeout(MOMENT);
    assert_fails!(from.recv::<u8>(), ErrorKind::TimedOut);
    assert_fails!(from.probe(), ErrorKind::TimedOut);
    assert_fails!(world.send_recv(world.to(None), &[0u8], from, &mut [0u8]), ErrorKind::TimedOut);
    assert_fails!(world.to(next).timeout(MOMENT).synchronous().send(pattern(1, LARGE)), ErrorKind::TimedOut);
    world.barrier()?;
    assert_eq!(world.from(previous).try_probe()?, None, "a send that timed out can still be received");
    Ok(())
}

fn receive_races_its_match(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for round in 0..ROUNDS {
        let len = racing_len(round);
        let mut received = world.from(previous).start(vec![0u8; len]);
        let sent = world.to(next).start(pattern(round, len));
        (0..round % 7).for_each(|_| _ = received.test());
        received.cancel();
        match unless_cancelled(received.wait())? {
            Some(bytes) => assert_pattern(&bytes, round, len),
            None => assert_pattern(&world.from(previous).recv()?.0, round, len),
        }
        sent.wait()?;
    }
    Ok(())
}

/// Receives until the marker, which lists what its sender believes to have been delivered.
fn receive_until_the_list(world: &Comm, send_all: impl FnOnce() -> Result<Vec<usize>> + Send) -> Result<()> {
    let (next, previous) = ring(world);
    std::thread::scope(|threads| {
        let sender = threads.spawn(move || world.to(next).tag(u64::MAX).send(send_all()?));
        let mut rounds = Vec::new();
        let listed = loop {
            let (bytes, status) = world.from(previous).recv::<u8>()?;
            if status.tag == u64::MAX {
                break bytes;
            }
            let round = status.tag as usize;
            assert_pattern(&bytes, round, racing_len(round));
            rounds.push(round);
            std::thread::sleep(Duration::from_micros(round as u64));
        };
        assert_eq!(rounds, polyrail::bytemuck::pod_collect_to_vec::<u8, usize>(&listed));
        sender.join().expect("the sender does not panic")
    })
}

fn send_races_its_match(world: &Comm) -> Result<()> {
    receive_until_the_list(world, || {
        let mut delivered = Vec::new();
        for round in 0..ROUNDS {
            let to = world.to(ring(world).0).tag(round as u64).synchronous();
            let mut sent = to.start(pattern(round, racing_len(round)));
            (0..round % 7).for_each(|_| _ = sent.test());
            sent.cancel();
            delivered.extend(unless_cancelled(sent.wait())?.map(|_| round));
        }
        Ok(delivered)
    })
}

fn timeout_races_its_match(world: &Comm) -> Result<()> {
    receive_until_the_list(world, || {
        let mut delivered = Vec::new();
        for round in 0..ROUNDS {
            let to = world.to(ring(world).0).tag(round as u64).timeout(Duration::from_micros(round as u64 % 10 * 10));
            match to.synchronous().send(pattern(round, racing_len(round))) {
                Ok(()) => delivered.push(round),
                Err(error) => assert_eq!(*error.kind(), ErrorKind::TimedOut),
            }
        }
        Ok(delivered)
    })
}
