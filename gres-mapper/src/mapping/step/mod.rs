//! One step on one node, from its first hook to the outcome of each task. Start at `local_step.rs`.

pub(crate) mod assemble;
pub(crate) mod facts_needed;
pub(crate) mod fallback;
pub(crate) mod hint;
pub(crate) mod lift;
pub(crate) mod local_step;
pub(crate) mod outcome;
pub(crate) mod shared_results;
