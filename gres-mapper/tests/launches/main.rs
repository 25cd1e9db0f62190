//! Whole launches on one node, hook by hook and with all their tasks, without Slurm or root.

mod auto;
mod default;
mod far;
mod faults;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod forgeries;
mod harness;
mod hints;
mod job_only;
mod mps;
mod nearness;
mod nodes;
mod placed;
mod repair;
mod spare;
mod srun;
mod users_variables;
