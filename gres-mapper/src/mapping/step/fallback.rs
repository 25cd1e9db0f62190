//! What a task gets if the node cannot be read: everything that needs no facts about the node.

use std::convert::Infallible;

use super::assemble::with_common_parts;
use crate::mapping::plan::Overrides;
use crate::mapping::restore;
use crate::mapping::task::mapping::Mapping;
use crate::slurm::{Binding, positions_by_binding};
use crate::text::listed;
use crate::{Change, GresIndex, Mode, Node, Request, Selector, Step, StepKind, Task, Vendor};

/// Gives the task the step's own list, divided by rank if the `mode` says so, and the variables of `torch`.
pub(crate) fn mapping(
    request: Request,
    mode: Mode,
    step: &Step,
    overrides: &Overrides,
    task: &Task,
) -> Mapping<'static> {
    let Ok(mut mapping) = with_common_parts(request, step, overrides, task, |task, mapping| {
        distribute_list(request, mode, step, task, mapping);
        Ok::<(), Infallible>(())
    });
    if mapping.own.is_none() && !request.torch && step.gpus.is_empty() {
        // An earlier mapping of this very task stays whole.
        mapping.changes = restore::leftovers(&task.env);
    }
    mapping
}

/// Whether the step's list is enough to give each task its GPU. Only then may a binding be lifted on a node that cannot
/// be read. `devices` is Slurm's list of devices.
pub(crate) fn has_list_to_share(step: &Step, devices: &Node) -> bool {
    // A number cannot select a MIG instance, or a device of a kind that we do not know.
    let selects = |(entry, index): (&&str, &GresIndex)| {
        let gres = devices.gres.get(index.0 as usize);
        entry.starts_with("MIG-")
            || gres.is_some_and(|gres| !gres.files.is_empty() && !gres.is_instance())
    };
    let has_list = |selector: &Selector| {
        entries(step, selector.name())
            .is_some_and(|list| list.iter().zip(step.gpus.iter()).all(selects))
    };
    // Level Zero may count tiles.
    step.host
        .driver
        .is_some_and(|vendor| vendor != Vendor::Intel && vendor.variables().iter().any(has_list))
}

fn distribute_list(request: Request, mode: Mode, step: &Step, task: &Task, mapping: &mut Mapping) {
    let is_bound = Binding::of_task(&task.env) != Binding::None;
    if step.gpus.is_empty() || (is_bound && !step.is_lifted) {
        // Slurm's own variables stay.
        mapping.own = is_bound.then_some(0);
        return;
    }
    let count = step.gpus.len();
    // Given a list of MIG instances, all tasks would use the first.
    let has_instances = step
        .env
        .get(Selector::Cuda.name())
        .is_some_and(|list| list.starts_with("MIG-"));
    let sees_only_its_own = mode == Mode::PerTask || (is_bound && has_instances);
    let mut share: Vec<usize> = (0..count).collect();
    let mut own = task.rank * step.options.gpus_per_task.unwrap_or(1) % count;
    if sees_only_its_own && step.host.driver.is_some() {
        share = own_share(request, step, task).unwrap_or(share);
        own = 0;
    }
    mapping.own = (step.kind != StepKind::Launcher).then_some(own);

    let rocr_list =
        entries(step, Selector::Rocr.name()).filter(|_| step.host.driver == Some(Vendor::Amd));
    let selectors = Selector::SLURM_DEFAULT
        .iter()
        .map(|selector| selector.name());
    for name in selectors.chain(["SLURM_STEP_GPUS"]) {
        let Some(entries) = entries(step, name) else {
            continue;
        };
        let indexes_rocr = [Selector::Cuda.name(), Selector::Opencl.name()].contains(&name);
        let list = match &rocr_list {
            // If a script unsets ROCr's variable, numbers from 0 must still name the step's own GPUs.
            Some(rocr) if indexes_rocr => {
                (listed(rocr) == listed(0..count)).then(|| listed(0..share.len()))
            }
            _ => Some(listed(share.iter().map(|at| entries[*at]))),
        };
        mapping.changes.push(Change::new(name, list));
    }
}

/// The entries of a variable, if it has one for each of the step's GPUs.
fn entries<'a>(step: &'a Step, name: &str) -> Option<Vec<&'a str>> {
    let entries: Vec<&str> = step.env.get(name)?.split(',').collect();
    (entries.len() == step.gpus.len()).then_some(entries)
}

/// Which entries of the step's list are the task's own. A launcher and a spare task have none.
fn own_share(request: Request, step: &Step, task: &Task) -> Option<Vec<usize>> {
    let count = step.gpus.len();
    if Binding::of_task(&task.env).names_gpus() {
        if let Some(named) =
            positions_by_binding(task.env.get("SLURMD_TRES_BIND")?, count, task.rank)
        {
            return Some(named);
        }
    }
    let working = request.working_ranks(step.tasks, count);
    if step.keeps_all_gpus() || !working.contains(&task.rank) {
        return None;
    }
    let rank = task.rank - working.start;
    let even = (count / working.len()).max(1);
    Some(match step.options.gpus_per_task {
        Some(each) if each * working.len() <= count => (rank * each..(rank + 1) * each).collect(),
        _ => (rank * count / working.len()..).take(even).collect(),
    })
}
