//! How the ranks of a polyrail job find each other: an [`Exchange`] for each launcher, and the choice among them.
//!
//! A launcher's exchange blocks the thread that polls it, for at most the `start_timeout` setting at a time.

pub mod cpus;
mod deadline;
mod environment;
mod in_process;
mod launcher;
mod master;
mod pmi;
mod pmix;
mod private_socket;
mod role;
mod store;

pub use in_process::{InProcess, in_process};
pub use pmi::wire as pmi_wire;
use polyrail_link::{Exchange, Result, Settings};
pub use role::{Role, has_joined_job};

use crate::environment::Environment;
use crate::launcher::Launcher;

/// The exchange of the launcher that started this process, or `None` if its [`Role`] is not that of a rank.
///
/// Where launchers are nested, the innermost counts. A process may call this many times, provided that all ranks use
/// their exchanges in the same order.
///
/// # Errors
///
/// If a launcher is evidently there, but cannot be reached.
pub fn detect(settings: &Settings) -> Result<Option<Box<dyn Exchange>>> {
    let environment = Environment::current();
    if Role::detect(&environment) != Role::Rank {
        return Ok(None);
    }
    role::claim_rank(&environment);
    match Launcher::innermost(&environment, Environment::of_ancestors()) {
        Some(launcher) => launcher.join(&environment, settings).map(Some),
        None => launcher::unreachable(&environment).map_or(Ok(None), Err),
    }
}

/// How this process relates to a launcher.
pub fn get_role() -> Role {
    Role::detect(&Environment::current())
}

/// Whether this process is a rank of a launcher, reachable or not. If not, [`detect`] returns `None`.
pub fn is_launched() -> bool {
    get_role() == Role::Rank
}

/// Fails if the launcher has started several processes. It tells whether an MPI world of one is a mistake.
///
/// Call it before `MPI_Init`, which may add a launcher's variables to the environment.
pub fn check_is_only_rank() -> Result<()> {
    let environment = Environment::current();
    if Role::detect(&environment) == Role::Rank { launcher::check_is_only_rank(&environment) } else { Ok(()) }
}

/// Records that an MPI library has joined the launcher's job for this process, so that its children do not.
pub fn claim_rank_for_mpi() {
    let environment = Environment::current();
    if Role::detect(&environment) == Role::Rank {
        role::claim_rank(&environment);
        pmi::find_inherited_socket(&environment).into_iter().for_each(private_socket::close_in_children);
        pmix::close_server_socket_in_children(&environment);
    }
}
