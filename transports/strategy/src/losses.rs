//! Losing a peer that several rails reach.
//!
//! Any of them may see the peer go while its last frames are still on another, so their word waits for a moment.

use std::collections::VecDeque;
use std::time::Duration;

use polyrail_link::{Error, Inbox, Label, Token};

pub(crate) const GRACE: Duration = Duration::from_millis(100);

/// A report that loses a peer.
pub(crate) enum Loss {
    Peer(usize, String),
    Placement(Label, usize, Error),
    Token(Token, Error),
}

impl Loss {
    pub(crate) fn report(self, inbox: &mut impl Inbox) {
        match self {
            Self::Peer(peer, cause) => inbox.lost(peer, &cause),
            Self::Placement(label, len, error) => inbox.landed(label, len, Err(error)),
            Self::Token(token, error) => inbox.finished(token, Err(error)),
        }
    }
}

/// The losses that wait, oldest first. Each gets its time at the end of the poll that found it.
#[derive(Default)]
pub(crate) struct Losses(VecDeque<(Option<Duration>, Loss)>);

impl Losses {
    pub(crate) fn hold(&mut self, loss: Loss) {
        self.0.push_back((None, loss));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Reports those that have waited long enough. Returns whether there were any.
    #[cold]
    pub(crate) fn release(&mut self, now: Duration, inbox: &mut impl Inbox) -> bool {
        let due = self.0.iter_mut().map(|(found, _)| *found.get_or_insert(now)).filter(|&found| found + GRACE <= now);
        let due = due.count();
        self.0.drain(..due).for_each(|(_, loss)| loss.report(inbox));
        due > 0
    }
}
