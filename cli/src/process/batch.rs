//! The job's GPUs on this node, from its batch script or interactive shell.
//!
//! A task's own `SLURM_JOB_GPUS` is merely inherited, perhaps from another node, component or job.

use std::fs;

use gres_mapper::{Environment, GresSet};

use super::origin::{environment_of, is_task};

/// `None` if no such process runs in this job's cgroup on this node.
pub(super) fn job_gpus(env: &Environment) -> Option<GresSet> {
    // The components of a heterogeneous job may share the first one's cgroup.
    if env.get("SLURM_HET_SIZE").is_some() {
        return None;
    }
    let cgroups = super::cgroups();
    let jobs = cgroups.lines().filter_map(|line| {
        let (controller, path) = line.split_once(':')?.1.split_once(':')?;
        Some(format!(
            "/sys/fs/cgroup/{controller}{}",
            path.split_once("/step_")?.0
        ))
    });
    let patterns = jobs.flat_map(|job| {
        ["batch", "interactive"].map(|step| format!("{job}/step_{step}/**/cgroup.procs"))
    });
    let lists = patterns.flat_map(|pattern| glob::glob(&pattern).into_iter().flatten().flatten());
    let pids: String = lists
        .filter_map(|list| fs::read_to_string(list).ok())
        .collect();
    let script = pids
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .find(|pid| is_task(*pid))?;
    let script = environment_of(script)?;
    (script.get("SLURM_JOB_ID") == env.get("SLURM_JOB_ID"))
        .then(|| script.get("SLURM_JOB_GPUS")?.parse().ok())?
}
