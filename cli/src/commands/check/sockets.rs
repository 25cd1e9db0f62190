//! Sockets and cores, as Slurm counts them in `Cores=`.

use std::collections::BTreeMap;

use gres_mapper::placement::every_domain_has_a_gpu;
use gres_mapper::{CpuSet, Gpu, Node};
use node_probe::{Core, SlurmFiles};

/// The most cores that Linux can have.
const MAX_CORES: u32 = 8192;

pub(super) struct Sockets<'a> {
    cores: &'a [Core],
    /// Each one's cores.
    sockets: Vec<CpuSet>,
    /// With `config_overrides`, Slurm's sockets may differ from the hardware. Each then stands for a NUMA domain.
    are_made_up: bool,
}

impl<'a> Sockets<'a> {
    pub fn new(node: &Node, files: &SlurmFiles, cores: &'a [Core]) -> Self {
        let real = cores.len() as u32;
        let each = files
            .slurm
            .cores_per_socket
            .filter(|each| (1..=MAX_CORES).contains(each));
        if let Some(each) = each {
            // Sockets= may count those of one board, or be left to follow from CPUs=.
            let count = files
                .slurm
                .sockets
                .unwrap_or(0)
                .max(real / each)
                .min(MAX_CORES / each);
            let sockets = (0..count)
                .map(|at| (at * each..(at + 1) * each).collect())
                .collect();
            return Self {
                cores,
                sockets,
                are_made_up: count * each > real,
            };
        }
        let mut sockets: BTreeMap<_, Vec<u32>> = BTreeMap::new();
        for (at, core) in (0..).zip(cores) {
            let domain = node.domains.iter().position(|domain| {
                files.slurm.splits_sockets && domain.cpus.overlap(&core.cpus) > 0
            });
            sockets.entry((core.socket, domain)).or_default().push(at);
        }
        Self {
            cores,
            sockets: sockets.into_values().map(CpuSet::from_iter).collect(),
            are_made_up: false,
        }
    }

    /// The cores of the GPU's sockets, if they are known.
    pub fn cores_near(&self, gpu: &Gpu) -> Option<CpuSet> {
        if self.are_made_up {
            return self.sockets.get(gpu.locality.numa? as usize).cloned();
        }
        let is_near = |core: u32| {
            self.cores
                .get(core as usize)
                .is_some_and(|core| core.cpus.overlap(&gpu.locality.cpus) > 0)
        };
        let near = self
            .sockets
            .iter()
            .filter(|socket| socket.iter().any(is_near));
        Some(near.flat_map(CpuSet::iter).collect::<CpuSet>()).filter(|cores| !cores.is_empty())
    }

    /// A socket that `cores` covers only in part.
    pub fn split_by(&self, cores: &CpuSet) -> Option<&CpuSet> {
        self.sockets
            .iter()
            .find(|socket| (1..socket.len()).contains(&socket.overlap(cores)))
    }

    /// Whether Slurm would give jobs nearer cores if it took each NUMA domain for a socket.
    pub fn are_too_coarse(&self, node: &Node, files: &SlurmFiles) -> bool {
        let domains = node
            .domains
            .iter()
            .filter(|domain| !domain.cpus.is_empty())
            .count();
        !files.slurm.splits_sockets
            && (1..domains).contains(&self.sockets.len())
            && every_domain_has_a_gpu(node)
    }
}
