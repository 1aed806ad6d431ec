//! Operations that all ranks of a communicator call together.
//!
//! The blocking forms are methods of [`Comm`]. [`Comm::start`] and [`Scope::start`] have the same methods, which then
//! return requests:
//!
//! ```
//! use polyrail::reduction::{Max, Sum};
//!
//! polyrail::testing::try_ranks(3, |world| {
//!     assert_eq!(world.all_reduce(world.rank(), Sum)?, 3);
//!
//!     let request = world.start().all_reduce_in_place(vec![world.rank() as f64; 100], Max);
//!     world.barrier()?;
//!     let (highest, _) = request.wait()?;
//!     assert_eq!(highest, [2.0; 100]);
//!     Ok(())
//! })
//! .unwrap();
//! ```
//!
//! Calls match in the order in which each rank makes them. Calls with different [tags](Comm::tagged) have an order each,
//! and those with one tag other than 0 run one after another.
//!
//! # Errors
//!
//! A call with bad arguments is refused before it sends anything, and has not happened. Any other failure reaches every
//! rank that waits for this one, and ends the communicator's collectives: see [`Comm::survivors`].

mod blocks;
mod creation;
mod derive;
mod execute;
mod form;
mod operations;
mod subset;
mod survivors;
mod values;

pub use blocks::{Blocks, Ragged};
pub use form::{Blocking, Form, InOut, Owned};
pub use polyrail_collectives::{
    Algorithm, Call, Component, Offer, Operation, Peer, Region, Root, Schedule, Side, Site, Team, Tuning,
};

use crate::{Comm, Scope};

/// A collective's tag and its [`Form`]. Made by [`Comm::tagged`], [`Comm::start`] and [`Scope::start`].
#[derive(Clone, Copy)]
#[must_use = "nothing happens until an operation is called"]
pub struct Collective<'c, F = Blocking> {
    comm: &'c Comm,
    tag: u32,
    form: F,
}

impl<F> Collective<'_, F> {
    /// Calls match in order among those with their tag, so that tasks can each use their own. The default is 0.
    #[inline]
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }
}

impl<'c> Collective<'c, Owned> {
    /// Puts the collective in a scope, which may be another communicator's. Panics if it is another job's.
    #[inline]
    pub fn within<'scope, 'env>(
        self,
        scope: &'scope Scope<'scope, 'env>,
    ) -> Collective<'c, &'scope Scope<'scope, 'env>> {
        scope.check_job(self.comm);
        Collective { comm: self.comm, tag: self.tag, form: scope }
    }
}

impl Comm {
    /// Begins a blocking collective that matches in order only among those with this tag.
    #[inline]
    pub fn tagged(&self, tag: u32) -> Collective<'_> {
        Collective { comm: self, tag, form: Blocking }
    }

    /// Begins a collective that owns its buffers and does not block. If its request is dropped, it still completes.
    #[inline]
    pub fn start(&self) -> Collective<'_, Owned> {
        Collective { comm: self, tag: 0, form: Owned }
    }

    /// The name of the component that serves `operation`.
    pub fn component(&self, operation: Operation) -> &str {
        self.0.collectives.component(operation)
    }

    /// What the components were selected by, as a start for [`duplicate_with`](Self::duplicate_with).
    pub fn tuning(&self) -> Tuning {
        self.0.collectives.tuning().clone()
    }
}

impl<'scope, 'env> Scope<'scope, 'env> {
    /// Begins a collective on borrowed buffers. It cannot be cancelled, so the scope waits for it whatever happens.
    #[inline]
    pub fn start(&'scope self) -> Collective<'env, &'scope Self> {
        self.comm.start().within(self)
    }
}
