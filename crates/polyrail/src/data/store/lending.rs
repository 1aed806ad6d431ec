//! Lending values to the program.

use std::task::Waker;

use polyrail_data::{Action, HandleId, Mode, SpaceId, StepId, Use};
use polyrail_link::{Error, ErrorKind, Result, Span};
use smallvec::SmallVec;

use super::{Activity, Store};
use crate::data::Work;
use crate::data::pending::Grant;
use crate::data::user_code::{drop_after_unlocking, free_value};
use crate::engine::Core;

/// Where the values of an access are, in the order of its handles.
pub(in crate::data) type Spans = SmallVec<[Span; 4]>;

/// An access's handles, whether it is a task, and its priority.
fn access(action: &Action) -> (&[Use], bool, i32) {
    match action {
        Action::Access { uses, task, priority } => (uses, *task, *priority),
        _ => unreachable!("only an access is lent to the program"),
    }
}

impl Store {
    /// Takes a turn without a step, if there is a good value and nothing to wait for.
    #[inline]
    pub(in crate::data) fn try_hold(&mut self, Use { handle, mode }: Use) -> Option<Span> {
        let (slot, is_write) = (self.slots.of(handle), mode != Mode::Read);
        let span = slot.current().ok().filter(|_| self.ledger.try_take(handle, is_write))?;
        slot.is_modified |= is_write;
        Some(span)
    }

    /// Turns a granted access to one handle into such a turn.
    pub(in crate::data) fn keep_turn(&mut self, core: &mut Core, step: StepId) {
        let step = self.ledger.dismiss(step);
        access(&step.action).0.iter().for_each(|used| self.slots.of(used.handle).poison = None);
        core.announce_change();
    }

    /// Ends such a turn.
    #[inline]
    pub(in crate::data) fn let_go(&mut self, core: &Core, handle: HandleId, interrupted: bool) {
        if interrupted {
            let panicked = ErrorKind::Panicked("a thread panicked while it was writing".into());
            self.slots.of(handle).replaced::<()>(&Err(panicked.into()), core.rank());
        }
        self.ledger.release(handle);
    }

    /// The value of a handle that is about to be replaced. A new copy need not be blank if `incoming` bytes fill it.
    #[inline]
    pub(super) fn provide(&mut self, core: &mut Core, handle: HandleId, incoming: Option<usize>) -> Result<Span> {
        match &self.slots.of(handle).value {
            Some(value) => Ok(value.span),
            None => self.make_copy(core, handle, incoming),
        }
    }

    fn make_copy(&mut self, core: &mut Core, handle: HandleId, incoming: Option<usize>) -> Result<Span> {
        let slot = self.slots.of(handle);
        let span = slot.value.insert(slot.form.blank(incoming.is_none(), |value| free_value(core, value))?).span;
        self.ledger.charge(handle, incoming.or(slot.form.size()).unwrap_or(0));
        Ok(span)
    }

    fn spans(&mut self, core: &mut Core, step: StepId) -> Result<Spans> {
        let mut spans = Spans::new();
        while let Some(&Use { handle, mode }) = access(&self.ledger.step(step).action).0.get(spans.len()) {
            spans.push(match mode {
                Mode::Overwrite => self.provide(core, handle, None)?,
                Mode::Reduce => self.slots.of(handle).contribution(core)?,
                _ => self.slots.of(handle).current()?,
            });
        }
        if let (uses, false, _) = access(&self.ledger.step(step).action) {
            uses.iter().for_each(|used| self.slots.of(used.handle).is_modified |= used.mode != Mode::Read);
        }
        Ok(spans)
    }

    /// The values of a granted access. If they cannot be had, it has ended.
    fn spans_or_end(&mut self, core: &mut Core, step: StepId) -> Result<Spans> {
        self.spans(core, step).inspect_err(|error| self.give_up(core, step, error.clone()))
    }

    /// Ends an access that never had its values. A task has then failed.
    fn give_up(&mut self, core: &mut Core, step: StepId, error: Error) {
        if access(&self.ledger.step(step).action).1 {
            self.end_access(core, step, Err(error));
        } else {
            self.finish(core, step, Ok(0));
        }
    }

    /// The values of an access, once it is granted. Until then, it takes `waker` to wake it when it is.
    pub(in crate::data) fn collect(
        &mut self,
        core: &mut Core,
        step: StepId,
        waker: &mut Option<Waker>,
    ) -> Option<Result<Spans>> {
        if self.ledger.step(step).is_granted() {
            return Some(self.spans_or_end(core, step));
        }
        if let Some(waker) = waker.take() {
            self.set_activity(core, step, Activity::Wake(waker));
        }
        None
    }

    /// Says what goes on when an access is granted, which it may already be.
    pub(in crate::data) fn assign(&mut self, core: &mut Core, step: StepId, activity: Activity) {
        self.bodies += usize::from(matches!(activity, Activity::Run(..)));
        self.set_activity(core, step, activity);
        if self.ledger.step(step).is_granted() {
            self.lend_out(core, step);
        }
    }

    #[inline]
    fn set_activity(&mut self, core: &mut Core, step: StepId, activity: Activity) {
        if let Activity::Wake(waker) = self.activities.replace(step.0, activity) {
            drop_after_unlocking(core, waker);
        }
    }

    pub(super) fn lend_out(&mut self, core: &mut Core, step: StepId) {
        match self.activities.take(step.0) {
            Activity::Nothing | Activity::Resume(_) | Activity::AwaitHeader => {}
            Activity::Wake(waker) => core.wakers().push(waker),
            Activity::Run(flow, body) => {
                self.ledger.closure_is_due(flow.space());
                let (priority, spans) = (access(&self.ledger.step(step).action).2, self.spans(core, step));
                Work { flow, step, priority, spans, body: Some(body) }.dispatch(core);
            }
            Activity::Call(flow, callback) => {
                let grant = self.spans_or_end(core, step).map(|spans| Grant::new(flow.clone(), step, spans));
                self.call_back(core, flow, move || callback(grant));
            }
            Activity::Abandoned => {
                self.give_up(core, step, Error::from(ErrorKind::Cancelled).during("a task that was dropped"));
            }
        }
    }

    pub(in crate::data) fn end_work(&mut self, core: &mut Core, space: SpaceId, step: StepId, result: Result<()>) {
        self.bodies -= 1;
        self.ledger.closure_has_returned(space);
        self.end_access(core, step, result);
    }

    pub(in crate::data) fn end_access(&mut self, core: &mut Core, step: StepId, result: Result<()>) {
        for used in access(&self.ledger.step(step).action).0 {
            match (used.mode, &result) {
                (Mode::Read, _) | (Mode::Reduce, Ok(())) => {}
                (Mode::Reduce, Err(error)) => self.slots.of(used.handle).poison_contribution(core, error),
                _ => self.slots.of(used.handle).replaced(&result, core.rank()),
            }
        }
        self.finish(core, step, result.map(|()| 0));
    }
}
