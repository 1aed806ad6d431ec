//! What a run found.

use std::fmt;

/// The count of each verdict. A case counts once for each mode that it ran in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// The cases that passed on every rank.
    pub passed: usize,
    /// The name and mode of each case that failed or hung on some rank.
    pub failed: Vec<String>,
    /// The cases that could not run in this job.
    pub skipped: usize,
}

impl Report {
    /// Whether nothing failed.
    pub fn is_success(&self) -> bool {
        self.failed.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed.len(), self.skipped)
    }
}
