//! What is decided once for a step on a node, and how each task's mapping follows from it.

mod allocation;
pub(crate) mod mode;
mod named_gpus;
mod overrides;
mod user_selection;

pub(crate) use named_gpus::{named_gpus, shares_by_index};
pub use overrides::Overrides;
pub(crate) use overrides::{Meaning, WorkerFacts};

use allocation::Allocation;
use named_gpus::claimed_gpus;

use crate::placement::{MAX_GPUS, Placement};
use crate::{Error, ErrorKind, Locality, Mode, Node, Request, Selector, Step, placement};

/// The most tasks that Slurm can start on one node.
const MAX_TASKS: usize = u16::MAX as usize;

/// The plan for one step on one node, from which each task's [`Mapping`] follows.
#[derive(Debug, Clone)]
pub struct Plan<'a> {
    pub(crate) node: &'a Node,
    pub(crate) step: &'a Step,
    pub(crate) overrides: &'a Overrides,
    /// What was asked.
    pub(crate) request: Request,
    /// The mode in force, which is never `auto`.
    pub(crate) mode: Mode,
    pub(crate) allocation: Allocation<'a>,
    /// The variable in which the user chose among the GPUs.
    pub(crate) user_selection: Option<Selector>,
    /// `None` if Slurm's choice stays, or the step keeps its GPUs together.
    pub(crate) placement: Option<Placement>,
}

/// Plans a step on a node. The same facts always give the same plan.
pub fn plan<'a>(node: &'a Node, step: &'a Step, request: Request) -> Result<Plan<'a>, Error> {
    Plan::placed(node, step, request, Overrides::none())
}

impl<'a> Plan<'a> {
    pub(crate) fn placed(
        node: &'a Node,
        step: &'a Step,
        request: Request,
        overrides: &'a Overrides,
    ) -> Result<Self, Error> {
        let mut plan = Self::new(node, step, request, overrides)?;
        if plan.places() {
            plan.placement = Some(plan.place());
        }
        Ok(plan)
    }

    /// The part of the plan that can be made before the tasks have their CPUs.
    pub(crate) fn unplaced(
        node: &'a Node,
        step: &'a Step,
        request: Request,
    ) -> Result<Self, Error> {
        Self::new(node, step, request, Overrides::none())
    }

    fn new(
        node: &'a Node,
        step: &'a Step,
        request: Request,
        overrides: &'a Overrides,
    ) -> Result<Self, Error> {
        if !(1..=MAX_TASKS).contains(&step.tasks) {
            let message = format!(
                "a step has 1 to {MAX_TASKS} tasks on a node, not {}",
                step.tasks
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let indices = if request.mode().maps() {
            &step.gpus[..]
        } else {
            &[]
        };
        let mut allocation = Allocation::new(node, step, indices)?;
        allocation.total += overrides.unseen_gpus;
        let user_selection = allocation
            .vendor
            .and_then(|vendor| user_selection::find(node, step, vendor));
        let mode = match user_selection {
            Some(_) => Mode::Repair,
            None => mode::resolve(request, step, &allocation),
        };
        let plan = Self {
            node,
            step,
            overrides,
            request,
            mode,
            allocation,
            user_selection,
            placement: None,
        };
        if plan.places() && indices.len() > MAX_GPUS {
            let message = format!("{mode} places at most {MAX_GPUS} GPUs on a node");
            return Err(
                Error::new(ErrorKind::Unsupported, message).with_remedy("use --gpu-remap=repair")
            );
        }
        Ok(plan)
    }

    /// Whether it needs a placement.
    pub(crate) fn places(&self) -> bool {
        let is_distributed = !self.step.keeps_all_gpus()
            || (self.allocation.total == 1 && placement::moves_lone_task(self.step, self.request));
        self.mode.places() && is_distributed && !self.step.gpus.is_empty()
    }

    pub(crate) fn place(&self) -> Placement {
        let unknown = Locality::default();
        let gpus = self.allocation.gpus().iter();
        let localities: Vec<_> = gpus
            .map(|allocated| allocated.gpu.map_or(&unknown, |gpu| &gpu.locality))
            .collect();
        let request = self.request.resolved(self.mode);
        let named = match self.overrides.runs_on_each_gpu {
            Some(each) => claimed_gpus(self.step, &self.allocation, each),
            None => named_gpus(self.node, self.step, &self.allocation),
        };
        match named {
            Some(named) => {
                placement::place_as_named(self.node, self.step, request, &localities, &named)
            }
            None => placement::place(self.node, self.step, request, &localities),
        }
    }
}
