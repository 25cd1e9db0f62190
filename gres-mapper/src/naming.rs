//! What a task's runtime calls the GPUs that were chosen for it.

use crate::choice::Choice;
use crate::numbers::List;
use crate::sort::sort_by_key;
use crate::vendor::runtime_devices;
use crate::{Environment, Error, Gpu, Mode, Ordinal, Plan, StepKind, Task, Vendor};

pub(crate) struct Naming {
    pub vendor: Vendor,
    /// The devices that the task sees, in order: the runtime's number, and a place in `Plan::units`.
    pub devices: Vec<(Ordinal, usize)>,
    /// Their UUIDs, where Slurm or the user wants them selected so.
    pub uuids: Option<String>,
    /// Whether they are all that it can open, so that it would be right with no variable at all.
    pub sees_all: bool,
    /// Whether the runtime numbers what it can open in one way, whatever `CUDA_DEVICE_ORDER` says.
    pub one_model: bool,
}

impl Naming {
    /// Whether the runtime's numbers are sure to be these in the environment `env`.
    pub fn order_is_known(&self, env: &Environment) -> bool {
        self.one_model || env.get("CUDA_DEVICE_ORDER") == Some("PCI_BUS_ID")
    }
}

impl Plan<'_> {
    pub(crate) fn name(
        &self,
        vendor: Vendor,
        task: &Task,
        choice: &Choice,
        warnings: &mut Vec<String>,
    ) -> Result<Naming, Error> {
        let present = runtime_devices(self.node, vendor, &task.open, &task.env);
        let devices = self.ordered_devices(vendor, &present, choice, warnings);
        Ok(Naming {
            vendor,
            uuids: self.uuids_to_select_by(vendor, &devices, warnings)?,
            sees_all: self.sees_all(task, &present, &devices),
            one_model: vendor.order_is_known(&present, None),
            devices,
        })
    }

    /// Whether the devices are all that the task can open, in the order that it would find them in.
    fn sees_all(&self, task: &Task, present: &[&Gpu], devices: &[(Ordinal, usize)]) -> bool {
        if self.units.iter().any(|unit| unit.gres.is_instance()) {
            let reachable = self.node.gres.iter().filter(|gres| gres.is_among(&task.open)).count();
            return devices.len() == reachable && devices.is_sorted_by_key(|(_, unit)| *unit);
        }
        devices.len() == present.len() && devices.is_sorted()
    }

    /// The devices in the order that the task is to see them in.
    fn ordered_devices(
        &self,
        vendor: Vendor,
        present: &[&Gpu],
        choice: &Choice,
        warnings: &mut Vec<String>,
    ) -> Vec<(Ordinal, usize)> {
        let keeps_order = choice.placed.is_some() || self.step.kind == StepKind::Standalone;
        // Slurm lists UUIDs in its own order, and numbers in the runtime's.
        let by_index = !keeps_order && choice.visible.iter().all(|unit| self.units[*unit].gres.uuid.is_some());
        let mut visible = choice.visible.clone();
        if by_index {
            sort_by_key(&mut visible, |unit| self.units[*unit].index);
        }
        let mut devices = self.number(present, &visible);
        let was_sorted = devices.is_sorted();
        if !(keeps_order || by_index) || !vendor.reorders() {
            sort_by_key(&mut devices, |device| *device);
        }
        if choice.placed.is_some() && choice.mode == Mode::ByRank {
            let breach = self.by_rank_breach(vendor, was_sorted, devices.len());
            warnings
                .extend(breach.map(|breach| format!("by-rank cannot put each task's GPU at its rank, since {breach}")));
        }
        devices
    }

    fn number(&self, present: &[&Gpu], visible: &[usize]) -> Vec<(Ordinal, usize)> {
        let mut devices = Vec::with_capacity(visible.len());
        for &at in visible {
            let unit = self.units[at];
            if !self.node.constrained {
                devices.push((Ordinal(unit.index.0), at));
            } else if unit.gres.is_instance() {
                // Instances are selected by UUID, and have no number but their place in the list.
                devices.push((Ordinal(devices.len() as u32), at));
            } else {
                let tiles = (0..).zip(present).filter(|(_, gpu)| unit.gpu.is_some_and(|own| own.minor == gpu.minor));
                devices.extend(tiles.map(|(ordinal, _)| (Ordinal(ordinal), at)));
            }
        }
        devices
    }

    fn by_rank_breach(&self, vendor: Vendor, was_sorted: bool, devices: usize) -> Option<&'static str> {
        if !vendor.reorders() && !was_sorted {
            Some("Level Zero cannot reorder devices; select device $GPU_REMAP_DEVICE, or use per-task")
        } else if devices > self.units.len() {
            Some("Level Zero counts tiles; set ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE, or select device $GPU_REMAP_DEVICE")
        } else if devices > 1 && self.units.iter().any(|unit| unit.gres.is_instance()) {
            Some("CUDA may show a process only the first MIG instance of a list; use per-task")
        } else {
            None
        }
    }

    /// The UUID of one of the step's GPUs, if it has one that no other GPU shares.
    pub(crate) fn uuid(&self, unit: usize) -> Option<&str> {
        let unit = self.units[unit];
        let own = unit.gpu.and_then(|gpu| gpu.uuid.as_deref());
        let unique = |uuid: &&str| self.node.gpus.iter().filter(|gpu| gpu.uuid.as_deref() == Some(uuid)).count() == 1;
        unit.gres.uuid.as_deref().or(own.filter(unique))
    }

    /// The list of UUIDs for the selector, where Slurm or the user wants one.
    fn uuids_to_select_by(
        &self,
        vendor: Vendor,
        devices: &[(Ordinal, usize)],
        warnings: &mut Vec<String>,
    ) -> Result<Option<String>, Error> {
        let slurm_name = |unit: usize| self.units[unit].gres.uuid.as_deref();
        let slurm_names = devices.iter().any(|(_, unit)| slurm_name(*unit).is_some());
        // MPICH's mpirun copies the batch script's variables to other nodes, where numbers may still fit.
        let may_travel = self.request.site_default && self.step.kind == StepKind::Launcher;
        if !slurm_names && (!self.request.uuid || may_travel) {
            return Ok(None);
        }
        if slurm_names && !self.node.constrained {
            let names =
                devices.iter().map(|(number, unit)| slurm_name(*unit).map_or(number.to_string(), str::to_owned));
            return Ok(Some(names.collect::<List<_>>().to_string()));
        }
        let uuids: Option<List<&str>> = devices.iter().map(|(_, unit)| self.uuid(*unit)).collect();
        let obstacle = match uuids {
            _ if !self.node.constrained => "without ConstrainDevices only Slurm's numbers keep jobs apart",
            _ if vendor == Vendor::Intel => "Level Zero selects by number alone",
            Some(uuids) => return Ok(Some(uuids.to_string())),
            None if slurm_names => {
                return Err(Error::new(
                    "the task mixes GPUs named by UUID with one that has none; ask for one type of GPU",
                ));
            }
            None => "the driver does not give each GPU a UUID of its own",
        };
        warnings.push(format!("GPUs are named by number, since {obstacle}; drop the word uuid"));
        Ok(None)
    }
}
