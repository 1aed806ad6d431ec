//! The thread that runs a rank's cases, so that one which hangs can be left behind.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use polyrail::settings::Progress;
use polyrail::{Comm, Job, Result};

/// How the complaint about a missed deadline begins.
pub(crate) const HANG: &str = "it hangs";

/// The job under test, if one is running. Both the worker and its owner can end it.
#[derive(Clone, Default)]
pub(crate) struct Slot(Arc<Mutex<Option<Job>>>);

impl Slot {
    pub(crate) fn world(&self) -> Option<Comm> {
        self.0.lock().expect("nothing panics with the slot").as_ref().map(Job::world)
    }

    pub(crate) fn replace(&self, job: Option<Job>) -> Option<Job> {
        std::mem::replace(&mut self.0.lock().expect("nothing panics with the slot"), job)
    }

    pub(crate) fn shut_down(&self) -> Result<()> {
        self.replace(None).map_or(Ok(()), Job::shutdown)
    }
}

type Order = Box<dyn FnOnce(&Slot) + Send>;

pub(crate) struct Worker {
    orders: Sender<Order>,
    slot: Slot,
}

impl Worker {
    pub(crate) fn new(rank: usize) -> Self {
        let ((orders, inbox), slot) = (mpsc::channel(), Slot::default());
        let its_slot = slot.clone();
        let thread = std::thread::Builder::new().name(format!("rank {rank}"));
        thread.spawn(move || serve(&inbox, &its_slot)).expect("a thread for the cases");
        Self { orders, slot }
    }

    /// Runs `work`, and returns what went wrong, if anything did.
    pub(crate) fn perform(
        &self,
        deadline: Duration,
        work: impl FnOnce(&Slot) -> Result<()> + Send + 'static,
    ) -> Option<String> {
        let (answer, answered) = mpsc::channel();
        let order = move |slot: &Slot| {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(slot).map_err(|error| error.to_string())));
            _ = answer.send(outcome.unwrap_or_else(|panic| Err(describe(&*panic))).err());
        };
        _ = self.orders.send(Box::new(order));
        answered.recv_timeout(deadline).unwrap_or_else(|_| Some(format!("{HANG}: still running after {deadline:?}")))
    }

    /// Aborts the job, which releases the ranks that wait for this one, and this rank's own case if it hangs.
    pub(crate) fn abort(&self) {
        if let Some(job) = self.slot.replace(None) {
            // The engine may be what hangs.
            std::thread::spawn(|| job.abort("its part of the case failed"));
        }
    }
}

fn serve(inbox: &Receiver<Order>, slot: &Slot) {
    const PAUSE: Duration = Duration::from_micros(200);
    loop {
        // With manual progress, slower ranks may still need this one to move what it has sent.
        let manual = slot.world().filter(|world| world.engine().settings().progress == Progress::Manual);
        match inbox.recv_timeout(if manual.is_some() { PAUSE } else { Duration::MAX }) {
            Ok(order) => order(slot),
            Err(RecvTimeoutError::Timeout) => manual.iter().for_each(|world| _ = world.engine().progress(16)),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    format!("it panicked: {}", text.unwrap_or("with no message"))
}
