//! Ending the tcp provider's connections to a host that has fallen silent.
//!
//! libfabric can neither cancel a transfer nor close one peer's connection, and the kernel would go on trying for a
//! quarter of an hour. Once the socket is shut down, the provider fails all that was under way on it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::net::{Shutdown, getpeername, getsockname, shutdown};

/// Shuts down the connections that the endpoint at `ours` has made to `theirs`, or has accepted from that host. Only
/// other ranks in this process can have a socket with those ends, and the host is as silent for them.
pub(crate) fn sever(ours: SocketAddr, theirs: SocketAddr) {
    for number in polyrail_fabric::list_descriptors() {
        // SAFETY: a descriptor that has been closed since is only asked for its addresses. Our provider's stay open,
        // since nothing calls it meanwhile.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        let near = getsockname(socket).and_then(SocketAddr::try_from);
        let Some(far) = getpeername(socket).ok().flatten().and_then(|far| SocketAddr::try_from(far).ok()) else {
            continue;
        };
        if far == theirs || (near == Ok(ours) && far.ip() == theirs.ip()) {
            // It fails only for a connection that has ended already.
            let _ = shutdown(socket, Shutdown::Both);
        }
    }
}
