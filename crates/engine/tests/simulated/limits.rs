//! What a receiver holds for messages that came too early.

use polyrail_engine::{Outgoing, Pattern};
use polyrail_link::Config;
use polyrail_sim::Conditions;

use crate::buffer::noise;
use crate::cluster::{Cluster, WORLD};
use crate::for_seeds;
use crate::messages::anything;

/// The least that a peer is ever granted.
const BUDGET: usize = 16 << 10;
/// What an offer may take on the wire, with its ticket and its share of a packet.
const ENVELOPE: usize = 48;

fn tight(seed: u64) -> Cluster {
    Cluster::new(2, Conditions::from_seed(seed), seed, || Config::default().unexpected_limit(0))
}

#[test]
fn what_a_stalled_receiver_has_no_room_for_waits_at_the_sender() {
    const COUNT: usize = 300;
    for_seeds(10, |seed| {
        let mut cluster = tight(seed);
        let lens: Vec<usize> = (0..COUNT).map(|_| cluster.random.usize(100..1000)).collect();
        for (name, &len) in lens.iter().enumerate() {
            cluster.send(0, Outgoing::new(WORLD, 1, name as u64), noise(name, len));
        }
        cluster.settle();
        assert!(cluster.network.traffic(0).bytes <= BUDGET + COUNT * ENVELOPE);
        assert!(!cluster.cores[0].has_room(1));
        // The last first, which a bound that held envelopes back would never deliver.
        for (name, &len) in lens.iter().enumerate().rev().take(3) {
            let entry = cluster.receive(1, Pattern::new(WORLD, Some(0), Some(name as u64)));
            cluster.settle();
            assert!(cluster.ledger[entry].bytes == noise(name, len));
        }
        let rest: Vec<_> = (3..COUNT).map(|_| cluster.receive(1, anything())).collect();
        cluster.settle();
        assert!(rest.iter().zip(0..).all(|(&entry, name)| cluster.ledger[entry].bytes == noise(name, lens[name])));
        assert!(cluster.cores[0].has_room(1), "the credit did not come back");
        cluster.finish_cleanly();
    });
}

#[test]
fn a_synchronous_send_ends_only_after_its_receive_is_posted() {
    for_seeds(20, |seed| {
        let mut cluster = tight(seed);
        for (peer, len) in [0, 24, 25, 5000].into_iter().flat_map(|len| [(0, len), (1, len)]) {
            let send = cluster.send(0, Outgoing { synchronous: true, ..Outgoing::new(WORLD, peer, 0) }, noise(0, len));
            cluster.settle();
            assert_eq!(cluster.ledger[send].result, None);
            cluster.receive(peer, anything());
            cluster.settle();
            assert!(cluster.ledger[send].envelope().is_some());
        }
        cluster.finish_cleanly();
    });
}
