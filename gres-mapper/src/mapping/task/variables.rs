//! Writes the variables that select a task's devices.

use super::mapping::Mapping;
use super::numbering::Numbering;
use crate::mapping::plan::Plan;
use crate::slurm::is_slurms;
use crate::{Change, Environment, Error, List, Ordinal, Selector, StepKind, Vendor};

/// Adds the variables to the mapping. Returns whether the runtime will certainly list exactly the task's devices, in
/// order.
pub(crate) fn select(
    plan: &Plan,
    env: &Environment,
    numbering: &Numbering,
    placed: bool,
    mapping: &mut Mapping,
) -> Result<bool, Error> {
    let vendor = numbering.vendor;
    let selector = selecting_variable(plan, env, numbering);
    let mut order_is_known = numbering.order_is_known(env);
    match device_order(plan, env, numbering, selector, placed) {
        Order::Leave => {}
        // Scripts often export this same value, so later steps keep it.
        Order::Confirm => mapping.inherited_changes.push(pci_order(env)?),
        Order::Change => {
            mapping.changes.push(pci_order(env)?);
            order_is_known = true;
        }
        Order::LeaveWithSlurmsList => {
            mapping.notes.extend(doubt_about_display_gpu(plan));
            return Ok(false);
        }
    }

    let ordinals: List<Ordinal> = numbering
        .devices
        .iter()
        .map(|device| device.ordinal)
        .collect();
    let uuids: Option<List<&str>> = numbering
        .gpus()
        .into_iter()
        .map(|gpu| plan.allocation.uuid(gpu))
        .collect();
    for &other in Selector::ALL {
        if Some(other) == selector {
            mapping
                .changes
                .push(Change::set(other.name(), list(plan, numbering)));
        } else if other != vendor.selector() && may_rewrite(plan, other, env) {
            mapping.changes.extend(vendor.beside(
                other,
                selector,
                plan.node,
                &ordinals,
                uuids.as_ref(),
            ));
        }
    }
    Ok(match selector {
        _ if plan.user_selection.is_some() => false,
        Some(_) => order_is_known || numbering.uuids.is_some(),
        None => order_is_known && numbering.sees_all,
    })
}

/// The value of the variable that selects the task's devices.
fn list(plan: &Plan, numbering: &Numbering) -> String {
    // Where Slurm sets no list, a job script may export its own for its steps. A later `srun` must remove ours and keep
    // the script's, even if both name the same GPUs. So ours gets a leading zero, which changes no number.
    let is_added_to_script =
        plan.step.kind == StepKind::Launcher && !plan.node.selectors.contains(&Selector::Cuda);
    if is_added_to_script && numbering.vendor == Vendor::Nvidia && numbering.uuids.is_none() {
        return format!("0{}", numbering.list());
    }
    numbering.list()
}

/// What to do with `CUDA_DEVICE_ORDER`. By default CUDA puts the fastest model first. Setting the PCI order can change
/// which GPU is `cuda:0`, so it is set only if the mapping needs it.
enum Order {
    /// The mapping does not depend on it, or it is fixed already.
    Leave,
    /// The GPUs are of one model. CUDA promises no order for them, so set the PCI order, which it uses in practice.
    Confirm,
    /// The GPUs are of several models, and the mapping needs their numbers.
    Change,
    /// The GPUs are of several models, and Slurm's list is complete. The list stays as it is.
    LeaveWithSlurmsList,
}

fn device_order(
    plan: &Plan,
    env: &Environment,
    numbering: &Numbering,
    selector: Option<Selector>,
    placed: bool,
) -> Order {
    let names_some_by_number =
        selector.is_some() && numbering.uuids.is_none() && (placed || !numbering.sees_all);
    if numbering.vendor != Vendor::Nvidia || !plan.node.constrained || !names_some_by_number {
        Order::Leave
    } else if numbering.one_model && env.get("CUDA_DEVICE_ORDER").is_none() {
        Order::Confirm
    } else if numbering.order_is_known(env) {
        Order::Leave
    } else if placed || !slurms_list_is_whole(plan, env, numbering) {
        Order::Change
    } else {
        Order::LeaveWithSlurmsList
    }
}

fn slurms_list_is_whole(plan: &Plan, env: &Environment, numbering: &Numbering) -> bool {
    let entries = env
        .get(Selector::Cuda.name())
        .map(|list| list.split(',').count());
    // If Slurm wrongly assumes that the tasks are confined, it gives them all the same list.
    let is_only_counted = numbering.devices.len() < plan.allocation.total
        && numbering.reaches_all
        && plan.step.options.sharing != Some(true);
    entries == Some(numbering.devices.len()) && !is_only_counted
}

fn pci_order(env: &Environment) -> Result<Change, Error> {
    if env.get("CUDA_DEVICE_ORDER").is_some() {
        return Err(Error::ambiguous(
            "CUDA_DEVICE_ORDER is not PCI_BUS_ID and the GPUs differ in model, so their ordinals are unknown",
            "unset it, or add the option uuid",
        ));
    }
    Ok(Change::set("CUDA_DEVICE_ORDER", "PCI_BUS_ID"))
}

/// Slurm's numbers stay right if an unmanaged GPU is slower than the others, as a display GPU nearly always is.
fn doubt_about_display_gpu(plan: &Plan) -> Option<String> {
    let node = plan.node;
    let is_managed = |file| node.gres.iter().any(|gres| gres.files.contains(&file));
    let mut others = node.gpus.iter();
    let other = others.find(|gpu| gpu.vendor == Vendor::Nvidia && !is_managed(gpu.file()))?;
    Some(format!(
        "{} is not managed by Slurm and is another model, so CUDA gives it to the task if it is the faster GPU; add the option uuid",
        other.file()
    ))
}

/// The variable that will select the task's GPUs. A variable that is not set is added only if the task would be wrong
/// without it.
fn selecting_variable(plan: &Plan, env: &Environment, numbering: &Numbering) -> Option<Selector> {
    let own = numbering.vendor.selector();
    let by_uuid = numbering.uuids.is_some();
    if may_rewrite(plan, own, env) {
        return Some(own);
    }
    // ROCm's own variable would outrank CUDA's, which HIP reads too.
    if numbering.vendor == Vendor::Amd
        && !by_uuid
        && is_slurms(Selector::Cuda, plan.node, plan.step, env)
    {
        return Some(Selector::Cuda);
    }
    let may_add = plan.user_selection.is_none();
    (may_add && (!numbering.sees_all || by_uuid)).then_some(own)
}

/// Whether the variable is in use and ours to change.
fn may_rewrite(plan: &Plan, selector: Selector, env: &Environment) -> bool {
    let is_set = env.get(selector.name()).is_some();
    if selector == Selector::Hip {
        return is_set && plan.user_selection.is_none();
    }
    plan.node.selectors.contains(&selector) || (is_set && plan.user_selection.is_none())
}
