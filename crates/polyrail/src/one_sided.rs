//! Get, put and atomics. The program at the target makes no call.
//!
//! Offsets are in bytes. Operations that are in flight together have no order among themselves. A range out of bounds,
//! a closed region, a forged key or a write to a read-only region gives `ErrorKind::Denied`, and touches nothing.

use polyrail_engine::{Atomic, Blob, Envelope, Memory, RegionKey, Remote, RemoteAction};
use polyrail_link::{Result, Span};

use crate::buffer::PostedBuffer;
use crate::request::{Finish, Progress, finish_receive};
use crate::{Comm, RecvBuffer, Request, Scope, ScopedRequest, SendBuffer, Status};

unsafe fn finish_get<B: RecvBuffer>(buffer: &mut B, comm: &Comm, envelope: Envelope, blob: Option<Blob>) -> Status {
    // SAFETY: the caller's promise.
    unsafe { finish_receive(buffer, comm, Envelope { tag: 0, ..envelope }, blob) }
}

fn finish_put<B>(_: &mut B, comm: &Comm, envelope: Envelope, _: Option<Blob>) -> Status {
    comm.own_status(0, envelope.len)
}

fn finish_atomic(old: &mut u64, comm: &Comm, envelope: Envelope, blob: Option<Blob>) -> Status {
    *old = blob.map_or(0, |blob| blob.into_vec::<u64>()[0]);
    comm.arrival(Envelope { tag: 0, ..envelope })
}

impl Comm {
    /// Fills `into` from the region, starting `offset` bytes in, and returns when the data has landed.
    #[inline(always)]
    pub fn get_into<B: RecvBuffer>(&self, key: &RegionKey, offset: usize, mut into: B) -> Result<()> {
        let view = into.view_mut();
        let count = view.count();
        // SAFETY: the buffer lives, unused, until the get has ended, and a get that succeeds writes every element.
        unsafe {
            self.access(Remote { key, offset, action: RemoteAction::Get, memory: view.into_memory() })?;
            into.received(count);
        }
        Ok(())
    }

    /// Writes `data` to the region, starting `offset` bytes in, and returns when it is visible there.
    #[inline(always)]
    pub fn put_from(&self, key: &RegionKey, offset: usize, data: impl SendBuffer) -> Result<()> {
        // SAFETY: `data` lives, unused, until the put has ended.
        self.access(Remote { key, offset, action: RemoteAction::Put, memory: unsafe { data.view().into_memory() } })
    }

    /// Starts a [`get_into`](Self::get_into). If the request is dropped, the get runs to its end.
    #[inline]
    pub fn get<B: RecvBuffer + Send + 'static>(&self, key: &RegionKey, offset: usize, into: B) -> Request<B> {
        let mut into = PostedBuffer::new(into);
        // SAFETY: the request keeps the buffer, or hands it to the engine, until the outcome has been taken.
        let progress = unsafe { self.post_get(key, offset, &mut into) };
        Request::new(self, into, progress)
    }

    /// Starts a [`put_from`](Self::put_from). If the request is dropped, the put runs to its end.
    #[inline]
    pub fn put<B: SendBuffer + Send + 'static>(&self, key: &RegionKey, offset: usize, data: B) -> Request<B> {
        let mut data = PostedBuffer::new(data);
        // SAFETY: as for `get`.
        let progress = unsafe { self.post_put(key, offset, &mut data) };
        Request::new(self, data, progress)
    }

    /// Adds `value` to the aligned 64-bit word at `offset`, wrapping, and returns its old value.
    ///
    /// It is atomic against every other `fetch_add` and `compare_swap`, whichever rank and rail they come by.
    pub fn fetch_add(&self, key: &RegionKey, offset: usize, value: u64) -> Result<u64> {
        self.atomic(key, offset, Atomic::Add(value))
    }

    /// Stores `new` in the aligned 64-bit word at `offset` if it holds `expected`, and returns its old value.
    pub fn compare_swap(&self, key: &RegionKey, offset: usize, expected: u64, new: u64) -> Result<u64> {
        self.atomic(key, offset, Atomic::CompareSwap { expected, new })
    }

    /// Starts a [`fetch_add`](Self::fetch_add). If the request is dropped, it still takes effect.
    pub fn start_fetch_add(&self, key: &RegionKey, offset: usize, value: u64) -> Request<u64> {
        self.start_atomic(key, offset, Atomic::Add(value))
    }

    /// Starts a [`compare_swap`](Self::compare_swap). If the request is dropped, it still takes effect.
    pub fn start_compare_swap(&self, key: &RegionKey, offset: usize, expected: u64, new: u64) -> Request<u64> {
        self.start_atomic(key, offset, Atomic::CompareSwap { expected, new })
    }

    fn atomic(&self, key: &RegionKey, offset: usize, atomic: Atomic) -> Result<u64> {
        let mut old = [0];
        // SAFETY: the word lives until the atomic has ended.
        let memory = unsafe { Memory::span(Span::of_mut(&mut old)) };
        self.access(Remote { key, offset, action: RemoteAction::Atomic(atomic), memory }).map(|()| old[0])
    }

    fn start_atomic(&self, key: &RegionKey, offset: usize, atomic: Atomic) -> Request<u64> {
        let remote = Remote { key, offset, action: RemoteAction::Atomic(atomic), memory: Memory::zeroed::<u64>() };
        Request::new(
            self,
            PostedBuffer::new(0),
            Progress::Pending(self.driver().with(|core| core.access_with_outcome(remote)), finish_atomic),
        )
    }

    #[inline(always)]
    fn access(&self, remote: Remote<'_>) -> Result<()> {
        self.access_now(remote.memory, remote.key, remote.offset, &remote.action)
    }

    /// # Safety
    ///
    /// As for `View::into_memory`.
    #[inline]
    unsafe fn post_get<B: RecvBuffer>(
        &self,
        key: &RegionKey,
        offset: usize,
        into: &mut PostedBuffer<B>,
    ) -> Progress<B> {
        // SAFETY: the caller's promise.
        let memory = unsafe { into.get_mut().view_mut().into_memory() };
        self.post_access(Remote { key, offset, action: RemoteAction::Get, memory }, into, finish_get)
    }

    /// # Safety
    ///
    /// As for `View::into_memory`.
    #[inline]
    unsafe fn post_put<B: SendBuffer>(
        &self,
        key: &RegionKey,
        offset: usize,
        data: &mut PostedBuffer<B>,
    ) -> Progress<B> {
        // SAFETY: the caller's promise.
        let memory = unsafe { data.get_mut().view().into_memory() };
        self.post_access(Remote { key, offset, action: RemoteAction::Put, memory }, data, finish_put)
    }

    #[inline(always)]
    fn post_access<B>(&self, remote: Remote<'_>, buffer: &mut PostedBuffer<B>, finish: Finish<B>) -> Progress<B> {
        let envelope = Envelope { peer: remote.key.owner(), tag: 0, len: remote.memory.size() };
        match self.driver().with(|core| core.access(remote)) {
            polyrail_engine::Posted::Op(op) => Progress::Pending(op, finish),
            // SAFETY: the access was on this buffer, and has succeeded.
            _ => Progress::Done(unsafe { finish(buffer.get_mut(), self, envelope, None) }),
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a [get](Comm::get_into) into a borrowed buffer. If the request is dropped, the scope waits for it.
    pub fn get<B: RecvBuffer + 'scope>(
        &'scope self,
        key: &RegionKey,
        offset: usize,
        into: B,
    ) -> ScopedRequest<'scope, B> {
        let mut into = PostedBuffer::new(into);
        // SAFETY: the buffer lives until the scope has taken the outcome, and only the request can reach it.
        let progress = unsafe { self.comm.post_get(key, offset, &mut into) };
        self.track(self.comm, into, progress, false).counting()
    }

    /// Starts a [put](Comm::put_from) from a borrowed buffer. If the request is dropped, the scope waits for it.
    pub fn put<B: SendBuffer + 'scope>(
        &'scope self,
        key: &RegionKey,
        offset: usize,
        data: B,
    ) -> ScopedRequest<'scope, B> {
        let mut data = PostedBuffer::new(data);
        // SAFETY: as for `get`.
        let progress = unsafe { self.comm.post_put(key, offset, &mut data) };
        self.track(self.comm, data, progress, false)
    }
}
