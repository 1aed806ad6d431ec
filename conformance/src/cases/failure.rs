//! A rank that fails is an error to the others, which go on without it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use polyrail::{Comm, Error, ErrorKind, Job, RegionKey, Result, wait_all};

use crate::case::{Case, case};
use crate::start::Start;
use crate::support::{LARGE, SMALL, assert_fails, assert_pattern, error_of, finish, pattern, unwind};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(starting abort_fails_what_depends_on_the_rank).ranks(2),
        case!(starting panic_fails_what_depends_on_the_rank).ranks(2).once(),
        case!(starting abort_in_the_middle_of_transfers).ranks(2),
        case!(starting abort_in_the_middle_of_a_long_get).ranks(2).once(),
        case!(starting abort_before_any_contact).ranks(2).once(),
        case!(starting busy_rank_is_not_dead).ranks(2).when(|mode| !mode.has_thread()),
    ]
}

fn victim(world: &Comm) -> usize {
    world.size() - 1
}

#[track_caller]
fn assert_blames(error: &Error, victim: usize) {
    assert!(matches!(error.kind(), ErrorKind::PeerFailed { rank, .. } if *rank == victim), "it failed with: {error}");
    assert!(error.peer() == Some(victim) && error.operation().is_some(), "no peer or operation is named in: {error}");
}

/// The survivors pass a large message round their own ring, and shut down cleanly.
fn go_on(job: Job) -> Result<()> {
    let world = job.world();
    let (me, survivors, mut buffer) = (world.rank(), victim(&world), vec![0u8; LARGE]);
    let (next, previous) = ((me + 1) % survivors, (me + survivors - 1) % survivors);
    world.send_recv(world.to(next).tag(9), pattern(me, LARGE), world.from_any().tag(9), &mut buffer)?;
    assert_pattern(&buffer, previous, LARGE);
    job.shutdown()
}

/// The victim gives every survivor `key`, and waits until each has answered.
fn greet_survivors(world: &Comm, key: RegionKey) -> Result<()> {
    finish((0..victim(world)).map(|rank| world.to(rank).tag(0).start(vec![key])))?;
    (0..victim(world)).try_for_each(|rank| world.from(rank).tag(0).recv::<u8>().map(drop))
}

fn fails_what_depends_on_the_rank(start: &Start, fail: fn(Job), cause: &str) -> Result<()> {
    let job = start.job()?;
    let (world, victim) = (job.world(), victim(&job.world()));
    if world.rank() == victim {
        let region = world.expose(vec![0u64; 100])?;
        greet_survivors(&world, region.key())?;
        fail(job);
        return Ok(());
    }
    let key = world.from(victim).tag(0).recv_value()?.0;
    world.fetch_add(&key, 0, 1)?;
    let pending = [
        world.from(victim).tag(1).start(vec![1u8; SMALL]),
        world.from_any().tag(1).start(vec![1; SMALL]),
        world.to(victim).tag(2).synchronous().start(vec![1; 8]),
    ];
    let large = world.to(victim).tag(2).start(vec![1u8; LARGE]);
    world.to(victim).tag(0).send(&[0u8])?;
    for completion in wait_all(pending) {
        let failure = completion.expect_err("the peer has failed");
        assert_blames(failure.error(), victim);
        assert!(failure.to_string().contains(cause), "the cause is missing from: {failure}");
        assert!(failure.into_buffer().is_some(), "a buffer that no rail had did not come back");
    }
    let later = [
        error_of(large.wait()),
        error_of(world.to(victim).send(&[0u8])),
        error_of(world.from(victim).recv::<u8>()),
        error_of(world.from(victim).probe()),
        error_of(world.get_into(&key, 0, &mut [0u8])),
        error_of(world.put_from(&key, 0, &[0u8])),
        error_of(world.fetch_add(&key, 0, 1)),
    ];
    later.iter().for_each(|error| assert_blames(error, victim));
    // Its any-source receive also shows that a death is reported only once.
    go_on(job)
}

fn abort_fails_what_depends_on_the_rank(start: &Start) -> Result<()> {
    fails_what_depends_on_the_rank(start, |job| job.abort("out of patience"), "out of patience")
}

fn panic_fails_what_depends_on_the_rank(start: &Start) -> Result<()> {
    let panic_with = |job: Job| {
        _ = catch_unwind(AssertUnwindSafe(move || {
            let _held = job;
            unwind()
        }));
    };
    fails_what_depends_on_the_rank(start, panic_with, "panicked")
}

/// Each operation succeeds with the right bytes, or blames the victim.
fn abort_in_the_middle_of_transfers(start: &Start) -> Result<()> {
    let job = start.job()?;
    let (world, victim) = (job.world(), victim(&job.world()));
    let payload = || pattern(1, LARGE).to_vec();
    let region = world.expose(payload())?;
    let start_all = |peer: usize, key: &RegionKey| {
        let (sent, received) = (world.to(peer).tag(1).start(payload()), world.from(peer).tag(1).start(vec![0; LARGE]));
        [sent, received, world.get(key, 0, vec![0; LARGE]), world.put(key, 0, payload())]
    };
    if world.rank() == victim {
        greet_survivors(&world, region.key())?;
        let key = world.from(0).tag(2).recv_value()?.0;
        let mut requests: Vec<_> = (0..4).flat_map(|_| start_all(0, &key)).collect();
        requests[1].wait_timeout(Duration::MAX);
        job.abort("on purpose");
        // Freed memory that a peer still read or wrote would now show.
        let buffers = wait_all(requests).into_iter().chain([region.close().wait()]);
        let buffers = buffers.filter_map(|ended| ended.map_or_else(|failure| failure.into_buffer(), |ok| Some(ok.0)));
        let mut buffers: Vec<_> = buffers.collect();
        buffers.iter_mut().for_each(|buffer| buffer.copy_from_slice(pattern(2, LARGE)));
        start.meet()?;
        buffers.iter().for_each(|buffer| assert_pattern(buffer, 2, LARGE));
        return Ok(());
    }
    let key = world.from(victim).tag(0).recv_value()?.0;
    let requests: Vec<_> = (0..4).flat_map(|_| start_all(victim, &key)).collect();
    if world.rank() == 0 {
        drop(world.to(victim).tag(2).start(vec![region.key()]));
    }
    world.to(victim).tag(0).send(&[0u8])?;
    for completion in wait_all(requests) {
        match completion {
            Ok((bytes, _)) => assert_pattern(&bytes, 1, LARGE),
            Err(failure) => assert_blames(failure.error(), victim),
        }
    }
    assert_blames(&error_of(world.from_any().tag(3).recv::<u8>()), victim);
    if let Ok((bytes, _)) = region.close().wait() {
        assert_pattern(&bytes, 1, LARGE);
    }
    go_on(job)?;
    start.meet()
}

/// The rail closes with part of a read received.
fn abort_in_the_middle_of_a_long_get(start: &Start) -> Result<()> {
    const LONG: usize = 32 << 20;
    let job = start.job()?;
    let (world, victim) = (job.world(), victim(&job.world()));
    let region = world.expose(vec![1u8; if world.rank() == 0 { LONG } else { 1 }])?;
    let key = world.all_gather(region.key())?[0];
    if world.rank() == victim {
        greet_survivors(&world, key)?;
        world.get_into(&key, 0, &mut [0u8])?;
        let mut get = world.get(&key, 0, vec![0u8; LONG]);
        get.wait_timeout(Duration::from_millis(2));
        job.abort("on purpose");
        assert!(get.wait().ok().is_none_or(|(bytes, _)| bytes == vec![1; LONG]), "a get succeeded with wrong bytes");
        return start.meet();
    }
    world.from(victim).tag(0).recv_value::<RegionKey>()?;
    world.to(victim).tag(0).send(&[0u8])?;
    assert_blames(&error_of(world.from_any().tag(3).recv::<u8>()), victim);
    drop(region.close().wait());
    go_on(job)?;
    start.meet()
}

fn abort_before_any_contact(start: &Start) -> Result<()> {
    let job = start.job_with(|config| config.peer_timeout(Duration::from_secs(2)))?;
    let (world, victim) = (job.world(), victim(&job.world()));
    if world.rank() == victim {
        job.abort("on purpose");
        return start.meet();
    }
    start.meet()?;
    assert_blames(&error_of(world.from_any().tag(1).recv::<u8>()), victim);
    assert_fails!(world.to(victim).synchronous().send(&[0u8]), ErrorKind::PeerFailed { .. });
    go_on(job)
}

/// With manual progress, a rank that computes answers nothing.
fn busy_rank_is_not_dead(start: &Start) -> Result<()> {
    let job = start.job_with(|config| config.peer_timeout(Duration::from_millis(250)))?;
    let (world, busy) = (job.world(), victim(&job.world()));
    if world.rank() == busy {
        std::thread::sleep(2 * world.engine().settings().peer_timeout.min(Duration::from_secs(2)));
        for rank in 0..busy {
            assert_pattern(&world.from(rank).recv()?.0, rank, LARGE);
        }
    } else {
        world.to(busy).send(pattern(world.rank(), LARGE))?;
    }
    job.shutdown()
}
