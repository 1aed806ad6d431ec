//! `polyrail bench`: timed workloads, through the public API with the settings in force.

mod absence;
mod buffer;
mod case;
mod collectives;
mod handles;
mod interfaces;
mod layouts;
mod messages;
mod one_sided;
mod plot;
mod sampling;

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use polyrail::settings::{Choice, Rails};
use polyrail::{Config, Error, Job, Result};

use self::buffer::Memory;
use self::case::{Case, Workload};

#[derive(clap::Args)]
pub(crate) struct Bench {
    /// Start this many local ranks. Without it, join the job that launched the command, or else start two.
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
    /// Where the buffers come from.
    #[arg(long, value_enum, ignore_case = true, default_value_t = Memory::Heap)]
    memory: Memory,
    /// Run on each of these in turn, as in shm,tcp. Without it, POLYRAIL_TRANSPORT decides.
    #[arg(long, value_delimiter = ',', value_name = "TRANSPORTS")]
    transport: Vec<Rails>,
    /// Draw latency, rate and bandwidth against size.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Workloads with their sizes, such as latency/8 or stream/1M. Without any, a short sweep.
    #[arg(value_name = "CASE", long_help = case::help())]
    cases: Vec<Case>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Tsv,
}

/// The figures of one transport.
struct Series {
    transport: String,
    figures: Vec<(Case, f64)>,
}

fn sweep() -> Vec<Case> {
    let sizes = |workload, sizes: &'static [usize]| sizes.iter().map(move |&n| Case { workload, n });
    let latency = sizes(Workload::Latency, &[8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20]);
    let rate = sizes(Workload::Rate, &[8, 64, 512, 4 << 10]);
    latency.chain(rate).chain(sizes(Workload::Stream, &[512, 4 << 10, 32 << 10, 256 << 10, 2 << 20])).collect()
}

impl Bench {
    pub(crate) fn execute(mut self) -> Result<ExitCode> {
        if self.cases.is_empty() {
            self.cases = sweep();
        }
        // The first job starts the ranks, and MPI needs its own launcher.
        self.transport.sort_by_key(|rails| rails.0.iter().all(|rail| rail.transport != "mpi"));
        let mut choices: Vec<_> = self.transport.iter().cloned().map(Choice::Require).collect();
        choices.resize(choices.len().max(1), Choice::Unset);
        let mut all = Vec::new();
        for choice in choices {
            let mut config = Config::default();
            config.transport = choice;
            let job = Job::builder().config(config).launch(self.ranks.unwrap_or(2))?;
            all.extend(self.run(&job)?);
            job.shutdown()?;
        }
        if let (Some(file), false) = (&self.plot, all.is_empty()) {
            plot::draw(file, &all)
                .map_err(|cause| Error::invalid(cause).during(format!("drawing {}", file.display())))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Runs and prints every case. Rank 0 returns the figures.
    fn run(&self, job: &Job) -> Result<Option<Series>> {
        let (world, transport) = (job.world(), job.engine().transport().to_owned());
        self.cases.iter().try_for_each(|case| case.check(world.size()))?;
        let (reports, table) = (world.rank() == 0, self.format == Format::Table);
        let mut rows = Vec::new();
        if reports && table {
            rows.push(format!("{} ranks on {transport}", world.size()));
            rows.push(format!("{:28}{:>15}{:>16}{:>12}", "case", "cost", "per second", "MB/s"));
        }
        let bar = if reports && table { progress_bar(self.cases.len()) } else { ProgressBar::hidden() };
        let mut figures = Vec::new();
        for case in &self.cases {
            bar.set_message(case.to_string());
            let figure = case.measure(&world, self.memory)?;
            rows.extend(reports.then(|| self.row(case, figure)));
            // Rows reach the terminal through the launcher, and would land in the middle of the bar.
            if bar.is_hidden() {
                rows.drain(..).for_each(|row| println!("{row}"));
            }
            bar.inc(1);
            figures.push((*case, figure));
        }
        bar.finish_and_clear();
        rows.iter().for_each(|row| println!("{row}"));
        Ok(reports.then_some(Series { transport, figures }))
    }

    fn row(&self, case: &Case, figure: f64) -> String {
        let (name, (value, unit)) =
            (case.to_string(), case.other_unit().map_or((figure * 1e6, "us"), |unit| (figure, unit)));
        match (self.format, case.other_unit()) {
            (Format::Tsv, _) => format!("{name}\t{value:.4}\t{unit}"),
            (Format::Table, Some(_)) => format!("{name:28}{value:>12.4} {unit}"),
            (Format::Table, None) => {
                let bandwidth = case.bytes().map_or("-".into(), |bytes| format!("{:.0}", bytes as f64 / figure / 1e6));
                format!("{name:28}{value:>12.4} {unit}{:>16.0}{bandwidth:>12}", 1.0 / figure)
            }
        }
    }
}

/// A rank's own output is a pipe to its launcher, so the bar goes to the terminal, if there is one.
fn progress_bar(cases: usize) -> ProgressBar {
    let open = || std::fs::File::options().read(true).write(true).open("/dev/tty").ok();
    let terminal = open().zip(open()).map(|(read, write)| console::Term::read_write_pair(read, write));
    let bar = ProgressBar::with_draw_target(
        Some(cases as u64),
        terminal.map_or(ProgressDrawTarget::hidden(), |terminal| ProgressDrawTarget::term(terminal, 20)),
    );
    bar.with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("the template is valid"))
}
