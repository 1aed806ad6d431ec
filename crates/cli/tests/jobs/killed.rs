//! Rank 2 of three dies of SIGKILL. The others get errors that name it, and keep talking.

use std::time::Duration;

use polyrail::reduction::Sum;
use polyrail::{Comm, Config, Error, ErrorKind, Job, Region, RegionKey, Result};
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::{Ended, as_ranks, launched_rank};

const VICTIM: usize = 2;
const LEN: usize = 8 << 20;

fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("SIGKILL cannot be caught")
}

fn only_the_victim_fails(ended: Ended) -> Ended {
    ended.with_code(128 + Signal::KILL.as_raw()).with_finished_ranks(2)
}

#[track_caller]
fn assert_blames_the_victim(error: &Error) {
    assert!(matches!(error.kind(), ErrorKind::PeerFailed { rank: VICTIM, .. }), "{error}");
    assert!(error.to_string().contains("rank 2") && error.operation().is_some(), "{error}");
}

/// The victim runs `victim`. Each survivor runs `survivor`, which must fail for that reason.
fn with_victim(victim: fn(&Comm) -> Result<()>, survivor: fn(&Comm) -> Result<()>) {
    let body = || {
        // Far beyond the test's deadline, so that the death must be seen and not waited out.
        let job = Job::builder().config(Config::default().peer_timeout(Duration::from_secs(3600))).init()?;
        let world = job.world();
        if world.rank() == VICTIM {
            victim(&world)?;
            die();
        }
        assert_blames_the_victim(&survivor(&world).unwrap_err());
        assert_blames_the_victim(&world.to(VICTIM).send(&[0u8]).unwrap_err());
        let (other, mut theirs) = (1 - world.rank(), vec![0; 100_000]);
        world.send_recv(world.to(other).tag(9), vec![world.rank(); 100_000], world.from(other).tag(9), &mut theirs)?;
        assert_eq!(theirs, vec![other; 100_000]);
        // The victim may have left a message half sent.
        job.shutdown().or_else(|error| if error.to_string().contains("from rank 2") { Ok(()) } else { Err(error) })
    };
    as_ranks(3, body, only_the_victim_fails);
}

/// Dies, from another thread, once both survivors have said that traffic is flowing.
fn die_when_told(world: &Comm) {
    let world = world.clone();
    std::thread::spawn(move || {
        (0..VICTIM).for_each(|rank| drop(world.from(rank).tag(1).recv::<u8>().unwrap()));
        die()
    });
}

/// Repeats `step` until it fails, and tells the victim when the first is over.
fn repeat(world: &Comm, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    step().unwrap();
    world.to(VICTIM).tag(1).send(&[0u8]).unwrap();
    loop {
        step()?;
    }
}

#[test]
fn before_joining() {
    let body = || {
        if launched_rank() == VICTIM {
            die();
        }
        let error = polyrail::init().unwrap_err();
        assert!(error.to_string().contains("rank 2"), "{error}");
        Ok(())
    };
    as_ranks(3, body, only_the_victim_fails);
}

#[test]
fn before_connecting_to_a_receiver() {
    with_victim(|_| Ok(()), |world| world.from(VICTIM).recv::<u8>().map(drop));
}

#[test]
fn before_connecting_to_a_receiver_from_any() {
    with_victim(|_| Ok(()), |world| world.from_any().tag(1).recv::<u8>().map(drop));
}

#[test]
fn before_connecting_to_a_sender() {
    with_victim(|_| Ok(()), |world| world.to(VICTIM).synchronous().send(&[0u8]));
}

#[test]
fn while_sending() {
    let victim = |world: &Comm| {
        die_when_told(world);
        let data = vec![7u8; LEN];
        (0..VICTIM).cycle().try_for_each(|rank| world.to(rank).send(&data))
    };
    with_victim(victim, |world| {
        repeat(world, || world.from(VICTIM).recv::<u8>().map(|(bytes, _)| assert!(bytes == vec![7; LEN])))
    });
}

#[test]
fn while_receiving() {
    let victim = |world: &Comm| {
        die_when_told(world);
        let mut buffer = vec![0u8; LEN];
        loop {
            world.from_any().tag(0).recv_into(&mut buffer)?;
        }
    };
    with_victim(victim, |world| repeat(world, || world.to(VICTIM).send(vec![7u8; LEN])));
}

fn serve_until_dead<B: Send>(world: &Comm, region: &Region<B>) -> Result<()> {
    die_when_told(world);
    (0..VICTIM).try_for_each(|rank| world.to(rank).send_value(region.key()))?;
    world.from_any().tag(2).recv::<u8>().map(drop)
}

fn get_and_put(world: &Comm) -> Result<()> {
    let key = world.from(VICTIM).recv_value().unwrap().0;
    repeat(world, || {
        let (put, get) = (world.put(&key, 0, vec![7u8; LEN]), world.get(&key, LEN, vec![1u8; LEN]));
        let (put, get) = (put.wait(), get.wait());
        assert!(get?.0 == vec![0; LEN]);
        Ok(put.map(drop)?)
    })
}

#[test]
fn as_the_target_of_transfers() {
    with_victim(|world| serve_until_dead(world, &world.expose(vec![0u8; 2 * LEN])?), get_and_put);
}

/// On shm its pool stays mapped in the survivors, whose copies would succeed for ever.
#[test]
fn as_the_target_of_transfers_in_its_pool() {
    with_victim(|world| serve_until_dead(world, &world.expose(world.engine().allocate::<u8>(2 * LEN)?)?), get_and_put);
}

/// The owners still get their buffers back.
#[test]
fn as_the_initiator_of_transfers() {
    let victim = |world: &Comm| {
        let keys: Vec<RegionKey> = (0..VICTIM).map(|rank| world.from(rank).tag(0).recv_value().unwrap().0).collect();
        die_when_told(world);
        keys.iter().cycle().try_for_each(|key| world.put_from(key, 0, vec![7u8; LEN]))
    };
    with_victim(victim, |world| {
        let region = world.expose_with(vec![0u8; LEN], polyrail::ExposeOptions::new().notify())?;
        world.to(VICTIM).send_value(region.key()).unwrap();
        region.next_transfer().wait().unwrap();
        world.to(VICTIM).tag(1).send(&[0u8]).unwrap();
        let death = world.from(VICTIM).recv::<u8>().map(drop);
        assert!(region.close().wait().unwrap().0 == vec![7; LEN]);
        death
    });
}

/// The survivors come out of the collective with an error, and go on among themselves.
fn regroup_after(world: &Comm, len: usize) -> Result<()> {
    let death = repeat(world, || world.all_reduce_in_place(vec![1u64; len], Sum));
    let rest = world.survivors().unwrap();
    assert!(rest.world_ranks().eq(0..VICTIM));
    assert_eq!(rest.all_reduce(world.rank() + 1, Sum).unwrap(), 3);
    death
}

fn reduce_until_dead(world: &Comm, len: usize) -> Result<()> {
    die_when_told(world);
    loop {
        world.all_reduce_in_place(vec![1u64; len], Sum)?;
    }
}

#[test]
fn inside_a_small_collective() {
    with_victim(|world| reduce_until_dead(world, 1), |world| regroup_after(world, 1));
}

#[test]
fn inside_a_large_collective() {
    with_victim(|world| reduce_until_dead(world, 100_000), |world| regroup_after(world, 100_000));
}

/// Of five ranks, the victim dies first. Rank 0, whose verdict would count, dies while the rest agree.
#[test]
fn while_the_survivors_agree() {
    let body = || {
        let job = polyrail::init()?;
        let world = job.world();
        if world.rank() == VICTIM {
            die();
        }
        assert_blames_the_victim(&world.barrier().unwrap_err());
        if world.rank() == 0 {
            let delay = Duration::from_micros(fastrand::u64(..500));
            std::thread::spawn(move || {
                std::thread::sleep(delay);
                die()
            });
        }
        // Rank 0 may still be in the first group, and then fails its collective.
        let mut rest = world.survivors()?;
        while rest.all_reduce(1, Sum) != Ok(3) {
            rest = rest.survivors()?;
        }
        assert!(rest.world_ranks().eq([1, 3, 4]));
        job.shutdown()
    };
    as_ranks(5, body, |ended| ended.with_code(128 + Signal::KILL.as_raw()).with_finished_ranks(3));
}
