//! Lengths on both sides of every protocol threshold, and beyond 32 bits.

use polyrail::buffer::Segments;
use polyrail::settings::Progress;
use polyrail::{Comm, Result};

use crate::case::{Case, case};
use crate::support::{LONGEST, assert_pattern, finish, pattern, ring, share_key};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(receive_posted_first),
        case!(message_arrives_first),
        case!(scattered_at_both_ends),
        case!(put_and_get),
        case!(every_length_of_a_frame).once(),
        case!(own_eager_limit).config(|config| config.eager_limit(Some(300.into()))).once(),
        case!(message_get_and_put_over_4_gib).ranks(2).slow().when(|mode| mode.progress == Progress::Automatic),
    ]
}

/// One below, at and above each threshold up to `longest`, with and without a message's header.
fn thresholds(longest: usize) -> Vec<usize> {
    const HEADER: usize = 16;
    /// The payload of an offer, that of a one-frame get or put, and the frame of the mpi rail.
    const IRREGULAR: [usize; 3] = [24, 896, 4000];
    let limits = (0..=longest.ilog2()).map(|power| 1usize << power).chain(IRREGULAR);
    // Only frames have a header, and no rail's are larger.
    let payloads = limits.flat_map(|limit| [limit, if limit <= 256 << 10 { limit.saturating_sub(HEADER) } else { 0 }]);
    let mut lens: Vec<_> = payloads.flat_map(|len| len.saturating_sub(1)..=len + 1).collect();
    lens.sort_unstable();
    lens.dedup();
    lens
}

/// Only two ranks take part, since more would only repeat the copying.
fn partner(world: &Comm) -> Option<usize> {
    (world.rank() < 2).then(|| (world.rank() + 1) % world.size().min(2))
}

fn receive_posted_first(world: &Comm) -> Result<()> {
    let Some(other) = partner(world) else { return Ok(()) };
    let mut buffer = vec![0u8; LONGEST];
    for len in thresholds(LONGEST) {
        buffer[len] = 0xEE;
        world.scope(|scope| {
            scope.from(other).tag(1).start(&mut buffer[..len]);
            world.send_recv(world.to(other).tag(2), &[0u8], world.from(other).tag(2), &mut [0u8])?;
            world.to(other).tag(1).send(pattern(len, len))
        })?;
        assert_pattern(&buffer[..len], len, len);
        assert_eq!(buffer[len], 0xEE, "a message of {len} bytes overran its buffer");
    }
    Ok(())
}

fn message_arrives_first(world: &Comm) -> Result<()> {
    let Some(other) = partner(world) else { return Ok(()) };
    let (mut buffer, lens) = (vec![0u8; LONGEST], thresholds(LONGEST));
    let sent: Vec<_> = lens.iter().map(|&len| world.to(other).start(pattern(len, len))).collect();
    for len in lens {
        assert_eq!(world.from(other).probe()?.len, len);
        // At every alignment.
        let into = &mut buffer[len % 16..][..len];
        world.from(other).recv_into(&mut *into)?;
        assert_pattern(into, len, len);
    }
    finish(sent)
}

fn scattered_at_both_ends(world: &Comm) -> Result<()> {
    let Some(other) = partner(world) else { return Ok(()) };
    let mut buffer = vec![0u8; LONGEST];
    for len in thresholds(512 << 10) {
        let from: Segments<_> = pattern(len, len).chunks(len / 3 + 1).collect();
        let into: Segments<_> = buffer[..len].chunks_mut(len / 5 + 1).collect();
        world.send_recv(world.to(other), from, world.from(other), into)?;
        assert_pattern(&buffer[..len], len, len);
    }
    Ok(())
}

fn put_and_get(world: &Comm) -> Result<()> {
    let Some(other) = partner(world) else { return Ok(()) };
    let region = world.expose(vec![0u8; LONGEST])?;
    let key = share_key(world, other, other, region.key())?;
    let mut buffer = vec![0u8; LONGEST];
    for len in thresholds(LONGEST) {
        world.put_from(&key, len % 16, pattern(len, len))?;
        world.get_into(&key, len % 16, &mut buffer[..len])?;
        assert_pattern(&buffer[..len], len, len);
    }
    world.send_recv(world.to(other), &[0u8], world.from(other), &mut [0u8])?;
    let last = thresholds(LONGEST).pop().unwrap_or(0);
    assert_pattern(&region.close().wait()?.0[last % 16..][..last], last, last);
    Ok(())
}

fn exchange_lengths(world: &Comm, lens: std::ops::Range<usize>) -> Result<()> {
    let (next, previous) = ring(world);
    let sent: Vec<_> = lens.clone().map(|len| world.to(next).start(pattern(len, len))).collect();
    for len in lens {
        assert_pattern(&world.from(previous).recv()?.0, len, len);
    }
    finish(sent)
}

/// A transport's own thresholds may lie anywhere.
fn every_length_of_a_frame(world: &Comm) -> Result<()> {
    exchange_lengths(world, 0..4200)
}

fn own_eager_limit(world: &Comm) -> Result<()> {
    exchange_lengths(world, 280..320)
}

fn message_get_and_put_over_4_gib(world: &Comm) -> Result<()> {
    const LEN: usize = (4 << 30) + 12_345;
    /// No power of two, so that an offset which loses its high bits lands on other bytes.
    const BLOCK: usize = 1_000_003;
    let check = |buffer: &[u8]| {
        buffer.chunks(BLOCK).enumerate().for_each(|(index, block)| assert_pattern(block, index, block.len()));
    };
    let spoil = |buffer: &mut [u8]| buffer.iter_mut().step_by(509).for_each(|byte| *byte = !*byte);
    let Some(other) = partner(world) else { return Ok(()) };
    let mut buffer = vec![0u8; LEN];
    if world.rank() == 0 {
        let blocks = buffer.chunks_mut(BLOCK).enumerate();
        blocks.for_each(|(index, block)| block.copy_from_slice(pattern(index, block.len())));
        world.to(other).send(&buffer)?;
        // Once for the get, and once for the put.
        for _ in 0..2 {
            let region = world.expose(buffer)?;
            world.to(other).send_value(region.key())?;
            world.from(other).recv::<u8>()?;
            buffer = region.close().wait()?.0;
            check(&buffer);
            spoil(&mut buffer);
        }
        return Ok(());
    }
    assert_eq!(world.from(other).recv_into(&mut buffer)?.len, LEN);
    check(&buffer);
    spoil(&mut buffer);
    let (key, mut tail) = (world.from(other).recv_value()?.0, [0u8; 2000]);
    world.get_into(&key, 0, &mut buffer)?;
    check(&buffer);
    world.get_into(&key, LEN - tail.len(), &mut tail)?;
    assert!(buffer.ends_with(&tail), "a get from an offset over 4 GiB gave other bytes");
    world.to(other).send(&[0u8])?;
    world.put_from(&world.from(other).recv_value()?.0, 0, &buffer)?;
    world.to(other).send(&[0u8])
}
