//! The releases of Slurm at which something that matters here changed.

use crate::SlurmVersion;

/// The oldest release that gpu-remap knows.
pub const OLDEST: SlurmVersion = SlurmVersion::new(23, 11, 0);

/// The release that the model uses by default.
pub const USUAL: SlurmVersion = SlurmVersion::new(24, 11, 5);

/// From here on, tasks under `allow-task-sharing` are told positions in the step, not indices.
pub const SHARING_BY_POSITION: SlurmVersion = SlurmVersion::new(24, 5, 2);

/// From here on, a node whose `Cores=` covers part of a socket is taken out of service.
pub const WHOLE_SOCKETS: SlurmVersion = SlurmVersion::new(24, 11, 0);

/// From here on, a task confined by `mask_gpu` is told of all its GPUs. Before, the mask had the defect.
pub(crate) const WHOLE_MASKS: SlurmVersion = SlurmVersion::new(24, 11, 5);

/// From here on, a step without `-c` or `--exact` gets all its job's cores. Before, it could stop short.
pub(crate) const WHOLE_STEPS: SlurmVersion = SlurmVersion::new(25, 5, 0);

/// From here on, a step's only task on a node keeps its binding.
pub const BINDS_LONE_TASK: SlurmVersion = SlurmVersion::new(25, 11, 0);

/// From here on, a topology plugin orders a step's ranks by switch or block, and not by the nodes' names.
pub const RANKS_BY_TOPOLOGY: SlurmVersion = SlurmVersion::new(26, 5, 0);

/// Whether the plugin uses Slurm's private interfaces in this release even without `SLURM_SOURCE`.
pub fn is_checked(slurm: SlurmVersion) -> bool {
    slurm.release() <= include!("newest_checked.in")
}
