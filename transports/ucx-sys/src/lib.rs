//! Bindings to the system's UCX, which is loaded at run time.
//!
//! The functions of its UCP layer are methods of [`Library`].

#[allow(warnings, missing_docs, unreachable_pub, unsafe_op_in_unsafe_fn, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/ucp.rs"));
}

pub use generated::*;

/// The name under which the dynamic loader finds the library.
pub const FILE_NAME: &str = "libucp.so.0";
