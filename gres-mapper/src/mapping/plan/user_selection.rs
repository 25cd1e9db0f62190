//! A choice of GPUs that the user made before the step began, in a variable that Slurm leaves alone.

use crate::mapping::restore::is_ours;
use crate::runtime::View;
use crate::slurm::Binding;
use crate::{Node, Selector, Step, Vendor};

/// The variable in which the user has chosen GPUs, if any. It keeps its value, and the tasks are not placed.
pub(crate) fn find(node: &Node, step: &Step, vendor: Vendor) -> Option<Selector> {
    let is_a_choice = |selector: &Selector| {
        let Some(list) = step.env.get(selector.name()) else {
            return false;
        };
        if node.selectors.contains(selector) || is_ours(&step.env, selector.name()) {
            return false;
        }
        let is_turned_off = *selector != Selector::Hip;
        let view = View::new(node, vendor, &node.open_with(&step.gpus), &step.env);
        let is_foreign = !node.constrained
            && view
                .indices(node)
                .is_none_or(|gpus| gpus.iter().any(|gpu| !step.gpus.contains(gpu)));
        // A list with an entry that selects nothing is a mistake. HIP's list is an exception: it may be short only
        // because of Slurm's defect, or hide all GPUs on purpose.
        let is_mistaken = is_turned_off && !view.missing.is_empty();
        !is_foreign && !is_mistaken && !lists_all(list, node, step, *selector)
    };
    vendor.variables().iter().copied().find(is_a_choice)
}

/// Whether `list` names all of a task's GPUs in their usual order, and so chooses nothing.
fn lists_all(list: &str, node: &Node, step: &Step, selector: Selector) -> bool {
    let counts_the_tasks_gpus =
        node.constrained || (selector == Selector::Hip && node.selectors.contains(&Selector::Rocr));
    if !counts_the_tasks_gpus {
        return list == step.gpus.to_string();
    }
    let each = Binding::of_step(step)
        .gpus_per_task()
        .filter(|_| step.tasks > 1);
    let counts_up = list
        .split(',')
        .enumerate()
        .all(|(at, entry)| entry == at.to_string());
    counts_up && list.split(',').count() >= each.unwrap_or(step.gpus.len())
}
