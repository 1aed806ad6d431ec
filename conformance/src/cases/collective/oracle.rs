//! Runs one operation in all its variants, and compares it with what a single rank works out alone.

use polyrail::collective::{Operation, Ragged};
use polyrail::reduction::{Reduction, Sum};
use polyrail::{Comm, Result, Root};

use crate::support::pattern;

/// What a buffer holds where nothing may be written.
const UNTOUCHED: u64 = 0xdead;

/// Composes two maps `x -> a * x + b`, each in the halves of a word. The order matters.
pub(super) fn compose(first: u64, second: u64) -> u64 {
    let halves = |map: u64| ((map >> 32) as u32 | 1, map as u32);
    let ((a, b), (c, d)) = (halves(first), halves(second));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

/// What world rank `from` has for rank `to`.
fn block(from: usize, to: usize, len: usize) -> Vec<u64> {
    polyrail::bytemuck::pod_collect_to_vec(pattern(from * 251 + to, len * 8))
}

fn serial(operands: impl Iterator<Item = Vec<u64>>, reduction: &impl Reduction<u64>) -> Option<Vec<u64>> {
    operands.reduce(|left, right| left.iter().zip(right).map(|(&left, right)| reduction.combine(left, right)).collect())
}

/// One operation on blocks of about `len` elements.
struct Trial<'a> {
    comm: &'a Comm,
    operation: Operation,
    len: usize,
    me: usize,
    /// The world ranks whose data this rank gets.
    peers: Vec<usize>,
    intra: bool,
}

/// Checks `operation` from every root.
pub(super) fn check(comm: &Comm, operation: Operation, len: usize) -> Result<()> {
    use Operation::*;
    let (me, peers, intra) = (comm.world_rank(), comm.world_ranks().collect(), comm.remote_size().is_none());
    let trial = Trial { comm, operation, len, me, peers, intra };
    match operation {
        Barrier => comm.barrier(),
        Broadcast | Gather | GatherVarying | Scatter | ScatterVarying | Reduce => {
            roots(comm)?.into_iter().try_for_each(|root| trial.rooted(root))
        }
        AllGather | AllGatherVarying => trial.all_gather(),
        AllToAll | AllToAllVarying => trial.all_to_all(),
        Scan | ExclusiveScan if !intra => Ok(()),
        _ => trial.reduce(Sum).and_then(|()| trial.reduce(compose)),
    }
}

/// This rank's argument for each root in turn.
fn roots(comm: &Comm) -> Result<Vec<Root>> {
    let Some(remote_size) = comm.remote_size() else { return Ok((0..comm.size()).map(Root::Rank).collect()) };
    let ours = (0..comm.size()).map(|rank| if rank == comm.rank() { Root::Me } else { Root::Sibling });
    let theirs = (0..remote_size).map(Root::Rank);
    let first = comm.merge(false)?.rank() == comm.rank();
    Ok(if first { ours.chain(theirs).collect() } else { theirs.chain(ours).collect() })
}

impl Trial<'_> {
    #[track_caller]
    fn expect(&self, variant: &str, got: &[u64], expected: &[u64]) {
        let Self { operation, len, comm, .. } = self;
        let wrong = || got.iter().zip(expected).position(|(got, expected)| got != expected);
        assert!(
            got == expected,
            "{operation} {variant} of {len} by {} on {comm:?}: {} elements for {}, wrong from {:?}",
            comm.component(*operation),
            got.len(),
            expected.len(),
            wrong(),
        );
    }

    fn varies(&self) -> bool {
        self.operation.to_string().ends_with("varying")
    }

    /// What travels between two world ranks. In the varying operations some blocks are empty.
    fn block(&self, from: usize, to: usize) -> Vec<u64> {
        block(from, to, if self.varies() { self.len * ((from + 2 * to) % 3) / 2 } else { self.len })
    }

    fn ragged(&self, block: impl Fn(usize) -> Vec<u64>) -> Ragged<u64> {
        let blocks: Vec<_> = self.peers.iter().map(|&peer| block(peer)).collect();
        Ragged { counts: blocks.iter().map(Vec::len).collect(), values: blocks.concat() }
    }

    /// A buffer like `all` that holds only this rank's block.
    fn own_block_of(&self, all: &Ragged<u64>) -> Vec<u64> {
        let keep = |(rank, block): (usize, &[u64])| {
            if rank == self.comm.rank() { block.to_vec() } else { vec![UNTOUCHED; block.len()] }
        };
        all.blocks().enumerate().flat_map(keep).collect()
    }

    fn rooted(&self, root: Root) -> Result<()> {
        let comm = self.comm;
        let (is_root, others_root) = match root {
            Root::Rank(rank) => (self.intra && rank == comm.rank(), Some(self.peers[rank])),
            _ => (root == Root::Me, None),
        };
        let at_root = |all: &[u64]| if is_root { all.to_vec() } else { Vec::new() };
        match self.operation {
            Operation::Broadcast => {
                let expected = others_root.or(is_root.then_some(self.me)).map(|root| self.block(root, 0));
                let mut buffer = if is_root { self.block(self.me, 0) } else { vec![UNTOUCHED; self.len] };
                comm.broadcast(root, &mut buffer)?;
                self.expect("", &buffer, &expected.unwrap_or(vec![UNTOUCHED; self.len]));
            }
            Operation::Reduce => {
                self.reduce_to(root, is_root, Sum)?;
                self.reduce_to(root, is_root, compose)?;
            }
            Operation::Gather | Operation::GatherVarying => {
                let (input, all) = (self.block(self.me, 0), self.ragged(|peer| self.block(peer, 0)));
                let mut output = vec![UNTOUCHED; at_root(&all.values).len()];
                if self.varies() {
                    comm.gather_varying_into(root, &input, &mut output, &all.counts)?;
                    assert_eq!(
                        comm.gather_varying(root, &input)?,
                        if is_root { all.clone() } else { Ragged::default() }
                    );
                } else {
                    comm.gather_into(root, &input, &mut output)?;
                }
                self.expect("apart", &output, &at_root(&all.values));
                if self.intra && !self.varies() {
                    let mut buffer = if is_root { self.own_block_of(&all) } else { input.clone() };
                    comm.gather_in_place(root, &mut buffer)?;
                    self.expect("in place", &buffer, if is_root { &all.values } else { &input });
                }
            }
            _ => {
                let all = self.ragged(|peer| self.block(self.me, peer));
                let expected = others_root.map_or(Vec::new(), |root| self.block(root, self.me));
                let (input, mut output) = (at_root(&all.values), vec![UNTOUCHED; expected.len()]);
                if self.varies() {
                    comm.scatter_varying_into(root, &input, &all.counts, &mut output)?;
                    self.expect("discovered", &comm.scatter_varying(root, &input, &all.counts)?.values, &expected);
                } else {
                    comm.scatter_into(root, &input, &mut output)?;
                }
                self.expect("apart", &output, &expected);
                if self.intra && !self.varies() {
                    let mut buffer = if is_root { input.clone() } else { vec![UNTOUCHED; self.len] };
                    comm.scatter_in_place(root, &mut buffer)?;
                    self.expect("in place", &buffer, if is_root { &input } else { &expected });
                }
            }
        }
        Ok(())
    }

    fn all_gather(&self) -> Result<()> {
        let (comm, input, all) = (self.comm, self.block(self.me, 0), self.ragged(|peer| self.block(peer, 0)));
        let (mut output, mut buffer) = (vec![UNTOUCHED; all.values.len()], self.own_block_of(&all));
        if self.varies() {
            comm.all_gather_varying_into(&input, &mut output, &all.counts)?;
            assert!(comm.all_gather_varying(&input)? == all, "the discovered blocks are wrong");
        } else {
            comm.all_gather_into(&input, &mut output)?;
        }
        self.expect("apart", &output, &all.values);
        if self.intra {
            match self.varies() {
                true => comm.all_gather_varying_in_place(&mut buffer, &all.counts)?,
                false => comm.all_gather_in_place(&mut buffer)?,
            }
            self.expect("in place", &buffer, &all.values);
        }
        Ok(())
    }

    fn all_to_all(&self) -> Result<()> {
        let (mut sent, all) =
            (self.ragged(|peer| self.block(self.me, peer)), self.ragged(|peer| self.block(peer, self.me)));
        let (comm, mut output) = (self.comm, vec![UNTOUCHED; all.values.len()]);
        if self.varies() {
            comm.all_to_all_varying_into(&sent.values, &sent.counts, &mut output, &all.counts)?;
            assert!(comm.all_to_all_varying(&sent.values, &sent.counts)? == all, "the discovered blocks are wrong");
        } else {
            comm.all_to_all_into(&sent.values, &mut output)?;
        }
        self.expect("apart", &output, &all.values);
        if self.intra && !self.varies() {
            comm.all_to_all_in_place(&mut sent.values)?;
            self.expect("in place", &sent.values, &all.values);
        }
        Ok(())
    }

    /// The reduction of the operands of the first `ranks` peers.
    fn total(&self, ranks: usize, len: usize, reduction: &impl Reduction<u64>) -> Option<Vec<u64>> {
        serial(self.peers[..ranks].iter().map(|&peer| block(peer, 0, len)), reduction)
    }

    fn reduce_to(&self, root: Root, is_root: bool, reduction: impl Reduction<u64> + Copy) -> Result<()> {
        let total = is_root.then(|| self.total(self.peers.len(), self.len, &reduction)).flatten();
        let (mut input, mut output) = (self.block(self.me, 0), vec![UNTOUCHED; self.len]);
        self.comm.reduce_into(root, &input, &mut output, reduction)?;
        self.expect("apart", &output, total.as_ref().unwrap_or(&vec![UNTOUCHED; self.len]));
        if self.intra {
            self.comm.reduce_in_place(root, &mut input, reduction)?;
            self.expect("in place", &input, &total.unwrap_or_else(|| self.block(self.me, 0)));
        }
        Ok(())
    }

    fn reduce(&self, reduction: impl Reduction<u64> + Copy) -> Result<()> {
        let (comm, len, rank) = (self.comm, self.len, self.comm.rank());
        let (mut input, mut output) = (self.block(self.me, 0), vec![UNTOUCHED; len]);
        let ranks = match self.operation {
            Operation::ReduceScatter => return self.reduce_scatter(reduction),
            Operation::AllReduce => comm.all_reduce_into(&input, &mut output, reduction).map(|()| self.peers.len()),
            Operation::Scan => comm.scan_into(&input, &mut output, reduction).map(|()| rank + 1),
            _ => comm.exclusive_scan_into(&input, &mut output, reduction).map(|()| rank),
        };
        let total = self.total(ranks?, len, &reduction);
        self.expect("apart", &output, total.as_ref().unwrap_or(&vec![UNTOUCHED; len]));
        match self.operation {
            _ if !self.intra => return Ok(()),
            Operation::AllReduce => comm.all_reduce_in_place(&mut input, reduction)?,
            Operation::Scan => comm.scan_in_place(&mut input, reduction)?,
            _ => comm.exclusive_scan_in_place(&mut input, reduction)?,
        }
        self.expect("in place", &input, &total.unwrap_or_else(|| self.block(self.me, 0)));
        Ok(())
    }

    fn reduce_scatter(&self, reduction: impl Reduction<u64> + Copy) -> Result<()> {
        let (comm, rank, size) = (self.comm, self.comm.rank(), self.comm.size());
        // Both groups of an inter-communicator must be able to divide it.
        let len = self.len * if self.intra { 1 } else { self.peers.len() };
        let total = self.total(self.peers.len(), len * size, &reduction).expect("a group has a rank");
        let (mut input, mut output) = (block(self.me, 0, len * size), vec![UNTOUCHED; len]);
        comm.reduce_scatter_into(&input, &mut output, reduction)?;
        self.expect("apart", &output, &total[rank * len..][..len]);

        let start = |rank: usize| len * rank * rank / size;
        let counts: Vec<_> = (0..size).map(|rank| start(rank + 1) - start(rank)).collect();
        let mut output = vec![UNTOUCHED; counts[rank]];
        comm.reduce_scatter_varying_into(&input, &counts, &mut output, reduction)?;
        self.expect("varying", &output, &total[start(rank)..start(rank + 1)]);

        if self.intra {
            let mut expected = input.clone();
            expected[rank * len..][..len].copy_from_slice(&total[rank * len..][..len]);
            comm.reduce_scatter_in_place(&mut input, reduction)?;
            self.expect("in place", &input, &expected);
        }
        Ok(())
    }
}
