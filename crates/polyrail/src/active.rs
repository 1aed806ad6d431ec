//! Active messages: a standing receive for each handler, so that they keep the order and the flow control of the rest.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard, PoisonError};

use bytemuck::Pod;
use polyrail_engine::{Channel, Outcome, Pattern};
use polyrail_link::unwind::catch_panic;
use polyrail_link::{Error, ErrorKind, Result};

use crate::engine::Core;
use crate::receive::{finish_vec, fresh};
use crate::{Comm, Status};

/// The messages that one handler takes before other callbacks get their turn.
const BURST: usize = 256;

struct Handler<T> {
    comm: Comm,
    pattern: Pattern,
    wanted: Arc<AtomicBool>,
    /// Whether the next message is one that is no whole number of elements, and is to be thrown away.
    skipping: bool,
    #[expect(clippy::type_complexity, reason = "it is the signature of `register`")]
    call: Box<dyn FnMut(&Comm, Vec<T>, Status) + Send>,
}

impl Comm {
    /// Calls `handler` for each message that is sent to this rank with [`handler(id)`](crate::Destination::handler).
    ///
    /// It runs as a [callback](crate::Request::detach) does, and sees each sender's messages in order. Those that came
    /// before it was registered are kept for it.
    ///
    /// # Errors
    ///
    /// If `id` has a handler already.
    pub fn register<T: Pod>(&self, id: u64, handler: impl FnMut(&Comm, Vec<T>, Status) + Send + 'static) -> Result<()> {
        let failed = |error: Error| error.during(format!("registering handler {id}"));
        if !self.driver().with(|core| core.is_open()) {
            return Err(failed(ErrorKind::ShutDown.into()));
        }
        let wanted = match self.handlers().entry(id) {
            Entry::Occupied(_) => return Err(failed(Error::invalid("that id has a handler already"))),
            Entry::Vacant(place) => Arc::clone(place.insert(Arc::new(AtomicBool::new(true)))),
        };
        let (comm, pattern) = (self.clone(), self.handler_pattern(id));
        Box::new(Handler { comm, pattern, wanted, skipping: false, call: Box::new(handler) }).serve(None);
        Ok(())
    }

    /// Removes the handler of `id`, and returns whether there was one. It still gets a message that had matched.
    pub fn unregister(&self, id: u64) -> bool {
        let Some(wanted) = self.handlers().remove(&id) else { return false };
        // The engine's lock orders this against the handler's next receive.
        wanted.store(false, Ordering::Relaxed);
        self.driver().hand_over(|core| core.cancel_standing(self.handler_pattern(id)));
        true
    }

    fn handlers(&self) -> MutexGuard<'_, HashMap<u64, Arc<AtomicBool>>> {
        self.0.handlers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn handler_pattern(&self, id: u64) -> Pattern {
        Pattern::new(self.0.context.with(Channel::Active), None, Some(id))
    }
}

impl<T: Pod> Handler<T> {
    /// Handles `outcome` and the messages that are waiting behind it, and then waits for the next.
    fn serve(mut self: Box<Self>, mut outcome: Option<Outcome>) {
        let mut budget = if outcome.is_some() { BURST } else { 0 };
        let op = loop {
            if let Some(outcome) = outcome {
                self.handle(outcome);
            }
            while budget > 0
                && !self.skipping
                && let Some((data, envelope)) = self.comm.driver().with(
                    #[inline(always)]
                    |core| if self.is_wanted(core) { core.take_arrived(&self.pattern) } else { None },
                )
            {
                self.call(data, self.comm.arrival(envelope));
                budget -= 1;
            }
            let target = if self.skipping { fresh::<u8>() } else { fresh::<T>() };
            let posted = self.comm.driver().with(|core| {
                let op = self.is_wanted(core).then(|| core.receive_standing(self.pattern, target))?;
                Some((op, if budget > 0 { core.take(op) } else { None }))
            });
            match posted {
                None => return,
                Some((op, None)) => break op,
                Some((_, taken)) => (outcome, budget) = (taken, budget - 1),
            }
        };
        let driver = Arc::clone(&self.comm.engine().driver);
        driver.hand_over(|core| core.detach(op, Box::new(|outcome| self.serve(Some(outcome)))));
    }

    #[inline]
    fn is_wanted(&self, core: &Core) -> bool {
        core.is_open() && self.wanted.load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn call(&mut self, data: Vec<T>, status: Status) {
        if let Err(cause) = catch_panic(|| (self.call)(&self.comm, data, status)) {
            polyrail_link::log!(ERROR, cause, "handler {} panicked; it still gets later messages", status.tag);
        }
    }

    fn handle(&mut self, outcome: Outcome) {
        match (outcome.result, std::mem::take(&mut self.skipping)) {
            (Ok(envelope), false) => {
                let mut data = Vec::new();
                let status = finish_vec(&mut data, &self.comm, envelope, outcome.blob);
                self.call(data, status);
            }
            (Ok(_), true) => {}
            (Err(error), skipped) => {
                self.skipping = matches!(error.kind(), ErrorKind::PartialElement { .. });
                if matches!(error.kind(), ErrorKind::OutOfMemory { .. }) {
                    self.wanted.store(false, Ordering::Relaxed);
                }
                if !skipped {
                    self.comm.driver().with(|core| core.note_unobserved(&error));
                }
            }
        }
    }
}
