//! Sending and receiving, and the errors of bad arguments.

use polyrail::{Comm, ErrorKind, Result, wait_all};

use crate::case::{Case, case};
use crate::support::{LARGE, MOMENT, SIZES, SMALL, assert_fails, assert_pattern, finish, pattern, ring};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(blocking_calls_borrow).ranks(2),
        case!(typed_values),
        case!(empty_message_has_a_status),
        case!(unknown_length),
        case!(short_message_leaves_the_rest_alone),
        case!(to_oneself),
        case!(all_to_all),
        case!(send_recv_in_a_ring),
        case!(none_neighbour_does_nothing),
        case!(untagged_send_uses_zero),
        case!(tags_have_64_bits),
        case!(any_source_names_the_sender),
        case!(synchronous_send_waits_for_its_receive),
        case!(small_buffer_leaves_the_message),
        case!(posted_small_buffer_leaves_the_message),
        case!(partial_element_leaves_the_message),
        case!(bad_rank),
        case!(barrier_waits_for_all),
    ]
}

fn blocking_calls_borrow(world: &Comm) -> Result<()> {
    for len in SIZES {
        let mut buffer = vec![0u8; len];
        if world.rank() == 0 {
            buffer.copy_from_slice(pattern(len, len));
            world.to(1).send(&buffer)?;
            buffer.fill(0);
            world.from(1).recv_into(&mut buffer)?;
            assert_pattern(&buffer, len, len);
        } else if world.rank() == 1 {
            world.from(0).recv_into(&mut buffer)?;
            world.to(0).send(&buffer)?;
        }
    }
    Ok(())
}

fn typed_values(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let sent = world.to(next).tag(7).start(vec![world.rank() as f64, 0.5]);
    let (values, status) = world.from(previous).tag(7).recv::<f64>()?;
    assert_eq!(values, [previous as f64, 0.5]);
    assert_eq!((status.source, status.tag, status.len, status.count::<f64>()), (previous, 7, 16, 2));
    assert_eq!(sent.wait()?.0, [world.rank() as f64, 0.5]);

    let value = world.from(previous).start(vec![0u128]);
    world.to(next).send_value(u128::MAX - 1)?;
    assert_eq!(value.wait()?.0, [u128::MAX - 1]);
    Ok(())
}

fn empty_message_has_a_status(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let sent = world.to(next).tag(3).start(Vec::<u32>::new());
    let status = world.from_any().recv_into(&mut [0u32; 0])?;
    assert_eq!((status.source, status.tag, status.len), (previous, 3, 0));
    assert_eq!(sent.wait()?.1.len, 0);
    Ok(())
}

fn unknown_length(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let early = SIZES.map(|_| world.from(previous).tag(1).start_vec::<u8>());
    world.barrier()?;
    let sent = [1, 2].map(|tag| SIZES.map(|len| world.to(next).tag(tag).start(pattern(world.rank(), len))));
    for (request, len) in early.into_iter().zip(SIZES) {
        assert_pattern(&request.wait()?.0, previous, len);
        assert_pattern(&world.from(previous).tag(2).recv()?.0, previous, len);
    }
    finish(sent.into_iter().flatten())
}

fn short_message_leaves_the_rest_alone(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let mut buffer = vec![0xEEu8; len + 50];
        let status = world.send_recv(world.to(next), pattern(1, len), world.from(previous), &mut buffer)?;
        assert_pattern(&buffer[..status.len], 1, len);
        assert_eq!(buffer[len..], [0xEE; 50]);
    }
    Ok(())
}

fn to_oneself(world: &Comm) -> Result<()> {
    let me = world.rank();
    for len in SIZES {
        let sent = world.to(me).start(pattern(1, len));
        assert_pattern(&world.from(me).recv()?.0, 1, len);
        sent.wait()?;
        let received = world.from_any().start(vec![0u8; len]);
        world.to(me).synchronous().send(pattern(2, len))?;
        assert_pattern(&received.wait()?.0, 2, len);
    }
    Ok(())
}

fn all_to_all(world: &Comm) -> Result<()> {
    let (me, size) = (world.rank(), world.size());
    for len in [SMALL, LARGE / 4] {
        let sent: Vec<_> = (0..size).map(|to| world.to(to).start(pattern(me * size + to, len))).collect();
        for (from, received) in wait_all((0..size).map(|from| world.from(from).start_vec())).into_iter().enumerate() {
            assert_pattern(&received?.0, from * size + me, len);
        }
        finish(sent)?;
    }
    Ok(())
}

fn send_recv_in_a_ring(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in SIZES {
        let mut buffer = vec![0u8; len];
        let to = world.to(next).tag(5).synchronous();
        let status = world.send_recv(to, pattern(world.rank(), len), world.from(previous), &mut buffer)?;
        assert_eq!((status.source, status.tag), (previous, 5));
        assert_pattern(&buffer, previous, len);
    }
    Ok(())
}

fn none_neighbour_does_nothing(world: &Comm) -> Result<()> {
    let mut buffer = [9u8];
    world.to(None).send(&[1u8])?;
    assert_eq!(world.from(None).recv_into(&mut buffer)?.len, 0);
    assert_eq!(world.send_recv(world.to(None), &[1u8], world.from(None), &mut buffer)?.len, 0);
    assert_eq!(buffer, [9]);
    assert_eq!(world.to(None).start(vec![1u8]).wait()?.0, [1]);
    assert_eq!(world.from(None).start(vec![2u8]).wait()?.0, [2]);
    Ok(())
}

fn untagged_send_uses_zero(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let received = world.from(previous).tag(0).start(vec![0u8]);
    world.to(next).send(&[1u8])?;
    assert_eq!(received.wait()?.0, [1]);
    Ok(())
}

fn tags_have_64_bits(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let tags: Vec<u64> = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX, u64::MAX - 1]).collect();
    for synchronous in [false, true] {
        let to = if synchronous { world.to(next).synchronous() } else { world.to(next) };
        let sent: Vec<_> = tags.iter().map(|&tag| to.tag(tag).start(vec![tag; 4])).collect();
        for &tag in tags.iter().rev() {
            let (values, status) = world.from(previous).tag(tag).recv::<u64>()?;
            assert_eq!((values, status.tag), (vec![tag; 4], tag));
        }
        finish(sent)?;
    }
    Ok(())
}

fn any_source_names_the_sender(world: &Comm) -> Result<()> {
    let len = |rank: usize| SIZES[rank % SIZES.len()];
    let sent = world.to(0).tag(world.rank() as u64).start(pattern(world.rank(), len(world.rank())));
    if world.rank() == 0 {
        let mut heard = vec![false; world.size()];
        for _ in 0..world.size() {
            let (bytes, status) = world.from_any().recv()?;
            assert_pattern(&bytes, status.source, len(status.source));
            assert_eq!(status.tag, status.source as u64);
            assert!(!std::mem::replace(&mut heard[status.source], true), "a message came twice");
        }
    }
    finish([sent])
}

fn synchronous_send_waits_for_its_receive(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in [0, 8, SMALL] {
        let mut sent = world.to(next).synchronous().start(pattern(1, len));
        world.from(previous).probe()?;
        assert!(!sent.wait_timeout(MOMENT), "the send ended before its receive was posted");
        world.barrier()?;
        assert_pattern(&world.from(previous).recv()?.0, 1, len);
        sent.wait()?;
    }
    Ok(())
}

fn small_buffer_leaves_the_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in [8, SMALL, LARGE] {
        let sent = world.to(next).start(pattern(1, len));
        world.from(previous).probe()?;
        let mut short = vec![0u8; len - 1];
        let error = assert_fails!(world.from(previous).recv_into(&mut short), ErrorKind::BufferTooSmall { .. });
        assert_eq!(*error.kind(), ErrorKind::BufferTooSmall { message: len, buffer: len - 1 });
        assert!(short == vec![0; len - 1], "a receive that failed wrote to its buffer");
        assert_pattern(&world.from(previous).recv()?.0, 1, len);
        sent.wait()?;
    }
    Ok(())
}

fn posted_small_buffer_leaves_the_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in [8, SMALL, LARGE] {
        let [short, fitting] = [len - 1, len].map(|room| world.from(previous).start(vec![0u8; room]));
        world.barrier()?;
        world.to(next).send(pattern(1, len))?;
        let failure = short.wait().expect_err("the buffer is too small");
        assert_eq!(*failure.error().kind(), ErrorKind::BufferTooSmall { message: len, buffer: len - 1 });
        assert_eq!(failure.into_buffer().map(|buffer| buffer.len()), Some(len - 1));
        assert_pattern(&fitting.wait()?.0, 1, len);
    }
    Ok(())
}

fn partial_element_leaves_the_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    for len in [7, LARGE] {
        let sent = world.to(next).start(pattern(1, len));
        let error = assert_fails!(world.from(previous).recv::<u32>(), ErrorKind::PartialElement { .. });
        assert_eq!(*error.kind(), ErrorKind::PartialElement { message: len, element: 4 });
        assert_fails!(world.from(previous).recv_into(vec![0u64; len]), ErrorKind::PartialElement { .. });
        assert_pattern(&world.from(previous).recv()?.0, 1, len);
        sent.wait()?;
    }
    Ok(())
}

fn bad_rank(world: &Comm) -> Result<()> {
    for rank in [world.size(), usize::MAX] {
        let error = assert_fails!(world.to(rank).send(&[1u8]), ErrorKind::BadRank { .. });
        assert_eq!(*error.kind(), ErrorKind::BadRank { rank, size: world.size() });
        assert_fails!(world.from(rank).recv::<u8>(), ErrorKind::BadRank { .. });
        assert_fails!(world.from(rank).probe(), ErrorKind::BadRank { .. });
        let failure = world.to(rank).start(vec![5u8]).wait().expect_err("there is no such rank");
        assert_eq!(failure.into_buffer(), Some(vec![5]));
    }
    Ok(())
}

fn barrier_waits_for_all(world: &Comm) -> Result<()> {
    // A rank that left the barrier too early would be heard by the late one.
    for late in 0..world.size() {
        if world.rank() == late {
            assert_fails!(world.from_any().tag(late as u64).timeout(MOMENT).probe(), ErrorKind::TimedOut);
        }
        world.barrier()?;
        let sent = world.to(late).tag(late as u64).start(vec![0u8]);
        if world.rank() == late {
            (0..world.size()).try_for_each(|rank| world.from(rank).tag(late as u64).recv::<u8>().map(drop))?;
        }
        sent.wait()?;
    }
    Ok(())
}
