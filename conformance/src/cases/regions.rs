//! Remote access reaches only exposed regions, within their bounds, rights and lifetime.

use polyrail::bytemuck::cast;
use polyrail::{Comm, ErrorKind, ExposeOptions, RegionKey, Registration, Result, wait_all};

use crate::case::{Case, case};
use crate::support::{LARGE, SMALL, assert_fails, assert_pattern, pattern, ring, share_key};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(out_of_bounds),
        case!(read_only),
        case!(misaligned_atomic),
        case!(forged_key),
        case!(closed),
        case!(close_waits_for_transfers),
        case!(reused_address_never_gives_old_data),
        case!(finished_put_is_visible).ranks(2).once(),
    ]
}

fn assert_get_denied(world: &Comm, key: &RegionKey, offset: usize, len: usize) {
    let failure = world.get(key, offset, pattern(9, len).to_vec()).wait().map(drop).expect_err("the get is refused");
    assert!(matches!(failure.error().kind(), ErrorKind::Denied(_)), "a get was refused with: {failure}");
    assert_pattern(&failure.into_buffer().unwrap_or_default(), 9, len);
}

fn assert_writes_denied(world: &Comm, key: &RegionKey, offset: usize, len: usize) {
    assert_fails!(world.put_from(key, offset, pattern(9, len)), ErrorKind::Denied(_));
    assert_fails!(world.fetch_add(key, offset.max(offset.wrapping_add(len - 8)), 1), ErrorKind::Denied(_));
}

fn assert_all_denied(world: &Comm, key: &RegionKey, offset: usize, len: usize) {
    assert_get_denied(world, key, offset, len);
    assert_writes_denied(world, key, offset, len);
}

/// Runs `trial` with the key of the next rank's region of `LARGE` bytes, which must stay as it was.
fn untouched_by(world: &Comm, trial: impl FnOnce(RegionKey) -> Result<()>) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose(pattern(1, LARGE).to_vec())?;
    trial(share_key(world, previous, next, region.key())?)?;
    world.barrier()?;
    assert_pattern(&region.close().wait()?.0, 1, LARGE);
    Ok(())
}

fn out_of_bounds(world: &Comm) -> Result<()> {
    untouched_by(world, |key| {
        // Before the first access that succeeds, and after it.
        for _ in 0..2 {
            for (offset, len) in [(LARGE - 7, 8), (1, LARGE), (0, LARGE + 1), (LARGE + 1, 8), (usize::MAX - 3, SMALL)] {
                assert_all_denied(world, &key, offset, len);
            }
            world.get_into(&key, LARGE - 1, &mut [0u8])?;
        }
        Ok(())
    })
}

fn read_only(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose_read_only(pattern(1, LARGE).to_vec(), ExposeOptions::new())?;
    let key = share_key(world, previous, next, region.key())?;
    for len in [8, LARGE - 1] {
        assert_writes_denied(world, &key, 0, len);
        assert_pattern(&world.get(&key, 0, vec![0; len]).wait()?.0, 1, len);
    }
    assert_fails!(region.write(0, &[0u8]), ErrorKind::Denied(_));
    world.barrier()?;
    assert_pattern(&region.close().wait()?.0, 1, LARGE);
    Ok(())
}

fn misaligned_atomic(world: &Comm) -> Result<()> {
    untouched_by(world, |key| {
        assert_fails!(world.fetch_add(&key, 3, 1), ErrorKind::Denied(_));
        assert_fails!(world.compare_swap(&key, 4, 0, 1), ErrorKind::Denied(_));
        Ok(())
    })
}

fn forged_key(world: &Comm) -> Result<()> {
    untouched_by(world, |key| {
        world.get_into(&key, 0, &mut [0u8])?;
        let [owner, secret, len]: [u64; 3] = cast(key);
        for len in [8, LARGE] {
            assert_all_denied(world, &cast([owner, secret ^ 1, LARGE as u64]), 0, len);
            assert_all_denied(world, &cast([0u64; 3]), 0, len);
        }
        assert_all_denied(world, &cast([owner, secret, 2 * len]), LARGE, LARGE);
        let nowhere = cast([world.size() as u64, secret, len]);
        assert_fails!(world.put_from(&nowhere, 0, &[0u8]), ErrorKind::Denied(_) | ErrorKind::BadRank { .. });
        Ok(())
    })
}

fn closed(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for used_before in [false, true] {
        let region = world.expose(pattern(1, LARGE).to_vec())?;
        let key = share_key(world, previous, next, region.key())?;
        if used_before {
            assert_pattern(&world.get(&key, 0, vec![0; LARGE]).wait()?.0, 1, LARGE);
        }
        world.barrier()?;
        // The old key must not reach the same memory under a new one.
        let successor = world.expose(region.close().wait()?.0)?;
        world.barrier()?;
        assert_all_denied(world, &key, 0, 8);
        assert_all_denied(world, &key, 0, LARGE);
        world.barrier()?;
        assert_pattern(&successor.close().wait()?.0, 1, LARGE);
    }
    Ok(())
}

/// Puts race the close. Each has landed whole when the buffer comes back, or is refused and has touched nothing.
fn close_waits_for_transfers(world: &Comm) -> Result<()> {
    const PUTS: usize = 6;
    const LEN: usize = LARGE / 4;
    let (next, previous) = ring(world);
    for started_before in 0..3 {
        let region = world.expose(vec![0u8; PUTS * LEN])?;
        let key = share_key(world, previous, next, region.key())?;
        let put = |index: usize| world.put(&key, index * LEN, pattern(index, LEN));
        let mut puts: Vec<_> = (0..started_before * 2).map(put).collect();
        world.barrier()?;
        let closing = region.close();
        puts.extend((puts.len()..PUTS).map(put));
        let (buffer, mut theirs) = (closing.wait()?.0, [0u8; PUTS]);
        let at_close = buffer.clone();
        let landed: Vec<u8> = wait_all(puts).iter().map(|put| put.is_ok().into()).collect();
        world.send_recv(world.to(next), landed, world.from(previous), &mut theirs)?;
        assert!(buffer == at_close, "a put landed after the buffer had come back");
        for (index, piece) in buffer.chunks(LEN).enumerate() {
            let expected = if theirs[index] == 1 { pattern(index, LEN) } else { &vec![0; LEN] };
            assert!(piece == expected, "the region does not agree with the outcome of put {index}");
        }
    }
    Ok(())
}

/// Blocks this large go back to the system when they are freed, and the next ones are mapped at the same addresses.
fn reused_address_never_gives_old_data(world: &Comm) -> Result<()> {
    const MAPPED: usize = 40 << 20;
    const LEN: usize = 100_000;
    let (next, previous) = ring(world);
    let fresh = |seed: usize| {
        let mut buffer = vec![0u8; MAPPED];
        buffer.truncate(LEN);
        buffer.copy_from_slice(pattern(seed, LEN));
        buffer
    };
    let kinds = [Registration::Eager, Registration::OnFirstUse, Registration::PerTransfer];
    for (seed, registration) in kinds.into_iter().flat_map(|kind| [kind; 2]).enumerate() {
        let options = ExposeOptions::new().registration(registration);
        let mut pooled = world.engine().allocate::<u8>(2 << 20)?;
        pooled[..LEN].copy_from_slice(pattern(seed, LEN));
        let (pooled, mapped) = (world.expose_with(pooled, options)?, world.expose_with(fresh(seed), options)?);
        for key in [pooled.key(), mapped.key()] {
            let key = share_key(world, previous, next, key)?;
            assert_pattern(&world.get(&key, 0, fresh(99)).wait()?.0, seed, LEN);
            world.put_from(&key, 0, fresh(seed + 50))?;
        }
        world.barrier()?;
        assert_pattern(&pooled.close().wait()?.0[..LEN], seed + 50, LEN);
        let (sent, mut received) = (mapped.close().wait()?.0, fresh(99));
        world.send_recv(world.to(next), sent, world.from(previous), &mut received)?;
        assert_pattern(&received, seed + 50, LEN);
    }
    Ok(())
}

/// The store-buffering test: each of two ranks puts a flag and then gets the other's, so one of them must see it.
fn finished_put_is_visible(world: &Comm) -> Result<()> {
    const FLAG_DISTANCE: usize = 256;
    // Only ranks that share memory access a region without its owner.
    let round_count = if world.engine().transport().contains("shm") { 5000 } else { 20 };
    let region = world.expose(world.engine().allocate::<u8>(2 * FLAG_DISTANCE)?)?;
    let key = world.broadcast_value(2 % world.size(), region.key())?;
    if let Some(pair) = world.subset(&[0, 1])? {
        let mut saw_flag = Vec::new();
        for round in 1..=round_count {
            let mut flag = [0u64];
            pair.barrier()?;
            world.put_from(&key, pair.rank() * FLAG_DISTANCE, &[round])?;
            world.get_into(&key, (1 - pair.rank()) * FLAG_DISTANCE, &mut flag)?;
            saw_flag.push(u8::from(flag == [round]));
        }
        pair.all_reduce_in_place(&mut saw_flag, polyrail::reduction::Max)?;
        assert_eq!(saw_flag.iter().filter(|&&saw| saw == 0).count(), 0, "neither rank saw the other's finished put");
    }
    world.barrier()
}
