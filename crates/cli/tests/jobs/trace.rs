//! Several processes write one trace.

use std::collections::HashMap;

use polyrail::observe::with_task;
use polyrail::{Config, Job};
use serde_json::Value;

use crate::harness::as_ranks;

const RANKS: usize = 3;
/// Enough for each rank to write several times while the others do.
const ROUNDS: u64 = 400;
const PATH: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/processes.json");

/// The mark that each arrow of this phase is bound to, by the arrow's id.
fn marks<'a>(events: &'a [Value], phase: &str) -> HashMap<&'a Value, &'a Value> {
    events.windows(2).filter(|pair| pair[1]["ph"] == phase).map(|pair| (&pair[1]["id"], &pair[0])).collect()
}

fn check(events: &[Value]) {
    let count = |key: &str, value: &str| events.iter().filter(|event| event[key] == value).count();
    assert_eq!((count("name", "process_name"), count("ph", "b")), (RANKS, count("ph", "e")));
    let (sends, receives) = (marks(events, "s"), marks(events, "f"));
    assert_eq!([sends.len(), receives.len()], [RANKS * ROUNDS as usize; 2]);
    for (id, send) in sends {
        let receive = receives[id];
        assert!(send["pid"] != receive["pid"] && send["args"]["task"] == receive["args"]["sender_task"]);
        assert!(send["ts"].as_f64() < receive["ts"].as_f64(), "an arrow points back: {send} {receive}");
        assert_eq!(receive["args"]["tag"], u64::MAX.to_string());
    }
}

#[test]
fn has_an_arrow_forwards_for_each_message() {
    let body = || {
        let job = Job::builder().config(Config::default().trace(PATH.to_owned())).init()?;
        let world = job.world();
        for round in 0..ROUNDS {
            let sent = with_task(round, || world.to((world.rank() + 1) % RANKS).tag(u64::MAX).start(vec![round]));
            world.from_any().recv::<u64>()?;
            sent.wait()?;
        }
        job.shutdown()
    };
    as_ranks(RANKS, body, |ended| {
        let ended = ended.with_code(0).with_finished_ranks(RANKS);
        check(&serde_json::from_slice::<Vec<_>>(&std::fs::read(PATH).unwrap()).unwrap());
        ended
    });
}
