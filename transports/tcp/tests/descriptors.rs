//! Running out of descriptors. It has a program to itself, since the limit is the whole process's.

mod common;

use std::fs::File;

use common::{deliver, job, run};
use polyrail_link::Link;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn too_few_descriptors_give_an_error_that_names_the_cure() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) }).unwrap();
    // With none free the caller runs out, and with one the listener does.
    for free in [0, 1] {
        let mut ranks = job(3);
        deliver(&mut ranks, 0, 2, b"before");
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.truncate(hoard.len() - free);
        ranks[0].rail.connect(1);
        run(&mut ranks, |ranks| !ranks[0].log.lost.is_empty());
        let (peer, cause) = &ranks[0].log.lost[0];
        assert!(
            *peer == 1 && cause.starts_with(&format!("rank {free} has run out")) && cause.contains("ulimit -n"),
            "{cause}"
        );
        deliver(&mut ranks, 0, 2, b"after");
    }
}
