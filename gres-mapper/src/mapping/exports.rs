//! Puts one task's mapping together, with all the variables that it exports.

use super::choice::{Choice, choose};
use super::naming::Naming;
use super::selection::select;
use super::{Mapping, Record, affinity, torch, undo};
use crate::placement::{GpuPosition, Nearness, network};
use crate::runtime::{containers, runtime_devices};
use crate::{Change, Environment, Error, GresSet, List, Plan, Selector, StepKind, Task, Vendor};

/// What tells a task its own GPU, rank and card. Slurm sets none of these.
const OF_ONE_TASK: [&str; 10] = [
    "GPU_REMAP_DEVICE",
    "LOCAL_RANK",
    "RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
    "FI_CXI_DEVICE_NAME",
];

pub(super) fn map<'a>(plan: &Plan<'a>, inherited: &Task) -> Result<Mapping<'a>, Error> {
    let mut task = inherited.clone();
    task.env.apply(&undo::after_launch(&inherited.env));

    let mut mapping = Mapping::default();
    let for_containers = match plan.allocation.vendor {
        Some(vendor) => give_gpus(plan, vendor, &task, &mut mapping)?,
        None => hide_all(plan, &task, &mut mapping),
    };
    let has_gpus = plan.allocation.vendor.is_some();
    if plan.request.torch
        && plan.step.kind != StepKind::Launcher
        && (has_gpus || !plan.request.site_default)
    {
        if !has_gpus {
            mapping.changes.push(Change::set("LOCAL_RANK", task.rank));
        }
        torch::export(plan.step, &task, &mut mapping);
    }
    if !plan.request.site_default || plan.step.lifted {
        let copies = copies(&task.env, &mapping.changes, &for_containers);
        mapping.changes.extend(copies);
    }
    mapping.changes = undo::noted(&inherited.env, mapping.changes);
    Ok(mapping)
}

/// Returns the selection variables that a container needs too.
fn give_gpus<'a>(
    plan: &Plan<'a>,
    vendor: Vendor,
    task: &Task,
    mapping: &mut Mapping<'a>,
) -> Result<Vec<Selector>, Error> {
    let allocation = &plan.allocation;
    let choice = choose(plan, task, &mut mapping.warnings)?;
    let naming = Naming::new(plan, vendor, task, &choice, &mut mapping.warnings)?;
    let selection = select(plan, &task.env, &naming, choice.placed.is_some())?;

    let mut seen: Vec<GpuPosition> = naming.devices.iter().map(|device| device.gpu).collect();
    seen.dedup();
    mapping.ordinals = naming.devices.iter().map(|device| device.ordinal).collect();
    mapping.gpus = seen.iter().map(|position| allocation[*position]).collect();
    mapping.changes = selection.changes;

    if plan.step.kind != StepKind::Standalone {
        let ascending: GresSet = mapping.indices().iter().copied().collect();
        mapping
            .changes
            .push(Change::set("SLURM_STEP_GPUS", ascending));
    }
    if selection.is_certain {
        export_identities(plan, &seen, mapping);
    }
    if plan.request.cpus {
        affinity::give_cpus(plan, task, choice.placed.is_some(), mapping);
    }
    let own = own_gpus(plan, task.rank, &choice, &seen);
    // What a launcher exports, all its workers would inherit.
    if plan.step.kind != StepKind::Launcher {
        mapping.own = naming
            .devices
            .iter()
            .position(|device| device.gpu == own.positions[0]);
        export_own_gpus(plan, task, &own, mapping);
    }
    if plan.request.verbose {
        mapping.nearness = nearness(plan, task, &own, mapping);
    }
    let given = choice
        .given
        .iter()
        .map(|position| allocation[*position].index)
        .collect();
    let record = Record::new(
        &task.env,
        plan.request,
        plan.step.gpus.clone(),
        given,
        mapping.indices(),
    );
    mapping.changes.push(Change::set(Record::VARIABLE, record));
    Ok(selection.decisive.into_iter().collect())
}

/// A step without GPUs may still be able to open some. A site's default leaves that alone, since
/// jobs may have relied on it. Returns the selection variables that a container needs too.
fn hide_all(plan: &Plan, task: &Task, mapping: &mut Mapping) -> Vec<Selector> {
    let node = plan.node;
    let mut for_containers = Vec::new();
    if plan.request.site_default {
        return for_containers;
    }
    for vendor in [Vendor::Nvidia, Vendor::Amd, Vendor::Intel] {
        let is_managed = node
            .gres
            .iter()
            .filter_map(|gres| node.gpu_of(gres))
            .any(|gpu| gpu.vendor == vendor);
        let present = runtime_devices(node, vendor, &task.open, &task.env).len();
        if is_managed && present > 0 {
            mapping.changes.push(Change::set(
                vendor.selector().name(),
                vendor.nothing(present),
            ));
            if plan.step.kind != StepKind::Launcher {
                for_containers.push(vendor.selector());
            }
        }
    }
    for_containers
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

/// The GPUs that a task's program is expected to use.
struct OwnGpus {
    /// One or more, with the one that it picks first.
    positions: Vec<GpuPosition>,
    /// How many tasks of lower rank pick that one too.
    turn: usize,
}

fn own_gpus(plan: &Plan, rank: usize, choice: &Choice, seen: &[GpuPosition]) -> OwnGpus {
    if let (Some(_), Some(placement)) = (choice.placed, &plan.placement) {
        return OwnGpus {
            positions: placement.share(rank).collect(),
            turn: placement.sharing(rank).turn,
        };
    }
    if seen.len() == plan.allocation.total && !plan.step.keeps_all() {
        // Where all tasks see the whole step, programs pick by local rank.
        OwnGpus {
            positions: vec![seen[rank % seen.len()]],
            turn: rank / seen.len(),
        }
    } else {
        // It is alone, or Slurm bound it and the others' GPUs are not known here.
        OwnGpus {
            positions: seen.to_vec(),
            turn: rank,
        }
    }
}

fn nearness(plan: &Plan, task: &Task, own: &OwnGpus, mapping: &Mapping) -> Option<Nearness> {
    let gpus: Vec<_> = own
        .positions
        .iter()
        .filter_map(|position| plan.allocation[*position].gpu)
        .collect();
    let cpus = match mapping.cpus() {
        Some(cpus) => cpus,
        None if task.cpus.is_empty() => plan.step.cpus.get(task.rank)?,
        None => &task.cpus,
    };
    let is_final = plan.request.cpus || plan.step.keeps_all();
    Nearness::new(plan.node, cpus, &gpus, &plan.step.allocated_cpus, is_final)
}

fn export_own_gpus(plan: &Plan, task: &Task, own: &OwnGpus, mapping: &mut Mapping) {
    let device = mapping.own.map(|device| device.to_string());
    if plan.request.mode.places() {
        mapping
            .changes
            .push(Change::new("GPU_REMAP_DEVICE", device.clone()));
    }
    if plan.request.exports_local_rank() {
        mapping.changes.push(Change::new("LOCAL_RANK", device));
    }
    if plan.request.nic {
        let gpus: Vec<_> = own
            .positions
            .iter()
            .map(|position| plan.allocation[*position])
            .collect();
        match network::variables(plan.node, &gpus, own.turn, &task.env) {
            Some(changes) => mapping.changes.extend(changes),
            None => mapping.remark = Some(network::NO_PORT.to_owned()),
        }
    }
}

fn copies(env: &Environment, changes: &[Change], selectors: &[Selector]) -> Vec<Change> {
    let names = changes.iter().map(|change| change.name.as_str());
    let own: Vec<&str> = names.filter(|name| OF_ONE_TASK.contains(name)).collect();
    if own.is_empty() && selectors.is_empty() {
        return Vec::new();
    }
    let mapped = env.with(changes);
    let mut copies = containers::copy_settings(&mapped, own);
    for &selector in selectors {
        copies.extend(containers::copy_selection(&mapped, selector));
    }
    copies
}
