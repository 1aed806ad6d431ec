//! The owner's side of a region.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use polyrail_link::{Access, Error, ErrorKind, Exposure, Link, Result, Span};
use polyrail_strategy::Place;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use super::exposed::Exposed;
use super::{Atomic, Exposing, RegionKey, Registration, Remote, RemoteAction, no_such_region};
use crate::bulk::{Move, Owner, Stream, Way};
use crate::inbox::Violation;
use crate::matching::Pattern;
use crate::op::{Notify, Role};
use crate::state::{Chore, State};
use crate::wire::{Control, Terms};
use crate::{Callback, Context, Core, Memory, OpId};

struct Region {
    memory: Exposed,
    secret: u64,
    terms: Terms,
    /// By rail. `None` where the rail declined.
    exposures: FxHashMap<usize, Option<Exposure>>,
    lessees: FxHashSet<usize>,
    /// Gets being served, and puts being placed.
    holds: usize,
    closing: bool,
    /// Whether the chore that frees it has been added.
    ending: bool,
    /// The operation that waits for the close.
    close: Option<u32>,
    /// Transfers that the owner has not asked about, and the operations that ask.
    notices: VecDeque<Notice>,
    listeners: VecDeque<u32>,
}

/// A range of the access that starts at `offset` in a region, and that the initiator's move `id` makes.
pub(crate) struct Request {
    pub(crate) region: u32,
    pub(crate) offset: usize,
    pub(crate) range: Range<usize>,
    pub(crate) id: u32,
}

#[derive(Clone, Copy)]
struct Notice {
    peer: usize,
    offset: usize,
    len: usize,
    wrote: bool,
}

#[derive(Default)]
pub(crate) struct Regions {
    open: Slab<Region>,
    by_secret: FxHashMap<u64, u32>,
    /// The chunks of puts that rails are placing, by region, initiator's move, offset and length, with the initiator.
    placing: FxHashMap<(u32, u32, usize, usize), usize>,
}

impl Regions {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    fn find(&mut self, secret: u64) -> Option<&mut Region> {
        self.open.get_mut(*self.by_secret.get(&secret)? as usize)
    }

    /// Checks that `peer` holds a lease that allows an access.
    #[inline(always)]
    fn check(
        &mut self,
        peer: usize,
        id: u32,
        action: RemoteAction,
        offset: usize,
        len: usize,
    ) -> Result<&mut Region, Violation> {
        let allowed = |region: &&mut Region| {
            region.lessees.contains(&peer) && region.terms.refusal(action, offset, len).is_none()
        };
        self.open.get_mut(id as usize).filter(allowed).ok_or(Violation)
    }
}

impl<L: Link> Core<L> {
    pub(super) fn open_region(&mut self, memory: Exposed, exposing: Exposing, mut secret: u64) -> Result<RegionKey> {
        self.state.check_open().map_err(|error| error.during("exposing a region"))?;
        let (regions, span) = (&mut self.state.regions, memory.span());
        while regions.by_secret.contains_key(&secret) {
            secret = secret.wrapping_add(1);
        }
        let id = regions.open.vacant_key() as u32;
        let terms = Terms {
            region: id,
            len: span.len(),
            writable: exposing.access == Access::ReadWrite,
            misalignment: (span.as_ptr().addr() % 8) as u8,
            notify: exposing.notify,
            brief: exposing.registration == Registration::PerTransfer,
        };
        let (exposures, lessees, notices, listeners) = Default::default();
        regions.open.insert(Region {
            memory,
            secret,
            terms,
            exposures,
            lessees,
            holds: 0,
            closing: false,
            ending: false,
            close: None,
            notices,
            listeners,
        });
        regions.by_secret.insert(secret, id);
        if exposing.registration == Registration::Eager && self.may_touch_rails() {
            (0..self.gates.rail_count()).for_each(|rail| _ = self.registered(id, rail));
        }
        Ok(RegionKey { owner: self.state.rank as u64, secret, len: span.len() as u64 })
    }

    /// The region's exposure on that rail, made if need be.
    fn registered(&mut self, id: u32, rail: usize) -> Option<&Exposure> {
        let Region { memory, terms, exposures, .. } = &mut self.state.regions.open[id as usize];
        let register = || self.direct.then(|| memory.register(self.gates.rail(rail), terms.writable)).flatten();
        exposures.entry(rail).or_insert_with(register).as_ref()
    }

    pub(crate) fn grant(&mut self, peer: usize, secret: u64, lease: u32) {
        let Some(route) = self.connect(peer) else { return };
        let Some(region) = self.state.regions.find(secret).filter(|region| !region.closing) else {
            return self.state.tell(peer, Control::Deny { lease });
        };
        region.lessees.insert(peer);
        let terms = region.terms;
        let ticket =
            self.registered(terms.region, route.rail).map(|exposure| exposure.ticket.clone()).unwrap_or_default();
        self.state.post_letter(peer, Place::First, Control::Grant { lease, terms }, &ticket);
    }

    /// Ends access to a region of this rank. The operation ends when all transfers have.
    pub fn close_region(&mut self, key: &RegionKey) -> OpId {
        let state = &mut self.state;
        let op = state.admit_local(Role::Close);
        match state.regions.find(key.secret) {
            Some(region) => {
                region.close = Some(op);
                let id = region.terms.region;
                state.recall(id);
            }
            None => state.end_composite(op, Ok(())),
        }
        self.settle();
        OpId(op)
    }

    /// Waits for the next finished transfer on a region of this rank that asked to hear of them.
    ///
    /// The outcome's tag is twice the offset, plus one if the transfer wrote.
    pub fn next_notice(&mut self, key: &RegionKey) -> OpId {
        let state = &mut self.state;
        let op = state.admit_local(Role::Notice);
        state.ops[op as usize].order = key.secret;
        match state.regions.find(key.secret) {
            Some(region) if region.terms.notify => {
                region.listeners.push_back(op);
                let id = region.terms.region;
                state.hand_out_notices(id);
            }
            Some(_) => state.fail(op, Error::invalid("the region was exposed without `notify`")),
            None => state.fail(op, no_such_region()),
        }
        OpId(op)
    }

    /// An access to a region of this rank. The owner's own are not noticed.
    pub fn access_locally(&mut self, remote: &mut Remote<'_>, noticed: bool) -> Result<()> {
        let Remote { key, offset, action, ref mut memory } = *remote;
        let region = self.state.regions.find(key.secret).filter(|region| !region.closing).ok_or_else(no_such_region)?;
        let len = memory.size();
        region.terms.allow(action, offset, len)?;
        match action {
            RemoteAction::Get => memory.copy_from(&region.memory.part(offset, len), len, 1),
            RemoteAction::Put => {
                region.memory.part(offset, len).copy_from(memory, len, 1);
                // Peers may read the region directly, and a finished put is visible to them.
                fence(Ordering::SeqCst);
            }
            RemoteAction::Atomic(atomic) => memory.write(0, &region.memory.apply(offset, atomic)),
        }
        if noticed && region.terms.notify {
            region.notices.push_back(Notice { peer: self.state.rank, offset, len, wrote: action != RemoteAction::Get });
            let id = region.terms.region;
            self.state.hand_out_notices(id);
        }
        Ok(())
    }
}

impl State {
    pub(crate) fn attach(&mut self, peer: usize, secret: u64, lease: u32) {
        self.add_chore(Chore::Grant { peer, secret, lease });
    }

    /// The range, for use at once, if `peer`'s lease allows the access.
    #[inline(always)]
    pub(super) fn leased_memory(
        &mut self,
        peer: usize,
        region: u32,
        action: RemoteAction,
        offset: usize,
        len: usize,
    ) -> Result<Memory, Violation> {
        Ok(self.regions.check(peer, region, action, offset, len)?.memory.part(offset, len))
    }

    pub(crate) fn serve_put(
        &mut self,
        peer: usize,
        region: u32,
        offset: usize,
        id: u32,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        self.leased_memory(peer, region, RemoteAction::Put, offset, bytes.len())?.write(0, bytes);
        self.tell(peer, Control::Moved { id, bytes: bytes.len() });
        Ok(())
    }

    pub(crate) fn place_put(&mut self, peer: usize, region: u32, offset: usize, len: usize, id: u32) -> Option<Span> {
        let key = (region, id, offset, len);
        // A landing does not name its peer, so the same chunk from a second peer is staged instead.
        if self.regions.placing.contains_key(&key) {
            return None;
        }
        let found = self.regions.check(peer, region, RemoteAction::Put, offset, len).ok()?;
        found.holds += 1;
        let span = found.memory.span().part(offset, len);
        self.regions.placing.insert(key, peer);
        Some(span)
    }

    pub(crate) fn put_landed(&mut self, region: u32, id: u32, offset: usize, len: usize, outcome: Result<()>) {
        let Some(peer) = self.regions.placing.remove(&(region, id, offset, len)) else { return };
        match outcome {
            Ok(()) => self.tell(peer, Control::Moved { id, bytes: len }),
            Err(error) => self.lose(peer, &error.to_string()),
        }
        self.let_go_of_region(region);
    }

    /// Does the target's part of a get, or the half of a put that the initiator left to it.
    pub(crate) fn serve(
        &mut self,
        peer: usize,
        action: RemoteAction,
        request: Request,
        ticket: &[u8],
    ) -> Result<(), Violation> {
        let Request { region, offset, range, id } = request;
        let found = self.regions.check(peer, region, action, offset, range.end)?;
        let memory = found.memory.part(offset, range.end);
        if range.is_empty() || (action == RemoteAction::Put && ticket.is_empty()) {
            return Err(Violation);
        }
        found.holds += 1;
        let serving = Move::new(Owner::Region(region), peer, memory, range.end);
        let serving = self.begin_move(Move { remote: id, remaining: range.len(), ..serving });
        let way = if action == RemoteAction::Get { Way::Offered(ticket.into()) } else { Way::Read(ticket.into()) };
        self.add_stream(Stream::new(serving, range, way));
        Ok(())
    }

    pub(crate) fn serve_atomic(
        &mut self,
        peer: usize,
        region: u32,
        offset: usize,
        atomic: Atomic,
        id: u32,
    ) -> Result<(), Violation> {
        let old =
            self.regions.check(peer, region, RemoteAction::Atomic(atomic), offset, 8)?.memory.apply(offset, atomic);
        self.post_letter(peer, Place::First, Control::Reply { id }, &old);
        Ok(())
    }

    pub(crate) fn touched(
        &mut self,
        peer: usize,
        region: u32,
        offset: usize,
        len: usize,
        wrote: bool,
    ) -> Result<(), Violation> {
        let found = self.regions.check(peer, region, RemoteAction::Get, offset, len)?;
        if !found.terms.notify {
            return Err(Violation);
        }
        found.notices.push_back(Notice { peer, offset, len, wrote });
        self.hand_out_notices(region);
        Ok(())
    }

    fn hand_out_notices(&mut self, id: u32) {
        while let region = &mut self.regions.open[id as usize]
            && let (Some(&notice), Some(&listener)) = (region.notices.front(), region.listeners.front())
        {
            region.notices.pop_front();
            region.listeners.pop_front();
            let op = &mut self.ops[listener as usize];
            let tag = (notice.offset as u64) << 1 | u64::from(notice.wrote);
            (op.pattern, op.len) = (Pattern::exact(Context(0), notice.peer, tag), notice.len);
            self.finish(listener);
        }
    }

    pub(crate) fn withdraw_notice(&mut self, op: u32, error: Error) {
        if let Some(region) = self.regions.find(self.ops[op as usize].order) {
            region.listeners.retain(|&listener| listener != op);
        }
        self.fail(op, error);
    }

    /// Undoes a wait for a notice, and keeps the notice if it had come.
    pub(crate) fn give_back_notice(&mut self, id: u32, release: Callback) {
        let op = &mut self.ops[id as usize];
        op.notify = Notify::Callback(release);
        if !op.is_done() {
            return self.withdraw_notice(id, ErrorKind::Cancelled.into());
        }
        if let (None, Some(region)) = (&op.error, self.regions.find(op.order)) {
            let crate::Envelope { peer, tag, len } = op.pattern.envelope(op.len);
            region.notices.push_front(Notice { peer, offset: (tag >> 1) as usize, len, wrote: tag & 1 == 1 });
            let region = region.terms.region;
            self.hand_out_notices(region);
        }
        self.notify(id);
    }

    pub(crate) fn released(&mut self, peer: usize, region: u32) -> Result<(), Violation> {
        self.regions.check(peer, region, RemoteAction::Get, 0, 0)?.lessees.remove(&peer);
        self.review_region(region);
        Ok(())
    }

    pub(crate) fn let_go_of_region(&mut self, id: u32) {
        self.regions.open[id as usize].holds -= 1;
        self.review_region(id);
    }

    fn region_ids(&self) -> Vec<u32> {
        self.regions.open.iter().map(|(id, _)| id as u32).collect()
    }

    /// Takes back the leases of a peer that has gone.
    pub(crate) fn drop_lessee(&mut self, peer: usize) {
        for id in self.region_ids() {
            self.regions.open[id as usize].lessees.remove(&peer);
            self.review_region(id);
        }
    }

    pub(crate) fn close_regions(&mut self) {
        self.region_ids().into_iter().for_each(|id| self.recall(id));
    }

    /// Ends every region, now that the rails are gone.
    pub(crate) fn end_regions(&mut self) {
        self.region_ids().into_iter().for_each(|id| self.end_region(id));
    }

    fn recall(&mut self, id: u32) {
        let region = &mut self.regions.open[id as usize];
        if !std::mem::replace(&mut region.closing, true) {
            let secret = region.secret;
            region.lessees.clone().into_iter().for_each(|peer| self.tell(peer, Control::Recall { secret }));
        }
        self.review_region(id);
    }

    /// Revokes and closes, as far as either is due.
    fn review_region(&mut self, id: u32) {
        let region = &mut self.regions.open[id as usize];
        if !region.lessees.is_empty() || region.holds > 0 || !(region.closing || region.terms.brief) {
            return;
        }
        let closing = region.closing;
        let ending = std::mem::replace(&mut region.ending, closing);
        for (rail, exposure) in std::mem::take(&mut region.exposures) {
            exposure.into_iter().for_each(|exposure| self.add_chore(Chore::Revoke { rail, exposure: exposure.id }));
        }
        if closing && !ending {
            self.add_chore(Chore::EndRegion(id));
        }
    }

    /// Frees a region whose exposures have been revoked.
    pub(crate) fn end_region(&mut self, id: u32) {
        let region = self.regions.open.remove(id as usize);
        self.regions.by_secret.remove(&region.secret);
        region.listeners.into_iter().for_each(|op| self.fail(op, no_such_region()));
        region.close.into_iter().for_each(|op| self.end_composite(op, Ok(())));
        self.changed();
    }
}
