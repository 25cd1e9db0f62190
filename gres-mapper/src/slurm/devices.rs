//! Validates a node's list of devices against the cgroups that Slurm built from its own.

use super::binding::Binding;
use crate::{DeviceFile, Environment, Error, ErrorKind, GresIndex, Node, Step};

/// The files that the step's GPUs need.
pub fn step_files<'a>(
    step: &'a Step,
    node: &'a Node,
) -> impl Iterator<Item = (GresIndex, DeviceFile)> {
    let own = node
        .indexed()
        .filter(|(index, _)| step.gpus.contains(index));
    own.flat_map(|(index, gres)| gres.needed_files().map(move |file| (index, file)))
}

/// Fails if one of the step's GPUs cannot be opened. This test also works in the job's cgroup.
pub fn verify_own_are_open(step: &Step, node: &Node, open: &[DeviceFile]) -> Result<(), Error> {
    for (index, file) in step_files(step, node) {
        if !open.contains(&file) {
            return Err(Error::node_mismatch(format!(
                "GPU {index} of this step is {file}, which the step cannot open"
            )));
        }
    }
    Ok(())
}

/// Fails if a GPU outside the step can be opened. This test works only in the step's or a task's cgroup.
pub fn verify_others_are_closed(
    step: &Step,
    node: &Node,
    open: &[DeviceFile],
) -> Result<(), Error> {
    if !node.constrained {
        return Ok(());
    }
    for (index, gres) in node.indexed() {
        if !step.gpus.contains(&index) && gres.is_among(open) && !gres.is_instance() {
            return Err(Error::node_mismatch(format!(
                "the step has GPUs {} but can also open GPU {index}, so the node's device list is not Slurm's",
                step.gpus
            )));
        }
    }
    Ok(())
}

/// For a task with the environment `env`, whose container lacks the file of one of its step's GPUs.
pub fn not_in_container(file: DeviceFile, has_other_gpus: bool, env: &Environment) -> Error {
    // pyxis makes one container for a node's tasks, with the GPUs that the first of them can open.
    let remedy = if has_other_gpus && Binding::of_task(env) != Binding::None {
        "it has only one task's GPUs, so use --gpu-remap=per-task, which lifts the binding"
    } else {
        "give it the step's GPUs, with pyxis by NVIDIA_VISIBLE_DEVICES=all, or use --gpu-remap=off"
    };
    let message = format!("the task's container has no {file}");
    Error::new(ErrorKind::NotInContainer, message).with_remedy(remedy)
}
