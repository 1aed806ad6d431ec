//! The contract between a rail and the layers above it.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use smallvec::SmallVec;

use crate::{Result, Span};

/// One way of moving bytes between the ranks of a job: a rail.
///
/// A rail knows nothing of tags, matching, priorities or flow control. It carries two kinds of traffic, and may offer
/// a third:
///
/// - **Frames** are bounded, copied at once, and reach each peer reliably and in order.
/// - **Chunks** are pieces of a large message. They need no order, among themselves or against frames.
/// - **Transfers** read or write memory that a peer exposed.
///
/// Calls come from any thread, one at a time, and only for peers that the rail [reaches](Link::reaches), never the
/// rank itself. Only [`close`](Link::close) may block. A call that finds its peer broken reports [`Inbox::lost`] in a
/// later poll, and until then may discard traffic or refuse it. A panic in any call aborts the process.
///
/// # Safety
///
/// The engine frees memory on the rail's word. A rail touches a lent or placed [`Span`] only within its bounds, and
/// only until it has reported [`Inbox::finished`] or [`Inbox::landed`] for it, or `close` has returned true.
pub unsafe trait Link: Send {
    /// The rail's limits and costs, which never change.
    fn profile(&self) -> Profile;

    /// Whether the rail can talk to `peer`. Both ends give the same answer.
    fn reaches(&self, peer: usize) -> bool;

    /// Starts to watch `peer`, so that its death is reported even if nothing is ever sent. Comes before any traffic
    /// to that peer.
    fn connect(&mut self, _peer: usize) {}

    /// Sends `head` followed by `body` as one frame, of 1 to [`Profile::max_frame`] bytes.
    ///
    /// Returns false, keeping nothing, when there is no room. Keep the window shallow: priorities work only on what
    /// the rail has not yet taken.
    fn try_send(&mut self, peer: usize, head: &[u8], body: &[u8]) -> bool;

    /// Sends a chunk of 1 to [`Profile::max_chunk`] bytes. Never returns [`Started::Declined`].
    ///
    /// # Safety
    ///
    /// `body` is readable during the call and, after [`Started::Pending`], until `token` has finished.
    unsafe fn send_chunk(&mut self, peer: usize, label: Label, body: Span, token: Token) -> Started;

    /// Lets peers that are given the ticket reach `span`, which is not empty.
    ///
    /// Returns `None` where the rail cannot, or where chunks would serve `purpose` faster.
    ///
    /// # Safety
    ///
    /// `span` stays valid for `access` until it is revoked or `close` has returned true.
    unsafe fn expose(&mut self, _span: Span, _access: Access, _purpose: Purpose) -> Option<Exposure> {
        None
    }

    /// Ends an exposure. Every peer that held its ticket has finished with it or has been lost.
    fn revoke(&mut self, _exposure: u64) {}

    /// The fastest way, at this moment, to move bytes between `local` and the memory that `ticket` names.
    fn plan(&self, _peer: usize, _ticket: &[u8], _local: Span, _purpose: Purpose) -> Plan {
        Plan::Transfer
    }

    /// Reads or writes a peer's exposed memory. A write finishes only once it is visible at the peer.
    ///
    /// # Safety
    ///
    /// The ticket is live, the range lies within its exposure, and its access allows the direction. The local span is
    /// valid during the call and, after [`Started::Pending`], until the token has finished.
    unsafe fn transfer(&mut self, _peer: usize, _transfer: Transfer<'_>) -> Started {
        Started::Declined
    }

    /// Shows `reader` a range of a peer's exposed memory where it lies. Returns false unless it is mapped here, which
    /// the engine asks first with an empty range.
    ///
    /// # Safety
    ///
    /// The ticket is live, and the range lies within its exposure.
    unsafe fn show(
        &mut self,
        _peer: usize,
        _ticket: &[u8],
        _range: Range<usize>,
        _reader: &mut dyn FnMut(&[u8]),
    ) -> bool {
        false
    }

    /// Does a bounded amount of work, and tells `inbox` what happened. Returns whether anything moved.
    fn poll(&mut self, inbox: &mut dyn Inbox) -> bool;

    /// What a sleeper waits on: readable, once the rail is [armed](Link::arm), when a poll has work. It never changes.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares for a sleep. Any arrival, completion, lost peer, or room after a refusal must then end the nap.
    ///
    /// Other threads may go on calling the rail during the sleep; they arm it again when they leave work behind.
    fn arm(&mut self) -> Nap;

    /// Gives up on `peer`, which has left or failed. Its pending tokens and placements still get their reports, as soon
    /// as the rail can prove that access has ended.
    fn disconnect(&mut self, peer: usize);

    /// Asks, right after [`disconnect`](Link::disconnect), whether `peer` can still access exposed memory.
    ///
    /// A rail that cannot stop an access in progress returns true, and reports [`Inbox::finished`] for `token` when the
    /// access has ended. The engine keeps the memory exposed until then.
    fn is_access_pending(&mut self, _peer: usize, _token: Token) -> bool {
        false
    }

    /// Ends all traffic, in bounded time where the library underneath allows. No call follows.
    ///
    /// `orderly` is false when this rank is failing, and must not wait for its peers. Returns whether all access to
    /// lent, placed and exposed memory has provably ended.
    fn close(&mut self, orderly: bool) -> bool;
}

/// Where a rail reports what a [`poll`](Link::poll) found.
pub trait Inbox {
    /// A whole frame has arrived, at any alignment.
    fn frame(&mut self, peer: usize, frame: &[u8]) -> Flow;

    /// A whole chunk has arrived in the rail's own memory.
    fn chunk(&mut self, peer: usize, label: Label, bytes: &[u8]) -> Flow;

    /// Asks where a chunk of `len` bytes belongs, so that it needs no staging copy.
    ///
    /// A span obliges the rail to report [`landed`](Inbox::landed) once. After `None` it uses [`chunk`](Inbox::chunk).
    fn place(&mut self, peer: usize, label: Label, len: usize) -> Option<Span>;

    /// The rail has stopped writing to a placement. An error loses the peer.
    fn landed(&mut self, label: Label, len: usize, outcome: Result<()>);

    /// The chunk or transfer that returned [`Started::Pending`] has ended. An error loses the peer.
    fn finished(&mut self, token: Token, outcome: Result<()>);

    /// `peer` has closed its end, died or become unreachable. Every frame that arrived from it has been delivered.
    fn lost(&mut self, peer: usize, cause: &str);
}

/// The limits and costs of a rail. Start from [`Profile::new`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The largest frame, at least 1 KiB. The same at both ends.
    pub max_frame: usize,
    /// The largest payload worth sending before its receive is known to be posted.
    pub eager_limit: usize,
    /// Small frames are packed into frames of up to this size. 0 where a frame costs no more than packing it.
    pub packet: usize,
    /// A message is cut into about eight chunks, to pipeline it, but on one rail none smaller than this.
    pub min_chunk: usize,
    /// The largest chunk.
    pub max_chunk: usize,
    /// A rough one-way time. Frames take the quickest rail that reaches their peer.
    pub latency: Duration,
    /// Whether an idle poll makes a system call.
    pub costly_poll: bool,
    /// Whether a transfer is a copy by the calling core, and so never pending.
    pub copies_on_cpu: bool,
}

impl Profile {
    /// A network rail with frames and chunks of up to `max_frame` bytes.
    pub const fn new(max_frame: usize) -> Self {
        Self {
            max_frame,
            eager_limit: max_frame,
            packet: max_frame,
            min_chunk: max_frame,
            max_chunk: max_frame,
            latency: Duration::from_micros(10),
            costly_poll: false,
            copies_on_cpu: false,
        }
    }
}

/// Says where a chunk belongs. A rail carries it unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The receiver's name for the message.
    pub message: u64,
    /// The chunk's place in the message.
    pub offset: u64,
}

/// The engine's name for a pending chunk or transfer. Several pending ones may share a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u64);

/// What became of a chunk or transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Started {
    /// It is over, and the local memory is free.
    Done,
    /// It is under way: [`Inbox::finished`] follows, once.
    Pending,
    /// There is no room now. Nothing was kept.
    Full,
    /// The rail cannot make this transfer, so the bytes go as chunks.
    Declined,
}

/// How to move bytes that could be transferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Plan {
    /// Transfer them all, and leave the peer alone.
    Transfer,
    /// Transfer half, and have the peer transfer the other half with its own core.
    Share,
    /// Send chunks instead.
    Chunks,
}

/// Whether the engine would like more from this poll. A rail may ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Go on.
    Continue,
    /// The caller has what it waited for; what is left may find its receive posted by the next poll.
    Pause,
}

/// How long a rank may sleep. The order is by length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nap {
    /// Not at all: poll again.
    Busy,
    /// Until the descriptor is readable, or for this long.
    AtMost(Duration),
    /// Until the descriptor is readable.
    UntilWoken,
}

/// What peers may do to exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read it.
    ReadOnly,
    /// Read and write it.
    ReadWrite,
}

/// Why memory is exposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// For one message to or from one peer.
    Message,
    /// For any number of gets and puts by any peers.
    Region,
}

/// What a peer needs to reach exposed memory, in the rail's own format: at most 512 bytes, and not empty.
pub type Ticket = SmallVec<[u8; 24]>;

/// Memory that a rail has exposed.
#[derive(Clone, Debug)]
pub struct Exposure {
    /// The rail's name for it, for [`Link::revoke`].
    pub id: u64,
    /// What to send to peers.
    pub ticket: Ticket,
}

/// Which way a transfer moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory to ours.
    Read,
    /// From our memory to the peer's.
    Write,
}

/// A read or write of exposed memory, of 1 byte to 1 GiB.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// Which way the bytes go.
    pub direction: Direction,
    /// The peer's [`Exposure::ticket`].
    pub ticket: &'a [u8],
    /// Where the range starts, from the start of the exposure.
    pub offset: usize,
    /// Our end.
    pub local: Span,
    /// What to report when it ends.
    pub token: Token,
}
