//! Looking at messages before receiving them.

use bytemuck::Pod;
use polyrail_engine::{BlockedProbe, Envelope, MessageId, Pattern, Target};
use polyrail_link::{Error, ErrorKind, Result};

use crate::buffer::PostedBuffer;
use crate::engine::{Core, deadline};
use crate::receive::{finish_vec, fresh};
use crate::request::{Finish, Progress, finish_receive};
use crate::{Comm, RecvBuffer, Request, Source, Status};

/// What a probe finds: the envelope, and the message too if it is claimed.
type Found = (Option<MessageId>, Envelope);

#[derive(Clone, Copy, PartialEq)]
enum ProbeKind {
    Peek,
    Claim,
}

fn find_message(core: &mut Core, pattern: Pattern, kind: ProbeKind) -> Option<Result<Found>> {
    match kind {
        ProbeKind::Peek => core.probe(pattern).map(|found| found.map(|envelope| (None, envelope))).transpose(),
        ProbeKind::Claim => {
            core.claim(pattern).map(|found| found.map(|(id, envelope)| (Some(id), envelope))).transpose()
        }
    }
}

impl Source<'_> {
    /// Blocks until a matching message has arrived, and leaves it for any receive. Between threads, use
    /// [`claim`](Self::claim).
    pub fn probe(self) -> Result<Status> {
        self.wait_for(ProbeKind::Peek).map(|message| message.status)
    }

    /// The same without blocking.
    pub fn try_probe(self) -> Result<Option<Status>> {
        Ok(self.try_for(ProbeKind::Peek)?.map(|message| message.status))
    }

    /// A matched probe: blocks until a matching message has arrived, and takes it away from every other receive.
    pub fn claim(self) -> Result<Message> {
        self.wait_for(ProbeKind::Claim)
    }

    /// The same without blocking.
    pub fn try_claim(self) -> Result<Option<Message>> {
        self.try_for(ProbeKind::Claim)
    }

    fn message(self, found: Option<Found>) -> Message {
        let status = found.as_ref().map_or(self.nothing(), |(_, envelope)| self.comm.arrival(*envelope));
        Message { comm: self.comm.clone(), id: found.and_then(|(id, _)| id), status }
    }

    fn wait_for(self, kind: ProbeKind) -> Result<Message> {
        let Some(pattern) = self.check()? else { return Ok(self.message(None)) };
        let probe = BlockedProbe { pattern, claims: kind == ProbeKind::Claim, has_timeout: self.timeout.is_some() };
        let (fail, mut waiter) = (|error: Error| Err(error.during(format!("probe of {pattern}"))), None);
        let found = self.comm.driver().wait(deadline(self.timeout), |core, waker| {
            find_message(core, pattern, kind).or_else(|| {
                let waiter = *waiter.get_or_insert_with(|| core.add_probe_waiter(probe));
                core.watch_probe(waiter, waker).map(fail)
            })
        });
        waiter.into_iter().for_each(|waiter| self.comm.driver().with(|core| core.remove_probe_waiter(waiter)));
        found.unwrap_or_else(|| fail(ErrorKind::TimedOut.into())).map(|found| self.message(Some(found)))
    }

    fn try_for(self, kind: ProbeKind) -> Result<Option<Message>> {
        let Some(pattern) = self.check()? else { return Ok(Some(self.message(None))) };
        let found = self.comm.driver().test(|core| find_message(core, pattern, kind)).transpose()?;
        Ok(found.map(|found| self.message(Some(found))))
    }
}

/// A message that [`Source::claim`] has taken. If it is dropped, or does not fit its buffer, it returns to the queue.
#[derive(Debug)]
pub struct Message {
    comm: Comm,
    /// `None` for the `None` neighbour's.
    id: Option<MessageId>,
    status: Status,
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it into the start of `buffer`.
    pub fn recv_into<B: RecvBuffer>(self, buffer: B) -> Result<Status> {
        let mut buffer = PostedBuffer::new(buffer);
        // SAFETY: the buffer lives, unused, until the receive has ended.
        let target = unsafe { buffer.get_mut().view_mut().into_target() };
        self.block(buffer, target, finish_receive).map(|(_, status)| status)
    }

    /// Receives it into a new vector.
    pub fn recv<T: Pod>(self) -> Result<(Vec<T>, Status)> {
        self.block(PostedBuffer::new(Vec::new()), fresh::<T>(), finish_vec)
    }

    /// Starts to receive it into `buffer`. If the request is dropped, the message returns to the queue.
    pub fn start<B: RecvBuffer + Send + 'static>(mut self, buffer: B) -> Request<B> {
        let mut buffer = PostedBuffer::new(buffer);
        // SAFETY: the request keeps the buffer, or hands it to the engine, until the outcome has been taken.
        let target = unsafe { buffer.get_mut().view_mut().into_target() };
        let op = self.id.take().map(|id| self.comm.driver().with(|core| core.receive_claimed(id, target)));
        Request::new(
            &self.comm,
            buffer,
            op.map_or(Progress::Done(self.status), |op| Progress::Pending(op, finish_receive)),
        )
    }

    fn block<B>(mut self, buffer: PostedBuffer<B>, target: Target, finish: Finish<B>) -> Result<(B, Status)> {
        match self.id.take() {
            Some(id) => self.comm.receive(None, buffer, finish, |core| core.receive_claimed(id, target)),
            None => Ok((buffer.into_inner(), self.status)),
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            self.comm.driver().with(|core| core.unclaim(id));
        }
    }
}
