//! The suite that every polyrail transport must pass. It states each promise once, through the public API, and runs it
//! under every strategy and progress mode.
//!
//! ```
//! use polyrail_conformance::Suite;
//!
//! let report = Suite::new().filter("messages::empty").on_threads(2)?;
//! assert!(report.is_success());
//! # Ok::<(), polyrail::Error>(())
//! ```
//!
//! [`Suite::builder`] adds a transport that was written outside polyrail.

mod case;
mod cases;
mod control;
mod mode;
mod process;
mod report;
mod runner;
mod start;
mod suite;
mod support;
mod worker;

pub use report::Report;
pub use suite::Suite;
