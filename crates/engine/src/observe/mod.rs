//! What the engine tells of itself: counters, what it waits for, and each transfer as it happens.
//!
//! Posting and matching never ask whether there is an [`Observer`]. Installing one steers all traffic off their quick paths.

mod stall;
mod statistics;

use std::collections::BTreeMap;

use polyrail_link::{Error, Inbox, Link};
use polyrail_strategy::{Dispatch, Gates, Sent};
use serde::{Deserialize, Serialize};
pub(crate) use stall::Probes;
pub use statistics::{Count, PeerStatistics, RailStatistics, Statistics};
pub(crate) use statistics::{Totals, Traffic};

use crate::inbox::Violation;
use crate::op::{Notify, Role};
use crate::state::State;
use crate::wire::{Control, Frame, Other};
use crate::{Channel, Core, Pattern};

/// The most that a stamp adds to a frame.
pub(crate) const STAMP_ROOM: usize = 24;
/// The stamps of messages that are never received are forgotten once there are this many newer ones.
const MAX_STAMPS: usize = 1 << 18;

/// Hears of every transfer, under the engine's lock.
pub trait Observer: Send {
    /// The program's task that the calling thread works for.
    fn current_task(&self) -> Option<u64>;
    /// Something has happened to a transfer.
    fn record(&mut self, moment: Moment<'_>, transfer: &Sighting);
    /// The engine is idle or has closed.
    fn flush(&mut self);
}

/// A point in the life of a transfer.
#[derive(Clone, Copy, Debug)]
pub enum Moment<'a> {
    /// It has been posted.
    Posted,
    /// It has ended, with this error if it failed.
    Ended(Option<&'a Error>),
}

/// What an observed sender puts before an envelope.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stamp {
    /// The message's number among those of its sender.
    pub number: u64,
    /// The task that caused the send.
    pub task: Option<u64>,
}

/// What is known of a transfer.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    /// `send`, `receive`, `get`, `put` or `atomic`.
    pub action: &'static str,
    /// Tells it from the others in flight. `None` if only one moment is recorded: a send that ends as it is posted,
    /// or the end of a handler's receive.
    pub operation: Option<u32>,
    /// The other rank, unless any will do.
    pub peer: Option<usize>,
    /// The tag, unless any will do, or the offset in a region.
    pub tag: Option<u64>,
    /// The communicator's number.
    pub communicator: u64,
    /// The kind of traffic.
    pub channel: Channel,
    /// Its size, once that is known.
    pub bytes: Option<usize>,
    /// The task on this rank that caused it.
    pub task: Option<u64>,
    /// The stamp of a send that is posted, or of the message that a receive got.
    pub stamp: Option<Stamp>,
}

pub(crate) struct Observation {
    observer: Box<dyn Observer>,
    /// The task of each operation in flight that the observer has seen.
    open: BTreeMap<u32, Option<u64>>,
    /// The stamps of the messages that have arrived, by their place among arrivals.
    stamps: BTreeMap<u64, Stamp>,
    sent: u64,
    /// The task that the transfers of handles are posted for.
    handle_task: Option<u64>,
}

impl Observation {
    /// Collectives and relays are posted by whichever thread polls, so its task says nothing about them.
    fn task_for(&self, pattern: Pattern) -> Option<u64> {
        match pattern.context.channel() {
            Channel::User | Channel::Active => self.observer.current_task(),
            Channel::Data | Channel::Payload | Channel::Flow => self.handle_task,
            Channel::Collective | Channel::Relay | Channel::Internal => None,
        }
    }
}

fn sighting(role: Role, operation: Option<u32>, pattern: Pattern, task: Option<u64>) -> Sighting {
    let action = match role {
        Role::Send => "send",
        Role::Get => "get",
        Role::Put => "put",
        Role::Atomic => "atomic",
        _ => "receive",
    };
    let (communicator, channel) = (pattern.context.communicator(), pattern.context.channel());
    let (peer, tag) = (pattern.peer(), pattern.tag());
    Sighting { action, operation, peer, tag, communicator, channel, bytes: None, task, stamp: None }
}

impl<L: Link> Core<L> {
    /// Installs the observer. Nothing must have been posted yet.
    pub fn observe(&mut self, observer: Box<dyn Observer>) {
        let (open, stamps) = Default::default();
        self.state.observation = Some(Box::new(Observation { observer, open, stamps, sent: 0, handle_task: None }));
    }

    /// Names the task that causes the transfers of handles which are posted from now on.
    #[inline]
    pub fn attribute_handles_to(&mut self, task: Option<u64>) {
        if let Some(observation) = &mut self.state.observation {
            observation.handle_task = task;
        }
    }

    /// Lets the observer write out what it holds.
    pub fn flush_observer(&mut self) {
        if let Some(observation) = &mut self.state.observation {
            observation.observer.flush();
        }
    }
}

/// Sends the frame that holds an envelope, behind its stamp if it has one.
#[inline(always)]
pub(crate) fn send_stamped<L: Link>(
    gates: &mut Gates<L>,
    stamp: Option<Stamp>,
    (peer, dispatch): (usize, Dispatch),
    head: &[u8],
    body: &[u8],
) -> Sent {
    match stamp {
        None => gates.send(peer, dispatch, head, body),
        Some(stamp) => gates.send(peer, dispatch, &stamped(stamp, head), body),
    }
}

#[cold]
fn stamped(stamp: Stamp, head: &[u8]) -> Vec<u8> {
    Control::Stamped(stamp).encoded(|stamp| [stamp, head].concat())
}

impl State {
    /// A send is being posted, as operation `op` unless it ends at once.
    #[inline(always)]
    pub(crate) fn observe_send(&mut self, pattern: Pattern, len: usize, op: Option<u32>) -> Option<Stamp> {
        self.observation.as_ref()?;
        let stamp = self.record_posted(Role::Send, pattern, len, op)?;
        if pattern.sender() == self.rank {
            self.expect_stamped(stamp);
        }
        Some(stamp)
    }

    /// A receive, get, put or atomic has been admitted.
    #[inline(always)]
    pub(crate) fn observe_posted(&mut self, id: u32) {
        if self.observation.is_some() {
            let op = &self.ops[id as usize];
            self.record_posted(op.role, op.pattern, op.len, Some(id));
        }
    }

    #[cold]
    fn record_posted(&mut self, role: Role, pattern: Pattern, len: usize, op: Option<u32>) -> Option<Stamp> {
        let observation = self.observation.as_mut()?;
        let task = observation.task_for(pattern).filter(|_| role != Role::Standing);
        if let Some(id) = op {
            observation.open.insert(id, task);
            self.ops[id as usize].notify = Notify::Observer;
        }
        let mut seen = sighting(role, op, pattern, task);
        match role {
            Role::Standing => return None,
            Role::Receive => {}
            Role::Send => {
                observation.sent += 1;
                (seen.bytes, seen.stamp) = (Some(len), Some(Stamp { number: observation.sent, task }));
            }
            _ => seen.bytes = Some(len),
        }
        observation.observer.record(Moment::Posted, &seen);
        seen.stamp
    }

    /// An operation has ended. Only the first call for it counts.
    #[cold]
    pub(crate) fn observe_end(&mut self, id: u32) {
        let Some(observation) = &mut self.observation else { return };
        let (Some(task), op) = (observation.open.remove(&id), &self.ops[id as usize]) else { return };
        let mut seen = sighting(op.role, Some(id).filter(|_| op.role != Role::Standing), op.pattern, task);
        if op.error.is_none() {
            seen.bytes = Some(op.len);
            if matches!(op.role, Role::Receive | Role::Standing) {
                seen.stamp = observation.stamps.remove(&op.order);
            }
        } else if op.role == Role::Standing {
            return;
        }
        observation.observer.record(Moment::Ended(op.error.as_ref()), &seen);
    }

    /// The next message to arrive has this stamp.
    #[cold]
    fn expect_stamped(&mut self, stamp: Stamp) {
        let Some(observation) = &mut self.observation else { return };
        observation.stamps.insert(self.serial + 1, stamp);
        if observation.stamps.len() > MAX_STAMPS {
            observation.stamps.pop_first();
        }
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn arrive_stamped(&mut self, peer: usize, stamp: Stamp, frame: &[u8]) -> Result<(), Violation> {
        if let Frame::Other(bytes) = Frame::parse(frame) {
            let Some(Other::Control(control, _)) = Other::parse(bytes) else { return Err(Violation) };
            if !matches!(control, Control::Offer { .. } | Control::TinyOffer { .. } | Control::Announce { .. }) {
                return Err(Violation);
            }
        }
        self.expect_stamped(stamp);
        let _ = self.frame(peer, frame);
        Ok(())
    }
}
