//! The option `nic`.

use crate::mapping::plan::Plan;
use crate::mapping::task::mapping::Mapping;
use crate::mapping::task::own_gpus::OwnGpus;
use crate::placement::{GpuPosition, distances, network};
use crate::{StepKind, Task};

/// A spare task also communicates, so it gets the NIC of the GPU that is nearest its CPUs.
fn export_for_spare(plan: &Plan, task: &Task, mapping: &mut Mapping) {
    let cpus = mapping.cpus().unwrap_or(&task.cpus);
    let distance = |position: &GpuPosition| {
        let gpu = plan.allocation[*position].gpu?;
        Some(distances(plan.node, [cpus], &[&gpu.locality]))
    };
    let nearest = plan.allocation.positions().into_iter().min_by_key(distance);
    let borrowed = OwnGpus {
        positions: Vec::from_iter(nearest),
        turn: task.rank,
    };
    export_nics(plan, task, &borrowed, mapping);
}

fn export_nics(plan: &Plan, task: &Task, own: &OwnGpus, mapping: &mut Mapping) {
    if !plan.request.nic {
        return;
    }
    let gpus: Vec<_> = own
        .positions
        .iter()
        .map(|position| plan.allocation[*position])
        .collect();
    match network::variables(plan.node, &gpus, own.turn, &task.env) {
        Some(changes) => mapping.changes.extend(changes),
        None => mapping.notes.push(network::no_port(plan.node).to_owned()),
    }
}

pub(crate) fn export(plan: &Plan, task: &Task, own: &OwnGpus, mapping: &mut Mapping) {
    if own.positions.is_empty() {
        export_for_spare(plan, task, mapping);
    } else if plan.step.kind != StepKind::Launcher {
        export_nics(plan, task, own, mapping);
    }
}
