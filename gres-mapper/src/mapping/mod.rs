//! The flag's path: from a step to the GPUs and the environment of each task. Start at `step/local_step.rs`.
//!
//! Each directory is a stage, and uses only the directories below it in this table.
//!
//! | Directory | Has |
//! | --- | --- |
//! | `step` | the sequence of a launch on one node, the lift, and each task's outcome |
//! | `options` | what `cpus`, `nic`, `mps`, `torch`, `verbose` and containers add for a task |
//! | `task` | which GPUs a task gets, how its runtime numbers them, and which variables select them |
//! | `plan` | what is decided once for all tasks: the step's GPUs, the mode and the placement |
//! | `restore` | how a later step or job gets its environment without our changes |

mod options;
mod plan;
mod restore;
mod step;
mod task;

pub use options::containers::hides_mps;
pub use options::mps::WORK_QUEUES;
pub use options::torchrun::keeps_torchrun_local;
pub(crate) use plan::mode::resolve_without_node;
pub(crate) use plan::{Meaning, WorkerFacts};
pub use plan::{Overrides, Plan, plan};
pub use restore::{Record, UNDO_NOTES, after_launch, before_launch, leftovers};
pub(crate) use restore::{disown, is_ours};
pub use step::facts_needed::FactsNeeded;
pub use step::hint::HintCounter;
pub use step::local_step::{LocalStep, NodeSource};
pub(crate) use step::outcome::decide_task;
pub use step::outcome::{Decision, Outcome, Start};
pub(crate) use task::bound_gpus::likelier_meaning;
pub use task::mapping::{Affinity, Mapping, MemoryBinding, MpsDaemon};
