//! `by-rank` and `per-task`: whether the tasks get the GPUs of the plan's placement, and in which order.

use std::collections::BTreeSet;

use super::choice::Choice;
use super::numbering::number;
use crate::mapping::plan::Plan;
use crate::placement::{GpuPosition, Placement};
use crate::runtime::runtime_devices;
use crate::slurm::Binding;
use crate::{Mode, Task};

/// Whether the placement agrees with the GPUs that Slurm has `bound` to the task by `map_gpu` or `mask_gpu`. Without
/// `ConstrainDevices`, those numbers count the node's GPUs, but under `allow-task-sharing` they count the step's. Only
/// `srun` knows whether that flag is set.
pub(crate) fn fits_slurms(
    plan: &Plan,
    task: &Task,
    bound: &[GpuPosition],
    warnings: &mut Vec<String>,
) -> bool {
    let is_in_doubt = !plan.node.constrained
        && plan.step.options.sharing.is_none()
        && matches!(Binding::of_task(&task.env), Binding::Map | Binding::Mask);
    let Some(placement) = plan.placement.as_ref().filter(|_| is_in_doubt) else {
        return true;
    };
    let named: BTreeSet<_> = placement.share(task.rank).collect();
    let fits = named == bound.iter().copied().collect();
    if !fits && plan.request.mode() != Mode::Auto {
        warnings.push(format!(
            "{} does not place the tasks, since Slurm has read the binding's list in another way, so Slurm's choice \
             of GPUs stays; drop allow-task-sharing, which is not needed without ConstrainDevices",
            plan.mode
        ));
    }
    fits
}

/// Whether the tasks get the placement's GPUs, or keep Slurm's choice. All tasks reach the same answer.
pub(crate) fn is_placed(
    plan: &Plan,
    binding: Binding,
    is_confined: bool,
    warnings: &mut Vec<String>,
) -> bool {
    let step = plan.step;
    let total = plan.allocation.total;
    if plan.placement.is_none() {
        return false;
    }
    let is_as_planned = binding == Binding::of_step(step);
    let is_free = step.is_lifted
        || !plan.node.constrained
        || step.options.sharing == Some(true)
        || plan.overrides.none_is_confined;
    let knows_all_gpus = !plan.overrides.knows_only_bound_gpus && step.gpus.len() == total;
    let cause = if !knows_all_gpus && !plan.node.constrained {
        "a task that Slurm bound cannot tell which GPUs its step has".to_owned()
    } else if is_confined || !(is_free || binding.confines_all_or_none(total)) {
        format!("Slurm has confined tasks to some of the step's {total} GPUs")
    } else if binding == Binding::Shared && total > 1 && !step.is_lifted {
        "the number of shards on each GPU is unknown".to_owned()
    } else if !is_as_planned
        && total > 1
        && (binding.names_gpus() || plan.request.mode() == Mode::Auto)
    {
        "srun did not forward the step's binding".to_owned()
    } else {
        return true;
    };
    // `auto` falls back to `repair` without a warning. So does `per-task` if each task already has its own GPUs.
    let has_its_own = matches!(binding, Binding::PerTask(each) if each * step.tasks <= total);
    let is_good_enough = plan.mode == Mode::PerTask && !plan.node.constrained && has_its_own;
    if plan.request.mode() != Mode::Auto && !is_good_enough {
        let remedy = match binding {
            Binding::Shared => "--tres-bind=gres/shard:none",
            _ => "--gpu-bind=none",
        };
        warnings.push(format!(
            "{} does not place the tasks, since {cause}, so Slurm's choice of GPUs stays; add {remedy}{}",
            plan.mode,
            step.host.if_unchecked()
        ));
    }
    false
}

/// What the task sees when it is placed.
pub(crate) fn choice(
    plan: &Plan,
    placement: &Placement,
    task: &Task,
    warnings: &mut Vec<String>,
) -> Choice {
    let mut choice = Choice {
        bound: Vec::new(),
        visible: placement.share(task.rank).collect(),
        placed: Some(Mode::PerTask),
    };
    if choice.visible.is_empty() {
        // A spare task.
        choice.visible = plan.allocation.positions();
    }
    if plan.mode != Mode::ByRank {
        return choice;
    }
    let list = list_by_rank(plan, placement);
    if let Some(obstacle) = obstacle_to_by_rank(plan, placement, task, &list) {
        let warning = format!(
            "by-rank cannot put each task's GPU at its rank, since {}",
            obstacle.cause
        );
        if obstacle.crowds_a_gpu && Binding::of_task(&task.env) != Binding::None {
            warnings.push(format!(
                "{warning}, so each task sees only its own GPU, as on stock Slurm; use per-task"
            ));
            return choice;
        }
        if plan.request.mode() != Mode::Auto {
            warnings.push(format!("{warning}; {}", obstacle.remedy));
        }
    }
    choice.visible = list;
    choice.placed = Some(Mode::ByRank);
    choice
}

/// Builds the list for `by-rank`. If every task has `each` GPUs, those of task i start at i * each. Extra GPUs come
/// last.
fn list_by_rank(plan: &Plan, placement: &Placement) -> Vec<GpuPosition> {
    let ranks = 0..plan.step.tasks.min(plan.allocation.gpus().len());
    let each = ranks
        .clone()
        .map(|rank| placement.share(rank).count())
        .min()
        .unwrap_or(0);
    let leading = ranks.flat_map(|rank| placement.share(rank).take(each));
    let mut list = Vec::new();
    for position in leading.chain(plan.allocation.positions()) {
        if !list.contains(&position) {
            list.push(position);
        }
    }
    list
}

/// Whether each task finds its first GPU where a program that picks by rank looks for it.
fn fits_ranks(plan: &Plan, placement: &Placement, list: &[GpuPosition]) -> bool {
    let ranks = 0..plan.step.tasks;
    let each = ranks
        .clone()
        .map(|rank| placement.share(rank).count())
        .min();
    let at_rank = |rank: usize| list[rank * each.unwrap_or(1) % list.len()];
    ranks
        .into_iter()
        .all(|rank| placement.share(rank).next() == Some(at_rank(rank)))
}

/// Why device *i* of a list is not the GPU of task *i*.
struct Obstacle {
    cause: &'static str,
    remedy: &'static str,
    /// Whether tasks that pick by rank end up on one GPU.
    crowds_a_gpu: bool,
}

fn obstacle_to_by_rank(
    plan: &Plan,
    placement: &Placement,
    task: &Task,
    list: &[GpuPosition],
) -> Option<Obstacle> {
    let vendor = plan.allocation.vendor?;
    let present = runtime_devices(plan.node, vendor, &task.open, &task.env);
    let devices = number(plan, &present, list);
    let counts_tiles = devices.len() > list.len();
    if Binding::of_step(plan.step).names_gpus() && !fits_ranks(plan, placement, list) {
        Some(Obstacle {
            cause: "the binding gives several tasks the same GPU",
            remedy: "use per-task",
            crowds_a_gpu: true,
        })
    } else if !vendor.reorders() && !devices.is_sorted() {
        Some(Obstacle {
            cause: "Level Zero cannot reorder devices",
            remedy: "select device $GPU_REMAP_DEVICE, or use per-task",
            crowds_a_gpu: counts_tiles,
        })
    } else if counts_tiles {
        Some(Obstacle {
            cause: "Level Zero counts tiles",
            remedy: "set ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE, or select device $GPU_REMAP_DEVICE",
            crowds_a_gpu: true,
        })
    } else if devices.len() > 1 && plan.allocation.has_mig_instances() {
        Some(Obstacle {
            cause: "CUDA may show a process only the first MIG instance of a list",
            remedy: "use per-task",
            crowds_a_gpu: true,
        })
    } else {
        None
    }
}
