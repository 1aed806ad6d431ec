//! Connecting every rank to every other.

use std::io;
use std::os::fd::OwnedFd;

use polyrail::transport::{Connector, Link, Proof, Setup, async_trait};
use polyrail::{Error, Result};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::rail::Rail;

/// The transport `seqpacket`.
pub struct SeqPacket;

#[async_trait]
impl Connector for SeqPacket {
    fn name(&self) -> &str {
        "seqpacket"
    }

    async fn open(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>> {
        let listening = listen(setup).map_err(Error::transport);
        let names = setup.share(listening.as_ref().map(|(_, name)| name.clone()).map_err(Error::clone)).await?;
        let called = call_lower_ranks(setup, &names).map_err(Error::transport);
        setup.share(called.as_ref().map(drop).map_err(Error::clone)).await?;
        let rail = answer_higher_ranks(setup, &listening?.0, called?).and_then(Rail::new).map_err(Error::transport);
        setup.share(rail.as_ref().map(drop).map_err(Error::clone)).await?;
        Ok(Box::new(rail?))
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// The kernel picks an abstract name, which leaves nothing on disk.
fn listen(setup: &Setup<'_>) -> io::Result<(OwnedFd, Vec<u8>)> {
    if !setup.is_one_host() {
        return Err(io::Error::other("seqpacket reaches only the ranks of one host"));
    }
    let listener = socket()?;
    net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
    net::listen(&listener, i32::MAX)?;
    set_socket_timeout(&listener, Timeout::Recv, Some(setup.settings.start_timeout))?;
    let address = SocketAddrUnix::try_from(net::getsockname(&listener)?)?;
    Ok((listener, address.abstract_name().unwrap_or_default().into()))
}

/// Nobody can overhear a Unix socket, so the proof needs no challenge.
fn proof(setup: &Setup<'_>, caller: usize, callee: usize) -> Proof {
    setup.secret.prove("seqpacket caller", &[&caller.to_le_bytes(), &callee.to_le_bytes()])
}

/// A place for each rank's socket, with those of the lower ranks filled.
fn call_lower_ranks(setup: &Setup<'_>, names: &[Vec<u8>]) -> io::Result<Vec<Option<OwnedFd>>> {
    let call = |peer: usize| {
        let socket = socket()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(&names[peer])?)?;
        net::send(&socket, &proof(setup, setup.rank, peer).0, net::SendFlags::NOSIGNAL)?;
        Ok(socket)
    };
    (0..setup.size).map(|peer| (peer < setup.rank).then(|| call(peer)).transpose()).collect()
}

/// Every rank has called by now, so a caller without a proof is a stranger.
fn answer_higher_ranks(
    setup: &Setup<'_>,
    listener: &OwnedFd,
    mut sockets: Vec<Option<OwnedFd>>,
) -> io::Result<Vec<Option<OwnedFd>>> {
    while sockets[setup.rank + 1..].iter().any(Option::is_none) {
        let (socket, mut given) = (net::accept_with(listener, SocketFlags::CLOEXEC)?, Proof([0; 32]));
        _ = net::recv(&socket, &mut given.0, net::RecvFlags::DONTWAIT);
        if let Some(caller) = (setup.rank + 1..setup.size).find(|&caller| given == proof(setup, caller, setup.rank)) {
            sockets[caller] = Some(socket);
        }
    }
    Ok(sockets)
}
