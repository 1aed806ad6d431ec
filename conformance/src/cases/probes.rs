//! Looking at a message before receiving it.

use polyrail::{Comm, ErrorKind, Result};

use crate::case::{Case, case};
use crate::support::{LARGE, SIZES, SMALL, assert_fails, assert_pattern, finish, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(probe_leaves_the_message),
        case!(try_probe_makes_progress),
        case!(claim_hides_the_message),
        case!(claimed_message_returns_to_its_place),
    ]
}

fn probe_leaves_the_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let sent = SIZES.map(|len| world.to(next).tag(len as u64).start(pattern(len, len)));
    for len in SIZES {
        let status = world.from_any().probe()?;
        assert_eq!((status.source, status.tag, status.len), (previous, len as u64, len));
        assert_eq!(world.from(previous).tag(status.tag).try_probe()?, Some(status));
        assert_pattern(&world.from(previous).recv()?.0, len, len);
    }
    finish(sent)
}

fn try_probe_makes_progress(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    assert_eq!(world.from_any().try_probe()?, None);
    assert!(world.from_any().try_claim()?.is_none());
    world.barrier()?;
    let sent = world.to(next).start(pattern(1, SMALL));
    while world.from(previous).try_probe()?.is_none() {
        std::thread::yield_now();
    }
    assert_pattern(&world.from(previous).try_claim()?.expect("it has arrived").recv()?.0, 1, SMALL);
    finish([sent])
}

fn claim_hides_the_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let sent = [1, 2, 3].map(|seed| world.to(next).start(pattern(seed, len)));
        let (first, second) = (world.from_any().claim()?, world.from(previous).claim()?);
        assert_eq!((first.status().source, first.status().len), (previous, len));
        assert_pattern(&world.from(previous).recv()?.0, 3, len);
        assert_pattern(&second.start(vec![0u8; len]).wait()?.0, 2, len);
        assert_pattern(&first.recv()?.0, 1, len);
        finish(sent)?;
    }
    Ok(())
}

fn claimed_message_returns_to_its_place(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in [SMALL, LARGE] {
        let sent = [1, 2].map(|seed| world.to(next).start(pattern(seed, len)));
        // Dropped oldest first, so that putting each at the head would swap them.
        drop([world.from(previous).claim()?, world.from(previous).claim()?]);
        assert_fails!(world.from(previous).claim()?.recv_into(&mut [0u8]), ErrorKind::BufferTooSmall { .. });
        for seed in [1, 2] {
            assert_pattern(&world.from(previous).recv()?.0, seed, len);
        }
        finish(sent)?;
    }
    Ok(())
}
