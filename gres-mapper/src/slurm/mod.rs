//! What Slurm does: its bindings, the variables that it writes, and how its releases differ.

mod binding;
pub mod cpu_bind;
mod cpu_facts;
mod devices;
mod forwarded;
pub mod log;
mod ranks;
pub mod release;
mod selectors;
mod step_facts;
mod stepd;
mod task_count;

pub use binding::{Binding, gpus_per_task, listed_gpus};
pub(crate) use binding::{is_bound_to_none, positions_by_binding};
pub use cpu_facts::CpuFacts;
pub(crate) use cpu_facts::{drop_withheld_threads, threads_per_core};
pub use devices::step_files;
pub use devices::{not_in_container, verify_others_are_closed, verify_own_are_open};
pub use forwarded::{Forwarded, SrunOptions};
pub use ranks::StepPart;
pub(crate) use ranks::{has_one_task_on_each_node, tasks_in_step};
pub use selectors::adopt_slurm_names;
pub(crate) use selectors::{adopt_uuids, is_slurms};
pub use step_facts::StepFacts;
pub use stepd::Slurmstepd;
pub use task_count::overridden_tasks;

pub use crate::model::numbers::MAX_GRES;
