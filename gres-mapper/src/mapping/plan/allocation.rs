//! A step's GPUs on one node, each with the hardware behind its GRES index.

use std::ops::Index;

use crate::model::node::AllocatedGpu;
use crate::placement::GpuPosition;
use crate::runtime::{order_is_known, runtime_devices};
use crate::{DeviceFile, Error, ErrorKind, Gres, GresIndex, Node, Step, Vendor};

/// The step's GPUs, in PCI order.
#[derive(Debug, Clone)]
pub(crate) struct Allocation<'a> {
    node: &'a Node,
    gpus: Vec<AllocatedGpu<'a>>,
    /// `None` for a step without GPUs.
    pub vendor: Option<Vendor>,
    /// How many GPUs the step has, with those that a confined task cannot see.
    pub total: usize,
}

impl<'a> Allocation<'a> {
    pub fn new(node: &'a Node, step: &Step, indices: &[GresIndex]) -> Result<Self, Error> {
        let mut gpus = Vec::new();
        for &index in indices {
            gpus.push(resolve(node, index)?);
        }
        let vendor = sole_vendor(node, &gpus)?;
        if let (Some(vendor), false) = (vendor, node.constrained) {
            follow_slurm_numbers(node, step, vendor, &mut gpus);
        }
        gpus.sort_by_key(|allocated| (allocated.gpu.map(|gpu| gpu.pci), allocated.index));
        let total = step.gpus.len();
        Ok(Self {
            node,
            gpus,
            vendor,
            total,
        })
    }

    pub fn gpus(&self) -> &[AllocatedGpu<'a>] {
        &self.gpus
    }

    pub fn positions_where(&self, keep: impl Fn(&AllocatedGpu) -> bool) -> Vec<GpuPosition> {
        let positions = (0..self.gpus.len()).map(GpuPosition);
        positions
            .filter(|position| keep(&self[*position]))
            .collect()
    }

    pub fn positions(&self) -> Vec<GpuPosition> {
        self.positions_where(|_| true)
    }

    /// `None` if `indices` is empty, or has a GPU outside the step.
    pub fn positions_of(&self, indices: &[GresIndex]) -> Option<Vec<GpuPosition>> {
        if indices.is_empty() {
            return None;
        }
        let position = |index: &GresIndex| self.gpus.iter().position(|gpu| gpu.index == *index);
        indices
            .iter()
            .map(|index| position(index).map(GpuPosition))
            .collect()
    }

    /// The GPUs that a task can use if it can open the files `open`.
    pub fn reachable(&self, open: &[DeviceFile]) -> Vec<GpuPosition> {
        self.positions_where(|gpu| {
            !self.node.constrained || gpu.gres.files.is_empty() || gpu.gres.is_among(open)
        })
    }

    pub fn has_mig_instances(&self) -> bool {
        self.gpus.iter().any(|gpu| gpu.gres.is_instance())
    }

    /// Slurm's UUID for the GPU, or else the driver's. `None` if another GPU has the same UUID, as AMD's partitions do.
    pub fn uuid(&self, position: GpuPosition) -> Option<&'a str> {
        let allocated = self[position];
        if let Some(uuid) = &allocated.gres.uuid {
            return Some(uuid);
        }
        let own = &allocated.gpu?.uuid;
        let owners = self.node.gpus.iter().filter(|gpu| gpu.uuid == *own).count();
        if owners == 1 { own.as_deref() } else { None }
    }
}

impl<'a> Index<GpuPosition> for Allocation<'a> {
    type Output = AllocatedGpu<'a>;

    fn index(&self, position: GpuPosition) -> &Self::Output {
        &self.gpus[position.0]
    }
}

fn resolve(node: &Node, index: GresIndex) -> Result<AllocatedGpu<'_>, Error> {
    let Some(gres) = node.gres.get(index.0 as usize) else {
        let count = node.gres.len();
        return Err(Error::node_mismatch(format!(
            "the step has GPU {index}, but Slurm lists {count} GPUs here"
        )));
    };
    if gres.is_instance() && gres.uuid.is_none() {
        let cause = format!("GPU {index} is a MIG instance whose UUID Slurm does not give");
        return Err(Error::new(ErrorKind::Configuration, cause).with_remedy("use AutoDetect=nvml"));
    }
    let gpu = node.gpu_of(gres);
    let is_known_by_uuid_alone = gres.files.is_empty() && gres.uuid.is_some();
    if gpu.is_some() || is_known_by_uuid_alone {
        return Ok(AllocatedGpu { index, gres, gpu });
    }
    Err(Error::node_mismatch(match gres.files.first() {
        Some(file) => format!("GPU {index} is {file}, which no GPU driver reports"),
        None => format!("GPU {index} is neither a /dev/nvidia nor a /dev/dri/renderD device"),
    }))
}

fn sole_vendor(node: &Node, gpus: &[AllocatedGpu]) -> Result<Option<Vendor>, Error> {
    // Only MIG instances come without a device.
    let vendor_of =
        |allocated: &AllocatedGpu| allocated.gpu.map_or(Vendor::Nvidia, |gpu| gpu.vendor);
    let mut vendors: Vec<Vendor> = gpus.iter().map(vendor_of).collect();
    let Some(&first) = vendors.first() else {
        return Ok(None);
    };
    if !node.constrained {
        // Without cgroups, Slurm's numbers run through all its GPUs, whoever made them.
        vendors.extend(
            node.gres
                .iter()
                .filter_map(|gres| node.gpu_of(gres))
                .map(|gpu| gpu.vendor),
        );
    }
    match vendors.into_iter().find(|vendor| *vendor != first) {
        Some(other) => {
            let cause = format!("Slurm numbers {first} and {other} GPUs in one list here");
            Err(Error::new(ErrorKind::Unsupported, cause)
                .with_remedy("ask for one type, on a node with ConstrainDevices=yes"))
        }
        None => Ok(Some(first)),
    }
}

/// Without `ConstrainDevices`, tasks keep Slurm's numbers, so a number stands for whichever GPU the
/// runtime gives it, and not for the file in `gres.conf`.
fn follow_slurm_numbers<'a>(
    node: &'a Node,
    step: &Step,
    vendor: Vendor,
    gpus: &mut [AllocatedGpu<'a>],
) {
    let mut devices = runtime_devices(node, vendor, &node.files(), &step.env);
    let has_instances = node.gres.iter().any(Gres::is_instance);
    if has_instances || !order_is_known(vendor, &devices, step.env.get("CUDA_DEVICE_ORDER")) {
        devices.clear();
    }
    for allocated in gpus {
        if allocated.gres.uuid.is_none() {
            allocated.gpu = devices.get(allocated.index.0 as usize).copied();
        }
    }
}
