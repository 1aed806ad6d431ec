//! Jobs under resource limits.

use polyrail::reduction::Sum;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::harness::as_ranks;

/// Each rank sends pool buffers to the next. The largest does not fit the arena that the limit leaves.
fn run_under_limit(resource: Resource, bytes: u64) {
    let body = || {
        setrlimit(resource, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap();
        polyrail::init()?.run(|world| {
            let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
            for len in [1 << 20, 40 << 20] {
                let (mut source, mut destination) =
                    (world.engine().allocate(len)?, world.engine().allocate::<u8>(len)?);
                source.fill(world.rank() as u8);
                world.send_recv(world.to(next), &source, world.from(previous), &mut destination)?;
                assert!(*destination == vec![previous as u8; len], "a message of {len} bytes is wrong");
            }
            let mut sums = vec![1u32; 1 << 20];
            world.all_reduce_in_place(&mut sums, Sum)?;
            assert!(sums == vec![3; 1 << 20]);
            Ok(())
        })
    };
    as_ranks(3, body, |ended| ended.with_code(0).with_finished_ranks(3));
}

#[test]
fn file_size_is_limited() {
    run_under_limit(Resource::Fsize, 16 << 20);
}

#[test]
fn address_space_is_limited() {
    run_under_limit(Resource::As, 2 << 30);
}
