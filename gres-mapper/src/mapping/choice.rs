//! Which of the step's GPUs one task sees: those of its placement, or those that Slurm meant.

use super::given::given_by_slurm;
use super::selection::keeps_users_selection;
use crate::placement::{GpuPosition, Placement};
use crate::slurm::Binding;
use crate::{Error, ErrorKind, Mode, Peers, Plan, StepKind, Task};

pub(super) struct Choice {
    /// What Slurm meant the task to have; empty if that cannot be told.
    pub given: Vec<GpuPosition>,
    /// What it is to see. Only a placement fixes the order.
    pub visible: Vec<GpuPosition>,
    /// The mode that it was placed in, if it was.
    pub placed: Option<Mode>,
}

pub(super) fn choose(
    plan: &Plan,
    task: &Task,
    warnings: &mut Vec<String>,
) -> Result<Choice, Error> {
    let binding = Binding::of_task(&task.env);
    let reachable = plan.allocation.reachable(&task.open);
    let total = plan.allocation.total;
    let is_confined = reachable.len() < total;
    if reachable.is_empty() || (is_confined && binding == Binding::None) {
        return Err(Error::node_mismatch(format!(
            "the step has {total} GPUs, but a task that Slurm did not bind can open {}",
            reachable.len()
        )));
    }
    let given = if is_confined {
        Ok(reachable)
    } else {
        given_by_slurm(plan, task, binding)
    };
    let peers = if is_confined && task.peers == Peers::Free {
        Peers::Confined
    } else {
        task.peers
    };

    let placed = placing_mode(plan, task, binding, peers, warnings)?;
    warnings.extend(doubt_about_slurms_numbers(plan));
    warnings.extend(shortfall(plan, binding, placed.is_some()));
    let (given, visible) = match (placed, &plan.placement) {
        (Some(Mode::ByRank), Some(placement)) => {
            (given.unwrap_or_default(), list_by_rank(plan, placement))
        }
        (Some(_), Some(placement)) => (
            given.unwrap_or_default(),
            placement.share(task.rank).collect(),
        ),
        _ => (given.clone()?, given?),
    };
    Ok(Choice {
        given,
        visible,
        placed,
    })
}

/// The mode to place the tasks in, or `None` if Slurm's choice stays. It is the same for all of them.
fn placing_mode(
    plan: &Plan,
    task: &Task,
    binding: Binding,
    peers: Peers,
    warnings: &mut Vec<String>,
) -> Result<Option<Mode>, Error> {
    let mode = plan.request.mode;
    let total = plan.allocation.total;
    if plan.placement.is_none() {
        return Ok(None);
    }
    if keeps_users_selection(plan, &task.env) {
        // The user's numbers count what Slurm would have shown the task: its own share, if it was bound.
        return Ok(plan.step.lifted.then_some(Mode::PerTask));
    }
    if sees_only_its_own_numbers(plan) {
        // With GPUs of its own, and its peers' openable, the task has all of per-task but the nearness.
        let has_its_own =
            matches!(binding, Binding::PerTask(each) if each * plan.step.tasks <= total);
        return if has_its_own && mode == Mode::PerTask {
            Ok(None)
        } else {
            Err(Error::step_unseen())
        };
    }

    let remedy = if binding == Binding::Shared {
        "--tres-bind=gres/shard:none"
    } else {
        "--gpu-bind=none"
    };
    let cause = match (peers, binding) {
        (Peers::Confined, _) => {
            let cause = format!(
                "{mode} needs every task to reach all {total} GPUs, but Slurm confined tasks to fewer"
            );
            if mode == Mode::ByRank && !plan.request.site_default {
                return Err(Error::new(
                    ErrorKind::Confined,
                    format!("{cause}; add {remedy}"),
                ));
            }
            cause
        }
        (_, Binding::Map | Binding::Mask) => {
            format!("{mode} does not override map_gpu or mask_gpu")
        }
        (_, Binding::Shared) if total > 1 => {
            format!("{mode} cannot see how many shards lie on each GPU")
        }
        (Peers::Unknown, _) => {
            format!("{mode} cannot tell whether every task that Slurm bound can be placed")
        }
        (Peers::Free, _) => return Ok(Some(mode)),
    };
    warnings.push(format!(
        "{cause}, so Slurm's choice of GPUs stays; add {remedy}"
    ));
    Ok(None)
}

/// As `exec` does in a bound task on a node without `ConstrainDevices`.
fn sees_only_its_own_numbers(plan: &Plan) -> bool {
    !plan.node.constrained && plan.step.unseen > 0
}

/// Under `allow-task-sharing`, Slurm's numbers are positions in the step, and not GRES indices.
fn doubt_about_slurms_numbers(plan: &Plan) -> Option<String> {
    let allocation = &plan.allocation;
    let may_be_positions = allocation
        .gpus()
        .iter()
        .all(|gpu| (gpu.index.0 as usize) < allocation.total);
    if !sees_only_its_own_numbers(plan) || !may_be_positions || plan.step.sharing == Some(false) {
        return None;
    }
    Some(
        "Slurm's numbers stay, but without ConstrainDevices they may be another job's GPUs if \
         allow-task-sharing is on; add --gpu-bind=none, or use the plugin"
            .to_owned(),
    )
}

/// Says so if tasks do not get as many GPUs as their flags asked for.
fn shortfall(plan: &Plan, binding: Binding, placed: bool) -> Option<String> {
    if plan.step.kind != StepKind::Tasks {
        return None;
    }
    let asked = plan.step.gpus_per_task?;
    let bound = binding.gpus_per_task();
    let tasks = plan.step.tasks;
    let total = plan.allocation.total;
    if asked > 1 && asked.saturating_mul(tasks) > total && (placed || bound.is_some()) {
        return Some(format!(
            "{tasks} tasks ask for {asked} GPUs each, but the step has {total} on this node, so some get fewer; \
             ask for them with --gpus-per-task={asked}"
        ));
    }
    let bound = bound?;
    if placed || bound == asked {
        return None;
    }
    Some(format!(
        "the step asks for {asked} GPUs for each task, but its binding, likely the job's, gives {bound}; \
         add --gpu-bind=per_task:{asked}"
    ))
}

/// Every task's first `each` GPUs lead, so that those of task i begin at i * each. The rest follow.
fn list_by_rank(plan: &Plan, placement: &Placement) -> Vec<GpuPosition> {
    let ranks = 0..plan.step.tasks.min(plan.allocation.gpus().len());
    let each = ranks
        .clone()
        .map(|rank| placement.share(rank).count())
        .min()
        .unwrap_or(0);
    let mut list: Vec<_> = ranks
        .flat_map(|rank| placement.share(rank).take(each))
        .collect();
    for position in plan.allocation.positions() {
        if !list.contains(&position) {
            list.push(position);
        }
    }
    list
}
