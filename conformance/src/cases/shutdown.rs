//! Leaving a job in good order.

use std::time::Duration;

use polyrail::{ErrorKind, Result};

use crate::case::{Case, case};
use crate::start::Start;
use crate::support::{LARGE, MOMENT, SIZES, assert_fails, assert_pattern, finish, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(starting delivers_what_was_sent_and_refuses_later_use),
        case!(starting waits_for_a_receiver_that_is_half_a_minute_late).ranks(2).slow().once(),
        case!(starting names_what_never_matched),
        case!(starting gives_up_at_the_timeout_if_one_is_set).ranks(2).once(),
        case!(starting rank_that_has_left_is_an_error).ranks(2).once(),
        case!(starting instances_coexist).once(),
    ]
}

/// Rank 0 is shutting down before the others post their receives.
fn delivers_what_was_sent_and_refuses_later_use(start: &Start) -> Result<()> {
    let job = start.job()?;
    let world = job.world();
    let region = world.expose(vec![0u8; 8])?;
    let lens = || SIZES.into_iter().chain(0..200);
    if world.rank() == 0 {
        (1..world.size()).for_each(|rank| lens().for_each(|len| drop(world.to(rank).start(pattern(len, len)))));
        pollster::block_on(job.shutdown_async())?;
    } else {
        std::thread::sleep(MOMENT);
        for len in lens() {
            assert_pattern(&world.from(0).recv()?.0, len, len);
        }
        job.shutdown()?;
    }
    let (next, previous) = ring(&world);
    assert_fails!(world.to(next).send(&[0u8]), ErrorKind::ShutDown);
    assert_fails!(world.from(previous).recv::<u8>(), ErrorKind::ShutDown);
    assert_fails!(world.from_any().probe(), ErrorKind::ShutDown);
    assert_fails!(world.get_into(&region.key(), 0, &mut [0u8]), ErrorKind::ShutDown);
    assert_fails!(world.expose(vec![0u8]), ErrorKind::ShutDown);
    let failure = world.to(next).start(vec![5u8]).wait().expect_err("the job has shut down");
    assert_eq!((failure.error().kind().clone(), failure.into_buffer()), (ErrorKind::ShutDown, Some(vec![5])));
    assert_eq!(region.close().wait().map(|closed| closed.0).ok(), Some(vec![0; 8]));
    Ok(())
}

fn waits_for_a_receiver_that_is_half_a_minute_late(start: &Start) -> Result<()> {
    let job = start.job()?;
    let world = job.world();
    if world.rank() == 0 {
        drop(world.to(1).start(pattern(1, LARGE)));
    } else if world.rank() == 1 {
        std::thread::sleep(Duration::from_secs(33));
        assert_pattern(&world.from(0).recv()?.0, 1, LARGE);
    }
    job.shutdown()
}

fn names_what_never_matched(start: &Start) -> Result<()> {
    let job = start.job()?;
    let world = job.world();
    let (next, previous) = ring(&world);
    let sent = world.to(next).tag(1234).start(pattern(1, LARGE));
    let received = world.from(previous).tag(4321).start(vec![7u8]);
    world.from(previous).tag(1234).probe()?;
    world.barrier()?;
    let error = assert_fails!(job.shutdown(), ErrorKind::Unmatched(_)).to_string();
    for expected in ["1234", &format!("rank {previous}"), &LARGE.to_string()] {
        assert!(error.contains(expected), "{expected:?} is missing from: {error}");
    }
    // The peer may have left first, and then the request has the error in place of shutdown.
    let failure = received.wait().expect_err("nothing had that tag");
    assert!(failure.to_string().contains("4321"), "the tag is missing from: {failure}");
    assert_eq!(failure.into_buffer(), Some(vec![7]));
    assert_fails!(sent.wait(), ErrorKind::PeerLeft { .. } | ErrorKind::ShutDown);
    Ok(())
}

/// Rank 1 stays in the job, and never posts the receive.
fn gives_up_at_the_timeout_if_one_is_set(start: &Start) -> Result<()> {
    let job = start.job_with(|config| config.shutdown_timeout(Duration::from_millis(30)))?;
    let world = job.world();
    if world.rank() == 0 {
        drop(world.to(1).tag(77).synchronous().start(vec![0u8]));
        let error = assert_fails!(job.shutdown(), ErrorKind::Unmatched(_));
        assert!(error.to_string().contains("77"), "the tag is missing from: {error}");
        start.meet()
    } else {
        start.meet().inspect(|()| job.abort("the case is over"))
    }
}

fn rank_that_has_left_is_an_error(start: &Start) -> Result<()> {
    let job = start.job()?;
    let world = job.world();
    if world.rank() > 0 {
        assert_fails!(world.from(0).recv::<u8>(), ErrorKind::PeerLeft { rank: 0 });
        assert_fails!(world.to(0).synchronous().send(&[0u8]), ErrorKind::PeerLeft { rank: 0 });
    }
    job.shutdown()
}

fn instances_coexist(start: &Start) -> Result<()> {
    let (first, second) = (start.job()?, start.job()?);
    let (old, new) = (first.world(), second.world());
    let (next, previous) = ring(&old);
    let early = new.from_any().start(vec![0u8; LARGE]);
    let mut buffer = vec![0u8; LARGE];
    old.send_recv(old.to(next), pattern(1, LARGE), old.from(previous), &mut buffer)?;
    assert_pattern(&buffer, 1, LARGE);
    first.shutdown()?;
    let sent = new.to(next).start(pattern(2, LARGE));
    assert_pattern(&early.wait()?.0, 2, LARGE);
    finish([sent])?;
    second.shutdown()
}
