//! One-sided transfers: ranks share out work, and the rank that owns the data makes no call meanwhile.
//!
//! Rank 0 exposes an input, an output and a counter. Every other rank draws a block's number from the counter, gets that
//! block, squares it and puts it back.

use std::sync::Arc;

use polyrail::{Comm, ExposeOptions, RegionKey, Result};

const BLOCKS: usize = 64;
const BLOCK: usize = 16 << 10;

fn own(world: &Comm) -> Result<()> {
    let values: Arc<[f64]> = (0..BLOCKS * BLOCK).map(|index| index as f64).collect();
    let input = world.expose_read_only(Arc::clone(&values), ExposeOptions::new())?;
    let output = world.expose_with(vec![0.0f64; values.len()], ExposeOptions::new().notify())?;
    let counter = world.expose(vec![0u64])?;
    for worker in 1..world.size() {
        world.to(worker).send(&[input.key(), output.key(), counter.key()])?;
    }

    // The puts land whether or not we ask. Asking tells us when, and from whom.
    let mut blocks_by_rank = vec![0; world.size()];
    for _ in 0..BLOCKS {
        blocks_by_rank[output.next_transfer().wait()?.1.source] += 1;
    }
    let (squares, _) = output.close().wait()?;
    assert!(squares.iter().zip(values.iter()).all(|(square, value)| *square == value * value), "a square is wrong");
    println!("{BLOCKS} blocks squared on {}; blocks by rank: {blocks_by_rank:?}", world.engine().transport());

    // Each worker still draws one number to learn that none is left.
    world.barrier()
}

fn work(world: &Comm) -> Result<()> {
    let ([input, output, counter], _) = world.from(0).recv_value::<[RegionKey; 3]>()?;
    let mut block = vec![0.0f64; BLOCK];
    while let number @ ..BLOCKS = world.fetch_add(&counter, 0, 1)? as usize {
        let offset = number * size_of_val(&block[..]);
        world.get_into(&input, offset, &mut block)?;
        block.iter_mut().for_each(|value| *value *= *value);
        (block, _) = world.put(&output, offset, block).wait()?;
    }
    world.barrier()
}

fn main() -> Result<()> {
    let job = polyrail::launch(4)?;
    let world = job.world();
    assert!(world.size() > 1, "this example needs a rank to do the work");
    if world.rank() == 0 {
        own(&world)?
    } else {
        work(&world)?
    }
    job.shutdown()
}
