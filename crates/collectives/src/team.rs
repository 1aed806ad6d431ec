//! The ranks that take part in a collective.

use polyrail_engine::Group;

/// A rank that a [`Schedule`](crate::Schedule) can talk to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer(pub(crate) usize);

/// This rank's group and, on an inter-communicator, the other group.
#[derive(Clone, Debug)]
pub struct Team {
    local: Group,
    remote: Option<Group>,
    rank: usize,
}

impl Team {
    /// The team in which this rank is at position `rank` of `local`.
    #[doc(hidden)]
    pub fn new(local: Group, remote: Option<Group>, rank: usize) -> Self {
        Self { local, remote, rank }
    }

    /// This rank's place in its own group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The size of this rank's own group.
    #[inline]
    pub fn size(&self) -> usize {
        self.local.size()
    }

    /// The size of the other group, on an inter-communicator.
    #[inline]
    pub fn remote_size(&self) -> Option<usize> {
        self.remote.as_ref().map(Group::size)
    }

    /// The number of ranks that [`peer`](Self::peer) names.
    pub fn peer_count(&self) -> usize {
        self.peers().size()
    }

    /// That rank of the other group, if there is one, and otherwise of this rank's own.
    ///
    /// # Panics
    ///
    /// If there is no such rank.
    pub fn peer(&self, rank: usize) -> Peer {
        Peer(self.peers().member(rank).unwrap_or_else(|| panic!("there is no rank {rank} among {}", self.peer_count())))
    }

    /// This rank's own group alone.
    pub fn local(&self) -> Self {
        Self::new(self.local.clone(), None, self.rank)
    }

    /// The world ranks of this rank's own group.
    #[doc(hidden)]
    pub fn group(&self) -> &Group {
        &self.local
    }

    /// The world ranks that [`peer`](Self::peer) names.
    #[doc(hidden)]
    pub fn peers(&self) -> &Group {
        self.remote.as_ref().unwrap_or(&self.local)
    }

    /// The world ranks of both groups.
    #[doc(hidden)]
    pub fn everyone(&self) -> impl Iterator<Item = usize> + '_ {
        self.local.members().chain(self.remote.iter().flat_map(Group::members))
    }

    pub(crate) fn is_inter(&self) -> bool {
        self.remote.is_some()
    }

    pub(crate) fn is_me(&self, peer: usize) -> bool {
        !self.is_inter() && peer == self.rank
    }

    pub(crate) fn is_other(&self, peer: Peer) -> bool {
        let remote = self.remote.as_ref().and_then(|remote| remote.position(peer.0));
        remote.is_some() || self.local.position(peer.0).is_some_and(|rank| rank != self.rank)
    }

    /// The rank `distance` places on, round the group.
    pub(crate) fn after(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size()
    }

    /// The rank `distance` places back, round the group.
    pub(crate) fn before(&self, distance: usize) -> usize {
        self.after(self.size() - distance % self.size())
    }

    /// These ranks as a team of their own, if this rank is among them.
    pub(crate) fn subset(&self, ranks: &[usize]) -> Option<Self> {
        let rank = ranks.iter().position(|&rank| rank == self.rank)?;
        Some(Self::new(Group::new(ranks.iter().map(|&rank| self.peer(rank).0).collect()), None, rank))
    }
}
