//! Whether a container can reach the task's MPS daemon.

use std::path::Path;

use gres_mapper::mapping::hides_mps;
use node_probe::mps;

use super::{Check, Finding, Job};

const NAME: &str = "mps";

pub const CHECK: Check = Check {
    name: NAME,
    run,
    symptoms: &[],
};

fn run(job: &Job) -> Vec<Finding> {
    let Some(directory) = job.variable("CUDA_MPS_PIPE_DIRECTORY") else {
        return Vec::new();
    };
    let is_in_container = job.variable("SINGULARITY_CONTAINER").is_some();
    if !hides_mps(&job.command, &job.env) && (!is_in_container || mps::has_daemons_files(directory))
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
