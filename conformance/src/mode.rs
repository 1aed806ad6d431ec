//! The settings that must make no difference to what a program sees.

use std::fmt;

use polyrail::settings::{Origin, Progress, StrategyName};
use polyrail::strategy::{Queued, Strategy};
use polyrail::{Builder, Config, Settings};

/// A strategy, a way of making progress, and a path for bulk data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mode {
    /// `None` for a user's own.
    pub(crate) strategy: Option<StrategyName>,
    pub(crate) progress: Progress,
    pub(crate) funnel: bool,
    pub(crate) direct: bool,
    pub(crate) cma: bool,
}

const DEFAULT: Mode = Mode {
    strategy: Some(StrategyName::Priority),
    progress: Progress::Automatic,
    funnel: false,
    direct: true,
    cma: true,
};

/// Has each value of each setting at least once.
const COVERING: [Mode; 5] = [
    DEFAULT,
    Mode { strategy: Some(StrategyName::Fifo), direct: false, ..DEFAULT },
    Mode { strategy: Some(StrategyName::Aggregate), progress: Progress::Manual, ..DEFAULT },
    Mode { strategy: None, progress: Progress::Dedicated, cma: false, ..DEFAULT },
    Mode { progress: Progress::Dedicated, funnel: true, ..DEFAULT },
];

impl Mode {
    /// The modes to run, of those that the user's variables leave possible.
    pub(crate) fn list(every_combination: bool, settings: &Settings) -> Vec<Self> {
        let mut modes = Vec::new();
        for mode in if every_combination { Self::combinations() } else { COVERING.into() } {
            let mode = mode.overridden_by(settings);
            if !modes.contains(&mode) {
                modes.push(mode);
            }
        }
        modes
    }

    fn combinations() -> Vec<Self> {
        let mut modes = Vec::new();
        for Self { strategy, .. } in &COVERING[..4] {
            for Self { progress, funnel, .. } in [DEFAULT, COVERING[2], COVERING[3], COVERING[4]] {
                let mode = |(direct, cma)| Self { strategy: *strategy, progress, funnel, direct, cma };
                modes.extend([(true, true), (true, false), (false, true)].map(mode));
            }
        }
        modes
    }

    fn overridden_by(self, settings: &Settings) -> Self {
        let set = |name| set_by_user(settings, name);
        let progress = if set("POLYRAIL_PROGRESS") { settings.progress } else { self.progress };
        Self {
            strategy: if set("POLYRAIL_STRATEGY") { Some(settings.strategy) } else { self.strategy },
            progress,
            funnel: progress == Progress::Dedicated
                && if set("POLYRAIL_FUNNEL") { settings.funnel } else { self.funnel },
            direct: if set("POLYRAIL_DIRECT") { settings.direct } else { self.direct },
            cma: if set("POLYRAIL_SHM_CMA") { settings.shm_cma } else { self.cma },
        }
    }

    /// Whether operations move while the program makes no call.
    pub(crate) fn has_thread(&self) -> bool {
        self.progress != Progress::Manual
    }

    pub(crate) fn configure(self, config: Config) -> Config {
        let config = config.progress(self.progress).funnel(self.funnel).direct(self.direct).shm_cma(self.cma);
        self.strategy.into_iter().fold(config, Config::strategy)
    }

    pub(crate) fn equip(self, builder: Builder) -> Builder {
        if self.strategy.is_none() { builder.strategy(ShortestFirst) } else { builder }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.strategy {
            Some(name) => write!(f, "{name},{}", self.progress)?,
            None => write!(f, "own-strategy,{}", self.progress)?,
        }
        let extras = [(self.funnel, "funnel"), (!self.direct, "handshake"), (!self.cma, "no-cma")];
        extras.iter().filter(|(on, _)| *on).try_for_each(|(_, name)| write!(f, ",{name}"))
    }
}

/// A user's strategy that would break the order of messages if one could.
struct ShortestFirst;

impl Strategy for ShortestFirst {
    fn urgency(&self, message: Queued) -> i32 {
        -i32::try_from(message.len).unwrap_or(i32::MAX)
    }

    fn packet_size(&self, preferred: usize) -> usize {
        preferred / 3
    }
}

/// Whether the user has set that variable, which then wins over a mode or a case.
pub(crate) fn set_by_user(settings: &Settings, name: &str) -> bool {
    settings.rows().iter().any(|row| row.name == name && row.origin == Origin::Environment)
}
