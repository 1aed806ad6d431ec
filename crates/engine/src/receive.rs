//! The receiver's half of a message: posting, matching and probing.

use bytemuck::Pod;
use polyrail_link::{ErrorKind, Link, ReleaseExcess, Result};

use crate::bulk::{Move, Owner, Step};
use crate::matching::{Body, Message, Offer, Pattern};
use crate::op::{Op, Role, Stage};
use crate::peer::ENVELOPE_COST;
use crate::shutdown::Phase;
use crate::state::{Chore, State};
use crate::wire::Control;
use crate::{Context, Core, Envelope, Memory, OpId};

/// Where a message lands.
pub struct Target {
    /// The memory, which may be larger than the message.
    pub memory: Memory,
    /// The size of an element, which is not 0. The message must be a whole number of them.
    pub element: u32,
}

impl Target {
    /// A target for elements of type `T`.
    #[inline]
    pub fn of<T>(memory: Memory) -> Self {
        let element = const {
            assert!(size_of::<T>() > 0 && size_of::<T>() <= u32::MAX as usize, "an element has 1 byte to 4 GiB");
            size_of::<T>() as u32
        };
        Self { memory, element }
    }
}

/// A message that a matched probe has claimed.
#[derive(Debug)]
pub struct MessageId(u32);

impl<L: Link> Core<L> {
    /// Posts a receive.
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, target: Target) -> OpId {
        self.post_receive(Role::Receive, pattern, target)
    }

    /// Posts a receive that is renewed for as long as the rank runs. Nothing waits for it, and no death fails it.
    pub fn receive_standing(&mut self, pattern: Pattern, target: Target) -> OpId {
        self.state.ops.prefer_standing_slot();
        self.post_receive(Role::Standing, pattern, target)
    }

    /// Takes the oldest message that matches, if it is all here, is whole elements, and no observer must see a receive.
    #[inline(always)]
    pub fn take_arrived<T: Pod>(&mut self, pattern: &Pattern) -> Option<(Vec<T>, Envelope)> {
        let state = &mut self.state;
        let id = state.unexpected.find(pattern).filter(|_| state.observation.is_none())?;
        let Message { pattern, body: Body::Eager(payload), .. } = state.unexpected.get(id) else { return None };
        let elements = Some(payload.chunks_exact(size_of::<T>())).filter(|elements| elements.remainder().is_empty())?;
        let (values, envelope) =
            (elements.map(bytemuck::pod_read_unaligned).collect(), pattern.envelope(payload.len()));
        state.consume_eager(id, envelope.peer, envelope.len);
        self.settle();
        Some((values, envelope))
    }

    /// Cancels the posted receives with exactly that pattern, which only standing receives may use.
    pub fn cancel_standing(&mut self, pattern: Pattern) {
        while let Some(id) = self.state.posted.find_oldest(pattern, &self.state.ops) {
            self.state.withdraw(id, ErrorKind::Cancelled.into());
        }
    }

    #[inline(always)]
    fn post_receive(&mut self, role: Role, pattern: Pattern, target: Target) -> OpId {
        let state = &mut self.state;
        let id = state.admit_receive(role, pattern, target);
        let plain = state.unexpected.is_empty()
            && pattern.peer().and_then(|peer| state.peers.met(peer)).is_some_and(|peer| peer.may_send);
        if plain {
            state.posted.push(pattern, id, &state.ops);
        } else {
            self.match_or_post(id);
        }
        OpId(id)
    }

    #[inline(never)]
    fn match_or_post(&mut self, id: u32) {
        self.state.observe_posted(id);
        let Op { pattern, role, .. } = self.state.ops[id as usize];
        if self.dry_run && role == Role::Receive && pattern.peer() != Some(self.state.rank) {
            return self.receive_zeros(id);
        }
        match self.look_for(&pattern, role) {
            Ok(None) => self.state.posted.push(pattern, id, &self.state.ops),
            Ok(Some(message)) => drop(self.state.receive_stored(id, message)),
            Err(error) => self.state.fail_unposted(id, error),
        }
        self.settle();
    }

    /// The oldest message that matches, or the reason why none will come.
    #[inline(always)]
    fn look_for(&mut self, pattern: &Pattern, role: Role) -> Result<Option<u32>> {
        self.state.check_open_for(pattern.context)?;
        if let Some(message) = self.state.unexpected.find(pattern) {
            return Ok(Some(message));
        }
        match pattern.peer() {
            Some(rank) => {
                self.connect(rank);
                let peer = self.state.peers.get(rank);
                if !peer.may_send_in(pattern.context) {
                    return Err(peer.absence(rank));
                }
                self.state.find_missing_cause(pattern.context, rank).map_or(Ok(None), Err)
            }
            None if role == Role::Standing => Ok(None),
            None => self.watch_any_source(pattern.context).map(|()| None),
        }
    }

    fn probe_for(&mut self, pattern: Pattern) -> Result<Option<(u32, Envelope)>> {
        let found = self.look_for(&pattern, Role::Receive).map_err(|error| error.during(format!("probe of {pattern}")));
        self.settle();
        if matches!(found, Ok(None)) {
            self.state.probes.missed(pattern);
        }
        Ok(found?.map(|id| {
            let message = self.state.unexpected.get(id);
            (id, message.pattern.envelope(message.len))
        }))
    }

    /// The message that a receive would match now.
    pub fn probe(&mut self, pattern: Pattern) -> Result<Option<Envelope>> {
        Ok(self.probe_for(pattern)?.map(|(_, envelope)| envelope))
    }

    /// Takes that message away from every other receive and probe.
    pub fn claim(&mut self, pattern: Pattern) -> Result<Option<(MessageId, Envelope)>> {
        Ok(self.probe_for(pattern)?.map(|(id, envelope)| {
            self.state.unexpected.claim(id);
            (MessageId(id), envelope)
        }))
    }

    /// Receives a claimed message. If it does not fit, it returns to the queue.
    pub fn receive_claimed(&mut self, message: MessageId, target: Target) -> OpId {
        if let Err(error) = self.state.check_open() {
            return self.state.reject(error.during("receive of a probed message"));
        }
        let id = self.state.admit_receive(Role::Receive, self.state.unexpected.get(message.0).pattern, target);
        self.state.observe_posted(id);
        if self.state.receive_stored(id, message.0) {
            self.state.cancelled_claims.remove(&message.0);
        } else {
            self.unclaim(message);
        }
        self.settle();
        OpId(id)
    }

    /// Returns a claimed message to its place in the queue.
    pub fn unclaim(&mut self, message: MessageId) {
        if self.state.phase == Phase::Open {
            if let Some(error) = self.state.cancelled_claims.remove(&message.0) {
                self.state.refuse_cancelled(message.0, error);
            } else {
                let message = self.state.unstore(message.0);
                self.state.offer_again(message);
            }
            self.settle();
        }
    }
}

impl State {
    #[inline(always)]
    fn admit_receive(&mut self, role: Role, pattern: Pattern, target: Target) -> u32 {
        let order = self.serial.wrapping_add(1);
        self.serial = order;
        let (id, op) = self.admit(role, pattern, target.memory);
        (op.stage, op.order, op.element) = (Stage::Posted, order, target.element);
        id
    }

    /// Makes a receive stand for a message, and returns whether that fits. If not, the receive fails.
    #[inline(always)]
    fn bind(&mut self, id: u32, pattern: Pattern, len: usize, order: u64) -> bool {
        let op = &mut self.ops[id as usize];
        (op.pattern, op.len, op.order) = (pattern, len, order);
        // This finds a whole number of elements only if their size is a power of two, and needs no division.
        let mask = op.element as usize - 1;
        (op.memory.plainly_fits(len) && (len | op.element as usize) & mask == 0) || self.make_fit(id)
    }

    #[inline(never)]
    fn make_fit(&mut self, id: u32) -> bool {
        let op = &mut self.ops[id as usize];
        let (message, element) = (op.len, op.element as usize);
        let whole =
            if element.is_power_of_two() { message & (element - 1) == 0 } else { message.is_multiple_of(element) };
        let fits =
            if whole { op.memory.admit(message) } else { Err(ErrorKind::PartialElement { message, element }.into()) };
        fits.map_err(|error| self.fail(id, error)).is_ok()
    }

    /// Takes the oldest posted receive that a message matches and fits.
    #[inline(always)]
    fn take_posted(&mut self, pattern: Pattern, len: usize, order: u64) -> Option<u32> {
        loop {
            let id = self.posted.pop(pattern, &self.ops)?;
            if self.bind(id, pattern, len, order) {
                return Some(id);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn arrive_eagerly(&mut self, pattern: Pattern, payload: &[u8]) {
        let order = self.next_serial();
        match self.take_posted(pattern, payload.len(), order) {
            Some(id) => self.land_eager(id, pattern.sender(), payload),
            None => self.store_eager(pattern.context, pattern.sender(), pattern.envelope(0).tag, payload),
        }
    }

    #[inline(always)]
    fn land_eager(&mut self, id: u32, rank: usize, payload: &[u8]) {
        self.ops[id as usize].memory.write(0, payload);
        self.finish(id);
        self.owe_credit(rank, payload.len());
    }

    /// Notes that an eager message of `len` bytes takes no room here any more.
    #[inline(always)]
    pub(crate) fn owe_credit(&mut self, rank: usize, len: usize) {
        let threshold = self.peers.budget / 4;
        let peer = self.peers.get(rank);
        peer.traffic.received.note(len);
        if peer.add_owed_credit(len) >= threshold {
            self.return_credit(rank);
        }
    }

    /// Frees the credit of a payload of `len` bytes, without counting a message as received.
    pub(crate) fn release_credit(&mut self, rank: usize, len: usize) {
        if self.peers.get(rank).add_owed_credit(len) >= self.peers.budget / 4 {
            self.return_credit(rank);
        }
    }

    #[cold]
    fn return_credit(&mut self, rank: usize) {
        let peer = self.peers.get(rank);
        let owed = std::mem::take(&mut peer.owed);
        if rank == self.rank {
            peer.credit += owed;
        } else if !peer.is_gone() {
            self.tell(rank, Control::Credit(owed));
        }
    }

    /// Stores the latest arrival. Its pattern comes in parts, which travel in registers.
    #[inline(never)]
    fn store_eager(&mut self, context: Context, sender: usize, tag: u64, payload: &[u8]) {
        let (pattern, order) = (Pattern::exact(context, sender, tag), self.serial);
        if !self.hears(pattern.sender()) {
            return;
        } else if !self.is_receivable(pattern.context) {
            return self.refuse_message(Message {
                pattern,
                len: payload.len(),
                order,
                body: Body::Eager(Default::default()),
            });
        }
        let budget = self.peers.budget;
        let stored = &mut self.peers.get(pattern.sender()).stored;
        if *stored + payload.len() + ENVELOPE_COST > budget {
            return self.lose(pattern.sender(), "it sent more than its credit");
        }
        if self.phase != Phase::Open {
            self.store(Message { pattern, len: payload.len(), order, body: Body::Eager(payload.into()) }, false);
            return;
        }
        *stored += payload.len() + ENVELOPE_COST;
        self.totals.store(payload.len());
        self.unexpected.push_eager(pattern, order, payload);
        self.probe_waiters.wake_matching(pattern, &mut self.wakers);
        self.changed();
    }

    /// Drops a stored eager message, which has been copied out.
    #[inline(always)]
    fn consume_eager(&mut self, stored: u32, rank: usize, len: usize) {
        self.unexpected.remove_eager(stored);
        self.totals.unstore(len);
        self.peers.get(rank).stored -= len + ENVELOPE_COST;
        self.owe_credit(rank, len);
    }

    /// Matches a message that is not eager, or else stores it and returns its number.
    pub(crate) fn arrive(&mut self, message: Message) -> Option<u32> {
        self.match_or_store(message, false)
    }

    /// The same for a message that has matched before.
    pub(crate) fn offer_again(&mut self, message: Message) {
        let lender = if let Body::Lent(op) = message.body { Some(op) } else { None };
        if let (Some(stored), Some(op)) = (self.match_or_store(message, true), lender) {
            self.ops[op as usize].stage = Stage::Lent(stored);
        }
    }

    fn match_or_store(&mut self, message: Message, returned: bool) -> Option<u32> {
        let Some(id) = self.take_posted(message.pattern, message.len, message.order) else {
            return self.store(message, returned);
        };
        self.deliver(id, message);
        None
    }

    #[inline]
    fn store(&mut self, message: Message, returned: bool) -> Option<u32> {
        if !self.is_receivable(message.pattern.context) {
            self.refuse_message(message);
            return None;
        } else if self.check_open_for(message.pattern.context).is_err() {
            self.discard(message);
            return None;
        }
        self.probe_waiters.wake_matching(message.pattern, &mut self.wakers);
        let (rank, mut retractable) = (message.pattern.sender(), None);
        match &message.body {
            Body::Eager(payload) => self.peers.get(rank).stored += payload.len() + ENVELOPE_COST,
            Body::Offered(offer) => retractable = Some((rank, offer.serial)),
            Body::Announced(_) | Body::Lent(_) | Body::GivenBack(_) => {}
        }
        self.totals.store(message.stored_bytes());
        let id = if returned { self.unexpected.put_back(message) } else { self.unexpected.push(message) };
        self.offers.extend(retractable.map(|offer| (offer, id)));
        self.changed();
        Some(id)
    }

    #[inline]
    pub(crate) fn unstore(&mut self, id: u32) -> Message {
        let mut message = self.unexpected.remove(id);
        self.totals.unstore(message.stored_bytes());
        let rank = message.pattern.sender();
        match &mut message.body {
            Body::Eager(payload) => self.peers.get(rank).stored -= payload.len() + ENVELOPE_COST,
            Body::Offered(offer) => {
                self.offers.remove(&(rank, offer.serial));
                self.offers.release_excess();
                if std::mem::take(&mut offer.holds_credit) {
                    self.peers.get(rank).stored -= message.len + ENVELOPE_COST;
                    self.release_credit(rank, message.len);
                }
            }
            Body::Announced(_) | Body::Lent(_) | Body::GivenBack(_) => {}
        }
        message
    }

    /// Gives a stored message to a receive that is in no queue. Returns whether it fitted.
    #[inline(always)]
    fn receive_stored(&mut self, id: u32, stored: u32) -> bool {
        let &Message { pattern, len, order, .. } = self.unexpected.get(stored);
        let fits = self.bind(id, pattern, len, order);
        match &self.unexpected.get(stored).body {
            _ if !fits => {}
            Body::Eager(payload) => {
                self.ops[id as usize].memory.write(0, payload);
                self.consume_eager(stored, pattern.sender(), len);
                self.finish(id);
            }
            _ => {
                let message = self.unstore(stored);
                self.deliver(id, message);
            }
        }
        fits
    }

    #[inline(never)]
    fn deliver(&mut self, id: u32, message: Message) {
        let rank = message.pattern.sender();
        match message.body {
            Body::Eager(payload) => self.land_eager(id, rank, &payload),
            Body::Offered(offer) => self.take_offer(id, rank, offer),
            Body::Announced(announcement) => {
                self.ops[id as usize].stage = Stage::Waiting;
                self.add_chore(Chore::JoinMulticast(id, announcement));
            }
            Body::Lent(send) => {
                self.peers.get(rank).traffic.received.note(message.len);
                self.copy_between(id, send);
                self.finish(send);
                self.finish(id);
            }
            Body::GivenBack(first) if self.ops[first as usize].is_done() => self.inherit(id, first),
            Body::GivenBack(first) => {
                self.ops[id as usize].stage = Stage::Inheriting(first);
                self.heirs.insert(first, id);
            }
        }
    }

    fn take_offer(&mut self, id: u32, rank: usize, offer: Offer) {
        let (op, peer) = (&mut self.ops[id as usize], self.peers.get(rank));
        peer.traffic.received.note(op.len);
        if offer.tiny {
            op.memory.write(0, &offer.trailing);
            if !peer.is_gone() {
                self.tell(rank, Control::Moved { id: offer.sender, bytes: offer.trailing.len() });
            }
            self.finish(id);
        } else if peer.is_gone() {
            let error = peer.absence(rank);
            self.fail(id, error);
        } else {
            let mut receiving = Move::new(Owner::Op(id), rank, std::mem::take(&mut op.memory), op.len);
            (receiving.remote, receiving.element) = (offer.sender, op.element);
            (receiving.step, receiving.ticket) = (Step::Receiving, offer.trailing);
            let id = self.begin_move(receiving);
            self.hold(id);
            self.add_chore(Chore::Divide(id));
        }
    }

    pub(crate) fn copy_between(&mut self, to: u32, from: u32) {
        if let Some([to, from]) = self.ops.pair(to, from) {
            to.memory.copy_from(&from.memory, to.len, to.element as usize);
        }
    }
}
