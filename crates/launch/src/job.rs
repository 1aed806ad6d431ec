//! A running job: serves the ranks, and decides when to end them.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use libc::{SIGINT, SIGKILL, SIGTERM, SIGTSTP};
use polyrail_link::failure::FAILED_RANK_EXIT_TIMEOUT;
use polyrail_link::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use signal_hook::low_level::signal_name;

use crate::outcome::Failure;
use crate::output::Output;
use crate::process::SignalSet;
use crate::rank::{self, Rank};
use crate::root_cause::{RootCause, find_root_cause};
use crate::server::{Abort, Server};
use crate::signals::{Caught, Signals, TERMINATION};
use crate::{Launch, Outcome, cores, wait};

/// From the first failure to SIGTERM: time for the others to notice, and print their own errors.
const GRACE: Duration = Duration::from_millis(500);
/// From the first failure to SIGTERM, if a signal for the whole job caused it. Other ranks may be saving their state.
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(30);
/// How often the launcher checks on a program that has outlived its wrapper.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// From SIGTERM to SIGKILL.
const CLEANUP: Duration = Duration::from_secs(2);
/// How long what the ranks leave behind, such as a `tee`, may take to finish.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) fn run(launch: &Launch) -> Result<Outcome> {
    let failed = |during| move |cause: io::Error| Error::bootstrap(cause).during(during);
    let began = Instant::now();
    let mut signals = Signals::catch().map_err(failed("catching signals"))?;
    let mut masks = cores::assign_masks(launch.count_ranks(), launch.bind).into_iter();
    let program_indices: Vec<_> =
        launch.programs.iter().enumerate().flat_map(|(index, program)| vec![index; program.ranks]).collect();
    let (mut ranks, mut sockets, mut pipes) = (Vec::new(), Vec::new(), Vec::new());
    for (index, program) in program_indices.iter().map(|&index| &launch.programs[index]).enumerate() {
        let started = Rank::start(launch, program, index, masks.next());
        let (rank, ends) = started.map_err(|cause| rank::explain(program, index, &cause))?;
        signals.record_rank_start();
        ranks.push(rank);
        sockets.push(ends.pmi);
        pipes.push((ends.stdout, ends.stderr));
    }
    let mut job = Job {
        ranks,
        server: Server::new(sockets, program_indices),
        output: Output::start(pipes).map_err(failed("forwarding the ranks' output"))?,
        keep_going: launch.keep_going,
        delegates: launch.delegates,
        deadline: launch.deadline.and_then(|allowed| began.checked_add(allowed)),
        phase: Phase::Running,
        failure: None,
        first_failed_exit: None,
        received: SignalSet::default(),
        hurried: false,
    };
    while job.ranks.iter().any(|rank| rank.socket.is_some()) {
        job.step(&mut signals).map_err(failed("waiting for the ranks"))?;
    }
    drop(signals);
    job.record_failure();
    let patience = if job.hurried { LINGER } else { Duration::MAX };
    job.output.finish(patience).map_err(failed("writing the ranks' output"))?;
    Ok(Outcome { failure: job.failure, statuses: job.ranks.iter().filter_map(|rank| rank.status).collect() })
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// A rank has exited with a failure, and the rank that caused it has until then to exit.
    AwaitRootCauseUntil(Instant),
    TerminateAt(Instant),
    KillAt(Instant),
    Killed,
}

struct Job {
    ranks: Vec<Rank>,
    server: Server,
    output: Output,
    keep_going: bool,
    delegates: bool,
    deadline: Option<Instant>,
    phase: Phase,
    failure: Option<Failure>,
    first_failed_exit: Option<(usize, ExitStatus)>,
    /// The signals that have been forwarded.
    received: SignalSet,
    /// Whether the launcher was told to end, so that it must not wait for a reader that has stalled.
    hurried: bool,
}

#[derive(Clone, Copy)]
enum Source {
    Signals,
    Pmi(usize),
    Keeper(usize),
}

impl Job {
    fn step(&mut self, signals: &mut Signals) -> io::Result<()> {
        let indices = 0..self.ranks.len();
        let sockets = [(Source::Signals, Some(signals.socket()))].into_iter();
        let sockets = sockets.chain(indices.clone().map(|rank| (Source::Pmi(rank), self.server.socket(rank))));
        let sockets = sockets.chain(indices.map(|rank| (Source::Keeper(rank), self.ranks[rank].socket.as_ref())));
        let (sources, polled): (Vec<_>, _) =
            sockets.filter_map(|(source, socket)| Some((source, PollFd::new(socket?, PollFlags::IN)))).unzip();
        let poll_time = self.ranks.iter().any(Rank::needs_polling).then(|| Instant::now() + POLL_INTERVAL);
        let wake_time = [self.alarm(), signals.get_forward_time(), poll_time].into_iter().flatten().min();
        let ready = wait(polled, wake_time.map(|time| time.saturating_duration_since(Instant::now())))?;

        // First, since they may be why a wrapper has exited.
        let caught = signals.take();
        caught.iter().for_each(|caught| self.forward_signal(caught));
        if caught.iter().any(|caught| caught.signal == SIGTSTP) {
            signals.stop_launcher();
        }
        for (source, _) in sources.into_iter().zip(ready).filter(|&(_, ready)| ready) {
            match source {
                Source::Signals => {}
                Source::Pmi(rank) => self.serve(rank),
                Source::Keeper(rank) => {
                    // Its last request may have come after its socket was polled.
                    self.serve(rank);
                    self.ranks[rank].read_keeper();
                }
            }
        }
        let exits = self.ranks.iter_mut().enumerate().filter_map(|(index, rank)| Some((index, rank.poll_exit()?)));
        let mut exits: Vec<_> = exits.collect();
        // Of ranks that end together, one that was killed is the likelier cause.
        exits.sort_by_key(|(_, status)| status.signal().is_none());
        exits.iter().for_each(|&(rank, status)| self.exited(rank, status));
        if matches!(self.phase, Phase::AwaitRootCauseUntil(_))
            && self.find_root_cause().is_some_and(|root| root.is_final)
        {
            self.begin_grace_period();
        }
        if !exits.is_empty() && self.phase != Phase::Killed && self.ranks.iter().all(|rank| rank.status.is_some()) {
            self.phase = Phase::KillAt(Instant::now() + LINGER);
        }
        if self.alarm().is_some_and(|alarm| alarm <= Instant::now()) {
            self.escalate();
        }
        Ok(())
    }

    fn alarm(&self) -> Option<Instant> {
        match self.phase {
            Phase::Running => self.deadline,
            Phase::AwaitRootCauseUntil(alarm) | Phase::TerminateAt(alarm) | Phase::KillAt(alarm) => Some(alarm),
            Phase::Killed => None,
        }
    }

    fn escalate(&mut self) {
        match self.phase {
            Phase::Running => {
                self.output.say(format!("the deadline has passed; ending {}", self.still_running()));
                self.record_failure();
                self.failure.get_or_insert(Failure::Deadline);
                self.hurried = true;
                self.terminate();
            }
            Phase::AwaitRootCauseUntil(_) => self.begin_grace_period(),
            Phase::TerminateAt(_) => {
                self.output.say(format!("ending {}", self.still_running()));
                self.terminate();
            }
            Phase::KillAt(_) | Phase::Killed => self.kill(),
        }
    }

    fn find_root_cause(&self) -> Option<RootCause> {
        Some(find_root_cause(self.first_failed_exit?, &self.server.failed_peers, |rank| self.ranks[rank].status))
    }

    /// Fixes the job's status, if a rank has failed. Call it before the launcher itself makes any more fail.
    fn record_failure(&mut self) {
        if let Some(RootCause { rank, status, .. }) = self.find_root_cause() {
            self.failure.get_or_insert(Failure::Rank { rank, status });
        }
    }

    fn begin_grace_period(&mut self) {
        let Some(RootCause { rank, status, .. }) = self.find_root_cause() else { return };
        self.record_failure();
        // Another launcher names the rank itself.
        if !self.delegates {
            self.output.say(format!("rank {rank} {}", describe(status)));
        }
        // A shell reports the signal that killed its child as 128 plus the number.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        let is_signalled = TERMINATION.into_iter().chain(signal).any(|signal| self.received.contains(signal));
        let grace = if is_signalled { GRACE_AFTER_SIGNAL } else { GRACE };
        self.phase = Phase::TerminateAt(Instant::now() + grace);
    }

    fn terminate(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.signal(SIGTERM, false));
        self.phase = Phase::KillAt(Instant::now() + CLEANUP);
    }

    fn kill(&mut self) {
        self.record_failure();
        self.ranks.iter().for_each(Rank::kill);
        self.phase = Phase::Killed;
    }

    fn still_running(&self) -> String {
        let running: Vec<_> = (0..self.ranks.len()).filter(|&rank| self.ranks[rank].status.is_none()).collect();
        match running[..] {
            _ if self.delegates => "the job".into(),
            [rank] => format!("rank {rank}"),
            _ => format!("the {} ranks that still run", running.len()),
        }
    }

    fn forward_signal(&mut self, caught: &Caught) {
        self.hurried |= TERMINATION.contains(&caught.signal);
        if caught.signal == SIGINT && self.received.contains(SIGINT) {
            self.output.say("a second SIGINT has come; killing the job");
            return self.kill();
        }
        self.received.insert(caught.signal);
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            rank.signal(caught.signal, caught.has_reached_group_of(index));
        }
    }

    fn serve(&mut self, rank: usize) {
        match self.server.serve(rank) {
            Ok(None) => {}
            Ok(Some(Abort { code })) => {
                self.output.say(format!("rank {rank} aborted the job with status {code}"));
                self.record_failure();
                self.failure.get_or_insert(Failure::Rank { rank, status: ExitStatus::from_raw(i32::from(code) << 8) });
                // The rank counts on this: it does not stop by itself.
                self.kill();
            }
            Err(cause) => self.output.say(format!("hung up on rank {rank}: {cause}")),
        }
    }

    fn exited(&mut self, rank: usize, status: ExitStatus) {
        self.server.rank_exited(rank);
        if !status.success() {
            self.first_failed_exit.get_or_insert((rank, status));
            // Once the job is ending, further failures are only consequences.
            match self.phase {
                Phase::Running if self.keep_going => self.output.say(format!("rank {rank} {}", describe(status))),
                Phase::Running => self.phase = Phase::AwaitRootCauseUntil(Instant::now() + FAILED_RANK_EXIT_TIMEOUT),
                _ => {}
            }
        }
    }
}

fn describe(status: ExitStatus) -> String {
    let Some(signal) = status.signal() else { return format!("exited with status {}", status.code().unwrap_or(1)) };
    let name = signal_name(signal).map_or_else(|| format!("signal {signal}"), String::from);
    let remark = match signal {
        SIGKILL => " (by a user, or for lack of memory)",
        _ if status.core_dumped() => " (core dumped)",
        _ => "",
    };
    format!("was killed by {name}{remark}")
}
