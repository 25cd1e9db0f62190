//! Which GPUs Slurm meant for a task that can open all those of its step.

use crate::mapping::plan::{Plan, shares_by_index};
use crate::placement::GpuPosition;
use crate::slurm::{Binding, positions_by_binding};
use crate::text::listed;
use crate::{Error, ErrorKind, Gres, GresIndex, GresSet, Selector, StepKind, Task};

pub(crate) fn bound_by_slurm(
    plan: &Plan,
    task: &Task,
    binding: Binding,
    warnings: &mut Vec<String>,
) -> Result<Vec<GpuPosition>, Error> {
    let allocation = &plan.allocation;
    let step_gpus = &plan.step.gpus;
    if let Some(bound) = &task.bound {
        return allocation
            .positions_of(bound)
            .ok_or_else(|| ambiguous("an earlier mapping replaced Slurm's variables"));
    }
    // The repair itself: a task that Slurm did not bind has all the step's GPUs, whatever Slurm has told it.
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

    let numbers = if is_corrected(&listed_by_slurm, plan, task) {
        Meaning::Indices
    } else {
        meaning_of(&listed_by_slurm, plan)
    };
    if numbers == Meaning::Indices && needs_late_peers(&listed_by_slurm, plan) {
        warnings.push(format!(
            "the task keeps Slurm's GPUs {listed_by_slurm}, which are wrong if the step has allow-task-sharing, and a late peer \
             left that unknown; drop allow-task-sharing, or start gpu-remap exec in all tasks at once"
        ));
    }
    if numbers != Meaning::Indices && binding == Binding::Closest {
        // Slurm has told no GPU, or has looked up the cores of positions as if they were indices.
        let closest = closest(plan, task);
        if !closest.is_empty() {
            return Ok(closest);
        }
    }
    let at = |position: usize| step_gpus.get(position).copied();
    let indices: Option<Vec<GresIndex>> = match numbers {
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
            "it names {listed_by_slurm} in a step that holds {step_gpus}"
        ))
    })
}

/// What the numbers in a bound task's `SLURM_STEP_GPUS` stand for.
#[derive(PartialEq)]
enum Meaning {
    Indices,
    /// Places in the step's list, as under `allow-task-sharing`.
    Positions,
    /// Every task is told the step's first GPUs, since Slurm takes it to be confined to its own. It is not if the
    /// binding was lifted, or where Slurm constrains only the job.
    OnlyCount,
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

/// Whether `exec` could tell indices from positions only by the numbers of peers that did not come in time.
fn needs_late_peers(listed_by_slurm: &GresSet, plan: &Plan) -> bool {
    let step = plan.step;
    let as_position = |index: &GresIndex| step.gpus.get(index.0 as usize);
    let has_two_readings = listed_by_slurm
        .iter()
        .all(|index| as_position(index).is_some())
        && listed_by_slurm
            .iter()
            .any(|index| as_position(index) != Some(index));
    let lacks_peers = step.inside.as_ref().is_some_and(|inside| !inside.all_met);
    !plan.node.constrained && step.sharing.is_none() && lacks_peers && has_two_readings
}

fn meaning_of(listed_by_slurm: &GresSet, plan: &Plan) -> Meaning {
    let step = plan.step;
    let constrained = plan.node.constrained;
    if plan.node.gres.iter().any(|gres| gres.uuid.is_some()) {
        return Meaning::Indices;
    }
    // `exec` cannot see whether Slurm has UUIDs for MIG instances that are not its own.
    let maybe_by_uuid = step.inside.is_some() && plan.node.gres.iter().any(Gres::is_instance);
    if constrained && !maybe_by_uuid && step.sharing != Some(true) {
        return Meaning::OnlyCount;
    }
    let is_affected = step.slurm.map(|_| !shares_by_index(step));
    if step.sharing == Some(false) || is_affected == Some(false) || step.gpus.counts_from_zero() {
        return Meaning::Indices;
    }
    if step.sharing == Some(true) && is_affected == Some(true) && !maybe_by_uuid {
        return Meaning::Positions;
    }
    // Otherwise they are what the task's runtime will take them for, unless they cannot be.
    let of_peers = step
        .inside
        .iter()
        .flat_map(|inside| inside.numbers_of_peers.iter());
    let mut all = listed_by_slurm.iter().chain(of_peers);
    let are_positions = if constrained && !maybe_by_uuid {
        all.all(|number| (number.0 as usize) < step.gpus.len())
    } else {
        all.any(|number| !step.gpus.contains(number))
    };
    if are_positions {
        Meaning::Positions
    } else {
        Meaning::Indices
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
