//! The built-in components.

mod basic;
mod host;
mod inter;
mod tuned;

pub(crate) use basic::Basic;
pub(crate) use host::Host;
pub(crate) use inter::Inter;
pub(crate) use tuned::Tuned;
