//! Whether a task runs near its GPUs, and what would bring it nearer.

use std::fmt;

use super::distance::{self, REMOTE};
use crate::{CpuSet, Gpu, Locality, Node};

const USE_CPUS: &str = "the word cpus, with by-rank or per-task, moves tasks to their GPUs";
const OTHER_SOCKET: &str = "Slurm gave the step no core near the GPU; add --gres-flags=enforce-binding, \
    which needs Cores= in gres.conf, or take the whole node with --exclusive and no -c";
const OTHER_DOMAIN: &str = "Slurm gave the step no core in the GPU's NUMA domain; take the whole node with --exclusive and no -c";
const NUMA_AS_SOCKET: &str = ", or ask an administrator for SlurmdParameters=numa_node_as_socket";

/// Displays as a remark on the task's CPUs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Nearness {
    cpus: CpuSet,
    /// How many of them are local to one of its GPUs.
    local: u32,
    remedy: Option<String>,
}

impl Nearness {
    /// For a task on `cpus` whose own GPUs are `gpus`. `allocated` are the step's CPUs, or empty if they are
    /// not known, and `is_final` says that the word `cpus` would change nothing. `None` if the node does not tell.
    pub fn new(
        node: &Node,
        cpus: &CpuSet,
        gpus: &[&Gpu],
        allocated: &CpuSet,
        is_final: bool,
    ) -> Option<Self> {
        let devices: Vec<&Locality> = gpus.iter().map(|gpu| &gpu.locality).collect();
        let near: CpuSet = devices
            .iter()
            .flat_map(|device| node.cpus_near(device).iter())
            .collect();
        if near.is_empty() || cpus.is_empty() {
            return None;
        }
        let mut nearness = Self {
            cpus: cpus.clone(),
            local: cpus.overlap(&near),
            remedy: None,
        };
        if !allocated.is_empty() && allocated.overlap(&near) == 0 {
            nearness.remedy = Some(how_to_get_near_cores(node, allocated, &devices));
        } else if !nearness.is_near() && !is_final {
            nearness.remedy = Some(USE_CPUS.to_owned());
        }
        Some(nearness)
    }

    /// Whether at least half its CPUs are local to its GPUs.
    pub fn is_near(&self) -> bool {
        2 * self.local >= self.cpus.len()
    }

    /// What would bring it nearer, if anything is known to.
    pub fn remedy(&self) -> Option<&str> {
        self.remedy.as_deref()
    }
}

fn how_to_get_near_cores(node: &Node, allocated: &CpuSet, devices: &[&Locality]) -> String {
    let distances = distance::from_cpus(node, [allocated], devices);
    if distances
        .iter()
        .all(|hundredths| *hundredths >= REMOTE * 100)
    {
        return OTHER_SOCKET.to_owned();
    }
    if every_domain_has_a_gpu(node) {
        [OTHER_DOMAIN, NUMA_AS_SOCKET].concat()
    } else {
        OTHER_DOMAIN.to_owned()
    }
}

/// Slurm matches GPUs to cores by socket. Where this holds, it can take NUMA domains for sockets.
/// Elsewhere the cores of a domain without a GPU would be near none, and some steps would not start.
pub fn every_domain_has_a_gpu(node: &Node) -> bool {
    let has_gpu = |id: u32| node.gpus.iter().any(|gpu| gpu.locality.numa == Some(id));
    node.domains
        .iter()
        .all(|domain| domain.cpus.is_empty() || has_gpu(domain.id))
}

impl fmt::Display for Nearness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.is_near() { "near" } else { "far from" };
        write!(
            f,
            "CPUs {} are {verdict} its GPU ({} of {} local)",
            self.cpus,
            self.local,
            self.cpus.len()
        )?;
        match &self.remedy {
            Some(remedy) => write!(f, ": {remedy}"),
            None => Ok(()),
        }
    }
}
