//! The numbers that a task's runtime gives to the task's GPUs.

use super::choice::Choice;
use super::device::NumberedDevice;
use super::tiles::own_tiles;
use super::uuids::uuids_to_select_by;
use crate::mapping::plan::Plan;
use crate::placement::GpuPosition;
use crate::runtime::{order_is_known, runtime_devices};
use crate::slurm::Binding;
use crate::text::listed;
use crate::{Environment, Error, Gpu, Mode, Ordinal, StepKind, Task, Vendor};

pub(crate) struct Numbering {
    pub vendor: Vendor,
    /// The devices that the task sees, in order.
    pub devices: Vec<NumberedDevice>,
    /// The devices' UUIDs, if Slurm or the option `uuid` selects by UUID.
    pub uuids: Option<String>,
    /// Whether the task sees all the devices that it can open. It then needs no variable.
    pub sees_all: bool,
    /// Whether the accessible GPUs are of one model. `CUDA_DEVICE_ORDER` then changes nothing.
    pub one_model: bool,
    /// Whether it can open all its step's GPUs.
    pub reaches_all: bool,
}

impl Numbering {
    pub fn new(
        plan: &Plan,
        vendor: Vendor,
        task: &Task,
        choice: &Choice,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let present = runtime_devices(plan.node, vendor, &task.open, &task.env);
        let mut devices = ordered_devices(plan, vendor, &present, choice);
        let shares_tiles = vendor == Vendor::Intel
            && plan.mode == Mode::PerTask
            && !Binding::of_step(plan.step).names_gpus();
        if let Some(placement) = &plan.placement {
            if shares_tiles && choice.placed.is_some() {
                devices = own_tiles(plan, &task.env, devices, &placement.sharing(task.rank));
            }
        }
        let sees_all = sees_all(plan, task, &present, &devices);
        let is_ordered_by_speed =
            !order_is_known(vendor, &present, task.env.get("CUDA_DEVICE_ORDER"));
        let keeps_cudas_order = is_ordered_by_speed && sees_all && choice.placed.is_none();
        Ok(Self {
            vendor,
            uuids: uuids_to_select_by(plan, vendor, &devices, keeps_cudas_order, warnings)?,
            sees_all,
            one_model: order_is_known(vendor, &present, None),
            reaches_all: plan.allocation.reachable(&task.open).len() == plan.allocation.total,
            devices,
        })
    }

    /// The GPUs behind the devices, in order.
    pub fn gpus(&self) -> Vec<GpuPosition> {
        let mut gpus: Vec<_> = self.devices.iter().map(|device| device.gpu).collect();
        gpus.dedup();
        gpus
    }

    /// The value of the variable that selects the devices.
    pub fn list(&self) -> String {
        let name = |device: &NumberedDevice| match device.tile {
            Some(tile) => format!("{}.{tile}", device.ordinal),
            None => device.ordinal.to_string(),
        };
        self.uuids
            .clone()
            .unwrap_or_else(|| listed(self.devices.iter().map(name)))
    }

    /// Whether the runtime's numbers are sure to be these in the environment `env`.
    pub fn order_is_known(&self, env: &Environment) -> bool {
        self.one_model || env.get("CUDA_DEVICE_ORDER") == Some("PCI_BUS_ID")
    }
}

/// Whether the devices are all that the task can open, in the order that it would find them in.
fn sees_all(plan: &Plan, task: &Task, present: &[&Gpu], devices: &[NumberedDevice]) -> bool {
    if plan.allocation.has_mig_instances() {
        let reachable = plan
            .node
            .gres
            .iter()
            .filter(|gres| gres.is_among(&task.open))
            .count();
        return devices.len() == reachable && devices.is_sorted_by_key(|device| device.gpu);
    }
    devices.len() == present.len()
        && devices.is_sorted()
        && devices.iter().all(|device| device.tile.is_none())
}

/// The devices in the order that the task is to see them in.
fn ordered_devices(
    plan: &Plan,
    vendor: Vendor,
    present: &[&Gpu],
    choice: &Choice,
) -> Vec<NumberedDevice> {
    let allocation = &plan.allocation;
    let mut visible = choice.visible.clone();
    let mut keeps_order = choice.placed.is_some()
        || plan.overrides.keeps_variables
        || plan.step.kind == StepKind::Standalone;
    // Slurm lists UUIDs in its own order, and numbers in the runtime's.
    if !keeps_order
        && visible
            .iter()
            .all(|position| allocation[*position].gres.uuid.is_some())
    {
        visible.sort_by_key(|position| allocation[*position].index);
        keeps_order = true;
    }
    let mut devices = number(plan, present, &visible);
    if !keeps_order || !vendor.reorders() {
        devices.sort();
    }
    devices
}

/// Gives the `visible` GPUs their ordinals among the `present` ones, which the task can open.
pub(crate) fn number(
    plan: &Plan,
    present: &[&Gpu],
    visible: &[GpuPosition],
) -> Vec<NumberedDevice> {
    let mut devices = Vec::with_capacity(visible.len());
    for &position in visible {
        let allocated = plan.allocation[position];
        let device = |ordinal: u32| NumberedDevice {
            ordinal: Ordinal(ordinal),
            gpu: position,
            tile: None,
        };
        if !plan.node.constrained {
            devices.push(device(allocated.index.0));
        } else if allocated.gres.is_instance() {
            // Instances are selected by UUID, and have no number but their place in the list.
            devices.push(device(devices.len() as u32));
        } else {
            for (ordinal, gpu) in (0..).zip(present) {
                if allocated.gpu.is_some_and(|own| own.minor == gpu.minor) {
                    devices.push(device(ordinal));
                }
            }
        }
    }
    devices
}
