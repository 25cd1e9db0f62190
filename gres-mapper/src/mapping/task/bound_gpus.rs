//! Which GPUs Slurm meant for a task that can open all those of its step.

use crate::mapping::plan::{Meaning, Plan, shares_by_index};
use crate::placement::GpuPosition;
use crate::slurm::{Binding, positions_by_binding};
use crate::text::listed;
use crate::{Error, GresIndex, GresSet, Selector, StepKind, Task};

pub(crate) fn bound_by_slurm(
    plan: &Plan,
    task: &Task,
    binding: Binding,
    warnings: &mut Vec<String>,
) -> Result<Vec<GpuPosition>, Error> {
    let allocation = &plan.allocation;
    let step_gpus = &plan.step.gpus;
    if let Some(bound) = &plan.overrides.bound_gpus {
        return allocation
            .positions_of(bound)
            .ok_or_else(|| ambiguous("an earlier mapping replaced Slurm's variables"));
    }
    // This is the repair: an unbound task gets all the step's GPUs, whatever Slurm wrote into its variables.
    if binding == Binding::None || plan.step.kind != StepKind::Tasks || step_gpus.len() == 1 {
        return Ok(allocation.positions());
    }
    let Some(Ok(listed_by_slurm)) = task.env.get("SLURM_STEP_GPUS").map(str::parse::<GresSet>)
    else {
        return Err(ambiguous("SLURM_STEP_GPUS does not list them"));
    };
    if listed_by_slurm.len() == step_gpus.len() {
        return Ok(allocation.positions());
    }

    let meaning = if is_corrected(&listed_by_slurm, plan, task) {
        Meaning::Indices
    } else {
        warnings.extend(plan.overrides.doubt_about_meaning.clone());
        plan.overrides
            .meaning
            .unwrap_or_else(|| meaning_of(&listed_by_slurm, plan))
    };
    if meaning != Meaning::Indices && binding == Binding::Closest {
        // Here Slurm's choice is useless: it named no GPU, or looked up the cores of the wrong GPUs.
        let closest = closest(plan, task);
        if !closest.is_empty() {
            return Ok(closest);
        }
    }
    let at = |position: usize| step_gpus.get(position).copied();
    let indices: Option<Vec<GresIndex>> = match meaning {
        Meaning::Indices => Some(listed_by_slurm.to_vec()),
        Meaning::Positions => listed_by_slurm
            .iter()
            .map(|position| at(position.0 as usize))
            .collect(),
        Meaning::OnlyCount => {
            let tres_bind = task.env.get("SLURMD_TRES_BIND").unwrap_or("");
            match positions_by_binding(tres_bind, step_gpus.len(), task.rank) {
                Some(positions) => positions.into_iter().map(at).collect(),
                None => Some(step_gpus.to_vec()),
            }
        }
    };
    let bound = indices.and_then(|indices| allocation.positions_of(&indices));
    bound.ok_or_else(|| {
        ambiguous(&format!(
            "Slurm names {listed_by_slurm} in a step that has {step_gpus}"
        ))
    })
}

/// Whether the site's default, or a Slurm without the defect, has given a task of a constrained node its own GPUs.
/// Slurm's faulty forms name the step's first GPUs, or have the same numbers in all variables.
fn is_corrected(listed_by_slurm: &GresSet, plan: &Plan, task: &Task) -> bool {
    let step_gpus = &plan.step.gpus;
    let position = |index| step_gpus.iter().position(|own| own == index);
    let Some(positions) = listed_by_slurm
        .iter()
        .map(position)
        .collect::<Option<Vec<_>>>()
    else {
        return false;
    };
    let positions = listed(positions);
    let selects_them = |selector: &Selector| task.env.get(selector.name()) == Some(&positions);
    plan.node.constrained
        && !step_gpus.starts_with(listed_by_slurm)
        && positions != listed_by_slurm.to_string()
        && plan.node.selectors.iter().any(selects_them)
}

fn meaning_of(numbers: &GresSet, plan: &Plan) -> Meaning {
    let step = plan.step;
    let sharing = step.options.sharing;
    if plan.node.gres.iter().any(|gres| gres.uuid.is_some()) {
        Meaning::Indices
    } else if plan.node.constrained && sharing != Some(true) {
        Meaning::OnlyCount
    } else if sharing == Some(false) || shares_by_index(step) {
        Meaning::Indices
    } else if sharing == Some(true) && step.host.slurm.is_some() {
        Meaning::Positions
    } else {
        likelier_meaning(numbers, &step.gpus, plan.node.constrained)
    }
}

/// Guesses the meaning if it is unknown whether the step has `allow-task-sharing`. It reads the `numbers` as the task's
/// runtime will, unless that is impossible. A confined runtime reads them as positions.
pub(crate) fn likelier_meaning(
    numbers: &[GresIndex],
    step_gpus: &GresSet,
    is_confined: bool,
) -> Meaning {
    let are_positions = if is_confined {
        numbers
            .iter()
            .all(|number| (number.0 as usize) < step_gpus.len())
    } else {
        numbers.iter().any(|number| !step_gpus.contains(number))
    };
    if are_positions && !step_gpus.counts_from_zero() {
        Meaning::Positions
    } else {
        Meaning::Indices
    }
}

fn closest(plan: &Plan, task: &Task) -> Vec<GpuPosition> {
    let cpus = plan.step.task_cpus().get(task.rank).unwrap_or(&task.cpus);
    plan.allocation.positions_where(|allocated| {
        allocated
            .gpu
            .is_some_and(|gpu| gpu.locality.cpus.overlap(cpus) > 0)
    })
}

fn ambiguous(cause: &str) -> Error {
    Error::ambiguous(
        format!("cannot tell which GPUs Slurm bound to the task, since {cause}"),
        "use --gpu-bind=none with per-task",
    )
}
