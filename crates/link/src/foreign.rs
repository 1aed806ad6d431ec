//! What rails over other people's libraries have in common.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::{Flow, Inbox, Label, Nap, Result, Span, Token};

/// Naps for a rail without a descriptor: brief after traffic, and longer as the silence lasts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    const SHORTEST: Duration = Duration::from_micros(25);
    /// With the timer's slack and the wake-up, an arrival is still seen within a millisecond.
    const LONGEST: Duration = Duration::from_micros(750);

    /// Notes that traffic has moved.
    #[inline]
    pub fn moved(&mut self) {
        self.last = Duration::ZERO;
    }

    /// The next nap.
    pub fn nap(&mut self) -> Nap {
        self.last = (self.last + self.last / 4).clamp(Self::SHORTEST, Self::LONGEST);
        Nap::AtMost(self.last)
    }
}

/// The inbox of a rail that has closed.
#[derive(Clone, Copy, Debug)]
pub struct Unheard;

impl Inbox for Unheard {
    fn frame(&mut self, _: usize, _: &[u8]) -> Flow {
        Flow::Continue
    }

    fn chunk(&mut self, _: usize, _: Label, _: &[u8]) -> Flow {
        Flow::Continue
    }

    fn place(&mut self, _: usize, _: Label, _: usize) -> Option<Span> {
        None
    }

    fn landed(&mut self, _: Label, _: usize, _: Result<()>) {}

    fn finished(&mut self, _: Token, _: Result<()>) {}

    fn lost(&mut self, _: usize, _: &str) {}
}

/// Runs `start`, which loads or initialises a library, and then puts back the signal handlers that it displaced.
pub fn keeping_signal_handlers<T>(start: impl FnOnce() -> T) -> T {
    // Otherwise one start could save, and later put back, the handlers of another.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);

    let before: Vec<_> = (1..=libc::SIGSYS).filter_map(|signal| Some((signal, action_of(signal)?))).collect();
    let outcome = start();
    for (signal, action) in before {
        if action_of(signal).is_some_and(|now| now.sa_sigaction != action.sa_sigaction) {
            // SAFETY: this very action was in force a moment ago.
            unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
        }
    }
    outcome
}

fn action_of(signal: libc::c_int) -> Option<libc::sigaction> {
    // SAFETY: all zeroes is a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action = std::mem::zeroed();
        (libc::sigaction(signal, std::ptr::null(), &mut action) == 0).then_some(action)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_grow_to_under_a_millisecond_and_shrink_after_traffic() {
        let mut backoff = Backoff::default();
        let naps: Vec<Nap> = (0..100).map(|_| backoff.nap()).collect();
        assert!(naps.is_sorted() && naps[0] < naps[99]);
        assert!(naps[99] < Nap::AtMost(Duration::from_millis(1)));
        backoff.moved();
        assert_eq!(backoff.nap(), naps[0]);
    }

    #[test]
    fn a_displaced_handler_comes_back() {
        let handler = || action_of(libc::SIGUSR2).unwrap().sa_sigaction;
        let before = handler();
        let other = if before == libc::SIG_IGN { libc::SIG_DFL } else { libc::SIG_IGN };
        let meanwhile = keeping_signal_handlers(|| {
            // SAFETY: neither disposition runs any code.
            unsafe { libc::signal(libc::SIGUSR2, other) };
            handler()
        });
        assert_eq!((meanwhile, handler()), (other, before));
    }
}
