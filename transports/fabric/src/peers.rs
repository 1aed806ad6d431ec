//! This rank's dealings with each peer: proof, order, windows and departures.

use std::net::IpAddr;
use std::time::Duration;

use polyrail_link::foreign::Backoff;
use polyrail_link::{Challenge, Error, Inbox, Label, Nap, Result, Setup, Span, Started, Token};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::delivery::DeliveryCheck;
use crate::departure::Departure;
use crate::fragments::{IncomingChunk, OutgoingChunk};
use crate::pulse::compute_check_period;
use crate::watch::{self, Watch};
use crate::window::{LARGEST_MESSAGE, Window};
use crate::{Brief, Duty, Header, Kind, LibraryDescriptors, decode_label, encode_label};

/// The chunks and transfers that may be under way to one peer. One of any size is always allowed.
const BULK_COUNT: usize = 16;
const BULK_BYTES: usize = 2 << 20;

/// A library that moves whole messages reliably.
pub trait Carrier {
    /// Sends `header`, `head` and `body` as one message. Returns false, keeping nothing, when there is no room.
    fn carry(&mut self, peer: usize, header: Header, head: &[u8], body: &[u8]) -> Result<bool>;

    /// Lets the library work, and passes on what it reports. Returns whether anything moved.
    fn progress(&mut self, peers: &mut Peers, inbox: &mut dyn Inbox) -> bool;

    /// Whether a message to `peer` has yet to leave the library.
    fn is_sending_to(&self, peer: usize) -> bool;

    /// Whether the library holds a read or write of the memory of `peer`.
    fn is_accessing(&self, peer: usize) -> bool;

    /// Whether a peer's write to exposed memory could go on after that memory has been revoked. The loss of a peer is
    /// then reported only once the peer is quiescent.
    fn needs_quiescence(&self) -> bool;

    /// Makes the library fail what is under way with `peer`, which has gone. `is_cut_off` if its host is silent.
    fn cancel(&mut self, peer: usize, is_cut_off: bool);

    /// Fails the operations with `peer` that the library never completes. The peer is quiescent, and all that the
    /// library had received from it has been polled.
    fn release(&mut self, peer: usize, peers: &mut Peers, inbox: &mut dyn Inbox);
}

#[derive(Default)]
pub(crate) struct Peer {
    pub(crate) window: Window,
    has_sent: bool,
    pub(crate) has_received: bool,
    /// Whether it is in [`Peers::contacts`].
    is_contact: bool,
    /// Whether a message has come from it since the watch last looked.
    heard: bool,
    /// Whether it is in [`Peers::creditors`].
    pub(crate) creditor: bool,
    /// Whether the engine has given up on it.
    dismissed: bool,
    pub(crate) gone: bool,
    /// Whether nothing more but a reset is sent to it: it has gone, or has had our farewell.
    pub(crate) muted: bool,
    /// Whether its host has stopped answering.
    pub(crate) cut_off: bool,
    /// Whether a kernel has reported the end of its process or of its rail.
    pub(crate) closed: bool,
    /// Whether it has gone, but may be alive and unaware of that.
    pub(crate) needs_reset: bool,
    /// Whether a [`Kind::Reset`] has come from it.
    pub(crate) has_sent_reset: bool,
    /// Whether it has a chunk in [`Peers::outgoing_chunks`].
    pub(crate) has_outgoing_chunk: bool,
    pub(crate) incoming_chunk: Option<Box<IncomingChunk>>,
    pub(crate) delivery: DeliveryCheck,
    bulk_count: usize,
    bulk_bytes: usize,
}

/// The other ranks of the job, as one rail knows them.
pub struct Peers {
    rank: usize,
    proof: u64,
    pub(crate) all: Vec<Peer>,
    /// Those that a message has passed to or from, and those that have gone.
    pub(crate) contacts: Vec<usize>,
    /// Those that are owed a [`Kind::Credit`].
    creditors: Vec<usize>,
    /// Those whose farewell the present poll has brought.
    leavers: Vec<usize>,
    pub(crate) departures: Vec<Departure>,
    pub(crate) outgoing_chunks: Vec<OutgoingChunk>,
    pub(crate) watch: Watch,
    descriptors: LibraryDescriptors,
    backoff: Backoff,
    /// Whether the library has refused something since a poll last moved.
    refused: bool,
    /// Whether the library has refused to be armed since a poll last moved.
    restless: bool,
    /// How long messages stay unacknowledged before a [`Kind::Query`] follows them.
    pub(crate) check_period: Duration,
    pub(crate) close_timeout: Duration,
}

impl Peers {
    /// Gives every rank this rank's address in the library, and returns theirs by rank. `uses` says whether the library
    /// is known to use an interface of that name and address, so that peers are watched along the path of their traffic.
    pub async fn meet<A: Serialize + DeserializeOwned>(
        setup: &mut Setup<'_>,
        address: Result<A>,
        mut descriptors: LibraryDescriptors,
        uses: impl Fn(&str, IpAddr) -> bool,
    ) -> Result<(Self, Vec<A>)> {
        if setup.size > Header::RANKS {
            return Err(Error::transport(format!("this rail takes at most {} ranks", Header::RANKS)));
        }
        // First, since no rank may leave before all have surveyed the doors.
        let watch = Watch::open(setup, uses).await?;
        let greetings = setup.share(address.and_then(|address| Ok((Challenge::random()?, address)))).await?;
        descriptors.share_listeners(setup).await?;
        descriptors.close_sockets_on_fork();
        let proof = setup.secret.prove("fabric message", &[&greetings[0].0.0]).0;
        let peers = Self::new(setup.rank, setup.size, bytemuck::pod_read_unaligned(&proof[..8]));
        let addresses = greetings.into_iter().map(|(_, address)| address).collect();
        let (check_period, close_timeout) =
            (compute_check_period(setup.settings.peer_timeout), setup.settings.get_close_timeout());
        Ok((Self { watch, descriptors, check_period, close_timeout, ..peers }, addresses))
    }

    pub(crate) fn new(rank: usize, size: usize, proof: u64) -> Self {
        Self {
            rank,
            proof,
            all: std::iter::repeat_with(Peer::default).take(size).collect(),
            contacts: Vec::new(),
            creditors: Vec::new(),
            leavers: Vec::new(),
            departures: Vec::new(),
            outgoing_chunks: Vec::new(),
            watch: Watch::without_kernels(size),
            descriptors: LibraryDescriptors::default(),
            backoff: Backoff::default(),
            refused: false,
            restless: false,
            check_period: compute_check_period(Duration::ZERO),
            close_timeout: Duration::ZERO,
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.all.len()
    }

    /// Whether another rank is a thread of this process.
    pub fn shares_process(&self) -> bool {
        self.watch.shares_process(self.rank)
    }

    /// Watches `peer` through the kernels. Returns false where only the library can tell of its death.
    pub fn watch(&mut self, peer: usize) -> bool {
        self.is_gone(peer) || self.watch.add(peer)
    }

    /// Whether a message has passed between `peer` and this rank.
    pub fn has_met(&self, peer: usize) -> bool {
        self.all[peer].has_sent || self.all[peer].has_received
    }

    /// Whether `peer` is known to have closed, died or become unreachable.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.all[peer].gone
    }

    /// Whether `peer` has gone because its host stopped answering. Then so has every rank at its address.
    pub(crate) fn is_cut_off(&self, peer: usize) -> bool {
        self.all[peer].cut_off
    }

    /// Whether a kernel has confirmed that `peer` has died, or has closed its library's endpoint.
    pub fn has_closed(&self, peer: usize) -> bool {
        self.all[peer].closed
    }

    /// Whether the engine still takes traffic from `peer`.
    pub fn is_welcome(&self, peer: usize) -> bool {
        !self.all[peer].dismissed
    }

    /// Drops all further traffic from `peer`.
    pub fn dismiss(&mut self, peer: usize) {
        self.all[peer].dismissed = true;
    }

    pub(crate) fn add_contact(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.all[peer].is_contact, true) {
            self.contacts.push(peer);
        }
    }

    /// Notes the first message to or from `peer`, for which the library may have opened descriptors.
    #[cold]
    fn record_connection(&mut self, peer: usize) {
        self.add_contact(peer);
        self.descriptors.request_scan();
    }

    /// The header of a message to `peer` that the rail sends by its own means, outside the order.
    #[inline]
    pub fn header(&self, peer: usize, kind: Kind) -> Header {
        let (position, taken) = self.all[peer].window.counters();
        Header::new(self.proof, self.rank, kind, position, taken)
    }

    /// Sends one message. Returns false when there is no room. One for a peer that has gone, or after a farewell, is
    /// dropped.
    #[inline]
    pub fn send(&mut self, carrier: &mut impl Carrier, peer: usize, kind: Kind, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        debug_assert!(len <= LARGEST_MESSAGE);
        let header = self.header(peer, kind);
        let state = &mut self.all[peer];
        if state.muted {
            return true;
        }
        if !state.window.has_room(kind, len) {
            return false;
        }
        match carrier.carry(peer, header, head, body) {
            Ok(true) => {
                state.window.advance(kind, len);
                state.muted = kind == Kind::Farewell;
                if !std::mem::replace(&mut state.has_sent, true) {
                    self.record_connection(peer);
                }
            }
            Ok(false) => {
                self.refused |= !matches!(kind, Kind::Probe | Kind::Query);
                return false;
            }
            Err(cause) => self.lose(peer, cause),
        }
        true
    }

    /// Sends a chunk that fits in a message.
    pub fn send_small_chunk(&mut self, carrier: &mut impl Carrier, peer: usize, label: Label, body: &[u8]) -> Started {
        if self.send(carrier, peer, Kind::Chunk, &encode_label(label), body) { Started::Done } else { Started::Full }
    }

    /// Starts a chunk or transfer of `local` if the window of `peer` has room. `start` gets the duty that it must later
    /// [`settle`](Self::settle), if it returns [`Started::Pending`].
    pub fn start_bulk(
        &mut self,
        peer: usize,
        token: Token,
        local: Span,
        start: impl FnOnce(&mut Self, Duty) -> Started,
    ) -> Started {
        let state = &self.all[peer];
        if state.gone || state.bulk_count >= BULK_COUNT || state.bulk_bytes >= BULK_BYTES {
            return Started::Full;
        }
        let started = start(self, Duty::Finish(token, local.len()));
        self.refused |= started == Started::Full;
        if started == Started::Pending {
            self.all[peer].bulk_count += 1;
            self.all[peer].bulk_bytes += local.len();
        }
        started
    }

    /// Reports the end of a chunk or transfer. An error loses the peer.
    pub fn settle(&mut self, peer: usize, duty: Duty, outcome: Result<()>, inbox: &mut dyn Inbox) {
        if let Duty::Finish(_, len) = duty {
            self.all[peer].bulk_count -= 1;
            self.all[peer].bulk_bytes -= len;
        }
        match outcome {
            Ok(()) => duty.report(peer, Ok(()), inbox),
            Err(error) => self.fail_duty(peer, duty, error, inbox),
        }
    }

    /// Takes a message from the library. Returns the sender, kind and payload of an offer, a receipt or a rendezvous,
    /// which the rail handles at once, in any order. A message without the job's proof is dropped.
    #[inline]
    pub fn receive<'a>(&mut self, message: &'a [u8], inbox: &mut dyn Inbox) -> Option<(usize, Kind, &'a [u8])> {
        let (header, payload) = Header::split(message).filter(|(header, _)| header.proof == self.proof)?;
        let (peer, kind) = (header.sender(), header.kind()?);
        self.record_arrival(peer, header.taken)?;
        if kind.is_ordered() {
            self.admit(peer, header.position, kind, payload, inbox);
        } else {
            self.handle_control(peer, kind);
        }
        matches!(kind, Kind::Offer | Kind::Receipt | Kind::Rendezvous).then_some((peer, kind, payload))
    }

    /// Returns `None` if there is no rank `peer`.
    #[inline(always)]
    fn record_arrival(&mut self, peer: usize, taken: u16) -> Option<()> {
        let state = self.all.get_mut(peer)?;
        state.heard = true;
        state.window.acknowledge(taken);
        if !std::mem::replace(&mut state.has_received, true) {
            self.record_connection(peer);
        }
        Some(())
    }

    fn handle_control(&mut self, peer: usize, kind: Kind) {
        match kind {
            Kind::Credit => self.record_answer(peer),
            Kind::Query => self.schedule_credit(peer),
            Kind::Reset => {
                self.all[peer].has_sent_reset = true;
                self.lose(peer, "its connection to this rank failed, or lost a message");
            }
            _ => {}
        }
    }

    fn schedule_credit(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.all[peer].creditor, true) {
            self.creditors.push(peer);
        }
    }

    /// Takes a frame that starts with a [`Brief`].
    #[inline]
    pub fn receive_brief(&mut self, message: &[u8], inbox: &mut dyn Inbox) -> Option<()> {
        let (brief, frame) = message.split_first_chunk::<{ Brief::LEN }>()?;
        let brief: Brief = bytemuck::cast(*brief);
        let (position, taken) = brief.counters(self.all.get(brief.sender())?.window.floors());
        self.record_arrival(brief.sender(), taken)?;
        self.admit(brief.sender(), position, Kind::Frame, frame, inbox);
        Some(())
    }

    #[inline(always)]
    fn admit(&mut self, peer: usize, position: u16, kind: Kind, payload: &[u8], inbox: &mut dyn Inbox) {
        if self.all[peer].window.admit(position, kind, payload) {
            self.deliver(peer, kind, payload, inbox);
            while let Some(early) = self.all[peer].window.admit_early() {
                self.deliver(peer, early.kind, &early.payload, inbox);
            }
        }
    }

    #[inline]
    fn deliver(&mut self, peer: usize, kind: Kind, payload: &[u8], inbox: &mut dyn Inbox) {
        if kind == Kind::Flush || self.all[peer].window.owes_credit() {
            self.schedule_credit(peer);
        }
        match kind {
            Kind::Farewell => self.leavers.push(peer),
            Kind::Fragment => self.receive_fragment(peer, payload, inbox),
            _ if self.all[peer].dismissed => {}
            Kind::Frame => _ = inbox.frame(peer, payload),
            Kind::Chunk => _ = decode_label(payload).map(|(label, bytes)| inbox.chunk(peer, label, bytes)),
            _ => {}
        }
    }

    /// A rail's poll.
    #[inline]
    pub fn poll(&mut self, carrier: &mut impl Carrier, inbox: &mut dyn Inbox) -> bool {
        let mut moved = carrier.progress(self, inbox);
        if moved {
            (self.refused, self.restless) = (false, false);
            self.backoff.moved();
        }
        while let Some(peer) = self.leavers.pop() {
            // It does not wait long for the answer, so one try will do.
            self.send(carrier, peer, Kind::Farewell, &[], &[]);
            self.lose(peer, "it closed its end");
            self.all[peer].needs_reset = false;
        }
        if !self.creditors.is_empty() {
            self.pay_creditors(carrier);
        }
        if !self.outgoing_chunks.is_empty() {
            moved |= self.resume_chunks(carrier, inbox);
        }
        if self.watch.is_due(moved) {
            self.run_periodic_checks(carrier);
        }
        if !self.departures.is_empty() {
            moved |= self.advance_departures(carrier, moved, inbox);
        }
        moved
    }

    fn pay_creditors(&mut self, carrier: &mut impl Carrier) {
        let mut creditors = std::mem::take(&mut self.creditors);
        creditors.retain(|&peer| {
            self.all[peer].creditor = !self.send(carrier, peer, Kind::Credit, &[], &[]);
            self.all[peer].creditor
        });
        self.creditors = creditors;
    }

    #[cold]
    fn run_periodic_checks(&mut self, carrier: &mut impl Carrier) {
        for loss in self.watch.look(|peer| std::mem::take(&mut self.all[peer].heard)) {
            if loss.peer != self.rank {
                self.record_loss(loss);
            }
        }
        self.check_delivery(carrier, watch::now());
        self.descriptors.scan_if_due();
    }

    /// How long the rank may sleep. `armed` says whether the library let its descriptor be armed, and is `None` where
    /// the descriptor would not report all that the rail awaits.
    pub fn nap(&mut self, armed: Option<bool>) -> Nap {
        // A library that stays busy while polls find nothing is waiting for a peer.
        let was_restless = std::mem::replace(&mut self.restless, armed == Some(false));
        if (self.restless && !was_restless) || self.departures.iter().any(Departure::is_draining) {
            Nap::Busy
        } else if armed != Some(true) || self.refused || !self.creditors.is_empty() {
            // Neither library signals room after a refusal.
            self.backoff.nap()
        } else if !self.watch.is_active() {
            Nap::UntilWoken
        } else {
            Nap::AtMost(watch::PERIOD)
        }
    }
}
