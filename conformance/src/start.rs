//! Starting the jobs under test.

use std::time::Duration;

use polyrail::{Config, Job, Result};

use crate::control::Control;
use crate::mode::Mode;
use crate::suite::Suite;

/// Starts jobs of all ranks, on the suite's transport and in the current mode. All ranks start theirs in one order.
#[derive(Clone)]
pub(crate) struct Start {
    pub(crate) suite: Suite,
    pub(crate) mode: Mode,
    /// The suite's own job.
    pub(crate) control: Control,
    /// How long random traffic goes on.
    pub(crate) soak: Duration,
    /// If not, the ranks are threads, and have no launcher to meet through.
    pub(crate) launched: bool,
}

impl Start {
    pub(crate) fn job(&self) -> Result<Job> {
        self.job_with(|config| config)
    }

    /// A job with these settings on top of the mode's.
    pub(crate) fn job_with(&self, configure: impl FnOnce(Config) -> Config) -> Result<Job> {
        let builder =
            self.mode.equip(self.suite.builder_with(configure(self.mode.configure(self.suite.config.clone()))));
        if self.launched { builder.init() } else { builder.exchange(self.control.clone()).init() }
    }

    /// A barrier that needs nothing of the jobs under test, and makes no call into them.
    pub(crate) fn meet(&self) -> Result<()> {
        self.control.gather(&[]).map(drop)
    }
}
