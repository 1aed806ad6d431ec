//! The memory of the handles layer returns after a burst, and stays flat while handles, tags and flows come and go.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use polyrail::data::{Flow, Write};
use polyrail::settings::Progress;
use polyrail::testing::Ranks;
use polyrail::{Comm, Config, Result};

const BURST_SIZE: usize = 70_000;

thread_local!(static LIVE_BYTES: Cell<isize> = const { Cell::new(0) });

struct CountingAllocator;

// SAFETY: every call is forwarded to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller guarantees that `layout` has a non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller guarantees that `alloc` returned `start` for `layout`.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Asserts that `workload` leaves at most `limit` bytes allocated, while a flow and a handle stay alive.
#[track_caller]
fn assert_retains_at_most(limit: isize, workload: impl Fn(&Comm, &Flow) -> Result<()> + Sync) {
    // Without a progress thread, the rank's own thread makes every allocation.
    let config = Config::default().transport("sim").progress(Progress::Manual);
    let retained = Ranks::new(1).config(config).try_run(|world| {
        let flow = Flow::new(&world);
        let _long_lived = flow.value::<u8>().register(u64::MAX, 0)?;
        let before = LIVE_BYTES.get();
        workload(&world, &flow)?;
        flow.wait_all().map(|()| LIVE_BYTES.get() - before)
    });
    assert!(retained.as_ref().is_ok_and(|retained| retained[0] <= limit), "{retained:?} bytes stay allocated");
}

#[test]
fn memory_returns_after_a_burst_of_handles() {
    assert_retains_at_most(1 << 20, |_, flow| {
        let shape = flow.value::<u8>();
        (0..BURST_SIZE as u64).map(|tag| shape.register(tag, 0)).collect::<Result<Vec<_>>>().map(drop)
    });
}

#[test]
fn memory_returns_after_a_burst_of_tasks_and_transfers() {
    assert_retains_at_most(1 << 20, |_, flow| {
        let value = flow.value::<usize>().register(1, 0)?;
        let guard = value.write()?;
        for _ in 0..BURST_SIZE / 2 {
            flow.task(Write(&value)).run(|value| *value += 1)?;
            value.fetch(0);
        }
        drop(guard);
        assert_eq!(*value.read()?, BURST_SIZE / 2);
        std::mem::forget(value);
        Ok(())
    });
}

/// Freeing every second range first leaves many free ranges, which a linear search would visit on every call.
#[test]
fn memory_returns_after_a_burst_of_tag_ranges() {
    assert_retains_at_most(1 << 16, |_, flow| {
        let ranges = (0..BURST_SIZE).map(|_| flow.allocate_tags(3)).collect::<Result<Vec<_>>>()?;
        let (even, odd) = (ranges.iter().step_by(2), ranges.iter().skip(1).step_by(2));
        even.chain(odd).try_for_each(|range| flow.free_tags(range.clone()))?;
        let merged = flow.allocate_tags(3 * BURST_SIZE as u64 + 1)?;
        assert_eq!(merged.start, ranges[0].start);
        Ok(())
    });
}

#[test]
fn the_settings_of_a_freed_communicator_are_freed() {
    assert_retains_at_most(1 << 15, |world, _| {
        (0..2000).try_for_each(|_| Flow::new(&world.duplicate()?).allocate_tags(1).map(drop))
    });
}
