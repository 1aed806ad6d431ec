//! A seeded network on a virtual clock, with delays, full queues and dying peers.
//!
//! It uses every freedom that the transport contract gives a rail: chunks overtake each other, lent memory is read as
//! late as possible, and transfers are declined at random. The same seed and the same calls give the same run.

mod conditions;
mod network;
mod rail;

pub use conditions::Conditions;
pub use network::{Network, Traffic};
pub use rail::Sim;
