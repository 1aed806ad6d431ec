//! The UCX rail of polyrail: active messages for frames and chunks, and UCP's get and put for bulk data on RDMA.

mod callbacks;
mod library;
mod logging;
mod memory;
mod options;
mod port;
mod worker;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use polyrail_fabric::{
    Brief, Header, Kind, LABEL_LEN, LARGEST_CHUNK, MIN_PINNED_MESSAGE, Peers, check_memlock_limit,
    list_active_rdma_devices, start_library,
};
use polyrail_link::{
    Access, Error, Exposure, Inbox, Label, Link, Nap, Profile, Purpose, Result, Settings, Setup, Span, Started, Token,
    Transfer,
};

use crate::library::{get_version, library};
use crate::memory::{LIBRARY_RESERVE, Region};
use crate::options::{Options, Wishes};
use crate::port::Port;
use crate::worker::Worker;

/// Beyond this, a rendezvous beats copying through UCX's buffers.
const LARGEST_FRAME: usize = 17 << 10;
/// What fits in one segment of each of UCX's transports, beside its own headers.
const PACKET: usize = (8 << 10) - 64 - Header::LEN;
/// Shared memory takes a message for next to nothing, so smaller packets pay: the receiver starts on one while the sender
/// fills the next.
const SHARED_MEMORY_PACKET: usize = 2 << 10;

/// On some RDMA devices an armed descriptor misses what completed just before, so a poll must follow the first arming.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Alarm {
    Off,
    Set,
    SetAndPolled,
}

/// A rail over UCX.
pub struct Ucx {
    port: Port,
    /// After the port, since peers take its drop as proof that the worker has been destroyed.
    peers: Peers,
    descriptor: OwnedFd,
    profile: Profile,
    alarm: Alarm,
    /// Whether a card does gets and puts. UCX's emulation of them aborts or crashes a rank whose peer dies meanwhile.
    rma: bool,
    /// Whether registration pins memory, and so can fail. UCX's rendezvous then aborts the process.
    rdma: bool,
    /// The number of exposures so far.
    exposed: u64,
}

impl Ucx {
    /// What UCX defeats of polyrail's promises.
    pub const CAVEATS: &[&str] = &[
        "While a send or transfer is under way, a waiting rank wakes about once a millisecond.",
        "Where TCP does not reach a peer's host, or the RDMA fabric alone fails, that shows only when UCX's \
         keepalive and its transport's own timeouts allow.",
        "UCX's TCP transport, which is used only where it is named, accepts anyone who can reach its port, and lets \
         such a caller write to a rank's memory; only messages without the job's proof are dropped.",
        "Where TCP is named beside RDMA, UCX emulates gets and puts for peers that only TCP reaches, and may abort \
         if one dies.",
        "UCX lets any process of the same user attach to this one, for cross-memory attach.",
        "UCX starts a thread, and may patch the memory-mapping calls.",
    ];

    /// Loads the library. The error says why the rail cannot run.
    pub fn probe(_settings: &Settings) -> Result<()> {
        library().map(drop)
    }

    /// Whether this host has a working InfiniBand or RoCE card, without which the built-in TCP rail is the better one.
    /// Loads nothing.
    pub fn has_hardware() -> bool {
        list_active_rdma_devices().iter().any(|device| device.is_hardware && device.is_channel_adapter)
    }

    /// Opens the rail. The argument lists UCX's transports and devices, as `tcp`, `sm` or `rc,mlx5_0:1`.
    pub async fn open(setup: &mut Setup<'_>) -> Result<Self> {
        let version = library().map(get_version);
        let wishes = Wishes {
            argument: setup.argument,
            one_host: setup.is_one_host(),
            peer_timeout: setup.settings.peer_timeout,
            rdma_devices: &list_active_rdma_devices(),
            version: version.clone().unwrap_or_default(),
        };
        let options = Options::new(&wishes, |name| std::env::var(name).ok());
        let (rma, rdma) = (options.uses_rma, options.uses_rdma);
        // UCX's shared memory has room for 28 bytes in the cache line that announces a message. With a brief header a
        // message of 8 bytes fits there, and spares the receiver a second miss.
        let takes_briefs = options.are_only_shared_memory() && setup.size <= Brief::RANKS;
        let (opened, descriptors) = start_library(|| {
            version?;
            let check_reserve = || if rdma { check_memlock_limit(LIBRARY_RESERVE) } else { Ok(()) };
            let worker = check_reserve().and_then(|()| Worker::new(&options.to_set, setup.size, rma))?;
            check_reserve()?;
            Ok((worker.descriptor()?, Port::new(worker, takes_briefs)?))
        });
        let greeting =
            opened.as_ref().map_err(Error::clone).and_then(|(_, port)| Ok((port.worker.address()?, takes_briefs)));
        let (mut peers, greetings) =
            Peers::meet(setup, greeting, descriptors, |interface, _| options.allow_device(interface)).await?;
        let (descriptor, mut port) = opened?;
        port.sends_briefs = greetings.iter().all(|&(_, takes_briefs)| takes_briefs);
        port.introduce(greetings.into_iter().map(|(address, _)| address));
        let operation = match options.allow_tcp() {
            true => "connecting by UCX",
            false => {
                "connecting by UCX without its unauthenticated TCP transport (to use that, name it, as in ucx:tcp)"
            }
        };
        peers.check_reachability(&mut port, setup).await.map_err(|error| error.during(operation))?;

        let mut profile = Profile::new(LARGEST_FRAME);
        profile.packet = if options.are_only_shared_memory() { SHARED_MEMORY_PACKET } else { PACKET };
        // UCX pipelines a rendezvous by itself, and each costs a round trip.
        (profile.min_chunk, profile.max_chunk) = (LARGEST_CHUNK, LARGEST_CHUNK);
        profile.latency = Duration::from_micros(2);
        let needs_no_tcp = rma || (setup.is_one_host() && options.allow_shared_memory());
        profile.costly_poll = !needs_no_tcp;
        Ok(Self { peers, port, descriptor, profile, alarm: Alarm::Off, rma, rdma, exposed: 0 })
    }
}

// SAFETY: a duty is settled only after UCX has ended its requests, the last fragment has been copied, or
// the peer has provably closed.
unsafe impl Link for Ucx {
    fn profile(&self) -> Profile {
        self.profile
    }

    fn reaches(&self, _peer: usize) -> bool {
        true
    }

    fn connect(&mut self, peer: usize) {
        self.peers.watch(peer);
        if !self.peers.is_gone(peer)
            && let Err(cause) = self.port.endpoint(peer)
        {
            self.peers.lose(peer, cause);
        }
    }

    #[inline]
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        self.peers.send(&mut self.port, peer, Kind::Frame, head, body)
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started {
        if LABEL_LEN + body.len() <= PACKET {
            // SAFETY: the caller keeps `body` readable during the call.
            return self.peers.send_small_chunk(&mut self.port, peer, label, unsafe { body.bytes() });
        }
        if self.rdma {
            // SAFETY: the caller keeps `body` readable until a pending token has finished.
            return unsafe { self.peers.copy_chunk(&mut self.port, peer, (label, body, token), PACKET) };
        }
        self.peers.start_bulk(peer, token, body, |peers, duty| {
            // SAFETY: the caller keeps `body` readable until a pending token has finished.
            let offered = unsafe { self.port.offer(peer, peers.header(peer, Kind::Rendezvous), label, body, duty) };
            offered.map_err(|cause| peers.lose(peer, cause)).unwrap_or(Started::Full)
        })
    }

    unsafe fn expose(&mut self, span: Span, access: Access, purpose: Purpose) -> Option<Exposure> {
        if !self.rma || (purpose == Purpose::Message && span.len() < MIN_PINNED_MESSAGE) {
            return None;
        }
        self.exposed += 1;
        // SAFETY: the caller keeps `span` valid until `revoke` or `close`, which drop the region.
        let region = unsafe { Region::map(&self.port.worker, span, access) }.ok()?;
        let ticket = region.pack_ticket(self.exposed).ok()?;
        self.port.exposures.insert(self.exposed, region);
        Some(Exposure { id: self.exposed, ticket })
    }

    fn revoke(&mut self, exposure: u64) {
        self.port.exposures.remove(&exposure);
    }

    unsafe fn transfer(&mut self, peer: usize, transfer: Transfer<'_>) -> Started {
        if !self.rma {
            return Started::Declined;
        }
        // SAFETY: the caller's promises are the port's.
        let mut start = |duty| unsafe { self.port.transfer(peer, transfer, duty) }.map(|()| Started::Pending);
        self.peers.start_bulk(peer, transfer.token, transfer.local, |_, duty| start(duty).unwrap_or(Started::Declined))
    }

    #[inline]
    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        if self.alarm == Alarm::Set {
            self.alarm = Alarm::SetAndPolled;
        }
        self.peers.poll(&mut self.port, inbox)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptor.as_fd())
    }

    fn arm(&mut self) -> Nap {
        let armed = self.port.worker.arm();
        if !armed {
            self.alarm = Alarm::Off;
        } else if self.alarm != Alarm::SetAndPolled {
            self.alarm = Alarm::Set;
            return Nap::Busy;
        }
        // Not every transport signals room in a peer's queue, or the end of a send.
        self.peers.nap((!armed || !self.port.is_busy()).then_some(armed))
    }

    fn disconnect(&mut self, peer: usize) {
        self.peers.dismiss(peer);
    }

    fn close(&mut self, orderly: bool) -> bool {
        self.peers.leave(&mut self.port, orderly);
        self.port.close()
    }
}
