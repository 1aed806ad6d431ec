//! Random mixed traffic for as long as the user asks, with every byte and the order checked, in flat memory.

use std::time::Instant;

use fastrand::Rng;
use polyrail::{Comm, ErrorKind, RegionKey, Request, Result};

use crate::case::{Case, case};
use crate::process::resident_bytes;
use crate::start::Start;
use crate::support::{assert_pattern, finish, pattern, ring, share_key};

pub(crate) fn cases() -> Vec<Case> {
    vec![case!(starting mixed_traffic)]
}

const LONGEST: usize = 2 << 20;
const TAGS: u64 = 4;
/// What allocators and rails may take late without it counting as growth.
const SLACK: usize = 8 << 20;

/// Rings and tables take their pages as they are first used, which is no growth.
const WARM_UP_ROUNDS: u64 = 30;

/// A message that both of its ends derive from the round's number.
struct Planned {
    seed: usize,
    len: usize,
    tag: u64,
    priority: i32,
}

/// Mostly short, and now and then as long as can be.
fn random_len(random: &mut Rng) -> usize {
    let longest = if random.u8(..10) == 0 { LONGEST } else { 4096 };
    let shift = random.u32(..10);
    random.usize(..=longest >> shift)
}

fn plan(round: u64, from: usize, to: usize) -> Vec<Planned> {
    let mut random = Rng::with_seed(round << 24 ^ (from as u64) << 12 ^ to as u64);
    let count = random.usize(..60);
    let mut message = |_| Planned {
        seed: random.usize(..),
        len: random_len(&mut random),
        tag: random.u64(..TAGS),
        priority: random.i32(-1..=1),
    };
    (0..count).map(&mut message).collect()
}

fn mixed_traffic(start: &Start) -> Result<()> {
    let (job, duration) = (start.job()?, start.soak);
    let world = job.world();
    let (next, previous) = ring(&world);
    let region = world.expose(vec![0u64; 1 + LONGEST / 8])?;
    let key = share_key(&world, previous, next, region.key())?;
    let (began, mut most_early, mut least_late) = (Instant::now(), 0, usize::MAX);
    let mut rounds = 0;
    loop {
        run_round(&world, &key, rounds)?;
        rounds += 1;
        let elapsed = began.elapsed();
        if elapsed < duration / 2 || rounds <= WARM_UP_ROUNDS {
            most_early = most_early.max(resident_bytes());
        } else if elapsed > duration / 4 * 3 {
            least_late = least_late.min(resident_bytes());
        }
        if is_over(&world, elapsed > duration && rounds > 1)? {
            break;
        }
    }
    let compared = least_late != usize::MAX;
    if world.rank() == 0 && !duration.is_zero() {
        let memory = if compared {
            format!("rank 0 held at most {} KiB early, and at least {} KiB late", most_early >> 10, least_late >> 10)
        } else {
            "too few to tell whether memory is flat".into()
        };
        println!("{rounds} rounds; {memory}");
    }
    let grew = compared && least_late > most_early + SLACK;
    assert!(!grew, "memory grew from {most_early} bytes in the first half to {least_late} in the last quarter");
    job.shutdown()
}

/// Rank 0's clock decides for all.
fn is_over(world: &Comm, mine: bool) -> Result<bool> {
    world.barrier()?;
    if world.rank() == 0 {
        (1..world.size()).try_for_each(|rank| world.to(rank).tag(TAGS).send_value(u8::from(mine))).map(|()| mine)
    } else {
        Ok(world.from(0).tag(TAGS).recv_value::<u8>()?.0 == 1)
    }
}

fn run_round(world: &Comm, key: &RegionKey, round: u64) -> Result<()> {
    let (me, mut random) = (world.rank(), Rng::with_seed(round ^ (world.rank() as u64) << 48));
    let mut sent = Vec::new();
    for to in 0..world.size() {
        for Planned { seed, len, tag, priority } in plan(round, me, to) {
            let destination = world.to(to).tag(tag).priority(priority);
            let destination = if random.u8(..8) == 0 { destination.synchronous() } else { destination };
            let request = destination.start(pattern(seed, len));
            if random.bool() { sent.push(request) } else { drop(request) }
        }
    }
    let (seed, len) = (random.usize(..), random_len(&mut random));
    let put = world.put(key, 8, pattern(seed, len));

    let mut posted = Vec::new();
    for from in 0..world.size() {
        for message in plan(round, from, me) {
            posted.push((receive(world, from, &message, &mut random)?, message));
        }
    }
    random.shuffle(&mut posted);
    for (request, Planned { seed, len, .. }) in posted {
        assert_pattern(&request.wait()?.0, seed, len);
    }

    put.wait()?;
    assert_pattern(&world.get(key, 8, vec![0; len]).wait()?.0, seed, len);
    assert_eq!(world.fetch_add(key, 0, 1)?, round);
    finish(sent)
}

/// Starts to receive the message in one of several ways, some after a false start.
fn receive(world: &Comm, from: usize, message: &Planned, random: &mut Rng) -> Result<Request<Vec<u8>>> {
    let (source, buffer) = (world.from(from).tag(message.tag), || vec![0u8; message.len]);
    match random.u8(..8) {
        0 => return Ok(source.start_vec()),
        1 => return Ok(source.claim()?.start(buffer())),
        2 => drop(source.start(buffer())),
        3 => {
            let mut never = world.from(from).tag(TAGS + 1).start(buffer());
            never.cancel();
            assert!(never.wait().is_err_and(|failure| *failure.error().kind() == ErrorKind::Cancelled));
        }
        _ => {}
    }
    Ok(source.start(buffer()))
}
