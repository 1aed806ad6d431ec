//! Collective operations, each algorithm written once as a [`Schedule`] of sends, receives and local steps.
//!
//! A communicator's [`Collectives`] asks each [`Component`] what it offers. For a call, the winner writes a schedule,
//! which is kept for the next such call. A [`Run`] of it is advanced under the engine's lock by whoever polls.
#![deny(unsafe_code)]

mod algorithms;
mod call;
#[allow(unsafe_code)]
mod collectives;
mod components;
#[allow(unsafe_code)]
mod kernel;
pub mod reduction;
mod region;
#[allow(unsafe_code)]
mod run;
mod schedule;
mod scratch;
mod selection;
mod signature;
mod site;
mod team;

pub use call::{Arguments, Call, Root, Varying};
pub use collectives::{Collectives, Turn};
pub use kernel::{Apply, Kernel};
pub use polyrail_link::settings::{Algorithm, Operation};
pub use region::Region;
pub use run::{Buffers, Run};
pub use schedule::{Schedule, Side};
pub use selection::{Component, Offer, Tuning};
pub use site::{Machine, Site};
pub use team::{Peer, Team};
