//! Which of the step's GPUs one task sees: those that Slurm meant, unless the tasks are placed.

use super::bound_gpus::bound_by_slurm;
use super::choice::Choice;
use super::mapping::Mapping;
use super::placed_gpus;
use crate::mapping::plan::Plan;
use crate::slurm::Binding;
use crate::{Error, Mode, StepKind, Task};

pub(crate) fn choose(plan: &Plan, task: &Task, mapping: &mut Mapping) -> Result<Choice, Error> {
    if plan.overrides.keeps_variables {
        let chosen = plan
            .allocation
            .positions_of(plan.overrides.bound_gpus.as_deref().unwrap_or_default());
        return Ok(Choice::unplaced(chosen.unwrap_or_default()));
    }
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
    let bound = if is_confined {
        Ok(reachable)
    } else {
        bound_by_slurm(plan, task, binding, &mut mapping.warnings)
    };

    if let Some(selector) = plan.user_selection {
        if matches!(plan.request.mode(), Mode::ByRank | Mode::PerTask)
            && !plan.step.keeps_all_gpus()
        {
            let name = selector.name();
            let note = format!(
                "the tasks are not placed, since {name} chooses among their GPUs; unset it"
            );
            mapping.notes.push(note);
        }
    }
    let fits = |bound| placed_gpus::fits_slurms(plan, task, bound, &mut mapping.warnings);
    let is_placed = bound.as_deref().map_or(true, fits)
        && placed_gpus::is_placed(plan, binding, is_confined, &mut mapping.warnings);
    mapping.warnings.extend(shortfall(plan, binding, is_placed));
    match &plan.placement {
        Some(placement) if is_placed => {
            let mut choice = placed_gpus::choice(plan, placement, task, &mut mapping.warnings);
            choice.bound = bound.unwrap_or_default();
            Ok(choice)
        }
        // A step's only task on a node may be a launcher.
        None if plan.step.is_lifted && !binding.names_gpus() => {
            Ok(Choice::unplaced(plan.allocation.positions()))
        }
        _ => bound.map(Choice::unplaced),
    }
}

/// The warning for tasks that get fewer or more GPUs than their flags asked for.
fn shortfall(plan: &Plan, binding: Binding, placed: bool) -> Option<String> {
    if plan.step.kind != StepKind::Tasks {
        return None;
    }
    let asked = plan.step.options.gpus_per_task?;
    let bound = binding.gpus_per_task();
    let tasks = plan.step.tasks;
    let total = plan.allocation.total;
    if asked > 1 && asked.saturating_mul(tasks) > total && (placed || bound.is_some()) {
        return Some(format!(
            "{tasks} tasks ask for {asked} GPUs each, but the step has {total} on this node, so some tasks get fewer; \
             ask for them with --gpus-per-task={asked}"
        ));
    }
    let bound = bound?;
    if placed || bound == asked {
        return None;
    }
    Some(format!(
        "the step asks for {asked} GPUs for each task, but its binding, likely the job's, gives {bound}; \
         add --gpu-bind=per_task:{asked}{}",
        plan.step.host.if_unchecked()
    ))
}
