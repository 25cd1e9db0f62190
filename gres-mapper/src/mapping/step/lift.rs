//! Whether a step's GPU binding is lifted, and the check that every task makes afterwards.

use super::fallback;
use crate::slurm::Binding;
use crate::{DeviceFile, Error, ErrorKind, GresSet, Mode, Node, Request, Step, StepKind, Task};

/// Whether the tasks need a lift, in the `mode` that is in force for the `request`.
pub(crate) fn is_needed(request: Request, mode: Mode, step: &Step) -> bool {
    // If srun has not forwarded its options, the step may have a binding that no variable shows.
    // `auto` never lifts on such a suspicion.
    let may_have_unseen_binding = step.options.sharing.is_none() && request.mode() != Mode::Auto;
    let may_be_bound = Binding::of_step(step) != Binding::None || may_have_unseen_binding;
    mode.places() && step.kind == StepKind::Tasks && may_be_bound
}

/// Whether each task can be given its own GPU after a lift. `devices` is Slurm's list of devices.
pub(crate) fn can_be_finished(step: &Step, is_node_read: bool, devices: &Node) -> bool {
    is_node_read || fallback::has_list_to_share(step, devices)
}

/// The device files that Slurm denies to a step whose filter allows the GPUs `allowed`.
pub(crate) fn denied_files(devices: &Node, allowed: &GresSet) -> Vec<DeviceFile> {
    // Without `ConstrainDevices`, or where Slurm confines only the job, the step has no filter.
    if allowed.is_empty() {
        return Vec::new();
    }
    let open = devices.open_with(allowed);
    let mut files = devices.files();
    files.retain(|file| !open.contains(file));
    files
}

/// Under cgroup v2 a task's device filter replaces the step's, so a lift that went wrong could open a `denied` file.
pub(crate) fn verify_denied(denied: &[DeviceFile], task: &Task) -> Result<(), Error> {
    let Some(file) = denied.iter().find(|file| task.open.contains(file)) else {
        return Ok(());
    };
    let message =
        format!("after its binding was lifted, the task can open {file}, which is not its step's");
    Err(Error::new(ErrorKind::ForeignGpu, message)
        .with_remedy("use --gpu-remap=repair, and tell an administrator"))
}
