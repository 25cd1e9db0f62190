//! The GPUs that a binding such as `map_gpu` names for each task, or that a run has claimed.

use super::allocation::Allocation;
use crate::placement::GpuPosition;
use crate::slurm::release::SHARING_BY_POSITION;
use crate::slurm::{Binding, listed_gpus, positions_by_binding};
use crate::{GresIndex, Node, Step};

/// Each task's own GPUs, where the binding names them.
pub(crate) fn named_gpus(
    node: &Node,
    step: &Step,
    allocation: &Allocation,
) -> Option<Vec<Vec<GpuPosition>>> {
    if !Binding::of_step(step).names_gpus() {
        return None;
    }
    // Only Slurm knows how many shards each GPU has, so prefer the GPUs that Slurm chose for each task.
    if let Some(marked) = step.forked.as_ref().and_then(|forked| forked.gpus.as_ref()) {
        if step.options.sharing != Some(true) {
            return marked
                .iter()
                .map(|gpus| allocation.positions_of(gpus))
                .collect();
        }
    }
    let by_uuid = node.gres.iter().any(|gres| gres.uuid.is_some());
    let counts_the_steps_gpus = match step.options.sharing {
        _ if by_uuid => false,
        Some(true) => !shares_by_index(step),
        _ => node.constrained,
    };
    let indices_of = |rank: usize| -> Option<Vec<GresIndex>> {
        if counts_the_steps_gpus {
            let positions = positions_by_binding(&step.options.tres_bind, step.gpus.len(), rank)?;
            return Some(positions.into_iter().map(|at| step.gpus[at]).collect());
        }
        let listed = listed_gpus(&step.options.tres_bind, rank + 1)?.pop()?;
        let mut indices: Vec<_> = listed.into_iter().map(GresIndex).collect();
        indices.retain(|index| step.gpus.contains(index));
        Some(if indices.is_empty() {
            vec![step.gpus[0]]
        } else {
            indices
        })
    };
    (0..step.tasks)
        .map(|rank| allocation.positions_of(&indices_of(rank)?))
        .collect()
}

/// The GPU of each run that could have a claim, with `each` runs on a GPU.
pub(super) fn claimed_gpus(
    step: &Step,
    allocation: &Allocation,
    each: usize,
) -> Option<Vec<Vec<GpuPosition>>> {
    (0..step.tasks)
        .map(|rank| allocation.positions_of(&[step.gpus[rank / each]]))
        .collect()
}

/// Whether Slurm counts the node's GPUs under `allow-task-sharing`, and not the step's.
/// It does so before 24.05.2, and where `AutoDetect` has found a MIG instance anywhere on the node.
pub(crate) fn shares_by_index(step: &Step) -> bool {
    let is_old = step
        .host
        .slurm
        .is_some_and(|slurm| slurm < SHARING_BY_POSITION);
    is_old || step.host.has_detected_mig
}
