//! Carrying out a schedule on the engine.

use std::sync::{Arc, OnceLock};

use polyrail_engine::{CommunicatorId, Context, Core, Envelope, Layout, Memory, OpId, Outgoing, Pattern, Posted};
use polyrail_engine::{Signature, Target};
use polyrail_link::{Error, ErrorKind, Link, Result, Span};

use crate::region::Buffer;
use crate::schedule::{Place, Step};
use crate::scratch::{self, Scratch, Supply};
use crate::{Arguments, Kernel, Side, Team, Turn};

/// The program's side of a call.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// What it reads.
    pub input: Span,
    /// What it reads and writes.
    pub output: Span,
    /// Its reduction.
    pub kernel: Option<Kernel>,
}

#[derive(Clone, Copy)]
struct Pending {
    op: OpId,
    peer: usize,
    step: usize,
    /// The bytes that a receive must get. `None` for a send.
    expected: Option<usize>,
}

/// A schedule, and how far it has come.
pub struct Run {
    pub(crate) arguments: Arguments,
    /// Whether `arguments` says all that the schedule depends on.
    pub(crate) reusable: bool,
    signature: Signature,
    /// The private and the shared.
    pub(crate) scratch_sizes: [usize; 2],
    scratch: [Scratch; 2],
    /// Whether it has all its scratch memory, for good.
    pub(crate) equipped: bool,
    pub(crate) steps: Box<[Step]>,
    context: Context,
    team: Team,

    communicator: CommunicatorId,
    tag: u64,
    /// By [`Buffer`].
    spans: [Span; 4],
    kernel: Option<Kernel>,
    next: usize,
    pending: Vec<Pending>,
    error: Option<Error>,
    /// What went wrong with a reduction that ran inside the engine.
    fault: Arc<OnceLock<Error>>,
    retained: bool,
}

impl Run {
    pub(crate) fn new(context: Context, team: Team, arguments: Arguments, signature: Signature) -> Self {
        Self {
            arguments,
            reusable: false,
            signature,
            scratch_sizes: [0; 2],
            scratch: Default::default(),
            equipped: false,
            steps: Box::default(),
            context,
            team,
            communicator: CommunicatorId::default(),
            tag: 0,
            spans: [Span::EMPTY; 4],
            kernel: None,
            next: 0,
            pending: Vec::new(),
            error: None,
            fault: Arc::default(),
            retained: false,
        }
    }

    /// # Safety
    ///
    /// As for [`Collectives::begin`](crate::Collectives::begin).
    #[inline(always)]
    pub(crate) unsafe fn begin(&mut self, turn: &mut Turn, buffers: &Buffers) {
        (self.spans[0], self.spans[1]) = (buffers.input, buffers.output);
        (self.communicator, self.tag) = (turn.communicator, turn.call.to_tag(self.signature));
        (self.kernel, self.next) = (buffers.kernel, 0);
        if let Some(op) = turn.predecessor.take() {
            self.pending.push(Pending { op, peer: 0, step: 0, expected: None });
        }
    }

    /// What its messages say of its arguments.
    #[inline(always)]
    pub fn signature(&self) -> Signature {
        self.signature
    }

    /// Gets it its scratch memory.
    pub(crate) fn equip(&mut self, supplies: &[Supply; 2]) -> Result<()> {
        for (kind, supply) in supplies.iter().enumerate() {
            supply.provide(&mut self.scratch[kind], self.scratch_sizes[kind])?;
            self.spans[Buffer::Scratch as usize + kind] = self.scratch[kind].span();
        }
        self.equipped = self.scratch_sizes.iter().all(|&bytes| bytes <= scratch::KEPT);
        Ok(())
    }

    /// Gives back the scratch memory that it only borrowed.
    #[inline(never)]
    pub(crate) fn unequip(&mut self, supplies: &[Supply; 2]) {
        supplies.iter().zip(&mut self.scratch).for_each(|(supply, scratch)| supply.reclaim(scratch));
    }

    /// The operations that it waits for.
    pub fn awaited(&self) -> impl Iterator<Item = OpId> + '_ {
        self.pending.iter().map(|pending| pending.op)
    }

    /// Whether a rail may still touch its memory, which must then never be freed.
    #[inline]
    pub fn is_retained(&self) -> bool {
        self.retained
    }

    /// Takes every step that it can. Returns the result once none of its operations is left.
    #[inline]
    pub fn advance<L: Link>(&mut self, core: &mut Core<L>) -> Option<Result<()>> {
        while let Some(step) = self.steps.get(self.next) {
            let outcome = match *step {
                Step::Send { peer, from } => self.send(core, peer, from),
                Step::Receive { peer, into } => {
                    // SAFETY: `begin`'s promise, and the schedule keeps other steps off it until the receive is taken.
                    let memory = unsafe { Memory::span(self.span(into)) };
                    self.receive(core, peer, Target { memory, element: 1 }, into.len)
                }
                Step::Absorb { peer, side, ours, into } => self.absorb(core, peer, side, ours, into),
                Step::Copy { from, into } => {
                    // SAFETY: `begin`'s promise; the schedule has waited for both, and they are apart and of one length.
                    unsafe { self.span(into).write(self.span(from).bytes()) };
                    Ok(())
                }
                Step::Combine { left, right, into } => {
                    // SAFETY: as for a copy.
                    unsafe { self.kernel().combine([self.span(left), self.span(right)], self.span(into)) }
                }
                Step::Wait { sends_before, for_receives } => match self.collect(core, sends_before, for_receives) {
                    Ok(false) => return None,
                    ended => ended.map(drop),
                },
            };
            match outcome {
                Ok(()) => self.next += 1,
                Err(error) => self.fail(core, error),
            }
        }
        Some(self.error.take().map_or(Ok(()), Err))
    }

    #[inline(always)]
    fn span(&self, place: Place) -> Span {
        self.spans[place.buffer as usize].part(place.offset, place.len)
    }

    #[inline(always)]
    fn kernel(&self) -> Kernel {
        self.kernel.expect("only the schedule of a reduction combines")
    }

    #[inline(always)]
    fn send<L: Link>(&mut self, core: &mut Core<L>, peer: usize, from: Place) -> Result<()> {
        let to = Outgoing { may_linger: false, ..Outgoing::new(self.context, peer, self.tag) };
        // SAFETY: `begin`'s promise, and the schedule writes none of it until the send is taken.
        if let Posted::Op(op) = core.send(to, unsafe { Memory::span(self.span(from)) }) {
            self.pending.push(Pending { op, peer, step: self.next, expected: None });
            core.add_call_operation(self.communicator, op);
        }
        core.find_revocation(self.communicator, peer).map_or(Ok(()), |cause| Err(cause.clone()))
    }

    #[inline(always)]
    fn receive<L: Link>(&mut self, core: &mut Core<L>, peer: usize, target: Target, len: usize) -> Result<()> {
        let op = core.receive(self.pattern(peer), target);
        self.pending.push(Pending { op, peer, step: self.next, expected: Some(len) });
        core.add_call_operation(self.communicator, op);
        // What the peer sent before it revoked still counts.
        if let Some(cause) = core.find_revocation(self.communicator, peer).cloned() {
            core.cancel(op, cause);
        }
        Ok(())
    }

    #[inline(always)]
    fn pattern(&self, peer: usize) -> Pattern {
        Pattern::exact(self.context, peer, self.tag)
    }

    #[inline(never)]
    fn absorb<L: Link>(&mut self, core: &mut Core<L>, peer: usize, side: Side, ours: Place, into: Place) -> Result<()> {
        let (element, kernel, fault) = (self.arguments.element, self.kernel(), self.fault.clone());
        let memory = Memory::layout(Box::new(Absorber {
            side,
            ours: self.span(ours),
            into: self.span(into),
            element,
            kernel,
            fault,
        }));
        self.receive(core, peer, Target { memory, element: element as u32 }, into.len)
    }

    /// Takes what has ended. Returns whether the wait is over.
    #[inline(always)]
    fn collect<L: Link>(&mut self, core: &mut Core<L>, sends_before: usize, for_receives: bool) -> Result<bool> {
        let (mut index, mut over) = (0, true);
        while let Some(&pending) = self.pending.get(index) {
            if !core.is_done(pending.op) {
                over &= if pending.expected.is_some() { !for_receives } else { pending.step >= sends_before };
                index += 1;
                continue;
            }
            self.pending.swap_remove(index);
            let result = core.reap(pending.op).map_or_else(|| self.take(core, pending.op), Ok);
            let agrees = |envelope: &Envelope| {
                pending.expected.is_none_or(|len| envelope.len == len && envelope.tag == self.tag)
            };
            if !result.as_ref().is_ok_and(|envelope| agrees(envelope) || core.is_dry_run()) {
                return Err(self.explain(core, pending, result));
            }
        }
        self.fault.get().filter(|_| self.error.is_none()).map_or(Ok(over), |fault| Err(fault.clone()))
    }

    #[inline(never)]
    fn take<L: Link>(&mut self, core: &mut Core<L>, op: OpId) -> Result<Envelope> {
        let outcome = core.take(op).expect("the operation has ended");
        self.retained |= outcome.retained;
        outcome.result
    }

    /// Why an operation did not go as the schedule has it.
    #[cold]
    fn explain<L: Link>(&self, core: &mut Core<L>, pending: Pending, result: Result<Envelope>) -> Error {
        let Pending { peer, expected, .. } = pending;
        let message = result.or_else(|error| match error.kind() {
            // A sender that has noticed first takes its message back.
            &ErrorKind::BufferTooSmall { message: len, .. } | &ErrorKind::PartialElement { message: len, .. } => {
                Ok(core.probe(self.pattern(peer)).ok().flatten().unwrap_or(Envelope { peer, tag: self.tag, len }))
            }
            _ => Err(core.find_revocation(self.communicator, peer).cloned().unwrap_or(error)),
        });
        let message = match message {
            Ok(message) => message,
            Err(error) => return error,
        };
        let (rank, remote, expected) = (core.rank(), Signature::of_tag(message.tag), expected.unwrap_or(0));
        let cause = if remote.operation() == self.signature.operation() && message.len != expected {
            format!(
                "ranks disagree on the length: rank {peer} sent {} bytes where rank {rank} expected {expected}",
                message.len
            )
        } else {
            self.signature.describe_mismatch(rank, remote, peer)
        };
        Error::from(ErrorKind::Mismatch(cause)).with_peer(peer)
    }

    /// Gives up, tells the other ranks, and leaves only the last wait to take.
    #[cold]
    pub(crate) fn fail<L: Link>(&mut self, core: &mut Core<L>, error: Error) {
        (self.next, self.reusable) = (self.steps.len() - 1, false);
        if self.error.is_none() {
            self.awaited().for_each(|op| core.cancel(op, error.clone()));
            core.revoke(self.communicator, self.team.everyone(), &error);
            self.error = Some(error.during(self.arguments.operation));
        }
    }
}

/// Memory that reduces what is written to it.
struct Absorber {
    side: Side,
    ours: Span,
    into: Span,
    element: usize,
    kernel: Kernel,
    fault: Arc<OnceLock<Error>>,
}

impl Layout for Absorber {
    fn size(&self) -> usize {
        self.into.len()
    }

    fn read(&self, _: usize, _: usize, _: &mut Vec<u8>) {
        unreachable!("a collective's receive is never sent from or given back");
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        if !offset.is_multiple_of(self.element) || !bytes.len().is_multiple_of(self.element) {
            self.fault.get_or_init(|| Error::transport("a rail's chunks are smaller than one element"));
            return;
        }
        let operands = self.side.order(Span::of(bytes), self.ours.part(offset, bytes.len()));
        // SAFETY: the run's memory outlives its receives, and the schedule waits for this one before any other step.
        let combine = || unsafe { self.kernel.combine(operands, self.into.part(offset, bytes.len())) };
        if let Some(Err(error)) = self.fault.get().is_none().then(combine) {
            self.fault.get_or_init(|| error);
        }
    }
}
