//! Who gets a multicast from whom: the sender's orders, given what its recipients have said.
//!
//! The tree is binomial. The sender has place 0, the recipients follow most urgent first, and a parent has its child's
//! place without the highest bit. A note touches only its recipient and those that waited for it.

use super::{Note, Order};

pub(super) const ROOT: usize = 0;

fn parent(place: usize) -> usize {
    place - (1 << place.ilog2())
}

/// The lowest place whose parent is this recipient.
pub(super) fn first_child(place: usize) -> usize {
    place + (2 << place.ilog2())
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// It has not asked for the value.
    Silent,
    /// It waits to be given a source.
    Ready,
    Fetching,
    /// It has the value, and may have to pass it on.
    Received,
    /// It has been told that there is no value.
    Withdrawn,
    Ended,
}

struct Node {
    rank: usize,
    standing: Standing,
    /// Whether it is left out of the tree, since it had no room when it was asked.
    late: bool,
    /// The descendants that wait to learn whether it can be their source.
    dependants: Vec<usize>,
}

impl Node {
    /// Whether a relay may still be needed for it.
    fn is_unserved(&self) -> bool {
        !self.late && !matches!(self.standing, Standing::Received | Standing::Ended)
    }
}

pub(super) struct Tree {
    nodes: Vec<Node>,
    unserved: usize,
    /// The recipients that have not ended.
    remaining: usize,
    /// What every recipient is told, once it is known that there will be no value.
    withdrawal: Option<Order>,
    orders: Vec<(usize, Order)>,
}

impl Tree {
    pub(super) fn new(root: usize, recipients: impl Iterator<Item = usize>) -> Self {
        let node = |rank| Node { rank, standing: Standing::Silent, late: false, dependants: Vec::new() };
        let mut nodes: Vec<Node> = [root].into_iter().chain(recipients).map(node).collect();
        nodes[ROOT].standing = Standing::Fetching;
        let count = nodes.len() - 1;
        Self { nodes, unserved: count, remaining: count, withdrawal: None, orders: Vec::new() }
    }

    pub(super) fn rank(&self, place: usize) -> usize {
        self.nodes[place].rank
    }

    /// Whether every recipient has said its last, and has been given its last order.
    pub(super) fn has_ended(&self) -> bool {
        self.remaining == 0
    }

    /// The orders that are due, each with the place that it is for.
    pub(super) fn take_orders(&mut self) -> Vec<(usize, Order)> {
        std::mem::take(&mut self.orders)
    }

    /// There will be no value.
    pub(super) fn withdraw(&mut self, cause: Option<Vec<u8>>) {
        self.withdrawal = Some(Order::Withdrawn(cause));
        self.direct_all();
    }

    pub(super) fn hear(&mut self, place: usize, note: Note) {
        let node = &mut self.nodes[place];
        let was_unserved = node.is_unserved();
        match (note, node.standing) {
            (Note::Ready, Standing::Silent) => node.standing = Standing::Ready,
            (Note::Later, Standing::Silent) => node.late = true,
            (Note::Received, _) => node.standing = Standing::Received,
            (Note::Declined, _) => (node.standing, self.remaining) = (Standing::Ended, self.remaining - 1),
            _ => {}
        }
        let served = was_unserved && !node.is_unserved();
        self.unserved -= usize::from(served);
        if served && self.unserved == 0 { self.direct_all() } else { self.direct(place) }
    }

    fn direct_all(&mut self) {
        (1..self.nodes.len()).for_each(|place| self.direct(place));
    }

    /// Gives a recipient the order that is due, if any, and then does so for those that waited for it.
    fn direct(&mut self, place: usize) {
        let Node { rank, standing, late, .. } = self.nodes[place];
        match (standing, self.withdrawal.clone()) {
            (Standing::Ready | Standing::Fetching, Some(withdrawal)) => {
                self.order(place, withdrawal, Standing::Withdrawn);
            }
            (Standing::Ready, None) => {
                let source = if late { ROOT } else { self.nearest_ancestor(place) };
                if matches!(self.nodes[source].standing, Standing::Silent | Standing::Ready) {
                    return self.nodes[source].dependants.push(place);
                }
                self.order(place, Order::Source(self.rank(source)), Standing::Fetching);
                self.orders.push((source, Order::Serve(rank)));
            }
            (Standing::Received, _) if late || self.unserved == 0 => {
                self.order(place, Order::Dismissed, Standing::Ended);
                self.remaining -= 1;
            }
            _ => {}
        }
        std::mem::take(&mut self.nodes[place].dependants).into_iter().for_each(|dependant| self.direct(dependant));
    }

    fn order(&mut self, place: usize, order: Order, standing: Standing) {
        self.orders.push((place, order));
        self.nodes[place].standing = standing;
    }

    /// The nearest that is in the tree, or may still join it.
    fn nearest_ancestor(&self, mut place: usize) -> usize {
        loop {
            place = parent(place);
            if !self.nodes[place].late && self.nodes[place].standing != Standing::Ended {
                return place;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each recipient's rank is its place.
    fn tree(recipients: usize) -> Tree {
        Tree::new(0, 1..=recipients)
    }

    fn orders_after(tree: &mut Tree, place: usize, note: Note) -> Vec<(usize, Order)> {
        tree.hear(place, note);
        tree.take_orders()
    }

    #[test]
    fn a_recipient_waits_for_its_ancestors_and_skips_those_that_are_out() {
        let mut tree = tree(7);
        assert_eq!(orders_after(&mut tree, 7, Note::Ready), []);
        assert_eq!(orders_after(&mut tree, 3, Note::Later), []);
        let through_1 = [(1, Order::Source(0)), (0, Order::Serve(1)), (7, Order::Source(1)), (1, Order::Serve(7))];
        assert_eq!(orders_after(&mut tree, 1, Note::Ready), through_1);
        assert_eq!(orders_after(&mut tree, 3, Note::Ready), [(3, Order::Source(0)), (0, Order::Serve(3))]);
        assert_eq!(orders_after(&mut tree, 6, Note::Ready), []);
        assert_eq!(orders_after(&mut tree, 2, Note::Declined), [(6, Order::Source(0)), (0, Order::Serve(6))]);
    }

    /// Work that grew with the square of this number would take many minutes.
    #[test]
    fn each_of_many_recipients_gets_one_source_and_one_dismissal() {
        const MANY: usize = 200_000;
        let mut tree = tree(MANY);
        for note in [Note::Ready, Note::Received] {
            (1..=MANY).rev().for_each(|place| tree.hear(place, note));
        }
        let (mut sources, mut dismissals) = (vec![Vec::new(); MANY + 1], vec![0; MANY + 1]);
        for (place, order) in tree.take_orders() {
            match order {
                Order::Source(rank) => sources[place].push(rank),
                order => dismissals[place] += usize::from(order == Order::Dismissed),
            }
        }
        assert!(
            tree.has_ended() && (1..=MANY).all(|place| sources[place] == [parent(place)] && dismissals[place] == 1)
        );
    }
}
