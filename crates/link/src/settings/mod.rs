//! Settings: each is a `POLYRAIL_*` variable and a field of [`Config`].

mod collectives;
mod start_deadline;
mod table;
mod values;

pub use collectives::{Algorithm, Algorithms, Operation};
pub use start_deadline::StartDeadline;
pub use table::{Config, Settings};
pub use values::{LogLevel, Progress, RailName, Rails, Size, StrategyName, Value};

use crate::{Error, Result};

const PREFIX: &str = "POLYRAIL_";

/// What a program asks of one setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Choice<T> {
    /// Nothing.
    #[default]
    Unset,
    /// This value, unless the user's variable gives another.
    Prefer(T),
    /// This value. A variable that gives another is an error.
    Require(T),
}

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Origin {
    /// The table.
    Default,
    /// The program's [`Config`].
    Program,
    /// The user's variable.
    Environment,
}

/// One setting, described for people.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// The variable's name.
    pub name: String,
    /// What it does.
    pub help: String,
    /// The values that it takes.
    pub accepts: String,
    /// Its default.
    pub default: &'static str,
    /// Its value now.
    pub value: String,
    /// Where that came from.
    pub origin: Origin,
    /// Whether all ranks must have the same value.
    pub job_wide: bool,
}

impl Config {
    /// The settings that result from this configuration and the process's variables.
    pub fn resolve(&self) -> Result<Settings> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        self.resolve_with(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    /// The settings that result from this configuration and `variables`.
    pub fn resolve_with(&self, variables: impl IntoIterator<Item = (String, String)>) -> Result<Settings> {
        let variables = variables.into_iter().filter(|(name, _)| name.to_uppercase().starts_with(PREFIX)).collect();
        self.fill(Resolver { variables, rows: Vec::new() })
    }
}

impl Settings {
    /// Every setting, in the table's order.
    pub fn rows(&self) -> &[Row] {
        &self.report.rows
    }

    /// Where the value of the setting `name`, such as `POLYRAIL_LOG`, came from.
    pub fn get_origin(&self, name: &str) -> Option<Origin> {
        self.rows().iter().find(|row| row.name == name).map(|row| row.origin)
    }

    /// One line for each `POLYRAIL_*` variable that is no setting, with the nearest that is.
    pub fn warnings(&self) -> &[String] {
        &self.report.warnings
    }
}

#[derive(Clone, Debug)]
struct Report {
    rows: Vec<Row>,
    warnings: Vec<String>,
}

/// One line of the table.
struct Entry {
    field: &'static str,
    help: &'static str,
    default: &'static str,
    job_wide: bool,
}

struct Resolver {
    /// Those that no setting has claimed yet.
    variables: Vec<(String, String)>,
    rows: Vec<Row>,
}

impl Resolver {
    fn pick<T: Value>(&mut self, entry: Entry, choice: &Choice<T>) -> Result<T> {
        let name = format!("{PREFIX}{}", entry.field.to_uppercase());
        let parse = |text: &str| {
            T::parse(text.trim()).ok_or_else(|| Error::config(format!("{name} is {text:?}; it takes {}", T::accepts())))
        };
        let variable = self.variables.extract_if(.., |(candidate, _)| *candidate == name).last();
        let given = variable.filter(|(_, text)| !text.trim().is_empty()).map(|(_, text)| parse(&text)).transpose()?;
        let (value, origin) = match (given, choice) {
            (Some(given), Choice::Require(required)) if given != *required => {
                let (given, required) = (given.show(), required.show());
                return Err(Error::config(format!("{name} is {given}, but this program requires {required}")));
            }
            (Some(given), _) => (given, Origin::Environment),
            (None, Choice::Prefer(value) | Choice::Require(value)) => (value.clone(), Origin::Program),
            (None, Choice::Unset) => (parse(entry.default)?, Origin::Default),
        };
        let (help, default, job_wide) = (entry.help.trim().to_owned(), entry.default, entry.job_wide);
        self.rows.push(Row { name, help, accepts: T::accepts(), default, value: value.show(), origin, job_wide });
        Ok(value)
    }

    fn finish(self) -> Report {
        let warn = |(unknown, _): &(String, String)| {
            let distance = |row: &&Row| strsim::damerau_levenshtein(&row.name, &unknown.to_uppercase());
            let nearest = self.rows.iter().min_by_key(distance)?;
            Some(format!("{unknown} is not a setting; did you mean {}?", nearest.name))
        };
        Report { warnings: self.variables.iter().filter_map(warn).collect(), rows: self.rows }
    }
}
