//! Bindings to the system's libfabric, which is loaded at run time.
//!
//! The few functions that the library exports are methods of [`Library`]. The rest of its interface is inline
//! functions over tables of operations, which [`call!`] stands in for.

#[allow(warnings, missing_docs, unreachable_pub, unsafe_op_in_unsafe_fn, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

pub use generated::*;

/// The name under which the dynamic loader finds the library, in versions 1 and 2 alike.
pub const FILE_NAME: &str = "libfabric.so.1";

/// Calls an operation from one of an object's tables: `call!(ep => msg.inject(..))` is C's `fi_inject(ep, ..)`.
///
/// `object` is a pointer to a live libfabric object, and becomes the first argument. The call is unsafe.
#[macro_export]
macro_rules! call {
    ($object:expr => $table:ident.$operation:ident($($argument:expr),* $(,)?)) => {{
        let object = $object;
        let operation = (*(*object).$table).$operation.expect("providers fill their tables");
        operation(object.cast(), $($argument),*)
    }};
}
