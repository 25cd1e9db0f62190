//! The processes that started this one: its launcher, and its Slurm task.

use std::fs;

use gres_mapper::inference::Worker;
use gres_mapper::{Change, Environment};

/// The variables that describe one node's part of a step.
const OF_THIS_NODE: [&str; 7] = [
    "SLURM_CPUS_ON_NODE",
    "SLURMD_NODENAME",
    "SLURM_PROCID",
    "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_JOB_GPUS",
];

/// MPICH's `mpirun` lays the batch script's environment over that of the workers on every node.
/// This puts this node's values back, if `env` has another node's.
pub(super) fn restoration(env: &Environment, own: &Environment) -> Vec<Change> {
    if own.get("SLURMD_NODENAME") == env.get("SLURMD_NODENAME") {
        return Vec::new();
    }
    let restored = |name| Change::new(name, own.get(name).map(str::to_owned));
    OF_THIS_NODE.map(restored).to_vec()
}

/// The environment of the ancestor that `slurmstepd` started.
pub fn task_environment() -> Option<Environment> {
    environment_of(lineage().find(|pid| is_task(*pid))?)
}

/// The launcher's PID: the nearest ancestor that lacks the worker's variables. This skips wrapper scripts.
pub(super) fn launcher_of(worker: Worker) -> Option<u32> {
    let at_start = task_environment().unwrap_or_default();
    let is_worker = |pid: u32| {
        let other = environment_of(pid).and_then(|env| Worker::in_task(&env, &at_start));
        other.is_some_and(|other| other.has_launcher_of(worker))
    };
    lineage().skip(1).find(|pid| !is_worker(*pid))
}

fn lineage() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(std::process::id()), |pid| parent(*pid)).take(32)
}

pub fn parent(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}

/// Whether `slurmstepd` started this process.
pub(super) fn is_task(pid: u32) -> bool {
    parent(pid).is_some_and(|parent| {
        fs::read(format!("/proc/{parent}/comm")).is_ok_and(|name| name == b"slurmstepd\n")
    })
}

/// The environment that a process started with.
pub fn environment_of(pid: u32) -> Option<Environment> {
    let entries = fs::read(format!("/proc/{pid}/environ")).ok()?;
    Some(
        String::from_utf8_lossy(&entries)
            .split('\0')
            .filter_map(|entry| entry.split_once('='))
            .collect(),
    )
}
