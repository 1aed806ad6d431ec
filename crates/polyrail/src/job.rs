//! The owner of a rank's engine.

use std::fmt::Display;

use polyrail_link::{Error, ErrorKind, Result};

use crate::engine::Driver;
use crate::{Builder, Comm, Engine};

/// This rank's membership of a job. Communicators and requests may outlive it, and then give errors.
///
/// Dropping it [shuts down](Self::shutdown) and prints any error. Dropped in a panic, it tells the other ranks that
/// this one has failed.
#[derive(Debug)]
#[must_use = "dropping the job shuts it down"]
pub struct Job {
    world: Comm,
    running: bool,
}

impl Job {
    pub(crate) fn new(world: Comm) -> Self {
        Self { world, running: true }
    }

    /// Starts from the program's own configuration, strategy, transports or exchange.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The communicator of all ranks.
    pub fn world(&self) -> Comm {
        self.world.clone()
    }

    /// This rank's engine.
    pub fn engine(&self) -> &Engine {
        self.world.engine()
    }

    /// Runs `body` on the world, and then [shuts down](Self::shutdown). If it fails, this rank [aborts](Self::abort)
    /// instead, so that the other ranks' errors name the cause.
    ///
    /// ```
    /// let errors = polyrail::testing::Ranks::new(2).run_jobs(|job| {
    ///     let outcome: Result<(), Box<dyn std::error::Error>> = job.run(|world| match world.rank() {
    ///         0 => Err("the input is missing".into()),
    ///         _ => Ok(world.barrier()?),
    ///     });
    ///     outcome.unwrap_err().to_string()
    /// });
    /// assert_eq!(errors[1], "barrier: rank 0 has failed: the input is missing");
    /// ```
    pub fn run<T, E: From<Error> + Display>(self, body: impl FnOnce(Comm) -> Result<T, E>) -> Result<T, E> {
        match body(self.world()) {
            Ok(value) => Ok(self.shutdown().map(|()| value)?),
            Err(error) => {
                self.abort(&error.to_string());
                Err(error)
            }
        }
    }

    /// Delivers what was sent, lets what was posted finish, and leaves the job.
    ///
    /// It waits for as long as a live rank may still post the receive for a pending send, or the send for a pending
    /// receive, unless `POLYRAIL_SHUTDOWN_TIMEOUT` is set. In a forked child it does nothing.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unmatched`] names the operations and messages that never matched.
    pub fn shutdown(mut self) -> Result<()> {
        self.leave(Driver::shut_down)
    }

    fn leave(&mut self, how: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        self.running = false;
        let result = how(self.world.driver());
        if !self.world.driver().with(|core| core.is_forked()) {
            self.engine().report_exit(self.world.rank());
        }
        result
    }

    /// The same without blocking the executor. If the future is dropped, shutdown goes on.
    pub fn shutdown_async(self) -> impl Future<Output = Result<()>> + Send + 'static {
        let (sender, receiver) = futures_channel::oneshot::channel();
        let spawned = polyrail_progress::spawn_thread(move || sender.send(self.shutdown()));
        async move {
            spawned.map_err(|cause| Error::transport(cause).during("starting the thread that shuts down"))?;
            receiver.await.unwrap_or_else(|_| Err(ErrorKind::Panicked("shutdown panicked".into()).into()))
        }
    }

    /// Leaves the job at once, and fails every operation that other ranks have with this one, with `cause`.
    pub fn abort(mut self, cause: &str) {
        self.fail(cause);
    }

    fn fail(&mut self, cause: &str) {
        // What never matched is only a consequence now.
        let _ = self.leave(|driver| driver.give_up(cause));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.running && std::thread::panicking() {
            self.fail("it panicked");
        } else if let Some(Err(error)) = self.running.then(|| self.leave(Driver::shut_down)) {
            eprintln!("polyrail: rank {}: {error}", self.world.rank());
        }
    }
}
