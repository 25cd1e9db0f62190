//! Slurm's configuration files, as far as they bear on GPUs. The caller supplies their text.
//!
//! It serves the plugin and the command, and may change in any release.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod first_node;
mod gres;
mod hostlist;
mod order;
mod plugstack;
mod site;
mod slurm;
mod syntax;

pub use first_node::first_by_name;
pub use gres::{AutoDetect, GresConf, GresLine, Source};
pub use hostlist::{expand, first, matches, names, nth, overlap, without};
pub use order::{Detected, Managed, managed_gpus};
pub use plugstack::{PlugstackLine, plugstack_lines, rejected_line};
pub use site::{Logging, nodes_on_its_host};
pub use slurm::{SlurmConf, constrains_devices};
pub use syntax::{Load, MAX_CONF_BYTES};
