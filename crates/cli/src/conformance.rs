//! `polyrail conformance`.

use std::process::ExitCode;

use humantime::Duration;
use polyrail::Result;
use polyrail_conformance::Suite;

#[derive(clap::Args)]
pub(crate) struct Conformance {
    /// Start this many local ranks. Without it, join the job that launched the command, or else start two.
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// Add the slow cases, which need about 9 GiB of memory.
    #[arg(long)]
    slow: bool,
    /// Run every combination of strategy, progress mode and bulk path, and not just each value once.
    #[arg(long)]
    all_modes: bool,
    /// Run only random mixed traffic, for this long: 10m, say.
    #[arg(long, value_name = "DURATION")]
    soak: Option<Duration>,
    /// The time after which a case counts as hung.
    #[arg(long, value_name = "DURATION", default_value_t = Suite::DEADLINE.into())]
    deadline: Duration,
    /// Run only the cases whose name and mode contain all these words. `not:WORD` leaves cases out.
    filter: Vec<String>,
}

impl Conformance {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let suite = Suite::new().filter(&self.filter.join(" ")).slow(self.slow).all_modes(self.all_modes);
        let suite = self.soak.into_iter().map(Into::into).fold(suite, Suite::soak);
        let report = suite.deadline(self.deadline.into()).launch(self.ranks.unwrap_or(2))?;
        Ok(if report.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
