//! The suite on threads, over each built-in transport.

use polyrail::Config;
use polyrail_conformance::Suite;

fn passes(transport: &str, ranks: usize, filter: &str) {
    let report = Suite::new().config(Config::default().transport(transport)).filter(filter).on_threads(ranks).unwrap();
    assert!(report.is_success() && report.passed > 0, "{report}: {:#?}", report.failed);
}

#[test]
fn one_rank() {
    passes("auto", 1, "priority,automatic");
}

#[test]
fn shm() {
    passes("shm", 2, "");
}

#[test]
fn tcp() {
    passes("tcp", 3, "automatic");
}

#[test]
fn sim() {
    for (seed, mode) in ["priority,automatic", "manual", "funnel"].into_iter().enumerate() {
        // The sweep of sizes would send a hundred megabytes through windows of a few kilobytes.
        passes(&format!("sim:{seed}"), 2, &format!("{mode} not:sizes::"));
    }
}
