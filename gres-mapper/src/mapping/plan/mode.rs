//! Decides the mode for a step on a node, before its tasks start.

use super::allocation::Allocation;
use crate::placement::moves_lone_task;
use crate::slurm::Binding;
use crate::{Mode, Request, Step, Vendor};

/// The mode of the `request`, or the one that `auto` stands for.
pub(crate) fn resolve(request: Request, step: &Step, allocation: &Allocation) -> Mode {
    if request.mode() != Mode::Auto {
        return request.mode();
    }
    let Some(vendor) = allocation.vendor else {
        return Mode::Repair;
    };
    let count = allocation.total;
    match Binding::of_step(step) {
        Binding::None => Mode::ByRank,
        _ if count == 1 && moves_lone_task(step, request) => Mode::PerTask,
        // A launcher or a lone task has no peers on the node.
        _ if step.keeps_all_gpus() => Mode::Repair,
        Binding::PerTask(each)
            if step.options.gpus_per_task == Some(each) && each * step.tasks <= count =>
        {
            Mode::PerTask
        }
        // Tasks that share an Intel GPU would divide its tiles.
        Binding::Single(_) if vendor != Vendor::Intel || step.tasks <= count => Mode::PerTask,
        Binding::Map | Binding::Mask | Binding::Shared => Mode::PerTask,
        // How many GPUs are `closest` depends on CPUs that Slurm has yet to give out.
        _ => Mode::Repair,
    }
}

/// Like [`resolve`], for a node that cannot be read.
pub(crate) fn resolve_without_node(request: Request, step: &Step) -> Mode {
    let has_users_list = step.env.get("HIP_VISIBLE_DEVICES").is_some();
    if request.mode() == Mode::Auto || (request.mode().places() && has_users_list) {
        return Mode::Repair;
    }
    request.mode()
}
