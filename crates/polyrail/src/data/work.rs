//! Running the program's closures, outside the engine's lock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;

use polyrail_data::{SpaceId, StepId};
use polyrail_link::{Error, ErrorKind, Result, Span};

use super::Flow;
use super::store::{Spans, Store};
use super::user_code::{after_unlocking, guarded, log_panic};
use crate::engine::{Core, EngineId};

pub(super) type Body = Box<dyn FnOnce(&[Span]) -> Result<()> + Send>;

thread_local! {
    /// The flow whose closure this thread is running.
    static INSIDE: Cell<Option<(EngineId, SpaceId)>> = const { Cell::new(None) };
    /// While this thread is in an executor, the work that has become ready meanwhile.
    static BACKLOG: RefCell<Option<VecDeque<Work>>> = const { RefCell::new(None) };
}

pub(super) fn is_inside(flow: &Flow) -> bool {
    INSIDE.get() == Some(flow.identity())
}

fn run_inside(flow: &Flow, what: &str, code: impl FnOnce() -> Result<()>) -> Result<()> {
    let outer = INSIDE.replace(Some(flow.identity()));
    let result = guarded(what, code);
    INSIDE.set(outer);
    result
}

/// A task whose data is ready. An [executor](Flow::executor) gets it. Dropped without being run, the task has failed.
pub struct Work {
    pub(super) flow: Flow,
    pub(super) step: StepId,
    pub(super) priority: i32,
    pub(super) spans: Result<Spans>,
    /// `None` once it has ended.
    pub(super) body: Option<Body>,
}

impl Work {
    /// The task's priority. Higher is more urgent.
    pub fn priority(&self) -> i32 {
        self.priority
    }

    /// Runs the task on this thread, and releases its data. A panic in the task stops here.
    pub fn run(mut self) {
        let body = self.body.take();
        self.end(run_inside(&self.flow, "a task", || match (&self.spans, body) {
            (Ok(spans), Some(body)) => body(spans),
            (spans, _) => spans.clone().map(drop),
        }));
    }

    fn end(&self, result: Result<()>) {
        self.flow.with(|store, core| store.end_work(core, self.flow.space(), self.step, result));
    }

    /// Gives it to its executor once the lock is released, or else makes it a callback.
    pub(super) fn dispatch(self, core: &mut Core) {
        if self.flow.options().executor.is_some() {
            after_unlocking(core, move || self.spawn());
        } else {
            core.defer(Box::new(move |_| self.run()));
        }
    }

    /// An executor that runs work on the spot would otherwise recurse once for each task of a chain.
    fn spawn(self) {
        let mut next = BACKLOG.with_borrow_mut(|backlog| match backlog {
            Some(backlog) => {
                backlog.push_back(self);
                None
            }
            None => {
                *backlog = Some(VecDeque::new());
                Some(self)
            }
        });
        while let Some(work) = next {
            if let Some(executor) = work.flow.options().executor.clone() {
                log_panic("the executor", || executor(work));
                // This may be the last reference to it.
                log_panic("the executor's destructor", || drop(executor));
            }
            next = BACKLOG.with_borrow_mut(|backlog| {
                backlog.take_if(|backlog| backlog.is_empty());
                backlog.as_mut()?.pop_front()
            });
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if let Some(body) = self.body.take() {
            log_panic("a task's destructor", || drop(body));
            self.end(Err(Error::from(ErrorKind::Cancelled).during("a task that its executor dropped")));
        }
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("priority", &self.priority).finish_non_exhaustive()
    }
}

impl Store {
    /// Makes `callback` one of the engine's, which the flow counts as unfinished until it has returned.
    pub(super) fn call_back(&mut self, core: &mut Core, flow: Flow, callback: impl FnOnce() + Send + 'static) {
        self.ledger.closure_is_due(flow.space());
        core.defer(Box::new(move |_| {
            let result = run_inside(&flow, "a callback", || {
                callback();
                Ok(())
            });
            flow.with(|store, core| {
                result.err().into_iter().for_each(|error| store.ledger.note_failure(flow.space(), error));
                store.ledger.closure_has_returned(flow.space());
                core.announce_change();
            });
        }));
    }
}
