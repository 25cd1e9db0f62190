//! Tells which GPUs, CPUs and variables each task of a Slurm step gets, on stock Slurm and with gpu-remap.
//!
//! [`Srun`] runs the plugin's own code over a model of Slurm. It reads no file, and needs no Slurm and no GPU.
//!
//! ```
//! let node = gres_mapper::examples::node("reversed8").unwrap();
//! let srun: gres_mapper::Srun = "-n4 --gpus-per-task=1 --gpu-bind=none --gpu-remap".parse()?;
//! let launch = srun.run(&node, "1-3,7".parse()?)?;
//! assert_eq!(launch.stock[0].gpus().to_string(), "2,3,7");
//! assert_eq!(launch.remapped[0].gpus().to_string(), "1,2,3,7");
//! assert_eq!(launch.remapped[0].env("CUDA_VISIBLE_DEVICES"), Some("0,1,2,3"));
//! # Ok::<(), gres_mapper::Error>(())
//! ```
//!
//! A test of a launch line on every allocation that it could get:
//!
//! ```
//! let node = gres_mapper::examples::node("dgx-a100").unwrap();
//! let srun: gres_mapper::Srun = "-n4 --gpus-per-task=1 --gpu-remap=per-task".parse()?;
//! for allocation in node.allocations(4) {
//!     let tasks = srun.run(&node, allocation.clone())?.remapped;
//!     let used: gres_mapper::GresSet = tasks.iter().map(|task| task.gpus()[0]).collect();
//!     assert_eq!(used, allocation, "each task has a GPU of its own");
//!     assert!(tasks.iter().all(|task| task.starts() && *task.reachable() == allocation));
//! }
//! # Ok::<(), gres_mapper::Error>(())
//! ```
//!
//! A node comes from [`examples`], from a [`snapshot`] of a real one, or from [`Node::with_gpus`].
//!
//! One GPU has four numbers, and each has its own type: [`GresIndex`], [`DeviceMinor`], [`PciAddress`] and [`Ordinal`].
//!
//! ```compile_fail
//! let ordinal: gres_mapper::Ordinal = gres_mapper::GresIndex(7);
//! ```
//!
//! These pages show the stable API. The feature `internals` exposes the rest to the plugin and the command.
//! That part can change in any release.

#![forbid(unsafe_code)]
#![warn(missing_docs)]
// The library, the plugin and the command each use only a part of the internals.
#![cfg_attr(
    not(all(feature = "internals", feature = "srun")),
    allow(dead_code, unused_imports)
)]

pub mod examples;
mod model;
#[cfg(feature = "serde")]
pub mod snapshot;

#[cfg(feature = "internals")]
pub mod default;
#[cfg(not(feature = "internals"))]
mod default;
#[cfg(feature = "internals")]
pub mod mapping;
#[cfg(not(feature = "internals"))]
mod mapping;
#[cfg(feature = "internals")]
pub mod placement;
#[cfg(not(feature = "internals"))]
mod placement;
#[cfg(feature = "internals")]
pub mod runtime;
#[cfg(not(feature = "internals"))]
mod runtime;
#[cfg(feature = "internals")]
pub mod slurm;
#[cfg(not(feature = "internals"))]
mod slurm;

// The plugin is built without `srun`, and so without the model of Slurm and the inference of `exec`.
#[cfg(all(feature = "srun", feature = "internals"))]
pub mod inference;
#[cfg(all(feature = "srun", feature = "internals"))]
pub mod srun;
#[cfg(all(feature = "srun", not(feature = "internals")))]
mod srun;
#[cfg(all(feature = "srun", feature = "internals"))]
pub mod stock;
#[cfg(all(feature = "srun", not(feature = "internals")))]
mod stock;

pub use model::cpus::CpuSet;
pub use model::error::{Error, ErrorKind};
pub use model::node::{DeviceFile, Domain, Gpu, Gres, Locality, Node, Port};
pub use model::numbers::{DeviceMinor, GresIndex, GresSet, List, Ordinal, PciAddress};
pub use model::request::{Mode, Request};
pub use model::vendor::{Selector, Vendor};
pub use model::version::SlurmVersion;
#[cfg(feature = "srun")]
pub use srun::{Launch, LaunchedTask, Srun};

mod internals {
    pub use crate::mapping::{Mapping, Plan, plan};
    pub use crate::model::advice::{Advice, Interface};
    pub use crate::model::environment::{Change, Environment};
    pub use crate::model::site::{Action, SiteDefault, SiteSettings};
    pub use crate::model::step::{
        FirstNode, ForkedTasks, Host, Step, StepCpus, StepKind, StepOptions,
    };
    pub use crate::model::tally::SharedMemory;
    pub use crate::model::task::{DaemonOwner, MpsFacts, Task};
    pub use crate::model::{text, variables};
}
#[cfg(feature = "internals")]
pub use internals::*;
#[cfg(not(feature = "internals"))]
use internals::*;
