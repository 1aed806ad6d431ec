//! Registering, and the shapes of data.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use polyrail::buffer::Serde;
use polyrail::data::{Flow, Read, Tile, Write};
use polyrail::{Comm, ErrorKind, Result};

use super::{MEDIUM, Text, everywhere, last, number, patterned};
use crate::case::{Case, case};
use crate::support::{LARGE, assert_fails, assert_pattern};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(vectors_of_every_size_travel),
        case!(packed_values_change_size),
        case!(tiles_are_computed_in_place),
        case!(adopted_storage_comes_back).ranks(2),
        case!(copies_come_from_the_allocator_on_arrival).ranks(2),
        case!(bad_registrations_lose_nothing).once(),
        case!(a_tag_is_free_once_its_handle_is_dropped).ranks(2),
        case!(tag_ranges_agree_and_are_reused).once(),
    ]
}

fn vectors_of_every_size_travel(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    for (len, tag) in [0, 1, 248, 249, MEDIUM, LARGE].into_iter().zip(0..) {
        let bytes = patterned(&flow, tag, last(world), len)?;
        bytes.fetch(0).wait()?;
        if world.rank() == 0 {
            assert_pattern(&bytes.read()?, tag as usize, len);
        }
    }
    flow.wait_all()
}

fn packed_values_change_size(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let text = flow.packed::<Text>().register(1, 0)?;
    let lengths = flow.packed::<Serde<Vec<usize>>>().register(2, last(world))?;
    for len in [5, 40_000, 0, 300] {
        flow.task(Write(&text)).on(len % world.size()).run(move |text| text.0 = vec![b'x'; len])?;
        flow.task((Read(&text), Write(&lengths))).run(|(text, lengths)| lengths.0.push(text.0.len()))?;
    }
    lengths.fetch_all();
    text.fetch_all();
    assert_eq!((&lengths.read()?.0[..], &text.read()?.0[..]), (&[5, 40_000, 0, 300][..], &[b'x'; 300][..]));
    flow.wait_all()
}

/// Rank 0 owns the tiles of one array, small and large. Others compute on them, and the results land in that array.
fn tiles_are_computed_in_place(world: &Comm) -> Result<()> {
    const SIDE: usize = 43;
    let flow = Flow::new(world);
    let whole = Tile::new((0..SIDE * SIDE).collect::<Vec<_>>(), SIDE)?;
    let mut handles = Vec::new();
    for (index, tile) in whole.split(40, 38).into_iter().flatten().enumerate() {
        let shape = flow.tile(tile.shape().0, tile.shape().1);
        let tag = index as u64;
        let handle = if world.rank() == 0 { shape.adopt(tag, 0, Box::new(tile))? } else { shape.register(tag, 0)? };
        flow.task(Write(&handle)).on((index + 1) % world.size()).run(|tile| {
            (0..tile.shape().0).for_each(|row| tile[row].iter_mut().for_each(|element| *element *= 3));
        })?;
        handles.push(handle);
    }
    flow.wait_all()?;
    let mut last_tile = None;
    for handle in handles {
        last_tile = handle.unregister()?.and_then(|storage| storage.into_adopted::<Box<Tile<usize>>>().ok());
    }
    let array = last_tile.and_then(|tile| tile.into_storage::<Vec<usize>>().ok());
    assert_eq!(array, (world.rank() == 0).then(|| (0..SIDE * SIDE).map(|element| element * 3).collect()));
    Ok(())
}

/// Unregistering waits for the receive, which lands in the very storage that was adopted.
fn adopted_storage_comes_back(world: &Comm) -> Result<()> {
    let (flow, storage) = (Flow::new(world), vec![world.rank() as u32; MEDIUM]);
    let address = storage.as_ptr();
    let handle = flow.vector(MEDIUM).adopt(1, 1, storage)?;
    handle.fetch_all();
    handle.flush();
    let storage: Vec<u32> = handle.unregister()?.expect("it was adopted").into_adopted().expect("it was a vector");
    assert_eq!((storage.as_ptr(), storage), (address, vec![1; MEDIUM]));
    flow.wait_all()
}

fn copies_come_from_the_allocator_on_arrival(world: &Comm) -> Result<()> {
    let (allocations, engine) = (Arc::new(AtomicUsize::new(0)), world.engine().clone());
    let counter = Arc::clone(&allocations);
    let flow = Flow::new(world).allocator(move |layout| {
        counter.fetch_add(1, Relaxed);
        engine.allocate::<u8>(layout.size())
    });
    let bytes = patterned(&flow, 1, 0, MEDIUM)?;
    let held = (world.rank() == 0).then(|| bytes.write()).transpose()?;
    let fetched = bytes.fetch(1);
    world.barrier()?;
    assert_eq!(allocations.load(Relaxed), usize::from(world.rank() == 0));
    world.barrier()?;
    drop(held);
    fetched.wait()?;
    assert_eq!(allocations.load(Relaxed), usize::from(world.rank() < 2));
    if world.rank() == 1 {
        assert_pattern(&bytes.read()?, 1, MEDIUM);
    }
    flow.wait_all()
}

fn bad_registrations_lose_nothing(world: &Comm) -> Result<()> {
    let (flow, me) = (Flow::new(world), world.rank());
    let (shape, first) = (flow.vector::<u8>(3), number(&flow, 7, me, 70)?);
    assert!(assert_fails!(shape.register(7, 0), ErrorKind::InvalidInput(_)).to_string().contains("tag 7"));
    assert_fails!(Flow::new(world).value::<u8>().register(7, 0), ErrorKind::InvalidInput(_));
    assert_fails!(shape.register(8, world.size()), ErrorKind::BadRank { .. });
    assert_fails!(flow.vector::<u64>(usize::MAX).register(8, me), ErrorKind::OutOfMemory { .. });
    for (tag, storage) in [(7, vec![1, 2, 3]), (8, vec![1, 2])] {
        let failure = shape.adopt(tag, 0, storage.clone()).expect_err("the tag is taken, or the length is wrong");
        assert_eq!(failure.into_buffer(), Some(storage));
    }
    assert_fails!(flow.tile(2, 3).adopt(8, 0, Box::new(Tile::new(vec![0u8; 6], 2)?)), ErrorKind::InvalidInput(_));
    let stingy = Flow::new(world).allocator(|_| Ok(vec![0u8; 1]));
    assert_fails!(stingy.vector::<u8>(2).register(8, me), ErrorKind::InvalidInput(_));
    assert_eq!(*first.read()?, 70);
    Ok(())
}

/// The first handle's send is still waiting when the second, of another type, is sent under its tag.
fn a_tag_is_free_once_its_handle_is_dropped(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (first, sum) = (patterned(&flow, 1, 0, MEDIUM)?, number(&flow, 2, 1, 0)?);
    let writing = flow.task(Write(&first)).start()?;
    flow.task((Read(&first), Write(&sum))).run(|(first, sum)| *sum += u64::from(first[9]))?;
    drop(first);
    let second = number(&flow, 1, 0, 100)?;
    flow.task((Read(&second), Write(&sum))).run(|(second, sum)| *sum += second)?;
    writing.into_iter().for_each(|writing| writing.run(|first| first.fill(5)));
    assert_eq!(everywhere(&sum)?, 105);
    flow.wait_all()
}

fn tag_ranges_agree_and_are_reused(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let (first, second) = (flow.allocate_tags(10)?, flow.allocate_tags(1 << 40)?);
    assert!(first.end - first.start == 10 && first.end <= second.start && flow.allocate_tags(0)?.is_empty());
    assert_fails!(flow.allocate_tags(u64::MAX), ErrorKind::InvalidInput(_));
    assert_fails!(flow.free_tags(first.start..first.end - 1), ErrorKind::InvalidInput(_));
    flow.free_tags(first.clone())?;
    assert_fails!(flow.free_tags(first.clone()), ErrorKind::InvalidInput(_));
    assert_eq!(flow.allocate_tags(10)?, first);
    for tag in [second.end - 1, u64::MAX] {
        assert_eq!(everywhere(&number(&flow, tag, 0, tag)?)?, tag);
    }
    flow.free_tags(first).and(flow.free_tags(second))
}
