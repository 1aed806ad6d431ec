//! Completion queues.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use polyrail_engine::QueueId;
use polyrail_link::ReleaseExcess;

use crate::engine::{Core, Driver, deadline};
use crate::{Comm, Completion, Request};

/// Collects requests as they end, each with a number of the program's choice, in constant time however many there are.
///
/// Dropping it drops the requests that it still has.
pub struct CompletionQueue<B: Send + 'static> {
    comm: Comm,
    id: QueueId,
    /// Each is filled where it lies, since a pair that was just built takes longer to move than a message to match.
    slots: Vec<(u64, Request<B>)>,
    free: Vec<u64>,
    /// The slots of those that are known to have ended.
    ended: VecDeque<u64>,
}

impl<B: Send + 'static> CompletionQueue<B> {
    /// An empty queue, for requests on any communicator of that one's job.
    pub fn new(comm: &Comm) -> Self {
        Self {
            comm: comm.clone(),
            id: comm.driver().with(Core::open_queue),
            slots: Vec::new(),
            free: Vec::new(),
            ended: VecDeque::new(),
        }
    }

    /// The number of requests that it has not yet returned.
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether it has returned them all.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a request, to be returned with `user_data`.
    ///
    /// # Panics
    ///
    /// If the request belongs to another job.
    #[inline]
    pub fn push(&mut self, request: Request<B>, user_data: u64) {
        let request = std::mem::ManuallyDrop::new(request);
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push((0, Request::spent()));
            self.slots.len() as u64 - 1
        });
        let place = &mut self.slots[slot as usize];
        std::mem::forget(std::mem::replace(&mut place.1, std::mem::ManuallyDrop::into_inner(request)));
        place.0 = user_data;
        match place.1.engaged() {
            Some((comm, Some(_))) if comm.engine().id != self.comm.engine().id => self.refuse(slot),
            Some((_, Some(op))) => self.comm.driver().with(|core| core.enqueue(op, self.id, slot)),
            _ => self.ended.push_back(slot),
        }
    }

    #[cold]
    fn refuse(&mut self, slot: u64) {
        self.slots[slot as usize].1 = Request::spent();
        self.free.push(slot);
        panic!("a completion queue takes the requests of its own job");
    }

    /// A request that has ended, after one poll if need be.
    #[inline]
    pub fn try_next(&mut self) -> Option<(u64, Completion<B>)> {
        self.next_by(|driver, check| driver.test(|core| check(core, None)))
    }

    /// Blocks until a request has ended. `None` if the queue is empty.
    #[inline]
    pub fn wait(&mut self) -> Option<(u64, Completion<B>)> {
        self.next_by(|driver, check| driver.wait(None, check))
    }

    /// The same, for at most `timeout`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<(u64, Completion<B>)> {
        self.next_by(|driver, check| driver.wait(deadline(Some(timeout)), check))
    }

    /// Frees what a burst has left in an empty queue.
    #[cold]
    fn release_memory(&mut self) {
        self.slots.clear();
        self.free.clear();
        self.slots.release_excess();
        self.free.release_excess();
        self.ended.release_excess();
    }

    /// `wait` runs a check that takes over all that the engine has to report.
    #[inline(always)]
    fn next_by(&mut self, wait: impl FnOnce(&Driver, Check<'_>) -> Option<()>) -> Option<(u64, Completion<B>)> {
        if self.ended.is_empty() {
            if self.is_empty() {
                self.release_memory();
                return None;
            }
            wait(self.comm.driver(), &mut |core, waker| {
                std::mem::swap(&mut self.ended, core.queue(self.id));
                if let (true, Some(waker)) = (self.ended.is_empty(), waker) {
                    core.wake_on_queue(self.id, waker);
                }
                (!self.ended.is_empty()).then_some(())
            })?;
        }
        let slot = self.ended.pop_front()?;
        self.free.push(slot);
        let (user_data, request) = &mut self.slots[slot as usize];
        Some((*user_data, request.take().complete(None)))
    }
}

type Check<'a> = &'a mut dyn FnMut(&mut Core, Option<&Waker>) -> Option<()>;

impl<B: Send + 'static> Drop for CompletionQueue<B> {
    fn drop(&mut self) {
        // One that is undone may complete another, which must still find the queue.
        self.slots.clear();
        self.comm.driver().with(|core| core.close_queue(self.id));
    }
}
