//! New communicators that all ranks of an old one create together.

use bytemuck::{Pod, Zeroable};
use polyrail_collectives::{Team, Tuning};
use polyrail_engine::Group;
use polyrail_link::{Error, ErrorKind, Result};

use super::creation::{Creation, CreationKind};
use crate::Comm;

/// What a rank tells the others when a communicator is made.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Application {
    key: i64,
    colour: usize,
    /// 0 if the rank joins no communicator.
    number: u64,
}

impl Comm {
    /// The same ranks, with a space of tags and an order of collectives of their own. All ranks call it.
    ///
    /// This and the other calls that make communicators count as collectives with tag 0.
    pub fn duplicate(&self) -> Result<Comm> {
        self.run_creation(CreationKind::AllRanks, |creation| {
            let number = self.agree_on_number()?;
            creation.open_verified(number, self.0.collectives.duplicate(number), false)
        })
    }

    /// A duplicate that selects its collectives by `tuning`, as will the communicators made from it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Mismatch`] on every rank, if their tunings or the selections that follow from them differ.
    pub fn duplicate_with(&self, tuning: Tuning) -> Result<Comm> {
        tuning.check().map_err(|error| error.during("duplicate_with"))?;
        self.run_creation(CreationKind::AllRanks, |creation| {
            let number = self.agree_on_number()?;
            creation.open_verified(number, self.0.collectives.derive(number, self.team().clone(), tuning), true)
        })
    }

    /// The ranks that give this `colour`, in the order of their keys and then their ranks. All ranks call it.
    ///
    /// A rank whose colour is `None` gets none. An inter-communicator gives one between the ranks of that colour in each
    /// group, or none if the other group has no such rank.
    pub fn split(&self, colour: impl Into<Option<usize>>, key: i64) -> Result<Option<Comm>> {
        self.run_creation(CreationKind::AllRanks, |creation| self.split_in(creation, colour.into(), key))
    }

    fn split_in(&self, creation: &Creation, colour: Option<usize>, key: i64) -> Result<Option<Comm>> {
        let team = self.team();
        let number = if colour.is_some() { self.draw_number()? } else { 0 };
        let (ours, theirs) = self.gather_from_both_groups(Application { key, colour: colour.unwrap_or(0), number })?;
        let chosen = |applications: &[Application], group: &Group| {
            let mut chosen: Vec<_> = applications.iter().copied().zip(group.members()).collect();
            chosen.retain(|(application, _)| application.number != 0 && Some(application.colour) == colour);
            chosen.sort_by_key(|(application, _)| application.key);
            let number = chosen.first()?.0.number;
            Some((number, chosen.into_iter().map(|(_, member)| member).collect::<Vec<_>>()))
        };
        let Some((number, local)) = chosen(&ours, team.group()) else { return Ok(None) };
        match theirs.map(|theirs| chosen(&theirs, team.peers())) {
            None => creation.open_with_members(number, local, None).map(Some),
            Some(None) => Ok(None),
            Some(Some((other, remote))) => creation.open_with_members(number.min(other), local, Some(remote)).map(Some),
        }
    }

    /// The ranks on this rank's host, in their order here. All ranks call it.
    pub fn split_by_host(&self) -> Result<Comm> {
        self.require_intra("split_by_host")?;
        let hosts = &self.engine().shared.hosts;
        let colour = hosts.iter().position(|host| *host == hosts[self.world_rank()]);
        Ok(self.split(colour, 0)?.expect("a rank with a colour gets a communicator"))
    }

    /// Both groups of an inter-communicator as one. The group that says `last` follows the other; if both say the same,
    /// the one whose first rank is lower in the world comes first. All ranks call it.
    pub fn merge(&self, last: bool) -> Result<Comm> {
        if self.remote_size().is_none() {
            return Err(Error::invalid("only an inter-communicator has two groups").during("merge"));
        }
        self.run_creation(CreationKind::AllRanks, |creation| self.merge_in(creation, last))
    }

    fn merge_in(&self, creation: &Creation, last: bool) -> Result<Comm> {
        let team = self.team();
        let (ours, theirs) =
            self.gather_from_both_groups(Application { key: last.into(), colour: 0, number: self.draw_number()? })?;
        let mut groups = [(ours, team.group()), (theirs.unwrap_or_default(), team.peers())];
        if groups.iter().any(|(group, _)| group.iter().any(|application| application.key != group[0].key)) {
            return Err(
                Error::from(ErrorKind::Mismatch("the ranks of one group disagree on `last`".into())).during("merge")
            );
        }
        groups.sort_by_key(|(applications, group)| (applications[0].key, group.member(0)));
        creation.open_with_members(
            groups[0].0[0].number,
            groups.iter().flat_map(|(_, group)| group.members()).collect(),
            None,
        )
    }

    fn team(&self) -> &Team {
        self.0.collectives.team()
    }

    fn agree_on_number(&self) -> Result<u64> {
        let ours = self.draw_number()?;
        let least = self.all_reduce(ours, crate::reduction::Min)?;
        if self.remote_size().is_none() {
            return Ok(least);
        }
        // That was the other group's, and they have ours.
        Ok(least.min(self.all_reduce(least, crate::reduction::Min)?))
    }

    /// The values of this rank's group, and of the other if there is one.
    pub(super) fn gather_from_both_groups<T: Pod>(&self, value: T) -> Result<(Vec<T>, Option<Vec<T>>)> {
        let heard = self.all_gather(value)?;
        if self.remote_size().is_none() {
            return Ok((heard, None));
        }
        let echo = if self.rank() == 0 { &heard[..] } else { &[] };
        let (mut ours, mut counts) = (vec![value; self.size()], vec![0; heard.len()]);
        counts[0] = ours.len();
        self.all_gather_varying_into(echo, &mut ours, &counts)?;
        Ok((ours, Some(heard)))
    }
}
