//! One statement about polyrail, and when it applies.

use std::sync::Arc;

use polyrail::{Comm, Config, Result};

use crate::mode::Mode;
use crate::start::Start;

/// What every rank runs. It fails by returning an error or by panicking.
#[derive(Clone)]
pub(crate) enum Body {
    InJob(fn(&Comm) -> Result<()>),
    Starting(fn(&Start) -> Result<()>),
}

/// Where a case cannot run, and why.
type Exemption = (fn(&Comm) -> bool, &'static str);

/// A named body, with the conditions under which it runs.
#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) body: Body,
    min_ranks: usize,
    pub(crate) slow: bool,
    pub(crate) once: bool,
    pub(crate) applies: fn(&Mode) -> bool,
    pub(crate) configure: Option<Arc<dyn Fn(Config) -> Config + Send + Sync>>,
    needs_processes: bool,
    exemptions: Vec<Exemption>,
}

/// A case named after its file and function, which is `fn(&Comm) -> Result<()>`.
///
/// Cases share a job and meet in a barrier at their end, so each must receive all that it sends. With `starting`, the
/// function is `fn(&Start) -> Result<()>`, and starts and ends its own jobs.
macro_rules! case {
    ($body:ident) => {
        $crate::case::Case::new(module_path!(), stringify!($body), $crate::case::Body::InJob($body))
    };
    (starting $body:ident) => {
        $crate::case::Case::new(module_path!(), stringify!($body), $crate::case::Body::Starting($body))
    };
}
pub(crate) use case;

impl Case {
    pub(crate) fn new(module: &str, function: &str, body: Body) -> Self {
        let group = module.split_once("::cases::").map_or(module, |(_, group)| group);
        Self {
            name: format!("{group}::{function}"),
            body,
            min_ranks: 1,
            slow: false,
            once: false,
            applies: |_| true,
            configure: None,
            needs_processes: false,
            exemptions: Vec::new(),
        }
    }

    /// Skips it in a job of fewer ranks.
    pub(crate) fn ranks(self, min_ranks: usize) -> Self {
        Self { min_ranks, ..self }
    }

    /// Runs it only on request, and gives it more time.
    pub(crate) fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    /// Runs it only in the first mode that it applies to.
    pub(crate) fn once(self) -> Self {
        Self { once: true, ..self }
    }

    /// Leaves it out of the modes in which it means nothing.
    pub(crate) fn when(self, applies: fn(&Mode) -> bool) -> Self {
        Self { applies, ..self }
    }

    /// Gives it a job of its own, with these settings on top of the mode's.
    pub(crate) fn config(self, configure: impl Fn(Config) -> Config + Send + Sync + 'static) -> Self {
        Self { configure: Some(Arc::new(configure)), ..self }
    }

    /// Skips it, with `reason`, where `exempt` holds. That must give the same answer on every rank.
    pub(crate) fn skip_if(mut self, exempt: fn(&Comm) -> bool, reason: &'static str) -> Self {
        self.exemptions.push((exempt, reason));
        self
    }

    /// Skips it where the ranks are threads.
    pub(crate) fn on_processes(self) -> Self {
        Self { needs_processes: true, ..self }
    }

    pub(crate) fn shares_a_job(&self) -> bool {
        matches!(self.body, Body::InJob(_)) && self.configure.is_none()
    }

    pub(crate) fn reason_to_skip(&self, world: &Comm, launched: bool) -> Option<String> {
        if world.size() < self.min_ranks {
            return Some(format!("it needs {} ranks", self.min_ranks));
        }
        if self.needs_processes && !launched {
            return Some("it needs a process for each rank".into());
        }
        self.exemptions.iter().find(|(exempt, _)| exempt(world)).map(|&(_, reason)| reason.into())
    }
}
