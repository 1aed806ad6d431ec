//! The collectives of one communicator: their selection and their kept schedules.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use polyrail_engine::{CallId, Channel, CommunicatorId, Context, Core, OpId, Signature};
use polyrail_link::unwind::catch_panic;
use polyrail_link::{Error, Link, Result};

use crate::kernel::describe_panic;
use crate::scratch::Supply;
use crate::selection::Selection;
use crate::{
    Arguments, Buffers, Call, Machine, Operation, Root, Run, Schedule, Site, Team, Tuning, Varying, signature,
};

/// The schedules that a communicator keeps, and the steps of the longest. Longer ones take far longer to run than to plan.
const KEPT_RUNS: usize = 32;
const KEPT_STEPS: usize = 16 << 10;

/// A call's place among those with its tag.
#[derive(Debug)]
pub struct Turn {
    pub(crate) communicator: CommunicatorId,
    pub(crate) call: CallId,
    /// Ends when the previous call with its tag has.
    pub(crate) predecessor: Option<OpId>,
}

impl Turn {
    /// Starts the next call with `tag`. Ranks that wait for each other in it compare `signature`.
    #[inline(always)]
    pub fn begin<L: Link>(core: &mut Core<L>, communicator: CommunicatorId, tag: u32, signature: Signature) -> Self {
        let (call, predecessor) = core.begin_call(communicator, tag, signature);
        Self { communicator, call, predecessor }
    }

    /// Ends the call, once its last run has given its result.
    #[inline(always)]
    pub fn end<L: Link>(self, core: &mut Core<L>) {
        core.end_call(self.communicator, self.call);
    }
}

/// What the communicators of one job share on this rank.
struct Job {
    machine: Machine,
    /// The numbers that this rank has drawn.
    drawn: AtomicU64,
    /// Of private and of shared scratch memory.
    supplies: [Supply; 2],
}

#[derive(Default)]
struct State {
    /// The latest last.
    #[expect(clippy::vec_box, reason = "a run is taken out and put back on every call")]
    kept: Vec<Box<Run>>,
}

/// The collectives of one communicator on this rank.
///
/// The unsafe methods need the engine of that communicator, whose lock guards their state.
pub struct Collectives {
    context: Context,
    team: Team,
    site: Arc<Site>,
    tuning: Arc<Tuning>,
    selection: Selection,
    job: Arc<Job>,
    /// A mutex would cost a locked instruction on each side of every small message.
    state: UnsafeCell<State>,
}

// SAFETY: only the holder of one engine's lock reaches the state.
unsafe impl Sync for Collectives {}

impl std::panic::RefUnwindSafe for Collectives {}

impl Collectives {
    /// Those of communicator 0.
    pub fn of_world(machine: Machine, team: Team, tuning: Tuning) -> Self {
        let site = Arc::new(Site::new(&machine, &team, tuning.ranks_per_host));
        let supplies = [Supply::default(), Supply::from_pool(machine.pool.clone())];
        Self::new(Arc::new(Job { machine, drawn: AtomicU64::new(0), supplies }), 0, team, site, Arc::new(tuning))
    }

    /// Those of a new communicator with the same ranks and tuning.
    pub fn duplicate(&self, number: u64) -> Self {
        Self::new(self.job.clone(), number, self.team.clone(), self.site.clone(), self.tuning.clone())
    }

    /// Those of another communicator of the job.
    pub fn derive(&self, number: u64, team: Team, tuning: Tuning) -> Self {
        let site = Arc::new(Site::new(&self.job.machine, &team, tuning.ranks_per_host));
        Self::new(self.job.clone(), number, team, site, Arc::new(tuning))
    }

    fn new(job: Arc<Job>, number: u64, team: Team, site: Arc<Site>, tuning: Arc<Tuning>) -> Self {
        let (context, selection) = (Context::new(number, Channel::Collective), Selection::new(&team, &site, &tuning));
        Self { context, team, site, tuning, selection, job, state: UnsafeCell::default() }
    }

    /// A communicator's number that no rank has drawn before. It is above 0 and below half of all numbers.
    pub fn draw_number(&self, world_rank: usize) -> Result<u64> {
        const RANK_BITS: u32 = 22;
        const MOST: u64 = ((Context::COMMUNICATORS / 2) >> RANK_BITS) - 1;
        let drawn = self.job.drawn.fetch_add(1, Ordering::Relaxed) + 1;
        let refusal = || Error::invalid(format!("a rank makes at most {MOST} communicators in one job"));
        (drawn <= MOST).then_some(drawn << RANK_BITS | world_rank as u64).ok_or_else(refusal)
    }

    /// The ranks.
    #[inline]
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// What the selection was made from.
    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    /// The name of the component that serves `operation`.
    pub fn component(&self, operation: Operation) -> &str {
        self.selection.component(&self.tuning, operation).name()
    }

    /// A digest of the tuning and the selection, which all ranks must share.
    pub fn fingerprint(&self) -> u64 {
        self.selection.fingerprint(&self.tuning)
    }

    /// Checks a call, and has its schedule written. A call that is refused has not happened.
    pub fn plan(&self, arguments: &Arguments, varying: &Varying) -> Result<Box<Run>> {
        let during = |error: Error| error.during(arguments.operation);
        let mut call = Call::new(arguments, varying, &self.team, &self.site, &self.tuning).map_err(during)?;
        let mut schedule = Schedule::new(&call, arguments.input.unwrap_or(0), arguments.output);
        let mut signature = Signature::new(call.operation, []);
        if arguments.has_tag {
            // For the turn's predecessor.
            schedule.wait();
        }
        if call.root != Root::Sibling {
            signature = signature::compute_signature(arguments, &call);
            signature::add_check_messages(arguments, &call, &mut schedule);
            if arguments.input.is_none() && call.operation == Operation::AllToAll {
                call.input = schedule.scratch(call.output.len());
                schedule.copy(call.output, call.input);
            }
            let component = self.selection.component(&self.tuning, call.operation);
            catch_panic(|| component.plan(&call, &mut schedule)).map_err(|message| {
                let name = catch_panic(|| component.name()).unwrap_or("without a name");
                during(describe_panic(&format!("the component {name}"), &message))
            })?;
        }
        let mut run = Box::new(Run::new(self.context, self.team.clone(), *arguments, signature));
        (run.steps, run.scratch_sizes) = schedule.finish();
        run.reusable = varying.sent.is_none() && varying.received.is_none() && run.steps.len() <= KEPT_STEPS;
        Ok(run)
    }

    /// # Safety
    ///
    /// `core` is the communicator's engine.
    #[inline(always)]
    unsafe fn state<'a, L>(&'a self, _core: &'a mut Core<L>) -> &'a mut State {
        // SAFETY: the state is borrowed for no longer than that one engine is.
        unsafe { &mut *self.state.get() }
    }

    /// The schedule of an earlier call with these arguments and equal blocks.
    ///
    /// # Safety
    ///
    /// `core` is the communicator's engine.
    #[inline(always)]
    pub unsafe fn kept<L>(&self, core: &mut Core<L>, arguments: &Arguments) -> Option<Box<Run>> {
        // SAFETY: the caller's promise.
        let kept = &mut unsafe { self.state(core) }.kept;
        let index = kept.iter().rposition(|run| run.arguments == *arguments)?;
        if index + 1 == kept.len() { kept.pop() } else { Some(kept.remove(index)) }
    }

    /// Readies `run` for [`Run::advance`]. The phases of one call share a turn.
    ///
    /// # Safety
    ///
    /// `core` is the communicator's engine, here and in each `advance`. The buffers are initialised and apart, and fit
    /// the run's arguments. Until `advance` has given a result, and for good if the run is then retained, the run is
    /// not dropped, the buffers stay valid, and nothing else writes them or reads the output.
    #[inline(always)]
    pub unsafe fn begin<L: Link>(&self, core: &mut Core<L>, run: &mut Run, turn: &mut Turn, buffers: &Buffers) {
        let plain = run.equipped && core.find_revocation(turn.communicator, core.rank()).is_none();
        let refusal = if plain { None } else { self.prepare(core, run, turn.communicator).err() };
        // SAFETY: the caller's promise.
        unsafe { run.begin(turn, buffers) };
        if let Some(error) = refusal {
            run.fail(core, error);
        }
    }

    #[inline(never)]
    fn prepare<L: Link>(&self, core: &Core<L>, run: &mut Run, communicator: CommunicatorId) -> Result<()> {
        match core.find_revocation(communicator, core.rank()) {
            Some(cause) => Err(cause.clone()),
            None => run.equip(&self.job.supplies),
        }
    }

    /// Takes back a run that has given its result.
    ///
    /// # Safety
    ///
    /// `core` is the communicator's engine.
    #[inline(always)]
    pub unsafe fn end<L>(&self, core: &mut Core<L>, mut run: Box<Run>) {
        // SAFETY: the caller's promise.
        let state = unsafe { self.state(core) };
        if run.is_retained() {
            return std::mem::forget(run);
        }
        if !run.equipped {
            run.unequip(&self.job.supplies);
        }
        if run.reusable {
            if state.kept.len() == KEPT_RUNS {
                state.kept.remove(0);
            }
            state.kept.push(run);
        }
    }
}
