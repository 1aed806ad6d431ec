//! The bookkeeping of data handles: what must move where, and when it may.
//!
//! A [`Ledger`] turns what a program submits into [`Step`]s, and orders them on each handle. It holds no data and sends
//! nothing. Its owner takes [`Event`]s, carries out the steps that are ready, and [finishes](Ledger::finish) them.
//!
//! Ranks agree on the cache and on reductions because they submit the same sequence. Every transfer and every cache hit
//! carries a [`Stamp`], by which its receiver checks that they have.

#![forbid(unsafe_code)]

mod confirmation;
mod deadlock;
mod express;
mod header;
mod history;
mod ledger;
mod order;
mod plan;
mod record;
mod reduction;
mod space;
mod stamp;
mod step;
mod tags;
mod throttle;
mod ticket;

pub use deadlock::{Label, Probe, StallActions};
pub use header::{Header, INLINE_LIMIT, PARCEL_SIZE, Signature};
pub use ledger::{Event, Ledger};
pub use plan::{Candidate, Urgency, default_runner};
pub use record::HandleId;
pub use space::{SpaceId, Statistics};
pub use stamp::{Conflict, Stamp};
pub use step::{Action, Mode, Purpose, Recipient, Step, StepId, Use};
pub use ticket::TicketId;
