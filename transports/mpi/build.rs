//! Says what to install when there is no MPI, which the bindings' own build leaves unsaid.

fn main() {
    for variable in ["MPICC", "MPI_PKG_CONFIG", "CRAY_MPICH_DIR"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    if build_probe_mpi::probe().is_err() {
        println!(
            "cargo::error=the mpi feature needs an MPI library: install libopenmpi-dev or libmpich-dev, and \
             libclang-dev (on Fedora, openmpi-devel or mpich-devel, and clang-devel), or set MPICC to your MPI's mpicc"
        );
    }
}
