//! A long run holds no more memory than a short one.

#![cfg(feature = "shm")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use polyrail::data::{Flow, Read, Write};
use polyrail::reduction::Sum;
use polyrail::settings::Progress;
use polyrail::testing::Ranks;
use polyrail::{Comm, Config, Result};

thread_local!(static LIVE_BYTES: Cell<isize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Whether any rank's memory grows in every batch of rounds. Timing can grow a queue in one batch or another, but each
/// is as long as all before it, so even a leak into a table that doubles shows in every one.
fn leaks(ranks: usize, batch: impl Fn(&Comm, usize) -> Result<()> + Sync) -> bool {
    // With no progress thread, all of a rank's work is on the thread that counts.
    let config = Config::default().transport("shm").progress(Progress::Manual).task_window(64usize);
    let always_grows = |world: Comm| -> Result<bool> {
        let mut has_grown = true;
        for rounds in [32, 32, 64, 128, 256, 512, 1024] {
            let before = LIVE_BYTES.get();
            batch(&world, rounds)?;
            world.engine().wait_outstanding();
            has_grown &= LIVE_BYTES.get() - before >= rounds as isize;
            if !world.any(has_grown)? {
                break;
            }
        }
        Ok(has_grown)
    };
    Ranks::new(ranks).config(config).run(|world| always_grows(world).unwrap()).contains(&true)
}

#[test]
fn the_count_sees_a_communicator_that_is_never_freed() {
    assert!(leaks(2, |world, rounds| (0..rounds).try_for_each(|_| world.duplicate().map(std::mem::forget))));
}

/// Makes one communicator in each way, uses each, and frees them all.
fn make_communicators(world: &Comm) -> Result<()> {
    let inter = world.between(&[2], &[1, 0])?.expect("every rank is in a group");
    let tuned = world.duplicate_with(world.tuning().host_priority(0))?;
    let always = [world.duplicate()?, world.split_by_host()?, inter.duplicate()?, inter.merge(true)?, tuned];
    let sometimes = [world.split(world.rank() % 2, 0)?, world.subset(&[2, 0])?, inter.split(0, 0)?];
    for comm in always.into_iter().chain(sometimes.into_iter().flatten()) {
        comm.tagged(7).all_reduce(1, Sum)?;
        comm.start().barrier().wait()?;
        if comm.remote_size().is_none() {
            let flow = Flow::new(&comm);
            flow.vector::<u8>(300).register(1, 0)?.fetch_all();
            flow.wait_all()?;
        }
    }
    Ok(())
}

#[test]
fn communicators_that_are_freed_leave_nothing() {
    assert!(!leaks(3, |world, rounds| (0..rounds).try_for_each(|_| make_communicators(world))));
}

/// Each round reads a new handle everywhere, and then flushes and drops it.
#[test]
fn tasks_with_flushes_leave_nothing() {
    assert!(!leaks(3, |world, rounds| {
        let flow = Flow::new(world);
        let sums = (0..3).map(|rank| flow.value::<usize>().register(rank as u64, rank)).collect::<Result<Vec<_>>>()?;
        for round in 0..rounds {
            let input = flow.vector::<u8>([8, 300][round % 2]).register(3 + round as u64, round % 3)?;
            for sum in &sums {
                flow.task((Read(&input), Write(sum))).run(|(input, sum)| *sum += input.len())?;
            }
            flow.flush_all();
            flow.wait_for_room();
            // A rank that ran ahead would fill its peers' queues, up to a limit that takes long to reach.
            world.barrier()?;
        }
        flow.wait_all()
    }));
}

#[test]
fn communicators_that_have_failed_leave_nothing() {
    assert!(!leaks(3, |world, rounds| {
        (0..rounds).try_for_each(|round| {
            world.duplicate()?.revoke();
            let len = [8, 40_000][round % 2] + world.rank();
            assert!(world.duplicate()?.all_reduce_in_place(vec![0u8; len], Sum).is_err());
            Ok(())
        })
    }));
}

#[test]
fn collective_tags_leave_nothing() {
    assert!(!leaks(2, |world, rounds| {
        let first_tag = world.broadcast_value(0, fastrand::u32(..1 << 31))?;
        (0..rounds as u32).try_for_each(|round| world.tagged(first_tag + round).barrier())
    }));
}

#[test]
fn timeouts_and_probes_leave_nothing() {
    assert!(!leaks(1, |world, rounds| {
        (0..rounds).try_for_each(|_| {
            let source = world.from(0).tag(fastrand::u64(..));
            assert!(source.timeout(Duration::ZERO).probe().is_err());
            drop(source.timeout(Duration::from_secs(3600)).start_vec::<u8>());
            Ok(())
        })
    }));
}

/// A handler's receive, and a message that nobody receives meanwhile, must not keep the tables large.
#[test]
fn memory_returns_after_a_burst() {
    const MESSAGE_COUNT: usize = 400_000;
    const MAX_RETAINED_BYTES: isize = 24 << 20;
    static MESSAGE: [u8; 40] = [7; 40];
    let config = Config::default().transport("shm").progress(Progress::Manual);
    let measure_growth = |world: Comm| -> Result<(isize, isize)> {
        let (peer, before) = (1 - world.rank(), LIVE_BYTES.get());
        world.register(1, |_, _: Vec<u8>, _| {})?;
        world.to(peer).tag(1).send_value(0u8)?;
        let sends: Vec<_> = (0..MESSAGE_COUNT * world.rank()).map(|_| world.to(peer).start(&MESSAGE)).collect();
        world.to(peer).handler(1).start(&MESSAGE).detach(drop);
        world.barrier()?;
        let peak = LIVE_BYTES.get() - before;
        (0..MESSAGE_COUNT * peer).try_for_each(|_| world.from(peer).tag(0).recv_into(&mut [0u8; 40]).map(drop))?;
        polyrail::wait_all(sends).into_iter().try_for_each(|completion| completion.map(drop))?;
        world.barrier()?;
        let retained = LIVE_BYTES.get() - before;
        world.from(peer).tag(1).recv::<u8>().map(|_| (peak, retained))
    };
    for (peak, retained) in Ranks::new(2).config(config).try_run(measure_growth).unwrap() {
        assert!(peak > 2 * MAX_RETAINED_BYTES && retained < MAX_RETAINED_BYTES, "{retained} of {peak} bytes remain");
    }
}
