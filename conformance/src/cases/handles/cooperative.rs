//! Sends of one value to several ranks merge into a tree.

use polyrail::data::{Flow, Read, Write};
use polyrail::{Comm, Config, Error, ErrorKind, Result};

use super::{MEDIUM, Text, last, patterned};
use crate::case::{Case, case};
use crate::start::Start;
use crate::support::{LARGE, assert_fails, assert_pattern, pattern};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(tasks_that_read_one_value_share_a_tree).ranks(3),
        case!(the_setting_switches_trees_off).ranks(3).once().config(|config| config.cooperative_sends(false)),
        case!(successive_values_and_plain_sends_keep_their_order).ranks(3),
        case!(a_late_relay_holds_nobody_up).ranks(3),
        case!(all_ranks_broadcast_at_once_in_any_order).ranks(3),
        case!(packed_values_and_tiles_take_the_tree).ranks(3),
        case!(routing_goes_ahead_of_the_value).ranks(3),
        case!(routing_overtakes_no_earlier_send).ranks(3).once(),
        case!(a_failure_after_the_routing_names_its_cause).ranks(3).once(),
        case!(early_routing_leaves_an_unordered_receive_unordered).ranks(3).once(),
        case!(starting a_dead_recipient_fails_only_its_own_send).ranks(4),
        case!(a_merged_send_completes_without_a_late_recipient).ranks(3).once().config(without_relay_memory),
        case!(a_plain_buffer_is_routed_before_it_is_ready).ranks(2),
    ]
}

/// The value is not ready until all its readers have been submitted. Returns how many trees the owner has made.
fn trees_for_readers(world: &Comm, len: usize) -> Result<u64> {
    let flow = Flow::new(world);
    let (bytes, before) = (flow.vector::<u8>(len).register(1, 0)?, flow.statistics().cooperative_sends);
    let writing = flow.task(Write(&bytes)).start()?;
    for rank in 0..world.size() {
        flow.task(Read(&bytes)).on(rank).priority(rank as i32).run(move |bytes| assert_pattern(bytes, 4, len))?;
    }
    writing.into_iter().for_each(|writing| writing.run(move |bytes| bytes.copy_from_slice(pattern(4, len))));
    flow.wait_all().map(|()| flow.statistics().cooperative_sends - before)
}

fn tasks_that_read_one_value_share_a_tree(world: &Comm) -> Result<()> {
    let trees = u64::from(is_root_of_trees(world));
    assert_eq!([trees_for_readers(world, 8)?, trees_for_readers(world, LARGE)?], [0, trees]);
    Ok(())
}

fn the_setting_switches_trees_off(world: &Comm) -> Result<()> {
    tasks_that_read_one_value_share_a_tree(world)
}

/// Rank 1 gets each value three times: twice as a candidate for the tree, and once synchronously.
fn successive_values_and_plain_sends_keep_their_order(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let bytes = flow.vector::<u8>(MEDIUM).register(1, 0)?;
    for round in 0..4 {
        if world.rank() == 0 {
            flow.acquire(Write(&bytes))?.run(move |bytes| bytes.copy_from_slice(pattern(round, MEDIUM)));
            (1..world.size()).chain([1]).try_for_each(|rank| bytes.to(rank).priority(round as i32).submit())?;
            bytes.to(1).synchronous().submit()?;
            continue;
        }
        for _ in 0..if world.rank() == 1 { 3 } else { 1 } {
            bytes.from(0).recv()?;
            assert_pattern(&bytes.read()?, round, MEDIUM);
        }
    }
    flow.wait_all()
}

/// Rank 1 is the most urgent, and so the first relay. It receives only when all the others have.
fn a_late_relay_holds_nobody_up(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let bytes = patterned(&flow, 1, 0, 100_000)?;
    if world.rank() == 0 {
        let _all_merge = bytes.write()?;
        (1..world.size()).try_for_each(|rank| bytes.to(rank).priority(i32::from(rank == 1)).submit())?;
    } else if world.rank() > 1 {
        bytes.from(0).recv()?;
    }
    world.barrier()?;
    (world.rank() == 1).then(|| bytes.from(0).recv()).transpose()?;
    assert_pattern(&bytes.read()?, 1, 100_000);
    flow.wait_all()
}

fn all_ranks_broadcast_at_once_in_any_order(world: &Comm) -> Result<()> {
    let (flow, size) = (Flow::new(world), world.size());
    let register = |index: usize| patterned(&flow, index as u64, index % size, MEDIUM);
    let values = (0..2 * size).map(register).collect::<Result<Vec<_>>>()?;
    for value in values.iter().filter(|value| value.owner() == world.rank()) {
        (0..size).filter(|&rank| rank != world.rank()).try_for_each(|rank| value.to(rank).submit())?;
    }
    for (index, value) in values.iter().enumerate().rev().filter(|(_, value)| value.owner() != world.rank()) {
        value.from(value.owner()).recv()?;
        assert_pattern(&value.read()?, index, MEDIUM);
    }
    flow.wait_all()
}

/// Each is broadcast, changed on a recipient, and broadcast again.
fn packed_values_and_tiles_take_the_tree(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let text = flow.packed::<Text>().register_with(1, 0, |text| text.0 = vec![b'a'; MEDIUM])?;
    let left_half = polyrail::data::Tile::new(vec![world.rank(); 40 * 40], 40)?.split(40, 20).remove(0).remove(0);
    let tile = flow.tile(40, 20).adopt(2, 1, Box::new(left_half))?;
    for round in 0..2 {
        text.fetch_all();
        tile.fetch_by_priority((0..world.size()).map(|rank| (rank, rank as i32)));
        assert_eq!((text.read()?.0.len(), tile.read()?[39][19]), (MEDIUM + round, 1 + round));
        flow.task((Write(&text), Write(&tile))).on(last(world)).run(|(text, tile)| {
            text.0.push(b'b');
            tile[39][19] += 1;
        })?;
    }
    flow.wait_all()
}

fn is_root_of_trees(world: &Comm) -> bool {
    world.rank() == 0 && world.engine().settings().cooperative_sends
}

/// The recipients allocate their copies while the value has not been written.
fn routing_goes_ahead_of_the_value(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let bytes = flow.vector::<u8>(LARGE).register(1, 0)?;
    let (writing, fetched) = (flow.task(Write(&bytes)).start()?, bytes.fetch_all());
    assert_eq!(bytes.announce(), is_root_of_trees(world));
    while world.rank() > 0 && world.engine().settings().cooperative_sends && flow.statistics().copy_bytes < LARGE {
        world.engine().progress(16);
        std::thread::yield_now();
    }
    world.barrier()?;
    writing.into_iter().for_each(|writing| writing.run(|bytes| bytes.copy_from_slice(pattern(2, LARGE))));
    fetched.wait()?;
    assert_pattern(&bytes.read()?, 2, LARGE);
    flow.wait_all()
}

/// Three values wait under one tag: two of one handle, and one of the handle that takes the tag over.
fn routing_overtakes_no_earlier_send(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let mut bytes = flow.vector::<u8>(MEDIUM).register(1, 0)?;
    let held = flow.task(Write(&bytes)).start()?;
    for round in 0..3 {
        if round == 2 {
            drop(bytes);
            bytes = flow.vector::<u8>(MEDIUM).register(1, 0)?;
        }
        flow.task(Write(&bytes)).run(move |bytes| bytes.copy_from_slice(pattern(round, MEDIUM)))?;
        for rank in 1..world.size() {
            flow.task(Read(&bytes)).on(rank).run(move |bytes| assert_pattern(bytes, round, MEDIUM))?;
        }
        assert!(round == 0 || !bytes.announce());
    }
    held.into_iter().for_each(|held| held.run(|_| {}));
    flow.wait_all()
}

fn a_failure_after_the_routing_names_its_cause(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let bytes = flow.vector::<u8>(MEDIUM).register(1, 0)?;
    let (writing, fetched) = (flow.task(Write(&bytes)).start()?, bytes.fetch_all());
    assert_eq!(bytes.announce(), is_root_of_trees(world));
    writing.into_iter().for_each(|writing| writing.try_run(|_| Err(Error::invalid("out of luck ".repeat(99)))));
    assert_fails!(fetched.wait(), ErrorKind::Poisoned(cause) if cause.contains("out of luck"));
    assert_eq!(flow.wait_all().is_err(), world.rank() == 0);
    Ok(())
}

/// Rank 1 still reads its old value after the routing has come, and the new one is made only after that.
fn early_routing_leaves_an_unordered_receive_unordered(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let bytes = flow.vector::<u8>(MEDIUM).register(1, world.rank().min(1))?;
    let writing = (world.rank() == 0).then(|| bytes.write()).transpose()?;
    if world.rank() == 0 {
        (1..world.size()).try_for_each(|rank| bytes.to(rank).submit())?;
        assert_eq!(bytes.announce(), is_root_of_trees(world));
        (1..world.size()).try_for_each(|rank| world.to(rank).send(&[0u8]))?;
    } else {
        bytes.from(0).unordered().submit()?;
        world.from(0).recv::<u8>()?;
        assert!(world.rank() > 1 || *bytes.read()? == [0; MEDIUM]);
    }
    world.barrier()?;
    writing.into_iter().for_each(|mut writing| writing.copy_from_slice(pattern(3, MEDIUM)));
    flow.wait_all()?;
    assert_pattern(&bytes.read()?, 3, MEDIUM);
    Ok(())
}

/// The dead rank is the most urgent recipient, and so would be the first relay.
fn a_dead_recipient_fails_only_its_own_send(start: &Start) -> Result<()> {
    let job = start.job()?;
    let (world, killed_rank) = (job.world(), last(&job.world()));
    // The failure is sure to be noticed only on an established connection.
    world.all_to_all(&vec![0u8; world.size()])?;
    if world.rank() == killed_rank {
        (0..killed_rank).try_for_each(|rank| world.from(rank).recv::<u8>().map(drop))?;
        job.abort("the test ends this rank");
        return Ok(());
    }
    world.to(killed_rank).send(&[0u8])?;
    assert_fails!(world.from(killed_rank).recv::<u8>(), ErrorKind::PeerFailed { .. });
    let flow = Flow::new(&world);
    for (len, is_announced) in [(8, false), (LARGE, false), (LARGE, true)] {
        let bytes = patterned(&flow, 1, 0, len)?;
        let guard = (world.rank() == 0).then(|| bytes.write()).transpose()?;
        let fetch = |rank: usize| (rank, bytes.fetch_by_priority([(rank, rank as i32)]));
        let fetches: Vec<_> = (1..world.size()).map(fetch).collect();
        if is_announced {
            bytes.announce();
        }
        drop(guard);
        for (rank, fetch) in fetches {
            if world.rank() == 0 && rank == killed_rank {
                let error = assert_fails!(fetch.wait(), ErrorKind::PeerFailed { rank, .. } if *rank == killed_rank);
                assert!(error.to_string().contains("handle with tag 1"), "{error}");
            } else {
                assert_eq!(fetch.wait()?, if [0, rank].contains(&world.rank()) { len } else { 0 });
            }
        }
        assert_pattern(&bytes.read()?, 1, len);
    }
    flow.wait_all()?;
    drop(flow);
    job.shutdown()
}

fn without_relay_memory(config: Config) -> Config {
    config.unexpected_limit(0)
}

/// Rank 2 posts its receive only after the send to rank 1 has completed, and cannot buffer the value until then.
fn a_merged_send_completes_without_a_late_recipient(world: &Comm) -> Result<()> {
    let flow = Flow::new(world);
    let bytes = patterned(&flow, 1, 0, LARGE)?;
    if world.rank() == 0 {
        let guard = bytes.write()?;
        let (mut prompt, _late) = (bytes.to(1).start(), bytes.to(2).start());
        drop(guard);
        assert!(prompt.wait_timeout(std::time::Duration::from_secs(20)), "the send to rank 1 waits for rank 2");
    } else if world.rank() == 1 {
        bytes.from(0).recv()?;
    }
    world.barrier()?;
    if world.rank() == 2 {
        bytes.from(0).recv()?;
        assert_pattern(&bytes.read()?, 1, LARGE);
    }
    flow.wait_all()
}

fn a_plain_buffer_is_routed_before_it_is_ready(world: &Comm) -> Result<()> {
    if world.rank() == 0 {
        let announced = world.to_many(1..world.size()).tag(1).announce(MEDIUM)?;
        (1..world.size()).try_for_each(|rank| world.from(rank).tag(2).recv::<u8>().map(drop))?;
        announced.start(std::sync::Arc::<[u8]>::from(pattern(1, MEDIUM))).wait()?;
    } else {
        assert_eq!(world.from(0).tag(1).probe()?.len, MEDIUM);
        world.to(0).tag(2).send(&[0u8])?;
        assert_pattern(&world.from(0).tag(1).recv::<u8>()?.0, 1, MEDIUM);
    }
    Ok(())
}
