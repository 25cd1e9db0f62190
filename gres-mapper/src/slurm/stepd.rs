//! What `slurmstepd` can tell without reading a file.

use crate::{DeviceFile, GresSet, Node, SharedMemory};

/// The plugin implements this over the real `slurmstepd`, and `explain` over a model of it.
pub trait Slurmstepd {
    /// A node with only Slurm's own list of devices, and whether Slurm constrains them.
    /// `None` if the plugin does not use this release's private interfaces.
    fn device_list(&self) -> Option<Node>;
    /// The GPUs that Slurm allowed in the last device filter that it made: first the step's, and later each task's.
    /// `None` if the plugin does not use this release's private interfaces.
    fn last_allowed(&self) -> Option<GresSet>;
    /// Those of the node's device files that this process can open. It asks with `access(2)`, and opens none.
    fn open_files(&self, node: &Node) -> Vec<DeviceFile>;
    /// Allocates so many values in memory that the tasks will share.
    fn share(&self, count: usize) -> Option<SharedMemory>;
}
