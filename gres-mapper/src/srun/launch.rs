//! The result of a launch: each task on stock Slurm, and with the plugin.

use crate::mapping::{Outcome, Start};
use crate::placement::{Nearness, Remedies};
use crate::runtime::View;
use crate::stock::Simulation;
use crate::{CpuSet, Environment, GresIndex, GresSet, List, Task, Vendor};

/// One step on its first node. The tasks are ordered by local rank.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Launch {
    /// The GPUs that the step took of the allocation.
    pub gpus: GresSet,
    /// Its tasks on a node without the plugin.
    pub stock: Vec<LaunchedTask>,
    /// The tasks on a node with the plugin.
    pub remapped: Vec<LaunchedTask>,
}

/// A task when its program starts. A task that the plugin stops has Slurm's values.
#[derive(Debug, Clone, PartialEq)]
pub struct LaunchedTask {
    env: Environment,
    devices: Vec<Option<GresIndex>>,
    reachable: GresSet,
    cpus: CpuSet,
    pub(super) memory: Option<Vec<u32>>,
    nearness: Option<Nearness>,
    warnings: Vec<String>,
    failure: Option<String>,
}

impl LaunchedTask {
    pub(super) fn new(
        simulation: &Simulation,
        remedies: &Remedies,
        task: Task,
        outcome: Outcome,
    ) -> Self {
        let Simulation { node, step, .. } = simulation;
        let first = node.gpu_of(&node.gres[step.gpus[0].0 as usize]);
        let vendor = first.map_or(Vendor::Nvidia, |gpu| gpu.vendor);
        let mut view = View::new(node, vendor, &task.open, &task.env);
        let own = view.own_gpus(&task.env, task.rank, step.tasks, step.gpus.len());
        view.devices.dedup();
        let is_open = |index: &GresIndex| node.gres[index.0 as usize].is_among(&task.open);
        let (start, failure) = match outcome {
            Outcome::Start(start) => (start, None),
            Outcome::Fail(reason) => (Start::default(), Some(reason)),
        };
        Self {
            devices: view
                .devices
                .iter()
                .map(|device| device.index(node))
                .collect(),
            reachable: step.gpus.iter().copied().filter(is_open).collect(),
            nearness: remedies.nearness(&task.cpus, &own),
            memory: start
                .affinity
                .and_then(|affinity| Some(affinity.memory?.domains)),
            warnings: start.warnings,
            failure,
            cpus: task.cpus,
            env: task.env,
        }
    }

    /// The GRES index of each GPU that its runtime lists, from device 0 on.
    pub fn gpus(&self) -> List<GresIndex> {
        self.devices.iter().flatten().copied().collect()
    }

    /// Like [`Self::gpus`], with `None` for a GPU that Slurm does not manage, such as a display GPU.
    pub fn devices(&self) -> &[Option<GresIndex>] {
        &self.devices
    }

    /// The step's GPUs that the task can open. NCCL and CUDA IPC need that to reach a peer.
    pub fn reachable(&self) -> &GresSet {
        &self.reachable
    }

    /// The value of a variable that selects GPUs, that the plugin writes, or that was given to [`Srun::env`](super::Srun::env).
    pub fn env(&self, name: &str) -> Option<&str> {
        self.env.get(name)
    }

    /// All the variables of [`Self::env`].
    #[cfg(feature = "internals")]
    pub fn environment(&self) -> &Environment {
        &self.env
    }

    /// The CPUs that it may run on.
    pub fn cpus(&self) -> &CpuSet {
        &self.cpus
    }

    /// The NUMA domains that `--mem-bind` binds its memory to.
    pub fn memory(&self) -> Option<&[u32]> {
        self.memory.as_deref()
    }

    /// Whether it runs near its own GPUs. `None` if it has none, or the node does not tell.
    pub fn is_near(&self) -> Option<bool> {
        self.nearness.as_ref().map(Nearness::is_near)
    }

    /// For a far task, what would bring it near, or why it is far.
    pub fn nearer(&self) -> Option<&str> {
        self.nearness.as_ref()?.remedy()
    }

    /// What the plugin prints for it. Each warning is printed once on a node, by the first task that has it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether its program is started.
    pub fn starts(&self) -> bool {
        self.failure.is_none()
    }

    /// Why the plugin does not start the task.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }
}
