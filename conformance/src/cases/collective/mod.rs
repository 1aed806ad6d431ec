//! Communicators and their collectives.

mod agreement;
mod communicators;
mod errors;
mod forms;
mod large;
mod operations;
mod oracle;
mod reductions;
mod selection;

use polyrail::{Comm, Result};

use crate::case::Case;

pub(crate) fn cases() -> Vec<Case> {
    [
        operations::cases,
        large::cases,
        forms::cases,
        reductions::cases,
        communicators::cases,
        selection::cases,
        errors::cases,
        agreement::cases,
    ]
    .iter()
    .flat_map(|cases| cases())
    .collect()
}

/// An inter-communicator between `first` ranks from the top of the world downwards, and the lowest `second`.
fn inter(world: &Comm, first: usize, second: usize) -> Result<Option<Comm>> {
    world.between(&Vec::from_iter((0..world.size()).rev().take(first)), &Vec::from_iter(0..second))
}
