//! Factors a tiled, block-cyclic matrix as `L Lᵀ`, with faer's kernels on rayon.
//!
//! `cargo run --release --example cholesky` starts 4 local ranks. Under a launcher it joins that job.

mod kernels;
mod matrix;

use std::time::Instant;

use clap::Parser;
use polyrail::data::{Flow, Read, Reduce, Write};
use polyrail::{Error, Result};

use self::matrix::Matrix;

/// The largest relative residual of a good factor.
const TOLERANCE: f64 = 1e-12;

/// The right-looking algorithm. Every rank runs all of it, and each task runs where the tile that it writes lives.
fn cholesky(flow: &Flow, a: &Matrix) -> Result<()> {
    for k in 0..a.tiles() {
        flow.task(Write(&a[k][k])).try_run(kernels::factor)?;
        for i in k + 1..a.tiles() {
            // The next panel is on the critical path.
            let urgency = if i == k + 1 { 1 } else { 0 };
            flow.task((Read(&a[k][k]), Write(&a[i][k]))).priority(1).run(|(kk, ik)| kernels::solve(kk, ik))?;
            flow.task((Read(&a[i][k]), Write(&a[i][i]))).priority(urgency).run(|(ik, ii)| kernels::square(ik, ii))?;
        }
        for j in k + 1..a.tiles() {
            for i in j + 1..a.tiles() {
                flow.task((Read(&a[i][k]), Read(&a[j][k]), Write(&a[i][j])))
                    .run(|(ik, jk, ij)| kernels::update(ik, jk, ij))?;
            }
        }
        // Nothing reads this column again.
        (k..a.tiles()).for_each(|i| a[i][k].flush());
        flow.wait_for_room();
    }
    flow.wait_all()
}

/// Factors a tiled matrix, with and without the cache and cooperative sends.
#[derive(Parser)]
struct Arguments {
    /// The number of local ranks to start, without a launcher.
    #[arg(short = 'n', long, default_value_t = 4)]
    ranks: usize,
    /// The number of tiles along a side.
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    tiles: u16,
    /// The number of elements along a tile's side.
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    tile_size: u16,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let job = polyrail::launch(arguments.ranks)?;
    let (world, (tiles, side)) = (job.world(), (usize::from(arguments.tiles), usize::from(arguments.tile_size)));
    let is_real = job.engine().settings().fake_size.is_none();
    let reports = world.rank() == 0 || !is_real;
    if reports {
        let (order, ranks, transport) = (tiles * side, world.size(), job.engine().transport());
        println!("order {order} in tiles of {side}, {ranks} ranks on {transport}");
        println!("cache  cooperative  GFLOP/s  bytes sent  cache hits  trees  residual");
    }
    for (cache, cooperative) in [(true, true), (true, false), (false, true), (false, false)] {
        let flow = Flow::new(&world).executor(|work| rayon::spawn_fifo(|| work.run()));
        flow.set_cache(cache);
        flow.set_cooperative_sends(cooperative);
        let a = Matrix::new(&flow, tiles, side)?;
        let before = counters(&flow);

        world.barrier()?;
        let start = Instant::now();
        cholesky(&flow, &a).or_else(|error| if is_real { Err(error) } else { Ok(()) })?;
        world.barrier()?;
        let gflops = ((tiles * side) as f64).powi(3) / 3e9 / start.elapsed().as_secs_f64();

        let after = counters(&flow);
        let ours = std::array::from_fn(|index| after[index] - before[index]);
        let [bytes, hits, trees] = if is_real { total(&flow, ours)? } else { ours };
        let residual = if is_real { a.residual(&flow)? } else { None };
        if reports {
            let [cache, cooperative] = [cache, cooperative].map(|on| if on { "on" } else { "off" });
            let residual = residual.map_or("not real".into(), |residual| format!("{residual:.1e}"));
            println!("{cache:5}  {cooperative:11}  {gflops:7.1}  {bytes:10}  {hits:10}  {trees:5}  {residual:>8}");
        }
        if residual.is_some_and(|residual| residual.is_nan() || residual > TOLERANCE) {
            return Err(Error::invalid("the residual is too large"));
        }
    }
    job.shutdown()
}

fn counters(flow: &Flow) -> [u64; 3] {
    let statistics = flow.statistics();
    [statistics.bytes(), statistics.cache_hits, statistics.cooperative_sends]
}

/// The sums of all ranks' counters.
fn total(flow: &Flow, ours: [u64; 3]) -> Result<[u64; 3]> {
    let add = |sums: &mut [u64; 3], more: &[u64; 3]| sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
    let sums = flow.value().reduction(|_| {}, add).register(u64::MAX, 0)?;
    for rank in 0..flow.comm().size() {
        flow.task(Reduce(&sums)).on(rank).run(move |sums| add(sums, &ours))?;
    }
    sums.fetch_all().wait()?;
    sums.read().map(|sums| *sums)
}
