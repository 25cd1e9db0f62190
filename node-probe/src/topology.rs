//! NUMA domains, cores, and the place of each PCI device among them.

use std::fs;
use std::path::Path;

use gres_mapper::{CpuSet, Domain, Locality, PciAddress};

use crate::Probe;

const NODES: &str = "/sys/devices/system/node";
const CPUS: &str = "/sys/devices/system/cpu";

/// A physical core.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Core {
    /// The kernel's number for its socket.
    pub socket: u32,
    /// Its hardware threads.
    pub cpus: CpuSet,
}

impl Probe {
    fn parsed<T: std::str::FromStr>(&self, path: &str) -> Option<T> {
        self.fact(path).ok()?.parse().ok()
    }

    pub(crate) fn locality(&self, pci: PciAddress) -> Locality {
        let device = format!("/sys/bus/pci/devices/{pci}");
        let mut locality = Locality::default();
        locality.numa = self.parsed(&format!("{device}/numa_node"));
        locality.cpus = self
            .parsed(&format!("{device}/local_cpulist"))
            .unwrap_or_default();
        if let Ok(target) = fs::read_link(self.path(&device)) {
            let above = target
                .parent()
                .into_iter()
                .flatten()
                .filter_map(|part| part.to_str());
            locality.bridges = above
                .skip_while(|part| !part.starts_with("pci"))
                .map(str::to_owned)
                .collect();
        }
        locality
    }

    /// All domains or none: a column of the distance table is a place in this list.
    pub(crate) fn domains(&self) -> Vec<Domain> {
        let ids = self.numbered(NODES, "node").unwrap_or_default();
        let domain = |&id: &u32| {
            let row = self.fact(&format!("{NODES}/node{id}/distance")).ok()?;
            let distances: Vec<u8> = row
                .split_whitespace()
                .map(|far| far.parse().ok())
                .collect::<Option<_>>()?;
            let cpus = self.parsed(&format!("{NODES}/node{id}/cpulist"))?;
            (distances.len() == ids.len()).then(|| Domain::new(id, cpus, distances))
        };
        ids.iter()
            .map(domain)
            .collect::<Option<_>>()
            .unwrap_or_default()
    }

    /// The CPUs that are online.
    pub fn online_cpus(&self) -> CpuSet {
        self.parsed(&format!("{CPUS}/online")).unwrap_or_default()
    }

    /// The CPUs that this process's cgroup allows, given the text of its `/proc/self/cgroup`.
    pub fn cpuset(&self, cgroups: &str) -> CpuSet {
        let limit = |line: &str| match line.split_once(':')?.1.split_once(':')? {
            ("cpuset", path) => self.parsed(&format!(
                "/sys/fs/cgroup/cpuset{path}/cpuset.effective_cpus"
            )),
            // Under v2 only a cgroup whose parent has the controller has the file.
            ("", path) => Path::new(path).ancestors().find_map(|path| {
                self.parsed(&format!(
                    "/sys/fs/cgroup{}/cpuset.cpus.effective",
                    path.display()
                ))
            }),
            _ => None,
        };
        let online = self.online_cpus();
        cgroups
            .lines()
            .filter_map(limit)
            .fold(online, |allowed, limit: CpuSet| {
                allowed.intersection(&limit)
            })
    }

    /// The hardware threads of each core that has one of `cpus`.
    pub fn threads_of(&self, cpus: &CpuSet) -> Vec<CpuSet> {
        let mut cores: Vec<CpuSet> = Vec::new();
        for cpu in cpus.iter() {
            if !cores.iter().any(|core| core.contains(cpu)) {
                cores
                    .extend(self.parsed(&format!("{CPUS}/cpu{cpu}/topology/thread_siblings_list")));
            }
        }
        cores
    }

    /// The cores in the order that Slurm's `Cores=` counts them: socket by socket.
    pub fn cores(&self) -> Vec<Core> {
        let core = |cpus: CpuSet| {
            let first = cpus.iter().next()?;
            let socket = self.parsed(&format!("{CPUS}/cpu{first}/topology/physical_package_id"));
            Some(Core {
                socket: socket.unwrap_or(0),
                cpus,
            })
        };
        let mut cores: Vec<Core> = self
            .threads_of(&self.online_cpus())
            .into_iter()
            .filter_map(core)
            .collect();
        // hwloc, which Slurm follows, keeps the cores of a NUMA domain together within a socket.
        let domains = self.domains();
        cores.sort_by_key(|core| {
            (
                core.socket,
                domains
                    .iter()
                    .position(|domain| domain.cpus.overlap(&core.cpus) > 0),
            )
        });
        cores
    }
}
