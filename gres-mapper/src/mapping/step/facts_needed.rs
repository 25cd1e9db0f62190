//! Which facts a mapping depends on. Each costs time in every step, so the others are not read.

use crate::Request;
use crate::slurm::Binding;

/// What to read, besides the node's GPUs and Slurm's list of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FactsNeeded {
    /// NUMA domains and PCI bridges.
    pub topology: bool,
    /// Network cards.
    pub ports: bool,
    /// The CPUs of the step and of its job, and which of those share a core.
    pub cpus: bool,
    /// The cores of the whole node. Advice for far tasks needs them.
    pub all_cores: bool,
}

impl FactsNeeded {
    /// For a step with this binding.
    pub fn new(request: Request, binding: Binding) -> Self {
        Self {
            // Slurm gets `closest` wrong where it does not confine tasks.
            topology: request.needs_topology() || binding == Binding::Closest,
            ports: request.nic,
            cpus: request.verbose || request.cpus() || request.mps(),
            all_cores: request.verbose,
        }
    }
}
