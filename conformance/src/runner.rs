//! One rank's way through the cases.

use std::fmt::Arguments;
use std::time::{Duration, Instant};

use polyrail::{Comm, Result};

use crate::case::{Body, Case};
use crate::control::Control;
use crate::mode::Mode;
use crate::report::Report;
use crate::start::Start;
use crate::suite::{Round, Suite};
use crate::worker::{HANG, Slot, Worker};

/// Each hang costs a whole deadline, so a run ends after this many.
const MAX_HANGS: usize = 3;
const SLOW_FACTOR: u32 = 10;

pub(crate) fn title(name: &str, mode: &Mode) -> String {
    format!("{name} [{mode}]")
}

pub(crate) struct Runner<'a> {
    suite: &'a Suite,
    /// The suite's own job.
    world: &'a Comm,
    launched: bool,
    /// Each mode's share of the time to soak.
    soak: Duration,
    worker: Worker,
    report: Report,
    last_tag: u64,
    hangs: usize,
}

/// The run cannot go on.
struct Stop;

impl<'a> Runner<'a> {
    pub(crate) fn new(suite: &'a Suite, world: &'a Comm, launched: bool) -> Self {
        let worker = Worker::new(world.rank());
        Self { suite, world, launched, soak: Duration::ZERO, worker, report: Report::default(), last_tag: 0, hangs: 0 }
    }

    pub(crate) fn run(mut self, plan: Vec<Round>) -> Report {
        self.soak = self.suite.soak.unwrap_or_default() / plan.len() as u32;
        self.say(format_args!("transport: {}, ranks: {}", self.world.engine().transport(), self.world.size()));
        if plan.into_iter().try_for_each(|(mode, cases)| self.run_round(mode, cases)).is_err() {
            self.say(format_args!("stopping here: the remaining cases were not run"));
        }
        self.report.failed.iter().for_each(|title| self.say(format_args!("failed: {title}")));
        self.say(format_args!("{}", self.report));
        // A launcher ends the job when a rank exits with a failure, so none may before the count is out.
        _ = self.control(Duration::from_secs(5)).gather(&[]);
        self.report
    }

    fn run_round(&mut self, mode: Mode, cases: Vec<Case>) -> Result<(), Stop> {
        let (sharing, alone): (Vec<_>, Vec<_>) = cases.into_iter().partition(Case::shares_a_job);
        sharing.into_iter().try_for_each(|case| self.run_case(mode, case))?;
        self.attempt(&title("the shutdown after the cases above", &mode), self.suite.deadline, Slot::shut_down)?;
        alone.into_iter().try_for_each(|case| self.run_case(mode, case))
    }

    fn run_case(&mut self, mode: Mode, case: Case) -> Result<(), Stop> {
        let title = title(&case.name, &mode);
        if let Some(reason) = case.reason_to_skip(self.world, self.launched) {
            self.say(format_args!("skip  {title}: {reason}"));
            self.report.skipped += 1;
            return Ok(());
        }
        let deadline = self.suite.deadline.saturating_mul(if case.slow { SLOW_FACTOR } else { 1 });
        let deadline = deadline.saturating_add(self.soak);
        let control = self.control(deadline);
        let start = Start { suite: self.suite.clone(), mode, control, soak: self.soak, launched: self.launched };
        let began = Instant::now();
        if self.attempt(&title, deadline, move |slot| execute(&case, &start, slot))? {
            self.say(format_args!("ok    {title} {} ms", began.elapsed().as_millis()));
            self.report.passed += 1;
        }
        Ok(())
    }

    /// Runs `work` on every rank. Returns whether all succeeded, and reports it if not.
    fn attempt(
        &mut self,
        title: &str,
        deadline: Duration,
        work: impl FnOnce(&Slot) -> Result<()> + Send + 'static,
    ) -> Result<bool, Stop> {
        let complaint = self.worker.perform(deadline, work);
        if complaint.is_some() {
            self.worker.abort();
        }
        let patience = deadline.saturating_add(Suite::DEADLINE);
        let complaints: Vec<String> = match self.control(patience).gather(complaint.unwrap_or_default().as_bytes()) {
            Ok(all) => all.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect(),
            Err(error) => {
                self.fail(title, &[format!("the ranks could not compare their verdicts: {error}")]);
                return Err(Stop);
            }
        };
        if complaints.iter().all(String::is_empty) {
            return Ok(true);
        }
        self.fail(title, &complaints);
        self.hangs += usize::from(complaints.iter().any(|complaint| complaint.starts_with(HANG)));
        if self.hangs < MAX_HANGS { Ok(false) } else { Err(Stop) }
    }

    /// Reports each rank's complaint, and leaves the job and the thread that failed behind.
    fn fail(&mut self, title: &str, complaints: &[String]) {
        self.say(format_args!("FAIL  {title}"));
        for (rank, complaint) in complaints.iter().enumerate().filter(|(_, complaint)| !complaint.is_empty()) {
            self.say(format_args!("        rank {rank}: {}", complaint.replace('\n', "\n          ")));
        }
        self.report.failed.push(title.into());
        self.worker.abort();
        self.worker = Worker::new(self.world.rank());
    }

    /// A fresh line, which nothing left over from a failed case can reach.
    fn control(&mut self, patience: Duration) -> Control {
        self.last_tag += 1;
        Control { world: self.world.clone(), tag: self.last_tag, patience }
    }

    fn say(&self, line: Arguments<'_>) {
        if self.world.rank() == 0 {
            println!("{line}");
        }
    }
}

fn execute(case: &Case, start: &Start, slot: &Slot) -> Result<()> {
    let body = match case.body {
        Body::InJob(body) => body,
        Body::Starting(body) => return body(start),
    };
    if slot.world().is_none() {
        slot.replace(Some(case.configure.as_deref().map_or_else(|| start.job(), |with| start.job_with(with))?));
    }
    let world = slot.world().expect("the job has just started");
    body(&world)?;
    world.barrier()?;
    let stray = world.from_any().try_probe();
    assert!(!matches!(stray, Ok(Some(_))), "the case left a message unreceived: {stray:?}");
    if case.shares_a_job() { Ok(()) } else { slot.shut_down() }
}

#[cfg(test)]
mod tests {
    use polyrail::Error;

    use super::*;
    use crate::case::case;

    fn one_rank_gives_an_error(world: &Comm) -> Result<()> {
        if world.rank() == 1 { Err(Error::invalid("on purpose")) } else { world.from(1).recv::<u8>().map(drop) }
    }

    fn one_rank_panics(world: &Comm) -> Result<()> {
        if world.rank() == 1 { crate::support::unwind() } else { Ok(()) }
    }

    fn leaves_a_message(world: &Comm) -> Result<()> {
        world.to(world.rank()).send(&[0u8])
    }

    fn deadlocks(world: &Comm) -> Result<()> {
        world.from_any().recv::<u8>().map(drop)
    }

    fn passes(world: &Comm) -> Result<()> {
        world.barrier()
    }

    #[test]
    fn each_way_to_fail_is_that_cases_failure_and_the_run_goes_on() {
        let failing =
            [case!(one_rank_gives_an_error), case!(one_rank_panics), case!(leaves_a_message), case!(deadlocks)];
        let names = failing.clone().map(|case| case.name);
        let cases = failing.into_iter().chain([case!(passes), case!(passes).ranks(3)]).map(Case::once).collect();
        let report = Suite::new().deadline(Duration::from_secs(3)).cases_on_threads(cases, 2).unwrap();
        assert!(report.failed.iter().filter_map(|title| title.split(' ').next()).eq(&names), "{report:?}");
        assert_eq!((report.passed, report.skipped), (1, 1));
    }
}
