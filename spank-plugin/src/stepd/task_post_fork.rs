//! As root, for each task in turn, after its affinity is set and before any task goes on.

use gres_mapper::Request;
use gres_mapper::mapping::placement_of;
use node_probe::affinity;
use slurm_spank::SpankHandle;

use super::{Gathered, gathered};

/// Notes the task's CPUs. After the last task, places them all.
pub(crate) fn place(spank: &SpankHandle, request: Request) {
    let mut gathered = gathered();
    let Some(Gathered {
        step,
        node: Ok(node),
        early_placement: None,
        shared,
    }) = gathered.as_mut()
    else {
        return;
    };
    let is_next = spank.task_id().ok() == Some(step.cpus.len() as i32);
    if !request.mode.places() || !is_next {
        return;
    }
    step.cpus
        .extend(spank.task_pid().ok().and_then(affinity::of));
    if step.cpus.len() < step.tasks {
        return;
    }
    // A plan that fails here fails again in the tasks, which can say so.
    let Ok(plan) = gres_mapper::plan(node, step, request) else {
        return;
    };
    if let Some(placement) = placement_of(&plan) {
        shared.write_placement(placement);
    }
}
