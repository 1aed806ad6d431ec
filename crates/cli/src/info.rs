//! `polyrail info`.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::ExitCode;

use polyrail::{Config, Result, Settings};

#[derive(clap::Args)]
pub(crate) struct Info {
    /// Print the reference page of the settings instead.
    #[arg(long)]
    markdown: bool,
}

impl Info {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let settings = Config::default().resolve()?;
        settings.warnings().iter().for_each(|warning| eprintln!("polyrail: warning: {warning}"));
        let text = if self.markdown { reference(&settings) } else { report(&settings) };
        // A reader that has seen enough, such as `head`, is no error.
        let _ = std::io::stdout().write_all(text.as_bytes());
        polyrail::check_transports(&settings).map(|()| ExitCode::SUCCESS)
    }
}

fn report(settings: &Settings) -> String {
    let mut text = format!("polyrail {}\n\ntransports compiled in\n", env!("CARGO_PKG_VERSION"));
    for transport in polyrail::transports(settings) {
        let state = transport.usable.map_or_else(|why| format!("cannot run here: {why}"), |()| "can run here".into());
        let _ = writeln!(text, "  {:5} {state}", transport.name);
        transport.caveats.iter().for_each(|caveat| _ = writeln!(text, "        - {caveat}"));
    }
    text += "\nunder a PMIx launcher, such as Open MPI's\n";
    text += "        - libpmix starts a thread, and sets PMIX_MCA_psec in the environment.\n";
    let rows = settings.rows();
    let name = rows.iter().map(|row| row.name.len()).max().unwrap_or(0);
    let value = rows.iter().map(|row| row.value.len()).max().unwrap_or(0);
    let _ = writeln!(text, "\n  {:name$}  {:value$}  {:10}  origin", "setting", "value", "default");
    for row in rows {
        let _ = writeln!(text, "  {:name$}  {:value$}  {:10}  {}", row.name, row.value, row.default, row.origin);
    }
    text
}

fn reference(settings: &Settings) -> String {
    let mut text = String::from(
        "# Settings\n\n\
         Each setting is a `POLYRAIL_*` variable and a field of `Config`. The variable wins over the program's value,\n\
         unless the program marks that as `Choice::Require`, and then a conflict is an error. Case and stray spaces do\n\
         not matter in values, and `k`, `M` and `G` are powers of 1024. `polyrail info` shows the values in force, and\n\
         `polyrail info --markdown` prints this page.\n\n\
         | Variable | Default | Takes | Meaning |\n|---|---|---|---|\n",
    );
    for row in settings.rows() {
        let scope = if row.job_wide { " It must be the same on all ranks." } else { "" };
        let _ = writeln!(text, "| `{}` | `{}` | {} | {}{scope} |", row.name, row.default, row.accepts, row.help);
    }
    text
}
