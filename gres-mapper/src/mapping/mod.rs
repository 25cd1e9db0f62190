//! From a step to each task's GPUs, and the environment that gives them to it.
//!
//! A [`Plan`] is made once for a step. For each task, `choice` picks the GPUs, `naming` finds what the
//! runtime calls them, `selection` puts that into variables, and `exports` adds the rest. An [`Outcome`]
//! then says whether the task starts. Only what the crate exports at its top is in the stable API.

mod affinity;
mod allocation;
pub mod audit;
mod choice;
mod exports;
mod given;
mod naming;
mod outcome;
mod plan;
mod record;
mod selection;
mod torch;
pub(crate) mod undo;

pub use affinity::{Affinity, MemoryBinding};
pub use allocation::AllocatedGpu;
pub use outcome::{Outcome, Start, is_news, leftovers, stand_in_for_binding};
pub use plan::{Plan, placement_of, plan, plan_with_placement, reaches_all};
pub use record::Record;
pub use undo::{UNDO_NOTES, after_launch, before_launch};

use crate::placement::Nearness;
use crate::{Change, CpuSet, GresIndex, List, Ordinal};

/// What one task gets.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mapping<'a> {
    ordinals: Vec<Ordinal>,
    gpus: Vec<AllocatedGpu<'a>>,
    own: Option<usize>,
    changes: Vec<Change>,
    affinity: Option<Affinity>,
    /// Only under `verbose`.
    nearness: Option<Nearness>,
    warnings: Vec<String>,
    /// A warning that `strict` lets pass, since the GPUs are right.
    remark: Option<String>,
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

    /// The position of its own GPU among those that it sees. A launcher has none.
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
        self.warnings.iter().chain(&self.remark).map(String::as_str)
    }
}

/// The GPUs that the task sees, in the order that it sees them.
pub fn gpus_of<'a, 'b>(mapping: &'b Mapping<'a>) -> &'b [AllocatedGpu<'a>] {
    &mapping.gpus
}
