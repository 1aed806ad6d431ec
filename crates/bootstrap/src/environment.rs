//! The variables of this process and of its ancestors.

use std::collections::HashMap;
use std::str::FromStr;

use polyrail_link::{Error, Result};

/// A copy of one process's variables. Values are trimmed, and blank ones count as unset.
pub(crate) struct Environment(HashMap<String, String>);

impl<Text: AsRef<str>> FromIterator<(Text, Text)> for Environment {
    fn from_iter<I: IntoIterator<Item = (Text, Text)>>(variables: I) -> Self {
        let owned = variables.into_iter().map(|(name, value)| (name.as_ref().into(), value.as_ref().trim().into()));
        Self(owned.filter(|(_, value): &(String, String)| !value.is_empty()).collect())
    }
}

impl Environment {
    pub(crate) fn current() -> Self {
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
    }

    /// What the parent was started with, then its parent, as far as they can be read. Nothing is read until asked for.
    pub(crate) fn of_ancestors() -> impl Iterator<Item = Self> {
        ancestors().map_while(|directory| Self::of_process(&directory))
    }

    /// What the process with this `directory` in /proc was started with.
    pub(crate) fn of_process(directory: &str) -> Option<Self> {
        let block = std::fs::read(format!("{directory}/environ")).ok()?;
        Some(String::from_utf8_lossy(&block).split('\0').filter_map(|entry| entry.split_once('=')).collect())
    }

    /// The values of the variables whose names start with `prefix`.
    pub(crate) fn get_all(&self, prefix: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(name, _)| name.starts_with(prefix)).map(|(_, value)| value.as_str())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn text(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| Error::bootstrap(format!("{name} is not set")))
    }

    pub(crate) fn number<T: FromStr<Err: std::fmt::Display>>(&self, name: &str) -> Result<T> {
        let text = self.text(name)?;
        text.parse().map_err(|cause| Error::bootstrap(format!("{name} is {text:?}: {cause}")))
    }

    /// The place that two variables give.
    pub(crate) fn place(&self, rank: &str, size: &str) -> Result<Place> {
        Place::new(self.number(rank)?, self.number(size)?)
    }
}

/// The directories in /proc of the parent, its parent, and so on.
pub(crate) fn ancestors() -> impl Iterator<Item = String> {
    let mut directory = String::from("/proc/self");
    std::iter::from_fn(move || {
        let status = std::fs::read_to_string(format!("{directory}/status")).ok()?;
        directory = format!("/proc/{}", status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim());
        Some(directory.clone())
    })
}

/// A rank, and the number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Place {
    /// Far beyond any real job, but small enough that tables by rank can be allocated.
    const MAX_SIZE: usize = 1 << 24;

    pub(crate) fn new(rank: usize, size: usize) -> Result<Self> {
        if size > Self::MAX_SIZE {
            Err(Error::bootstrap(format!("a job has at most {} ranks, not {size}", Self::MAX_SIZE)))
        } else if rank >= size {
            Err(Error::bootstrap(format!("there is no rank {rank} among {size}; ranks count from 0")))
        } else {
            Ok(Self { rank, size })
        }
    }
}
