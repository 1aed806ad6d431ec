//! Running a collective on the engine: in a blocking call, or as a task that whoever polls advances.

use std::sync::Arc;

use bytemuck::Pod;
use polyrail_collectives::{Apply, Arguments, Buffers, Collectives, Kernel, Operation, Run, Turn, Varying};
use polyrail_engine::{CommunicatorId, OpId, Posted, Signature, Task, TaskId};
use polyrail_link::{Error, ErrorKind, Result, Span};

use super::{Blocks, Ragged};
use crate::Comm;
use crate::engine::Core;
use crate::rails::AnyRail;
use crate::waiting::wait_for_good;

/// One call, with its types erased.
pub struct Order {
    pub(super) tag: u32,
    pub(super) arguments: Arguments,
    pub(super) input: Span,
    pub(super) output: Span,
    pub(super) apply: Option<Apply>,
    pub(super) varying: Option<Box<Varying>>,
    /// Where the output goes, if its counts are to be discovered.
    pub(super) unknown: Option<Unknown>,
}

impl Order {
    /// # Safety
    ///
    /// As for [`Kernel::new`].
    #[inline(always)]
    pub(super) unsafe fn kernel<R>(&self, reduction: &R) -> Option<Kernel> {
        // SAFETY: the caller's promise.
        self.apply.map(|apply| unsafe { Kernel::new(reduction, apply) })
    }

    #[inline(always)]
    fn buffers(&self, kernel: Option<Kernel>) -> Buffers {
        Buffers { input: self.input, output: self.output, kernel }
    }

    #[inline(never)]
    fn plan(&self, collectives: &Collectives) -> Result<Box<Run>> {
        collectives.plan(&self.arguments, self.varying.as_deref().unwrap_or(&Varying::default()))
    }
}

/// A [`Ragged`] whose lifetime is tracked elsewhere.
pub(super) struct Unknown {
    ragged: *mut (),
    fill: unsafe fn(*mut (), &[usize]) -> Option<Span>,
}

// SAFETY: it holds plain data, which only its task touches.
unsafe impl Send for Unknown {}

impl Unknown {
    pub(super) fn new<T: Pod>(ragged: &mut Ragged<T>) -> Self {
        unsafe fn fill<T: Pod>(ragged: *mut (), counts: &[usize]) -> Option<Span> {
            // SAFETY: it was made from this type, and is the task's until that ends.
            let ragged = unsafe { &mut *ragged.cast::<Ragged<T>>() };
            let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count))?;
            *ragged = Ragged { values: bytemuck::try_zeroed_vec(total).ok()?, counts: counts.to_vec() };
            Some(Span::of_mut(&mut ragged.values))
        }
        Self { ragged: std::ptr::from_mut(ragged).cast(), fill: fill::<T> }
    }
}

/// A first phase, in which each rank learns the counts that it will receive.
struct Discovery {
    order: Order,
    told: Vec<usize>,
    heard: Vec<usize>,
}

impl Discovery {
    /// Also returns the order of that phase.
    fn new(comm: &Comm, order: Order) -> Result<(Box<Self>, Order)> {
        let (team, Arguments { operation, root, .. }) = (comm.0.collectives.team(), order.arguments);
        order.arguments.check_element().map_err(|error| error.during(operation))?;
        let is_root = comm.is_root(root);
        let (counting, heard) = match operation {
            Operation::GatherVarying => (Operation::Gather, if is_root { team.peer_count() } else { 0 }),
            Operation::ScatterVarying => (Operation::Scatter, 1),
            Operation::AllGatherVarying => (Operation::AllGather, team.peer_count()),
            _ => (Operation::AllToAll, team.peer_count()),
        };
        let input = order.arguments.input.unwrap_or(0);
        let told = match order.varying.as_ref().and_then(|varying| varying.sent.as_ref()) {
            Some(_) if operation == Operation::ScatterVarying && !is_root => Vec::new(),
            Some(blocks) => {
                Varying::check_sent(blocks, input, team.peer_count()).map_err(|error| error.during(operation))?;
                blocks.iter().map(ExactSizeIterator::len).collect()
            }
            None => vec![input],
        };
        let (element, input, output) = (size_of::<usize>(), Some(told.len()), heard);
        let arguments = Arguments { operation: counting, element, input, output, ..order.arguments };
        let mut discovery = Box::new(Self { told, heard: vec![0; heard], order });
        let (tag, input, output) = (discovery.order.tag, Span::of(&discovery.told), Span::of_mut(&mut discovery.heard));
        Ok((discovery, Order { tag, arguments, input, output, apply: None, varying: None, unknown: None }))
    }

    /// The signature of the whole call, whose first phase is `counting`.
    fn combine_signature(&self, counting: &Run) -> Signature {
        let Arguments { operation, element, .. } = self.order.arguments;
        Signature::new(operation, [element, counting.signature().to_bits()])
    }

    /// The order of the second phase.
    ///
    /// # Safety
    ///
    /// The order's `Ragged` is still valid.
    unsafe fn conclude(self) -> Result<Order> {
        let Self { mut order, heard, .. } = self;
        let Unknown { ragged, fill } = order.unknown.take().expect("only an unknown output is discovered");
        let blocks = usize::ranges(&heard);
        order.arguments.output = blocks.last().map_or(0, |block| block.end);
        let bytes = order.arguments.output.saturating_mul(order.arguments.element);
        let refusal = || Error::from(ErrorKind::OutOfMemory { bytes }).during(order.arguments.operation);
        // SAFETY: the caller's promise.
        order.output = unsafe { fill(ragged, &heard) }.ok_or_else(refusal)?;
        order.varying.get_or_insert_default().received = Some(blocks);
        Ok(order)
    }
}

/// A collective that no call waits in.
struct Started {
    collectives: Arc<Collectives>,
    /// Retained, so that the communicator outlives the collective.
    communicator: CommunicatorId,
    /// `None` once the call has ended.
    turn: Option<Turn>,
    run: Option<Box<Run>>,
    discovery: Option<Box<Discovery>>,
    /// The program's reduction, if it holds anything.
    reduction: Option<Box<dyn Send>>,
}

impl Started {
    fn second_phase(&mut self, core: &mut Core, discovery: Discovery) -> Result<()> {
        // SAFETY: the task's memory stays valid until it ends, and `core` is its engine.
        unsafe {
            let order = discovery.conclude()?;
            let run = self.run.insert(order.plan(&self.collectives)?);
            self.collectives.begin(
                core,
                run,
                self.turn.as_mut().expect("the call has not ended"),
                &order.buffers(None),
            );
        }
        Ok(())
    }
}

impl Task<AnyRail> for Started {
    fn advance(&mut self, core: &mut Core, itself: TaskId) -> Option<Result<()>> {
        let run = self.run.as_mut()?;
        let Some(mut result) = run.advance(core) else {
            run.awaited().for_each(|op| core.resume_on(op, itself));
            return None;
        };
        // SAFETY: `core` is the engine that the task was spawned on.
        unsafe { self.collectives.end(core, self.run.take()?) };
        if let Some(discovery) = self.discovery.take_if(|_| result.is_ok()) {
            result = self.second_phase(core, *discovery);
            match &result {
                Ok(()) => return self.advance(core, itself),
                Err(error) => core.revoke(self.communicator, self.collectives.team().everyone(), error),
            }
        }
        self.turn.take()?.end(core);
        core.release_communicator(self.communicator);
        // What is the program's may do anything when it is dropped, so that must not happen under the lock.
        if self.reduction.is_some() || self.collectives.tuning().has_added() {
            let programs = (self.reduction.take(), self.collectives.clone());
            core.defer(Box::new(move |_| drop(programs)));
        }
        Some(result)
    }
}

/// The schedule that was planned for this call, or one that was kept from an earlier one.
///
/// # Safety
///
/// `core` is the communicator's engine.
#[inline(always)]
unsafe fn schedule(
    collectives: &Collectives,
    core: &mut Core,
    order: &Order,
    planned: Option<Box<Run>>,
) -> Option<Box<Run>> {
    // SAFETY: the caller's promise.
    planned.or_else(|| order.varying.is_none().then(|| unsafe { collectives.kept(core, &order.arguments) })?)
}

impl Comm {
    /// A component's panic may strike only some ranks, so the others must hear of it.
    #[inline(never)]
    fn plan(&self, order: &Order) -> Result<Box<Run>> {
        let resign = |error: &Error| {
            if matches!(error.kind(), ErrorKind::Panicked(_)) {
                self.resign(error);
            }
        };
        order.plan(&self.0.collectives).inspect_err(resign)
    }

    /// # Safety
    ///
    /// The order's memory and the kernel are valid, and nothing else uses them, until this returns.
    #[inline(never)]
    pub(super) unsafe fn run_collective(&self, order: &Order, kernel: Option<Kernel>) -> Result<()> {
        let (collectives, mut planned) = (&*self.0.collectives, None);
        loop {
            let (mut running, mut retained) = (None::<(Box<Run>, Turn)>, false);
            let result = self.until(
                #[inline(always)]
                |core, waker| {
                    let (run, _) = match &mut running {
                        Some(running) => running,
                        // SAFETY: the caller's promise, and `core` is the communicator's.
                        None => unsafe {
                            let Some(mut run) = schedule(collectives, core, order, planned.take()) else {
                                return Some(None);
                            };
                            let mut turn = Turn::begin(core, self.0.id, order.tag, run.signature());
                            collectives.begin(core, &mut run, &mut turn, &order.buffers(kernel));
                            running.insert((run, turn))
                        },
                    };
                    let Some(result) = run.advance(core) else {
                        waker.into_iter().for_each(|waker| run.awaited().for_each(|op| core.wake_on(op, waker)));
                        return None;
                    };
                    retained = run.is_retained();
                    let (run, turn) = running.take()?;
                    // SAFETY: `core` is the communicator's.
                    unsafe { collectives.end(core, run) };
                    turn.end(core);
                    Some(Some(result))
                },
            );
            match result {
                _ if retained => wait_for_good(),
                Some(result) => return result,
                // Outside the lock, since a large schedule takes a while.
                None => planned = Some(self.plan(order)?),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`run_collective`](Self::run_collective).
    pub(super) unsafe fn run_discovery(&self, order: Order) -> Result<()> {
        // SAFETY: the caller's promise, and `run` returns only once the memory is free.
        let op = unsafe { self.start_collective(order, None, None) }?;
        self.run(None, |_| Posted::Op(op)).map_or(Ok(()), |outcome| outcome.result.map(drop))
    }

    /// # Safety
    ///
    /// The order's memory is valid, and nothing else uses it, until the outcome has been taken. The kernel is valid for
    /// as long as `reduction` lives.
    pub(super) unsafe fn start_collective(
        &self,
        order: Order,
        kernel: Option<Kernel>,
        mut reduction: Option<Box<dyn Send>>,
    ) -> Result<OpId> {
        let collectives = &self.0.collectives;
        let (mut discovery, order) = match order.unknown {
            Some(_) => Discovery::new(self, order).map(|(discovery, first)| (Some(discovery), first))?,
            None => (None, order),
        };
        let (mut planned, mut op) = (None, None);
        loop {
            // SAFETY: the caller's promise, and `core` is the communicator's.
            self.driver().hand_over(|core| unsafe {
                let Some(mut run) = schedule(collectives, core, &order, planned.take()) else { return };
                let signature =
                    discovery.as_ref().map_or(run.signature(), |discovery| discovery.combine_signature(&run));
                let (communicator, mut turn) = (self.0.id, Turn::begin(core, self.0.id, order.tag, signature));
                collectives.begin(core, &mut run, &mut turn, &order.buffers(kernel));
                core.retain_communicator(communicator);
                let (collectives, discovery, reduction) = (collectives.clone(), discovery.take(), reduction.take());
                let (turn, run) = (Some(turn), Some(run));
                op = Some(core.spawn(Box::new(Started { collectives, communicator, turn, run, discovery, reduction })));
            });
            match op {
                Some(op) => return Ok(op),
                None => planned = Some(self.plan(&order)?),
            }
        }
    }
}
