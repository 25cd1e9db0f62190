//! Finds the GPUs to distribute among a process and its peers: those of the Slurm step, the launcher or the
//! workstation.

use super::inferred::Inferred;
use super::node_view::{HostFacts, NodeView};
use super::{Process, cpus};
use crate::mapping::{
    Outcome, Plan, Start, WorkerFacts, decide_task, leftovers, resolve_without_node,
};
use crate::{
    Environment, Error, GresIndex, GresSet, List, Request, Selector, Step, StepKind, Task,
};

impl Process {
    /// Describes this process as a task of a step, and keeps any choice of GPUs that its script has made.
    fn as_chosen(&self, here: &NodeView, request: Request) -> Result<Inferred, Error> {
        if let Some(claim) = &self.claim {
            return Ok(self.as_run(claim, here));
        }
        if request.spare_first() && self.local_size() == 0 {
            let cause = "spare-first needs the number of this node's workers";
            return Err(Error::ambiguous(cause, "export LOCAL_WORLD_SIZE"));
        }
        self.verify_lists(here)?;
        let mut inferred = self.as_task(here)?;
        if request.spare_last() && self.local_size() == 0 {
            // The number of workers is unknown. Treat a worker whose rank exceeds the GPUs as the last worker.
            inferred.task.rank = self.local_rank();
            inferred.step.tasks = inferred.step.tasks.max(self.local_rank() + 1);
        }
        // HIP's list only indexes ROCr's list, which is the one that we write.
        if self.scripts_selectors(here) != [Selector::Hip] {
            if let Some(chosen) = self.narrowed(here, &inferred) {
                inferred.overrides.bound_gpus = Some(chosen);
                inferred.overrides.keeps_variables = true;
            }
        }
        Ok(inferred)
    }

    /// Describes this process when the node cannot be read. Then only an unbound task knows its step's GPUs, from its
    /// variables.
    fn as_unread(&self) -> Inferred {
        let task = Task::new(self.local_rank(), Vec::new(), self.env.clone());
        let mut step = Step::new(GresSet::default(), self.local_size());
        step.env = self.without_leftovers();
        match (&self.slurm, self.worker) {
            (Some(slurm), None) => {
                step = slurm.step(self);
                if step.options.tres_bind.is_empty() && self.record.is_none() {
                    step.gpus = slurm.listed_by_slurm(&self.env);
                }
            }
            (_, Some(_)) => {}
            (None, None) => step.kind = StepKind::Standalone,
        }
        let mut inferred = Inferred::new(step, task);
        inferred.overrides.worker = self.worker.map(|worker| worker.launched(&self.env));
        inferred
    }

    /// Maps this process. `here` is the node, or the reason why it could not be read.
    pub fn outcome(
        &self,
        here: Result<&NodeView, Error>,
        request: Request,
        host: HostFacts,
    ) -> Outcome {
        let inferred = here.and_then(|here| Ok((&here.node, self.as_chosen(here, request)?)));
        let (
            node,
            Inferred {
                mut step,
                mut task,
                overrides,
            },
        ) = match inferred {
            Ok((node, inferred)) => (Ok(node), inferred),
            Err(error) => (Err(error), self.as_unread()),
        };
        step.host.driver = host.driver;
        step.options.first_node = host.first_node;
        task.env_file = host.env_file;
        task.mps = host.mps;
        task.keeps_torchrun_local = host.keeps_torchrun_local;

        let plan = node.and_then(|node| Plan::placed(node, &step, request, &overrides));
        let plan = plan.as_ref().map_err(Clone::clone);
        let mode = plan
            .as_ref()
            .map_or(resolve_without_node(request, &step), |plan| plan.mode);
        let has_chosen = overrides.keeps_variables
            || plan
                .as_ref()
                .is_ok_and(|plan| plan.user_selection.is_some());
        let mut outcome = if self.is_mapped_with(request) {
            Outcome::Start(Start::default())
        } else {
            decide_task(request, mode, &step, &overrides, plan, &task).outcome
        };
        if let Outcome::Start(start) = &mut outcome {
            start.changes.splice(..0, self.restored.clone());
            let gpus = overrides
                .bound_gpus
                .as_ref()
                .map_or(step.gpus.len(), Vec::len);
            if self.lacks_rank_for(request) && gpus > 1 && !has_chosen {
                start.warnings.push(format!(
                    "exec found no rank, so the program keeps all {gpus} GPUs; to give each run one GPU, use \
                     'gpu-remap exec --claim -- PROGRAM', or start the runs with srun, mpirun or torchrun"
                ));
            }
        }
        outcome
    }

    /// Describes this process as a task of a step.
    pub fn as_task(&self, here: &NodeView) -> Result<Inferred, Error> {
        let Some(worker) = self.worker else {
            return self.as_lone_or_slurm_task(here);
        };
        let shared_gpus = match self.own_record() {
            Some(record) => record.bound.to_vec(),
            None => self.launchers_gpus(here)?,
        };
        let (size, rank) = match worker.size {
            // The number of workers is unknown, so they take the GPUs in turn.
            0 => (
                shared_gpus.len().max(1),
                worker.rank % shared_gpus.len().max(1),
            ),
            size => (size, worker.rank),
        };
        Ok(self.as_worker(shared_gpus, size, rank, worker.launched(&self.env), here))
    }

    /// Describes worker `rank` of `size` workers that divide `shared_gpus` among themselves.
    pub(super) fn as_worker(
        &self,
        shared_gpus: Vec<GresIndex>,
        size: usize,
        rank: usize,
        facts: WorkerFacts,
        here: &NodeView,
    ) -> Inferred {
        let mut inferred = self.sharing(shared_gpus, size, rank, here);
        if self.slurm.is_some() {
            inferred.step.kind = StepKind::Tasks;
        }
        let step_gpus = self.of_slurm_task(here).unwrap_or_default();
        cpus::describe_workers(&mut inferred.step, &step_gpus, &self.env, here);
        inferred.overrides.worker = Some(facts);
        // Slurm bound the launcher, not its workers.
        inferred.task.env.set("SLURMD_TRES_BIND", None);
        inferred
    }

    pub(super) fn as_lone_or_slurm_task(&self, here: &NodeView) -> Result<Inferred, Error> {
        if let Some(task) = &self.slurm {
            return task.with_step(self, here);
        }
        let unsettled = || {
            Error::ambiguous(
                "CUDA_VISIBLE_DEVICES is ambiguous here",
                "export CUDA_DEVICE_ORDER=PCI_BUS_ID and name GPUs that 'gpu-remap show' lists",
            )
        };
        let recorded = self.own_record().map(|record| record.bound.to_vec());
        Ok(self.sharing(
            recorded
                .or_else(|| self.visible(here))
                .ok_or_else(unsettled)?,
            1,
            0,
            here,
        ))
    }

    /// The GPUs of the Slurm task that runs the launcher.
    fn of_slurm_task(&self, here: &NodeView) -> Result<Vec<GresIndex>, Error> {
        if let Some(record) = &self.record {
            return Ok(record.seen.to_vec());
        }
        let inferred = self.as_lone_or_slurm_task(here)?;
        Ok(inferred
            .map(&here.node, Request::default())?
            .indices()
            .to_vec())
    }

    /// The launcher's GPUs: those of its Slurm task, without any that a script has hidden.
    pub(super) fn launchers_gpus(&self, here: &NodeView) -> Result<Vec<GresIndex>, Error> {
        let step_gpus = self.of_slurm_task(here)?;
        if !self.restored.is_empty()
            || (self.record.is_none() && self.has_slurms_list(here, &step_gpus))
        {
            return Ok(step_gpus);
        }
        Ok(self
            .visible(here)
            .filter(|visible| visible.iter().all(|index| step_gpus.contains(index)))
            .unwrap_or(step_gpus))
    }

    /// Whether the task's GPU variable still has Slurm's value. That value may lack some of `step_gpus`.
    fn has_slurms_list(&self, here: &NodeView, step_gpus: &[GresIndex]) -> bool {
        let (Some(task), Some(vendor)) = (&self.slurm, here.vendor()) else {
            return false;
        };
        let list = self.env.get(vendor.selector().name()).unwrap_or("");
        if !here.node.constrained {
            return self.env.get("SLURM_STEP_GPUS") == Some(list);
        }
        let positions = 0..step_gpus.len() as u32;
        let defective = positions
            .clone()
            .filter(|position| step_gpus.contains(&GresIndex(*position)))
            .collect::<List<_>>()
            .to_string();
        // A script that divides the GPUs among several launchers can write the same list by chance.
        let is_a_share = task.tasks > 1 && list.split(',').count() * task.tasks == step_gpus.len();
        let is_bound = self.env.get("SLURMD_TRES_BIND").is_some();
        list == positions.collect::<List<_>>().to_string()
            || (is_bound && list == defective && !is_a_share)
    }

    /// The GPUs that the variables select as they stand, if that is certain.
    pub(super) fn visible(&self, here: &NodeView) -> Option<Vec<GresIndex>> {
        let view = here.view(&self.env);
        let node = &here.node;
        let list = self.env.get(here.vendor()?.selector().name());
        if !node.constrained {
            return list?
                .split(',')
                .map(|number| number.parse().ok().map(GresIndex))
                .collect();
        }
        let indices = view.indices(node)?;
        let by_number =
            list.is_some_and(|list| list.split(',').any(|entry| entry.parse::<u32>().is_ok()));
        (view.in_order || !by_number).then_some(indices)
    }

    pub(super) fn without_leftovers(&self) -> Environment {
        self.env.with(&leftovers(&self.env))
    }

    /// Describes process `rank` of `size` processes that divide `shared_gpus` among themselves.
    pub(super) fn sharing(
        &self,
        shared_gpus: Vec<GresIndex>,
        size: usize,
        rank: usize,
        here: &NodeView,
    ) -> Inferred {
        let mut step = Step::new(shared_gpus.iter().copied().collect(), size);
        step.kind = StepKind::Standalone;
        step.cpus.allocated = here.cpus.own.clone().non_empty();
        step.env = self.without_leftovers();
        // `shared_gpus` already reflects these variables.
        for selector in Selector::ALL {
            step.env.set(selector.name(), None);
        }
        let mut task = Task::new(rank, here.open.clone(), self.env.clone());
        task.cpus = here.cpus.own.clone();
        let mut inferred = Inferred::new(step, task);
        inferred.overrides.bound_gpus = Some(shared_gpus);
        inferred.overrides.lacks_indices = self.slurm.is_some() && !here.has_slurm_files;
        inferred
    }
}
