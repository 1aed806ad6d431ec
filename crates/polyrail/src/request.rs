//! Non-blocking operations that own their buffers.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use polyrail_engine::{Blob, Envelope, OpId, Outcome, Posted};
use polyrail_link::{Error, ErrorKind, Result};
use polyrail_progress::Waiter;

use crate::buffer::PostedBuffer;
use crate::engine::{Core, EngineId, deadline};
use crate::{Comm, Completion, Failure, RecvBuffer, Status};

/// Turns a successful operation's envelope into its status, and lets the buffer know.
///
/// It is unsafe to call with anything but the outcome of the operation that was posted on that buffer.
pub(crate) type Finish<B> = unsafe fn(&mut B, &Comm, Envelope, Option<Blob>) -> Status;

pub(crate) fn finish_send<B>(_: &mut B, comm: &Comm, envelope: Envelope, _: Option<Blob>) -> Status {
    comm.own_status(envelope.tag, envelope.len)
}

#[inline]
pub(crate) unsafe fn finish_receive<B: RecvBuffer>(
    buffer: &mut B,
    comm: &Comm,
    envelope: Envelope,
    _: Option<Blob>,
) -> Status {
    // SAFETY: the engine has written the whole message.
    unsafe { buffer.received(envelope.len / size_of::<B::Element>()) };
    comm.arrival(envelope)
}

/// What a post led to.
pub(crate) enum Progress<B> {
    Done(Status),
    /// Done, with bytes at a gate that any wait must flush.
    Held(Status),
    Failed(Error),
    Pending(OpId, Finish<B>),
}

impl<B> Progress<B> {
    #[inline(always)]
    pub(crate) fn of(posted: Result<Posted>, status: Status, finish: Finish<B>) -> Self {
        match posted {
            Ok(Posted::Done) => Self::Done(status),
            Ok(Posted::Held) => Self::Held(status),
            Ok(Posted::Op(op)) => Self::Pending(op, finish),
            Err(error) => Self::Failed(error),
        }
    }
}

/// Joins a buffer and the outcome of the operation that was posted on it.
#[inline(always)]
pub(crate) fn complete<B>(buffer: PostedBuffer<B>, comm: &Comm, finish: Finish<B>, outcome: Outcome) -> Completion<B> {
    match outcome.result {
        Ok(envelope) => {
            let mut buffer = buffer.into_inner();
            // SAFETY: this is that operation's outcome.
            let status = unsafe { finish(&mut buffer, comm, envelope, outcome.blob) };
            Ok((buffer, status))
        }
        Err(error) if outcome.retained => Err(Failure { error, buffer: None }),
        Err(error) => Err(Failure::new(error, buffer.into_inner())),
    }
}

/// An operation under way, which gives its buffer back when it has ended. It moves whether or not it is polled.
///
/// [`wait`](Self::wait) for it, `.await` it under any executor, [`detach`](Self::detach) it, or put it in a
/// [`CompletionQueue`](crate::CompletionQueue).
///
/// # Dropping it
///
/// A dropped receive loses no message: it is undone, and what it had matched returns to the head of the queue. Anything
/// else runs to its end, and shutdown reports it if it fails. The buffer is freed once no rail can touch it.
#[must_use = "a dropped receive is undone; wait for the request, or detach it"]
pub struct Request<B: Send + 'static>(Option<Started<B>>);

pub(crate) struct Started<B> {
    pub(crate) buffer: PostedBuffer<B>,
    pub(crate) state: State<B>,
}

pub(crate) enum State<B> {
    Ended(EngineId, Result<Status>),
    Held(Comm, Status),
    Pending { comm: Comm, op: OpId, finish: Finish<B>, waiter: Waiter },
}

impl<B> Started<B> {
    /// Waits, unless the outcome is given.
    #[inline(always)]
    pub(crate) fn complete(self, outcome: Option<Outcome>) -> Completion<B> {
        match self.state {
            State::Ended(_, Ok(status)) => Ok((self.buffer.into_inner(), status)),
            State::Ended(_, Err(error)) => Err(Failure::new(error, self.buffer.into_inner())),
            State::Held(comm, status) => {
                comm.driver().with(Core::flush);
                Ok((self.buffer.into_inner(), status))
            }
            State::Pending { comm, op, finish, mut waiter } => {
                comm.driver().leave(&mut waiter);
                let outcome = outcome.unwrap_or_else(|| comm.wait_for(op));
                complete(self.buffer, &comm, finish, outcome)
            }
        }
    }
}

impl<B: Send + 'static> Request<B> {
    #[inline(always)]
    pub(crate) fn new(comm: &Comm, buffer: PostedBuffer<B>, progress: Progress<B>) -> Self {
        let state = match progress {
            Progress::Done(status) => State::Ended(comm.engine().id, Ok(status)),
            Progress::Failed(error) => State::Ended(comm.engine().id, Err(error)),
            Progress::Held(status) => State::Held(comm.clone(), status),
            Progress::Pending(op, finish) => {
                State::Pending { comm: comm.clone(), op, finish, waiter: Waiter::default() }
            }
        };
        Self(Some(Started { buffer, state }))
    }

    /// One that has given its completion.
    pub(crate) fn spent() -> Self {
        Self(None)
    }

    #[inline(always)]
    pub(crate) fn take(&mut self) -> Started<B> {
        self.0.take().expect("a request gives its completion only once")
    }

    /// Its communicator and, if its outcome is still with the engine, its operation.
    #[inline]
    pub(crate) fn engaged(&self) -> Option<(&Comm, Option<OpId>)> {
        match &self.0.as_ref()?.state {
            State::Ended(..) => None,
            State::Held(comm, _) => Some((comm, None)),
            State::Pending { comm, op, .. } => Some((comm, Some(*op))),
        }
    }

    /// Blocks until the operation has ended.
    #[inline(always)]
    pub fn wait(mut self) -> Completion<B> {
        self.take().complete(None)
    }

    /// Blocks for at most `timeout`. Returns whether the operation has ended, so that [`wait`](Self::wait) will not
    /// block. If not, it goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> bool {
        self.engaged().is_none_or(|(comm, op)| comm.ends_within(op, timeout))
    }

    /// Polls once. Returns whether the operation has ended, so that [`wait`](Self::wait) will not block.
    #[inline]
    pub fn test(&mut self) -> bool {
        self.engaged().is_none_or(|(comm, op)| comm.has_ended(op))
    }

    /// Asks for a send or receive to end with [`ErrorKind::Cancelled`]. One that has matched succeeds instead, so
    /// [`wait`](Self::wait) to learn which. A message is never both cancelled and received.
    pub fn cancel(&mut self) {
        if let Some((comm, Some(op))) = self.engaged() {
            comm.driver().hand_over(|core| core.cancel(op, ErrorKind::Cancelled.into()));
        }
    }

    /// Lets the operation go on alone, and calls `callback` once, when it has ended.
    ///
    /// Callbacks run one at a time, in a wait, a test or the progress thread: never inside a post, nor inside this call
    /// before shutdown. One may post and wait, but holds up the others while it does. A panic in one stops only that one.
    #[inline]
    pub fn detach(mut self, callback: impl FnOnce(Completion<B>) + Send + 'static) {
        let Started { buffer, state } = self.take();
        let (driver, result) = match state {
            State::Pending { comm, op, finish, mut waiter } => {
                let driver = &*comm.engine().driver.clone();
                driver.leave(&mut waiter);
                let callback = Box::new(move |outcome| callback(complete(buffer, &comm, finish, outcome)));
                return driver.hand_over(|core| core.detach(op, callback));
            }
            State::Held(comm, status) => (Some(comm.engine().driver.clone()), Ok(status)),
            State::Ended(engine, result) => (engine.driver(), result),
        };
        let buffer = buffer.into_inner();
        let call = move || match result {
            Ok(status) => callback(Ok((buffer, status))),
            Err(error) => callback(Err(Failure::new(error, buffer))),
        };
        match driver {
            Some(driver) => driver.hand_over(|core| core.defer(Box::new(|_| call()))),
            None => call(),
        }
    }
}

impl Comm {
    /// Makes the send or receive `op` fail if it has not matched after `timeout`.
    #[cold]
    pub(crate) fn set_timeout(&self, op: OpId, timeout: Duration) {
        self.driver().with(|core| core.set_timeout(op, timeout));
    }

    pub(crate) fn ends_within(&self, op: Option<OpId>, timeout: Duration) -> bool {
        let check = |core: &mut Core, waker: Option<&Waker>| {
            let pending = op.filter(|&op| !core.is_done(op));
            pending.zip(waker).into_iter().for_each(|(op, waker)| core.wake_on(op, waker));
            pending.is_none().then_some(())
        };
        self.driver().wait(deadline(Some(timeout)), check).is_some()
    }

    #[inline]
    pub(crate) fn has_ended(&self, op: Option<OpId>) -> bool {
        self.driver().test(|core| op.is_none_or(|op| core.is_done(op)).then_some(())).is_some()
    }
}

// The engine points into the buffer's own memory, never into the request.
impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Completion<B>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion<B>> {
        let outcome = match self.0.as_mut().map(|started| &mut started.state) {
            Some(State::Pending { comm, op, waiter, .. }) => {
                Some(std::task::ready!(
                    comm.driver().poll_wait(waiter, context, |core, waker| core.take_or_watch(*op, waker))
                ))
            }
            _ => None,
        };
        Poll::Ready(self.take().complete(outcome))
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(started) = self.0.take() {
            abandon(started);
        }
    }
}

#[inline(never)]
fn abandon<B: Send + 'static>(Started { buffer, state }: Started<B>) {
    match state {
        State::Pending { comm, op, mut waiter, .. } => {
            comm.driver().leave(&mut waiter);
            let release = move |outcome: Outcome| {
                if !outcome.retained {
                    drop(buffer.into_inner());
                }
            };
            return comm.driver().hand_over(|core| core.abandon(op, Box::new(release)));
        }
        State::Ended(engine, Err(error)) => {
            engine.driver().into_iter().for_each(|driver| driver.with(|core| core.note_unobserved(&error)))
        }
        State::Ended(..) | State::Held(..) => {}
    }
    drop(buffer.into_inner());
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}
