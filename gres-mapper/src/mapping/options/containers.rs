//! Gets a task's variables into Apptainer and Singularity, also through `--cleanenv`.
//!
//! Both evaluate the file that `SINGULARITY_ENV_FILE` names when a container starts, so ours passes on the plain variables as
//! they then stand. A copy such as `APPTAINERENV_RANK` would beat what the task's script or launcher has set since.

use std::ffi::OsStr;

use crate::{Change, Environment, Selector, Step, StepKind, Task};

const FILE_VARIABLES: [&str; 2] = ["APPTAINER_ENV_FILE", "SINGULARITY_ENV_FILE"];
/// `apptainer.env` passes these variables only if the mapping has set them. It always passes the GPU variables.
const IF_SET_BY_US: [&str; 18] = [
    "GPU_REMAP_DEVICE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PET_NNODES",
    "PET_NODE_RANK",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
    "FI_CXI_DEVICE_NAME",
    "MV2_ENABLE_AFFINITY",
    "CUDA_MPS_PIPE_DIRECTORY",
    "CUDA_DEVICE_MAX_CONNECTIONS",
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
    let mut added = if step.is_lifted {
        copies_for_one_gpu(task, changes)
    } else {
        Vec::new()
    };
    let Some(file) = task.env_file.as_ref().filter(|_| !has_users_file) else {
        return added;
    };
    // Apptainer also reads this variable, but prefers `APPTAINER_ENV_FILE`. So a script can replace our file by setting
    // either.
    added.push(Change::set("SINGULARITY_ENV_FILE", file));
    let mut names = IF_SET_BY_US.to_vec();
    names.retain(|name| changes.iter().any(|change| change.name == *name));
    if !names.is_empty() {
        added.push(Change::set("GPU_REMAP_CONTAINER", names.join(" ")));
    }
    added
}

/// A typed `--env-file` replaces our file, and all containers of a lifted step would then use the step's first GPU. So
/// a task with one GPU also gets `APPTAINERENV_` copies. They do no harm: our file overrides them, and no script can
/// narrow a list of one GPU.
fn copies_for_one_gpu(task: &Task, changes: &[Change]) -> Vec<Change> {
    let written = |name: &str| {
        changes
            .iter()
            .rfind(|change| change.name == name)?
            .value
            .as_deref()
    };
    let selectors = [Selector::Cuda, Selector::Rocr, Selector::LevelZero].map(Selector::name);
    if selectors
        .into_iter()
        .filter_map(written)
        .any(|list| list.contains(','))
    {
        return Vec::new();
    }
    let (mut copies, mut values) = (Vec::new(), Vec::new());
    for name in selectors.into_iter().chain(["CUDA_DEVICE_ORDER"]) {
        let names = ["APPTAINERENV_", "SINGULARITYENV_"].map(|prefix| format!("{prefix}{name}"));
        let has_users_copy = names.iter().any(|copy| task.env.get(copy).is_some());
        if let Some(value) = written(name).filter(|_| !has_users_copy) {
            copies.extend(names.map(|copy| Change::set(&copy, value)));
            values.push(value);
        }
    }
    if !values.is_empty() {
        copies.push(Change::set("GPU_REMAP_COPIES", values.join(" ")));
    }
    copies
}

/// Whether `command` starts a container with its own `/dev` and `/tmp`, and does not bind both from the host.
/// A client of MPS needs the daemon's directory in `/tmp`, and its `/dev/shm`, which Apptainer binds only with all of `/dev`.
pub fn hides_mps(command: &[impl AsRef<OsStr>], env: &Environment) -> bool {
    const CONTAINING: [&str; 5] = ["-c", "--contain", "-C", "--containall", "--compat"];
    const BEFORE_A_VALUE: [&str; 6] = ["-B", "--bind", "--env", "--env-file", "--mount", "--pwd"];
    let words: Vec<&str> = command
        .iter()
        .filter_map(|word| word.as_ref().to_str())
        .collect();
    let program = words.first().and_then(|path| path.rsplit('/').next());
    if !matches!(program, Some("apptainer" | "singularity")) {
        return false;
    }
    // The options end at the image.
    let is_before_image = |pair: &&[&str]| {
        pair[1].starts_with('-')
            || ["exec", "run"].contains(&pair[1])
            || BEFORE_A_VALUE.contains(&pair[0])
    };
    let is_contained = words
        .windows(2)
        .take_while(is_before_image)
        .any(|pair| CONTAINING.contains(&pair[1]));

    let is_for_binds =
        |name: &str| name.starts_with("APPTAINER_BIND") || name.starts_with("SINGULARITY_BIND");
    let in_variables = env
        .iter()
        .filter(|(name, _)| is_for_binds(name))
        .map(|(_, value)| value);
    let texts = words.iter().copied().chain(in_variables);
    let paths: Vec<&str> = texts
        .flat_map(|text| text.split([',', ':', '=']))
        .map(|path| path.trim_end_matches('/'))
        .collect();
    let has_directory = paths
        .iter()
        .any(|path| *path == "/tmp" || path.starts_with("/tmp/gpu-remap-mps."));
    is_contained && !(has_directory && paths.contains(&"/dev"))
}
