//! Threads that are blocked in a probe. They are indexed by pattern, so that a message wakes only those that it matches.

use std::collections::BTreeMap;
use std::task::Waker;

use polyrail_link::{Error, Link};
use slab::Slab;

use crate::Core;
use crate::matching::{Key, Pattern};
use crate::wakers::DeferredWakers;

/// What a blocked probe waits for.
#[derive(Clone, Copy, Debug)]
pub struct BlockedProbe {
    /// The messages that end the wait.
    pub pattern: Pattern,
    /// Whether it takes the message away from all other probes.
    pub claims: bool,
    /// Whether its wait ends by itself.
    pub has_timeout: bool,
}

/// A blocked probe's registration, until [`Core::remove_probe_waiter`].
#[derive(Clone, Copy, Debug)]
pub struct ProbeWaiterId(usize);

pub(crate) struct ProbeWaiter {
    pub(crate) probe: BlockedProbe,
    /// Its position among all postings and arrivals.
    pub(crate) order: u64,
    /// Why no message can end its wait.
    pub(crate) failure: Option<Error>,
}

#[derive(Default)]
pub(crate) struct ProbeWaiters {
    pub(crate) waiters: Slab<ProbeWaiter>,
    /// The wakers of those that sleep, by pattern, by whether they claim, and by id.
    sleeping: BTreeMap<(Key, bool, usize), Waker>,
}

impl ProbeWaiters {
    /// Wakes the probes that a newly stored message matches. Of those that claim, one for each pattern is enough.
    #[inline(always)]
    pub(crate) fn wake_matching(&mut self, message: Pattern, wakers: &mut DeferredWakers) {
        if !self.sleeping.is_empty() {
            self.wake_sleeping(message.copied(), wakers);
        }
    }

    #[cold]
    fn wake_sleeping(&mut self, message: Pattern, wakers: &mut DeferredWakers) {
        for key in message.iter_matching_keys() {
            while let Some((&entry, _)) = self.sleeping.range((key, false, 0)..=(key, true, usize::MAX)).next() {
                wakers.extend(self.sleeping.remove(&entry));
                if let (_, true, _) = entry {
                    break;
                }
            }
        }
    }

    /// Makes every blocked probe check again, after a change that may fail it.
    pub(crate) fn wake_all(&mut self, wakers: &mut DeferredWakers) {
        wakers.extend(std::mem::take(&mut self.sleeping).into_values());
    }

    fn get_key(&self, id: usize) -> (Key, bool, usize) {
        let BlockedProbe { pattern, claims, .. } = self.waiters[id].probe;
        (pattern.key(), claims, id)
    }
}

impl<L: Link> Core<L> {
    /// Registers a probe that has found no message, and is about to block.
    pub fn add_probe_waiter(&mut self, probe: BlockedProbe) -> ProbeWaiterId {
        let order = self.state.next_serial();
        ProbeWaiterId(self.state.probe_waiters.waiters.insert(ProbeWaiter { probe, order, failure: None }))
    }

    /// Returns why the probe can never succeed, if that is so. Otherwise `waker` is woken when it may.
    pub fn watch_probe(&mut self, id: ProbeWaiterId, waker: Option<&Waker>) -> Option<Error> {
        let (probes, wakers) = (&mut self.state.probe_waiters, &mut self.state.wakers);
        if let Some(waker) = waker {
            let key = probes.get_key(id.0);
            let mut registered = probes.sleeping.remove(&key);
            wakers.register(&mut registered, waker);
            probes.sleeping.extend(registered.map(|waker| (key, waker)));
        }
        probes.waiters[id.0].failure.take()
    }

    /// Ends the registration of a probe that waits no more.
    pub fn remove_probe_waiter(&mut self, id: ProbeWaiterId) {
        let probes = &mut self.state.probe_waiters;
        if let Some(waker) = probes.sleeping.remove(&probes.get_key(id.0)) {
            self.state.wakers.discard(waker);
        }
        probes.waiters.remove(id.0);
    }
}
