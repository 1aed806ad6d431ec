//! The strategy transport: a gate for each peer, a backlog behind it, and a [`Strategy`] that packs it onto rails.
//!
//! Priorities, packing and multi-rail exist here once, so every rail gets them.

mod backlog;
mod gate;
mod gates;
mod losses;
mod packet;
mod strategies;

pub use gate::{Dispatch, Place, Route, Sent};
pub use gates::{Clock, Gates, RailCounts};
pub use strategies::{Queued, Strategies, Strategy};
