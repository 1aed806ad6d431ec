//! What polyrail's libfabric and UCX rails share.
//!
//! Both libraries deliver messages reliably, but complete them in any order, buffer any number of them, take them from
//! anyone, and are slow to notice a death. [`Peers`] makes up for that over any [`Carrier`]. The MPI rail uses
//! only [`LibraryDescriptors`].

mod closing;
mod delivery;
mod departure;
mod descriptors;
mod devices;
mod door;
mod duty;
mod fragments;
mod peers;
mod pinning;
mod process;
mod pulse;
mod reachability;
mod watch;
mod window;
mod wire;

pub use descriptors::{LibraryDescriptors, list_descriptors, set_close_on_exec, start_library};
pub use devices::{RdmaDevice, list_active_rdma_devices};
pub use duty::{Duty, LARGEST_CHUNK};
pub use peers::{Carrier, Peers};
pub use pinning::{MIN_PINNED_MESSAGE, check_memlock_limit};
pub use reachability::find_duplicate_addresses;
pub use wire::{Brief, Header, Kind, LABEL_LEN, decode_label, encode_label};

#[cfg(test)]
mod tests;
