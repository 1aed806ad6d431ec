//! Recovers the CPUs that the process had before an OpenMP runtime bound its initial thread.
//!
//! With `OMP_PROC_BIND`, libgomp binds that thread to the first OpenMP place before `main` runs. The ranks would all
//! inherit that one place.

use std::ffi::c_int;

use libloading::os::unix::Library;

/// The CPUs of all OpenMP places, or nothing if no loaded runtime binds threads.
pub(crate) fn list_place_cpus() -> Vec<usize> {
    // LLVM's runtime starts at the first call, so it is not called without need.
    let binds =
        ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"].iter().any(|name| std::env::var_os(name).is_some());
    binds.then(query_runtime).and_then(Result::ok).unwrap_or_default()
}

fn query_runtime() -> Result<Vec<usize>, libloading::Error> {
    let (program, mut cpus) = (Library::this(), Vec::new());
    // SAFETY: the signatures are those of OpenMP 4.5, and `ids` has room for the count that the runtime has given.
    unsafe {
        let get_place_count = program.get::<unsafe extern "C" fn() -> c_int>(b"omp_get_num_places")?;
        let get_cpu_count = program.get::<unsafe extern "C" fn(c_int) -> c_int>(b"omp_get_place_num_procs")?;
        let get_cpus = program.get::<unsafe extern "C" fn(c_int, *mut c_int)>(b"omp_get_place_proc_ids")?;
        for place in 0..get_place_count() {
            let mut ids = vec![0; get_cpu_count(place).try_into().unwrap_or(0)];
            get_cpus(place, ids.as_mut_ptr());
            cpus.extend(ids.into_iter().flat_map(usize::try_from));
        }
    }
    Ok(cpus)
}
