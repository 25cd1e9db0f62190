//! Works out which GPUs each task of a Slurm step should see, and the environment that selects them.
//!
//! The crate is pure: facts in, decisions out. It reads no file and needs no Slurm.
//!
//! ```
//! use gres_mapper::{Node, Request, Step};
//!
//! let node = Node::uniform(8);
//! let step = Step::new("1-3,7".parse()?, 4);
//!
//! let plan = gres_mapper::plan(&node, &step, Request::default())?;
//! assert_eq!(plan.task(0)?.ordinals().to_string(), "0,1,2,3");
//!
//! let plan = gres_mapper::plan(&node, &step, "per-task".parse()?)?;
//! assert_eq!(plan.task(3)?.ordinals().to_string(), "3");
//! assert_eq!(plan.task(3)?.indices().to_string(), "7");
//! # Ok::<(), gres_mapper::Error>(())
//! ```
//!
//! One GPU has four numbers, and each has its own type: [`GresIndex`], [`DeviceMinor`],
//! [`PciAddress`] and [`Ordinal`]. Ordinals follow from the devices that a task can open,
//! never from arithmetic on indices:
//!
//! ```compile_fail
//! let ordinal: gres_mapper::Ordinal = gres_mapper::GresIndex(7);
//! ```
//!
//! [`Plan::task`] assumes a task that can open the whole step. For a real one, describe it in a
//! [`Task`] and call [`Plan::map`].

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod assignment;
mod binding;
mod choice;
mod conf;
mod containers;
mod cpus;
mod distance;
mod environment;
mod error;
mod given;
mod launch;
mod mapping;
mod naming;
mod nic;
mod node;
mod numbers;
mod outcome;
mod placement;
mod plan;
mod record;
mod request;
mod selection;
mod slurm_names;
mod sort;
mod step;
mod undo;
mod vendor;

pub use cpus::CpuSet;
pub use environment::{Change, Environment};
pub use error::Error;
pub use mapping::Mapping;
pub use node::{DeviceFile, Domain, Gpu, Gres, Locality, Node, Port};
pub use numbers::{DeviceMinor, GresIndex, GresSet, List, Ordinal, PciAddress};
pub use plan::{Plan, plan};
pub use request::{Mode, Request};
pub use step::{Peers, SlurmVersion, Step, StepKind, Task};
pub use vendor::{Selector, Vendor};

/// What the plugin, the probe and the command share. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::binding::{Binding, gpus_per_task};
    pub use crate::conf::*;
    pub use crate::environment::is_relevant;
    pub use crate::error::{escaped, printable};
    pub use crate::launch::{Launch, SrunOptions, lifted_binding};
    pub use crate::nic::nearest_ports;
    pub use crate::numbers::ranges;
    pub use crate::outcome::{Outcome, leftovers, stand_in_for_binding};
    pub use crate::record::Record;
    pub use crate::request::SiteArgument;
    pub use crate::slurm_names::{adopt_slurm_names, is_uuid_of};
    pub use crate::sort::sort_by_key;
    pub use crate::undo::{UNDO_NOTES, after_launch, before_launch};
    pub use crate::vendor::runtime_devices;
}
