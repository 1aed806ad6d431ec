//! Memory that other ranks get from and put to.

use std::ops::Range;

use polyrail_engine::{Atomic, Blob, Envelope, Exposing, Memory, RegionKey, Registration, Remote, RemoteAction};
use polyrail_link::{Access, Error, Result, Span};

use crate::buffer::PostedBuffer;
use crate::request::Progress;
use crate::{Comm, Failure, RecvBuffer, Request, SendBuffer, Status};

/// How a buffer is exposed.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct ExposeOptions {
    registration: Registration,
    notify: bool,
}

impl ExposeOptions {
    /// Registration on first use, and no notices.
    pub fn new() -> Self {
        Self::default()
    }

    /// When the rails register the memory, and for how long.
    pub fn registration(self, registration: Registration) -> Self {
        Self { registration, ..self }
    }

    /// Keeps a notice of each finished transfer, for [`Region::next_transfer`].
    pub fn notify(self) -> Self {
        Self { notify: true, ..self }
    }
}

/// A transfer that has finished on a region: what was read is free again, and what was written has landed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transferred {
    /// The bytes of the region that it touched.
    pub range: Range<usize>,
    /// Whether it was a put or an atomic, not a get.
    pub wrote: bool,
}

/// An exposed buffer. Since other ranks may write to it at any time, its owner reaches it only by copying.
///
/// Dropping it closes it, and frees the buffer once transfers have drained.
pub struct Region<B: Send + 'static> {
    comm: Comm,
    key: RegionKey,
    /// `None` once it is closing.
    buffer: Option<PostedBuffer<B>>,
}

impl Comm {
    /// Lets any rank that is given the [key](Region::key) read and write `buffer`, which must be contiguous.
    pub fn expose<B: SendBuffer + RecvBuffer + Send + 'static>(&self, buffer: B) -> Result<Region<B>, Failure<B>> {
        self.expose_with(buffer, ExposeOptions::new())
    }

    /// The same, with options.
    pub fn expose_with<B>(&self, buffer: B, options: ExposeOptions) -> Result<Region<B>, Failure<B>>
    where
        B: SendBuffer + RecvBuffer + Send + 'static,
    {
        // What can be sent is initialised, and what can be received into is writable.
        let mut buffer = PostedBuffer::new(buffer);
        let readable = buffer.get_mut().view().contiguous();
        let span = buffer.get_mut().view_mut().contiguous().filter(|span| Some(*span) == readable);
        self.open_region(buffer, span, Access::ReadWrite, options)
    }

    /// Lets any rank that is given the key read `buffer`, which may be shared.
    pub fn expose_read_only<B: SendBuffer + Send + 'static>(
        &self,
        buffer: B,
        options: ExposeOptions,
    ) -> Result<Region<B>, Failure<B>> {
        let mut buffer = PostedBuffer::new(buffer);
        let span = buffer.get_mut().view().contiguous();
        self.open_region(buffer, span, Access::ReadOnly, options)
    }

    fn open_region<B: Send>(
        &self,
        buffer: PostedBuffer<B>,
        span: Option<Span>,
        access: Access,
        options: ExposeOptions,
    ) -> Result<Region<B>, Failure<B>> {
        let open = || {
            let span = span.ok_or_else(|| Error::invalid("only a contiguous buffer can be exposed"))?;
            let secret = getrandom::u64().map_err(|cause| Error::transport(cause).during("drawing a region's key"))?;
            let terms = Exposing { access, registration: options.registration, notify: options.notify };
            // SAFETY: the region keeps the buffer, unused, until its close has ended.
            self.driver().with(|core| unsafe { core.expose(span, terms, secret) })
        };
        match open() {
            Ok(key) => Ok(Region { comm: self.clone(), key, buffer: Some(buffer) }),
            Err(error) => Err(Failure::new(error, buffer.into_inner())),
        }
    }
}

impl<B: Send + 'static> Region<B> {
    /// What other ranks need to reach the region. It is plain data, so send it as any other.
    pub fn key(&self) -> RegionKey {
        self.key
    }

    /// Fills `into` with a copy of the bytes from `offset` on.
    pub fn read<R: RecvBuffer>(&self, offset: usize, mut into: R) -> Result<()> {
        let view = into.view_mut();
        let count = view.count();
        // SAFETY: the access is over when the call returns, and has then written every element.
        unsafe {
            self.access(offset, RemoteAction::Get, view.into_memory())?;
            into.received(count);
        }
        Ok(())
    }

    /// Copies `data` to the bytes from `offset` on.
    pub fn write(&self, offset: usize, data: impl SendBuffer) -> Result<()> {
        // SAFETY: the access is over when the call returns.
        self.access(offset, RemoteAction::Put, unsafe { data.view().into_memory() })
    }

    /// As [`Comm::fetch_add`]. Adding 0 reads a word atomically.
    pub fn fetch_add(&self, offset: usize, value: u64) -> Result<u64> {
        self.atomic(offset, Atomic::Add(value))
    }

    /// As [`Comm::compare_swap`].
    pub fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> Result<u64> {
        self.atomic(offset, Atomic::CompareSwap { expected, new })
    }

    fn atomic(&self, offset: usize, atomic: Atomic) -> Result<u64> {
        let mut old = [0];
        // SAFETY: the access is over when the call returns.
        self.access(offset, RemoteAction::Atomic(atomic), unsafe { Memory::span(Span::of_mut(&mut old)) })
            .map(|()| old[0])
    }

    fn access(&self, offset: usize, action: RemoteAction, memory: Memory) -> Result<()> {
        let (len, mut remote) = (memory.size(), Remote { key: &self.key, offset, action, memory });
        // A program that watches a word this way is waiting for the peer that writes it.
        self.comm.driver().progress(1);
        let accessed = self.comm.driver().with(|core| core.access_locally(&mut remote, false));
        accessed.map_err(|error| error.during(format!("access to {len} bytes at offset {offset} of a region")))
    }

    /// The next transfer to finish on a region that was exposed with [`notify`](ExposeOptions::notify). The status has
    /// the rank that made it. If the request is dropped, no notice is lost.
    pub fn next_transfer(&self) -> Request<Transferred> {
        fn finish(transferred: &mut Transferred, comm: &Comm, notice: Envelope, _: Option<Blob>) -> Status {
            let offset = (notice.tag >> 1) as usize;
            *transferred = Transferred { range: offset..offset + notice.len, wrote: notice.tag & 1 == 1 };
            comm.arrival(Envelope { tag: 0, ..notice })
        }
        let op = self.comm.driver().with(|core| core.next_notice(&self.key));
        Request::new(&self.comm, PostedBuffer::new(Transferred::default()), Progress::Pending(op, finish))
    }

    /// Ends access. The request gives the buffer back once transfers have drained; if it is dropped, it frees it then.
    pub fn close(mut self) -> Request<B> {
        self.begin_closing().expect("only `close` and `drop` take the buffer")
    }

    fn begin_closing(&mut self) -> Option<Request<B>> {
        let buffer = self.buffer.take()?;
        let op = self.comm.driver().with(|core| core.close_region(&self.key));
        Some(Request::new(&self.comm, buffer, Progress::Pending(op, crate::request::finish_send)))
    }
}

impl<B: Send + 'static> Drop for Region<B> {
    fn drop(&mut self) {
        self.begin_closing();
    }
}

impl<B: Send + 'static> std::fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Region").field("size", &self.key.size()).finish_non_exhaustive()
    }
}
