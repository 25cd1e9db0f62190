//! Which variables Slurm sets on a node, and whether it fills them with numbers or with UUIDs.

use crate::{Environment, GresIndex, Node, Selector, Step};

/// No UUID is longer.
const LONGEST_NAME: usize = 96;

/// Learns from the step's variables which of them Slurm sets, and whether it uses UUIDs. A variable that does not list
/// the step's GPUs is the user's, because `Flags=` in `gres.conf` has turned it off.
pub fn adopt_slurm_names(node: &mut Node, step: &Step) {
    node.selectors.clear();
    for &selector in Selector::SLURM_DEFAULT {
        let Some(list) = step.env.get(selector.name()) else {
            continue;
        };
        // The first of Slurm's variables gives the names, and the others repeat them.
        let is_slurms = if node.selectors.is_empty() {
            adopt_uuids(node, &step.gpus, list)
        } else {
            step_names(node, &step.gpus, list).is_some()
        };
        if is_slurms {
            node.selectors.push(selector);
        }
    }
}

/// If Slurm could have written `list` for `gpus`, stores the UUIDs from it and returns true.
pub(crate) fn adopt_uuids(node: &mut Node, gpus: &[GresIndex], list: &str) -> bool {
    let Some(uuids) = step_names(node, gpus, list) else {
        return false;
    };
    for (index, uuid) in gpus.iter().zip(uuids) {
        node.gres[index.0 as usize].uuid = uuid.map(str::to_owned);
    }
    true
}

/// The UUID of each of `gpus` that has one in `list`, or `None` if Slurm would not write that list.
fn step_names<'a>(node: &Node, gpus: &[GresIndex], list: &'a str) -> Option<Vec<Option<&'a str>>> {
    if list.split(',').count() != gpus.len() {
        return None;
    }
    let mut uuids = Vec::new();
    for ((position, &index), name) in (0..).zip(gpus).zip(list.split(',')) {
        node.gres.get(index.0 as usize)?;
        let number = if node.constrained { position } else { index.0 };
        if is_uuid_of(node, index, name) {
            uuids.push(Some(name));
        } else if name == number.to_string() {
            uuids.push(None);
        } else {
            return None;
        }
    }
    Some(uuids)
}

/// Whether `name` is the UUID of this GPU or MIG instance, as far as the driver lets us tell.
fn is_uuid_of(node: &Node, index: GresIndex, name: &str) -> bool {
    let Some(gres) = node.gres.get(index.0 as usize) else {
        return false;
    };
    let fits = match node.gpu_of(gres).and_then(|gpu| gpu.uuid.as_deref()) {
        _ if gres.is_instance() => name.starts_with("MIG-"),
        // Only NVML lists MIG instances, so `exec` may know one by nothing but its name.
        _ if gres.files.is_empty() && name.starts_with("MIG-") => true,
        Some(own) => own.eq_ignore_ascii_case(name),
        None => name.starts_with("GPU-"),
    };
    fits && name.len() <= LONGEST_NAME
}

/// Whether Slurm wrote this variable for the task with environment `env`, or would have but for the
/// defect. It always writes as many entries as it puts into `SLURM_STEP_GPUS`.
pub(crate) fn is_slurms(selector: Selector, node: &Node, step: &Step, env: &Environment) -> bool {
    let entries = |name: &str| env.get(name).map(|list| list.split(',').count());
    let is_as_bound = env.get("SLURMD_TRES_BIND").is_none()
        || entries(selector.name()) == entries("SLURM_STEP_GPUS");
    node.selectors.contains(&selector) && (is_as_bound || step.kind != crate::StepKind::Tasks)
}
