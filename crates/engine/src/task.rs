//! Operations that are made of other operations, such as collectives.

use polyrail_link::{Link, Result};

use crate::op::{Notify, Role};
use crate::{Core, OpId};

/// A state machine that the engine drives, under its lock, whoever polls.
pub trait Task<L>: Send {
    /// Posts what can be posted and takes what has ended. Returns the result once none of its operations is left.
    ///
    /// Otherwise it has called [`Core::resume_on`] for an operation that it waits for. It may be advanced early.
    fn advance(&mut self, core: &mut Core<L>, itself: TaskId) -> Option<Result<()>>;
}

/// A task that is running.
#[derive(Clone, Copy, Debug)]
pub struct TaskId(u32);

pub(crate) struct Running<L> {
    /// `None` while it is being advanced.
    task: Option<Box<dyn Task<L>>>,
    op: u32,
}

impl<L: Link> Core<L> {
    /// Starts a task, and advances it once.
    pub fn spawn(&mut self, task: Box<dyn Task<L>>) -> OpId {
        self.spawn_named(task).0
    }

    /// The same, for a caller that will [resume](Self::resume) the task itself.
    pub(crate) fn spawn_named(&mut self, task: Box<dyn Task<L>>) -> (OpId, TaskId) {
        let op = self.state.admit_local(Role::Task);
        let id = TaskId(self.tasks.insert(Running { task: Some(task), op }) as u32);
        self.resume(id);
        (OpId(op), id)
    }

    /// Advances a task now, or as soon as the task that is being advanced has returned.
    pub fn resume(&mut self, task: TaskId) {
        self.state.runnable.push_back(task.0);
        self.run_tasks();
        self.settle();
    }

    /// Lets every task see that the rank is shutting down.
    pub(crate) fn resume_all(&mut self) {
        self.state.runnable.extend(self.tasks.iter().map(|(id, _)| id as u32));
        self.run_tasks();
        self.settle();
    }

    /// Advances `task` when `op` has ended.
    pub fn resume_on(&mut self, op: OpId, task: TaskId) {
        self.set_notify(op, Notify::Task(task.0));
    }

    /// Whether any task is running, or the service is busy.
    pub fn has_tasks(&self) -> bool {
        !self.tasks.is_empty() || self.state.desk.busy
    }

    pub(crate) fn run_tasks(&mut self) {
        if self.state.runnable.is_empty() || std::mem::replace(&mut self.in_task, true) {
            return;
        }
        while let Some(id) = self.state.runnable.pop_front() {
            let Some(mut task) = self.tasks.get_mut(id as usize).and_then(|running| running.task.take()) else {
                continue;
            };
            match task.advance(self, TaskId(id)) {
                None => self.tasks[id as usize].task = Some(task),
                Some(result) => {
                    let op = self.tasks.remove(id as usize).op;
                    self.state.end_composite(op, result);
                    if self.state.retained {
                        std::mem::forget(task);
                    }
                }
            }
        }
        self.in_task = false;
    }
}
