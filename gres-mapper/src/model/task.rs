//! The facts about one task, which are known only in `task_init`.

use crate::{CpuSet, DeviceFile, Environment};

/// What a task finds when it starts.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task {
    /// The task's local rank.
    pub rank: usize,
    /// The node's device files that the kernel lets the task open.
    pub open: Vec<DeviceFile>,
    /// The step's device files that do not exist in the task's container.
    pub absent: Vec<DeviceFile>,
    /// The task's environment, as Slurm left it.
    pub env: Environment,
    /// The task's CPU affinity.
    pub cpus: CpuSet,
    /// The path of `apptainer.env`, if that file is installed.
    pub env_file: Option<String>,
    /// What the task needs to know for MPS.
    pub mps: MpsFacts,
    /// Whether the task's command tells `torchrun` to stay on one node, as with `--standalone`.
    pub keeps_torchrun_local: bool,
}

impl Task {
    /// A task of which nothing else is known.
    pub fn new(rank: usize, open: Vec<DeviceFile>, env: Environment) -> Self {
        Self {
            rank,
            open,
            env,
            ..Self::default()
        }
    }
}

/// What a task knows about NVIDIA's Multi-Process Service.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MpsFacts {
    /// The owner of the daemon that the task would reach without our help, if one runs.
    pub reaches: Option<DaemonOwner>,
    /// The common prefix of the directories of the step's daemons. `None` for root, who gets no daemon.
    pub directory_prefix: Option<String>,
    /// Whether the task's program is a container that could not reach a daemon.
    pub is_out_of_reach: bool,
}

/// Who has started an MPS daemon.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DaemonOwner {
    /// The task's user. The value is the daemon's `CUDA_VISIBLE_DEVICES`, if it has one.
    User(Option<String>),
    /// Another user, as for Slurm's `gres/mps`.
    Site,
}
