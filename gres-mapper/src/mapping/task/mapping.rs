//! What one task gets.

use crate::model::node::AllocatedGpu;
use crate::{Change, CpuSet, Gpu, GresIndex, List, Ordinal};

/// What one task gets.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mapping<'a> {
    pub(crate) ordinals: Vec<Ordinal>,
    pub(crate) gpus: Vec<AllocatedGpu<'a>>,
    pub(crate) own: Option<usize>,
    pub(crate) changes: Vec<Change>,
    /// Changes that later steps keep. They are appended to `changes` at the end.
    pub(crate) inherited_changes: Vec<Change>,
    /// The task's new CPUs and memory binding.
    pub affinity: Option<Affinity>,
    pub(crate) mps: Option<MpsDaemon>,
    /// The GPUs that the task's program is expected to use.
    pub(crate) own_gpus: Vec<&'a Gpu>,
    pub(crate) warnings: Vec<String>,
    /// Messages that do not stop a task under `strict`.
    pub(crate) notes: Vec<String>,
}

impl Mapping<'_> {
    /// The runtime's numbers for the devices that the task sees, in the order that it sees them.
    pub fn ordinals(&self) -> List<Ordinal> {
        self.ordinals.iter().copied().collect()
    }

    /// The GRES indices of the GPUs that it sees, in the order that it sees them.
    pub fn indices(&self) -> List<GresIndex> {
        self.gpus.iter().map(|gpu| gpu.index).collect()
    }

    /// The position of its own GPU among those that it sees. A launcher has none, nor has a spare task.
    pub fn own(&self) -> Option<usize> {
        self.own
    }

    /// The CPUs to bind it to, under the option `cpus`; `None` if it keeps those that it has.
    pub fn cpus(&self) -> Option<&CpuSet> {
        self.affinity.as_ref().map(|affinity| &affinity.cpus)
    }

    /// What to change in its environment. Apply all or none.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// What the request asked for and the mapping does not give, each with a remedy.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.warnings.iter().chain(&self.notes).map(String::as_str)
    }
}

/// Where a task is to run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Affinity {
    /// Its CPUs.
    pub cpus: CpuSet,
    /// Set under `--mem-bind=local`, which Slurm has applied to the CPUs that the task had before.
    pub memory: Option<MemoryBinding>,
}

/// The NUMA domains for a task's memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryBinding {
    /// The NUMA domains of its CPUs, or the one that it prefers.
    pub domains: Vec<u32>,
    /// `--mem-bind=prefer`: the first of them, and others once that is full.
    pub prefer: bool,
}

/// The daemon that a task is to join, or to start if it is the first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MpsDaemon {
    /// Its `CUDA_MPS_PIPE_DIRECTORY`.
    pub directory: String,
    /// The UUID of its GPU.
    pub gpu: String,
    /// The CPUs of all its clients. The daemon runs on them.
    pub cpus: CpuSet,
}
