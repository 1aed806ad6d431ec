//! Communicators that only their own members create.
//!
//! The first member is the leader. It exchanges a digest of the member list with each of the others, and then sends them
//! the outcome. These are no collectives of the parent, so they work on one that has been revoked.

use polyrail_link::{Error, ErrorKind, Result};

use super::creation::{CreationKind, InternalTag, compute_digest, is_departure};
use crate::waiting::or_watch;
use crate::{Comm, Request, wait_all};

/// The new communicator's number, or 0. After 0, one more than the world rank whose failure is the cause, or 0.
type Outcome = [u64; 2];

impl Comm {
    /// These ranks, in this order. Only they need to call it, and any other rank gets `None` at once.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Comm>> {
        let members = self.distinct_members(ranks, "subset")?;
        if !ranks.contains(&self.rank()) {
            return Ok(None);
        }
        self.create_among(ranks, 0, "subset", members, None).map(Some)
    }

    /// An inter-communicator between two disjoint groups of these ranks, which all name them in the same order.
    ///
    /// Only they need to call it, and any other rank gets `None` at once.
    pub fn between(&self, first: &[usize], second: &[usize]) -> Result<Option<Comm>> {
        let ranks = [first, second].concat();
        let mut local = self.distinct_members(&ranks, "between")?;
        if first.is_empty() || second.is_empty() {
            return Err(Error::invalid("each group needs a rank").during("between"));
        } else if !ranks.contains(&self.rank()) {
            return Ok(None);
        }
        let mut remote = local.split_off(first.len());
        if second.contains(&self.rank()) {
            (local, remote) = (remote, local);
        }
        self.create_among(&ranks, first.len(), "between", local, Some(remote)).map(Some)
    }

    fn distinct_members(&self, ranks: &[usize], operation: &str) -> Result<Vec<usize>> {
        self.require_intra(operation)?;
        let mut seen = std::collections::HashSet::new();
        if let Some(rank) = ranks.iter().find(|&&rank| !seen.insert(rank)) {
            return Err(Error::invalid(format!("rank {rank} is named twice")).during(operation));
        }
        ranks.iter().map(|&rank| self.locate(rank, operation)).collect()
    }

    /// `boundary` is where the second group of `ranks` starts. `local` and `remote` are the groups' world ranks.
    fn create_among(
        &self,
        ranks: &[usize],
        boundary: usize,
        operation: &str,
        local: Vec<usize>,
        remote: Option<Vec<usize>>,
    ) -> Result<Comm> {
        let digest = compute_digest((ranks, boundary));
        self.run_creation(CreationKind::Subset(digest), |creation| {
            let mut exchange = SubsetExchange { comm: self.get_internal_comm(), digest, sends: Vec::new() };
            let number = match ranks {
                _ if self.engine().settings().fake_size.is_some() => self.draw_number(),
                [leader, followers @ ..] if *leader == self.rank() => exchange.lead(followers),
                _ => exchange.follow(ranks[0]),
            };
            // A send fails only if its receiver has gone.
            wait_all(exchange.sends);
            creation.open_with_members(number.map_err(|error| error.during(operation))?, local, remote)
        })
    }
}

struct SubsetExchange {
    comm: Comm,
    digest: u64,
    sends: Vec<Request<Vec<u64>>>,
}

impl SubsetExchange {
    fn lead(&mut self, followers: &[usize]) -> Result<u64> {
        followers.iter().for_each(|&rank| self.send(rank, InternalTag::SubsetDigest, vec![self.digest]));
        let (mut result, mut waiting) = (self.comm.draw_number(), Vec::new());
        for &rank in followers {
            match self.compare_digest(rank) {
                Ok(()) => waiting.push(rank),
                // A member that has gone fails the first operation that needs it.
                Err(error) if is_departure(&error) && error.peer() == self.comm.0.peers.member(rank) => {}
                Err(error) => result = result.and(Err(error)),
            }
        }
        let outcome: Outcome = match result.as_ref().map_err(Error::kind) {
            Ok(&number) => [number, 0],
            Err(&ErrorKind::PeerFailed { rank, .. }) => [0, rank as u64 + 1],
            Err(_) => [0, 0],
        };
        waiting.into_iter().for_each(|rank| self.send(rank, InternalTag::SubsetOutcome, outcome.to_vec()));
        result
    }

    fn follow(&mut self, leader: usize) -> Result<u64> {
        self.send(leader, InternalTag::SubsetDigest, vec![self.digest]);
        self.compare_digest(leader)?;
        match self.comm.from(leader).tag(InternalTag::SubsetOutcome as u64).recv_value::<Outcome>()?.0 {
            [0, 0] => {
                Err(ErrorKind::Mismatch(format!("rank {leader} found a member that has not made this call")).into())
            }
            [0, failed] => {
                let cause = "another member has begun to recover from that".into();
                Err(ErrorKind::PeerFailed { rank: failed as usize - 1, cause }.into())
            }
            [number, _] => Ok(number),
        }
    }

    fn send(&mut self, rank: usize, tag: InternalTag, words: Vec<u64>) {
        self.sends.push(self.comm.to(rank).tag(tag as u64).start(words));
    }

    fn compare_digest(&self, rank: usize) -> Result<()> {
        let (source, peer) = (self.comm.from(rank), self.comm.locate(rank, "receive")?);
        if source.probe()?.tag == InternalTag::Presence as u64 {
            // It has called `survivors` instead, and so has revoked the parent. The message may have overtaken that.
            return Err(self.comm.until(|core, waker| {
                let cause = core.find_revocation(self.comm.0.id, peer).cloned().or_else(|| core.absence(peer));
                or_watch(cause, core, waker)
            }));
        }
        let (words, _) = source.recv::<u64>()?;
        let mismatch = || ErrorKind::Mismatch(format!("rank {rank} named other ranks than this one did")).into();
        if words == [self.digest] { Ok(()) } else { Err(mismatch()) }
    }
}
