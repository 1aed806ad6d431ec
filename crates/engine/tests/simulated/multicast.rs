//! The tree of a cooperative send: what it saves, and that no relay can hold the others up.

use polyrail_engine::{Pattern, Posted};
use polyrail_link::{Config, ErrorKind};
use polyrail_sim::Conditions;

use crate::buffer::{Buffer, noise};
use crate::cluster::{Cluster, Entry, WORLD};
use crate::for_seeds;

fn everyone_else(cluster: &Cluster) -> Vec<(usize, i32)> {
    (1..cluster.size()).map(|rank| (rank, 0)).collect()
}

/// Rank 0 sends `len` bytes to all others.
fn multicast(cluster: &mut Cluster, len: usize) -> Entry {
    let (recipients, buffer) = (everyone_else(cluster), Buffer::holding(noise(0, len)));
    let announced = cluster.cores[0].announce(WORLD, 0, len, &recipients);
    let id = cluster.cores[0].multicast(announced, buffer.memory(true));
    cluster.enter(0, buffer, Posted::Op(id))
}

fn receive_at(cluster: &mut Cluster, ranks: impl IntoIterator<Item = usize>) -> Vec<Entry> {
    ranks.into_iter().map(|rank| cluster.receive(rank, Pattern::new(WORLD, Some(0), None))).collect()
}

fn assert_received(cluster: &mut Cluster, receives: &[Entry], len: usize) {
    cluster.settle();
    for operation in receives.iter().map(|&entry| &cluster.ledger[entry]) {
        let (rank, result) = (operation.rank, &operation.result);
        assert!(operation.bytes == noise(0, len) || !cluster.is_running(rank), "rank {rank}: {result:?}");
    }
}

#[test]
fn nobody_sends_more_than_six_copies_to_reach_63_ranks() {
    const LEN: usize = 200_000;
    for posted_first in [true, false] {
        let mut cluster = Cluster::lockstep(64);
        let mut receives = receive_at(&mut cluster, (1..64).filter(|_| posted_first));
        let send = multicast(&mut cluster, LEN);
        cluster.settle();
        assert!(cluster.ledger[send].envelope().is_some());
        receives.extend(receive_at(&mut cluster, (1..64).filter(|_| !posted_first)));
        assert_received(&mut cluster, &receives, LEN);
        let copies: Vec<usize> = (0..64).map(|rank| cluster.network.traffic(rank).bytes / LEN).collect();
        assert_eq!((copies.iter().max(), copies.iter().sum()), (Some(&6), 63), "{copies:?}");
        cluster.finish_cleanly();
    }
}

#[test]
fn a_relay_without_room_is_skipped_and_served_later() {
    const LEN: usize = 20_000;
    for_seeds(20, |seed| {
        let mut cluster = Cluster::new(12, Conditions::from_seed(seed), seed, || Config::default().unexpected_limit(0));
        let (early, late): (Vec<usize>, Vec<usize>) = (1..12).partition(|&rank| rank > 1 && cluster.one_in(2));
        let (receives, send) = (receive_at(&mut cluster, early.clone()), multicast(&mut cluster, LEN));
        assert_received(&mut cluster, &receives, LEN);
        let copies: usize = (0..12).map(|rank| cluster.network.traffic(rank).bytes / LEN).sum();
        assert_eq!((copies, &cluster.ledger[send].result), (early.len(), &None));
        let receives = receive_at(&mut cluster, late);
        assert_received(&mut cluster, &receives, LEN);
        assert!(cluster.ledger[send].envelope().is_some());
        cluster.finish_cleanly();
    });
}

#[test]
fn the_ranks_below_a_relay_that_dies_or_leaves_still_get_the_value() {
    const LEN: usize = 300_000;
    for_seeds(30, |seed| {
        let mut cluster = Cluster::erratic(8, seed);
        let (receives, send) = (receive_at(&mut cluster, 1..8), multicast(&mut cluster, LEN));
        for relay in [cluster.random.usize(1..4), cluster.random.usize(1..8)] {
            let rounds = 1 << cluster.random.u32(..9);
            (0..cluster.random.usize(..rounds)).for_each(|_| _ = cluster.round());
            if seed % 3 == 0 { cluster.shut_down(relay) } else { cluster.kill(relay, seed % 3 == 1) }
        }
        assert_received(&mut cluster, &receives, LEN);
        assert!(cluster.ledger[send].result.is_some());
        cluster.finish();
    });
}

#[test]
fn a_tracked_multicast_fails_only_for_its_dead_recipient() {
    const LEN: usize = 300_000;
    for_seeds(30, |seed| {
        let mut cluster = Cluster::erratic(8, seed);
        let (receives, buffer) = (receive_at(&mut cluster, 1..8), Buffer::holding(noise(0, LEN)));
        let recipients: Vec<_> = (1..8).map(|rank| (rank, cluster.random.i32(0..3))).collect();
        let (announced, deliveries) = cluster.cores[0].announce_tracked(WORLD, 0, LEN, &recipients);
        let enter_delivery = |id: Option<_>| cluster.enter(0, Buffer::blank(0), Posted::Op(id.unwrap()));
        let deliveries: Vec<Entry> = deliveries.into_iter().map(enter_delivery).collect();
        (0..cluster.random.usize(..30)).for_each(|_| _ = cluster.round());
        let killed_rank = cluster.random.usize(1..8);
        cluster.kill(killed_rank, false);
        let id = cluster.cores[0].multicast(announced, buffer.memory(true));
        let send = cluster.enter(0, buffer, Posted::Op(id));
        assert_received(&mut cluster, &receives, LEN);
        assert!(cluster.ledger[send].envelope().is_some());
        for (rank, entry) in (1..).zip(deliveries) {
            let failed_peer = cluster.ledger[entry].result.clone().map(|result| result.err()?.peer());
            assert_eq!(failed_peer, Some((rank == killed_rank).then_some(rank)), "rank {rank}");
        }
        cluster.finish();
    });
}

#[test]
fn a_value_that_never_comes_fails_every_receive() {
    for_seeds(20, |seed| {
        let mut cluster = Cluster::erratic(6, seed);
        let (mut receives, recipients) = (receive_at(&mut cluster, 1..4), everyone_else(&cluster));
        let announced = cluster.cores[0].announce(WORLD, 0, 5000, &recipients);
        (0..cluster.random.usize(..30)).for_each(|_| _ = cluster.round());
        cluster.cores[0].withdraw_multicast(announced);
        cluster.settle();
        receives.extend(receive_at(&mut cluster, 4..6));
        cluster.settle();
        assert!(receives.iter().all(|&entry| matches!(cluster.ledger[entry].error(), Some(ErrorKind::Mismatch(_)))));
        cluster.finish();
    });
}
