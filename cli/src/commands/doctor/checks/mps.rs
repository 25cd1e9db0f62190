//! Whether a container can reach the task's MPS daemon.

use std::path::Path;

use gres_mapper::mapping::hides_mps;
use node_probe::mps;

use super::{Check, Finding, OwnStep, symptom};

const NAME: &str = "mps";

pub const CHECK: Check = Check {
    name: NAME,
    run,
    symptoms: &[symptom(
        "MPS client failed to connect",
        "CUDA finds an MPS daemon's directory, but cannot use that daemon, as when it has ended or a container hides its files",
        |via| {
            via.srun("per-task,mps")
                + "  # and do not start a daemon or set CUDA_MPS_PIPE_DIRECTORY yourself; a contained Apptainer needs -B /dev,/tmp"
        },
    )],
};

fn run(step: &OwnStep) -> Vec<Finding> {
    let Some(directory) = step.variable("CUDA_MPS_PIPE_DIRECTORY") else {
        return Vec::new();
    };
    let is_in_container = step.variable("SINGULARITY_CONTAINER").is_some();
    if !hides_mps(&step.command, &step.env)
        && (!is_in_container || mps::has_daemons_files(directory))
    {
        return Vec::new();
    }
    let evidence = format!(
        "the container lacks the MPS daemon's /dev/shm or its directory {directory}, so CUDA fails or runs without MPS"
    );
    let parent = Path::new(directory)
        .parent()
        .unwrap_or(Path::new(directory));
    vec![Finding::new(
        NAME,
        evidence,
        format!("apptainer exec -B /dev,{} ...", parent.display()),
    )]
}
