//! From a step to each task's GPUs, and the environment that gives them to it.
//!
//! `local_step.rs` has the sequence of a launch: start there.

mod affinity;
mod allocation;
mod board;
mod choice;
mod decide;
mod exports;
mod far;
mod given;
mod hint;
mod lift;
mod local_step;
mod mode;
mod mps;
mod naming;
mod own;
mod placed;
mod plan;
mod record;
mod report;
mod selection;
mod stand_in;
mod tiles;
mod torch;
mod undo;
mod users_choice;
mod uuids;
mod wanted;

pub use affinity::{Affinity, MemoryBinding};
pub(crate) use decide::decide;
pub use decide::{Decision, Outcome, Start};
pub use hint::HintCounter;
pub use local_step::{LocalStep, NodeSource};
pub(crate) use mode::resolve_blindly;
pub use mps::{MpsDaemon, WORK_QUEUES};
pub use plan::{Plan, plan};
pub use record::Record;
pub use undo::{UNDO_NOTES, after_launch, before_launch, leftovers};
pub(crate) use undo::{disown_torchruns, is_ours};
pub use wanted::Wanted;

use crate::model::node::AllocatedGpu;
use crate::{Change, CpuSet, Gpu, GresIndex, List, Ordinal};

/// What one task gets.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mapping<'a> {
    ordinals: Vec<Ordinal>,
    pub(crate) gpus: Vec<AllocatedGpu<'a>>,
    own: Option<usize>,
    changes: Vec<Change>,
    /// Changes that a later step inherits too. They end up among the others.
    lasting: Vec<Change>,
    /// For the plugin and the command, which also move its memory.
    #[doc(hidden)]
    pub affinity: Option<Affinity>,
    mps: Option<MpsDaemon>,
    /// Those that its program is expected to use.
    own_gpus: Vec<&'a Gpu>,
    warnings: Vec<String>,
    /// Warnings that `strict` lets pass, since the mapping has done what it can.
    remarks: Vec<String>,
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

    /// The CPUs to bind it to, under the word `cpus`; `None` if it keeps those that it has.
    pub fn cpus(&self) -> Option<&CpuSet> {
        self.affinity.as_ref().map(|affinity| &affinity.cpus)
    }

    /// What to change in its environment. Apply all or none.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// What the request asked for and the mapping does not give, each with a remedy.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.warnings
            .iter()
            .chain(&self.remarks)
            .map(String::as_str)
    }
}
