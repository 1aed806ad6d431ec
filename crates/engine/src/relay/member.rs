//! A recipient's part in a multicast.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use polyrail_link::{ErrorKind, Link, Result, Span};

use super::segments::Segments;
use super::{Announcement, Lane, Name, Note, Order};
use crate::matching::{Body, Message};
use crate::op::{Notify, Role};
use crate::peer::ENVELOPE_COST;
use crate::state::{Chore, State};
use crate::{Channel, Core, Memory, OpId, Pattern, Task, TaskId};

struct Member {
    name: Name,
    /// The receive to end, until it has.
    receive: Option<u32>,
    /// A relay's own copy, so that its receive does not wait for its children.
    staging: Option<Memory>,
    segments: Segments,
    source: usize,
    listening: Option<OpId>,
    /// How the root ended it.
    verdict: Option<Result<()>>,
}

impl State {
    /// The envelope of a multicast has come.
    pub(crate) fn announced(&mut self, pattern: Pattern, len: usize, announcement: Announcement) {
        let order = self.next_serial();
        if let Some(stored) = self.arrive(Message { pattern, len, order, body: Body::Announced(announcement) }) {
            if pattern.context.channel() == Channel::Payload {
                self.desk.undecided.push((pattern, announcement));
                self.unsettled = true;
            } else {
                self.keep_or_postpone(stored, announcement);
            }
        }
    }

    /// Answers for the values of handles whose receives the service has not posted.
    pub(crate) fn decide_on_payloads(&mut self) {
        while let Some((pattern, announcement)) = self.desk.undecided.pop() {
            if let Some(stored) = self.unexpected.find(&pattern) {
                self.keep_or_postpone(stored, announcement);
            }
        }
    }

    /// Fetches a multicast that no receive has matched, if there is room to keep it.
    fn keep_or_postpone(&mut self, stored: u32, announcement: Announcement) {
        let &Message { pattern, len, order, .. } = self.unexpected.get(stored);
        let cost = len.saturating_mul(1 + usize::from(announcement.has_children)).saturating_add(ENVELOPE_COST);
        let room = Arc::clone(&self.relays.room);
        let Some(memory) = (cost <= room.load(Relaxed)).then(|| Memory::allocated(len).ok()).flatten() else {
            return self.add_chore(Chore::TellRoot(Name::new(pattern.sender(), announcement), Note::Later));
        };
        room.fetch_sub(cost, Relaxed);
        // To the queue it is then a message that is arriving in the buffer of a receive which was given back.
        let notify = Notify::GivenBack(Box::new(move |_| _ = room.fetch_add(cost, Relaxed)));
        let (receive, op) = self.admit(Role::Receive, pattern, memory);
        (op.len, op.order, op.element, op.notify) = (len, order, 1, notify);
        self.unexpected.set_body(stored, Body::GivenBack(receive));
        self.add_chore(Chore::JoinMulticast(receive, announcement));
    }
}

impl<L: Link> Core<L> {
    /// Starts to fetch a multicast for a receive that has matched it.
    pub(crate) fn join_multicast(&mut self, receive: u32, announcement: Announcement) {
        let op = &self.state.ops[receive as usize];
        let (name, len) = (Name::new(op.pattern.sender(), announcement), op.len);
        let direct = op.memory.contiguous().filter(|_| !announcement.has_children);
        let staging = match direct.is_none().then(|| Memory::allocated(len)).transpose() {
            Ok(staging) => staging,
            Err(error) => {
                self.tell_root(name, Note::Declined);
                return self.state.fail(receive, error);
            }
        };
        let span = direct.or_else(|| staging.as_ref()?.contiguous()).unwrap_or(Span::EMPTY).part(0, len);
        // SAFETY: the task keeps its staging, and ends a receive whose memory it uses only when the segments are idle.
        let segments = unsafe { Segments::new(name, span, false) };
        self.tell_root(name, Note::Ready);
        let member = Member {
            name,
            receive: Some(receive),
            staging,
            segments,
            source: name.root,
            listening: None,
            verdict: None,
        };
        let op = self.spawn(Box::new(member));
        self.detach(op, Box::new(drop));
    }
}

impl Member {
    fn follow_orders<L: Link>(&mut self, core: &mut Core<L>, task: TaskId) {
        let root = self.name.from(self.name.root, Lane::FromRoot);
        while self.verdict.is_none()
            && let Some(order) = core.next_slip(root, &mut self.listening, task)
        {
            let error = match order {
                Ok(Order::Source(rank)) if rank < core.size() => {
                    self.source = rank;
                    self.segments.fetch_from(core, rank);
                    continue;
                }
                Ok(Order::Serve(rank)) if rank < core.size() && self.staging.is_some() => {
                    self.segments.serve(rank, 0);
                    continue;
                }
                Ok(Order::Dismissed) if self.receive.is_none() => return self.verdict = Some(Ok(())),
                Ok(Order::Withdrawn(Some(cause))) => ErrorKind::Poisoned(String::from_utf8_lossy(&cause).into()).into(),
                Ok(_) => ErrorKind::Mismatch("the sender announced the message, but never supplied it".into()).into(),
                Err(error) => error,
            };
            self.verdict = Some(Err(error));
            self.segments.cancel(core);
        }
    }

    fn end_receive<L: Link>(&mut self, core: &mut Core<L>, result: Result<()>) {
        let Some(receive) = self.receive.take() else { return };
        let op = &mut core.state.ops[receive as usize];
        if let (Some(staging), Ok(())) = (&self.staging, &result) {
            op.memory.copy_from(staging, op.len, op.element as usize);
        }
        let note = if result.is_ok() { Note::Received } else { Note::Declined };
        core.state.end_composite(receive, result);
        core.tell_root(self.name, note);
    }
}

impl<L: Link> Task<L> for Member {
    fn advance(&mut self, core: &mut Core<L>, itself: TaskId) -> Option<Result<()>> {
        self.follow_orders(core, itself);
        // Where the root itself has failed, the wait for its orders says so.
        while self.segments.advance(core, itself).is_some() && self.verdict.is_none() && self.source != self.name.root {
            self.source = self.name.root;
            self.segments.fetch_from(core, self.source);
            core.tell_root(self.name, Note::Retry(self.segments.present()));
        }
        if self.segments.is_complete() {
            self.end_receive(core, Ok(()));
        }
        let verdict = self.verdict.take_if(|_| self.segments.is_idle())?;
        self.end_receive(core, verdict);
        Some(Ok(()))
    }
}
