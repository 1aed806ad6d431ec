//! The sender's part in a multicast.

use polyrail_link::{Error, ErrorKind, Link, Result, Span};
use rustc_hash::FxHashSet;

use super::segments::Segments;
use super::tree::{self, Tree};
use super::{Announcement, Lane, MAX_CAUSE, Name, Note, Order};
use crate::observe::send_stamped;
use crate::op::Role;
use crate::wire::Control;
use crate::{Context, Core, Memory, OpId, Outgoing, Pattern, Task, TaskId};

/// A multicast whose routing has gone out. Pass it to [`Core::multicast`] or [`Core::withdraw_multicast`].
#[derive(Debug)]
#[must_use]
pub struct Multicast {
    op: OpId,
    /// The task and the serial, unless it failed at once.
    running: Option<(TaskId, u64)>,
}

/// What a root has yet to pick up.
#[derive(Default)]
pub(super) struct Mail {
    value: Option<Result<Memory>>,
    /// Each with its recipient's place in the tree.
    notes: Vec<(usize, Result<Note>)>,
}

struct Root {
    name: Name,
    len: usize,
    tree: Tree,
    /// Those to serve, with their first segments, until there is a value.
    waiting: Vec<(usize, usize)>,
    value: Option<Result<(Segments, Memory)>>,
    /// By tree index, the operation that reports each recipient's result, if the caller has asked for one.
    deliveries: Vec<Option<OpId>>,
    /// The first failure of a recipient that has no such operation.
    error: Option<Error>,
}

/// Passes one recipient's notes to the root, which so never has to look at the others.
struct Listener {
    name: Name,
    root: TaskId,
    rank: usize,
    place: usize,
    listening: Option<OpId>,
}

impl<L: Link> Core<L> {
    /// Sends the envelopes of a message of `len` bytes to `recipients`, which are distinct ranks with their priorities.
    pub fn announce(&mut self, context: Context, tag: u64, len: usize, recipients: &[(usize, i32)]) -> Multicast {
        self.send_envelopes(context, tag, len, recipients, None)
    }

    /// Like [`announce`](Self::announce), but also returns one operation for each recipient, which ends when that rank
    /// has the value or has failed to get it. The multicast's own operation then does not report their failures.
    ///
    /// An entry is `None` in a dry run, and if the whole multicast has failed at once.
    pub fn announce_tracked(
        &mut self,
        context: Context,
        tag: u64,
        len: usize,
        recipients: &[(usize, i32)],
    ) -> (Multicast, Vec<Option<OpId>>) {
        let mut deliveries = vec![None; recipients.len()];
        (self.send_envelopes(context, tag, len, recipients, Some(&mut deliveries)), deliveries)
    }

    fn send_envelopes(
        &mut self,
        context: Context,
        tag: u64,
        len: usize,
        recipients: &[(usize, i32)],
        mut tracked: Option<&mut [Option<OpId>]>,
    ) -> Multicast {
        let mut seen = FxHashSet::default();
        let twice = recipients.iter().find(|(rank, _)| !seen.insert(rank));
        let checked = twice
            .map_or(self.state.check_open(), |(rank, _)| Err(Error::invalid(format!("rank {rank} is listed twice"))));
        if let Err(error) = checked {
            return Multicast { op: self.state.reject(error.during("multicast")), running: None };
        }
        self.state.totals.multicasts += 1;
        let is_reached = |&index: &usize| !self.dry_run || recipients[index].0 == self.state.rank;
        let mut indices: Vec<usize> = (0..recipients.len()).filter(is_reached).collect();
        indices.sort_by_key(|&index| std::cmp::Reverse(recipients[index].1));
        let create_delivery =
            |&index: &usize| Some(*tracked.as_mut()?[index].insert(OpId(self.state.admit_local(Role::Task))));
        let deliveries = [None].into_iter().chain(indices.iter().map(create_delivery)).collect();
        let recipients: Vec<_> = indices.into_iter().map(|index| recipients[index]).collect();
        let (serial, top) = (self.state.next_serial(), recipients.first().map_or(0, |first| first.1));
        for (&(peer, priority), place) in recipients.iter().zip(1..) {
            let has_children = tree::first_child(place) <= recipients.len();
            let announcement = Announcement { serial, priority: top, has_children };
            let stamp = self.state.observe_send(Pattern::exact(context, peer, tag), len, None);
            if peer == self.state.rank {
                self.state.announced(Pattern::exact(context, peer, tag), len, announcement);
            } else if self.reach(context, peer).is_ok() {
                let dispatch = Outgoing { priority, ..Outgoing::new(context, peer, tag) }.dispatch();
                self.state.peers.get(peer).traffic.control += 1;
                Control::Announce { context: context.0, tag, len, announcement }
                    .encoded(|head| send_stamped(&mut self.gates, stamp, (peer, dispatch), head, &[]));
            }
        }
        let name = Name { root: self.state.rank, serial, priority: top };
        let ranks = recipients.iter().map(|&(rank, _)| rank);
        let tree = Tree::new(name.root, ranks.clone());
        let (op, root) = self.spawn_named(Box::new(Root {
            name,
            len,
            tree,
            waiting: Vec::new(),
            value: None,
            deliveries,
            error: None,
        }));
        for (rank, place) in ranks.zip(1..) {
            let listener = self.spawn(Box::new(Listener { name, root, rank, place, listening: None }));
            self.detach(listener, Box::new(drop));
        }
        Multicast { op, running: Some((root, serial)) }
    }

    /// Supplies the value. The operation ends when every recipient has it, or has failed to.
    pub fn multicast(&mut self, multicast: Multicast, memory: Memory) -> OpId {
        self.supply(multicast, Ok(memory))
    }

    /// Fails the recipients' receives instead.
    pub fn withdraw_multicast(&mut self, multicast: Multicast) {
        let op = self.supply(multicast, Err(ErrorKind::Cancelled.into()));
        self.detach(op, Box::new(drop));
    }

    /// Fails them, and the operation, as [`Poisoned`](ErrorKind::Poisoned) by `cause`.
    pub fn poison_multicast(&mut self, multicast: Multicast, cause: &str) -> OpId {
        self.supply(multicast, Err(ErrorKind::Poisoned(cause.into()).into()))
    }

    fn supply(&mut self, multicast: Multicast, value: Result<Memory>) -> OpId {
        if let Some((task, serial)) = multicast.running.filter(|_| !self.is_done(multicast.op)) {
            self.state.relays.mail.entry(serial).or_default().value = Some(value);
            self.resume(task);
        }
        multicast.op
    }
}

impl<L: Link> Task<L> for Listener {
    fn advance(&mut self, core: &mut Core<L>, itself: TaskId) -> Option<Result<()>> {
        loop {
            let note = core.next_slip(self.name.from(self.rank, Lane::ToRoot), &mut self.listening, itself)?;
            let is_last = matches!(note, Ok(Note::Received | Note::Declined) | Err(_));
            core.state.relays.mail.entry(self.name.serial).or_default().notes.push((self.place, note));
            core.resume(self.root);
            if is_last {
                return Some(Ok(()));
            }
        }
    }
}

impl Root {
    fn prepare(&self, mut memory: Memory) -> Result<(Segments, Memory)> {
        if memory.size() != self.len {
            return Err(Error::invalid(format!("{} bytes were announced, but {} were given", self.len, memory.size())));
        }
        if memory.contiguous().is_none() {
            let mut packed = Memory::allocated(self.len)?;
            packed.copy_from(&memory, self.len, 1);
            memory = packed;
        }
        // SAFETY: the task keeps the memory, and ends only when the segments are idle.
        Ok((unsafe { Segments::new(self.name, memory.contiguous().unwrap_or(Span::EMPTY), true) }, memory))
    }

    fn end_delivery<L: Link>(&mut self, core: &mut Core<L>, tree_index: usize, result: Result<()>) {
        match (self.deliveries[tree_index].take(), &self.value) {
            // The recipient has declined only because the value was withdrawn.
            (Some(op), Some(Err(error))) => core.state.end_composite(op.0, Err(error.clone())),
            (Some(op), _) => core.state.end_composite(op.0, result),
            (None, _) => self.error = self.error.take().or(result.err()),
        }
    }

    fn read_mail<L: Link>(&mut self, core: &mut Core<L>) {
        let Mail { value, notes } = core.state.relays.mail.remove(&self.name.serial).unwrap_or_default();
        if let (Some(value), None) = (value.or_else(|| core.state.check_open().err().map(Err)), &self.value) {
            let value = value.and_then(|memory| self.prepare(memory));
            if let Err(error) = self.value.insert(value) {
                let cause = match error.kind() {
                    ErrorKind::Poisoned(cause) => Some(cause.bytes().take(MAX_CAUSE).collect()),
                    _ => None,
                };
                self.tree.withdraw(cause);
            }
        }
        for (place, note) in notes {
            let rank = self.tree.rank(place);
            match note {
                Ok(Note::Retry(from)) => self.waiting.push((rank, from)),
                Ok(Note::Received) => self.end_delivery(core, place, Ok(())),
                Ok(Note::Declined) => self.end_delivery(core, place, Err(ErrorKind::PeerLeft { rank }.into())),
                Err(ref error) => self.end_delivery(core, place, Err(error.clone())),
                Ok(_) => {}
            }
            self.tree.hear(place, note.unwrap_or(Note::Declined));
        }
    }
}

impl<L: Link> Task<L> for Root {
    fn advance(&mut self, core: &mut Core<L>, itself: TaskId) -> Option<Result<()>> {
        self.read_mail(core);
        for (place, order) in self.tree.take_orders() {
            match order {
                Order::Serve(rank) if place == tree::ROOT => self.waiting.push((rank, 0)),
                order => core.send_slip(self.name.to(self.tree.rank(place), Lane::FromRoot), order),
            }
        }
        let result = match self.value.as_mut()? {
            Ok((segments, _)) => {
                self.waiting.drain(..).for_each(|(rank, from)| segments.serve(rank, from));
                segments.advance(core, itself);
                (self.tree.has_ended() && segments.is_idle()).then(|| self.error.take().map_or(Ok(()), Err))?
            }
            Err(error) => self.tree.has_ended().then(|| Err(error.clone()))?,
        };
        Some(result.map_err(|error| error.during(format!("multicast of {} bytes", self.len))))
    }
}
