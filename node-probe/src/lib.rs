//! Reads `/proc`, `/sys`, `/dev` and Slurm's files into the mapper's types.
//!
//! It never opens a GPU, and makes no decisions. Only [`affinity::bind`], [`env_file::in_home`], [`mps`] and
//! [`private_directory::make`] change anything. This crate serves the plugin and the command, and may change in any release.

#![deny(unsafe_code)]
#![warn(missing_docs)]

mod access;
#[allow(unsafe_code)]
pub mod affinity;
pub mod command;
mod drm;
pub mod env_file;
mod files;
pub mod mps;
mod network;
mod nvidia;
pub mod private_directory;
mod slurm;
mod topology;
mod usage;

use std::path::PathBuf;

pub use files::read_text;
use gres_mapper::mapping::FactsNeeded;
use gres_mapper::{DeviceFile, Error, Gpu, Node, Vendor};
pub use slurm::SlurmFiles;
pub use topology::Core;

/// A view of one machine's files.
#[derive(Debug, Clone, Default)]
pub struct Probe {
    /// Empty for this machine.
    root: PathBuf,
}

impl Probe {
    /// Looks below `root` in place of `/`.
    pub fn below(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Every GPU that a driver reports, each vendor's in its runtime's order, without locality.
    pub fn gpus(&self) -> Result<Vec<Gpu>, Error> {
        Ok([self.nvidia_gpus()?, self.drm_gpus()?].concat())
    }

    /// Like [`Self::gpus`], but asks NVIDIA's driver only about the GPUs that are accessible and `needed`. Any other
    /// NVIDIA GPU has the right PCI address, but may have another GPU's minor.
    pub fn gpus_in_reach(&self, needed: impl Fn(DeviceFile) -> bool) -> Result<Vec<Gpu>, Error> {
        Ok([self.nvidia_gpus_in_reach(needed)?, self.drm_gpus()?].concat())
    }

    /// Whose driver the node has, by its control file alone; `None` if it has both NVIDIA's and AMD's.
    pub fn driver(&self) -> Option<Vendor> {
        match (self.exists("/dev/nvidiactl"), self.exists("/dev/kfd")) {
            (true, true) => None,
            (true, false) => Some(Vendor::Nvidia),
            (false, true) => Some(Vendor::Amd),
            (false, false) => Some(Vendor::Intel),
        }
    }

    /// Adds each GPU's place in the topology, and the NUMA domains.
    pub fn add_topology(&self, node: &mut Node) {
        for gpu in &mut node.gpus {
            gpu.locality = self.locality(gpu.pci);
        }
        node.domains = self.domains();
    }

    /// Adds what a mapping needs besides the GPUs.
    pub fn add_needed(&self, node: &mut Node, needed: FactsNeeded) {
        if needed.topology {
            self.add_topology(node);
        }
        if needed.ports {
            node.ports = self.ports();
        }
    }
}
