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
//! What these pages show is the stable API. The hidden items serve the plugin and the command.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[doc(hidden)]
pub mod default;
pub mod examples;
#[doc(hidden)]
pub mod inference;
#[doc(hidden)]
pub mod mapping;
mod model;
#[doc(hidden)]
pub mod placement;
#[doc(hidden)]
pub mod runtime;
#[doc(hidden)]
pub mod slurm;
#[cfg(feature = "serde")]
pub mod snapshot;
#[cfg(feature = "srun")]
#[doc(hidden)]
pub mod srun;
#[doc(hidden)]
pub mod stock;

#[doc(hidden)]
pub use mapping::{Mapping, Plan, plan};
pub use model::cpus::CpuSet;
#[doc(hidden)]
pub use model::environment::{Change, Environment};
pub use model::error::{Error, ErrorKind};
pub use model::node::{DeviceFile, Domain, Gpu, Gres, Locality, Node, Port};
pub use model::numbers::{DeviceMinor, GresIndex, GresSet, List, Ordinal, PciAddress};
pub use model::request::{Mode, Request};
#[doc(hidden)]
pub use model::site::{Action, SiteDefault, SiteSettings};
pub use model::step::SlurmVersion;
#[doc(hidden)]
pub use model::step::{DaemonOwner, MpsFacts, Step, StepKind, Task};
#[doc(hidden)]
pub use model::tally::SharedMemory;
pub use model::vendor::{Selector, Vendor};
#[doc(hidden)]
pub use model::{text, variables};
#[cfg(feature = "srun")]
#[doc(inline)]
pub use srun::{Launch, LaunchedTask, Srun};
