//! Gets a task's variables into Apptainer and Singularity, also through `--cleanenv`.
//!
//! Both evaluate the file that `*_ENV_FILE` names when a container starts, so ours passes on the plain variables as
//! they then stand. A copy such as `APPTAINERENV_RANK` would beat what the task's script or launcher has set since.

use crate::{Change, Selector, Step, StepKind, Task};

/// The text of that file.
pub const ENV_FILE: &str = include_str!("apptainer.env");

const FILE_VARIABLES: [&str; 2] = ["APPTAINER_ENV_FILE", "SINGULARITY_ENV_FILE"];
/// The file passes these on only where the mapping has set them. It always passes those that select GPUs.
const IF_SET_BY_US: [&str; 13] = [
    "GPU_REMAP_DEVICE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
    "FI_CXI_DEVICE_NAME",
    "MV2_ENABLE_AFFINITY",
    "CUDA_MPS_PIPE_DIRECTORY",
];

/// What to add to the `changes` of a task's mapping.
pub(crate) fn pass_on(step: &Step, task: &Task, changes: &[Change]) -> Vec<Change> {
    // mpirun copies a batch script's variables to other nodes, and a file that is missing there is fatal.
    let has_other_nodes = task
        .env
        .number("SLURM_JOB_NUM_NODES")
        .is_some_and(|nodes| nodes > 1);
    if step.kind == StepKind::Launcher && has_other_nodes {
        return Vec::new();
    }
    let has_users_file = FILE_VARIABLES
        .iter()
        .any(|name| task.env.get(name).is_some());
    let file = match &task.env_file {
        Some(file) if !has_users_file => file,
        _ if step.is_lifted => return copy_of_one_gpu(task, changes),
        _ => return Vec::new(),
    };
    let mut added = FILE_VARIABLES.map(|name| Change::set(name, file)).to_vec();
    let mut names = IF_SET_BY_US.to_vec();
    names.retain(|name| changes.iter().any(|change| change.name == *name));
    if !names.is_empty() {
        added.push(Change::set("GPU_REMAP_CONTAINER", names.join(" ")));
    }
    added
}

/// Without the file, all of a lifted step's containers would use its first GPU. No script can narrow a list of one.
fn copy_of_one_gpu(task: &Task, changes: &[Change]) -> Vec<Change> {
    let mut copies = Vec::new();
    for selector in [Selector::Cuda, Selector::Rocr, Selector::LevelZero] {
        let copy = format!("APPTAINERENV_{}", selector.name());
        let change = changes.iter().find(|change| change.name == selector.name());
        let Some(list) = change.and_then(|change| change.value.as_ref()) else {
            continue;
        };
        if !list.contains(',') && task.env.get(&copy).is_none() {
            copies.push(Change::set(&copy, list));
        }
    }
    copies
}
