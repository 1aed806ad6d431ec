//! The types of settings, and how people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use strum::{Display, EnumString, VariantNames};

pub use tracing::level_filters::LevelFilter as LogLevel;

use crate::{Error, Secret};

/// A type that a setting can have.
pub trait Value: Clone + PartialEq {
    /// Reads trimmed text.
    fn parse(text: &str) -> Option<Self>;
    /// The value as a person would write it.
    fn show(&self) -> String;
    /// What `parse` takes, for error messages.
    fn accepts() -> String;
}

/// Implements [`Value`] through `FromStr` and `Display`.
macro_rules! textual {
    ($($type:ty => $accepts:expr;)+) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }
            fn show(&self) -> String {
                self.to_string()
            }
            fn accepts() -> String {
                $accepts.into()
            }
        }
    )+};
}

textual! {
    usize => "a whole number";
    String => "any text";
    Size => "a size, such as 4096, 64k or 2 MiB";
    Rails => "auto, or names joined by +, such as shm+tcp or tcp:eth0+tcp:eth1";
    StrategyName => one_of::<StrategyName>();
    Progress => one_of::<Progress>();
    LogLevel => "one of off, error, warn, info, debug, trace";
}

fn one_of<T: VariantNames>() -> String {
    format!("one of {}", T::VARIANTS.join(", "))
}

impl Value for bool {
    fn parse(text: &str) -> Option<Self> {
        match text.to_lowercase().as_str() {
            "1" | "on" | "y" | "yes" | "true" => Some(true),
            "0" | "off" | "n" | "no" | "false" => Some(false),
            _ => None,
        }
    }
    fn show(&self) -> String {
        if *self { "on" } else { "off" }.into()
    }
    fn accepts() -> String {
        "on or off".into()
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Option<Self> {
        humantime::parse_duration(&text.to_lowercase()).ok()
    }
    fn show(&self) -> String {
        humantime::format_duration(*self).to_string()
    }
    fn accepts() -> String {
        "a time with its unit, such as 500ms or 30s".into()
    }
}

impl Value for Secret {
    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }
    fn show(&self) -> String {
        format!("{self:?}")
    }
    fn accepts() -> String {
        String::accepts()
    }
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("none") { Some(None) } else { T::parse(text).map(Some) }
    }
    fn show(&self) -> String {
        self.as_ref().map_or_else(|| "none".into(), T::show)
    }
    fn accepts() -> String {
        format!("{}, or none", T::accepts())
    }
}

/// A number of bytes. In text, `k`, `M` and `G` are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub usize);

impl From<usize> for Size {
    fn from(bytes: usize) -> Self {
        Self(bytes)
    }
}

impl FromStr for Size {
    type Err = parse_size::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_size::Config::new().with_binary().parse_size(text.trim()).map(|bytes| Self(bytes as usize))
    }
}

// Exact, since ranks compare their settings as text.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = |&(shift, _): &(u32, &str)| self.0 != 0 && self.0.trailing_zeros() >= shift;
        let (shift, unit) = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(whole).unwrap_or((0, "B"));
        write!(f, "{} {unit}", self.0 >> shift)
    }
}

/// The rails of a job. None means that polyrail chooses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rails(pub Vec<RailName>);

/// One rail, as in `tcp` or `tcp:eth0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailName {
    /// The transport, in lower case.
    pub transport: String,
    /// What follows the colon.
    pub argument: Option<String>,
}

impl FromStr for Rails {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let rails = Self::from(text);
        let blank = |rail: &RailName| rail.transport.is_empty() || rail.argument.as_deref() == Some("");
        if rails.0.iter().any(blank) {
            Err(Error::config(format!("a rail in {text:?} has no name")))
        } else {
            Ok(rails)
        }
    }
}

impl From<&str> for Rails {
    fn from(text: &str) -> Self {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Self::default();
        }
        let rail = |text: &str| {
            let (transport, argument) = text.split_once(':').map_or((text, None), |(name, rest)| (name, Some(rest)));
            RailName { transport: transport.trim().to_lowercase(), argument: argument.map(|rest| rest.trim().into()) }
        };
        Self(text.split('+').map(rail).collect())
    }
}

impl fmt::Display for RailName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.transport)?;
        self.argument.iter().try_for_each(|argument| write!(f, ":{argument}"))
    }
}

impl fmt::Display for Rails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.0.iter().map(RailName::to_string).collect();
        f.write_str(&if names.is_empty() { "auto".into() } else { names.join("+") })
    }
}

/// The built-in strategies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(ascii_case_insensitive, serialize_all = "lowercase")]
#[non_exhaustive]
pub enum StrategyName {
    /// One message at a time, in the order sent.
    Fifo,
    /// In the order sent, with close followers packed together.
    Aggregate,
    /// Packed, and most urgent first.
    Priority,
}

/// Who moves operations along.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(ascii_case_insensitive, serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Progress {
    /// Callers do, and a parked thread takes over when they stop.
    Automatic,
    /// One thread polls, and runs every callback.
    Dedicated,
    /// Only callers do. There is no thread.
    Manual,
}
