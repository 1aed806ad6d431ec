//! Any thread may post and wait.

use std::sync::Mutex;

use polyrail::{Comm, Result};

use crate::case::{Case, case};
use crate::support::{SIZES, THREADS, assert_pattern, finish, on_threads, pattern, ring, share_key};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(each_has_a_conversation),
        case!(request_is_waited_for_elsewhere),
        case!(claims_never_collide),
        case!(blocked_thread_holds_up_no_other),
        case!(workers_get_and_put),
    ]
}

fn len_of(round: usize) -> usize {
    [8, 900, 8, 40_000][round % 4]
}

fn each_has_a_conversation(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    on_threads(|thread| {
        for round in 0..20 {
            let (seed, len, tag) = (thread * 100 + round, len_of(round), thread as u64);
            let sent = world.to(next).tag(tag).start(pattern(seed, len));
            assert_pattern(&world.from(previous).tag(tag).recv()?.0, seed, len);
            sent.wait()?;
        }
        Ok(())
    })
}

fn request_is_waited_for_elsewhere(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let posted = Mutex::new(SIZES.map(|len| (len, world.from(previous).start(vec![0u8; len]))).into_iter());
    let sent = SIZES.map(|len| world.to(next).start(pattern(len, len)));
    on_threads(|_| {
        while let Some((len, request)) = posted.lock().map_or(None, |mut posted| posted.next()) {
            assert_pattern(&request.wait()?.0, len, len);
        }
        Ok(())
    })?;
    finish(sent)
}

fn claims_never_collide(world: &Comm) -> Result<()> {
    const EACH: usize = 25;
    let ((next, _), tags) = (ring(world), Mutex::new(Vec::new()));
    on_threads(|thread| {
        for index in thread * EACH..(thread + 1) * EACH {
            world.to(next).tag(index as u64).start(pattern(index, index * 200)).detach(drop);
            let message = world.from_any().claim()?;
            let (tag, mut buffer) = (message.status().tag as usize, vec![0u8; message.status().len]);
            message.recv_into(&mut buffer)?;
            assert_pattern(&buffer, tag, tag * 200);
            tags.lock().expect("nothing panics with the list").push(tag);
        }
        Ok(())
    })?;
    let mut tags = tags.into_inner().expect("nothing panics with the list");
    tags.sort_unstable();
    assert!(tags.into_iter().eq(0..THREADS * EACH), "a message was lost or received twice");
    world.engine().wait_outstanding();
    Ok(())
}

/// Each thread waits for one on the previous rank, which sends only once it has been woken itself.
fn blocked_thread_holds_up_no_other(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    on_threads(|thread| {
        if thread > 0 {
            assert_eq!(world.from(previous).tag(thread as u64).recv_value::<usize>()?.0, thread);
        } else {
            // Long enough for the others to fall asleep.
            std::thread::sleep(3 * world.engine().settings().spin);
        }
        if thread + 1 < THREADS { world.to(next).tag(thread as u64 + 1).send_value(thread + 1) } else { Ok(()) }
    })
}

fn workers_get_and_put(world: &Comm) -> Result<()> {
    const SHARE: usize = 40_000;
    let (next, previous) = ring(world);
    let region = world.expose(vec![0u8; THREADS * SHARE])?;
    let key = share_key(world, previous, next, region.key())?;
    on_threads(|thread| {
        for round in 0..12 {
            let (seed, len) = (thread * 100 + round, len_of(round));
            world.put_from(&key, thread * SHARE, pattern(seed, len))?;
            assert_pattern(&world.get(&key, thread * SHARE, vec![0; len]).wait()?.0, seed, len);
        }
        Ok(())
    })?;
    world.barrier()
}
