//! Connecting the ranks of a host to each other, and passing their descriptors.
//!
//! Each rank calls the lower ones in turn, and then answers the higher ones. The listening socket has an abstract name,
//! so nothing is on disk, and it is closed before the job starts.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use polyrail_link::settings::StartDeadline;
use polyrail_link::{Challenge, Error, Proof, Result, Secret};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};

/// Callers that have not yet proved themselves, beyond the job's own. The oldest is dropped.
const MAX_STRANGERS: usize = 64;
/// The caller's number on the host, and its proof.
const GREETING: usize = 8 + size_of::<Proof>();

/// A peer that has proved itself.
pub(crate) struct Acquaintance {
    pub(crate) socket: OwnedFd,
    pub(crate) segment: OwnedFd,
    pub(crate) pool: OwnedFd,
    /// Its process id as we see it. `None` from another pid namespace.
    pub(crate) pid: Option<i32>,
}

pub(crate) struct Listener {
    socket: OwnedFd,
    pub(crate) name: Challenge,
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

fn address(name: Challenge) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("polyrail-{:032x}", u128::from_le_bytes(name.0)).as_bytes())?)
}

impl Listener {
    pub(crate) fn new(ranks: usize) -> Result<Self> {
        let name = Challenge::random()?;
        let listen = || -> io::Result<OwnedFd> {
            let socket = new_socket()?;
            net::bind(&socket, &address(name)?)?;
            net::listen(&socket, (ranks + MAX_STRANGERS) as i32)?;
            Ok(socket)
        };
        Ok(Self { socket: listen().map_err(Error::transport)?, name })
    }
}

/// One rank's part in the meeting. Ranks are numbered within the host here.
pub(crate) struct Meeting<'a> {
    pub(crate) me: usize,
    pub(crate) names: &'a [Challenge],
    pub(crate) secret: &'a Secret,
    /// Our segment and our pool.
    pub(crate) files: [BorrowedFd<'a>; 2],
    pub(crate) timeout: Duration,
}

impl Meeting<'_> {
    /// Returns every other rank, by its number.
    pub(crate) fn hold(&self, listener: Listener) -> io::Result<Vec<Option<Acquaintance>>> {
        let deadline = StartDeadline::after(self.timeout);
        let mut met = (0..self.me).map(|lower| self.call(lower, deadline).map(Some)).collect::<io::Result<Vec<_>>>()?;
        met.resize_with(self.names.len(), || None);
        let mut callers: Vec<OwnedFd> = Vec::new();
        while met[self.me + 1..].iter().any(Option::is_none) {
            // A rank that fails hangs up on those that it has met, and they must not wait for the rest.
            let known = met.iter().flatten().map(|peer| &peer.socket);
            let ready = self.wait_for(callers.iter().chain([&listener.socket]).chain(known), deadline)?;
            if ready < callers.len() {
                if let Some((higher, peer)) = self.answer(callers.remove(ready), deadline)? {
                    met[higher] = Some(peer);
                }
            } else if ready == callers.len() {
                callers.push(retry_on_intr(|| net::accept_with(&listener.socket, SocketFlags::CLOEXEC))?);
                callers.drain(..callers.len().saturating_sub(self.names.len() + MAX_STRANGERS));
            } else {
                return Err(hung_up());
            }
        }
        Ok(met)
    }

    /// The names are fresh for each job, so a greeting is good for this one meeting of these two only.
    fn greeting(&self, from: usize, to: usize) -> Vec<u8> {
        let proof = self.secret.prove("shm", &[&self.names[from].0, &self.names[to].0]);
        [&(from as u64).to_le_bytes()[..], &proof.0].concat()
    }

    /// Who the greeting is from, if it proves that.
    fn greeter(&self, greeting: &[u8]) -> Option<usize> {
        let (from, proof) = greeting.split_first_chunk()?;
        let from = Some(u64::from_le_bytes(*from) as usize).filter(|&from| from < self.names.len())?;
        let expected = self.greeting(from, self.me);
        (Proof(proof.try_into().ok()?) == Proof(*expected.last_chunk()?)).then_some(from)
    }

    fn call(&self, lower: usize, deadline: StartDeadline) -> io::Result<Acquaintance> {
        let (socket, address) = (new_socket()?, address(self.names[lower])?);
        retry_on_intr(|| net::connect(&socket, &address))?;
        send(&socket, &self.greeting(self.me, lower), &[])?;
        let peer = self.receive_files(socket, lower, deadline)?;
        send(&peer.socket, &self.greeting(self.me, lower), &self.files)?;
        Ok(peer)
    }

    /// `None` for a stranger.
    fn answer(&self, socket: OwnedFd, deadline: StartDeadline) -> io::Result<Option<(usize, Acquaintance)>> {
        let greeter = receive(&socket).ok().and_then(|(greeting, _)| self.greeter(&greeting));
        let Some(higher) = greeter.filter(|&higher| higher > self.me) else { return Ok(None) };
        send(&socket, &self.greeting(self.me, higher), &self.files)?;
        Ok(Some((higher, self.receive_files(socket, higher, deadline)?)))
    }

    fn receive_files(&self, socket: OwnedFd, from: usize, deadline: StartDeadline) -> io::Result<Acquaintance> {
        self.wait_for([&socket], deadline)?;
        let (greeting, files) = receive(&socket)?;
        if self.greeter(&greeting) != Some(from) {
            return Err(hung_up());
        }
        let [segment, pool] = files.try_into().map_err(|_| io::Error::other("a peer's descriptors did not arrive"))?;
        Ok(Acquaintance { pid: peer_pid(&socket), socket, segment, pool })
    }

    /// The index of the first socket that is readable.
    fn wait_for<'a>(
        &self,
        sockets: impl IntoIterator<Item = &'a OwnedFd>,
        deadline: StartDeadline,
    ) -> io::Result<usize> {
        let mut watched: Vec<_> = sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        while let Some(limit) = deadline.begin_wait() {
            retry_on_intr(|| poll(&mut watched, Timespec::try_from(limit).ok().as_ref()))?;
            if let Some(ready) = watched.iter().position(|socket| !socket.revents().is_empty()) {
                return Ok(ready);
            }
        }
        Err(io::Error::other("a rank on this host did not come within POLYRAIL_START_TIMEOUT"))
    }
}

fn hung_up() -> io::Error {
    io::Error::other("a rank on this host hung up: it has failed, or has another secret")
}

fn send(socket: &OwnedFd, greeting: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(greeting)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

fn receive(socket: &OwnedFd) -> io::Result<([u8; GREETING], Vec<OwnedFd>)> {
    let (mut greeting, mut space) = ([0; GREETING], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut greeting)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT,
    )?;
    let rights = control
        .drain()
        .filter_map(|message| if let RecvAncillaryMessage::ScmRights(files) = message { Some(files) } else { None });
    Ok((greeting, rights.flatten().collect()))
}

// rustix cannot represent the pid 0 that a peer in another namespace has.
fn peer_pid(socket: impl AsFd) -> Option<i32> {
    let (mut credentials, mut len) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    let (socket, place) = (socket.as_fd().as_raw_fd(), (&raw mut credentials).cast());
    // SAFETY: the option is a `ucred`, and `len` is its size.
    let status = unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len) };
    (status == 0 && credentials.pid > 0).then_some(credentials.pid)
}
