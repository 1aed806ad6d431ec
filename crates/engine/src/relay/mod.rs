//! Cooperative sends: one value to many ranks, through a tree of its recipients.
//!
//! The sender gives each recipient the envelope itself, so order against plain sends needs nothing more. Only the
//! payload takes the tree, in segments, as ordinary messages on a channel of their own. A recipient joins at once if its
//! receive is posted or it has room to keep the value meanwhile. One that has neither is skipped, and the sender serves
//! it when it is ready. The sender keeps the value until all have it, and stands in for a relay that dies.

mod member;
mod root;
mod segments;
mod tree;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use polyrail_link::{Error, Link, Result};
pub use root::Multicast;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Blob, Channel, Context, Core, Layout, Memory, OpId, Outgoing, Pattern, Posted, Target, TaskId};

pub(crate) const RELAY: Context = Context::new(0, Channel::Relay);

/// What a recipient learns with the envelope.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Announcement {
    /// With the sender's rank, it names the multicast.
    serial: u64,
    priority: i32,
    has_children: bool,
}

pub(crate) struct Relays {
    /// What may still be spent on values whose receives are not posted.
    room: Arc<AtomicUsize>,
    /// What has come for each multicast that this rank sends, by its serial.
    mail: FxHashMap<u64, root::Mail>,
}

impl Relays {
    pub(crate) fn new(room: usize) -> Self {
        Self { room: Arc::new(room.into()), mail: FxHashMap::default() }
    }
}

/// What a recipient tells the sender. The last is `Received` or `Declined`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Note {
    /// I am ready for the value.
    Ready,
    /// I have no room for it yet.
    Later,
    /// My parent has died. Send the segments from this one on yourself.
    Retry(usize),
    Received,
    /// I will never have it.
    Declined,
}

/// What the sender tells a recipient.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Order {
    /// Your segments come from this rank.
    Source(usize),
    /// Send the segments to this rank too.
    Serve(usize),
    /// Nobody needs you any more.
    Dismissed,
    /// There will be no value. If that is because it is poisoned, here is the start of the cause.
    Withdrawn(Option<Vec<u8>>),
}

/// Holds any note or order.
type Slip = [u64; 32];
/// Leaves room in a slip for the rest of the order.
const MAX_CAUSE: usize = size_of::<Slip>() - 8;

/// The three streams of messages that belong to one multicast.
#[derive(Clone, Copy)]
enum Lane {
    ToRoot,
    FromRoot,
    Segments,
}

/// One multicast, as any of its ranks names it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Name {
    root: usize,
    serial: u64,
    priority: i32,
}

impl Name {
    pub(crate) fn new(root: usize, announcement: Announcement) -> Self {
        Self { root, serial: announcement.serial, priority: announcement.priority }
    }

    fn tag(&self, lane: Lane) -> u64 {
        (self.root as u64) << 42 | (self.serial % (1 << 40)) << 2 | lane as u64
    }

    fn to(&self, peer: usize, lane: Lane) -> Outgoing {
        let priority = if matches!(lane, Lane::Segments) { self.priority } else { i32::MAX };
        Outgoing { priority, ..Outgoing::new(RELAY, peer, self.tag(lane)) }
    }

    fn from(&self, peer: usize, lane: Lane) -> Pattern {
        Pattern::new(RELAY, Some(peer), Some(self.tag(lane)))
    }
}

impl Layout for Vec<u8> {
    fn size(&self) -> usize {
        self.len()
    }

    fn read(&self, offset: usize, len: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(&self[offset..][..len]);
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

impl<L: Link> Core<L> {
    /// Sends a note or an order. If that fails, the peer's absence shows in a receive.
    fn send_slip(&mut self, to: Outgoing, slip: impl Serialize) {
        let bytes = postcard::to_stdvec(&slip).expect("it is plain data");
        if let Posted::Op(op) = self.send(to, Memory::layout(Box::new(bytes))) {
            self.detach(op, Box::new(drop));
        }
    }

    pub(crate) fn tell_root(&mut self, name: Name, note: Note) {
        self.send_slip(name.to(name.root, Lane::ToRoot), note);
    }

    /// The next note or order, if it has come. `listening` holds the receive until then.
    fn next_slip<T: DeserializeOwned>(
        &mut self,
        from: Pattern,
        listening: &mut Option<OpId>,
        task: TaskId,
    ) -> Option<Result<T>> {
        let op = *listening.get_or_insert_with(|| self.receive(from, Target::of::<u8>(Memory::zeroed::<Slip>())));
        let Some(outcome) = self.take(op) else {
            self.resume_on(op, task);
            return None;
        };
        *listening = None;
        let words: Vec<u64> = outcome.blob.map(Blob::into_vec).unwrap_or_default();
        Some(outcome.result.and_then(|_| postcard::from_bytes(bytemuck::cast_slice(&words)).map_err(Error::transport)))
    }
}
