//! Message passing for task runtimes and parallel programs.
//!
//! ```no_run
//! fn main() -> polyrail::Result<()> {
//!     let job = polyrail::launch(2)?; // joins the job that started it, or else starts two local ranks
//!     let world = job.world();
//!     if world.rank() == 0 {
//!         world.to(1).tag(7).send(&[1.0f64, 2.0])?;
//!     } else {
//!         let (values, status) = world.from_any().recv::<f64>()?;
//!         println!("{values:?} from rank {}", status.source);
//!     }
//!     job.shutdown()
//! }
//! ```
//!
//! Start at [`Comm`]. Blocking calls borrow their buffers. Non-blocking calls own them, and give them back through a
//! [`Request`], or borrow them within a [`Scope`].

mod active;
pub mod buffer;
mod builder;
pub mod collective;
mod comm;
pub mod data;
mod engine;
mod greeting;
mod job;
mod multicast;
pub mod observe;
mod one_sided;
mod posting;
mod probe;
mod queue;
mod rails;
mod receive;
mod region;
mod request;
mod scope;
mod send;
mod status;
pub mod testing;
mod wait_many;
mod waiting;

pub use buffer::{Grid, GridMut, Pack, PoolBuffer, RecvBuffer, SendBuffer};
pub use builder::{Builder, init, launch};
pub use bytemuck::{self, Pod};
pub use collective::Root;
pub use comm::{Comm, Neighbour};
pub use engine::Engine;
pub use job::Job;
pub use multicast::{Announced, Destinations};
pub use polyrail_collectives::reduction;
pub use polyrail_engine::{RegionKey, Registration};
pub use polyrail_launch::{Launch, Outcome as LaunchOutcome};
pub use polyrail_link::{Config, Error, ErrorKind, Result, Settings, settings};
#[cfg(feature = "mpi")]
pub use polyrail_mpi::bindings as mpi;
pub use probe::Message;
pub use queue::CompletionQueue;
pub use rails::{TransportInfo, check_transports, launcher, transports};
pub use receive::Source;
pub use region::{ExposeOptions, Region, Transferred};
pub use request::Request;
pub use scope::{Scope, ScopedRequest, Unscoped};
pub use send::Destination;
pub use status::{Completion, Failure, Status};
pub use wait_many::{wait_all, wait_any, wait_each};

/// What it takes to write a transport, or an exchange of addresses, outside polyrail.
pub mod transport {
    pub use polyrail_link::{
        Access, Challenge, Connector, Direction, Exchange, Exposure, Flow, HostId, Inbox, Label, Link, Nap, Plan, Pool,
        Profile, Proof, Purpose, Secret, Setup, Span, Started, Ticket, Token, Transfer, async_trait, foreign::Backoff,
        fork::CloseOnFork,
    };
}

/// What it takes to write a strategy of one's own, for [`Builder::strategy`].
#[cfg(feature = "strategy")]
pub mod strategy {
    pub use polyrail_strategy::{Queued, Strategy};
}

/// The manual's samples, so that the tests compile and run them. `conformance/outside` has those for a new transport.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal),*) => {$(
            #[doc = include_str!(concat!("../../../", $path))]
            mod $name {}
        )*};
    }

    pages! {
        readme: "README.md",
        clusters: "docs/clusters.md",
        collectives: "docs/collectives.md",
        handles: "docs/handles.md",
        observing: "docs/observing.md",
        one_sided: "docs/one-sided.md",
        testing: "docs/testing.md",
        tutorial: "docs/tutorial.md"
    }
    #[cfg(feature = "mpi")]
    pages! { mpi: "docs/mpi.md" }
}
