//! The rail itself.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{compiler_fence, fence};
use std::time::{Duration, Instant};

use polyrail_link::barrier::{MembarrierCommand, fence_other_threads};
use polyrail_link::foreign::Unheard;
use polyrail_link::{
    Access, Challenge, Direction, Error, Exposure, Flow, Inbox, Label, Link, Nap, Plan, Pool, Profile, Purpose,
};
use polyrail_link::{Result, Settings, Setup, Span, Started, Token, Transfer};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::direct::{PeerMemory, Place, ProcessIdentity};
use crate::handshake::{Acquaintance, Listener, Meeting};
use crate::inbound::Inbound;
use crate::ring::{Reader, Writer};
use crate::segment::{CHUNK_HEAD, Lane, Layout, Segment};
use crate::stores::{Pacer, Stores, TIMED_FROM};
use crate::watch::{Line, Watch};

/// Senders check for a sleeper without a fence, and so may miss one that is just lying down. It looks again after this.
const SECOND_LOOK: Duration = Duration::from_micros(200);
/// A rank that never sleeps reads the clock once in this many polls, and looks for dead peers when it shows a new period.
const POLLS_PER_CLOCK: u32 = 16;
const DEATH_CHECK_NANOS: i64 = 50_000_000;
/// How long a closing rank waits for a peer to finish the copy that it is in.
const COPY_PATIENCE: Duration = Duration::from_secs(2);
/// How often a sleeping rank checks whether a disconnected peer has finished its copy.
const COPY_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// A socket, a process and a pool.
const DESCRIPTORS_PER_PEER: usize = 3;
const SPARE_DESCRIPTORS: usize = 24;
/// Below this, a peer that is polling answers a get or put sooner than the system call returns.
const ATTACH_FROM: usize = 32 << 10;
/// From this size on, a copy between mapped buffers gains more from a second core than asking for it costs.
const SHARE_FROM: usize = 64 << 10;

/// The shared-memory rail.
pub struct Shm {
    /// By rank in the world.
    peers: Vec<Option<Box<Peer>>>,
    /// The rings that are in use.
    inbound: Vec<Inbound>,
    /// Where the next poll starts, so that no ring starves.
    turn: usize,
    knocks: u32,
    polls: u32,
    last_period: i64,
    /// Peers whose death is to be reported, once their rings are empty.
    dead: Vec<usize>,
    /// The sends that have been refused since the last nap, and may have room now.
    refused: Vec<(usize, Lane, usize)>,
    asleep_since: Instant,
    /// Our number on the host.
    me: usize,
    segment: Segment,
    layout: Layout,
    watch: Watch,
    pool: Arc<Pool>,
    attaches: bool,
    crowded: bool,
    exposures: usize,
    /// Disconnected peers that may still be in the middle of a copy, by rank, and what to report when it has ended.
    departing: Vec<(usize, Box<Peer>, Option<Token>)>,
    /// What peers read to check our process id.
    _token: Arc<Challenge>,
}

struct Peer {
    writers: [Writer; 2],
    /// Until it starts to use each.
    readers: [Option<Reader>; 2],
    segment: Segment,
    /// Its number on the host.
    number: usize,
    line: Line,
    pacers: [Pacer; 2],
    memory: PeerMemory,
    gone: bool,
}

impl Peer {
    #[inline(always)]
    fn is_asleep(&self) -> bool {
        self.segment.header().asleep.0.load(Relaxed)
    }

    #[inline(never)]
    fn write_paced(&mut self, lane: Lane, head: &[u8], body: &[u8]) -> bool {
        let (writer, pacer) = (&mut self.writers[lane as usize], &mut self.pacers[lane as usize]);
        writer.has_room(head.len() + body.len()) && pacer.timed(body.len(), |stores| writer.write(head, body, stores))
    }

    /// Call after giving the peer something to see.
    #[inline(always)]
    fn nudge(&self) {
        compiler_fence(SeqCst);
        if self.is_asleep() {
            self.wake();
        }
    }

    /// Runs `access` on its memory, unless it has barred us. Returns whether that succeeded.
    #[inline(always)]
    fn visit(&mut self, me: usize, access: impl FnOnce(&mut PeerMemory) -> bool) -> bool {
        let flags = &self.segment.desk(me).flags.0;
        flags.copying.store(true, Relaxed);
        // The owner pays for the fence, in `revoke_access`.
        compiler_fence(SeqCst);
        let succeeded = !flags.barred.load(Relaxed) && !self.gone && access(&mut self.memory);
        flags.copying.store(false, Release);
        succeeded
    }

    #[cold]
    fn wake(&self) {
        if self.segment.header().asleep.0.swap(false, SeqCst) {
            self.line.wake();
        }
    }

    #[cold]
    fn knock(&self, me: usize, lane: Lane) {
        self.segment.desk(me).flags.0.started[lane as usize].store(true, Relaxed);
        self.segment.header().knocks.0.fetch_add(1, SeqCst);
    }
}

impl Shm {
    /// Whether the rail can run here.
    pub fn probe(_: &Settings) -> Result<()> {
        let attempt = Segment::create(Layout::for_ranks(1)).map_err(Error::transport);
        attempt.and(Listener::new(1)).map(drop).map_err(|error| error.during("setting up shared memory"))
    }

    /// Connects this rank to every other on its host.
    pub async fn open(setup: &mut Setup<'_>) -> Result<Self> {
        let during = |error: Error| error.during("opening the shm rail");
        let local: Vec<usize> = (0..setup.size).filter(|&rank| setup.hosts[rank] == setup.hosts[setup.rank]).collect();
        let listener = check(setup, local.len()).and_then(|()| Listener::new(local.len())).map_err(during);
        let names = setup.share(listener.as_ref().map(|listener| listener.name).map_err(Error::clone)).await?;
        let names: Vec<Challenge> = local.iter().map(|&rank| names[rank]).collect();
        let rail = Self::meet(setup, &local, &names, listener?).map_err(|cause| during(Error::transport(cause)));
        setup.share(rail.as_ref().map(drop).map_err(Error::clone)).await?;
        rail
    }

    fn meet(setup: &Setup<'_>, local: &[usize], names: &[Challenge], listener: Listener) -> io::Result<Self> {
        let (me, layout) = (local.partition_point(|&rank| rank < setup.rank), Layout::for_ranks(local.len()));
        let ((segment, file), watch) = (Segment::create(layout)?, Watch::new()?);
        let token = Arc::new(names[me]);
        segment.header().token_address.store(Arc::as_ptr(&token).expose_provenance() as u64, Release);
        let (files, attaches) = ([file.as_fd(), setup.pool.file()], setup.settings.shm_cma);
        let met =
            Meeting { me, names, secret: setup.secret, files, timeout: setup.settings.start_timeout }.hold(listener)?;
        let mut peers: Vec<_> = (0..setup.size).map(|_| None).collect();
        for (number, acquaintance) in met.into_iter().enumerate() {
            let Some(Acquaintance { socket, segment: file, pool, pid }) = acquaintance else { continue };
            let (theirs, line) = (Segment::map(file, layout)?, Line::new(socket, pid));
            watch.add(&line, local[number])?;
            // SAFETY: each end is made here alone, and the rail keeps both segments for as long as it has the ends.
            let (writers, readers) = unsafe { (theirs.writers(me), segment.readers(number).map(Some)) };
            let (token, token_address) = (names[number], theirs.header().token_address.load(Acquire) as usize);
            let process = pid.filter(|_| attaches).map(|pid| ProcessIdentity { pid, token, token_address });
            let memory = PeerMemory::new(pool, process);
            peers[local[number]] = Some(Box::new(Peer {
                writers,
                readers,
                segment: theirs,
                number,
                line,
                pacers: Default::default(),
                memory,
                gone: false,
            }));
        }
        Ok(Self {
            peers,
            inbound: Vec::new(),
            turn: 0,
            knocks: 0,
            polls: 0,
            last_period: 0,
            dead: Vec::new(),
            refused: Vec::new(),
            asleep_since: Instant::now(),
            me,
            segment,
            layout,
            watch,
            pool: Arc::clone(setup.pool),
            attaches,
            crowded: setup.crowded,
            exposures: 0,
            departing: Vec::new(),
            _token: token,
        })
    }

    #[inline(always)]
    fn write(&mut self, rank: usize, lane: Lane, head: &[u8], body: &[u8]) -> bool {
        let Some(peer) = &mut self.peers[rank] else { return false };
        if peer.writers[lane as usize].is_unused() {
            peer.knock(self.me, lane);
        }
        let written = if body.len() < TIMED_FROM {
            peer.writers[lane as usize].write(head, body, Stores::Cached)
        } else {
            peer.write_paced(lane, head, body)
        };
        if written {
            peer.nudge();
        } else {
            self.note_refusal(rank, lane, head.len() + body.len());
        }
        written
    }

    #[cold]
    fn note_refusal(&mut self, rank: usize, lane: Lane, len: usize) {
        self.refused.retain(|&(other, its_lane, _)| (other, its_lane) != (rank, lane));
        self.refused.push((rank, lane, len));
    }

    /// Starts to poll the rings that peers have started to use.
    #[inline(always)]
    fn answer_knocks(&mut self) {
        if self.segment.header().knocks.0.load(Relaxed) != self.knocks {
            self.find_new_rings();
        }
    }

    #[cold]
    fn find_new_rings(&mut self) {
        self.knocks = self.segment.header().knocks.0.load(Acquire);
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            let Some(peer) = peer else { continue };
            for lane in [Lane::Frames, Lane::Chunks] {
                let started = self.segment.desk(peer.number).flags.0.started[lane as usize].load(Relaxed);
                let reader = peer.readers[lane as usize].take_if(|_| started);
                self.inbound.extend(reader.map(|reader| Inbound::new(reader, rank, lane)));
            }
        }
    }

    /// Silences the wake-ups, and notes who has died.
    fn look_at_lines(&mut self) {
        self.watch.look(|rank| {
            if let Some(peer) = self.peers[rank].as_mut().filter(|peer| !peer.gone && !peer.line.answer()) {
                peer.gone = true;
                self.watch.remove(&peer.line);
                self.dead.push(rank);
            }
        });
    }

    /// What a poll does only now and then. Returns whether it reported a death.
    #[inline(never)]
    fn keep_house(&mut self, inbox: &mut dyn Inbox) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let period = (now.tv_sec * 1_000_000_000 + now.tv_nsec) / DEATH_CHECK_NANOS;
        if std::mem::replace(&mut self.last_period, period) != period {
            self.look_at_lines();
        }
        if self.dead.is_empty() {
            return !self.departing.is_empty() && self.release_departed(inbox);
        }
        self.answer_knocks();
        let drained =
            |rank: &mut usize| self.inbound.iter().all(|ring| ring.peer != *rank || ring.reader.peek().is_none());
        self.dead.extract_if(.., drained).for_each(|rank| inbox.lost(rank, "its process ended without shutting down"));
        true
    }

    /// Keeps the peers among `ranks` from starting another copy in our memory, and moves them to `departing`.
    fn revoke_access(&mut self, ranks: Range<usize>) {
        let mut may_be_copying = false;
        for rank in ranks {
            let Some(peer) = self.peers[rank].take() else { continue };
            self.segment.desk(peer.number).flags.0.barred.store(true, SeqCst);
            may_be_copying |= self.exposures > 0 && !peer.line.is_dead();
            self.watch.remove(&peer.line);
            self.departing.push((rank, peer, None));
        }
        if may_be_copying {
            fence_other_threads(MembarrierCommand::Global);
        }
    }

    /// Hangs up on the departing peers that are not copying, and reports their tokens. Returns whether there were any.
    #[cold]
    fn release_departed(&mut self, inbox: &mut dyn Inbox) -> bool {
        let is_copying =
            |peer: &Peer| self.segment.desk(peer.number).flags.0.copying.load(SeqCst) && !peer.line.is_dead();
        let departing_count = self.departing.len();
        for (_, peer, token) in self.departing.extract_if(.., |(_, peer, _)| !is_copying(peer)) {
            peer.line.hang_up();
            token.into_iter().for_each(|token| inbox.finished(token, Ok(())));
        }
        self.departing.len() < departing_count
    }
}

fn check(setup: &Setup<'_>, ranks: usize) -> Result<()> {
    let needed = ranks * DESCRIPTORS_PER_PEER + SPARE_DESCRIPTORS;
    match (setup.argument, getrlimit(Resource::Nofile).current) {
        (Some(argument), _) => Err(Error::config(format!("shm takes no argument, but was given {argument:?}"))),
        (_, Some(limit)) if limit < needed as u64 => Err(Error::transport(format!(
            "{ranks} ranks on this host need {needed} descriptors each, but the limit is {limit}; raise it with `ulimit -n`"
        ))),
        _ => Ok(()),
    }
}

// SAFETY: chunks and transfers are copied before their calls return, and nothing is placed. Peers copy to and from
// exposed memory only between raising and lowering `copying`, which `is_access_pending` and `close` check.
unsafe impl Link for Shm {
    fn profile(&self) -> Profile {
        let mut profile = Profile::new(self.layout.max_record(Lane::Frames));
        profile.eager_limit = 32 << 10;
        profile.packet = 0;
        profile.min_chunk = 16 << 10;
        profile.max_chunk = self.layout.max_record(Lane::Chunks) - CHUNK_HEAD;
        profile.latency = Duration::from_nanos(100);
        profile.copies_on_cpu = true;
        profile
    }

    fn reaches(&self, peer: usize) -> bool {
        self.peers[peer].is_some()
    }

    #[inline(always)]
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool {
        self.write(peer, Lane::Frames, head, body)
    }

    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, _: Token) -> Started {
        let head: [u64; CHUNK_HEAD / 8] = [label.message, label.offset, 0, 0, 0, 0, 0];
        // SAFETY: the caller's promise.
        if self.write(peer, Lane::Chunks, bytemuck::bytes_of(&head), unsafe { body.bytes() }) {
            Started::Done
        } else {
            Started::Full
        }
    }

    unsafe fn expose(&mut self, span: Span, _: Access, _: Purpose) -> Option<Exposure> {
        let place = self.pool.offset_of(span).map(Place::in_pool).or_else(|| self.attaches.then(|| Place::at(span)))?;
        self.exposures += 1;
        Some(Exposure { id: 0, ticket: place.ticket() })
    }

    fn revoke(&mut self, _: u64) {
        self.exposures -= 1;
    }

    #[inline(always)]
    fn plan(&self, peer: usize, ticket: &[u8], local: Span, purpose: Purpose) -> Plan {
        use Plan::{Chunks, Share, Transfer};
        let (Some(peer), Some(place)) = (&self.peers[peer], Place::from_ticket(ticket)) else { return Chunks };
        let has_a_core = || !self.crowded && !peer.is_asleep();
        let len = local.len();
        // A sender reaches our heap only through the ring, which spares us nothing.
        let can_help = || purpose == Purpose::Region || self.pool.offset_of(local).is_some();
        match (place.is_in_pool(), purpose) {
            (true, _) if len >= SHARE_FROM && has_a_core() && can_help() => Share,
            (true, _) => Transfer,
            _ if !peer.memory.can_attach() => Chunks,
            _ if !has_a_core() => Transfer,
            // Two overlapping copies through the ring beat the kernel's one for data that was just written.
            (_, Purpose::Message) => Chunks,
            _ if len < ATTACH_FROM => Chunks,
            _ => Share,
        }
    }

    #[inline(always)]
    unsafe fn transfer(&mut self, peer: usize, transfer: Transfer<'_>) -> Started {
        let (Some(peer), Some(place)) = (&mut self.peers[peer], Place::from_ticket(transfer.ticket)) else {
            return Started::Declined;
        };
        // The pid of a dead peer could be another process's by now.
        if !place.is_in_pool() && transfer.direction == Direction::Write && peer.line.is_dead() {
            return Started::Declined;
        }
        // SAFETY: the caller's promise, and the peer has not taken its memory back.
        let copied = peer.visit(
            self.me,
            #[inline(always)]
            |memory| unsafe { memory.copy(place, &transfer) },
        );
        if copied { Started::Done } else { Started::Declined }
    }

    unsafe fn show(&mut self, peer: usize, ticket: &[u8], range: Range<usize>, reader: &mut dyn FnMut(&[u8])) -> bool {
        let (Some(peer), Some(place)) = (&mut self.peers[peer], Place::from_ticket(ticket)) else { return false };
        peer.visit(self.me, |memory| {
            // SAFETY: the caller's promise, and the peer has not taken its memory back.
            memory.mapped(place, range.start, range.len()).map(|span| reader(unsafe { span.bytes() })).is_some()
        })
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool {
        self.answer_knocks();
        let (mut moved, count) = (false, self.inbound.len());
        for step in self.turn..self.turn + count {
            let index = if step < count { step } else { step - count };
            let Some(ring) = self.inbound.get_mut(index) else { continue };
            let Some(len) = ring.peek() else { continue };
            let flow = ring.read(len, inbox);
            moved = true;
            if ring.reader.report() {
                self.peers[ring.peer].iter().for_each(|peer| peer.nudge());
            }
            if flow == Flow::Pause {
                self.turn = index + 1;
                break;
            }
        }
        self.polls = self.polls.wrapping_add(1);
        (self.polls.is_multiple_of(POLLS_PER_CLOCK) && self.keep_house(inbox)) || moved
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.watch.as_fd())
    }

    fn arm(&mut self) -> Nap {
        // First, or the wake-up for this very nap could be silenced.
        self.look_at_lines();
        if !self.segment.header().asleep.0.swap(true, SeqCst) {
            self.asleep_since = Instant::now();
        }
        fence(SeqCst);
        self.answer_knocks();
        let arrived = self.inbound.iter().any(|ring| ring.reader.peek().is_some());
        let has_room = |&(rank, lane, len): &(usize, Lane, usize)| {
            self.peers[rank].as_mut().is_some_and(|peer| peer.writers[lane as usize].has_room(len))
        };
        if std::mem::take(&mut self.refused).iter().any(has_room) || arrived || !self.dead.is_empty() {
            Nap::Busy
        } else if self.asleep_since.elapsed() < SECOND_LOOK {
            Nap::AtMost(SECOND_LOOK)
        } else if !self.departing.is_empty() {
            // The next poll checks.
            self.polls = POLLS_PER_CLOCK - 1;
            Nap::AtMost(COPY_CHECK_INTERVAL)
        } else {
            Nap::UntilWoken
        }
    }

    fn disconnect(&mut self, peer: usize) {
        self.inbound.retain(|ring| ring.peer != peer);
        self.turn = 0;
        self.dead.retain(|&rank| rank != peer);
        self.revoke_access(peer..peer + 1);
        // Only peers without a token are released here, so that no report is lost.
        let reporting: Vec<_> = self.departing.extract_if(.., |(.., token)| token.is_some()).collect();
        self.release_departed(&mut Unheard);
        self.departing.extend(reporting);
    }

    fn is_access_pending(&mut self, peer: usize, token: Token) -> bool {
        let departing = self.departing.iter_mut().find(|(rank, ..)| *rank == peer);
        departing.map(|(.., reported)| *reported = Some(token)).is_some()
    }

    fn close(&mut self, _: bool) -> bool {
        self.inbound.clear();
        self.revoke_access(0..self.peers.len());
        let start = Instant::now();
        self.release_departed(&mut Unheard);
        while !self.departing.is_empty() && start.elapsed() < COPY_PATIENCE {
            std::thread::sleep(Duration::from_micros(50));
            self.release_departed(&mut Unheard);
        }
        self.departing.iter().for_each(|(_, peer, _)| peer.line.hang_up());
        self.departing.is_empty()
    }
}
