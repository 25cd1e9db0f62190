//! The mode in force for a step on a node. It is the same for all its tasks there, and is settled before they start.

use super::allocation::Allocation;
use crate::placement::moves_lone_task;
use crate::slurm::Binding;
use crate::{Mode, Request, Step, Vendor};

/// The mode of the `words`, or the one that `auto` stands for.
pub(crate) fn resolve(words: Request, step: &Step, allocation: &Allocation) -> Mode {
    if words.mode != Mode::Auto {
        return words.mode;
    }
    let Some(vendor) = allocation.vendor else {
        return Mode::Repair;
    };
    let count = allocation.total;
    match Binding::of_step(step) {
        Binding::None => Mode::ByRank,
        _ if moves_lone_task(step, words) => Mode::PerTask,
        // It has no peer to reach.
        _ if step.keeps_all() => Mode::Repair,
        Binding::PerTask(each)
            if step.gpus_per_task == Some(each) && each * step.tasks <= count =>
        {
            Mode::PerTask
        }
        // Tasks that share an Intel card would share out its tiles.
        Binding::Single(_) if vendor != Vendor::Intel || step.tasks <= count => Mode::PerTask,
        Binding::Map | Binding::Mask | Binding::Shared => Mode::PerTask,
        // How many GPUs are `closest` depends on CPUs that Slurm has yet to give out.
        _ => Mode::Repair,
    }
}

/// The same where the node cannot be read.
pub(crate) fn resolve_blindly(words: Request, step: &Step) -> Mode {
    let has_users_list = step.env.get("HIP_VISIBLE_DEVICES").is_some();
    if words.mode == Mode::Auto || (words.mode.places() && has_users_list) {
        return Mode::Repair;
    }
    words.mode
}
