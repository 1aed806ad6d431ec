//! Blocking, owned and scoped: what becomes of a collective's buffers while it runs.

use bytemuck::Pod;
use polyrail_engine::OpId;
use polyrail_link::Result;

use super::Ragged;
use super::execute::Order;
use crate::buffer::PostedBuffer;
use crate::request::{Progress, finish_send};
use crate::{Comm, RecvBuffer, Request, Scope, ScopedRequest, SendBuffer};

/// A buffer that a collective may read as well as write, such as `&mut [T]` or `Vec<T>`.
pub trait InOut<T: Pod>: SendBuffer<Element = T> + RecvBuffer<Element = T> {}

impl<T: Pod, B: SendBuffer<Element = T> + RecvBuffer<Element = T>> InOut<T> for B {}

/// Marks a [`Collective`](super::Collective) that returns when this rank's part has ended.
#[derive(Clone, Copy, Debug)]
pub struct Blocking;

/// Marks a [`Collective`](super::Collective) that returns a [`Request`].
#[derive(Clone, Copy, Debug)]
pub struct Owned;

/// A way to run a collective on the buffers `B` with the reduction `R`.
///
/// | Form | It returns | If it discovers the counts |
/// |---|---|---|
/// | [`Blocking`] | `Result<()>` | `Result<Ragged<T>>` |
/// | [`Owned`] | [`Request<B>`] | the same, where `B` is the input and a boxed [`Ragged`] |
/// | `&`[`Scope`] | [`ScopedRequest<B>`] | the same |
pub trait Form<'c, B, R = ()>: Sized {
    /// What a call returns.
    type Output;
    /// What a call returns that discovers a `V`.
    type Found<V>;

    /// # Safety
    ///
    /// The order's memory is that of `buffers`, and its loop is that of `R`.
    #[doc(hidden)]
    unsafe fn run(self, comm: &'c Comm, order: Result<Order>, buffers: PostedBuffer<B>, reduction: R) -> Self::Output;

    /// # Safety
    ///
    /// The order's memory is that of `buffers`.
    #[doc(hidden)]
    unsafe fn discover<T>(
        self,
        comm: &'c Comm,
        order: Result<Order>,
        buffers: PostedBuffer<B>,
        reduction: R,
        found: fn(B) -> Ragged<T>,
    ) -> Self::Found<Ragged<T>>;
}

impl<B, R> Form<'_, B, R> for Blocking {
    type Output = Result<()>;
    type Found<V> = Result<V>;

    #[inline(always)]
    unsafe fn run(self, comm: &Comm, order: Result<Order>, buffers: PostedBuffer<B>, reduction: R) -> Result<()> {
        let result = match order {
            // SAFETY: the caller's promise, and both live until the call has returned.
            Ok(ref order) => unsafe { comm.run_collective(order, order.kernel(&reduction)) },
            Err(error) => Err(error),
        };
        drop(buffers.into_inner());
        result
    }

    unsafe fn discover<T>(
        self,
        comm: &Comm,
        order: Result<Order>,
        buffers: PostedBuffer<B>,
        _: R,
        found: fn(B) -> Ragged<T>,
    ) -> Result<Ragged<T>> {
        // SAFETY: the caller's promise, and the buffers live until the call has returned.
        let result = order.and_then(|order| unsafe { comm.run_discovery(order) });
        let ragged = found(buffers.into_inner());
        result.map(|()| ragged)
    }
}

/// # Safety
///
/// As for [`Form::run`], and the buffers are neither used nor dropped until the outcome has been taken.
unsafe fn post<B, R: Send + 'static>(comm: &Comm, order: Result<Order>, reduction: R) -> Progress<B> {
    let start = |order: Order| -> Result<OpId> {
        // A box could not move while the kernel points into it.
        let reduction = vec![reduction];
        // SAFETY: the caller's promise, and the task keeps the reduction.
        unsafe {
            let kernel = order.kernel(&reduction[0]);
            let kept = (size_of::<R>() > 0 || std::mem::needs_drop::<R>()).then(|| Box::new(reduction) as _);
            comm.start_collective(order, kernel, kept)
        }
    };
    order.and_then(start).map_or_else(Progress::Failed, |op| Progress::Pending(op, finish_send))
}

impl<B: Send + 'static, R: Send + 'static> Form<'_, B, R> for Owned {
    type Output = Request<B>;
    type Found<V> = Request<B>;

    unsafe fn run(self, comm: &Comm, order: Result<Order>, buffers: PostedBuffer<B>, reduction: R) -> Request<B> {
        // SAFETY: the request keeps the buffers, or hands them to the engine, until the outcome has been taken.
        Request::new(comm, buffers, unsafe { post(comm, order, reduction) })
    }

    unsafe fn discover<T>(
        self,
        comm: &Comm,
        order: Result<Order>,
        buffers: PostedBuffer<B>,
        reduction: R,
        _: fn(B) -> Ragged<T>,
    ) -> Request<B> {
        // SAFETY: the caller's promise.
        unsafe { self.run(comm, order, buffers, reduction) }
    }
}

impl<'c: 'scope, 'scope, B: 'scope, R: Send + 'static> Form<'c, B, R> for &'scope Scope<'scope, '_> {
    type Output = ScopedRequest<'scope, B>;
    type Found<V> = ScopedRequest<'scope, B>;

    unsafe fn run(self, comm: &'c Comm, order: Result<Order>, buffers: PostedBuffer<B>, reduction: R) -> Self::Output {
        // SAFETY: the buffers live until the scope has taken the outcome, and only the request can reach them.
        self.track(comm, buffers, unsafe { post(comm, order, reduction) }, false)
    }

    unsafe fn discover<T>(
        self,
        comm: &'c Comm,
        order: Result<Order>,
        buffers: PostedBuffer<B>,
        reduction: R,
        _: fn(B) -> Ragged<T>,
    ) -> Self::Output {
        // SAFETY: the caller's promise.
        unsafe { self.run(comm, order, buffers, reduction) }
    }
}
