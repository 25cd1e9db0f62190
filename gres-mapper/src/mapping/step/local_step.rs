//! The sequence of a launch on one node. The plugin runs it in `slurmstepd`, and `explain` over a model of Slurm.
//!
//! The node decides before any task goes on, and each task then only applies its own row. So none waits for another.

use std::mem::take;

use super::facts_needed::FactsNeeded;
use super::lift;
use super::outcome::{Decision, Outcome, decide_task};
use super::shared_results::SharedResults;
use crate::mapping::plan::{Overrides, Plan, mode};
use crate::slurm::log::Entry;
use crate::slurm::{
    Binding, CpuFacts, Slurmstepd, StepFacts, adopt_slurm_names, drop_withheld_threads,
    not_in_container, step_files, verify_others_are_closed, verify_own_are_open,
};
use crate::{
    CpuSet, DeviceFile, Error, ErrorKind, ForkedTasks, Gres, GresSet, Mode, Node, Request, Step,
    StepKind, Task,
};

/// What the flag's path needs beyond [`Slurmstepd`]: the node's files, and the lift.
pub trait NodeSource: Slurmstepd {
    /// The node's GPUs and Slurm's list of them, with what else is `needed`.
    fn read_node(&self, step: &Step, needed: FactsNeeded) -> Result<Node, Error>;
    /// The CPUs of the step and its job. It adds to the node which of them share a core.
    fn read_cpus(&self, node: &mut Node, needed: FactsNeeded) -> CpuFacts;
    /// Whether Slurm finds this node's GPUs with NVML, and not only in `gres.conf`.
    fn uses_nvml(&self, node: &Node) -> bool;
    /// Keeps the step's own GPUs out of its tasks' device filters. False if that cannot be done.
    fn lift_binding(&self) -> bool;
}

/// A step on one node. The tasks inherit it through `fork`.
pub struct LocalStep {
    request: Request,
    /// The mode in force.
    mode: Mode,
    /// The step.
    pub step: Step,
    /// The node, or why the step cannot be mapped on it.
    pub node: Result<Node, Error>,
    /// Whether Slurm confines only the job. Tasks can then open the GPUs of the job's other steps.
    has_jobs_filter: bool,
    /// After a lift, the device files that no task may be able to open. They come from Slurm, not from `node`.
    denied_files: Vec<DeviceFile>,
    /// The CPUs and the bound GPUs of the tasks that `task_post_fork` has seen so far.
    task_cpus: Vec<CpuSet>,
    task_gpus: Vec<GresSet>,
    shared: Option<SharedResults>,
}

impl LocalStep {
    /// For a step whose node cannot be read, for this reason.
    pub fn unread(mut request: Request, facts: &StepFacts, error: Error) -> Self {
        let mut step = facts.step();
        step.gpus = facts.gpus().unwrap_or_default();
        // MPICH's mpirun copies a batch script's variables to other nodes.
        request.uuid &= step.kind != StepKind::Launcher;
        Self {
            request,
            mode: mode::resolve_without_node(request, &step),
            step,
            node: Err(error),
            has_jobs_filter: false,
            denied_files: Vec::new(),
            task_cpus: Vec::new(),
            task_gpus: Vec::new(),
            shared: None,
        }
    }

    /// In `user_init`, before any task is forked: reads the node, and settles the mode.
    pub fn begin(request: Request, facts: &StepFacts, stepd: &impl NodeSource) -> Self {
        let mut local = Self::unread(request, facts, Error::new(ErrorKind::Internal, ""));
        local.node = local.read(facts, stepd);
        local.shared = SharedResults::new(&local.step, |count| stepd.share(count));
        local
    }

    /// Next in `user_init`: lifts the binding, if that is needed and can be finished.
    pub fn lift_binding(&mut self, stepd: &impl NodeSource) {
        if !lift::is_needed(self.request, self.mode, &self.step) {
            return;
        }
        let (Some(devices), Some(allowed)) = (stepd.device_list(), stepd.last_allowed()) else {
            return;
        };
        let denied_files = lift::denied_files(&devices, &allowed);
        let can_be_finished = lift::can_be_finished(&self.step, self.node.is_ok(), &devices);
        // A step without a device filter has nothing to renumber.
        if can_be_finished && (allowed.is_empty() || stepd.lift_binding()) {
            self.step.is_lifted = true;
            self.denied_files = denied_files;
        }
    }

    /// The device files for which each task must find out whether it can open them.
    pub fn files_to_test(&self) -> Vec<DeviceFile> {
        let mut files = self.node.as_ref().map(Node::files).unwrap_or_default();
        files.extend(&self.denied_files);
        files.sort();
        files.dedup();
        files
    }

    fn read(&mut self, facts: &StepFacts, stepd: &impl NodeSource) -> Result<Node, Error> {
        let step = &mut self.step;
        step.gpus = facts.gpus()?;
        let needed = FactsNeeded::new(self.request, Binding::of_step(step));
        let mut node = stepd.read_node(step, needed)?;
        adopt_slurm_names(&mut node, step);
        if step.options.sharing != Some(false) && node.gres.iter().any(Gres::is_instance) {
            step.host.has_detected_mig = stepd.uses_nvml(&node);
        }
        let open = stepd.open_files(&node);
        verify_own_are_open(step, &node, &open)?;
        self.has_jobs_filter =
            stepd.last_allowed().is_some_and(|gpus| gpus.is_empty()) && !step.gpus.is_empty();
        if needed.cpus {
            let mut cpus = stepd.read_cpus(&mut node, needed);
            // Under cgroup v2, this process is in the job's cgroup and not in the step's.
            cpus.job_has_more_gpus |= verify_others_are_closed(step, &node, &open).is_err();
            cpus.describe(step, &node);
        }
        self.mode = Plan::unplaced(&node, step, self.request)?.mode;
        Ok(node)
    }

    /// In `task_post_fork`, for each task in turn. After the last, this places them all.
    pub fn add_task(
        &mut self,
        rank: usize,
        cpus: impl FnOnce() -> Option<CpuSet>,
        stepd: &impl NodeSource,
    ) {
        let (Ok(node), Some(shared)) = (&self.node, &self.shared) else {
            return;
        };
        let step = &mut self.step;
        if !self.mode.places() || rank != self.task_cpus.len() {
            return;
        }
        self.task_cpus.extend(cpus());
        if Binding::of_step(step).names_gpus() {
            self.task_gpus
                .extend(stepd.last_allowed().filter(|gpus| !gpus.is_empty()));
        }
        if self.task_cpus.len() < step.tasks {
            return;
        }
        let gpus = take(&mut self.task_gpus);
        step.forked = Some(ForkedTasks {
            cpus: take(&mut self.task_cpus),
            gpus: (gpus.len() == step.tasks).then_some(gpus),
        });
        drop_withheld_threads(step, node);
        match Plan::unplaced(node, step, self.request) {
            Ok(plan) if plan.places() => shared.write_placement(&plan.place()),
            _ => {}
        }
    }

    /// In `task_init`: what becomes of one task.
    pub fn start_task(&self, task: &Task) -> Decision {
        self.finish(self.plan_for(task), task)
    }

    /// Like [`Self::start_task`], after an `error` in that task.
    pub fn give_up(&self, task: &Task, error: Error) -> Decision {
        self.finish(Err(error), task)
    }

    /// Whether its tasks would all use one GPU if they were left Slurm's variables.
    pub fn is_lifted(&self) -> bool {
        self.step.is_lifted
    }

    /// True only for the first task that asks about `topic`. A node uses this to print each message once.
    pub fn is_first(&self, task: &Task, topic: &str) -> bool {
        self.shared
            .as_ref()
            .map_or(task.rank == 0, |shared| shared.is_first(topic))
    }

    /// Checks the task against its step. Under cgroup v2, no earlier hook is inside the step's device filter.
    fn plan_for(&self, task: &Task) -> Result<Plan<'_>, Error> {
        let node = self.node.as_ref().map_err(Clone::clone)?;
        // The file existed in `user_init`, so a container has hidden it, as pyxis does.
        if node.constrained && !task.absent.is_empty() {
            let has_others = task.absent.len() < step_files(&self.step, node).count();
            return Err(not_in_container(task.absent[0], has_others, &task.env));
        }
        if !self.has_jobs_filter {
            verify_others_are_closed(&self.step, node, &task.open)?;
        }
        let mut plan = Plan::unplaced(node, &self.step, self.request)?;
        if plan.places() {
            let cause = "the tasks' CPUs could not be read, so nothing was placed";
            let placement = self.shared.as_ref().and_then(SharedResults::read_placement);
            plan.placement =
                Some(placement.ok_or(Error::ambiguous(cause, "use --gpu-remap=repair"))?);
        }
        Ok(plan)
    }

    fn finish(&self, plan: Result<Plan, Error>, task: &Task) -> Decision {
        let plan = lift::verify_denied(&self.denied_files, task).and(plan);
        let plan = plan.as_ref().map_err(Clone::clone);
        let mut decision = decide_task(
            self.request,
            self.mode,
            &self.step,
            Overrides::none(),
            plan,
            task,
        );
        if let Outcome::Start(start) = &mut decision.outcome {
            start
                .warnings
                .retain(|warning| self.is_first(task, warning));
        }
        decision.log.retain(|entry| {
            !matches!(entry, Entry::Unmapped(_)) || self.is_first(task, "unmapped")
        });
        decision
    }
}
