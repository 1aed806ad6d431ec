//! The request engine: matching, rendezvous, credits and get/put, once for every rail.
//!
//! A [`Core`] has no thread, lock, clock or environment. Its owner posts operations, calls [`Core::poll`], and takes
//! each operation's one [`Outcome`]. All ranks here are ranks in the world.

mod buffering;
mod bulk;
mod capacity;
mod communicator;
mod core;
mod departure;
mod dry_run;
mod group;
mod inbox;
mod matching;
mod memory;
mod observe;
mod one_sided;
mod op;
mod outcomes;
mod peer;
mod prefetch;
mod probe_waiters;
mod pump;
mod receive;
mod relay;
mod send;
mod service;
mod shutdown;
mod state;
mod task;
mod timeouts;
mod undo;
mod wakers;
mod wire;

pub use crate::core::Core;
pub use communicator::{CallId, CommunicatorId, CreationId, Signature};
pub use group::{Channel, Context, Group};
pub use matching::Pattern;
pub use memory::{Blob, Borrowed, Layout, Memory};
pub use observe::{Count, Moment, Observer, PeerStatistics, RailStatistics, Sighting, Stamp, Statistics};
pub use one_sided::{Atomic, Exposing, RegionKey, Registration, Remote, RemoteAction};
pub use op::{Callback, Envelope, OpId, Outcome, Posted, QueueId};
pub use probe_waiters::{BlockedProbe, ProbeWaiterId};
pub use receive::{MessageId, Target};
pub use relay::Multicast;
pub use send::Outgoing;
pub use service::Service;
pub use task::{Task, TaskId};
pub use wakers::DeferredWakers;
