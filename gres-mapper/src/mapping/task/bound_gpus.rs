//! Which GPUs Slurm meant for a task that can open all those of its step.

use crate::mapping::plan::{Plan, shares_by_index};
use crate::placement::GpuPosition;
use crate::slurm::{Binding, positions_by_binding};
use crate::text::listed;
use crate::{Error, ErrorKind, Gres, GresIndex, GresSet, Selector, StepKind, Task};

pub(crate) fn given_by_slurm(
    plan: &Plan,
    task: &Task,
    binding: Binding,
    warnings: &mut Vec<String>,
) -> Result<Vec<GpuPosition>, Error> {
    let allocation = &plan.allocation;
    let held = &plan.step.gpus;
    if let Some(given) = &task.given {
        return allocation
            .positions_of(given)
            .ok_or_else(|| ambiguous("an earlier mapping replaced Slurm's variables"));
    }
    // The repair itself: a task that Slurm did not bind has all the step's GPUs, whatever Slurm has told it.
    if binding == Binding::None || plan.step.kind != StepKind::Tasks || held.len() == 1 {
        return Ok(allocation.positions());
    }
    let Some(Ok(told)) = task.env.get("SLURM_STEP_GPUS").map(str::parse::<GresSet>) else {
        return Err(ambiguous("SLURM_STEP_GPUS does not list them"));
    };
    if told.len() == held.len() {
        return Ok(allocation.positions());
    }

    let numbers = if is_corrected(&told, plan, task) {
        Numbers::Indices
    } else {
        numbers_in(&told, plan)
    };
    if numbers == Numbers::Indices && needs_late_peers(&told, plan) {
        warnings.push(format!(
            "the task keeps Slurm's GPUs {told}, which are wrong if the step has allow-task-sharing, and a late peer \
             left that unknown; drop allow-task-sharing, or start gpu-remap exec in all tasks at once"
        ));
    }
    if numbers != Numbers::Indices && binding == Binding::Closest {
        // Slurm has told no GPU, or has looked up the cores of positions as if they were indices.
        let closest = closest(plan, task);
        if !closest.is_empty() {
            return Ok(closest);
        }
    }
    let at = |position: usize| held.get(position).copied();
    let indices: Option<Vec<GresIndex>> = match numbers {
        Numbers::Indices => Some(told.to_vec()),
        Numbers::Positions => told
            .iter()
            .map(|position| at(position.0 as usize))
            .collect(),
        Numbers::OnlyCount => {
            let tres_bind = task.env.get("SLURMD_TRES_BIND").unwrap_or("");
            match positions_by_binding(tres_bind, held.len(), task.rank) {
                Some(positions) => positions.into_iter().map(at).collect(),
                None => Some(held.to_vec()),
            }
        }
    };
    let given = indices.and_then(|indices| allocation.positions_of(&indices));
    given.ok_or_else(|| ambiguous(&format!("it names {told} in a step that holds {held}")))
}

/// What the numbers in a bound task's `SLURM_STEP_GPUS` stand for.
#[derive(PartialEq)]
enum Numbers {
    Indices,
    /// Places in the step's list, as under `allow-task-sharing`.
    Positions,
    /// Every task is told the step's first GPUs, since Slurm takes it to be confined to its own. It is not if the
    /// binding was lifted, or where Slurm constrains only the job.
    OnlyCount,
}

/// Whether the site's default, or a Slurm without the defect, has given a task of a constrained node its own GPUs.
/// Slurm's faulty forms name the step's first GPUs, or have the same numbers in all variables.
fn is_corrected(told: &GresSet, plan: &Plan, task: &Task) -> bool {
    let held = &plan.step.gpus;
    let position = |index| held.iter().position(|own| own == index);
    let Some(positions) = told.iter().map(position).collect::<Option<Vec<_>>>() else {
        return false;
    };
    let positions = listed(positions);
    let selects_them = |selector: &Selector| task.env.get(selector.name()) == Some(&positions);
    plan.node.constrained
        && !held.starts_with(told)
        && positions != told.to_string()
        && plan.node.selectors.iter().any(selects_them)
}

/// Whether `exec` could tell indices from positions only by the numbers of peers that did not come in time.
fn needs_late_peers(told: &GresSet, plan: &Plan) -> bool {
    let step = plan.step;
    let as_position = |index: &GresIndex| step.gpus.get(index.0 as usize);
    let has_two_readings = told.iter().all(|index| as_position(index).is_some())
        && told.iter().any(|index| as_position(index) != Some(index));
    let lacks_peers = step.inside.as_ref().is_some_and(|inside| !inside.all_met);
    !plan.node.constrained && step.sharing.is_none() && lacks_peers && has_two_readings
}

fn numbers_in(told: &GresSet, plan: &Plan) -> Numbers {
    let step = plan.step;
    let constrained = plan.node.constrained;
    if plan.node.gres.iter().any(|gres| gres.uuid.is_some()) {
        return Numbers::Indices;
    }
    // `exec` cannot see whether Slurm has UUIDs for MIG instances that are not its own.
    let maybe_by_uuid = step.inside.is_some() && plan.node.gres.iter().any(Gres::is_instance);
    if constrained && !maybe_by_uuid && step.sharing != Some(true) {
        return Numbers::OnlyCount;
    }
    let is_affected = step.slurm.map(|_| !shares_by_index(step));
    if step.sharing == Some(false) || is_affected == Some(false) || step.gpus.counts_from_zero() {
        return Numbers::Indices;
    }
    if step.sharing == Some(true) && is_affected == Some(true) && !maybe_by_uuid {
        return Numbers::Positions;
    }
    // Otherwise they are what the task's runtime will take them for, unless they cannot be.
    let of_peers = step
        .inside
        .iter()
        .flat_map(|inside| inside.told_to_all.iter());
    let mut all = told.iter().chain(of_peers);
    let are_positions = if constrained && !maybe_by_uuid {
        all.all(|number| (number.0 as usize) < step.gpus.len())
    } else {
        all.any(|number| !step.gpus.contains(number))
    };
    if are_positions {
        Numbers::Positions
    } else {
        Numbers::Indices
    }
}

fn closest(plan: &Plan, task: &Task) -> Vec<GpuPosition> {
    let cpus = plan.step.cpus.get(task.rank).unwrap_or(&task.cpus);
    plan.allocation.positions_where(|allocated| {
        allocated
            .gpu
            .is_some_and(|gpu| gpu.locality.cpus.overlap(cpus) > 0)
    })
}

fn ambiguous(cause: &str) -> Error {
    Error::new(
        ErrorKind::Ambiguous,
        format!(
            "cannot tell which GPUs Slurm bound to the task, since {cause}; use --gpu-bind=none with per-task"
        ),
    )
}
