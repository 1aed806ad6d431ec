//! Sending.

use std::task::Waker;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use polyrail_engine::{Channel, Context, Outgoing, Posted};
use polyrail_link::{Error, ErrorKind, Result};

use crate::buffer::{PostedBuffer, keep_packing_buffer, packing_buffer};
use crate::engine::{Core, deadline};
use crate::request::{Progress, finish_send};
use crate::waiting::or_watch;
use crate::{Comm, Failure, Pack, Request, Scope, ScopedRequest, SendBuffer, Unscoped};

/// Where a message goes, and how. Made by [`Comm::to`].
#[derive(Clone, Copy)]
#[must_use = "nothing is sent until `send` or `start` is called"]
pub struct Destination<'c, S = Unscoped> {
    comm: &'c Comm,
    rank: Option<usize>,
    context: Context,
    tag: Option<u64>,
    handler: Option<u64>,
    priority: i32,
    synchronous: bool,
    pub(crate) timeout: Option<Duration>,
    scope: S,
}

impl<S> Destination<'_, S> {
    /// Messages with the same sender, receiver and tag match in the order sent.
    #[inline]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// A message of higher priority overtakes those that still wait here, unless they have its tag. The default is 0.
    #[inline]
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Makes the send end only once its receive has matched.
    #[inline]
    pub fn synchronous(self) -> Self {
        Self { synchronous: true, ..self }
    }

    /// Makes the send fail with [`ErrorKind::TimedOut`] if it is still waiting for its receive after `timeout`. Nothing
    /// is received then.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Makes it an active message, for the handler that the receiver [registers](Comm::register) under `id`.
    /// An active message has no tag, so a send with both fails with [`ErrorKind::InvalidInput`].
    #[inline]
    pub fn handler(self, id: u64) -> Self {
        Self { context: self.context.with(Channel::Active), handler: Some(id), ..self }
    }

    /// The tag on the wire, which for an active message is its handler's id.
    #[inline(always)]
    fn get_tag(&self) -> u64 {
        self.handler.or(self.tag).unwrap_or(0)
    }

    /// `None` for the `None` neighbour.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<Option<Outgoing>> {
        #[cold]
        fn describe_conflict(tag: u64, handler: u64) -> Error {
            Error::invalid(format!(
                "an active message has no tag, but both handler({handler}) and tag({tag}) were given"
            ))
            .during("send")
        }
        let Self { context, priority, synchronous, .. } = *self;
        if let (Some(tag), Some(handler)) = (self.tag, self.handler) {
            return Err(describe_conflict(tag, handler));
        }
        let peer = self.rank.map(|rank| self.comm.locate(rank, "send")).transpose()?;
        Ok(peer.map(|peer| Outgoing { priority, synchronous, ..Outgoing::new(context, peer, self.get_tag()) }))
    }

    /// # Safety
    ///
    /// As for `View::into_memory`.
    #[inline(always)]
    unsafe fn post<B: SendBuffer>(&self, buffer: &B) -> Progress<B> {
        let to = match self.check() {
            Ok(Some(to)) => to,
            Ok(None) => return Progress::Done(self.comm.own_status(self.get_tag(), 0)),
            Err(error) => return Progress::Failed(error),
        };
        // SAFETY: the caller's promise.
        let memory = unsafe { buffer.view().into_memory() };
        let status = self.comm.own_status(to.tag, memory.size());
        let posted = self.comm.post_send(memory, &to);
        if let (Some(timeout), Posted::Op(op)) = (self.timeout, posted) {
            self.comm.set_timeout(op, timeout);
        }
        Progress::of(Ok(posted), status, finish_send)
    }
}

impl<'c> Destination<'c> {
    #[inline]
    pub(crate) fn new(comm: &'c Comm, rank: Option<usize>) -> Self {
        Self {
            comm,
            rank,
            context: comm.0.context,
            tag: None,
            handler: None,
            priority: 0,
            synchronous: false,
            timeout: None,
            scope: Unscoped,
        }
    }

    /// Puts the send in a scope, which may be another communicator's. Panics if it is another job's.
    #[inline]
    pub fn within<'scope, 'env>(
        self,
        scope: &'scope Scope<'scope, 'env>,
    ) -> Destination<'c, &'scope Scope<'scope, 'env>> {
        let Self { comm, rank, context, tag, handler, priority, synchronous, timeout, .. } = self;
        scope.check_job(comm);
        Destination { comm, rank, context, tag, handler, priority, synchronous, timeout, scope }
    }

    /// Sends `data`, and returns once it may be reused. That can be as late as when its receive has matched.
    #[inline(always)]
    pub fn send(self, data: impl SendBuffer) -> Result<()> {
        let Some(to) = self.check()? else { return Ok(()) };
        // SAFETY: `data` lives, unused, until the send has ended.
        self.comm.send_now(unsafe { data.view().into_memory() }, &Outgoing { may_linger: false, ..to }, &self.timeout)
    }

    /// Sends one value.
    #[inline]
    pub fn send_value<T: Pod>(self, value: T) -> Result<()> {
        self.send(&[value])
    }

    /// Packs `value`, and sends the bytes.
    pub fn send_packed(self, value: &impl Pack) -> Result<()> {
        let mut bytes = packing_buffer();
        let sent = value.pack(&mut bytes).and_then(|()| self.send(&bytes));
        keep_packing_buffer(bytes);
        sent
    }

    /// Starts to send `buffer`, and never blocks. If the request is dropped, the send still completes.
    #[inline(always)]
    pub fn start<B: SendBuffer + Send + 'static>(self, buffer: B) -> Request<B> {
        let mut buffer = PostedBuffer::new(buffer);
        // SAFETY: the request keeps the buffer, or hands it to the engine, until the outcome has been taken.
        let progress = unsafe { self.post(buffer.get_mut()) };
        Request::new(self.comm, buffer, progress)
    }

    /// Like [`start`](Self::start), but hands the buffer back with [`ErrorKind::Full`] while the peer has not received
    /// enough of what was sent before. If the request is dropped, the send still completes.
    pub fn try_start<B: SendBuffer + Send + 'static>(self, buffer: B) -> Result<Request<B>, Failure<B>> {
        let full =
            |to: &Outgoing| !self.comm.driver().with(|core| core.has_room(to.peer) || core.poll_for_room(to.peer));
        match self.check().ok().flatten().filter(full) {
            Some(to) => Err(Failure::new(
                Error::from(ErrorKind::Full).during(format!("send to rank {}", to.peer)).with_peer(to.peer),
                buffer,
            )),
            None => Ok(self.start(buffer)),
        }
    }

    /// Blocks until [`try_start`](Self::try_start) has room, or the timeout has passed.
    pub fn wait_for_room(self) -> Result<()> {
        let (Some(to), deadline) = (self.check()?, deadline(self.timeout)) else { return Ok(()) };
        let mut check = |core: &mut Core, waker: Option<&Waker>| check_room(core, to.peer, deadline, waker);
        self.comm.driver().wait(deadline, &mut check).unwrap_or_else(|| self.comm.until(check))
    }

    /// Waits until [`try_start`](Self::try_start) has room, or the timeout has passed. Dropping the future changes
    /// nothing.
    pub async fn room(self) -> Result<()> {
        let (Some(to), deadline) = (self.check()?, deadline(self.timeout)) else { return Ok(()) };
        self.comm.driver().condition(|core, waker| check_room(core, to.peer, deadline, waker)).await
    }
}

fn check_room(core: &mut Core, peer: usize, deadline: Option<Instant>, waker: Option<&Waker>) -> Option<Result<()>> {
    if core.has_room(peer) {
        return Some(Ok(()));
    }
    let Some(time_left) = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) else {
        return or_watch(None, core, waker);
    };
    if time_left.is_zero() {
        return Some(Err(Error::from(ErrorKind::TimedOut).during(format!("waiting for room at rank {peer}"))));
    }
    waker.into_iter().for_each(|waker| core.wake_on_change_within(waker, time_left));
    None
}

impl<'c: 'scope, 'scope> Destination<'c, &'scope Scope<'scope, '_>> {
    /// Starts to send `buffer`, which may be borrowed. If the request is dropped, the scope waits for the send.
    #[inline(always)]
    pub fn start<B: SendBuffer + 'scope>(self, buffer: B) -> ScopedRequest<'scope, B> {
        let mut buffer = PostedBuffer::new(buffer);
        // SAFETY: the buffer lives until the scope has taken the outcome, and only the request can reach it.
        let progress = unsafe { self.post(buffer.get_mut()) };
        self.scope.track(self.comm, buffer, progress, false)
    }
}
