//! This rank's values, and the loop that carries out the ledger's steps.
//!
//! All of it runs under the engine's lock, by whoever posts or polls, so no transfer ever waits for a callback. A value
//! is touched only by a step that the ledger has granted it to.

mod communicators;
mod divergence;
mod dry_run;
mod express;
mod lending;
mod merged;
mod receive;
mod send;
mod slot;
mod stall;
mod wire;

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

pub(super) use lending::Spans;
use polyrail_data::{Action, Event, HandleId, Ledger, SpaceId, StepId, TicketId};
use polyrail_engine::Service;
use polyrail_link::{Nap, Result, Settings};

use self::communicators::Communicators;
use self::divergence::{DRAIN, Divergences};
use self::dry_run::Traffic;
use self::express::{MAILBOX, Mailboxes};
use self::slot::Slot;
use self::stall::StallTimer;
use self::wire::Wires;
use super::Flow;
use super::form::Form;
use super::pending::Grant;
use super::user_code::drop_after_unlocking;
use super::value::Value;
use super::work::Body;
use crate::engine::Core;
use crate::rails::AnyRail;

/// What goes on when a step is ready.
#[derive(Default)]
pub(super) enum Activity {
    #[default]
    Nothing,
    Wake(Waker),
    Run(Flow, Body),
    Call(Flow, Box<dyn FnOnce(Result<Grant>) + Send>),
    Abandoned,
    /// The transfer on that wire, which has begun without its turn or without room.
    Resume(u32),
    /// The receive was posted before its turn, and goes on when its header arrives.
    AwaitHeader,
}

/// Who hears that a ticket is complete.
#[derive(Default)]
pub(super) enum Listener {
    #[default]
    Nobody,
    Wake(Waker),
    Call(Flow, Box<dyn FnOnce(Result<usize>) + Send>),
    Gone,
}

/// What the store adds to each of the ledger's numbers.
#[derive(Default)]
struct Table<T>(Vec<T>);

impl<T: Default> Table<T> {
    #[inline]
    fn set(&mut self, index: u32, entry: T) {
        self.replace(index, entry);
    }

    #[inline]
    fn replace(&mut self, index: u32, entry: T) -> T {
        if self.0.len() <= index as usize {
            self.0.resize_with(index as usize + 1, T::default);
        }
        std::mem::replace(&mut self.0[index as usize], entry)
    }

    /// Frees the entries from `capacity` on, whose numbers the ledger no longer uses.
    #[inline]
    fn shrink_to(&mut self, capacity: usize) {
        if self.0.len() > capacity {
            self.0.truncate(capacity);
            self.0.shrink_to_fit();
        }
    }

    #[inline]
    fn take(&mut self, index: u32) -> T {
        self.0.get_mut(index as usize).map(std::mem::take).unwrap_or_default()
    }
}

impl Table<Option<Slot>> {
    #[inline]
    fn of(&mut self, handle: HandleId) -> &mut Slot {
        self.0[handle.0 as usize].as_mut().expect("the handle is registered")
    }
}

pub(super) struct Store {
    pub(super) ledger: Ledger,
    slots: Table<Option<Slot>>,
    activities: Table<Activity>,
    listeners: Table<Listener>,
    wires: Wires,
    mailboxes: Mailboxes,
    communicators: Communicators,
    divergences: Divergences,
    stall_timer: Option<StallTimer>,
    /// Since when the program has been blocked while a receive waits for room.
    throttled_since: Option<std::time::Instant>,
    /// The tasks with bodies that have not ended.
    bodies: usize,
    dry_run: Option<Traffic>,
}

impl Store {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            ledger: Ledger::new(settings),
            slots: Table::default(),
            activities: Table::default(),
            listeners: Table::default(),
            wires: Wires::default(),
            mailboxes: Mailboxes::default(),
            communicators: Communicators::default(),
            divergences: Divergences::default(),
            stall_timer: None,
            throttled_since: None,
            bodies: 0,
            dry_run: settings.fake_size.map(|_| Traffic::default()),
        }
    }

    /// Uses the store, and then carries out whatever has become possible.
    #[inline(always)]
    pub(super) fn enter<T>(core: &mut Core, action: impl FnOnce(&mut Self, &mut Core) -> T) -> T {
        core.serve(|store: &mut Self, core| {
            let result = action(store, core);
            if store.ledger.is_astir() {
                store.settle(core);
            }
            store.say_if_busy(core);
            result
        })
    }

    #[inline(always)]
    fn say_if_busy(&self, core: &mut Core) {
        core.set_service_busy(self.ledger.has_transfers() || self.bodies > 0);
    }

    #[inline(never)]
    fn settle(&mut self, core: &mut Core) {
        loop {
            if let Some(event) = self.ledger.next_event() {
                match event {
                    Event::Ready(step) => self.begin(core, step),
                    Event::Completed(ticket) => self.complete(core, ticket),
                    Event::Drained(handle) => self.drained(core, handle),
                }
            } else if let Some((cookie, outcome)) = core.next_report() {
                match cookie {
                    MAILBOX.. => self.open_mailbox(core, cookie - MAILBOX, outcome),
                    DRAIN.. => self.divergences.continue_drain(core, cookie - DRAIN, outcome),
                    _ => self.reported(core, cookie, outcome),
                }
            } else if self.ledger.make_room() {
                core.announce_change();
            } else if self.ledger.has_lingering() && !core.is_open() {
                // No poll will come.
                self.ledger.close_lingering();
            } else {
                break;
            }
        }
        if self.ledger.has_lingering() {
            core.remind_service();
        }
        self.release_memory();
    }

    /// Shrinks the tables to the ledger's capacities, after a burst.
    #[inline]
    pub(super) fn release_memory(&mut self) {
        let [handle_capacity, step_capacity, ticket_capacity] = self.ledger.release_memory();
        self.slots.shrink_to(handle_capacity);
        self.activities.shrink_to(step_capacity);
        self.listeners.shrink_to(ticket_capacity);
    }

    #[inline(never)]
    fn begin(&mut self, core: &mut Core, step: StepId) {
        let result = match self.ledger.step(step).action {
            Action::Access { .. } => return self.lend_out(core, step),
            Action::Send { .. } | Action::Confirm { .. } | Action::Receive { .. } => return self.transfer(core, step),
            Action::Copy { from, to } => self.copy(core, from, to),
            Action::Fold(handle) => self.slots.of(handle).fold(core),
            Action::Observe(handle) => self.slots.of(handle).current().map(drop),
            Action::Recover(handle) => {
                let slot = self.slots.of(handle);
                slot.is_modified |= slot.poison.take().is_some();
                Ok(())
            }
            Action::Discard(handle) => {
                self.slots.of(handle).discard(core);
                self.ledger.refund(handle);
                Ok(())
            }
            Action::Keep(handle) => {
                self.ledger.refund(handle);
                Ok(())
            }
        };
        self.finish(core, step, result.map(|()| 0));
    }

    #[inline]
    fn finish(&mut self, core: &mut Core, step: StepId, result: Result<usize>) {
        self.ledger.finish(step, result);
        core.announce_change();
    }

    fn copy(&mut self, core: &mut Core, from: HandleId, to: HandleId) -> Result<()> {
        let source = self.slots.of(from).current();
        let spans = source.and_then(|source| Ok((source, self.provide(core, to, None)?)));
        let slot = self.slots.of(to);
        // SAFETY: the step has both, and they were checked to have one shape and one type.
        let result = spans.and_then(|(from, to)| unsafe { slot.form.copy(core, from, to) });
        slot.replaced(&result, core.rank());
        result
    }

    pub(super) fn form(&self, handle: HandleId) -> &Form {
        &self.slots.0[handle.0 as usize].as_ref().expect("the handle is registered").form
    }

    /// Takes `value` only if it succeeds.
    pub(super) fn register(
        &mut self,
        space: SpaceId,
        form: &Arc<Form>,
        tag: u64,
        owner: usize,
        value: &mut Option<Value>,
        adopted: bool,
    ) -> Result<HandleId> {
        let handle = self.ledger.register(space, tag, owner, form.size().unwrap_or(0), form.reduction.is_some())?;
        self.slots.set(handle.0, Some(Slot::new(Arc::clone(form), tag, value.take(), adopted)));
        Ok(handle)
    }

    pub(super) fn begin_unregistering(&mut self, handle: HandleId) {
        self.slots.of(handle).awaited = true;
        self.ledger.retire(handle);
    }

    pub(super) fn finish_unregistering(&mut self, handle: HandleId) -> Option<Slot> {
        if self.slots.of(handle).awaited {
            return None;
        }
        self.ledger.remove(handle);
        self.slots.take(handle.0)
    }

    fn drained(&mut self, core: &mut Core, handle: HandleId) {
        if std::mem::take(&mut self.slots.of(handle).awaited) {
            return core.announce_change();
        }
        self.ledger.remove(handle);
        self.slots.take(handle.0).into_iter().for_each(|slot| slot.free(core));
    }

    /// If it is not, this takes `waker` to wake it when it is.
    #[inline]
    pub(super) fn is_complete(&mut self, core: &mut Core, ticket: TicketId, waker: &mut Option<Waker>) -> bool {
        let complete = self.ledger.is_complete(ticket);
        if let Some(waker) = waker.take_if(|_| !complete) {
            self.listen(core, ticket, Listener::Wake(waker));
        }
        complete
    }

    pub(super) fn listen(&mut self, core: &mut Core, ticket: TicketId, listener: Listener) {
        if let Listener::Wake(waker) = self.listeners.replace(ticket.0, listener) {
            drop_after_unlocking(core, waker);
        }
        if self.ledger.is_complete(ticket) {
            self.complete(core, ticket);
        }
    }

    fn complete(&mut self, core: &mut Core, ticket: TicketId) {
        match self.listeners.take(ticket.0) {
            Listener::Nobody => {}
            Listener::Wake(waker) => core.wakers().push(waker),
            Listener::Call(flow, callback) => {
                let result = self.ledger.redeem(ticket);
                self.call_back(core, flow, move || callback(result));
            }
            Listener::Gone => self.ledger.write_off(ticket),
        }
    }
}

impl Service<AnyRail> for Store {
    fn as_any(&mut self) -> &mut dyn Any {
        self
    }

    fn cache_hits(&self) -> u64 {
        self.ledger.cache_hits
    }

    fn advance(&mut self, core: &mut Core) {
        self.ledger.close_lingering();
        self.settle(core);
        self.say_if_busy(core);
    }

    fn prepare_sleep(&mut self, core: &mut Core) -> Nap {
        self.release_memory();
        self.check_copy_limit(core).min(self.check_for_stall(core))
    }

    fn close(&mut self, core: &mut Core) {
        let unreceived = self.wires.unreceived();
        self.ledger.take_failures().into_iter().chain(unreceived).for_each(|error| core.note_unobserved(&error));
        if let Some(traffic) = &self.dry_run {
            eprintln!(
                "polyrail: DRY RUN as rank {} of {}, so the results are not real. {traffic}",
                core.rank(),
                core.size()
            );
        }
    }
}
