//! The MPI rail of polyrail.
//!
//! A [`Communicator`] is polyrail's private duplicate of the world, or of a program's own communicator. It serves as
//! the job's [`Exchange`](polyrail_link::Exchange), and [`open`] makes a rail over it. [`mpiexec`] starts ranks.

mod arrivals;
mod calls;
mod communicator;
mod confine;
mod launch;
mod library;
mod peer;
mod rail;
mod traffic;
mod wire;

pub use communicator::Communicator;
pub use launch::mpiexec;
pub use library::is_running;
/// The bindings that the rail is built on, for programs that call MPI themselves.
pub use mpi as bindings;
pub use rail::{Mpi, open, probe};

/// What MPI leaves of polyrail's promises.
pub const CAVEATS: &[&str] = &[
    "MPI has no descriptor to sleep on, so a waiting rank wakes about once a millisecond.",
    "When a rank dies or exits with an error, mpiexec ends the whole job; a failure inside MPI_Init aborts.",
    "A peer that hangs, or whose host falls silent, is never reported as failed.",
    "An any-source receive keeps waiting after all other ranks have shut down.",
    "mpiexec listens on every interface, and so may UCX or libfabric under MPI unless polyrail started the ranks.",
    "MPI alone decides who gets in: peers give no proof that they belong to the job.",
    "MPI may leave files in /tmp and /dev/shm if mpiexec itself is killed.",
    "MPI_Init may change the environment, start threads and hook memory calls.",
    "An MPI that is linked to UCX takes over signal handlers as the program loads, unless polyrail started the ranks.",
];
