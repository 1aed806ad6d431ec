//! Several engines on one thread, over a seeded network, checked against what the promises allow.
//!
//! A failure prints its seed. `SEEDS=17..18` runs that one again, and `SEEDS=0..100000` looks further.

mod buffer;
mod cluster;
mod limits;
mod matching;
mod messages;
mod multicast;
mod one_sided;
mod races;
mod workload;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `test` for the first `count` seeds, or for those of `SEEDS`.
fn for_seeds(count: u64, test: impl Fn(u64)) {
    let seeds = std::env::var("SEEDS").map_or(0..count, |range| {
        let (first, end) = range.split_once("..").expect("SEEDS is a range, as in 0..1000");
        first.trim().parse().expect("the first seed")..end.trim().parse().expect("the end of the seeds")
    });
    let fails = |&seed: &u64| catch_unwind(AssertUnwindSafe(|| test(seed))).is_err();
    let failed: Vec<u64> = seeds.filter(fails).take(3).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
