//! Choosing the cases, and starting the ranks that run them.

use std::sync::Arc;
use std::time::Duration;

use polyrail::testing::Ranks;
use polyrail::{Builder, Config, Error, Job, Result};

use crate::case::Case;
use crate::mode::Mode;
use crate::process::Belongings;
use crate::report::Report;
use crate::runner::{Runner, title};

/// The cases to run in one mode.
pub(crate) type Round = (Mode, Vec<Case>);

/// A choice of cases, and the transport to run them on. Rank 0 prints a line for each.
#[derive(Clone)]
#[must_use]
pub struct Suite {
    pub(crate) config: Config,
    pub(crate) deadline: Duration,
    pub(crate) soak: Option<Duration>,
    customise: Arc<dyn Fn(Builder) -> Builder + Send + Sync>,
    filter: String,
    slow: bool,
    all_modes: bool,
}

impl Default for Suite {
    fn default() -> Self {
        Self::new()
    }
}

impl Suite {
    /// The time that a case has, unless [`deadline`](Self::deadline) gives another.
    pub const DEADLINE: Duration = Duration::from_secs(30);

    /// Every quick case, on the transport that `POLYRAIL_TRANSPORT` selects.
    pub fn new() -> Self {
        Self {
            config: Config::default(),
            deadline: Self::DEADLINE,
            soak: None,
            customise: Arc::new(|builder| builder),
            filter: String::new(),
            slow: false,
            all_modes: false,
        }
    }

    /// The settings of every job, such as its transport. The modes and the cases add their own.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Adds to the builder of every job, as with [`Builder::transport`].
    pub fn builder(self, customise: impl Fn(Builder) -> Builder + Send + Sync + 'static) -> Self {
        Self { customise: Arc::new(customise), ..self }
    }

    /// Keeps the cases whose printed name and mode contain every word of `filter`, and none that follows `not:`.
    pub fn filter(self, filter: &str) -> Self {
        Self { filter: filter.to_lowercase(), ..self }
    }

    /// Whether to add the slow cases, which need about 9 GiB of memory and get ten times the deadline.
    pub fn slow(self, slow: bool) -> Self {
        Self { slow, ..self }
    }

    /// Whether to run every combination of strategy, progress mode and bulk path, and not just each value once.
    pub fn all_modes(self, all_modes: bool) -> Self {
        Self { all_modes, ..self }
    }

    /// Runs only random mixed traffic, for this long in all. It checks every byte, the order, and that memory is flat.
    pub fn soak(self, duration: Duration) -> Self {
        Self { soak: Some(duration), ..self }
    }

    /// The time after which a case counts as hung.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Runs on processes: joins the job that started this one, or else starts it again as `ranks` local ranks, as
    /// [`polyrail::launch`] does. Every rank gets the same report.
    ///
    /// # Errors
    ///
    /// If the filter matches nothing, or the job cannot start.
    pub fn launch(&self, ranks: usize) -> Result<Report> {
        let plan = self.plan(crate::cases::all())?;
        let job = self.builder_with(self.control_config()).launch(ranks)?;
        Ok(Runner::new(self, &job.world(), true).run(plan))
    }

    /// Runs on `ranks` threads of this process, as [`polyrail::testing`] does.
    ///
    /// # Errors
    ///
    /// If the filter matches nothing.
    ///
    /// # Panics
    ///
    /// If the job cannot start.
    pub fn on_threads(&self, ranks: usize) -> Result<Report> {
        self.cases_on_threads(crate::cases::all(), ranks)
    }

    pub(crate) fn cases_on_threads(&self, cases: Vec<Case>, ranks: usize) -> Result<Report> {
        let (plan, customise) = (self.plan(cases)?, Arc::clone(&self.customise));
        let ranks = Ranks::new(ranks).config(self.control_config()).builder(move |builder| customise(builder));
        let reports =
            ranks.deadline(Duration::MAX).run_jobs(|job| Runner::new(self, &job.world(), false).run(plan.clone()));
        reports.into_iter().next().ok_or_else(|| Error::invalid("the suite needs at least one rank"))
    }

    pub(crate) fn builder_with(&self, config: Config) -> Builder {
        (self.customise)(Job::builder().config(config))
    }

    /// The suite's own job leaves the cores to the one under test.
    fn control_config(&self) -> Config {
        self.config.clone().spin(Duration::ZERO)
    }

    fn plan(&self, cases: Vec<Case>) -> Result<Vec<Round>> {
        Belongings::at_first();
        let mut plan: Vec<Round> =
            Mode::list(self.all_modes, &self.config.resolve()?).into_iter().map(|mode| (mode, Vec::new())).collect();
        let wanted =
            |case: &Case| (self.slow || !case.slow) && (self.soak.is_none() || case.name.starts_with("soak::"));
        for case in cases.into_iter().filter(wanted) {
            let rounds = plan.iter_mut().filter(|(mode, _)| (case.applies)(mode));
            for (mode, chosen) in rounds.take(if case.once { 1 } else { usize::MAX }) {
                let title = title(&case.name, mode);
                let fits =
                    |word: &str| word.strip_prefix("not:").map_or(title.contains(word), |not| !title.contains(not));
                if self.filter.split_whitespace().all(fits) {
                    chosen.push(case.clone());
                }
            }
        }
        plan.retain(|(_, chosen)| !chosen.is_empty());
        if plan.is_empty() {
            let hint = if self.slow { "" } else { "; slow cases count only when they are asked for" };
            return Err(Error::invalid(format!("no case matches {:?}{hint}", self.filter)));
        }
        Ok(plan)
    }
}
