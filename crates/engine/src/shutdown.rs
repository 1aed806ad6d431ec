//! Shutting this rank down: [`Core::begin_closing`], polls until [`Core::has_closed`], then [`Core::close`].

use polyrail_link::{Error, ErrorKind, Link, Result};
use polyrail_strategy::Place;

use crate::matching::{Body, Message};
use crate::op::{Role, Stage};
use crate::relay::{Name, Note, RELAY};
use crate::state::{Chore, State};
use crate::wire::{Control, Refusal};
use crate::{Channel, Core};

/// How many of the things that never matched an error spells out.
const NAMED: usize = 12;
/// The bytes of a failure's cause that peers are told. Every rail's frames hold this much.
const MAX_CAUSE: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// Nothing new starts, and what was posted runs to its end.
    Closing,
    /// Everything has ended, and peers are confirming that all of it has arrived.
    Closed,
    /// Peers are being told that this rank gives up.
    Failing,
    /// The rails are gone.
    Down,
}

/// What never matched.
#[derive(Default)]
pub(crate) struct Unmatched {
    named: Vec<String>,
    count: usize,
}

impl Unmatched {
    pub(crate) fn note(&mut self, describe: impl FnOnce() -> String) {
        self.count += 1;
        if self.named.len() < NAMED {
            self.named.push(describe());
        }
    }

    fn into_result(self) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        let more = self.count - self.named.len();
        let rest = if more > 0 { format!("\n  and {more} more") } else { String::new() };
        let list = format!("these operations or messages never completed:\n  {}{rest}", self.named.join("\n  "));
        Err(Error::from(ErrorKind::Unmatched(list)).during("shutdown"))
    }
}

impl<L: Link> Core<L> {
    /// Whether operations can still be posted.
    pub fn is_open(&self) -> bool {
        self.state.phase == Phase::Open
    }

    /// Whether this is the closed copy of the engine in a forked child.
    pub fn is_forked(&self) -> bool {
        self.state.is_forked
    }

    /// Records the failure of an operation that nobody waited for, so that shutdown reports it.
    pub fn note_unobserved(&mut self, error: &Error) {
        self.state.note_unobserved(error);
    }

    /// Refuses new operations, and turns away the messages that nothing will receive.
    pub fn begin_closing(&mut self) {
        self.close_service();
        let state = &mut self.state;
        state.refuse_posts(Phase::Closing);
        let (rank, error) = (state.rank, ErrorKind::ShutDown.into());
        state.withdraw_all(&error, |op| {
            op.role == Role::Standing || (op.pattern.peer() == Some(rank) && op.pattern.context != RELAY)
        });
        state.discard_unexpected();
        state.fail_unmatchable_receives();
        state.close_regions();
        self.resume_all();
        if !self.state.has_ended_all() {
            self.state.tell_everyone(Control::Closing, &[]);
        }
        self.settle();
    }

    /// Takes the next step of closing. Returns whether every peer has all that was sent to it.
    pub fn has_closed(&mut self) -> bool {
        if self.state.phase == Phase::Closing && self.state.has_ended_all() {
            self.state.phase = Phase::Closed;
            self.state.tell_everyone(Control::Closed, &[]);
            self.settle();
        }
        let confirmed = self.state.peers.known().filter(|(_, peer)| peer.is_gone() || peer.said_farewell).count();
        self.state.phase == Phase::Closed && confirmed == self.size() - 1 && self.has_flushed()
    }

    /// Whether the rails have taken every frame.
    pub fn has_flushed(&self) -> bool {
        !self.state.unsettled && self.gates.is_drained()
    }

    /// Whether all of this rank's operations ended before it closed, so that its peers need not count it as failed.
    pub fn has_ended_all(&self) -> bool {
        self.state.phase == Phase::Closed
    }

    /// Tells every peer that this rank has failed. Poll until [`has_flushed`](Self::has_flushed), or for a moment.
    pub fn begin_failing(&mut self, cause: &str) {
        self.state.refuse_posts(Phase::Failing);
        self.state.streaming.clear();
        self.state.tell_everyone(Control::Failed, &cause.as_bytes()[..cause.len().min(MAX_CAUSE)]);
        self.settle();
    }

    /// Closes the rails and fails whatever is left. The error names what never matched.
    pub fn close(&mut self) -> Result<()> {
        if !self.gates.is_drained() {
            self.state.unmatched.note(|| "messages that a peer did not take in time".into());
        }
        let access_ended = self.gates.close(self.state.phase == Phase::Closed);
        let state = &mut self.state;
        state.refuse_posts(Phase::Down);
        state.retained = !access_ended;
        state.streaming.clear();
        let error = state.describe_closure();
        state.withdraw_all(&error, |_| true);
        state.fail_questions(&error, |_| true);
        for id in state.moves.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let moving = &mut state.moves[id];
            let lent = moving.holds > 0 || moving.exposure.is_some();
            moving.error.get_or_insert_with(|| error.clone());
            moving.leased = None;
            state.end_move(id as u32, if lent && !access_ended { Stage::Retained } else { Stage::Done });
        }
        state.discard_unexpected();
        state.chores.retain(|chore| matches!(chore, Chore::JoinMulticast(..)));
        state.end_regions();
        state.changed();
        self.funnelled = false;
        self.resume_all();
        self.settle();
        self.flush_observer();
        std::mem::take(&mut self.state.unmatched).into_result()
    }

    /// Closes the copy of the engine that a forked child has inherited, without touching the parent's rails, trace file,
    /// callbacks or tasks.
    pub fn close_in_forked_child(&mut self) {
        self.state.is_forked = true;
        self.gates.forget_rails();
        std::mem::forget(self.state.observation.take());
        // What is unmatched is the parent's to finish.
        let _ = self.close();
        std::mem::forget((std::mem::take(&mut self.state.due), std::mem::take(&mut self.state.wakers)));
    }
}

impl State {
    pub(crate) fn note_unobserved(&mut self, error: &Error) {
        // From closing on, every failure is noted as it happens.
        if self.phase == Phase::Open && *error.kind() != ErrorKind::Cancelled {
            self.unmatched.note(|| error.to_string());
        }
    }

    fn refuse_posts(&mut self, phase: Phase) {
        self.phase = phase;
        for rank in self.peers.known().map(|(rank, _)| rank).collect::<Vec<_>>() {
            let peer = self.peers.get(rank);
            (peer.eager_below, peer.may_send) = (0, false);
            if phase == Phase::Down {
                peer.route = None;
            }
        }
        self.probe_waiters.wake_all(&mut self.wakers);
        self.changed();
    }

    fn has_ended_all(&self) -> bool {
        self.pending == 0 && self.chores.is_empty() && self.moves.is_empty() && self.regions.is_empty()
    }

    /// Also those never spoken to: an any-source receive there must not take this rank's exit for its death.
    fn tell_everyone(&mut self, control: Control, trailing: &[u8]) {
        for rank in 0..self.peers.size() {
            if rank != self.rank && !self.peers.get(rank).is_gone() {
                self.post_letter(rank, Place::Last, control, trailing);
            }
        }
    }

    fn discard_unexpected(&mut self) {
        for id in self.unexpected.all() {
            if self.check_open_for(self.unexpected.get(id).pattern.context).is_err() {
                let message = self.unstore(id);
                self.discard(message);
            }
        }
    }

    /// Drops a message that nothing will receive, since this rank is shutting down.
    pub(crate) fn discard(&mut self, message: Message) {
        if !matches!(message.pattern.context.channel(), Channel::Relay | Channel::Internal) {
            self.note_never_received(&message);
        }
        self.release_body(message);
    }

    /// Records a dropped message for the error of shutdown. A send to this rank itself reports its own failure.
    pub(crate) fn note_never_received(&mut self, Message { pattern, len, body, .. }: &Message) {
        if !matches!(body, Body::Lent(_)) {
            self.unmatched.note(|| format!("a message of {len} bytes from {pattern} was never received"));
        }
    }

    /// Lets whoever holds the payload of a dropped message know.
    pub(crate) fn release_body(&mut self, Message { pattern, body, .. }: Message) {
        match body {
            Body::Lent(send) => self.fail(send, ErrorKind::ShutDown.into()),
            Body::GivenBack(receive) => self.release_given_back(receive),
            Body::Offered(offer) if self.phase == Phase::Closing && !self.peers.get(pattern.sender()).is_gone() => {
                self.tell(pattern.sender(), Control::Refuse { sender: offer.sender, reason: Refusal::Closing });
            }
            Body::Announced(announcement) => {
                self.add_chore(Chore::TellRoot(Name::new(pattern.sender(), announcement), Note::Declined));
            }
            Body::Offered(_) | Body::Eager(_) => {}
        }
    }
}
