//! What Slurm does: its bindings, the variables that it writes, and how its releases differ.
//!
//! This module serves the plugin and the command. It is outside the stable API.

mod binding;
pub mod cpu_bind;
mod devices;
pub mod inference;
mod launch;
mod names;
pub mod release;
pub mod stock;

pub use binding::{Binding, gpus_per_task, listed_gpus};
pub use devices::{step_files, verify_others_are_closed, verify_own_are_open};
pub use launch::{Launch, SrunOptions, lifted_binding};
pub use names::adopt_slurm_names;
pub(crate) use names::is_slurms;

pub use crate::model::environment::is_relevant;
pub use crate::model::numbers::MAX_GRES;
pub use crate::request::SiteArgument;
