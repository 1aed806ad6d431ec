//! How a job ended.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

/// How a job ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Outcome {
    pub(crate) failure: Option<Failure>,
    pub(crate) statuses: Vec<ExitStatus>,
}

/// The first thing that went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Rank { rank: usize, status: ExitStatus },
    Deadline,
}

impl Outcome {
    /// 0 if every rank succeeded. Otherwise the first failing status: 128 plus the number for a signal, and 124 for the
    /// deadline, as shells and `timeout` have it.
    pub fn code(&self) -> u8 {
        match self.failure {
            None => 0,
            Some(Failure::Deadline) => 124,
            Some(Failure::Rank { status, .. }) => status.code().or(status.signal().map(|n| 128 + n)).unwrap_or(1) as u8,
        }
    }

    /// The rank that failed first.
    pub fn failed_rank(&self) -> Option<usize> {
        match self.failure? {
            Failure::Rank { rank, .. } => Some(rank),
            Failure::Deadline => None,
        }
    }

    /// How each rank ended, including those that the launcher ended.
    pub fn statuses(&self) -> &[ExitStatus] {
        &self.statuses
    }
}

impl From<Outcome> for ExitCode {
    fn from(outcome: Outcome) -> Self {
        outcome.code().into()
    }
}
