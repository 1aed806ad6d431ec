//! Starts the ranks of a job on this host, and serves them PMI-1. This is `polyrail run` as a library.
//!
//! ```
//! let outcome = polyrail_launch::Launch::new("sh", 2).args(["-c", "exit $PMI_RANK"]).run()?;
//! assert_eq!(outcome.code(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cores;
mod job;
mod keeper;
mod openmp;
mod outcome;
mod output;
mod process;
mod rank;
mod recipients;
mod root_cause;
mod server;
mod signals;
mod witness;

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

pub use outcome::Outcome;
use polyrail_link::{Error, Result};
use rustix::event::PollFd;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// The most ranks that one launch starts.
pub const MAX_RANKS: usize = 4096;

/// A job to start on this host.
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    /// Never empty.
    programs: Vec<Program>,
    variables: Vec<(OsString, OsString)>,
    keep_going: bool,
    bind: bool,
    /// Whether the one process is another launcher, which starts the ranks.
    delegates: bool,
    deadline: Option<Duration>,
}

#[derive(Clone, Debug)]
struct Program {
    path: OsString,
    ranks: usize,
    args: Vec<OsString>,
}

impl Launch {
    /// `ranks` copies of `program`, which is looked up in `PATH` unless it contains a slash.
    pub fn new(program: impl Into<OsString>, ranks: usize) -> Self {
        Self {
            programs: vec![Program { path: program.into(), ranks, args: Vec::new() }],
            variables: Vec::new(),
            keep_going: false,
            bind: true,
            delegates: false,
            deadline: None,
        }
    }

    /// Copies of `program` that another launcher starts, such as `mpiexec -n 4`.
    ///
    /// That launcher binds the ranks, and ends them all when one fails. The [`Outcome`] has only its status.
    pub fn through(launcher: &Command, program: impl Into<OsString>) -> Self {
        let variables = launcher.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect();
        let launch = Self { variables, delegates: true, ..Self::new(launcher.get_program(), 1) };
        launch.args(launcher.get_args()).args([program])
    }

    /// Adds `ranks` copies of another `program` to the job, after the ranks that it has so far (MPMD).
    pub fn add_program(mut self, program: impl Into<OsString>, ranks: usize) -> Self {
        // To mpiexec, 0 means one for each core, so that is left for `run` to refuse.
        if self.delegates && ranks > 0 {
            return self.args([":", "-n", &ranks.to_string()]).args([program]);
        }
        self.programs.push(Program { path: program.into(), ranks, args: Vec::new() });
        self
    }

    /// Adds arguments for every rank of the program that was named last.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.programs.last_mut().expect("a launch has a program").args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable for every rank, on top of this process's.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Whether the other ranks run on when one fails. By default they are ended.
    pub fn keep_going(mut self, keep_going: bool) -> Self {
        self.keep_going = keep_going;
        self
    }

    /// Whether the calling thread's cores are divided among the ranks, when they fit. By default they are.
    pub fn bind(mut self, bind: bool) -> Self {
        self.bind = bind;
        self
    }

    /// Ends the job if it is still running after this time.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Runs the job, and returns when its ranks and all their descendants are gone.
    ///
    /// Rank 0 gets this process's standard input, and the ranks' output is forwarded by whole lines. Meanwhile the
    /// signals that shells, terminals and schedulers send go to the ranks instead of ending this process.
    ///
    /// # Errors
    ///
    /// If the ranks cannot be started, or their output cannot be written. A rank that fails is an [`Outcome`].
    pub fn run(&self) -> Result<Outcome> {
        let mut rank_counts = self.programs.iter().map(|program| program.ranks).chain([self.count_ranks()]);
        if let Some(ranks) = rank_counts.find(|ranks| !(1..=MAX_RANKS).contains(ranks)) {
            return Err(Error::invalid(format!("the number of ranks must be 1 to {MAX_RANKS}, not {ranks}")));
        }
        if self.delegates && self.keep_going {
            return Err(Error::invalid(format!(
                "ranks cannot keep going under {:?}: it ends the job when one fails",
                self.programs[0].path
            )));
        }
        self.check_descriptor_limit()?;
        job::run(self)
    }

    fn count_ranks(&self) -> usize {
        self.programs.iter().fold(0, |count, program| count.saturating_add(program.ranks))
    }

    fn check_descriptor_limit(&self) -> Result<()> {
        /// The standard streams, the launcher's own, and those that a rank takes while it starts.
        const SPARE: usize = 20;
        let needed = (self.count_ranks() * rank::DESCRIPTORS + SPARE) as u64;
        match getrlimit(Resource::Nofile).current {
            Some(limit) if limit < needed => Err(Error::bootstrap(format!(
                "{} ranks need {needed} descriptors, but the limit is {limit}; raise it with `ulimit -n`",
                self.count_ranks()
            ))),
            _ => Ok(()),
        }
    }
}

/// Sleeps until a descriptor is ready, the time is up or a signal comes, and says which are ready.
fn wait(mut descriptors: Vec<PollFd<'_>>, limit: Option<Duration>) -> std::io::Result<Vec<bool>> {
    match rustix::event::poll(&mut descriptors, limit.and_then(|limit| limit.try_into().ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(descriptors.iter().map(|polled| !polled.revents().is_empty()).collect()),
        Err(cause) => Err(cause.into()),
    }
}
