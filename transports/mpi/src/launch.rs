//! Starting ranks on this host through the `mpiexec` of the library that this program is linked to.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use polyrail_link::{Error, Result, Settings};

use crate::library::is_open_mpi;

/// Variables that polyrail sets for the ranks, unless the user has set any of the ones that they go with.
struct Preference {
    set: &'static [(&'static str, &'static str)],
    unless: &'static [&'static str],
}

/// For the libraries under MPI: no signal handlers, and no interface but loopback.
const UNDERNEATH: &[Preference] = &[
    Preference { set: &[("UCX_ERROR_SIGNALS", "")], unless: &["UCX_HANDLE_ERRORS"] },
    Preference { set: &[("UCX_DEBUG_SIGNO", "0")], unless: &[] },
    Preference { set: &[("UCX_NET_DEVICES", "lo")], unless: &[] },
    Preference { set: &[("FI_TCP_IFACE", "lo")], unless: &[] },
    Preference { set: &[("FI_SOCKETS_IFACE", "lo")], unless: &[] },
];

const OPEN_MPI: &[Preference] = &[
    // Its TCP transport listens on every interface, even when it is told to use only one.
    Preference { set: &[("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader")], unless: &["OMPI_MCA_mtl"] },
    // Bound to one core, a rank would share it with its progress thread. Versions 4 and 5 differ in the name.
    Preference {
        set: &[("OMPI_MCA_hwloc_base_binding_policy", "none"), ("PRTE_MCA_hwloc_default_binding_policy", "none")],
        unless: &[],
    },
];

/// A command that starts `ranks` ranks on this host. Add the program and its arguments.
///
/// # Errors
///
/// If `ranks` is 0, or there is no `mpiexec` beside the library and `POLYRAIL_MPI_EXEC` names none.
pub fn mpiexec(ranks: usize, settings: &Settings) -> Result<Command> {
    // To mpiexec, 0 means one for each core.
    if ranks == 0 {
        return Err(Error::invalid("the number of ranks must be at least 1"));
    }
    let open_mpi = is_open_mpi();
    let mut command = Command::new(match &settings.mpi_exec {
        Some(program) => program.into(),
        None => beside_library(if open_mpi { "mpiexec.openmpi" } else { "mpiexec.hydra" })?,
    });
    command.arg("-n").arg(ranks.to_string());
    let parameters = env::home_dir().and_then(|home| fs::read_to_string(home.join(".openmpi/mca-params.conf")).ok());
    let is_set = |name: &str| env::var_os(name).is_some() || parameters.as_ref().is_some_and(|file| sets(file, name));
    command.envs(preferred(UNDERNEATH, &is_set));
    if open_mpi {
        // With no count for the host, Open MPI knows when ranks outnumber cores, and has them yield.
        command.args(["--allow-run-as-root", "--oversubscribe", "--host", "localhost:*"]);
        command.envs(preferred(OPEN_MPI, &is_set));
    } else {
        command.args(["-launcher", "fork", "-hosts", "localhost"]);
    }
    Ok(command)
}

fn preferred(preferences: &[Preference], is_set: &impl Fn(&str) -> bool) -> Vec<(&'static str, &'static str)> {
    let untouched = |preference: &&Preference| {
        !preference.set.iter().map(|(name, _)| name).chain(preference.unless).any(|name| is_set(name))
    };
    preferences.iter().filter(untouched).flat_map(|preference| preference.set).copied().collect()
}

/// Whether a file of Open MPI's parameters has a line for this variable, which would override it.
fn sets(file: &str, variable: &str) -> bool {
    let mut names = file.lines().filter_map(|line| line.split_once('=')).map(|(name, _)| name.trim());
    variable.strip_prefix("OMPI_MCA_").is_some_and(|parameter| names.any(|name| name == parameter))
}

/// The launcher under the library's own prefix. Where several MPIs share one, the plain name may be another's.
fn beside_library(own_name: &str) -> Result<PathBuf> {
    let library =
        library_path().ok_or_else(|| Error::bootstrap("MPI is not a shared library; set POLYRAIL_MPI_EXEC"))?;
    // As far up as the prefix of lib/x86_64-linux-gnu or lib/release.
    let directories = library.ancestors().skip(2).take(2).map(|prefix| prefix.join("bin"));
    let mut candidates = directories.flat_map(|bin| [bin.join(own_name), bin.join("mpiexec")]);
    candidates.find(|program| program.is_file()).ok_or_else(|| {
        Error::bootstrap(format!(
            "there is no mpiexec beside {}: install openmpi-bin or mpich, or set POLYRAIL_MPI_EXEC",
            library.display()
        ))
    })
}

fn library_path() -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`, and the name that `dladdr` gives lasts while the library is loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        // Profiling tools stand in for the MPI_ names, but not for this one.
        let found = libc::dladdr(mpi::ffi::PMPI_Init as *const libc::c_void, &mut info) != 0;
        (found && !info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preference_gives_way_to_any_related_choice_of_the_users() {
        let names = |chosen: &str| -> Vec<&str> {
            preferred(OPEN_MPI, &|name| name == chosen).into_iter().map(|(name, _)| name).collect()
        };
        assert!(names("").contains(&"OMPI_MCA_btl"));
        for chosen in ["OMPI_MCA_btl", "OMPI_MCA_pml", "OMPI_MCA_mtl"] {
            assert_eq!(names(chosen), ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"]);
        }
    }

    #[test]
    fn a_line_in_the_users_parameter_file_counts_as_a_choice() {
        let file = "# pml = ucx\n btl = self,tcp\nmtl_base_verbose=1";
        assert_eq!(["OMPI_MCA_btl", "OMPI_MCA_pml", "OMPI_MCA_mtl"].map(|name| sets(file, name)), [true, false, false]);
    }
}
