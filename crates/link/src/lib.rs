//! What the layers of polyrail share: the transport contract ([`Link`]), errors, memory and settings.

pub mod barrier;
mod contract;
mod cpu_mask;
mod error;
pub mod failure;
pub mod foreign;
pub mod fork;
pub mod logging;
mod mapping;
mod pool;
mod proof;
pub mod settings;
mod setup;
mod shrinking;
pub mod signals;
mod span;
pub mod unwind;

pub use async_trait::async_trait;
pub use contract::{
    Access, Direction, Exposure, Flow, Inbox, Label, Link, Nap, Plan, Profile, Purpose, Started, Ticket, Token,
    Transfer,
};
pub use cpu_mask::CpuMask;
pub use error::{Error, ErrorKind, Result};
pub use mapping::{Mapping, reserve_on_huge_pages};
pub use pool::{Pool, PoolBlock};
pub use proof::{Challenge, Proof};
pub use settings::{Config, Settings};
pub use setup::{Connector, Exchange, HostId, Secret, Setup, share};
pub use shrinking::{ReleaseExcess, ShrinkingSlab};
pub use span::Span;
