//! What a task's runtime calls the GPUs that were chosen for it.

use super::choice::Choice;
use crate::placement::{GpuPosition, Sharing};
use crate::runtime::{counts_whole_cards, order_is_known, runtime_devices};
use crate::text::listed;
use crate::{
    Environment, Error, ErrorKind, Gpu, List, Mode, Ordinal, Plan, StepKind, Task, Vendor,
};

/// One device of the task's runtime: a GPU, a MIG instance, or a tile of an Intel card.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Device {
    pub ordinal: Ordinal,
    pub gpu: GpuPosition,
    /// One tile of the card with that ordinal, where Level Zero counts cards.
    pub tile: Option<u8>,
}

pub(super) struct Naming {
    pub vendor: Vendor,
    /// The devices that the task sees, in order.
    pub devices: Vec<Device>,
    /// Their UUIDs, where Slurm or the user wants them selected so.
    pub uuids: Option<String>,
    /// Whether they are all that it can open, so that it would be right with no variable at all.
    pub sees_all: bool,
    /// Whether the runtime numbers what it can open in one way, whatever `CUDA_DEVICE_ORDER` says.
    pub one_model: bool,
}

impl Naming {
    pub fn new(
        plan: &Plan,
        vendor: Vendor,
        task: &Task,
        choice: &Choice,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let present = runtime_devices(plan.node, vendor, &task.open, &task.env);
        let mut devices = ordered_devices(plan, vendor, &present, choice, warnings);
        if let (Vendor::Intel, Some(Mode::PerTask), Some(placement)) =
            (vendor, choice.placed, &plan.placement)
        {
            devices = own_tiles(plan, &task.env, devices, &placement.sharing(task.rank));
        }
        Ok(Self {
            vendor,
            uuids: uuids_to_select_by(plan, vendor, &devices, warnings)?,
            sees_all: sees_all(plan, task, &present, &devices),
            one_model: order_is_known(vendor, &present, None),
            devices,
        })
    }

    /// The value of the variable that selects the devices.
    pub fn list(&self) -> String {
        let name = |device: &Device| match device.tile {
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
fn sees_all(plan: &Plan, task: &Task, present: &[&Gpu], devices: &[Device]) -> bool {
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

/// Tasks that share an Intel card, whose devices are `card`, share out its tiles.
fn own_tiles(plan: &Plan, env: &Environment, card: Vec<Device>, sharing: &Sharing) -> Vec<Device> {
    if sharing.tasks == 1 {
        return card;
    }
    let tiles = match card[..] {
        [whole] if counts_whole_cards(env) => {
            let count = plan.allocation[whole.gpu].gpu.map_or(1, |gpu| gpu.tiles);
            (0..count)
                .map(|tile| Device {
                    tile: Some(tile),
                    ..whole
                })
                .collect()
        }
        _ => card.clone(),
    };
    if tiles.len() <= 1 {
        return card;
    }
    let first = sharing.turn * tiles.len() / sharing.tasks;
    let end = (sharing.turn + 1) * tiles.len() / sharing.tasks;
    tiles[first..end.max(first + 1)].to_vec()
}

/// The devices in the order that the task is to see them in.
fn ordered_devices(
    plan: &Plan,
    vendor: Vendor,
    present: &[&Gpu],
    choice: &Choice,
    warnings: &mut Vec<String>,
) -> Vec<Device> {
    let allocation = &plan.allocation;
    let mut visible = choice.visible.clone();
    let mut keeps_order = choice.placed.is_some() || plan.step.kind == StepKind::Standalone;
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
    if choice.placed == Some(Mode::ByRank) {
        if let Some(obstacle) = obstacle_to_by_rank(plan, vendor, &devices) {
            warnings.push(format!(
                "by-rank cannot put each task's GPU at its rank, since {obstacle}"
            ));
        }
    }
    if !keeps_order || !vendor.reorders() {
        devices.sort();
    }
    devices
}

/// Gives the `visible` GPUs their ordinals among the `present` ones, which the task can open.
fn number(plan: &Plan, present: &[&Gpu], visible: &[GpuPosition]) -> Vec<Device> {
    let mut devices = Vec::with_capacity(visible.len());
    for &position in visible {
        let allocated = plan.allocation[position];
        let device = |ordinal: u32| Device {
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

fn obstacle_to_by_rank(plan: &Plan, vendor: Vendor, devices: &[Device]) -> Option<&'static str> {
    if !vendor.reorders() && !devices.is_sorted() {
        Some("Level Zero cannot reorder devices; select device $GPU_REMAP_DEVICE, or use per-task")
    } else if devices.len() > plan.allocation.gpus().len() {
        Some(
            "Level Zero counts tiles; set ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE, or select device $GPU_REMAP_DEVICE",
        )
    } else if devices.len() > 1 && plan.allocation.has_mig_instances() {
        Some("CUDA may show a process only the first MIG instance of a list; use per-task")
    } else {
        None
    }
}

/// The list of UUIDs for the selector, where Slurm or the user wants one.
fn uuids_to_select_by(
    plan: &Plan,
    vendor: Vendor,
    devices: &[Device],
    warnings: &mut Vec<String>,
) -> Result<Option<String>, Error> {
    let slurms_uuid = |device: &Device| plan.allocation[device.gpu].gres.uuid.as_deref();
    let slurm_names = devices.iter().any(|device| slurms_uuid(device).is_some());
    // MPICH's mpirun copies the batch script's variables to other nodes, where numbers may still fit.
    let may_travel = plan.request.site_default && plan.step.kind == StepKind::Launcher;
    if !slurm_names && (!plan.request.uuid || may_travel) {
        return Ok(None);
    }
    if slurm_names && !plan.node.constrained {
        let name =
            |device: &Device| slurms_uuid(device).map_or(device.ordinal.to_string(), str::to_owned);
        return Ok(Some(
            devices.iter().map(name).collect::<List<_>>().to_string(),
        ));
    }
    let uuids: Option<List<&str>> = devices
        .iter()
        .map(|device| plan.allocation.uuid(device.gpu))
        .collect();
    let obstacle = if !plan.node.constrained {
        "without ConstrainDevices only Slurm's numbers keep jobs apart"
    } else if vendor == Vendor::Intel {
        "Level Zero selects by number alone"
    } else if let Some(uuids) = uuids {
        return Ok(Some(uuids.to_string()));
    } else if slurm_names {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "the task mixes GPUs named by UUID with one that has none; ask for one type of GPU",
        ));
    } else {
        "the driver does not give each GPU a UUID of its own"
    };
    warnings.push(format!(
        "GPUs are named by number, since {obstacle}; drop the word uuid"
    ));
    Ok(None)
}
