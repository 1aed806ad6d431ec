//! Receiving.

use std::time::Duration;

use bytemuck::Pod;
use polyrail_engine::{Blob, Envelope, Memory, OpId, Pattern, Posted, Target};
use polyrail_link::{Error, ErrorKind, Result};

use crate::buffer::PostedBuffer;
use crate::engine::Core;
use crate::request::{Finish, Progress, complete, finish_receive};
use crate::{Comm, Pack, RecvBuffer, Request, Scope, ScopedRequest, Status, Unscoped};

#[derive(Clone, Copy)]
pub(crate) enum Sender {
    Rank(usize),
    Any,
    Nobody,
}

/// Which messages a receive matches. Made by [`Comm::from`] and [`Comm::from_any`].
///
/// If the oldest matching message is too large for the buffer, or is not a whole number of its elements, the receive
/// fails and the message stays where it was.
#[derive(Clone, Copy)]
#[must_use = "nothing is received until `recv` or `start` is called"]
pub struct Source<'c, S = Unscoped> {
    pub(crate) comm: &'c Comm,
    sender: Sender,
    tag: Option<u64>,
    pub(crate) timeout: Option<Duration>,
    scope: S,
}

pub(crate) fn finish_vec<T: Pod>(vec: &mut Vec<T>, comm: &Comm, envelope: Envelope, blob: Option<Blob>) -> Status {
    *vec = blob.map(Blob::into_vec).unwrap_or_default();
    comm.arrival(envelope)
}

pub(crate) fn fresh<T>() -> Target {
    Target::of::<T>(Memory::fresh::<T>())
}

impl Comm {
    /// Posts a receive, and blocks until it has ended.
    #[inline(always)]
    pub(crate) fn receive<B>(
        &self,
        timeout: Option<Duration>,
        buffer: PostedBuffer<B>,
        finish: Finish<B>,
        post: impl FnOnce(&mut Core) -> OpId,
    ) -> Result<(B, Status)> {
        let outcome = self.run(timeout, |core| Posted::Op(post(core))).expect("a receive has an outcome");
        Ok(complete(buffer, self, finish, outcome)?)
    }
}

impl<S> Source<'_, S> {
    /// Matches only that tag.
    #[inline]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Makes the receive or probe fail with [`ErrorKind::TimedOut`] if nothing has matched after `timeout`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// `None` for the `None` neighbour.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<Option<Pattern>> {
        let source = match self.sender {
            Sender::Rank(rank) => Some(self.comm.locate(rank, "receive")?),
            Sender::Any => None,
            Sender::Nobody => return Ok(None),
        };
        Ok(Some(Pattern::new(self.comm.0.context, source, self.tag)))
    }

    pub(crate) fn nothing(&self) -> Status {
        self.comm.own_status(self.tag.unwrap_or(0), 0)
    }

    #[inline(always)]
    fn post<B>(&self, target: Target, finish: Finish<B>) -> Progress<B> {
        match self.check() {
            Ok(Some(pattern)) => {
                let op = self.comm.post_receive(target.memory, &pattern, target.element);
                if let Some(timeout) = self.timeout {
                    self.comm.set_timeout(op, timeout);
                }
                Progress::Pending(op, finish)
            }
            Ok(None) => Progress::Done(self.nothing()),
            Err(error) => Progress::Failed(error),
        }
    }
}

impl<'c> Source<'c> {
    #[inline]
    pub(crate) fn new(comm: &'c Comm, sender: Sender) -> Self {
        Self { comm, sender, tag: None, timeout: None, scope: Unscoped }
    }

    /// Puts the receive in a scope, which may be another communicator's. Panics if it is another job's.
    #[inline]
    pub fn within<'scope, 'env>(self, scope: &'scope Scope<'scope, 'env>) -> Source<'c, &'scope Scope<'scope, 'env>> {
        let Self { comm, sender, tag, timeout, .. } = self;
        scope.check_job(comm);
        Source { comm, sender, tag, timeout, scope }
    }

    /// Receives into the start of `buffer`. The status says how much came.
    #[inline(always)]
    pub fn recv_into<B: RecvBuffer>(self, mut buffer: B) -> Result<Status> {
        let Some(pattern) = self.check()? else { return Ok(self.nothing()) };
        // SAFETY: the buffer lives, unused, until the receive has ended, and then this is its envelope.
        unsafe {
            let Target { memory, element } = buffer.view_mut().into_target();
            let envelope = self.comm.receive_now(memory, &pattern, element, &self.timeout)?;
            Ok(finish_receive(&mut buffer, self.comm, envelope, None))
        }
    }

    /// Receives a message of any length.
    pub fn recv<T: Pod>(self) -> Result<(Vec<T>, Status)> {
        let Some(pattern) = self.check()? else { return Ok((Vec::new(), self.nothing())) };
        self.comm.receive(self.timeout, PostedBuffer::new(Vec::new()), finish_vec, |core| {
            core.receive(pattern, fresh::<T>())
        })
    }

    /// Receives one value. An empty message is an error; the `None` neighbour gives zero.
    #[inline]
    pub fn recv_value<T: Pod>(self) -> Result<(T, Status)> {
        let mut value = [T::zeroed()];
        let status = self.recv_into(&mut value)?;
        if status.len == 0 && !matches!(self.sender, Sender::Nobody) {
            let cause = format!("the message is empty, where a {} was expected", std::any::type_name::<T>());
            return Err(Error::from(ErrorKind::Mismatch(cause)).during(format!("receive from rank {}", status.source)));
        }
        Ok((value[0], status))
    }

    /// Receives a message, and unpacks it. If that fails, the message stays where it was.
    pub fn recv_packed<T: Pack>(self) -> Result<(T, Status)> {
        let mut request = self.start_vec::<u8>();
        let Some((_, Some(op))) = request.engaged() else {
            let (bytes, status) = request.wait()?;
            return Ok((T::unpack(&bytes)?, status));
        };
        request.wait_timeout(Duration::MAX);
        // SAFETY: nothing changes or frees what the receive allocated while `request` has not been taken.
        let bytes = self.comm.driver().with(|core| core.peek(op)).map(|span| unsafe { span.bytes() });
        // An error drops the request, which gives the message back.
        let value = bytes.map(T::unpack).transpose()?;
        let status = request.wait()?.1;
        Ok((value.expect("a receive that succeeded has bytes"), status))
    }

    /// Starts to receive into `buffer`. If the request is dropped, the receive is undone and no message is lost.
    #[inline(always)]
    pub fn start<B: RecvBuffer + Send + 'static>(self, buffer: B) -> Request<B> {
        let mut buffer = PostedBuffer::new(buffer);
        // SAFETY: the request keeps the buffer, or hands it to the engine, until the outcome has been taken.
        let progress = self.post(unsafe { buffer.get_mut().view_mut().into_target() }, finish_receive);
        Request::new(self.comm, buffer, progress)
    }

    /// Starts to receive a message of any length. If the request is dropped, no message is lost.
    pub fn start_vec<T: Pod + Send>(self) -> Request<Vec<T>> {
        Request::new(self.comm, PostedBuffer::new(Vec::new()), self.post(fresh::<T>(), finish_vec))
    }
}

impl<'c: 'scope, 'scope> Source<'c, &'scope Scope<'scope, '_>> {
    /// Starts to receive into `buffer`, which may be borrowed. If the request is dropped, the scope waits for it.
    #[inline(always)]
    pub fn start<B: RecvBuffer + 'scope>(self, buffer: B) -> ScopedRequest<'scope, B> {
        let mut buffer = PostedBuffer::new(buffer);
        // SAFETY: the buffer lives until the scope has taken the outcome, and only the request can reach it.
        let progress = self.post(unsafe { buffer.get_mut().view_mut().into_target() }, finish_receive);
        self.scope.track(self.comm, buffer, progress, true).counting()
    }
}
