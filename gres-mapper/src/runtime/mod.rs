//! All that differs between GPU runtimes: how they count devices, and which variables select them.

mod entry;
mod view;

pub use view::{Device, View};

use crate::text::listed;
use crate::{Change, DeviceFile, Environment, Gpu, List, Node, Ordinal, Selector, Vendor};

impl Vendor {
    /// The variable that its runtime filters by first.
    pub fn selector(self) -> Selector {
        match self {
            Self::Nvidia => Selector::Cuda,
            Self::Amd => Selector::Rocr,
            Self::Intel => Selector::LevelZero,
        }
    }

    /// The variables by which its runtime selects GPUs. HIP reads CUDA's if its own is not set.
    pub fn variables(self) -> &'static [Selector] {
        match self {
            Self::Nvidia => &[Selector::Cuda],
            Self::Amd => &[Selector::Rocr, Selector::Hip, Selector::Cuda],
            Self::Intel => &[Selector::LevelZero],
        }
    }

    /// Whether the selector can put devices in another order. Level Zero's only filters.
    pub(crate) fn reorders(self) -> bool {
        self != Self::Intel
    }

    /// The change to the variable `other`, when `selector` selects the devices `ordinals`. `uuids` are the devices'
    /// UUIDs, if all have one.
    pub(crate) fn beside(
        self,
        other: Selector,
        selector: Option<Selector>,
        node: &Node,
        ordinals: &List<Ordinal>,
        uuids: Option<&List<&str>>,
    ) -> Option<Change> {
        let is_read = other == Selector::Opencl || self.variables().contains(&other);
        if !is_read {
            let is_absent = node
                .gpus
                .iter()
                .all(|gpu| Some(gpu.vendor) != other.vendor());
            is_absent.then(|| Change::new(other.name(), None))
        } else if selector == Some(Selector::Rocr) {
            // The others index what ROCR_VISIBLE_DEVICES left. A script may unset that variable. Without
            // ConstrainDevices, numbers from 0 then name the node's first GPUs, which may be another job's.
            let count = ordinals.len();
            let are_the_first = ordinals.iter().all(|ordinal| (ordinal.0 as usize) < count);
            let list = if node.constrained || are_the_first {
                Some(listed(0..count))
            } else if other == Selector::Opencl {
                None
            } else {
                uuids.map(List::to_string)
            };
            Some(Change::new(other.name(), list))
        } else {
            Some(Change::set(other.name(), ordinals))
        }
    }
}

/// The devices that a runtime numbers from 0 in a process that can open `open`.
/// An Intel GPU stands once for each tile, unless the hierarchy is `COMPOSITE`.
pub(crate) fn runtime_devices<'a>(
    node: &'a Node,
    vendor: Vendor,
    open: &[DeviceFile],
    env: &Environment,
) -> Vec<&'a Gpu> {
    let whole_cards = counts_whole_cards(env);
    let gpus = node
        .gpus
        .iter()
        .filter(|gpu| gpu.vendor == vendor && open.contains(&gpu.file()));
    gpus.flat_map(|gpu| {
        std::iter::repeat_n(
            gpu,
            if whole_cards {
                1
            } else {
                gpu.tiles.max(1).into()
            },
        )
    })
    .collect()
}

/// Whether Level Zero counts whole GPUs, and not their tiles.
pub(crate) fn counts_whole_cards(env: &Environment) -> bool {
    env.get("ZE_FLAT_DEVICE_HIERARCHY") == Some("COMPOSITE")
}

/// Whether the runtime is sure to number `gpus` in the order that we know them in.
/// CUDA puts the fastest first, unless `CUDA_DEVICE_ORDER` says otherwise.
pub(crate) fn order_is_known(vendor: Vendor, gpus: &[&Gpu], device_order: Option<&str>) -> bool {
    let is_one_model = gpus.iter().all(|gpu| gpu.model == gpus[0].model);
    vendor != Vendor::Nvidia || is_one_model || device_order == Some("PCI_BUS_ID")
}

/// The value of `CUDA_DEVICE_ORDER`, if CUDA does not know it. CUDA then fails to start, and finds no GPU.
pub fn invalid_device_order(vendor: Vendor, env: &Environment) -> Option<&str> {
    let order = env.get("CUDA_DEVICE_ORDER")?;
    let is_known = ["FASTEST_FIRST", "PCI_BUS_ID"].contains(&order);
    (vendor == Vendor::Nvidia && !is_known).then_some(order)
}

/// The text of the file through which Apptainer and Singularity get a task's variables.
pub const ENV_FILE: &str = include_str!("apptainer.env");
