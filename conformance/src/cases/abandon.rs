//! Dropping, forgetting and panicking past each kind of request while it is in flight.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::Poll;

use polyrail::buffer::View;
use polyrail::{Comm, CompletionQueue, Error, ErrorKind, RecvBuffer, Result, SendBuffer};

use crate::case::{Case, case};
use crate::support::{LARGE, SMALL, assert_pattern, finish, next_report, pattern, ring, share_key, unwind};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(send_still_completes),
        case!(unmatched_receive_is_undone),
        case!(matched_receive_gives_its_message_back),
        case!(forgotten_receive_takes_its_message),
        case!(later_receives_stand),
        case!(receive_dropped_by_select),
        case!(completion_queue_with_receives),
        case!(put_and_atomic_still_take_effect),
        case!(get_keeps_its_buffer_to_the_end),
        case!(region_keeps_its_buffer_to_the_end),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Drop,
    Panic,
    Forget,
}

impl Way {
    const ALL: [Self; 3] = [Self::Drop, Self::Panic, Self::Forget];
    const DROPPING: [Self; 2] = [Self::Drop, Self::Panic];

    fn abandon<T>(self, value: T) {
        match self {
            Self::Drop => drop(value),
            Self::Forget => std::mem::forget(value),
            Self::Panic => drop(catch_unwind(AssertUnwindSafe(move || {
                let _held = value;
                unwind()
            }))),
        }
    }
}

const POISON: u8 = 0xDD;

/// A buffer that, in place of freeing its memory, poisons it and hands it to the case. So a late read shows in the
/// message, and a late write in the poison.
struct Watched {
    bytes: Vec<u8>,
    grave: Sender<Vec<u8>>,
}

impl Watched {
    fn new(bytes: &[u8]) -> (Self, Receiver<Vec<u8>>) {
        let (grave, freed) = mpsc::channel();
        (Self { bytes: bytes.to_vec(), grave }, freed)
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let poison = vec![POISON; self.bytes.len()];
        self.bytes.copy_from_slice(&poison);
        _ = self.grave.send(std::mem::take(&mut self.bytes));
    }
}

// SAFETY: the bytes lie behind the vector's pointer, and only `drop` touches them.
unsafe impl SendBuffer for Watched {
    type Element = u8;

    fn view(&self) -> View<u8> {
        View::of(&self.bytes)
    }
}

// SAFETY: as for `SendBuffer`.
unsafe impl RecvBuffer for Watched {
    type Element = u8;

    fn view_mut(&mut self) -> View<u8> {
        View::of_mut(&mut self.bytes)
    }
}

/// Checks that the buffer is freed unless it was forgotten, and that nothing writes to it afterwards.
fn assert_rests(world: &Comm, way: Way, freed: &Receiver<Vec<u8>>) -> Result<()> {
    world.engine().wait_outstanding();
    let remains = (way != Way::Forget).then(|| next_report(world, freed));
    world.barrier()?;
    assert!(remains.is_none_or(|bytes| bytes == vec![POISON; bytes.len()]), "a freed buffer was written to");
    assert!(freed.try_recv().is_err(), "a forgotten buffer was freed");
    Ok(())
}

fn each(ways: &[Way], mut trial: impl FnMut(Way, usize) -> Result<()>) -> Result<()> {
    ways.iter().try_for_each(|&way| [SMALL, LARGE].into_iter().try_for_each(|len| trial(way, len)))
}

fn send_still_completes(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&Way::ALL, |way, len| {
        let (buffer, freed) = Watched::new(pattern(1, len));
        way.abandon(world.to(next).synchronous().start(buffer));
        world.barrier()?;
        assert_pattern(&world.from(previous).recv()?.0, 1, len);
        assert_rests(world, way, &freed)
    })
}

fn unmatched_receive_is_undone(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&Way::DROPPING, |way, len| {
        let (buffer, freed) = Watched::new(pattern(0, len));
        way.abandon((world.from(previous).start(buffer), world.from_any().start_vec::<u8>()));
        world.barrier()?;
        let sent = world.to(next).start(pattern(1, len));
        assert_pattern(&world.from(previous).recv()?.0, 1, len);
        sent.wait()?;
        assert_rests(world, way, &freed)
    })
}

fn matched_receive_gives_its_message_back(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&Way::DROPPING, |way, len| {
        let sent = [1, 2].map(|seed| world.to(next).start(pattern(seed, len)));
        world.from(previous).probe()?;
        let (buffer, freed) = Watched::new(pattern(0, len));
        // While the payload is on its way, and then when it has landed.
        way.abandon(world.from(previous).start(buffer));
        let mut landed = world.from(previous).start_vec::<u8>();
        landed.wait_timeout(std::time::Duration::MAX);
        way.abandon(landed);
        for seed in [1, 2] {
            assert_pattern(&world.from(previous).recv()?.0, seed, len);
        }
        finish(sent)?;
        assert_rests(world, way, &freed)
    })
}

fn forgotten_receive_takes_its_message(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&[Way::Forget], |way, len| {
        let (buffer, freed) = Watched::new(pattern(0, len));
        way.abandon(world.from(previous).start(buffer));
        let sent = [1, 2].map(|seed| world.to(next).start(pattern(seed, len)));
        assert_pattern(&world.from(previous).recv()?.0, 2, len);
        finish(sent)?;
        assert_rests(world, way, &freed)
    })
}

fn later_receives_stand(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&[Way::Drop], |way, len| {
        let [first, second] = [0; 2].map(|_| world.from(previous).start(vec![0u8; len]));
        let sent = [1, 2, 3].map(|seed| world.to(next).start(pattern(seed, len)));
        assert_pattern(&second.wait()?.0, 2, len);
        world.from(previous).probe()?;
        way.abandon(first);
        for seed in [1, 3] {
            assert_pattern(&world.from(previous).recv()?.0, seed, len);
        }
        finish(sent)
    })
}

/// As a `select!` in a loop does: each turn starts a receive for each tag, and drops the one that loses.
fn receive_dropped_by_select(world: &Comm) -> Result<()> {
    const COUNT: usize = 60;
    let (next, previous) = ring(world);
    let len = |index: usize| [8, 3000, 90_000][index % 3];
    let sent: Vec<_> =
        (0..COUNT).map(|index| world.to(next).tag(index as u64 % 2).start(pattern(index, len(index)))).collect();
    let mut expected = [0, 1];
    for turn in 0..COUNT as u64 {
        let mut arms = [turn % 2, 1 - turn % 2].map(|tag| world.from(previous).tag(tag).start_vec());
        let (bytes, status) = pollster::block_on(poll_fn(|context| {
            arms.iter_mut().map(|arm| Pin::new(arm).poll(context)).find(Poll::is_ready).unwrap_or(Poll::Pending)
        }))?;
        let index = &mut expected[status.tag as usize];
        assert_pattern(&bytes, *index, len(*index));
        *index += 2;
    }
    finish(sent)
}

fn completion_queue_with_receives(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&Way::DROPPING, |way, len| {
        let mut queue = CompletionQueue::new(world);
        (0..3).for_each(|index| queue.push(world.from(previous).tag(1).start(vec![0u8; len]), index));
        let sent = [1, 2].map(|seed| world.to(next).tag(1).start(pattern(seed, len)));
        world.barrier()?;
        way.abandon(queue);
        for seed in [1, 2] {
            assert_pattern(&world.from(previous).recv()?.0, seed, len);
        }
        finish(sent)?;
        world.barrier()
    })
}

fn put_and_atomic_still_take_effect(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&Way::ALL, |way, len| {
        let region = world.expose(world.engine().allocate::<u8>(8 + len)?)?;
        let key = share_key(world, previous, next, region.key())?;
        let (buffer, freed) = Watched::new(pattern(1, len));
        way.abandon((world.put(&key, 8, buffer), world.start_fetch_add(&key, 0, 5)));
        assert_rests(world, way, &freed)?;
        assert_eq!(region.fetch_add(0, 0)?, 5);
        assert_pattern(&region.close().wait()?.0[8..], 1, len);
        Ok(())
    })
}

fn get_keeps_its_buffer_to_the_end(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    let region = world.expose(pattern(1, LARGE).to_vec())?;
    let key = share_key(world, previous, next, region.key())?;
    each(&Way::ALL, |way, len| {
        let (buffer, freed) = Watched::new(pattern(0, len));
        way.abandon(world.get(&key, 0, buffer));
        assert_rests(world, way, &freed)
    })
}

fn region_keeps_its_buffer_to_the_end(world: &Comm) -> Result<()> {
    let (next, previous) = ring(world);
    each(&Way::ALL, |way, len| {
        let (buffer, freed) = Watched::new(pattern(1, len));
        let region = world.expose(buffer)?;
        let key = share_key(world, previous, next, region.key())?;
        world.get_into(&key, 0, &mut [0u8])?;
        world.barrier()?;
        let (get, put) = (world.get(&key, 0, vec![0; len]), world.put(&key, 0, pattern(1, len)));
        way.abandon(region);
        // A late get would read the poison, and a late put would overwrite it. Only a closed region may refuse them.
        let results = [
            get.wait().map(|(bytes, _)| assert_pattern(&bytes, 1, len)).map_err(Error::from),
            put.wait().map(drop).map_err(Error::from),
        ];
        for error in results.into_iter().filter_map(Result::err) {
            assert!(way != Way::Forget && matches!(error.kind(), ErrorKind::Denied(_)), "it failed with: {error}");
        }
        assert_rests(world, way, &freed)
    })
}
