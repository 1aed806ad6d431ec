//! The order in which messages match.

use polyrail::{Comm, Result};

use crate::case::{Case, case};
use crate::support::{LARGE, SIZES, assert_pattern, finish, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(same_tag_whatever_the_size),
        case!(same_tag_whatever_the_priority),
        case!(any_tag_at_equal_priority),
        case!(tags_match_out_of_order),
        case!(oldest_posted_receive_wins),
        case!(each_sender_keeps_its_order),
        case!(long_queues),
    ]
}

/// Mostly short and all different, with a large one now and then.
fn mixed_len(index: usize) -> usize {
    if index % 50 == 3 { LARGE / 3 } else { 8 + index * index % 3001 }
}

fn same_tag_whatever_the_size(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let sent: Vec<_> = (0..200).map(|index| world.to(next).tag(1).start(pattern(index, mixed_len(index)))).collect();
    for index in 0..200 {
        assert_pattern(&world.from(previous).tag(1).recv()?.0, index, mixed_len(index));
    }
    finish(sent)
}

fn same_tag_whatever_the_priority(world: &Comm) -> Result<()> {
    const PRIORITIES: [i32; 7] = [i32::MIN, -1, 0, 0, 5, i32::MAX, 2];
    let (next, previous) = ring(world);
    let to = |index: usize| world.to(next).tag(index as u64 % 3).priority(PRIORITIES[index % 7]);
    let sent: Vec<_> = (0..600).map(|index| to(index).start(pattern(index, mixed_len(index)))).collect();
    let mut expected = [0, 1, 2];
    for _ in 0..600 {
        let (bytes, status) = world.from(previous).recv()?;
        let index = &mut expected[status.tag as usize];
        assert_pattern(&bytes, *index, mixed_len(*index));
        *index += 3;
    }
    finish(sent)
}

fn any_tag_at_equal_priority(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let to = |index: usize| world.to(next).tag(1000 - index as u64).priority(4);
    let sent: Vec<_> = (0..300).map(|index| to(index).start(pattern(index, mixed_len(index)))).collect();
    for index in 0..300 {
        let (bytes, status) = world.from(previous).recv()?;
        assert_eq!(status.tag, 1000 - index as u64);
        assert_pattern(&bytes, index, mixed_len(index));
    }
    finish(sent)
}

fn tags_match_out_of_order(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let sent = SIZES.map(|len| world.to(next).tag(len as u64).start(pattern(len, len)));
    for len in SIZES.into_iter().rev() {
        assert_pattern(&world.from(previous).tag(len as u64).recv()?.0, len, len);
    }
    finish(sent)
}

fn oldest_posted_receive_wins(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let kinds = [world.from_any(), world.from(previous).tag(1), world.from_any().tag(1), world.from(previous)];
    let posted = [0, 1, 2, 3, 3, 1, 0, 2, 1, 3, 2, 0].map(|kind| kinds[kind].start(vec![usize::MAX]));
    world.barrier()?;
    (0..posted.len()).try_for_each(|index| world.to(next).tag(1).send_value(index))?;
    for (index, request) in posted.into_iter().enumerate() {
        assert_eq!(request.wait()?.0, [index]);
    }
    Ok(())
}

fn each_sender_keeps_its_order(world: &Comm) -> Result<()> {
    let sent: Vec<_> = (0..100).map(|index| world.to(0).start(pattern(index, mixed_len(index)))).collect();
    if world.rank() == 0 {
        let mut counts = vec![0; world.size()];
        for _ in 0..100 * world.size() {
            let (bytes, status) = world.from_any().recv()?;
            assert_pattern(&bytes, counts[status.source], mixed_len(counts[status.source]));
            counts[status.source] += 1;
        }
    }
    finish(sent)
}

/// Matches against the far end of each queue, with and without a wildcard.
fn long_queues(world: &Comm) -> Result<()> {
    const LENGTH: u64 = 2000;
    let (next, previous) = ring(world);
    let from = |tag: u64| if tag.is_multiple_of(2) { world.from(previous).tag(tag) } else { world.from_any().tag(tag) };
    let posted: Vec<_> = (0..LENGTH).map(|tag| from(tag).start(vec![0u64])).collect();
    let sent: Vec<_> = (0..2 * LENGTH).rev().map(|tag| world.to(next).tag(tag).start(vec![tag])).collect();
    for (tag, request) in (0..).zip(posted) {
        assert_eq!(request.wait()?.0, [tag]);
    }
    for tag in LENGTH..2 * LENGTH {
        assert_eq!(from(tag).recv_value::<u64>()?.0, tag);
    }
    finish(sent)
}
