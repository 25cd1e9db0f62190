//! What Slurm does: its bindings, the variables that it writes, and how its releases differ.

mod binding;
pub mod cpu_bind;
mod devices;
mod header;
mod launch;
pub mod log;
mod names;
mod ranks;
pub mod release;
mod said;
mod step_cpus;
mod stepd;

pub use binding::{Binding, gpus_per_task, listed_gpus};
pub(crate) use binding::{is_bound_to_none, positions_by_binding};
pub use devices::step_files;
pub(crate) use devices::{not_in_container, verify_others_are_closed, verify_own_are_open};
pub use header::overridden_tasks;
pub use launch::{Launch, SrunOptions};
pub use names::adopt_slurm_names;
pub(crate) use names::{adopt_uuids, is_slurms};
pub use ranks::StepPart;
pub(crate) use ranks::tasks_in_step;
pub use said::Said;
pub use step_cpus::SaidOfCpus;
pub(crate) use step_cpus::{drop_withheld_threads, threads_per_core};
pub use stepd::Slurmstepd;

pub use crate::model::numbers::MAX_GRES;
