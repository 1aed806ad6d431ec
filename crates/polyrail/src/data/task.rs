//! Submitting tasks.

use polyrail_data::{Candidate, Ledger, Urgency, Use, default_runner};
use polyrail_link::Result;
use smallvec::SmallVec;

use super::access::sealed::List;
use super::pending::Claim;
use super::{Accesses, Flow, Loan, Pending};

/// A task that has not been submitted yet. Made by [`Flow::task`].
#[must_use = "nothing is submitted until `run` or `start` is called"]
pub struct Task<'f, A> {
    flow: &'f Flow,
    accesses: A,
    runner: Option<usize>,
    urgency: Urgency,
}

impl Flow {
    /// Begins a task on these handles. Submitting it is collective in order.
    ///
    /// One rank runs it: by default the owner of what it writes. That rank fetches the inputs, and returns the outputs
    /// to their owners.
    pub fn task<A: Accesses>(&self, accesses: A) -> Task<'_, A> {
        Task { flow: self, accesses, runner: None, urgency: Urgency::default() }
    }

    /// Asks for this rank's own values of these handles, without blocking. Nothing moves, and no other rank takes part.
    /// Dropping the result gives up its place in the order, and changes nothing.
    pub fn acquire<A: Accesses>(&self, accesses: A) -> Result<Pending<A::Loan>> {
        let mut list = List::new(self);
        let loan = accesses.list(&mut list);
        Ok(Pending { claim: Claim::local(self, &list.uses?)?, loan })
    }

    fn submit(&self, list: List<'_>, runner: Option<usize>, urgency: Urgency) -> Result<Option<Claim>> {
        let submit = |uses: &[Use]| {
            let candidates = |ledger: &Ledger| -> SmallVec<[Candidate; 4]> {
                uses.iter().map(|&used| ledger.candidate(used)).collect()
            };
            let policy = self.options().policy.as_ref();
            let runner =
                runner.or_else(|| policy.map(|choose| choose(&self.with(|store, _| candidates(&store.ledger)))));
            self.with(|store, _| {
                let runner = runner.unwrap_or_else(|| default_runner(&candidates(&store.ledger)));
                store.ledger.task(self.space(), uses, runner, urgency)
            })
        };
        let step = list.uses.and_then(|uses| submit(&uses)).map_err(|error| error.during("submitting a task"))?;
        Ok(step.map(|step| Claim::new(self, step)))
    }
}

impl<A: Accesses> Task<'_, A> {
    /// Runs it on that rank.
    pub fn on(self, rank: usize) -> Self {
        Self { runner: Some(rank), ..self }
    }

    /// The priority of its transfers and of its rank's contribution to a reduction, which its executor
    /// [sees](super::Work::priority) too. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { urgency: Urgency { priority, ..self.urgency }, ..self }
    }

    /// Makes its sends of values, and of its rank's contribution to a reduction, end only once their receives have
    /// matched. They never merge into trees.
    pub fn synchronous(self) -> Self {
        Self { urgency: Urgency { synchronous: true, ..self.urgency }, ..self }
    }

    /// Submits it, with `body` to [run](Pending::run) on the chosen rank.
    ///
    /// # Errors
    ///
    /// Only if the task makes no sense, and then nothing is submitted. [`Flow::wait_all`] reports later failures.
    pub fn run(self, body: impl for<'a> FnOnce(<A::Loan as Loan>::Data<'a>) + Send + 'static) -> Result<()> {
        if let Some(pending) = self.start()? {
            pending.run(body);
        }
        Ok(())
    }

    /// The same for a body that can fail.
    pub fn try_run(
        self,
        body: impl for<'a> FnOnce(<A::Loan as Loan>::Data<'a>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        if let Some(pending) = self.start()? {
            pending.try_run(body);
        }
        Ok(())
    }

    /// Submits it without a body. The chosen rank gets the claim on its data, and all others `None`. Dropping the
    /// claim fails the task, and poisons what it should have written.
    pub fn start(self) -> Result<Option<Pending<A::Loan>>> {
        let mut list = List::new(self.flow);
        let loan = self.accesses.list(&mut list);
        Ok(self.flow.submit(list, self.runner, self.urgency)?.map(|claim| Pending { claim, loan }))
    }
}
