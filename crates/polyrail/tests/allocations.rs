//! Once a job is warm, small messages over shared memory allocate nothing.

#![cfg(feature = "shm")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use polyrail::settings::Progress;
use polyrail::testing::Ranks;
use polyrail::{Comm, Config};

/// Enough to go round the rings, and for credit to come back, several times.
const ROUNDS: usize = 2000;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What each rank's thread allocates in `ROUNDS` exchanges, after as many to warm up, with manual progress.
///
/// It also checks that automatic progress gives the same. A rank that is descheduled leaves its work to the progress
/// thread then, which can grow a queue, so the best of several batches counts.
fn allocations<E: FnMut(&Comm, usize)>(exchanger: impl Fn() -> E + Sync) -> Vec<usize> {
    let count_allocations = |progress, batch_count| {
        let config = Config::default().transport("shm").progress(progress).unexpected_limit(0);
        Ranks::new(2).config(config).run(|world| {
            let (mut exchange, other) = (exchanger(), 1 - world.rank());
            // Timing decides whether messages come before their receives, so make sure that some have.
            (0..4).for_each(|_| world.to(other).tag(1).send_value(0u64).unwrap());
            world.to(other).tag(2).send_value(0u64).unwrap();
            [2, 1, 1, 1, 1].into_iter().for_each(|tag| _ = world.from(other).tag(tag).recv_value::<u64>().unwrap());
            let run_batch = |_| {
                let before = ALLOCATIONS.get();
                (0..ROUNDS).for_each(|_| exchange(&world, other));
                ALLOCATIONS.get() - before
            };
            let counts: Vec<_> = (0..=batch_count).map(run_batch).collect();
            counts[1..].iter().copied().min().unwrap()
        })
    };
    let (manual, automatic) = (count_allocations(Progress::Manual, 1), count_allocations(Progress::Automatic, 8));
    assert!(automatic.iter().zip(&manual).all(|(automatic, manual)| automatic <= manual), "{automatic:?} {manual:?}");
    manual
}

#[test]
fn blocking_calls_allocate_nothing() {
    let exchange = |world: &Comm, other: usize| {
        world.to(other).send_value(7u64).unwrap();
        assert_eq!(world.from(other).recv_value::<u64>().unwrap().0, 7);
    };
    assert_eq!(allocations(|| exchange), [0, 0]);
}

#[test]
fn requests_allocate_nothing() {
    let exchanger = || {
        let (mut outgoing, mut incoming) = (vec![7u64], vec![0u64]);
        move |world: &Comm, other: usize| {
            let receive = world.from(other).start(std::mem::take(&mut incoming));
            outgoing = world.to(other).start(std::mem::take(&mut outgoing)).wait().unwrap().0;
            incoming = receive.wait().unwrap().0;
            assert_eq!(std::mem::take(&mut incoming[0]), 7);
        }
    };
    assert_eq!(allocations(exchanger), [0, 0]);
}

#[test]
fn scopes_allocate_nothing() {
    let exchange = |world: &Comm, other: usize| {
        let mut incoming = [0u64];
        let exchanged = world.scope(|scope| {
            scope.from(other).start(&mut incoming);
            scope.to(other).start(&[7u64]);
            Ok(())
        });
        assert_eq!((exchanged, incoming), (Ok(()), [7]));
    };
    assert_eq!(allocations(|| exchange), [0, 0]);
}

#[test]
fn the_count_sees_a_receive_that_allocates() {
    let exchange = |world: &Comm, other: usize| {
        world.to(other).send_value(7u64).unwrap();
        assert_eq!(world.from(other).recv::<u64>().unwrap().0, [7]);
    };
    assert_eq!(allocations(|| exchange), [ROUNDS, ROUNDS]);
}

#[test]
fn blocking_collectives_allocate_nothing() {
    let exchange = |world: &Comm, _| {
        world.barrier().unwrap();
        assert_eq!(world.all_reduce(1.5, polyrail::reduction::Sum).unwrap(), 3.0);
    };
    assert_eq!(allocations(|| exchange), [0, 0]);
}

#[test]
fn unexpected_messages_of_some_kilobytes_allocate_nothing() {
    let exchange = |world: &Comm, other: usize| {
        for len in [100, 4000] {
            let mut buffer = [0u8; 4000];
            world.to(other).tag(1).send(&[7u8; 4000][..len]).unwrap();
            world.from(other).tag(1).probe().unwrap();
            assert_eq!(world.from(other).tag(1).recv_into(&mut buffer).unwrap().len, len);
        }
    };
    assert_eq!(allocations(|| exchange), [0, 0]);
}
