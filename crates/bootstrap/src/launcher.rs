//! Which launcher started this process.

use polyrail_link::{Error, Exchange, Result, Settings};

use crate::environment::Environment;
use crate::{in_process, master, pmi, pmix, store};

/// A way in which launchers talk to their ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Launcher {
    Pmi,
    Pmix,
    /// `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.
    Master,
}

impl Launcher {
    /// In order of preference, for a launcher that offers several.
    const ALL: [Self; 3] = [Self::Pmi, Self::Pmix, Self::Master];

    fn variables(self) -> &'static [&'static str] {
        match self {
            Self::Pmi => &["PMI_FD", "PMI_RANK", "PMI_SIZE", "PMI_PORT", "PMI_ID"],
            Self::Pmix => &["PMIX_NAMESPACE", "PMIX_RANK"],
            Self::Master => &["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"],
        }
    }

    fn is_evident(self, environment: &Environment) -> bool {
        let has = |name: &str| environment.get(name).is_some();
        match self {
            Self::Pmi => has("PMI_FD") || has("PMI_PORT"),
            Self::Pmix => has("PMIX_NAMESPACE") && has("PMIX_RANK"),
            // One such common name alone may mean anything.
            Self::Master => ["WORLD_SIZE", "RANK", "MASTER_ADDR"].into_iter().filter(|name| has(name)).count() > 1,
        }
    }

    /// The number of processes that this launcher says it has started.
    fn get_size(self, environment: &Environment) -> Option<&str> {
        match self {
            Self::Pmi => environment.get("PMI_SIZE"),
            Self::Pmix => environment.get("OMPI_COMM_WORLD_SIZE").or(environment.get("SLURM_STEP_NUM_TASKS")),
            Self::Master => environment.get("WORLD_SIZE"),
        }
    }

    /// Whether this launcher started as many processes as `WORLD_SIZE` says, so that a script has merely restated that.
    fn is_restated(self, environment: &Environment) -> bool {
        let master_size = Self::Master.get_size(environment);
        self != Self::Master
            && (master_size.is_none() || self.get_size(environment) == master_size)
            && !master::is_under_torchrun(environment)
    }

    /// A process inherits the variables of every launcher above it. The innermost is the one that set its own last.
    pub(crate) fn innermost(own: &Environment, ancestors: impl IntoIterator<Item = Environment>) -> Option<Self> {
        let mut evident: Vec<_> = Self::ALL.into_iter().filter(|launcher| launcher.is_evident(own)).collect();
        if evident.iter().any(|launcher| launcher.is_restated(own)) {
            evident.retain(|&launcher| launcher != Self::Master);
        }
        if evident.len() <= 1 {
            return evident.pop();
        }
        let set_below = |ancestor: Environment| {
            let differs = |name: &&str| own.get(name) != ancestor.get(name);
            evident.iter().copied().find(|launcher| launcher.variables().iter().any(differs))
        };
        ancestors.into_iter().find_map(set_below).or(Some(evident[0]))
    }

    pub(crate) fn join(self, environment: &Environment, settings: &Settings) -> Result<Box<dyn Exchange>> {
        match self {
            Self::Pmi => store::join(settings, || pmi::Client::connect(environment, settings.start_timeout)),
            Self::Pmix => store::join(settings, || pmix::Client::connect(environment, settings)),
            Self::Master if environment.number("WORLD_SIZE") == Ok(1) => Ok(Box::new(in_process(1).remove(0))),
            Self::Master => store::join(settings, || master::Star::connect(environment, settings)),
        }
    }
}

const CRAY_ADVICE: &str = "polyrail does not speak Cray PMI; pass `--pmi=pmix` to mpiexec or aprun";
const PMI_ADVICE: &str =
    "neither PMI_FD nor PMI_PORT is set; let the launcher's PMI_* variables through to the program";
const PMIX_ADVICE: &str = "PMIX_NAMESPACE is not set; let the launcher's PMIX_* variables through to the program";

/// Variables that show a job of several processes: the name, its value in a job of one, and the advice.
///
/// Flux sets PALS's variables on Cray systems, and PALS some of PMI's, so the more specific launchers come first.
const MULTI_PROCESS_VARIABLES: [(&str, usize, &str); 7] = [
    ("FLUX_JOB_SIZE", 1, "Flux offers no PMI-1; use `flux run -o pmi=simple`"),
    ("PALS_LOCAL_SIZE", 1, CRAY_ADVICE),
    ("PALS_RANKID", 0, CRAY_ADVICE),
    ("ALPS_APP_PE", 0, CRAY_ADVICE),
    ("OMPI_COMM_WORLD_SIZE", 1, PMIX_ADVICE),
    ("PMI_SIZE", 1, PMI_ADVICE),
    ("SLURM_STEP_NUM_TASKS", 1, "srun offers no PMI; use `srun --mpi=pmi2` or `srun --mpi=pmix`"),
];

/// The names of the variables that identify a rank of a job, under any launcher.
pub(crate) fn list_variables() -> impl Iterator<Item = &'static str> {
    let connections = Launcher::ALL.into_iter().flat_map(Launcher::variables).copied();
    connections.chain(MULTI_PROCESS_VARIABLES.map(|(name, ..)| name)).chain(["SLURM_JOB_ID", "SLURM_STEP_ID"])
}

/// Whether `environment` shows a launcher, reachable or not.
pub(crate) fn is_evident(environment: &Environment) -> bool {
    Launcher::innermost(environment, []).is_some() || unreachable(environment).is_some()
}

/// The error for a launcher that has started several ranks, but offers them no way to meet.
pub(crate) fn unreachable(environment: &Environment) -> Option<Error> {
    MULTI_PROCESS_VARIABLES.into_iter().find_map(|(name, single_process_value, advice)| {
        let value = environment.number::<usize>(name).ok().filter(|&value| value > single_process_value)?;
        Some(Error::bootstrap(format!(
            "this process is one of several ({name}={value}), but {advice}; to run alone, unset {name}"
        )))
    })
}

/// Fails if the launcher has started several processes, for a process that MPI has made a job of one.
pub(crate) fn check_is_only_rank(environment: &Environment) -> Result<()> {
    let Some(launcher) = Launcher::innermost(environment, Environment::of_ancestors()) else {
        return unreachable(environment).map_or(Ok(()), Err);
    };
    match launcher.get_size(environment) {
        None | Some("1") => Ok(()),
        Some(size) => Err(Error::bootstrap(format!(
            "{size} ranks were started, but the MPI library sees only one: start them with its own mpiexec"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PMI: &str = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=2";
    const PMIX: &str = "PMIX_NAMESPACE=job PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=3";
    const MASTER: &str = "RANK=0 WORLD_SIZE=4 MASTER_ADDR=localhost MASTER_PORT=29500";

    /// The choice of a process whose line of ancestors added these variables, outermost first.
    fn choice(layers: &[&str]) -> Option<Launcher> {
        let down_to = |depth: usize| -> Environment {
            layers[..depth].iter().flat_map(|layer| layer.split(' ')).filter_map(|pair| pair.split_once('=')).collect()
        };
        Launcher::innermost(&down_to(layers.len()), (0..layers.len()).rev().map(down_to))
    }

    #[test]
    fn the_innermost_launcher_wins_through_any_wrapper() {
        let launchers = [(PMI, Launcher::Pmi), (PMIX, Launcher::Pmix), (MASTER, Launcher::Master)];
        for (outer, _) in launchers {
            for (inner, expected) in launchers {
                assert_eq!(choice(&[outer, "A=1", inner, "B=2"]), Some(expected), "{inner} inside {outer}");
            }
        }
    }

    #[test]
    fn a_script_that_restates_the_launchers_ranks_is_no_launcher_but_torchrun_is() {
        let restated = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500";
        assert_eq!(choice(&[PMI, restated]), Some(Launcher::Pmi));
        assert_eq!(choice(&[PMI, restated, "TORCHELASTIC_RUN_ID=none"]), Some(Launcher::Master));
    }

    #[test]
    fn rank_and_master_addr_without_world_size_yield_to_a_launcher() {
        assert_eq!(choice(&[PMIX, "RANK=1 MASTER_ADDR=localhost"]), Some(Launcher::Pmix));
    }

    #[test]
    fn mpi_job_of_one_is_refused_where_several_processes_were_started() {
        let check = |variables: &str| {
            check_is_only_rank(&variables.split(' ').filter_map(|pair| pair.split_once('=')).collect())
        };
        for variables in [PMIX, MASTER, "SLURM_STEP_NUM_TASKS=2", "PALS_RANKID=1"] {
            assert!(check(variables).is_err(), "{variables}");
        }
        assert_eq!(check("PMI_FD=5 PMI_SIZE=1 SLURM_STEP_NUM_TASKS=2"), Ok(()));
    }

    #[test]
    fn blank_and_lone_variables_show_no_launcher() {
        assert_eq!(choice(&["PMI_FD= RANK=3"]), None);
        assert_eq!(choice(&["WORLD_SIZE=large"]), None);
    }
}
