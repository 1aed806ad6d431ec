//! Going on after a failure.

use std::sync::Arc;

use polyrail_link::{Error, ErrorKind, Result};

use super::creation::{CreationKind, InternalTag, is_departure};
use crate::{Comm, wait_all};

impl Comm {
    /// Ends this communicator's collectives, so that no rank waits for this one in any of them. Those that need this
    /// rank fail, and so do its own, including those in flight. Sends and receives go on.
    ///
    /// A collective that fails does this by itself. Call it on the other communicators that a recovery leaves behind.
    pub fn revoke(&self) {
        let (team, me) = (self.0.collectives.team(), self.world_rank());
        let dead = self.driver().with(|core| {
            let mut absences = team.everyone().filter(|&member| member != me).filter_map(|member| core.absence(member));
            let failure = absences.find(|absence| matches!(absence.kind(), ErrorKind::PeerFailed { .. }));
            failure.or_else(|| core.find_reported_failure(self.0.id))
        });
        self.resign(&dead.unwrap_or_else(|| Error::invalid(format!("rank {me} has revoked the communicator"))));
    }

    pub(super) fn resign(&self, cause: &Error) {
        self.driver().with(|core| core.revoke(self.0.id, self.0.collectives.team().everyone(), cause));
    }

    /// A communicator of the ranks that have neither failed nor shut down, in their order here. All of them call it.
    ///
    /// It first [revokes](Self::revoke) this one, so that ranks which are still in a collective come out with an error.
    /// All that survive the call get the same group, whoever fails meanwhile. Such a rank may be in it, and then fails
    /// the first collective there.
    ///
    /// ```
    /// use polyrail::reduction::Sum;
    ///
    /// polyrail::testing::Ranks::new(3).run_jobs(|job| {
    ///     let world = job.world();
    ///     if world.rank() == 1 {
    ///         return job.abort("its disk is full");
    ///     }
    ///     assert_eq!(world.all_reduce(1, Sum).unwrap_err().peer(), Some(1));
    ///     let rest = world.survivors().unwrap();
    ///     assert_eq!(rest.all_reduce(1, Sum).unwrap(), 2);
    /// });
    /// ```
    pub fn survivors(&self) -> Result<Comm> {
        self.require_intra("survivors")?;
        self.revoke();
        self.run_creation(CreationKind::Survivors, |creation| {
            let decision = self.agree_on_survivors().map_err(|error| error.during("survivors"))?;
            let members: Vec<usize> = decision[1..].iter().map(|&member| member as usize).collect();
            if !members.contains(&self.world_rank()) {
                return Err(Error::transport("the other ranks have lost contact with this one").during("survivors"));
            }
            creation.open_with_members(decision[0], members, None)
        })
    }

    /// The new communicator's number, followed by its members.
    ///
    /// Each rank in turn imposes what it holds on all higher ones. Once the lowest survivor has, all hold the same.
    fn agree_on_survivors(&self) -> Result<Vec<u64>> {
        let (internal, own_rank) = (self.get_internal_comm(), self.rank());
        let send_to_all = |ranks: &mut dyn Iterator<Item = usize>, tag: InternalTag, words: Arc<[u64]>| -> Vec<_> {
            ranks.map(|rank| internal.to(rank).tag(tag as u64).start(words.clone())).collect()
        };
        // Any earlier message is from a `subset` that this rank has not joined, and that fails.
        let receive_unless_gone = |rank: usize, tag: InternalTag| loop {
            match internal.from(rank).recv::<u64>() {
                Ok((words, status)) if status.tag == tag as u64 => return Ok(Some(words)),
                Ok(_) => {}
                Err(error) if is_departure(&error) => return Ok(None),
                Err(error) => return Err(error),
            }
        };
        let mut decision = vec![self.draw_number()?];
        let other_ranks = &mut (0..self.size()).filter(|&rank| rank != own_rank);
        let mut sent = send_to_all(other_ranks, InternalTag::Presence, Arc::default());
        for (rank, member) in self.0.peers.members().enumerate() {
            if rank == own_rank || receive_unless_gone(rank, InternalTag::Presence)?.is_some() {
                decision.push(member as u64);
            }
        }
        for rank in 0..own_rank {
            decision = receive_unless_gone(rank, InternalTag::Survivors)?.unwrap_or(decision);
        }
        sent.extend(send_to_all(&mut (own_rank + 1..self.size()), InternalTag::Survivors, decision[..].into()));
        // A send fails only if its receiver has gone.
        wait_all(sent);
        Ok(decision)
    }
}
