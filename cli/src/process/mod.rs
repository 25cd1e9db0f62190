//! Gathers the facts about this process and its node, from which the library infers its step.

pub mod ask;
pub mod origin;

use gres_mapper::inference::{
    CpuView, NodeView, PeerSummary, Process, SlurmTask, Worker, adopt_names,
};
use gres_mapper::{CpuSet, Environment, Error, Gpu, Node, Selector};
use node_probe::{Probe, affinity};

use crate::machine::{self, Files};
use crate::rendezvous::meet;

pub const NO_PLUGIN: &str = "srun asked for a mapping, but this node has not loaded the plugin";

pub fn current() -> Process {
    let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
    let mut env: Environment = std::env::vars_os()
        .map(|(name, value)| (text(name), text(value)))
        .collect();
    let at_start = match Worker::of(&env) {
        Some(_) => origin::task_environment(),
        None => None,
    };
    let restored = match &at_start {
        Some(at_start) => origin::restoration(&env, at_start),
        None => Vec::new(),
    };
    env.apply(&restored);
    let slurm = SlurmTask::of(&env, &cgroups(), std::process::id());
    Process {
        restored,
        ..Process::in_task(env, slurm, &at_start.unwrap_or_default())
    }
}

/// The number that a process goes by in messages: its task's, or else its local rank as a worker.
pub fn rank(process: &Process) -> u32 {
    match (process.worker, process.env.number("SLURM_PROCID")) {
        (None, Some(rank)) => rank as u32,
        _ => process.local_rank() as u32,
    }
}

fn cgroups() -> String {
    std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}

/// Adds the node's cores, and the CPUs that this process and those around it have.
pub fn add_cpus(probe: &Probe, process: &Process, here: &mut NodeView) {
    here.online = probe.online_cpus();
    here.cpus.own = affinity::of(0).unwrap_or_default();
    here.cpus.cpuset = probe.cpuset(&cgroups());
    here.node.cores = probe.threads_of(&here.online);
    if let Some(launcher) = process.worker.and_then(origin::launcher_of) {
        here.cpus.launchers = affinity::of(launcher as libc::pid_t).unwrap_or_default();
    }
}

/// Reads every GPU. If that fails, reads only the accessible GPUs, since another job's GPU may be faulty.
pub fn node_view(probe: &Probe, process: &Process) -> Result<NodeView, Error> {
    let gpus = probe.gpus().or_else(|_| probe.gpus_in_reach(|_| true))?;
    gather(probe, process, gpus, false)
}

/// Reads only what a mapping needs. That depends on whether the tasks will be `placed`.
pub fn node_view_in_reach(
    probe: &Probe,
    process: &Process,
    placed: bool,
) -> Result<NodeView, Error> {
    gather(probe, process, probe.gpus_in_reach(|_| true)?, placed)
}

fn gather(
    probe: &Probe,
    process: &Process,
    gpus: Vec<Gpu>,
    placed: bool,
) -> Result<NodeView, Error> {
    let mut files = None;
    if process.slurm.is_some()
        && !gpus.is_empty()
        && machine::slurm_conf(probe).is_ok_and(|path| probe.exists(&path))
    {
        // An image may have the files of another cluster.
        files = Some(machine::slurm_files(probe, &Files::default(), &gpus)?)
            .filter(|files| files.slurm.gpus.is_some());
    }
    let has_slurm_files = files.is_some() || gpus.is_empty();
    let mut node = match &files {
        Some(files) => probe.configured(gpus, files),
        None if process.slurm.is_some() => in_container(probe, process, gpus),
        None => machine::workstation(probe, gpus),
    };
    adopt_names(&mut node, process);
    let mut managed = node.gres.iter().flat_map(|gres| gres.files.iter().copied());
    let first = managed.clone().next();
    let is_bound_to_cpus = process.env.get("SLURM_CPU_BIND_LIST").is_some();
    let mut here = NodeView {
        open: probe.open_files(&node),
        absent: if managed.any(|file| probe.exists(&file.to_string())) {
            None
        } else {
            first
        },
        node,
        has_slurm_files,
        peers: PeerSummary::default(),
        online: if is_bound_to_cpus {
            probe.online_cpus()
        } else {
            CpuSet::default()
        },
        cpus: CpuView::default(),
    };
    if let Some(own) = process.report_for_peers(&here) {
        let ask = || ask::jobs_gpus(&process.env);
        here.peers = meet(process, "step", own, |all| {
            process.conclude(&here, &all, placed, ask)
        });
    }
    Ok(here)
}

/// Without Slurm's files, a node is constrained if some GPU is closed. If none is, Slurm's numbers hold either way.
fn in_container(probe: &Probe, process: &Process, gpus: Vec<Gpu>) -> Node {
    let mut node = machine::workstation(probe, gpus);
    let open = probe.open_files(&node);
    node.constrained = node.gres.iter().any(|gres| !gres.is_among(&open));
    node.selectors = Selector::SLURM_DEFAULT.to_vec();
    node.selectors
        .retain(|selector| process.env.get(selector.name()).is_some());
    node
}
