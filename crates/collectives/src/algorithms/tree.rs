//! Algorithms on a binomial tree.

use std::ops::Range;

use super::distances;
use crate::{Call, Peer, Region, Schedule, Side, Team};

/// This rank's place in the tree. Positions count from the root, and a subtree is a run of them.
struct Node<'a> {
    team: &'a Team,
    root: usize,
    position: usize,
    /// The ranks in its subtree, itself included.
    span: usize,
}

impl<'a> Node<'a> {
    fn new(team: &'a Team, root: usize) -> Self {
        let position = team.before(root);
        let reach = if position == 0 { team.size() } else { 1 << position.trailing_zeros() };
        Self { team, root, position, span: reach.min(team.size() - position) }
    }

    fn at(&self, position: usize) -> Peer {
        self.team.peer((self.root + position) % self.team.size())
    }

    fn parent(&self) -> Option<Peer> {
        (self.position > 0).then(|| self.at(self.position & (self.position - 1)))
    }

    /// Each child, the nearest first, with its subtree's place in this one.
    fn children(&self) -> impl DoubleEndedIterator<Item = (Peer, Range<usize>)> {
        distances(self.span).map(|distance| (self.at(self.position + distance), distance..self.span.min(2 * distance)))
    }

    /// The two parts of a buffer in rank order, each with its place in one that starts with the root's block.
    fn rotation(&self, by_rank: Region, by_position: Region) -> [(Region, Region); 2] {
        let (size, root) = (self.team.size(), self.root);
        [(root..size, 0..size - root), (0..root, size - root..size)]
            .map(|(ranks, positions)| (by_rank.blocks(ranks, size), by_position.blocks(positions, size)))
    }
}

pub(super) fn broadcast(call: &Call, schedule: &mut Schedule) {
    let node = Node::new(&call.team, call.root_rank());
    if let Some(parent) = node.parent() {
        schedule.receive(parent, call.output);
        schedule.wait_for_receives();
    }
    node.children().rev().for_each(|(child, _)| schedule.send(child, call.output));
}

pub(super) fn reduce(call: &Call, schedule: &mut Schedule) {
    let (team, root) = (&call.team, call.root_rank());
    // Only the tree of rank 0 has its subtrees in rank order.
    let node = Node::new(team, if call.commutative { root } else { 0 });
    let is_root = call.root().is_none();
    let partial = if is_root || node.span == 1 { call.output } else { schedule.scratch(call.input.len()) };
    let mut total = call.input;
    for (child, _) in node.children() {
        schedule.receive_combining(child, Side::Right, total, partial);
        total = partial;
    }
    match node.parent() {
        Some(parent) => schedule.send(parent, total),
        None if is_root => schedule.copy(total, call.output),
        None => schedule.send(team.peer(root), total),
    }
    if is_root && node.root != root {
        schedule.receive(team.peer(node.root), call.output);
    }
}

/// Room for the blocks of the node's subtree, by position. `own` is this rank's block, and `all` the root's buffer.
fn subtree(node: &Node, schedule: &mut Schedule, own: Region, all: Region) -> Region {
    match (node.position, node.root, node.span) {
        (0, 0, _) => all,
        (1.., _, 1) => own,
        _ => schedule.scratch(node.span * own.len()),
    }
}

pub(super) fn gather(call: &Call, schedule: &mut Schedule) {
    let node = Node::new(&call.team, call.root_rank());
    let blocks = subtree(&node, schedule, call.input, call.output);
    node.children().for_each(|(child, part)| schedule.receive(child, blocks.blocks(part, node.span)));
    schedule.copy(call.input, blocks.block(0, node.span));
    match node.parent() {
        Some(parent) => schedule.send(parent, blocks),
        None => node.rotation(call.output, blocks).into_iter().for_each(|(into, from)| schedule.copy(from, into)),
    }
}

pub(super) fn scatter(call: &Call, schedule: &mut Schedule) {
    let node = Node::new(&call.team, call.root_rank());
    let blocks = subtree(&node, schedule, call.output, call.input);
    match node.parent() {
        Some(parent) => schedule.receive(parent, blocks),
        None => node.rotation(call.input, blocks).into_iter().for_each(|(from, into)| schedule.copy(from, into)),
    }
    node.children().rev().for_each(|(child, part)| schedule.send(child, blocks.blocks(part, node.span)));
    schedule.copy(blocks.block(0, node.span), call.output);
}
