//! Puts one task's mapping together, with all the variables that it exports.

use crate::mapping::options::{containers, cpus, mps, nic, torch};
use crate::mapping::plan::{Overrides, Plan};
use crate::mapping::restore;
use crate::mapping::restore::{Record, task_of};
use crate::mapping::task::choose::choose;
use crate::mapping::task::mapping::Mapping;
use crate::mapping::task::numbering::Numbering;
use crate::mapping::task::own_gpus;
use crate::mapping::task::variables::select;
use crate::placement::GpuPosition;
use crate::runtime::runtime_devices;
use crate::{Change, Error, ErrorKind, GresSet, List, Request, Step, StepKind, Task, Vendor};

impl<'a> Plan<'a> {
    /// Maps one task. An error means that its mapping is ambiguous.
    pub fn map(&self, task: &Task) -> Result<Mapping<'a>, Error> {
        if task.rank >= self.step.tasks {
            let message = format!(
                "a step of {} tasks has no local rank {}",
                self.step.tasks, task.rank
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if !self.mode.maps() {
            return Ok(Mapping::default());
        }
        map(self, task)
    }
}

fn map<'a>(plan: &Plan<'a>, task: &Task) -> Result<Mapping<'a>, Error> {
    with_common_parts(
        plan.request,
        plan.step,
        plan.overrides,
        task,
        |task, mapping| {
            match plan.allocation.vendor {
                Some(vendor) => give_gpus(plan, vendor, task, mapping)?,
                None => hide_all(plan, task, mapping),
            }
            Ok(())
        },
    )
}

/// Calls `give_gpus`, and adds the parts of a mapping that need no facts about the node.
pub(crate) fn with_common_parts<'a, E>(
    request: Request,
    step: &Step,
    overrides: &Overrides,
    inherited: &Task,
    give_gpus: impl FnOnce(&Task, &mut Mapping<'a>) -> Result<(), E>,
) -> Result<Mapping<'a>, E> {
    let mut task = inherited.clone();
    task.env.apply(&restore::after_launch(&inherited.env));

    let mut mapping = Mapping::default();
    give_gpus(&task, &mut mapping)?;
    torch::export(
        request,
        step,
        overrides.worker.as_ref(),
        &task,
        &mut mapping,
    );
    if !mapping.changes.is_empty() {
        let for_containers = containers::pass_on(step, &task, &mapping.changes);
        mapping.changes.extend(for_containers);
    }
    mapping.changes = restore::noted(&inherited.env, mapping.changes);
    mapping.changes.append(&mut mapping.inherited_changes);
    Ok(mapping)
}

fn give_gpus<'a>(
    plan: &Plan<'a>,
    vendor: Vendor,
    task: &Task,
    mapping: &mut Mapping<'a>,
) -> Result<(), Error> {
    let allocation = &plan.allocation;
    let choice = choose(plan, task, mapping)?;
    let placed = choice.placed.is_some();
    let numbering = Numbering::new(plan, vendor, task, &choice, &mut mapping.warnings)?;
    let is_certain =
        !plan.overrides.keeps_variables && select(plan, &task.env, &numbering, placed, mapping)?;

    let seen = numbering.gpus();
    mapping.ordinals = numbering
        .devices
        .iter()
        .map(|device| device.ordinal)
        .collect();
    mapping.gpus = seen.iter().map(|position| allocation[*position]).collect();
    if is_certain {
        export_identities(plan, &seen, mapping);
    }
    if plan.request.cpus() && plan.mode.places() {
        cpus::give_cpus(plan, task, placed, mapping);
    }
    let own = own_gpus::export(plan, task, &choice, &numbering, mapping);
    nic::export(plan, task, &own, mapping);
    mps::export(plan, task, &choice, &numbering, mapping);

    if plan.overrides.lacks_indices {
        return Ok(());
    }
    if plan.step.kind != StepKind::Standalone {
        let ascending: GresSet = mapping.indices().iter().copied().collect();
        mapping
            .changes
            .push(Change::set("SLURM_STEP_GPUS", ascending));
    }
    let bound = choice
        .bound
        .iter()
        .map(|position| allocation[*position].index);
    let record = Record {
        task: task_of(&task.env),
        worker: plan
            .overrides
            .worker
            .iter()
            .map(|worker| worker.name.as_str())
            .collect(),
        request: plan.request,
        shared_gpus: plan.step.gpus.clone(),
        bound: bound.collect(),
        seen: mapping.indices(),
    };
    mapping.changes.push(Change::set(Record::VARIABLE, record));
    Ok(())
}

/// A step without GPUs may still be able to open some.
fn hide_all(plan: &Plan, task: &Task, mapping: &mut Mapping) {
    let node = plan.node;
    // Intel has no way to hide them: Level Zero takes an empty mask for all, and crashes on one that selects nothing.
    for vendor in [Vendor::Nvidia, Vendor::Amd] {
        let mut managed = node.gres.iter().filter_map(|gres| node.gpu_of(gres));
        let present = runtime_devices(node, vendor, &task.open, &task.env).len();
        if managed.any(|gpu| gpu.vendor == vendor) && present > 0 {
            let nothing = Change::set(vendor.selector().name(), "");
            mapping.changes.push(nothing);
        }
    }
}

fn export_identities(plan: &Plan, seen: &[GpuPosition], mapping: &mut Mapping) {
    let addresses: Option<List<_>> = mapping
        .gpus
        .iter()
        .map(|allocated| allocated.gpu.map(|gpu| gpu.pci))
        .collect();
    if let Some(addresses) = addresses {
        mapping
            .changes
            .push(Change::set("GPU_REMAP_PCI_IDS", addresses));
    }
    let uuids: Option<List<_>> = seen
        .iter()
        .map(|position| plan.allocation.uuid(*position))
        .collect();
    if let Some(uuids) = uuids {
        mapping.changes.push(Change::set("GPU_REMAP_UUIDS", uuids));
    }
}
