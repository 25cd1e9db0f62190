//! A process, described in the terms that the mapping takes.

use crate::mapping::{Mapping, Overrides, Plan};
use crate::{Error, Node, Request, Step, Task};

/// The step and the task that a process is mapped as.
#[derive(Clone)]
pub struct Inferred {
    /// The step, or the group of workers that the process belongs to.
    pub step: Step,
    /// The process.
    pub task: Task,
    pub(super) overrides: Overrides,
}

impl Inferred {
    pub(super) fn new(step: Step, task: Task) -> Self {
        Self {
            step,
            task,
            overrides: Overrides::default(),
        }
    }

    /// What `request` gives the process on this node.
    pub fn map<'a>(&'a self, node: &'a Node, request: Request) -> Result<Mapping<'a>, Error> {
        Plan::placed(node, &self.step, request, &self.overrides)?.map(&self.task)
    }

    /// The number of the step's GPUs, with those that Slurm hides from this task.
    pub(super) fn gpu_count(&self) -> usize {
        self.step.gpus.len() + self.overrides.unseen_gpus
    }
}
