//! One call of a collective: its arguments, checked and laid out as regions.

use std::ops::Range;

use polyrail_link::{Error, ErrorKind, Result};

use crate::region::Buffer;
use crate::{Operation, Region, Site, Team, Tuning};

/// The rank that data comes from or goes to. A plain number converts into [`Root::Rank`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// That rank. On an inter-communicator it is a rank of the other group.
    Rank(usize),
    /// The caller. The root of an inter-communicator must say this.
    Me,
    /// Another rank of the caller's group on an inter-communicator. The caller moves no data.
    Sibling,
}

impl From<usize> for Root {
    #[inline]
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// All that a schedule depends on, but for blocks of varying length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arguments {
    /// The operation.
    pub operation: Operation,
    /// Rank 0 if the operation has none.
    pub root: Root,
    /// The bytes of one element.
    pub element: usize,
    /// The elements of the input. `None` if the operation works in place, on the output.
    pub input: Option<usize>,
    /// The elements of the output.
    pub output: usize,
    /// Tells the built-in reductions apart.
    pub reduction: u8,
    /// Whether the reduction may take its operands in any order.
    pub commutative: bool,
    /// Whether the call has a tag other than 0.
    pub has_tag: bool,
}

impl Arguments {
    /// Checks the size of an element.
    pub fn check_element(&self) -> Result<()> {
        require((1..=u32::MAX as usize).contains(&self.element), || "an element has 1 byte to 4 GiB".into())
    }
}

/// Where each peer's block lies, if the blocks are not simply equal parts.
#[derive(Clone, Debug, Default)]
pub struct Varying {
    /// In the input.
    pub sent: Option<Vec<Range<usize>>>,
    /// In the output.
    pub received: Option<Vec<Range<usize>>>,
}

impl Varying {
    /// Checks that there is a block for each of `ranks`, within an input of `len` elements.
    pub fn check_sent(blocks: &[Range<usize>], len: usize, ranks: usize) -> Result<()> {
        check_blocks("input", Region::whole(Buffer::Input, len), Some(blocks), ranks)
    }
}

/// What a [`Component`](crate::Component) is asked to write a schedule for.
#[derive(Clone, Debug)]
pub struct Call<'a> {
    pub(crate) operation: Operation,
    pub(crate) team: Team,
    /// [`Root::Rank`] on an intra-communicator.
    pub(crate) root: Root,
    pub(crate) input: Region,
    pub(crate) output: Region,
    pub(crate) sent: Option<&'a [Range<usize>]>,
    pub(crate) received: Option<&'a [Range<usize>]>,
    pub(crate) element: usize,
    pub(crate) commutative: bool,
    pub(crate) site: &'a Site,
    pub(crate) tuning: &'a Tuning,
}

impl<'a> Call<'a> {
    /// The operation.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The ranks.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// Their hosts.
    pub fn site(&self) -> &Site {
        self.site
    }

    /// The root's number among the team's peers. `None` on the root itself.
    pub fn root(&self) -> Option<usize> {
        if let Root::Rank(rank) = self.root { Some(rank).filter(|&rank| !self.team.is_me(rank)) } else { None }
    }

    /// What this rank contributes. In place, it is the output or a part of it.
    pub fn input(&self) -> Region {
        self.input
    }

    /// Where this rank's result goes.
    pub fn output(&self) -> Region {
        self.output
    }

    /// The block of the input that is meant for `rank`. In the gathers that is all of it.
    pub fn sent(&self, rank: usize) -> Region {
        match (self.sent, self.operation) {
            (Some(blocks), _) => self.input.part(blocks[rank].clone()),
            (_, Operation::Scatter | Operation::AllToAll) => self.input.block(rank, self.team.peer_count()),
            (_, Operation::ReduceScatter) => self.input.block(rank, self.team.size()),
            _ => self.input,
        }
    }

    /// The block of the output that comes from `rank`, in the gathers and the all-to-alls.
    pub fn received(&self, rank: usize) -> Region {
        match self.received {
            Some(blocks) => self.output.part(blocks[rank].clone()),
            None => self.output.block(rank, self.team.peer_count()),
        }
    }

    /// The bytes of one element.
    pub fn element_size(&self) -> usize {
        self.element
    }

    /// Whether the reduction may take its operands in any order. If not, they must be in rank order.
    pub fn is_commutative(&self) -> bool {
        self.commutative
    }

    pub(crate) fn bytes(&self, region: Region) -> usize {
        region.len() * self.element
    }

    /// The root's rank in its own group.
    pub(crate) fn root_rank(&self) -> usize {
        self.root().unwrap_or(self.team.rank())
    }

    /// Another operation as a part of this one, with equal blocks.
    pub(crate) fn phase(&self, operation: Operation, team: &Team, root: usize, input: Region, output: Region) -> Self {
        let (team, root) = (team.clone(), Root::Rank(root));
        Self { operation, team, root, input, output, sent: None, received: None, ..*self }
    }

    /// Checks the arguments.
    pub(crate) fn new(
        arguments: &Arguments,
        varying: &'a Varying,
        team: &Team,
        site: &'a Site,
        tuning: &'a Tuning,
    ) -> Result<Self> {
        let Arguments { operation, element, commutative, .. } = *arguments;
        let root = match (arguments.root, team.is_inter()) {
            (Root::Rank(rank), _) if rank >= team.peer_count() => {
                return Err(ErrorKind::BadRank { rank, size: team.peer_count() }.into());
            }
            (Root::Me, false) => Root::Rank(team.rank()),
            (Root::Sibling, false) => return Err(Error::invalid("Root::Sibling is for inter-communicators")),
            (root, _) => root,
        };
        arguments.check_element()?;
        let output = Region::whole(Buffer::Output, arguments.output);
        let input = arguments.input.map_or(output, |len| Region::whole(Buffer::Input, len));
        let (team, sent, received) = (team.clone(), varying.sent.as_deref(), varying.received.as_deref());
        let mut call =
            Self { operation, team, root, input, output, sent, received, element, commutative, site, tuning };
        if call.team.is_inter() {
            let scans = matches!(operation, Operation::Scan | Operation::ExclusiveScan);
            require(!scans, || "an inter-communicator has no scans".into())?;
            let apart = arguments.input.is_some() || matches!(operation, Operation::Barrier | Operation::Broadcast);
            require(apart, || "an inter-communicator needs an input and an output, not one buffer in place".into())?;
        }
        if root != Root::Sibling {
            call.lay_out(arguments.input.is_none())?;
        }
        Ok(call)
    }

    /// Checks the lengths, and narrows the regions to what the operation touches on this rank.
    fn lay_out(&mut self, in_place: bool) -> Result<()> {
        use Operation::*;
        let (rank, peers, inter) = (self.team.rank(), self.team.peer_count(), self.team.is_inter());
        let is_root = self.root().is_none();
        match self.operation {
            Gather | GatherVarying | Reduce if !is_root => self.output = Region::EMPTY,
            Scatter | ScatterVarying if !is_root => self.input = Region::EMPTY,
            Reduce if inter => self.input = Region::EMPTY,
            Gather | GatherVarying | AllGather | AllGatherVarying => {
                check_blocks("output", self.output, self.received, peers)?;
                if in_place {
                    self.input = self.received(rank);
                }
                check_own_block(inter, || [self.input, self.received(rank)])?;
            }
            Scatter | ScatterVarying | ReduceScatter => {
                let scatters = self.operation != ReduceScatter;
                check_blocks("input", self.input, self.sent, if scatters { peers } else { self.team.size() })?;
                if in_place {
                    self.output = self.sent(rank);
                }
                check_own_block(inter && scatters, || [self.sent(rank), self.output])?;
            }
            AllToAll | AllToAllVarying => {
                check_blocks("input", self.input, self.sent, peers)?;
                check_blocks("output", self.output, self.received, peers)?;
                check_own_block(inter, || [self.sent(rank), self.received(rank)])?;
            }
            _ => {
                let (input, output) = (self.input.len(), self.output.len());
                require(input == output, || format!("the input has {input} elements, but the output {output}"))?;
            }
        }
        Ok(())
    }
}

fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(cause())) }
}

fn check_own_block(has_none: bool, blocks: impl FnOnce() -> [Region; 2]) -> Result<()> {
    let [sent, received] = if has_none { [0; 2] } else { blocks().map(Region::len) };
    require(sent == received, || {
        format!("this rank's block has {sent} elements in the input, but {received} in the output")
    })
}

fn check_blocks(name: &str, buffer: Region, blocks: Option<&[Range<usize>]>, ranks: usize) -> Result<()> {
    let len = buffer.len();
    let Some(blocks) = blocks else {
        return require(len.is_multiple_of(ranks), || {
            format!("the {name} has {len} elements, which are not equal blocks for {ranks} ranks")
        });
    };
    require(blocks.len() == ranks, || format!("the {name} has {} blocks for {ranks} ranks", blocks.len()))?;
    for (rank, block) in blocks.iter().enumerate() {
        require(block.start <= block.end && block.end <= len, || {
            format!("the block for rank {rank} is {block:?}, but the {name} has {len} elements")
        })?;
    }
    if buffer.buffer == Buffer::Output {
        let mut sorted: Vec<_> = blocks.iter().filter(|block| block.start < block.end).collect();
        sorted.sort_by_key(|block| block.start);
        for pair in sorted.windows(2) {
            require(pair[0].end <= pair[1].start, || {
                format!("blocks {:?} and {:?} of the {name} overlap", pair[0], pair[1])
            })?;
        }
    }
    Ok(())
}
