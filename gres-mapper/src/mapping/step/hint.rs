//! The `hint` line of an audit: how many tasks the flag could help. Unlike the default's test, it reads the node.

use super::facts_needed::FactsNeeded;
use super::local_step::NodeSource;
use crate::mapping::plan::Plan;
use crate::model::tally::Tally;
use crate::placement::Nearness;
use crate::slurm::log::{Entry, Hint};
use crate::slurm::{Binding, StepFacts, adopt_slurm_names};
use crate::{Error, Node, Request, Step, Task};

/// The counters of the tally.
const CONFINED_TASKS: usize = 0;
const FAR_TASKS: usize = 1;
const COUNTERS: usize = 2;

/// Counts the tasks of one step on one node. They inherit it through `fork`.
pub struct HintCounter {
    step: Step,
    /// The node.
    pub node: Node,
    tally: Tally,
}

impl HintCounter {
    /// In `user_init`. `None` for a step without GPUs, or whose tasks have no peers on the node.
    pub fn begin(facts: &StepFacts, source: &impl NodeSource) -> Result<Option<Self>, Error> {
        let mut step = facts.step();
        step.gpus = facts.gpus()?;
        if step.gpus.is_empty() || step.keeps_all_gpus() {
            return Ok(None);
        }
        let mut needed = FactsNeeded::new(Request::default(), Binding::None);
        needed.topology = true;
        let mut node = source.read_node(&step, needed)?;
        adopt_slurm_names(&mut node, &step);
        let tally = Tally::new(step.tasks, COUNTERS, |count| source.share(count));
        Ok(tally.map(|tally| Self { step, node, tally }))
    }

    /// In `task_init`. The last task to start gets the line.
    pub fn start_task(&self, task: &Task) -> Option<Entry> {
        // A task that cannot be mapped, such as one in a container without GPUs, is not counted.
        let _ = self.count(task);
        self.tally.finish_task().then(|| self.report())?
    }

    fn count(&self, task: &Task) -> Result<(), Error> {
        let plan = Plan::unplaced(&self.node, &self.step, Request::default())?;
        let mapping = plan.map(task)?;
        if plan.allocation.reachable(&task.open).len() < plan.allocation.total {
            self.tally.add(CONFINED_TASKS);
        }
        let localities: Vec<_> = mapping.own_gpus.iter().map(|gpu| &gpu.locality).collect();
        let nearness = Nearness::of(&self.node, &task.cpus, &localities);
        if nearness.is_some_and(|nearness| !nearness.is_near()) {
            self.tally.add(FAR_TASKS);
        }
        Ok(())
    }

    /// The line, once. If a task dies before it is counted, the `exit` hook asks for the line.
    pub fn report(&self) -> Option<Entry> {
        let hint = Hint {
            tasks: self.step.tasks,
            confined: self.tally.get(CONFINED_TASKS),
            far: self.tally.get(FAR_TASKS),
        };
        (hint.confined + hint.far > 0 && self.tally.claim_report()).then_some(Entry::Hint(hint))
    }
}
