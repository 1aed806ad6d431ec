//! The program's wakers. Their code is the program's own, so it runs outside the engine's lock, and may panic.

use std::task::Waker;

use polyrail_link::unwind::catch_panic;
use smallvec::SmallVec;

enum Deferred {
    Wake(Waker),
    Drop(Waker),
}

/// The wakers to wake or drop once the engine's lock is released.
#[derive(Default)]
pub struct DeferredWakers {
    entries: SmallVec<[Deferred; 4]>,
    clone_panic: Option<String>,
}

impl DeferredWakers {
    /// Wakes `waker` after the lock is released.
    #[inline]
    pub fn push(&mut self, waker: Waker) {
        self.entries.push(Deferred::Wake(waker));
    }

    /// Drops `waker` after the lock is released. The last reference to a waker may own a whole task.
    pub fn discard(&mut self, waker: Waker) {
        self.entries.push(Deferred::Drop(waker));
    }

    /// The number of wakers to wake or drop.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there is nothing to wake or drop.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Clones `waker` under the lock. If that panics, it returns a waker that does nothing, and keeps the message for
    /// [`take_clone_panic`](Self::take_clone_panic).
    pub fn clone_waker(&mut self, waker: &Waker) -> Waker {
        catch_panic(|| waker.clone()).unwrap_or_else(|message| {
            self.clone_panic = Some(message);
            Waker::noop().clone()
        })
    }

    /// Stores a clone of `waker` in `slot`, unless the waker there wakes the same task.
    pub fn register(&mut self, slot: &mut Option<Waker>, waker: &Waker) {
        if !slot.as_ref().is_some_and(|known| known.will_wake(waker))
            && let Some(replaced) = slot.replace(self.clone_waker(waker))
        {
            self.discard(replaced);
        }
    }

    /// The message of a panic in a waker's `clone`. The future that gave the waker must panic in turn, since nothing
    /// would wake it.
    #[inline]
    pub fn take_clone_panic(&mut self) -> Option<String> {
        self.clone_panic.take()
    }

    /// Empties the list, and returns a function that wakes or drops its wakers. Call that outside the lock.
    pub fn take_batch(&mut self) -> impl FnOnce() + use<> {
        let entries = std::mem::take(&mut self.entries);
        move || {
            for entry in entries {
                let outcome = catch_panic(|| match entry {
                    Deferred::Wake(waker) => waker.wake(),
                    Deferred::Drop(waker) => drop(waker),
                });
                if let Err(cause) = outcome {
                    polyrail_link::log!(ERROR, cause, "a waker panicked, so its task may not be polled again");
                }
            }
        }
    }
}

impl Extend<Waker> for DeferredWakers {
    fn extend<I: IntoIterator<Item = Waker>>(&mut self, wakers: I) {
        self.entries.extend(wakers.into_iter().map(Deferred::Wake));
    }
}
