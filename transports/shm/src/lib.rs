//! The shared-memory rail.
//!
//! Each rank owns a nameless segment with two inbound rings for every peer on its host: one for frames, and one for
//! chunks, so that an urgent frame never waits behind bulk. A Unix socket to each peer passes the descriptors, wakes a
//! sleeper and shows a death. Pool memory is mapped and copied directly, and other memory by cross-memory attach.

mod direct;
mod handshake;
mod inbound;
mod rail;
mod ring;
mod segment;
#[cfg_attr(loom, expect(dead_code, reason = "the model of a ring stores words itself"))]
mod stores;
mod watch;

pub use rail::Shm;
