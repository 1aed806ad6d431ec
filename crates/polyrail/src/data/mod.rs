//! Data handles: the layer that a task runtime builds on.
//!
//! Every rank registers the same [handles](Handle) and submits the same [tasks](Flow::task), in the order of the serial
//! algorithm. Each task runs on one rank, as soon as its inputs have come. Submitting never blocks.
//!
//! ```
//! use polyrail::data::{Flow, Read, Write};
//!
//! # polyrail::testing::try_ranks(3, |world| {
//! let flow = Flow::new(&world);
//! let vectors = flow.vector::<f64>(1000);
//! let x = vectors.register_with(1, 0, |x| x.fill(2.0))?; // tag 1, owned by rank 0
//! let y = vectors.register_with(2, 1, |y| y.fill(1.0))?;
//!
//! // This runs on rank 1, which owns what it writes, once `x` has come from rank 0.
//! flow.task((Read(&x), Write(&y))).run(|(x, y)| y.iter_mut().zip(x).for_each(|(y, x)| *y += 3.0 * x))?;
//!
//! y.fetch_all();
//! assert_eq!(y.read()?[0], 7.0);
//! flow.wait_all()
//! # }).unwrap();
//! ```
//!
//! Some calls are *collective in order*: every rank that has the handles makes them, at the same place among its other
//! calls on those handles. They never block. A transfer between ranks that have made different calls fails with
//! [`Mismatch`](crate::ErrorKind::Mismatch), which names the handle.

mod access;
mod flow;
mod form;
mod guard;
mod handle;
mod messages;
mod pending;
mod shape;
mod store;
mod task;
mod tile;
mod transfer;
mod user_code;
mod value;
mod work;

pub use access::{Accesses, Loan, Overwrite, Read, Reading, Reduce, Write, Writing};
pub use flow::Flow;
pub use guard::{ReadGuard, WriteGuard};
pub use handle::Handle;
pub use messages::{Receiving, Sending};
pub use pending::{Granted, Pending};
pub use polyrail_data::{Candidate, Mode, Statistics, default_runner};
pub use shape::Shape;
pub use task::Task;
pub use tile::Tile;
pub use transfer::Transfer;
pub use value::{Data, Storage};
pub use work::Work;
