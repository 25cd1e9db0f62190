//! The sequence of a launch on one node. The plugin runs it in `slurmstepd`, and `explain` over a model of Slurm.
//!
//! The node decides before any task goes on, and each task then only applies its own row. So none waits for another.

use super::audit::{self, Entry};
use super::board::{Board, SharedWords};
use super::{Decision, Outcome, Start, Wanted, decide, mode, stand_in, undo};
use crate::slurm::{
    Binding, Said, SaidOfCpus, adopt_slurm_names, drop_withheld_threads, not_in_container,
    step_files, verify_others_are_closed, verify_own_are_open,
};
use crate::{
    Change, CpuSet, DeviceFile, Error, ErrorKind, GresSet, Mode, Node, Plan, Request, Step,
    StepKind, Task,
};

/// What the sequence needs of Slurm and of the node.
pub trait Slurmstepd {
    /// The node's GPUs and Slurm's list of them, with what else is `wanted`.
    fn read_node(&self, step: &Step, wanted: Wanted) -> Result<Node, Error>;
    /// Those of the node's device files that this process can open.
    fn open_files(&self, node: &Node) -> Vec<DeviceFile>;
    /// The CPUs of the step and its job. It adds to the node which of them share a core.
    fn read_cpus(&self, node: &mut Node, wanted: Wanted) -> SaidOfCpus;
    /// The GPUs that Slurm allowed in the last device filter that it made: the step's, and later each task's.
    /// `None` if it cannot be asked.
    fn last_allowed(&self) -> Option<GresSet>;
    /// Keeps the step's own GPUs out of its tasks' device filters. False if that cannot be done.
    fn lift_binding(&self) -> bool;
    /// So many zeroed words, which stay shared across `fork`.
    fn share(&self, count: usize) -> Option<SharedWords>;
}

/// A step on one node. The tasks inherit it through `fork`.
pub struct LocalStep {
    /// Under an audit, those of `default=repair`.
    words: Request,
    only_audits: bool,
    /// The mode in force.
    mode: Mode,
    /// The step.
    pub step: Step,
    /// The node, or why the step cannot be mapped on it.
    pub node: Result<Node, Error>,
    /// Whether Slurm constrains only the job, so that tasks can open the GPUs of its other steps.
    has_jobs_filter: bool,
    board: Option<Board>,
}

impl LocalStep {
    /// For a step whose node cannot be read, for this reason.
    pub fn unread(mut words: Request, said: &Said, error: Error) -> Self {
        let mut step = said.step();
        step.gpus = said.gpus().unwrap_or_default();
        let only_audits = words.mode == Mode::Audit;
        if only_audits {
            words = Request {
                site_default: true,
                ..Request::default()
            };
        }
        // MPICH's mpirun copies a batch script's variables to other nodes.
        words.uuid &= step.kind != StepKind::Launcher;
        Self {
            words,
            only_audits,
            mode: mode::resolve_blindly(words, &step),
            step,
            node: Err(error),
            has_jobs_filter: false,
            board: None,
        }
    }

    /// In `user_init`, before any task is forked: reads the node, settles the mode, and lifts the binding.
    pub fn begin(words: Request, said: &Said, stepd: &impl Slurmstepd) -> Self {
        let mut local = Self::unread(words, said, Error::new(ErrorKind::Internal, ""));
        local.node = local.read(said, stepd);
        local.board = Board::new(&local.step, |count| stepd.share(count));

        let can_select = local.node.is_ok() || stand_in::has_list_to_share(&local.step);
        // `auto` is `by-rank` only for a step that has no binding.
        let is_unbound_auto = local.words.mode == Mode::Auto && local.mode == Mode::ByRank;
        if local.mode.places()
            && local.step.kind == StepKind::Tasks
            && can_select
            && !is_unbound_auto
        {
            local.step.is_lifted = stepd.lift_binding();
        }
        local
    }

    fn read(&mut self, said: &Said, stepd: &impl Slurmstepd) -> Result<Node, Error> {
        let step = &mut self.step;
        step.gpus = said.gpus()?;
        if step.gpus.is_empty() && self.words.site_default {
            return Ok(Node::default());
        }
        let mut wanted = Wanted::new(self.words, Binding::of_step(step));
        wanted.topology |= self.only_audits && step.tasks > 1;
        let mut node = stepd.read_node(step, wanted)?;
        adopt_slurm_names(&mut node, step);
        let open = stepd.open_files(&node);
        verify_own_are_open(step, &node, &open)?;
        self.has_jobs_filter =
            stepd.last_allowed().is_some_and(|gpus| gpus.is_empty()) && !step.gpus.is_empty();
        if wanted.cpus {
            let mut cpus = stepd.read_cpus(&mut node, wanted);
            // Under cgroup v2, this process is in the job's cgroup and not in the step's.
            cpus.job_has_more_gpus |= verify_others_are_closed(step, &node, &open).is_err();
            cpus.describe(step, &node);
        }
        self.mode = Plan::unplaced(&node, step, self.words)?.mode;
        Ok(node)
    }

    /// In `task_post_fork`, for each task in turn. After the last, this places them all.
    pub fn add_task(
        &mut self,
        rank: usize,
        cpus: impl FnOnce() -> Option<CpuSet>,
        stepd: &impl Slurmstepd,
    ) {
        let (Ok(node), Some(board)) = (&self.node, &self.board) else {
            return;
        };
        let step = &mut self.step;
        if !self.mode.places() || rank != step.cpus.len() {
            return;
        }
        step.cpus.extend(cpus());
        if Binding::of_step(step).names_gpus() {
            step.bound_gpus
                .extend(stepd.last_allowed().filter(|gpus| !gpus.is_empty()));
        }
        if step.cpus.len() < step.tasks {
            return;
        }
        drop_withheld_threads(step, node);
        match Plan::unplaced(node, step, self.words) {
            Ok(plan) if plan.places() => board.write_placement(&plan.place()),
            _ => {}
        }
    }

    /// In `task_init`: what becomes of one task.
    pub fn start_task(&self, task: &Task) -> Decision {
        self.decide(self.plan_for(task), task)
    }

    /// The same after something else has gone wrong in that task.
    pub fn give_up(&self, task: &Task, error: Error) -> Decision {
        self.decide(Err(error), task)
    }

    /// Whether its tasks would all use one GPU if they were left Slurm's variables.
    pub fn is_lifted(&self) -> bool {
        self.step.is_lifted
    }

    /// When the step ends: the audit's lines, if a task failed to start and so none has written them.
    pub fn end(&self) -> Vec<Entry> {
        match &self.board {
            Some(board) if self.only_audits && board.is_first("audit") => {
                board.audit_entries(&self.step)
            }
            _ => Vec::new(),
        }
    }

    /// True for only one of the tasks that have something to say on `topic`.
    pub fn is_first(&self, task: &Task, topic: &str) -> bool {
        self.board
            .as_ref()
            .map_or(task.rank == 0, |board| board.is_first(topic))
    }

    /// Checks the task against its step. Under cgroup v2, no earlier hook is inside the step's device filter.
    fn plan_for(&self, task: &Task) -> Result<Plan<'_>, Error> {
        let node = self.node.as_ref().map_err(Clone::clone)?;
        // The step saw this file, so it was left out of a container, as by pyxis.
        if node.constrained && !task.absent.is_empty() {
            let has_others = task.absent.len() < step_files(&self.step, node).count();
            return Err(not_in_container(task.absent[0], has_others, &task.env));
        }
        match verify_others_are_closed(&self.step, node, &task.open) {
            // Under cgroup v2 a task's filter replaces the step's, so a lift that went wrong could do this.
            Err(error) if self.step.is_lifted && !self.has_jobs_filter => {
                return Err(Error::new(ErrorKind::ForeignGpu, error.to_string()));
            }
            Err(error) if !self.has_jobs_filter => return Err(error),
            _ => {}
        }
        let mut plan = Plan::unplaced(node, &self.step, self.words)?;
        if plan.places() {
            let cause =
                "the tasks' CPUs could not be read, so nothing was placed; use --gpu-remap=repair";
            let placement = self.board.as_ref().and_then(Board::read_placement);
            plan.placement = Some(placement.ok_or(Error::new(ErrorKind::Ambiguous, cause))?);
        }
        Ok(plan)
    }

    fn decide(&self, plan: Result<Plan, Error>, task: &Task) -> Decision {
        let mut decision = if self.only_audits {
            self.audit(plan, task)
        } else {
            decide(
                self.words,
                self.mode,
                &self.step,
                plan.as_ref().map_err(Clone::clone),
                task,
            )
        };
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

    /// The task changes in nothing. The last of the node's tasks to come here writes the lines.
    fn audit(&self, plan: Result<Plan, Error>, task: &Task) -> Decision {
        let log = match plan.and_then(|plan| audit::examine(&plan, task)) {
            Ok(finding)
                if self
                    .board
                    .as_ref()
                    .is_some_and(|board| board.tally(&self.step, &finding)) =>
            {
                self.end()
            }
            Err(error) if error.kind() != ErrorKind::NotInContainer => vec![Entry::Unmapped(error)],
            _ => Vec::new(),
        };
        let mut changes = undo::leftovers(&task.env);
        // The plugin had removed an outer step's, to learn this one's.
        let name = "SLURMD_TRES_BIND";
        if task.env.get(name).is_none() {
            changes.extend(
                self.step
                    .env
                    .get(name)
                    .map(|inherited| Change::set(name, inherited)),
            );
        }
        let outcome = Outcome::Start(Start {
            changes,
            ..Start::default()
        });
        Decision { outcome, log }
    }
}
