//! The libfabric rail of polyrail: one reliable endpoint, with messages for frames and RMA for all bulk data.

mod bulk;
mod cache;
mod endpoint;
mod library;
mod port;
mod probes;
mod provider;
mod registry;
mod sever;
mod slots;

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use libfabric_sys::{FI_REMOTE_READ, FI_REMOTE_WRITE};
use polyrail_fabric::{
    Carrier, Kind, LABEL_LEN, LARGEST_CHUNK, LibraryDescriptors, MIN_PINNED_MESSAGE, Peers, find_duplicate_addresses,
    list_active_rdma_devices, start_library,
};
use polyrail_link::foreign::Unheard;
use polyrail_link::{
    Access, Direction, Error, Exposure, Inbox, Label, Link, Nap, Profile, Purpose, Result, Settings, Setup, Span,
    Started, Token, Transfer,
};

use crate::library::library;
use crate::port::Port;
use crate::probes::Probes;
use crate::provider::Provider;

/// How often the target of our transfers is told that they go on. With a transfer's own time added, it must stay under
/// the millisecond for which a rank polls before it sleeps.
const NUDGE_PERIOD: Duration = Duration::from_micros(400);
/// How long a closing rail waits for the transfers that it has started.
const LAST_ACCESSES: Duration = Duration::from_millis(500);

/// A rail over libfabric.
pub struct Ofi {
    port: Port,
    /// After the port, since peers take its drop as proof that the endpoint has closed.
    peers: Peers,
    probes: Probes,
    /// When each peer was last nudged.
    nudged: Vec<Instant>,
}

impl Ofi {
    /// What libfabric defeats of polyrail's promises.
    pub const CAVEATS: &[&str] = &[
        "The shm provider has nothing to sleep on, so a waiting rank wakes about once a millisecond.",
        "Where TCP does not reach a peer's host, and when the RDMA fabric alone fails, a silence lasts until the \
         provider gives up.",
        "On verbs without a shared receive queue, the provider can crash a rank whose connection closes just as a \
         message comes on it.",
        "The tcp provider of libfabric 2.6 can reset the connection of two live ranks that first connect to each \
         other, both at once, after a third has gone; they then count each other as failed.",
        "The tcp provider of libfabric 1.17 can crash a rank that aborts while a peer is stopped halfway through \
         answering its read.",
        "A rank killed inside the shm provider can leave a lock held or, without cross-memory attach, hold up \
         transfers between the others.",
        "The provider accepts connections and buffers messages from anyone who can reach it; messages without \
         the job's proof are dropped, and memory is guarded only by the provider's keys.",
        "A rank killed while the job starts leaves the shm provider's file in /dev/shm.",
        "On RDMA the rail disables libfabric's registration cache for the whole process, unless FI_MR_CACHE_MONITOR \
         is set. Some providers set variables of their own.",
    ];

    /// The tcp provider of libfabric 1.17 frees a read twice, and crashes, if it is closed with part of the answer in.
    fn finish_accesses(&mut self) {
        let start = Instant::now();
        while self.port.endpoint.provider.is_tcp()
            && self.port.accesses().next().is_some()
            && start.elapsed() < LAST_ACCESSES
        {
            if !self.peers.poll(&mut self.port, &mut Unheard) {
                std::thread::yield_now();
            }
        }
    }

    /// Loads the library. The error says why the rail cannot run.
    pub fn probe(_settings: &Settings) -> Result<()> {
        library()?;
        start_library(|| Provider::choose(None, true, &HashSet::new())).0.map(drop)
    }

    /// Whether this host has a working RDMA card that libfabric can drive, without which the built-in TCP rail is the
    /// better one. It loads the library only if there is a card.
    pub fn has_hardware() -> bool {
        let has_cxi = std::fs::read_dir("/sys/class/cxi").is_ok_and(|mut devices| devices.next().is_some());
        (has_cxi || list_active_rdma_devices().iter().any(|device| device.is_hardware))
            && library().is_ok()
            && start_library(|| Provider::choose(None, false, &HashSet::new()).is_ok_and(|it| it.is_rdma())).0
    }

    /// Opens the rail. The argument names a provider, a device or both, as `verbs`, `mlx5_0` or `tcp:eth0`.
    pub async fn open(setup: &mut Setup<'_>) -> Result<Self> {
        let duplicate_addresses = find_duplicate_addresses(setup).await?;
        let (port, descriptors) = match library() {
            Ok(_) => start_library(|| {
                let provider = Provider::choose(setup.argument, setup.is_one_host(), &duplicate_addresses)?;
                Port::open(provider, setup.size, setup.pool)
            }),
            Err(error) => (Err(error), LibraryDescriptors::default()),
        };
        let describe = |port: &Port| Ok((port.endpoint.provider.name().to_owned(), port.endpoint.address()?));
        let ours = port.as_ref().ok().and_then(|port| port.endpoint.provider.ip());
        let address = port.as_ref().map_err(Error::clone).and_then(describe);
        let (mut peers, addresses) = Peers::meet(setup, address, descriptors, |_, ip| Some(ip) == ours).await?;
        let mut port = port?;
        setup.share(introduce(&mut port, &mut peers, setup, &addresses)).await?;
        if port.endpoint.provider.is_shm() {
            unlink_shm(&addresses[setup.rank].1);
        } else {
            let provider = &port.endpoint.provider;
            let operation = format!("connecting by libfabric's {} on {}", provider.name(), provider.device());
            peers.check_reachability(&mut port, setup).await.map_err(|error| error.during(operation))?;
        }
        let probes = Probes::new(setup.settings.peer_timeout);
        Ok(Self { peers, port, probes, nudged: vec![Instant::now(); setup.size] })
    }

    /// Where the target's polls serve a transfer, they do so without a completion. Only a message keeps it from taking
    /// itself for idle, and going to sleep.
    fn nudge(&mut self, peer: usize) {
        if self.port.endpoint.provider.is_tcp() && self.nudged[peer].elapsed() >= NUDGE_PERIOD {
            self.nudged[peer] = Instant::now();
            self.peers.send(&mut self.port, peer, Kind::Probe, &[], &[]);
        }
    }
}

/// Gives the library the address of each peer that the provider reaches.
fn introduce(port: &mut Port, peers: &mut Peers, setup: &Setup<'_>, addresses: &[(String, Vec<u8>)]) -> Result<()> {
    let (is_shm, ours) = (port.endpoint.provider.is_shm(), &addresses[setup.rank].0);
    if is_shm && peers.shares_process() {
        // They would share one mapping, which the first to close would take from the others.
        return Err(Error::transport(
            "libfabric's shm provider cannot serve several ranks in one process; use ofi:tcp",
        ));
    }
    for (peer, (theirs, address)) in addresses.iter().enumerate().filter(|(peer, _)| *peer != setup.rank) {
        if theirs != ours {
            return Err(Error::transport(format!("libfabric's provider is {ours} here, but {theirs} on rank {peer}")));
        }
        if !is_shm || setup.hosts[peer] == setup.hosts[setup.rank] {
            port.endpoint.insert(peer, address)?;
        }
        if is_shm && port.endpoint.reaches(peer) {
            // The first try to send maps the peer's file, whether or not the message goes.
            port.carry(peer, peers.header(peer, Kind::Credit), &[], &[])?;
        }
    }
    Ok(())
}

/// Removes the name of the shm provider's file, which every peer has mapped, so that no death can leave it behind.
fn unlink_shm(address: &[u8]) {
    if let Some((_, name)) = String::from_utf8_lossy(address).trim_end_matches('\0').split_once("://") {
        // Failing that, the provider removes it when it closes.
        let _ = std::fs::remove_file(format!("/dev/shm/{name}"));
    }
}

// SAFETY: a duty is settled only after the library's completion, a peer's receipt, the copying of the last
// fragment, or the proof that the peer is quiescent.
unsafe impl Link for Ofi {
    fn profile(&self) -> Profile {
        let provider = &self.port.endpoint.provider;
        let mut profile = Profile::new(self.port.largest_payload());
        profile.max_chunk = provider.largest_transfer().min(LARGEST_CHUNK);
        profile.min_chunk = profile.max_chunk.min(256 << 10);
        profile.costly_poll = provider.is_tcp();
        if !provider.is_tcp() {
            profile.latency = Duration::from_micros(if provider.is_shm() { 1 } else { 2 });
        }
        profile
    }

    fn reaches(&self, peer: usize) -> bool {
        self.port.endpoint.reaches(peer)
    }

    fn connect(&mut self, peer: usize) {
        let provider = &self.port.endpoint.provider;
        // A fabric that carries no IP can fail while the peer's kernel still answers over another network.
        let is_apart = provider.ip().is_none() && !provider.is_shm();
        if !self.peers.watch(peer) || is_apart {
            self.probes.add(peer);
        }
    }

    #[inline]
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        self.peers.send(&mut self.port, peer, Kind::Frame, head, body)
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        let port = &mut self.port;
        // SAFETY: the caller keeps `body` readable during the call, and until a pending token has finished.
        unsafe {
            if LABEL_LEN + body.len() <= port.largest_payload() {
                return self.peers.send_small_chunk(port, peer, label, body.bytes());
            }
            // On RDMA the engine sends chunks mostly where a registration has just failed.
            let offered = match port.endpoint.provider.is_rdma() {
                true => Started::Declined,
                false => {
                    self.peers.start_bulk(peer, token, body, |peers, duty| port.offer(peers, peer, label, body, duty))
                }
            };
            let max_payload = port.largest_payload();
            match offered {
                Started::Declined => self.peers.copy_chunk(port, peer, (label, body, token), max_payload),
                started => started,
            }
        }
    }

    unsafe fn expose(&mut self, span: Span, access: Access, purpose: Purpose) -> Option<Exposure> {
        let Port { registry, endpoint, exposures, .. } = &mut self.port;
        if purpose == Purpose::Message && span.len() < MIN_PINNED_MESSAGE && endpoint.provider.is_rdma() {
            return None;
        }
        let access = if access == Access::ReadWrite { FI_REMOTE_READ | FI_REMOTE_WRITE } else { FI_REMOTE_READ };
        // SAFETY: the caller keeps `span` valid until `revoke` or `close`, which end the registration or the endpoint.
        let region = unsafe { registry.register(endpoint, span, access) }.ok()?;
        Some(Exposure { ticket: region.ticket(endpoint).ok()?, id: exposures.insert(region) as u64 })
    }

    fn revoke(&mut self, exposure: u64) {
        self.port.exposures.try_remove(exposure as usize);
    }

    unsafe fn transfer(&mut self, peer: usize, transfer: Transfer<'_>) -> Started {
        let provider = &self.port.endpoint.provider;
        // The shm provider confirms writes in order, so one to a dead peer would hold up those to all others for good.
        let could_stick = provider.is_shm() && transfer.direction == Direction::Write;
        if could_stick || transfer.local.len() > provider.largest_transfer() {
            return Started::Declined;
        }
        // SAFETY: the caller's promises are the port's.
        let start = |_: &mut _, duty| unsafe { self.port.transfer(peer, transfer, duty) };
        let started = self.peers.start_bulk(peer, transfer.token, transfer.local, start);
        if started == Started::Pending {
            self.nudge(peer);
        }
        started
    }

    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        let moved = self.peers.poll(&mut self.port, inbox);
        self.probes.poll(&mut self.peers, &mut self.port);
        moved
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.port.endpoint.descriptor()
    }

    fn arm(&mut self) -> Nap {
        self.port.registry.drop_stale_registrations();
        let may_sleep = !self.port.is_held_up() && self.descriptor().is_some();
        let armed = may_sleep.then(|| self.port.endpoint.arm());
        self.peers.nap(armed).min(self.probes.nap())
    }

    fn disconnect(&mut self, peer: usize) {
        self.peers.dismiss(peer);
    }

    fn close(&mut self, orderly: bool) -> bool {
        self.peers.leave(&mut self.port, orderly);
        self.finish_accesses();
        self.port.close()
    }
}
