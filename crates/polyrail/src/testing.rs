//! Parallel unit tests under plain `cargo test`.
//!
//! ```
//! let sums = polyrail::testing::ranks(4, |world| {
//!     world.to((world.rank() + 1) % 4).start(vec![world.rank()]).detach(|sent| assert!(sent.is_ok()));
//!     world.from_any().recv_value::<usize>().unwrap().0
//! });
//! assert_eq!(sums, [3, 0, 1, 2]);
//! ```
//!
//! The ranks are threads, over the transport that the settings select. With the `sim` feature, `sim:SEED` is a tight
//! and erratic network.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use polyrail_link::{Config, Error, Result};

use crate::{Builder, Comm, Engine, Job};

/// Runs `body` on `size` ranks, and returns what each returned. For a body that uses `?`, take [`try_ranks`].
///
/// # Panics
///
/// As [`Ranks::run`].
pub fn ranks<T: Send>(size: usize, body: impl Fn(Comm) -> T + Sync) -> Vec<T> {
    Ranks::new(size).run(body)
}

/// Runs a `body` that may fail on `size` ranks, as [`Ranks::try_run`] does.
///
/// ```
/// let outcome = polyrail::testing::try_ranks(2, |world| {
///     world.to(world.rank() + 1).send_value(1u8)?;
///     world.barrier()
/// });
/// assert_eq!(outcome.unwrap_err().to_string(), "on rank 1, send: there is no rank 2 among 2");
/// ```
pub fn try_ranks<T: Send>(size: usize, body: impl Fn(Comm) -> Result<T> + Sync) -> Result<Vec<T>> {
    Ranks::new(size).try_run(body)
}

/// A job of threads, with options.
#[must_use]
pub struct Ranks {
    size: usize,
    config: Config,
    is_synchronous: bool,
    deadline: Duration,
    customise: Box<dyn Fn(Builder) -> Builder + Sync>,
}

impl Ranks {
    /// `size` ranks with default settings, and a minute to finish.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            config: Config::default(),
            is_synchronous: false,
            deadline: Duration::from_secs(60),
            customise: Box::new(|builder| builder),
        }
    }

    /// The values for settings.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Makes every send wait for its receive, which shows a program that depends on buffering as a deadlock.
    pub fn synchronous(self) -> Self {
        Self { is_synchronous: true, ..self }
    }

    /// After this long, every operation fails, so that a deadlock fails the test, with what each rank waited for.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Adds to each rank's builder, for a strategy or a transport of the test's own.
    pub fn builder(self, customise: impl Fn(Builder) -> Builder + Sync + 'static) -> Self {
        let earlier = self.customise;
        Self { customise: Box::new(move |builder| customise(earlier(builder))), ..self }
    }

    /// Runs `body` on every rank and shuts each down. Returns what each returned.
    ///
    /// # Panics
    ///
    /// With the first rank's panic, at the deadline, or if a rank cannot start or leaves something unmatched.
    pub fn run<T: Send>(&self, body: impl Fn(Comm) -> T + Sync) -> Vec<T> {
        self.try_run(|world| Ok(body(world))).unwrap_or_else(|error| panic!("{error}"))
    }

    /// The same, for a body that may fail. A rank that does aborts, so that no other waits for it.
    ///
    /// # Errors
    ///
    /// The first error of a body or a shutdown, with the rank put before its operation.
    pub fn try_run<T: Send>(&self, body: impl Fn(Comm) -> Result<T> + Sync) -> Result<Vec<T>> {
        let (first_error, first_panic) = (OnceLock::new(), FirstPanic::default());
        let values = self.on_threads(&first_panic, |job| {
            let rank = job.world().rank();
            let note = |error: Error| first_error.get_or_init(|| on_rank(rank, error)).to_string();
            // Each cause is noted before the other ranks hear of it, since what they then report is only its echo.
            match catch_unwind(AssertUnwindSafe(|| body(job.world()))) {
                Ok(Ok(value)) => return job.shutdown().map(|()| value).map_err(note).ok(),
                Ok(Err(error)) => job.abort(&note(error)),
                Err(panic) => {
                    if first_error.get().is_none() {
                        first_panic.note(panic);
                    }
                    job.abort("it panicked");
                }
            }
            None
        });
        first_panic.resume();
        first_error.into_inner().map_or_else(|| Ok(values.into_iter().flatten().collect()), Err)
    }

    /// The same as [`run`](Self::run), for a body that shuts down or aborts by itself.
    pub fn run_jobs<T: Send>(&self, body: impl Fn(Job) -> T + Sync) -> Vec<T> {
        let first_panic = FirstPanic::default();
        let values = self.on_threads(&first_panic, body);
        first_panic.resume();
        values
    }

    /// The values of the ranks that did not panic.
    fn on_threads<T: Send>(&self, first_panic: &FirstPanic, body: impl Fn(Job) -> T + Sync) -> Vec<T> {
        let engines = Mutex::new(BTreeMap::new());
        let config = if self.is_synchronous { self.config.clone().synchronous(true) } else { self.config.clone() };
        let run_rank = |exchange| {
            let job = (self.customise)(Job::builder().config(config.clone())).exchange(exchange).init();
            let job = job.unwrap_or_else(|error| panic!("a rank could not start: {error}"));
            lock(&engines).insert(job.world().rank(), job.engine().clone());
            body(job)
        };
        std::thread::scope(|scope| {
            let (running, all_done) = mpsc::channel::<()>();
            let spawn = |(rank, exchange)| {
                let running = running.clone();
                let run = || {
                    let _running = running;
                    catch_unwind(AssertUnwindSafe(|| run_rank(exchange))).map_err(|panic| first_panic.note(panic)).ok()
                };
                std::thread::Builder::new()
                    .name(format!("rank {rank}"))
                    .spawn_scoped(scope, run)
                    .expect("a thread for each rank")
            };
            let threads: Vec<_> =
                polyrail_bootstrap::in_process(self.size).into_iter().enumerate().map(spawn).collect();
            drop(running);
            if all_done.recv_timeout(self.deadline) == Err(mpsc::RecvTimeoutError::Timeout) {
                self.time_out(&lock(&engines), first_panic);
            }
            threads.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect()
        })
    }

    fn time_out(&self, engines: &BTreeMap<usize, Engine>, first_panic: &FirstPanic) {
        let mut report = format!("the ranks were still running after {:?}\n", self.deadline);
        for (rank, engine) in engines {
            report
                .extend(engine.driver.with(|core| core.describe_waits()).map(|waits| format!("rank {rank}:\n{waits}")));
        }
        // A panic that is resumed prints nothing.
        eprint!("{report}");
        first_panic.note(Box::new(report));
        // What never matched is in the report.
        engines.values().for_each(|engine| _ = engine.driver.give_up("the test's deadline has passed"));
    }
}

fn on_rank(rank: usize, error: Error) -> Error {
    let operation = error.operation().map(|operation| format!(", {operation}")).unwrap_or_default();
    error.during(format!("on rank {rank}{operation}"))
}

#[derive(Default)]
struct FirstPanic(Mutex<Option<Box<dyn Any + Send>>>);

impl FirstPanic {
    fn note(&self, panic: Box<dyn Any + Send>) {
        lock(&self.0).get_or_insert(panic);
    }

    fn resume(self) {
        if let Some(panic) = lock(&self.0).take() {
            resume_unwind(panic);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
