//! The facts about one node. With the `serde` feature, these types are the stored snapshot.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::model::numbers::{digits_in, stored_as_text};
use crate::text::printable;
use crate::{
    CpuSet, DeviceMinor, Error, ErrorKind, GresIndex, GresSet, PciAddress, Selector, Vendor,
};

/// A node's hardware, and how Slurm sees it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Node {
    /// Every GPU, whether Slurm manages it or not. The GPUs of one vendor are in the order of that vendor's runtime.
    pub gpus: Vec<Gpu>,
    /// The resources that Slurm allocates, by GRES index.
    pub gres: Vec<Gres>,
    /// Whether Slurm denies a job the GPUs that it was not given (`ConstrainDevices`).
    pub constrained: bool,
    /// The selection variables that Slurm sets here (`Flags=` in `gres.conf`).
    pub selectors: Vec<Selector>,
    /// The NUMA domains; empty if unknown.
    pub domains: Vec<Domain>,
    /// The ports of the RDMA and Slingshot NICs.
    pub ports: Vec<Port>,
    /// The hardware threads of each core. A CPU that is in none counts as a core of its own.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Vec::is_empty")
    )]
    pub cores: Vec<CpuSet>,
}

impl Node {
    /// A constrained node on which Slurm manages these GPUs, in this order, with its default flags.
    pub fn with_gpus(gpus: Vec<Gpu>) -> Self {
        let gres = gpus.iter().map(|gpu| Gres::new(vec![gpu.file()])).collect();
        Self {
            gpus,
            gres,
            constrained: true,
            selectors: Selector::SLURM_DEFAULT.to_vec(),
            ..Self::default()
        }
    }

    /// The GPU that this resource is, or is a MIG instance of.
    pub fn gpu_of(&self, gres: &Gres) -> Option<&Gpu> {
        self.gpus
            .iter()
            .find(|gpu| gres.files.contains(&gpu.file()))
    }

    /// The CPUs of the device's NUMA domain. If the domain is unknown, the CPUs that the kernel lists for the device.
    pub(crate) fn cpus_near<'a>(&'a self, device: &'a Locality) -> &'a CpuSet {
        let domain = self
            .domains
            .iter()
            .find(|domain| Some(domain.id) == device.numa);
        match domain {
            Some(domain) if !domain.cpus.is_empty() => &domain.cpus,
            _ => &device.cpus,
        }
    }

    /// Splits `cpus` into cores, in the order of their first threads.
    pub(crate) fn cores_among(&self, cpus: &CpuSet) -> Vec<CpuSet> {
        let mut core_of = BTreeMap::new();
        for core in &self.cores {
            let first = core.iter().next();
            core_of.extend(core.iter().map(|cpu| (cpu, first)));
        }
        let mut cores: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        for cpu in cpus.iter() {
            let first = core_of.get(&cpu).copied().flatten().unwrap_or(cpu);
            cores.entry(first).or_default().push(cpu);
        }
        cores.into_values().map(CpuSet::from_iter).collect()
    }

    /// Keeps at most `limit` threads of each core.
    pub(crate) fn first_threads(&self, cpus: &CpuSet, limit: Option<usize>) -> CpuSet {
        let Some(limit) = limit else {
            return cpus.clone();
        };
        let cores = self.cores_among(cpus);
        cores
            .iter()
            .flat_map(|core| core.iter().take(limit.max(1)))
            .collect()
    }

    /// Every allocation of `count` of its GPUs that a job could get.
    pub fn allocations(&self, count: usize) -> impl Iterator<Item = GresSet> + use<> {
        let total = self.gres.len();
        let first = (count <= total).then(|| (0..count).collect::<Vec<_>>());
        let next = move |indices: &Vec<usize>| {
            // Increase the last index that can grow, and put the later indices directly after it.
            let at = (0..count).rfind(|at| indices[*at] < total - count + at)?;
            let risen = indices[at] + 1..;
            Some(
                indices[..at]
                    .iter()
                    .copied()
                    .chain(risen)
                    .take(count)
                    .collect(),
            )
        };
        let as_set = |indices: Vec<usize>| {
            indices
                .iter()
                .map(|index| GresIndex(*index as u32))
                .collect()
        };
        std::iter::successors(first, next).map(as_set)
    }

    /// Slurm's resources with their indices.
    pub fn indexed(&self) -> impl Iterator<Item = (GresIndex, &Gres)> {
        (0..).map(GresIndex).zip(&self.gres)
    }

    /// Every device file that the mapping needs to test, without duplicates.
    pub fn files(&self) -> Vec<DeviceFile> {
        let managed = self.gres.iter().flat_map(|gres| gres.files.iter().copied());
        let mut files: Vec<_> = self.gpus.iter().map(Gpu::file).chain(managed).collect();
        files.sort_by_key(|file| *file);
        files.dedup();
        files
    }

    /// The files that a process can open when Slurm's cgroup allows it `allowed`.
    pub fn open_with(&self, allowed: &[GresIndex]) -> Vec<DeviceFile> {
        let mut files = self.files();
        files.retain(|file| {
            let mut holders = self
                .indexed()
                .filter(|(_, gres)| gres.files.contains(file))
                .peekable();
            !self.constrained
                || holders.peek().is_none()
                || holders.any(|(index, _)| allowed.contains(&index))
        });
        files
    }
}

/// One GPU as its driver reports it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Gpu {
    /// Whose runtime drives it.
    pub vendor: Vendor,
    /// The minor of its device file.
    pub minor: DeviceMinor,
    /// Its PCI address.
    pub pci: PciAddress,
    /// Its UUID as the runtime spells it, if the driver gives one.
    pub uuid: Option<String>,
    /// Its model name; empty if unknown.
    pub model: String,
    /// The number of tiles of an Intel GPU. Level Zero may count each tile as a device. It is 1 for other vendors.
    pub tiles: u8,
    /// Its place in the PCI and NUMA topology.
    pub locality: Locality,
}

impl Gpu {
    /// A GPU of unknown model, UUID and locality.
    pub fn new(vendor: Vendor, minor: DeviceMinor, pci: PciAddress) -> Self {
        Self {
            vendor,
            minor,
            pci,
            uuid: None,
            model: String::new(),
            tiles: 1,
            locality: Locality::default(),
        }
    }

    /// The file that its runtime opens.
    pub fn file(&self) -> DeviceFile {
        match self.vendor {
            Vendor::Nvidia => DeviceFile::Nvidia(self.minor),
            Vendor::Amd | Vendor::Intel => DeviceFile::Render(self.minor),
        }
    }
}

/// What one GRES index stands for: a GPU or a MIG instance.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Gres {
    /// The device files that Slurm allows or denies for this resource. Files of unknown kinds are left out.
    pub files: Vec<DeviceFile>,
    /// The UUID that Slurm writes in place of a number, for a MIG instance or under `Flags=env_uuid`.
    pub uuid: Option<String>,
    /// The CPUs that Slurm takes to be near it (`Cores=`); empty for all.
    pub cpus: CpuSet,
}

impl Gres {
    /// A resource that Slurm names by number.
    pub fn new(files: Vec<DeviceFile>) -> Self {
        Self {
            files,
            uuid: None,
            cpus: CpuSet::default(),
        }
    }

    /// Whether it is a MIG instance and not a whole GPU.
    pub fn is_instance(&self) -> bool {
        self.files
            .iter()
            .any(|file| matches!(file, DeviceFile::Capability(_)))
            || self
                .uuid
                .as_ref()
                .is_some_and(|uuid| uuid.starts_with("MIG-"))
    }

    /// Whether all the device files that this resource needs are in `open`.
    pub fn is_among(&self, open: &[DeviceFile]) -> bool {
        !self.files.is_empty() && self.needed_files().all(|file| open.contains(&file))
    }

    /// The device files that a program needs. CUDA does not need an NVIDIA GPU's render node, and users often may not
    /// open it.
    pub(crate) fn needed_files(&self) -> impl Iterator<Item = DeviceFile> {
        let is_nvidia = self
            .files
            .iter()
            .any(|file| matches!(file, DeviceFile::Nvidia(_)));
        self.files
            .iter()
            .copied()
            .filter(move |file| !(is_nvidia && matches!(file, DeviceFile::Render(_))))
    }
}

/// One of the step's GRES indices, with the GPU that a task reaches through it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AllocatedGpu<'a> {
    /// Slurm's number for it.
    pub index: GresIndex,
    /// The resource that has this index.
    pub gres: &'a Gres,
    /// Unknown on some unconstrained nodes, where only Slurm's number matters.
    pub gpu: Option<&'a Gpu>,
}

/// A device file that decides whether a process can use a GPU. Displays as its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceFile {
    /// `/dev/nvidiaN`
    Nvidia(DeviceMinor),
    /// `/dev/nvidia-caps/nvidia-capN`, the key to a MIG instance
    Capability(DeviceMinor),
    /// `/dev/dri/renderDN`
    Render(DeviceMinor),
}
stored_as_text!(DeviceFile);

impl FromStr for DeviceFile {
    type Err = Error;

    fn from_str(path: &str) -> Result<Self, Error> {
        let minor = |prefix: &str| digits_in(path.strip_prefix(prefix)?, 10).map(DeviceMinor);
        (minor("/dev/nvidia").map(Self::Nvidia))
            .or_else(|| minor("/dev/nvidia-caps/nvidia-cap").map(Self::Capability))
            .or_else(|| minor("/dev/dri/renderD").map(Self::Render))
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidInput,
                    format!(
                        "'{}' is not a GPU device such as /dev/nvidia0",
                        printable(path)
                    ),
                )
            })
    }
}

impl fmt::Display for DeviceFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvidia(minor) => write!(f, "/dev/nvidia{minor}"),
            Self::Capability(minor) => write!(f, "/dev/nvidia-caps/nvidia-cap{minor}"),
            Self::Render(minor) => write!(f, "/dev/dri/renderD{minor}"),
        }
    }
}

/// The place of a PCI device in the node's topology.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Locality {
    /// Its NUMA domain; `None` where the kernel says -1.
    pub numa: Option<u32>,
    /// The CPUs that the kernel calls local to it.
    pub cpus: CpuSet,
    /// The bridges above it, from the host bridge down.
    pub bridges: Vec<String>,
}

/// A NUMA domain.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Domain {
    /// The kernel's number for it.
    pub id: u32,
    /// Its CPUs.
    pub cpus: CpuSet,
    /// The firmware's distance to each of [`Node::domains`], in their order; 10 is local.
    pub distances: Vec<u8>,
}

impl Domain {
    /// Builds a domain from its fields.
    pub fn new(id: u32, cpus: CpuSet, distances: Vec<u8>) -> Self {
        Self {
            id,
            cpus,
            distances,
        }
    }
}

/// One port of a NIC. Displays as UCX names it, `mlx5_0:1`, or on Slingshot as libfabric does, `cxi0`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Port {
    /// The NIC's name, such as `mlx5_0`.
    pub card: String,
    /// The port's number on the NIC, from 1.
    pub number: u32,
    /// Whether its state is `ACTIVE`.
    pub active: bool,
    /// Whether its link layer is InfiniBand and not Ethernet.
    pub infiniband: bool,
    /// Whether the NIC uses a transport that UCX cannot drive, such as iWARP or EFA.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "std::ops::Not::not")
    )]
    pub foreign_transport: bool,
    /// Whether it is a Slingshot NIC, which libfabric drives.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "std::ops::Not::not")
    )]
    pub slingshot: bool,
    /// The first PCI function of the physical NIC, which its ports and virtual functions have in common.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub adapter: Option<PciAddress>,
    /// Whether it is a virtual function of that NIC.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "std::ops::Not::not")
    )]
    pub virtual_function: bool,
    /// The prefix of its InfiniBand subnet, such as `fe80:0000:0000:0000`.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub subnet: Option<String>,
    /// Its rate in Gb/s.
    pub rate: u32,
    /// The NIC's place in the PCI and NUMA topology.
    pub locality: Locality,
}

impl Port {
    /// An active InfiniBand port of unknown locality.
    pub fn new(card: &str, number: u32, rate: u32) -> Self {
        Self {
            card: card.to_owned(),
            number,
            active: true,
            infiniband: true,
            foreign_transport: false,
            slingshot: false,
            adapter: None,
            virtual_function: false,
            subnet: None,
            rate,
            locality: Locality::default(),
        }
    }

    /// An active Slingshot NIC of unknown locality.
    pub fn slingshot(card: &str, rate: u32) -> Self {
        Self {
            infiniband: false,
            foreign_transport: true,
            slingshot: true,
            ..Self::new(card, 1, rate)
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.slingshot {
            return f.write_str(&self.card);
        }
        write!(f, "{}:{}", self.card, self.number)
    }
}
