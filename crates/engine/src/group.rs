//! Sets of ranks, and the spaces in which their messages match.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::communicator::SIGNATURE_BITS;

/// An ordered set of the world's ranks.
#[derive(Clone, Debug)]
pub struct Group {
    len: usize,
    /// `None` for the first `len` ranks of the world, in order.
    table: Option<Arc<Table>>,
}

#[derive(Debug)]
struct Table {
    members: Vec<usize>,
    positions: FxHashMap<usize, usize>,
}

impl Group {
    /// All ranks of a world of `size`.
    pub fn world(size: usize) -> Self {
        Self { len: size, table: None }
    }

    /// These distinct ranks of the world, in this order.
    pub fn new(members: Vec<usize>) -> Self {
        if members.iter().copied().eq(0..members.len()) {
            return Self::world(members.len());
        }
        let positions = members.iter().copied().zip(0..).collect();
        Self { len: members.len(), table: Some(Arc::new(Table { members, positions })) }
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The world rank of the member at `position`.
    #[inline]
    pub fn member(&self, position: usize) -> Option<usize> {
        match &self.table {
            None => (position < self.len).then_some(position),
            Some(table) => table.members.get(position).copied(),
        }
    }

    /// The position of that world rank.
    #[inline]
    pub fn position(&self, rank: usize) -> Option<usize> {
        match &self.table {
            None => (rank < self.len).then_some(rank),
            Some(table) => table.positions.get(&rank).copied(),
        }
    }

    /// The members' world ranks, in order.
    pub fn members(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.len).filter_map(|position| self.member(position))
    }
}

/// The kinds of traffic on one communicator, which never match each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// The program's sends and receives.
    User,
    /// Active messages.
    Active,
    /// Collective operations. The [`Signature`](crate::Signature) in a tag is delivered, but takes no part in matching.
    Collective,
    /// Data handles.
    Data,
    /// The values of data handles that are too large to travel with their headers. Each has a tag of its own.
    Payload,
    /// The payloads of cooperative sends.
    Relay,
    /// The headers of the transfers that tasks and other collective operations on data handles cause.
    Flow,
    /// The messages with which ranks create a communicator.
    Internal,
}

/// A space in which messages match: a communicator and a channel, in 56 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Context(pub(crate) u64);

impl Context {
    const CHANNEL_BITS: u32 = 3;
    pub(crate) const CHANNELS: usize = 1 << Self::CHANNEL_BITS;
    /// Communicator numbers are below this.
    pub const COMMUNICATORS: u64 = 1 << (56 - Self::CHANNEL_BITS);

    /// That channel of that communicator. The world is communicator 0.
    #[inline]
    pub const fn new(communicator: u64, channel: Channel) -> Self {
        Self((communicator % Self::COMMUNICATORS) << Self::CHANNEL_BITS | channel as u64)
    }

    /// The communicator's number.
    #[inline]
    pub const fn communicator(self) -> u64 {
        self.0 >> Self::CHANNEL_BITS
    }

    /// The bits of a message's tag that take no part in matching.
    #[inline]
    pub(crate) const fn note_mask(self) -> u64 {
        if self.channel_index() == Channel::Collective as usize { (1 << SIGNATURE_BITS) - 1 } else { 0 }
    }

    /// The channel's number, below [`CHANNELS`](Self::CHANNELS).
    #[inline(always)]
    pub(crate) const fn channel_index(self) -> usize {
        self.0 as usize % Self::CHANNELS
    }

    pub(crate) fn channel(self) -> Channel {
        let others = [
            Channel::Active,
            Channel::Collective,
            Channel::Data,
            Channel::Payload,
            Channel::Relay,
            Channel::Flow,
            Channel::Internal,
        ];
        others.into_iter().find(|&channel| self.with(channel) == self).unwrap_or(Channel::User)
    }

    /// Another channel of the same communicator.
    #[inline]
    pub const fn with(self, channel: Channel) -> Self {
        Self::new(self.communicator(), channel)
    }

    /// Where a message is, in words that follow its tag. Nothing for the world's own sends and receives.
    pub(crate) fn describe(self) -> String {
        let channel = match self.channel() {
            Channel::User => "",
            Channel::Active => " (active message)",
            Channel::Collective => " (collective)",
            Channel::Data | Channel::Flow => " (handle)",
            Channel::Payload => " (the value of a handle)",
            Channel::Relay => " (cooperative send)",
            Channel::Internal => " (creating a communicator)",
        };
        match self.communicator() {
            0 => channel.into(),
            number => format!(" on communicator {number}{channel}"),
        }
    }
}
