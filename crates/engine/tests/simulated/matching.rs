//! Matching against two plain lists. Sends to oneself arrive at once, so the lists say exactly what must happen.

use polyrail_engine::{Envelope, Outgoing, Pattern};

use crate::buffer::noise;
use crate::cluster::{Cluster, Entry, WORLD};
use crate::for_seeds;

const LEN: usize = 8;

/// A message: its place among all that were sent, and its tag.
type Message = (usize, u64);

#[derive(Default)]
struct Lists {
    posted: Vec<(Entry, Option<u64>)>,
    /// Sorted.
    unexpected: Vec<Message>,
    matched: Vec<(Entry, Message)>,
}

impl Lists {
    fn arrive(&mut self, message: Message) {
        match self.posted.iter().position(|(_, tag)| tag.is_none_or(|tag| tag == message.1)) {
            Some(oldest) => self.matched.push((self.posted.remove(oldest).0, message)),
            None => self.unexpected.insert(self.unexpected.partition_point(|other| *other < message), message),
        }
    }

    fn take(&mut self, tag: Option<u64>) -> Option<Message> {
        let oldest = self.unexpected.iter().position(|message| tag.is_none_or(|tag| tag == message.1))?;
        Some(self.unexpected.remove(oldest))
    }
}

#[test]
fn the_oldest_match_wins_and_a_returned_message_keeps_its_place() {
    for_seeds(60, |seed| {
        let (mut cluster, mut lists) = (Cluster::erratic(1, seed), Lists::default());
        let (mut claims, tags) = (Vec::new(), cluster.random.u64(1..12));
        for name in 0..300 {
            let tag = cluster.random.u64(..tags);
            let wanted = (!cluster.one_in(4)).then_some(tag);
            let pattern = Pattern::new(WORLD, cluster.one_in(2).then_some(0), wanted);
            match cluster.random.u8(..12) {
                0..4 => {
                    let to = Outgoing { synchronous: cluster.one_in(3), ..Outgoing::new(WORLD, 0, tag) };
                    cluster.send(0, to, noise(name, LEN));
                    lists.arrive((name, tag));
                }
                4..8 => match (cluster.receive(0, pattern), lists.take(wanted)) {
                    (entry, Some(message)) => lists.matched.push((entry, message)),
                    (entry, None) => lists.posted.push((entry, wanted)),
                },
                8 => {
                    let (claim, expected) = (cluster.cores[0].claim(pattern).unwrap(), lists.take(wanted));
                    let envelope = expected.map(|(_, tag)| Envelope { peer: 0, tag, len: LEN });
                    assert_eq!(claim.as_ref().map(|claim| claim.1), envelope);
                    claims.extend(claim.zip(expected));
                }
                9 if !claims.is_empty() => {
                    let ((claim, _), message) = claims.swap_remove(cluster.random.usize(..claims.len()));
                    cluster.cores[0].unclaim(claim);
                    lists.arrive(message);
                }
                10 if !lists.posted.is_empty() => {
                    let (entry, _) = lists.posted.remove(cluster.random.usize(..lists.posted.len()));
                    cluster.cancel(entry);
                }
                11 if !lists.matched.is_empty() => {
                    let (entry, message) = lists.matched.remove(cluster.random.usize(..lists.matched.len()));
                    cluster.abandon(entry);
                    lists.arrive(message);
                }
                _ => {}
            }
        }
        cluster.collect(0);
        assert!(lists.posted.iter().all(|&(entry, _)| cluster.ledger[entry].result.is_none()));
        assert!(lists.matched.iter().all(|&(entry, (name, _))| cluster.ledger[entry].bytes == noise(name, LEN)));
        cluster.finish();
    });
}
