//! Whether the launcher's variables describe this process, or one from which it has inherited them.
//!
//! polyrail leaves the environment as it is, so the children of a rank see the rank's variables, just as the child of a
//! wrapper script does. To tell the two apart, a process that joins a job keeps a marker open: an empty memfd whose name
//! is a hash of those variables. A descendant finds it through /proc.

use std::hash::Hasher;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use polyrail_link::fork::{CloseOnFork, OwnerProcess};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::environment::{Environment, ancestors};
use crate::{launcher, pmi};

const MARKER_PREFIX: &str = "polyrail-rank-";

static CLAIM: OnceLock<Claim> = OnceLock::new();

struct Claim {
    owner: OwnerProcess,
    marker_name: String,
    _marker: Option<CloseOnFork<OwnedFd>>,
}

/// How this process relates to the launcher that its environment shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The environment shows no launcher.
    NotLaunched,
    /// It is one of the launcher's ranks, perhaps behind a wrapper.
    Rank,
    /// An ancestor has joined the job as this rank, so it runs alone.
    ChildOfRank,
    /// It was typed into the shell of `srun --pty`, which the step's other tasks do not follow, so it runs alone.
    InteractiveCommand,
}

impl Role {
    pub(crate) fn detect(environment: &Environment) -> Self {
        if !launcher::is_evident(environment) {
            return Self::NotLaunched;
        }
        let marker_name = get_marker_name(environment);
        match CLAIM.get() {
            Some(claim) if claim.owner.is_current() => Self::Rank,
            Some(claim) if claim.marker_name == marker_name => Self::ChildOfRank,
            _ if is_typed_into_srun_shell(environment, &marker_name) => Self::InteractiveCommand,
            // A rank does not pass its socket on, so this one is from a nested launcher that chose the same values.
            _ if pmi::find_inherited_socket(environment).is_some() => Self::Rank,
            _ if has_rank_ancestor(&marker_name) => Self::ChildOfRank,
            _ => Self::Rank,
        }
    }
}

/// Marks this process as the rank that `environment` describes, for the rest of its life.
pub(crate) fn claim_rank(environment: &Environment) {
    CLAIM.get_or_init(|| {
        let marker_name = get_marker_name(environment);
        let marker = memfd_create(&marker_name, MemfdFlags::CLOEXEC).ok().map(CloseOnFork::new);
        Claim { owner: OwnerProcess::current(), marker_name, _marker: marker }
    });
}

/// Whether the process that /proc numbers `pid` has joined a job as a rank.
pub fn has_joined_job(pid: i32) -> bool {
    has_marker(&format!("/proc/{pid}"), MARKER_PREFIX)
}

fn get_marker_name(environment: &Environment) -> String {
    // The child may be built with another compiler, so the standard library's hasher will not do.
    let mut hasher = fnv::FnvHasher::default();
    for name in launcher::list_variables() {
        hasher.write(environment.get(name).unwrap_or_default().as_bytes());
        hasher.write_u8(0);
    }
    format!("{MARKER_PREFIX}{:016x}", hasher.finish())
}

fn has_marker(process_directory: &str, name_prefix: &str) -> bool {
    let descriptors = std::fs::read_dir(format!("{process_directory}/fd")).into_iter().flatten().flatten();
    let prefix = format!("/memfd:{name_prefix}");
    descriptors
        .flat_map(|entry| std::fs::read_link(entry.path()))
        .any(|path| path.to_string_lossy().starts_with(&prefix))
}

fn was_started_with(process_directory: &str, marker_name: &str) -> bool {
    Environment::of_process(process_directory).is_some_and(|environment| get_marker_name(&environment) == marker_name)
}

/// The search ends with the ancestor that set the variables: the launcher, or a rank that set them for itself.
fn has_rank_ancestor(marker_name: &str) -> bool {
    for directory in ancestors() {
        if has_marker(&directory, marker_name) {
            return true;
        } else if !was_started_with(&directory, marker_name) {
            break;
        }
    }
    false
}

/// `SLURM_PTY_PORT` alone proves nothing: steps that are started from the shell inherit it, and the tasks of
/// `srun --pty ./app` have it too. The session leader must be this step's task, and a shell without a script.
fn is_typed_into_srun_shell(environment: &Environment, marker_name: &str) -> bool {
    if environment.get("SLURM_PTY_PORT").is_none() {
        return false;
    }
    // SAFETY: neither call takes a pointer. Both return 0 for a leader outside this PID namespace.
    let (session, group) = unsafe { (libc::getsid(0), libc::getpgrp()) };
    let directory = format!("/proc/{session}");
    let has_only_options = |command: String| command.split_terminator('\0').skip(1).all(|word| word.starts_with('-'));
    session != group
        && std::fs::read_to_string(format!("{directory}/cmdline")).is_ok_and(has_only_options)
        && was_started_with(&directory, marker_name)
}
