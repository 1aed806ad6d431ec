//! The side that gets and puts.

use polyrail_link::{Direction, Label, Link, Plan, Purpose, Result, Started, Ticket, Token, Transfer};
use polyrail_strategy::Route;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::small::largest_answer;
use super::{PUT_LABEL, RegionKey, Remote, RemoteAction, no_such_region};
use crate::bulk::{Move, Owner, Step};
use crate::inbox::Violation;
use crate::matching::Pattern;
use crate::pump::CPU_PIECE;
use crate::state::{Chore, State};
use crate::wire::{Control, Terms};
use crate::{Borrowed, Context, Core, Memory, OpId, Posted};

struct Lease {
    owner: usize,
    secret: u64,
    /// `None` until the owner has answered.
    terms: Option<Terms>,
    ticket: Ticket,
    /// The way to the owner, while an access needs no notice and no release afterwards.
    plain: Option<Route>,
    /// The moves that wait for the answer.
    waiting: Vec<u32>,
    users: usize,
    recalled: bool,
}

#[derive(Default)]
pub(crate) struct Leases {
    held: Slab<Lease>,
    by_key: FxHashMap<(usize, u64), u32>,
    /// The one that was found last, which saves a run of accesses the hashing.
    latest: u32,
}

impl Leases {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    #[inline(always)]
    fn find(&mut self, owner: usize, secret: u64) -> Option<&Lease> {
        if !self.held.get(self.latest as usize).is_some_and(|lease| lease.owner == owner && lease.secret == secret) {
            self.latest = *self.by_key.get(&(owner, secret))?;
        }
        self.held.get(self.latest as usize)
    }

    fn remove(&mut self, id: u32) -> Lease {
        let lease = self.held.remove(id as usize);
        self.by_key.remove(&(lease.owner, lease.secret));
        lease
    }
}

/// What a move does under a lease.
#[derive(Clone, Copy)]
pub(crate) struct Leased {
    lease: u32,
    action: RemoteAction,
    /// The owner's number for the region, once it has answered.
    pub(crate) region: u32,
    pub(crate) offset: usize,
}

impl Leased {
    /// The label of the chunk that move `id` puts from `at` on.
    pub(crate) fn label(&self, id: u32, at: usize) -> Label {
        Label { message: PUT_LABEL | u64::from(self.region) << 32 | u64::from(id), offset: (self.offset + at) as u64 }
    }
}

impl<L: Link> Core<L> {
    /// Posts a get, put or atomic. Those in flight together have no order.
    #[inline(always)]
    pub fn access(&mut self, remote: Remote<'_>) -> Posted {
        let Remote { key, offset, action, memory } = remote;
        let memory = match memory.into_borrowed() {
            Ok(memory) => match self.access_without_books(key, offset, action, memory) {
                Ok(posted) => return posted,
                Err(memory) => memory.into(),
            },
            Err(memory) => memory,
        };
        Posted::Op(self.access_with_outcome(Remote { key, offset, action, memory }))
    }

    /// Copies on the spot or asks in one frame, where a lease allows that. If not, it hands the memory back.
    #[inline(always)]
    fn access_without_books(
        &mut self,
        key: &RegionKey,
        offset: usize,
        action: RemoteAction,
        memory: Borrowed,
    ) -> Result<Posted, Borrowed> {
        let (owner, local) = (key.owner(), memory.span());
        let direction = match action {
            RemoteAction::Get => Direction::Read,
            RemoteAction::Put => Direction::Write,
            RemoteAction::Atomic(_) => return Err(memory),
        };
        let may_start = self.is_open() && !self.funnelled && (1..=CPU_PIECE).contains(&local.len());
        let Some(Lease { terms: Some(terms), ticket, plain: Some(route), .. }) =
            self.state.leases.find(owner, key.secret)
        else {
            return Err(memory);
        };
        if !may_start || terms.refusal(action, offset, local.len()).is_some() {
            return Err(memory);
        }
        let (rail, region) = (self.gates.rail(route.rail), terms.region);
        let plan = if self.direct && !ticket.is_empty() {
            rail.plan(owner, ticket, local, Purpose::Region)
        } else {
            Plan::Chunks
        };
        if plan == Plan::Chunks && local.len() <= largest_answer(&route.profile, self.state.pending) {
            self.gates.count_bulk(route.rail, local.len());
            let traffic = &mut self.state.peers.get(owner).traffic;
            traffic.accessed.note(local.len());
            traffic.control += 1;
            return Ok(Posted::Op(self.ask(owner, region, offset, action, memory.into())));
        }
        let transfer = Transfer { direction, ticket, offset, local, token: Token(0) };
        // SAFETY: the lease keeps the ticket live and allows the access. A rail that copies is never left pending.
        let copied = plan == Plan::Transfer
            && route.profile.copies_on_cpu
            && unsafe { rail.transfer(owner, transfer) } == Started::Done;
        if !copied {
            return Err(memory);
        }
        self.gates.count_bulk(route.rail, local.len());
        self.state.peers.get(owner).traffic.accessed.note(local.len());
        Ok(Posted::Done)
    }

    /// The same, with an outcome even if it ends at once.
    #[inline(never)]
    pub fn access_with_outcome(&mut self, mut remote: Remote<'_>) -> OpId {
        let (owner, len) = (remote.key.owner(), remote.memory.size());
        if owner == self.state.rank && !self.funnelled && !self.in_task {
            // A program that watches its own word this way is waiting for the peer that writes it.
            self.poll();
        }
        let role = remote.action.role();
        let pattern = Pattern::exact(Context(0), owner, remote.offset as u64);
        let (op, admitted) = self.state.admit(role, pattern, Memory::default());
        admitted.len = len;
        self.state.observe_posted(op);
        let reached = if owner < self.size() { self.reach(Context(0), owner) } else { Err(no_such_region()) };
        let posted = reached.and_then(|()| {
            self.state.peers.get(owner).traffic.accessed.note(len);
            if owner != self.state.rank {
                return self.post_leased(op, remote);
            }
            self.access_locally(&mut remote, true)?;
            self.state.ops[op as usize].memory = remote.memory;
            self.state.finish(op);
            Ok(())
        });
        if let Err(error) = posted {
            self.state.fail(op, error);
        }
        self.settle();
        OpId(op)
    }

    fn post_leased(&mut self, op: u32, remote: Remote<'_>) -> Result<()> {
        let (owner, len) = (remote.key.owner(), remote.memory.size());
        let lease = self.state.lease(owner, remote.key.secret)?;
        let leased = Some(Leased { lease, action: remote.action, region: 0, offset: remote.offset });
        let id = self.state.begin_move(Move {
            step: Step::Attaching,
            leased,
            ..Move::new(Owner::Op(op), owner, remote.memory, len)
        });
        let lease = &mut self.state.leases.held[lease as usize];
        if lease.terms.is_none() {
            lease.waiting.push(id);
        } else {
            self.state.begin_access(id);
        }
        Ok(())
    }
}

impl State {
    /// Starts a move whose lease has been granted.
    fn begin_access(&mut self, id: u32) {
        let moving = &mut self.moves[id as usize];
        let Some(leased) = &mut moving.leased else { return };
        let Lease { terms: Some(terms), ticket, .. } = &self.leases.held[leased.lease as usize] else { return };
        leased.region = terms.region;
        let (peer, Leased { action, region, offset, .. }) = (moving.peer, *leased);
        moving.step = if action == RemoteAction::Put { Step::Putting } else { Step::Receiving };
        match (terms.allow(action, offset, moving.len), action) {
            (Err(error), _) => self.fail_move(id, error),
            _ if moving.len == 0 => self.review(id),
            (_, RemoteAction::Atomic(atomic)) => self.tell(peer, Control::Atomic { region, offset, atomic, id }),
            _ => {
                moving.ticket = Ticket::from_slice(ticket);
                self.hold(id);
                self.add_chore(Chore::Divide(id));
            }
        }
    }

    /// Adds a user to the lease on a region, and asks for it if need be.
    fn lease(&mut self, owner: usize, secret: u64) -> Result<u32> {
        let id = self.leases.by_key.get(&(owner, secret)).copied().unwrap_or_else(|| {
            let (ticket, waiting) = Default::default();
            let lease = Lease { owner, secret, terms: None, ticket, plain: None, waiting, users: 0, recalled: false };
            let id = self.leases.held.insert(lease) as u32;
            self.leases.by_key.insert((owner, secret), id);
            self.tell(owner, Control::Attach { secret, lease: id });
            id
        });
        let lease = &mut self.leases.held[id as usize];
        if lease.recalled {
            return Err(no_such_region());
        }
        lease.users += 1;
        Ok(id)
    }

    /// The owner's answer.
    pub(crate) fn granted(&mut self, peer: usize, id: u32, grant: Option<(Terms, &[u8])>) -> Result<(), Violation> {
        let asked = |lease: &&mut Lease| lease.owner == peer && lease.terms.is_none();
        let lease = self.leases.held.get_mut(id as usize).filter(asked).ok_or(Violation)?;
        if let Some((terms, ticket)) = grant {
            (lease.terms, lease.ticket) = (Some(terms), ticket.into());
            lease.plain =
                self.peers.get(peer).route.filter(|_| !terms.notify && !terms.brief && self.observation.is_none());
        }
        for waiting in std::mem::take(&mut lease.waiting) {
            if grant.is_some() {
                self.begin_access(waiting);
            } else {
                self.fail_move(waiting, no_such_region());
            }
        }
        Ok(())
    }

    pub(crate) fn recalled(&mut self, peer: usize, secret: u64) {
        // A recall that crossed our release may find a newer request, which the owner will deny.
        if let Some(&id) = self.leases.by_key.get(&(peer, secret))
            && self.leases.held[id as usize].terms.is_some()
        {
            self.give_up_lease(id);
        }
    }

    /// Forgets the leases on the regions of a peer that has gone.
    pub(crate) fn drop_leases_from(&mut self, peer: usize) {
        let leases = self.leases.held.iter().filter(|(_, lease)| lease.owner == peer);
        leases.map(|(id, _)| id as u32).collect::<Vec<_>>().into_iter().for_each(|id| self.give_up_lease(id));
    }

    fn give_up_lease(&mut self, id: u32) {
        let lease = &mut self.leases.held[id as usize];
        (lease.recalled, lease.plain) = (true, None);
        self.review_lease(id);
    }

    /// A move under a lease has ended.
    pub(crate) fn end_leased(&mut self, leased: Leased, len: usize, succeeded: bool) {
        let lease = &mut self.leases.held[leased.lease as usize];
        lease.users -= 1;
        if succeeded && lease.terms.is_some_and(|terms| terms.notify) {
            let (owner, wrote) = (lease.owner, leased.action != RemoteAction::Get);
            self.tell(owner, Control::Touched { region: leased.region, offset: leased.offset, len, wrote });
        }
        self.review_lease(leased.lease);
    }

    fn review_lease(&mut self, id: u32) {
        let lease = &self.leases.held[id as usize];
        if lease.users == 0 && (lease.recalled || lease.terms.is_none_or(|terms| terms.brief)) {
            let Lease { owner, terms, .. } = self.leases.remove(id);
            if let (Some(terms), false) = (terms, self.peers.get(owner).is_gone()) {
                self.tell(owner, Control::Release { region: terms.region });
            }
        }
    }
}
