//! What a task's runtime calls the GPUs that were chosen for it.

use crate::choice::Choice;
use crate::numbers::List;
use crate::slurm_names::is_slurms;
use crate::sort::sort_by_key;
use crate::vendor::runtime_devices;
use crate::{Change, Environment, Error, Gpu, Mode, Ordinal, Plan, Selector, StepKind, Task, Vendor};

pub(crate) struct Naming {
    /// The devices that the task sees, in order: the runtime's number, and a place in `Plan::units`.
    pub devices: Vec<(Ordinal, usize)>,
    /// Whether the runtime is sure to list just those, in that order.
    pub in_order: bool,
    /// The variable without which the task would get other GPUs, or another order.
    pub decisive: Option<Selector>,
    pub changes: Vec<Change>,
}

impl Plan<'_> {
    pub(crate) fn name(
        &self,
        vendor: Vendor,
        task: &Task,
        choice: &Choice,
        warnings: &mut Vec<String>,
    ) -> Result<Naming, Error> {
        let (node, env, by_default) = (self.node, &task.env, self.request.site_default);
        let present = runtime_devices(node, vendor, &task.open, env);
        let devices = self.ordered_devices(vendor, &present, choice, warnings);
        let uuids = self.uuids_to_select_by(vendor, &devices, warnings)?;
        let sees_all = self.sees_all(task, &present, &devices);
        let selector = self.selecting_variable(vendor, env, choice, !sees_all, uuids.is_some());

        // CUDA puts the fastest model first. Fixing the order changes what cuda:0 is, also for a script
        // that narrows the list, so with two models it is done only where the mapping depends on it.
        let mut order_is_known = vendor.order_is_known(&present, env.get("CUDA_DEVICE_ORDER"));
        let is_exact = choice.placed.is_some() || !sees_all;
        let lacks_order = !order_is_known && node.constrained && uuids.is_none() && selector.is_some();
        let slurm_named = env.get("CUDA_VISIBLE_DEVICES").map(|list| list.split(',').count());
        if lacks_order && !sees_all && by_default && choice.placed.is_none() && slurm_named == Some(devices.len()) {
            // Slurm lost no GPU, and its numbers may well be right in CUDA's own order.
            return Ok(Naming { devices, in_order: false, decisive: None, changes: Vec::new() });
        }
        let can_set_order = vendor == Vendor::Nvidia
            && node.constrained
            && selector.is_some()
            && env.get("CUDA_DEVICE_ORDER").is_none();
        if lacks_order && is_exact && !can_set_order {
            return Err(Error::new(
                "CUDA_DEVICE_ORDER is not PCI_BUS_ID and the GPUs differ in model, so their ordinals are unknown; \
                 unset it, or add the word uuid",
            ));
        }
        let wants_order =
            if lacks_order { is_exact || (self.request.nic && !by_default) } else { order_is_known && !by_default };

        let ordinals: List<Ordinal> = devices.iter().map(|(ordinal, _)| *ordinal).collect();
        let names = uuids.clone().unwrap_or_else(|| ordinals.to_string());
        let mut changes = Vec::new();
        for &other in Selector::ALL {
            if Some(other) == selector {
                changes.push(Change::set(other.name(), &names));
            } else if other != vendor.selector() && self.may_rewrite(other, env) {
                changes.extend(vendor.beside(other, selector, node, &ordinals));
            }
        }
        let one_model = vendor.order_is_known(&present, None);
        if can_set_order && wants_order {
            changes.push(Change::set("CUDA_DEVICE_ORDER", "PCI_BUS_ID"));
            order_is_known = true;
        }
        let in_order =
            (uuids.is_some() || order_is_known) && (selector.is_some() || sees_all) && !self.keeps_users_selection(env);
        let is_decisive = !sees_all || (choice.placed.is_some() && !one_model);
        Ok(Naming { devices, in_order, decisive: selector.filter(|_| is_decisive), changes })
    }

    /// Whether the variable is in use and ours to change. A site's default changes only Slurm's own.
    fn may_rewrite(&self, selector: Selector, env: &Environment) -> bool {
        if self.request.site_default {
            is_slurms(selector, self.node, self.step, env)
        } else {
            self.node.selectors.contains(&selector) || env.get(selector.name()).is_some()
        }
    }

    /// Whether the user chose GPUs in a variable that Slurm leaves alone, and that we therefore must.
    pub(crate) fn keeps_users_selection(&self, env: &Environment) -> bool {
        let variables = self.vendor.map_or(&[][..], Vendor::variables);
        variables.iter().any(|&selector| env.get(selector.name()).is_some() && !self.may_rewrite(selector, env))
    }

    /// The variable to name the task's GPUs in. One that is not in use is added only where the task
    /// would be wrong without it, and by a site's default only for a placement.
    fn selecting_variable(
        &self,
        vendor: Vendor,
        env: &Environment,
        choice: &Choice,
        hides_some: bool,
        by_uuid: bool,
    ) -> Option<Selector> {
        let own = vendor.selector();
        if self.may_rewrite(own, env) {
            return Some(own);
        }
        // ROCm's own variable would outrank CUDA's, which HIP reads too.
        if vendor == Vendor::Amd && !by_uuid && is_slurms(Selector::Cuda, self.node, self.step, env) {
            return Some(Selector::Cuda);
        }
        let may_add = !self.request.site_default || choice.placed.is_some();
        (may_add && (hides_some || by_uuid)).then_some(own)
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
