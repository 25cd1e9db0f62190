//! Which of its visible GPUs a task is expected to use.

use super::choice::Choice;
use super::mapping::Mapping;
use super::numbering::Numbering;
use crate::mapping::plan::Plan;
use crate::mapping::restore::Record;
use crate::placement::GpuPosition;
use crate::runtime::View;
use crate::slurm::Binding;
use crate::{Change, Environment, Gpu, StepKind, Task};

pub(crate) fn export<'a>(
    plan: &Plan<'a>,
    task: &Task,
    choice: &Choice,
    numbering: &Numbering,
    mapping: &mut Mapping<'a>,
) -> OwnGpus {
    let own = own_gpus(plan, task.rank, choice, &numbering.gpus());
    if own.positions.is_empty() {
        return own;
    }
    // What a launcher exports, all its workers would inherit.
    if plan.step.kind != StepKind::Launcher {
        let mut devices = numbering.devices.iter();
        mapping.own = devices.position(|device| device.gpu == own.positions[0]);
        if plan.user_selection.is_some() {
            let chosen = task.env.with(&mapping.changes);
            let count = View::new(plan.node, numbering.vendor, &task.open, &chosen)
                .devices
                .len();
            mapping.own = task.rank.checked_rem(count);
        }
        export_device(plan, mapping);
    }
    let gpus = own
        .positions
        .iter()
        .filter_map(|position| plan.allocation[*position].gpu);
    mapping.own_gpus = gpus.collect();
    own
}

/// The GPUs that a task's program is expected to use.
pub(crate) struct OwnGpus {
    /// The task's first GPU comes first. A spare task has none.
    pub positions: Vec<GpuPosition>,
    /// How many tasks of lower rank have the same first GPU.
    pub turn: usize,
}

fn own_gpus(plan: &Plan, rank: usize, choice: &Choice, seen: &[GpuPosition]) -> OwnGpus {
    if let (Some(_), Some(placement)) = (choice.placed, &plan.placement) {
        return OwnGpus {
            positions: placement.share(rank).collect(),
            turn: placement.sharing(rank).turn,
        };
    }
    if seen.len() == plan.allocation.total && !plan.step.keeps_all_gpus() {
        // Where all tasks see the whole step, programs pick by local rank.
        OwnGpus {
            positions: vec![seen[rank % seen.len()]],
            turn: rank / seen.len(),
        }
    } else {
        // The task is alone on the node, or it is bound and does not know its peers' GPUs.
        OwnGpus {
            positions: seen.to_vec(),
            turn: rank,
        }
    }
}

fn export_device(plan: &Plan, mapping: &mut Mapping) {
    if plan.request.mode().places() {
        let device = mapping.own.map(|device| device.to_string());
        mapping
            .changes
            .push(Change::new("GPU_REMAP_DEVICE", device));
    }
}

impl<'a> View<'a> {
    /// The GPUs that process `rank` of `size` is expected to use. The processes have `shared` GPUs in all. If they all
    /// see the same list, each uses the entry at its rank. Otherwise each uses all that it sees. A spare task uses
    /// none.
    pub fn own_gpus(
        &self,
        env: &Environment,
        rank: usize,
        size: usize,
        shared: usize,
    ) -> Vec<&'a Gpu> {
        let record = Record::read(env).filter(|record| record.is_from_task(env));
        if record.is_some_and(|record| !record.request.working_ranks(size, shared).contains(&rank))
            && rank < size
        {
            return Vec::new();
        }
        let mut gpus = self.devices.clone();
        gpus.dedup();
        // After Slurm's defect, unbound tasks still have one common list, but it lacks some GPUs.
        let is_left_alone =
            Binding::of_task(env) == Binding::None && env.get("GPU_REMAP_DEVICE").is_none();
        let has_one_list = gpus.len() >= shared || (is_left_alone && gpus.len() * size > shared);
        let mut own = &self.devices[..];
        if size > 1 && !own.is_empty() && has_one_list {
            own = match env.number("GPU_REMAP_DEVICE") {
                Some(first) if first < own.len() => {
                    &own[first..own.len().min(first + (own.len() / size).max(1))]
                }
                _ => std::slice::from_ref(&own[rank % own.len()]),
            };
        }
        own.iter().filter_map(|device| device.gpu).collect()
    }
}
