//! Which of the step's GPUs one task sees. GPUs are positions in `Plan::units` here.

use crate::binding::Binding;
use crate::selection::keeps_users_selection;
use crate::{DeviceFile, Error, Mode, Peers, Plan, StepKind, Task};

pub(crate) struct Choice {
    /// What Slurm meant the task to have; empty if that cannot be told.
    pub given: Vec<usize>,
    /// What it is to see. Only a placement fixes the order.
    pub visible: Vec<usize>,
    /// Its own GPU, where it was placed.
    pub placed: Option<usize>,
    /// The mode that was applied.
    pub mode: Mode,
}

impl Plan<'_> {
    pub(crate) fn choose(&self, task: &Task, warnings: &mut Vec<String>) -> Result<Choice, Error> {
        let binding = Binding::of_task(&task.env);
        let reachable = self.reachable(&task.open);
        let (reached, all) = (reachable.len(), self.units.len() + self.step.unseen);
        if reached == 0 || (reached < all && binding == Binding::None) {
            return Err(Error::new(format!(
                "the step has {all} GPUs, but a task that Slurm did not bind can open {reached}; \
                 ask an administrator to run 'gpu-remap check' on this node"
            )));
        }
        let peers = if reached < all && task.peers == Peers::Free { Peers::Confined } else { task.peers };
        let given = if reached < all { Ok(reachable) } else { self.given(task, binding) };
        let mode = self.placing_mode(task, binding, peers, warnings)?;
        let may_be_positions = self.units.iter().all(|unit| (unit.index.0 as usize) < all);
        if !self.node.constrained && self.step.unseen > 0 && may_be_positions && self.step.sharing != Some(false) {
            warnings.push(
                "Slurm's numbers stay, but without ConstrainDevices they may be another job's GPUs if \
                 allow-task-sharing is on; add --gpu-bind=none, or use the plugin"
                    .to_owned(),
            );
        }
        warnings.extend(self.shortfall(binding, mode.is_some()));
        match mode {
            Some(mode) => Ok(self.placed(task.rank, mode, given.unwrap_or_default())),
            None => given.map(|given| Choice { visible: given.clone(), given, placed: None, mode: Mode::Repair }),
        }
    }

    /// Whether a task that can open `open` can reach all the step's GPUs.
    #[doc(hidden)]
    pub fn reaches_all(&self, open: &[DeviceFile]) -> bool {
        self.reachable(open).len() == self.units.len() + self.step.unseen
    }

    fn reachable(&self, open: &[DeviceFile]) -> Vec<usize> {
        self.units_where(|unit| {
            let gres = self.units[unit].gres;
            !self.node.constrained || gres.files.is_empty() || gres.is_among(open)
        })
    }

    /// The mode to place the tasks in, or `None` if Slurm's choice stays. It is the same for all of them.
    fn placing_mode(
        &self,
        task: &Task,
        binding: Binding,
        peers: Peers,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Mode>, Error> {
        if !self.places() {
            return Ok(None);
        }
        if keeps_users_selection(self, &task.env) {
            // The user's numbers count what Slurm would have shown the task: its own share, if it was bound.
            return Ok(self.step.lifted.then_some(Mode::PerTask));
        }
        let (mode, all) = (self.request.mode, self.units.len() + self.step.unseen);
        if !self.node.constrained && self.step.unseen > 0 {
            // The task has GPUs of its own and can open its peers', which is all but the nearness of per-task.
            let is_per_task = task.env.get("SLURMD_TRES_BIND").is_some_and(|binding| binding.contains("per_task:"));
            let has_its_own = is_per_task && matches!(binding, Binding::Count(each) if each * self.step.tasks <= all);
            return if has_its_own && mode == Mode::PerTask { Ok(None) } else { Err(Error::step_unseen()) };
        }
        let remedy = if binding == Binding::Shared { "--tres-bind=gres/shard:none" } else { "--gpu-bind=none" };
        let cause = match (peers, binding) {
            (Peers::Confined, _) => {
                let cause =
                    format!("{mode} needs every task to reach all {all} GPUs, but Slurm confined tasks to fewer");
                if mode == Mode::ByRank && !self.request.site_default {
                    return Err(Error::fatal(format!("{cause}; add {remedy}")));
                }
                cause
            }
            (_, Binding::Explicit) => format!("{mode} does not override map_gpu or mask_gpu"),
            (_, Binding::Shared) if all > 1 => format!("{mode} cannot see how many shards lie on each GPU"),
            (Peers::Unknown, _) => format!("{mode} cannot tell whether every task that Slurm bound can be placed"),
            (Peers::Free, _) => return Ok(Some(mode)),
        };
        warnings.push(format!("{cause}, so Slurm's choice of GPUs stays; add {remedy}"));
        Ok(None)
    }

    /// Says so if tasks do not get as many GPUs as their flags asked for.
    fn shortfall(&self, binding: Binding, placed: bool) -> Option<String> {
        let asked = self.step.gpus_per_task.filter(|_| self.step.kind == StepKind::Tasks)?;
        let (tasks, all) = (self.step.tasks, self.units.len() + self.step.unseen);
        let bound = if let Binding::Count(count) = binding { Some(count) } else { None };
        if asked > 1 && asked.saturating_mul(tasks) > all && (placed || bound.is_some()) {
            return Some(format!(
                "{tasks} tasks ask for {asked} GPUs each, but the step has {all} on this node, so some get fewer; \
                 ask for them with --gpus-per-task={asked}"
            ));
        }
        let bound = bound.filter(|bound| *bound != asked && !placed)?;
        Some(format!(
            "the step asks for {asked} GPUs for each task, but its binding, likely the job's, gives {bound}; \
             add --gpu-bind=per_task:{asked}"
        ))
    }

    pub(crate) fn units_where(&self, keep: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.units.len()).filter(|unit| keep(*unit)).collect()
    }

    /// The task's seats, nearest first.
    pub(crate) fn share(&self, rank: usize) -> impl Iterator<Item = usize> {
        let first = self.seats.partition_point(|(task, _)| *task < rank);
        self.seats[first..].iter().take_while(move |(task, _)| *task == rank).map(|(_, unit)| *unit)
    }

    fn placed(&self, rank: usize, mode: Mode, given: Vec<usize>) -> Choice {
        let mut visible: Vec<usize> = self.share(rank).collect();
        let placed = visible.first().copied();
        if mode == Mode::ByRank {
            // Every task's first `each` GPUs lead, so that task i's begin at i * each.
            let ranks = self.step.tasks.min(self.units.len());
            let each = (0..ranks).map(|task| self.share(task).count()).min().unwrap_or(0);
            visible = (0..ranks).flat_map(|task| self.share(task).take(each)).collect();
            visible.extend(self.units_where(|unit| !visible.contains(&unit)));
        }
        Choice { given, visible, placed, mode }
    }
}
