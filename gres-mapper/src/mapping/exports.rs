//! Puts one task's mapping together, with all the variables that it exports.

use super::choice::{Choice, choose};
use super::naming::Naming;
use super::selection::select;
use super::{Mapping, Record, undo};
use crate::placement::{GpuPosition, network};
use crate::runtime::{containers, runtime_devices};
use crate::{Change, Environment, Error, GresSet, List, Plan, Selector, StepKind, Task, Vendor};

/// What tells a task its own GPU and card. Slurm sets none of these.
const OF_ONE_TASK: [&str; 5] = [
    "GPU_REMAP_DEVICE",
    "LOCAL_RANK",
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
];

pub(super) fn map<'a>(plan: &Plan<'a>, inherited: &Task) -> Result<Mapping<'a>, Error> {
    let mut task = inherited.clone();
    task.env.apply(&undo::after_launch(&inherited.env));

    let mut mapping = Mapping::default();
    let for_containers = match plan.allocation.vendor {
        Some(vendor) => give_gpus(plan, vendor, &task, &mut mapping)?,
        None => hide_all(plan, &task, &mut mapping),
    };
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
    // What a launcher exports, all its workers would inherit.
    if plan.step.kind != StepKind::Launcher {
        let own = own_gpu(plan, task.rank, &choice, &seen);
        mapping.own = naming
            .devices
            .iter()
            .position(|device| device.gpu == own.position);
        export_own_gpu(plan, task, &own, &seen, mapping);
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

/// The GPU that a task's program is expected to pick.
struct OwnGpu {
    position: GpuPosition,
    /// How many tasks of lower rank pick it too.
    turn: usize,
}

fn own_gpu(plan: &Plan, rank: usize, choice: &Choice, seen: &[GpuPosition]) -> OwnGpu {
    if let (Some(_), Some(placement)) = (choice.placed, &plan.placement) {
        let nearest = |rank: usize| placement.share(rank).next();
        if let Some(position) = nearest(rank) {
            let turn = (0..rank)
                .filter(|earlier| nearest(*earlier) == Some(position))
                .count();
            return OwnGpu { position, turn };
        }
    }
    if seen.len() == plan.allocation.total {
        // Where all tasks see the whole step, programs pick by local rank.
        OwnGpu {
            position: seen[rank % seen.len()],
            turn: rank / seen.len(),
        }
    } else {
        // Slurm bound the task, and the others' GPUs are not known here.
        OwnGpu {
            position: seen[0],
            turn: rank,
        }
    }
}

fn export_own_gpu(
    plan: &Plan,
    task: &Task,
    own: &OwnGpu,
    seen: &[GpuPosition],
    mapping: &mut Mapping,
) {
    let device = mapping.own.map(|device| device.to_string());
    if plan.request.mode.places() {
        mapping
            .changes
            .push(Change::new("GPU_REMAP_DEVICE", device.clone()));
    }
    if plan.request.local_rank {
        mapping.changes.push(Change::new("LOCAL_RANK", device));
    }
    if plan.request.nic {
        let positions = if plan.step.tasks == 1 {
            seen
        } else {
            &[own.position]
        };
        let gpus: Vec<_> = positions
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
