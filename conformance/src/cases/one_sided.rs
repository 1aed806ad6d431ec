//! Get, put and atomics.

use std::sync::Arc;

use polyrail::buffer::{Part, Segments};
use polyrail::{Comm, ExposeOptions, RegionKey, Result, wait_all};

use crate::case::{Case, case};
use crate::support::{LARGE, SIZES, THREADS, assert_pattern, finish, on_threads, pattern, ring, share_key};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(get_reads_a_range),
        case!(finished_put_is_visible_and_touches_only_its_range),
        case!(own_region),
        case!(key_works_for_whoever_holds_it),
        case!(pool_at_either_end),
        case!(scattered_local_memory),
        case!(nothing_at_all),
        case!(target_learns_of_completion),
        case!(crossing_get_and_put_keep_their_payloads),
        case!(live_tag_is_never_reused)
            .config(|config| config.direct(false).mpi_tags(8usize))
            .once()
            .skip_if(|world| world.engine().transport() != "mpi", "it is for the mpi rail"),
        case!(fetch_add_is_atomic),
        case!(compare_swap_makes_a_lock),
        case!(owner_that_spins_on_its_own_word_serves_the_others),
    ]
}

fn get_reads_a_range(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let shared: Arc<[u8]> = pattern(world.rank(), LARGE + 7).into();
    let region = world.expose_read_only(shared, ExposeOptions::new())?;
    let key = share_key(world, previous, next, region.key())?;
    assert_eq!((key.owner(), key.size()), (next, LARGE + 7));
    for len in SIZES {
        let offset = key.size() - len;
        let (bytes, status) = pollster::block_on(world.get(&key, offset, vec![0u8; len]))?;
        assert!(bytes == pattern(next, key.size())[offset..], "the last {len} bytes came wrong");
        assert_eq!((status.source, status.len), (next, len));
    }
    world.barrier()
}

fn finished_put_is_visible_and_touches_only_its_range(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let region = world.expose(vec![0xEEu8; len + 10])?;
        let key = share_key(world, previous, next, region.key())?;
        world.put(&key, 3, pattern(world.rank(), len)).wait()?;
        world.send_recv(world.to(next), &[0u8], world.from(previous), &mut [0u8])?;
        let mut copy = vec![0u8; len + 10];
        region.read(0, &mut copy)?;
        assert_pattern(&copy[3..][..len], previous, len);
        assert_eq!([&copy[..3], &copy[3 + len..]].concat(), [0xEE; 10]);
    }
    Ok(())
}

fn own_region(world: &Comm) -> Result<()> {
    let region = world.expose(vec![0u8; LARGE])?;
    for len in SIZES {
        region.write(0, pattern(1, len))?;
        assert_pattern(&world.get(&region.key(), 0, vec![0; len]).wait()?.0, 1, len);
        world.put_from(&region.key(), 0, pattern(2, len))?;
    }
    assert_pattern(&region.close().wait()?.0, 2, LARGE);
    Ok(())
}

/// Every key goes round the ring, so that most ranks have it from someone other than its owner.
fn key_works_for_whoever_holds_it(world: &Comm) -> Result<()> {
    const SHARE: usize = 5000;
    let (next, previous) = ring(world);
    let region = world.expose(vec![0u8; world.size() * SHARE])?;
    let mut key = region.key();
    for _ in 0..world.size() {
        key = share_key(world, next, previous, key)?;
        world.put_from(&key, world.rank() * SHARE, pattern(world.rank() + key.owner(), SHARE))?;
    }
    world.barrier()?;
    for (rank, share) in region.close().wait()?.0.chunks(SHARE).enumerate() {
        assert_pattern(share, rank + world.rank(), SHARE);
    }
    Ok(())
}

fn pool_at_either_end(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let pooled = world.expose(world.engine().allocate::<u8>(LARGE)?)?;
    let plain = world.expose(vec![0u8; LARGE])?;
    for key in [pooled.key(), plain.key()] {
        let key = share_key(world, previous, next, key)?;
        for len in SIZES {
            let mut local = world.engine().allocate::<u8>(len)?;
            world.put_from(&key, LARGE - len, pattern(len, len))?;
            world.get_into(&key, LARGE - len, &mut local)?;
            assert_pattern(&local, len, len);
            local.copy_from_slice(pattern(1, len));
            world.put_from(&key, 0, &local)?;
            assert_pattern(&world.get(&key, 0, vec![0; len]).wait()?.0, 1, len);
        }
    }
    world.barrier()
}

fn scattered_local_memory(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose(vec![0u8; LARGE])?;
    let key = share_key(world, previous, next, region.key())?;
    for (blocks, block) in [(4, 3), (7, 30_000)] {
        let source = pattern(block, blocks * block);
        world.put_from(&key, 1, source.chunks(block + 1).collect::<Segments<_>>())?;
        let into = Part::strided(vec![0u8; blocks * 2 * block], 0..block, blocks, 2 * block)?;
        let whole = world.get(&key, 1, into).wait()?.0.into_inner();
        assert!(whole.chunks(block).step_by(2).eq(source.chunks(block)), "{blocks} blocks of {block} came wrong");
    }
    world.barrier()
}

fn nothing_at_all(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose(Vec::<u8>::new())?;
    let key = share_key(world, previous, next, region.key())?;
    assert_eq!(world.put(&key, 0, Vec::<u8>::new()).wait()?.1.len, 0);
    assert_eq!(world.get(&key, 0, Vec::<u8>::new()).wait()?.1.len, 0);
    world.barrier()?;
    finish([region.close()])
}

fn target_learns_of_completion(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose_with(vec![0u8; LARGE + 1], ExposeOptions::new().notify())?;
    let key = share_key(world, previous, next, region.key())?;
    for len in SIZES {
        for wrote in [true, false] {
            let buffer = pattern(len, len).to_vec();
            let request = if wrote { world.put(&key, 1, buffer) } else { world.get(&key, 1, buffer) };
            drop(region.next_transfer());
            let (transferred, status) = region.next_transfer().wait()?;
            assert_eq!((transferred.range, transferred.wrote, status.source), (1..1 + len, wrote, previous));
            let mut landed = vec![0u8; len];
            region.read(1, &mut landed)?;
            assert_pattern(&landed, len, len);
            assert_pattern(&request.wait()?.0, len, len);
            world.barrier()?;
        }
    }
    assert!(!region.next_transfer().test(), "a transfer was noticed twice");
    Ok(())
}

/// Starts `count` gets from the next rank while it starts as many puts of the same length the other way.
fn cross(world: &Comm, count: usize, len: usize) -> Result<()> {
    let (next, previous) = ring(world);
    let source = world.expose(pattern(world.rank(), count * len).to_vec())?;
    let sink = world.expose(vec![0u8; count * len])?;
    let from: RegionKey = share_key(world, previous, next, source.key())?;
    let to = share_key(world, next, previous, sink.key())?;
    let pieces = pattern(100 + world.rank(), count * len).chunks(len).enumerate();
    let (gets, puts): (Vec<_>, Vec<_>) = pieces
        .map(|(index, piece)| (world.get(&from, index * len, vec![0u8; len]), world.put(&to, index * len, piece)))
        .unzip();
    let fetched = wait_all(gets).into_iter().map(|get| Ok(get?.0)).collect::<Result<Vec<_>>>()?;
    assert_pattern(&fetched.concat(), next, count * len);
    finish(puts)?;
    world.barrier()?;
    assert_pattern(&sink.close().wait()?.0, 100 + next, count * len);
    Ok(())
}

fn crossing_get_and_put_keep_their_payloads(world: &Comm) -> Result<()> {
    [(20, 64), (10, 5000), (2, LARGE / 2)].into_iter().try_for_each(|(count, len)| cross(world, count, len))
}

fn live_tag_is_never_reused(world: &Comm) -> Result<()> {
    cross(world, 100, 20_000)
}

/// The key of rank 0's region, on every rank.
fn key_of_rank_0(world: &Comm, own: RegionKey) -> Result<RegionKey> {
    if world.rank() > 0 {
        return Ok(world.from(0).recv_value()?.0);
    }
    (1..world.size()).try_for_each(|rank| world.to(rank).send_value(own)).map(|()| own)
}

/// Every old value is given out once, so they add up to a known sum.
fn fetch_add_is_atomic(world: &Comm) -> Result<()> {
    const EACH: usize = 25;
    let region = world.expose(vec![0u64, 0, u64::MAX])?;
    let key = key_of_rank_0(world, region.key())?;
    on_threads(|thread| {
        let add_one = |_| if world.rank() + thread == 0 { region.fetch_add(0, 1) } else { world.fetch_add(&key, 0, 1) };
        let mut sum = (0..EACH).map(add_one).sum::<Result<u64>>()?;
        for old in wait_all((0..EACH).map(|_| world.start_fetch_add(&key, 0, 1))) {
            sum += old?.0;
        }
        world.fetch_add(&key, 8, sum).map(drop)
    })?;
    world.fetch_add(&key, 16, 2)?;
    world.barrier()?;
    let (words, total) = (region.close().wait()?.0, (2 * EACH * THREADS * world.size()) as u64);
    if world.rank() == 0 {
        assert_eq!(words, [total, total * (total - 1) / 2, 2 * world.size() as u64 - 1]);
    }
    Ok(())
}

fn compare_swap_makes_a_lock(world: &Comm) -> Result<()> {
    const TURNS: u64 = 5;
    let region = world.expose(vec![0u64; 2])?;
    let (key, me) = (key_of_rank_0(world, region.key())?, world.rank() as u64 + 1);
    for _ in 0..TURNS {
        while world.compare_swap(&key, 0, 0, me)? != 0 {
            std::thread::yield_now();
        }
        let mut count = [0u64];
        world.get_into(&key, 8, &mut count)?;
        world.put_from(&key, 8, &[count[0] + 1])?;
        assert_eq!(world.start_compare_swap(&key, 0, me, 0).wait()?.0, me);
    }
    world.barrier()?;
    let words = region.close().wait()?.0;
    if world.rank() == 0 {
        assert_eq!(words, [0, TURNS * world.size() as u64]);
    }
    Ok(())
}

fn owner_that_spins_on_its_own_word_serves_the_others(world: &Comm) -> Result<()> {
    let region = world.expose(vec![0u64])?;
    let key = key_of_rank_0(world, region.key())?;
    world.fetch_add(&key, 0, 1)?;
    while world.rank() == 0 && world.fetch_add(&key, 0, 0)? < world.size() as u64 {
        std::thread::yield_now();
    }
    Ok(())
}
