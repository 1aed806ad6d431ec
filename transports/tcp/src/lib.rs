//! The TCP rail of polyrail.
//!
//! Two ranks share one connection, made when either first needs it and authenticated with the job's secret. The rail
//! has no thread, and blocks only while it closes.

mod connection;
mod dial;
mod handshake;
mod network;
mod poller;
mod rail;
mod reader;
mod socket;
#[cfg(any(test, fuzzing))]
mod stream_check;
mod switchboard;
mod wire;
mod writer;

pub use rail::Tcp;
#[cfg(any(test, fuzzing))]
pub use stream_check::check_stream;
