//! One task's GPUs and the environment that gives them to it.

use crate::choice::Choice;
use crate::naming::Naming;
use crate::record::Record;
use crate::selection::{Selection, select};
use crate::vendor::runtime_devices;
use crate::{Change, Error, Gpu, GresIndex, GresSet, List, Mode, Ordinal, Plan, Selector, StepKind, Task, Vendor};
use crate::{containers, undo};

/// What tells a task its own GPU and card. Slurm sets none of these.
const OF_ONE_TASK: [&str; 5] = ["GPU_REMAP_DEVICE", "LOCAL_RANK", "UCX_NET_DEVICES", "MV2_IBA_HCA", "MVP_IBA_HCA"];

/// What one task gets.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mapping<'a> {
    ordinals: Vec<Ordinal>,
    pub(crate) gpus: Vec<(GresIndex, Option<&'a Gpu>)>,
    own: Option<usize>,
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<String>,
    /// A warning that `strict` lets pass, since the GPUs are right.
    pub(crate) remark: Option<String>,
}

impl<'a> Mapping<'a> {
    /// The runtime's numbers for the devices that the task sees, in the order that it sees them.
    pub fn ordinals(&self) -> List<Ordinal> {
        self.ordinals.iter().copied().collect()
    }

    /// The GRES indices of the GPUs that it sees, in the order that it sees them.
    pub fn indices(&self) -> List<GresIndex> {
        self.gpus.iter().map(|(index, _)| *index).collect()
    }

    /// The GPUs that it sees, where the hardware behind an index is known.
    #[doc(hidden)]
    pub fn gpus(&self) -> &[(GresIndex, Option<&'a Gpu>)] {
        &self.gpus
    }

    /// The position of its own GPU among those that it sees. A launcher has none.
    pub fn own(&self) -> Option<usize> {
        self.own
    }

    /// What to change in its environment. Apply all or none.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// What the request asked for and the mapping does not give, each with a remedy.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.warnings.iter().chain(&self.remark).map(String::as_str)
    }
}

impl<'a> Plan<'a> {
    /// Maps one task. An error means that the facts do not settle its mapping.
    pub fn map(&self, task: &Task) -> Result<Mapping<'a>, Error> {
        if task.rank >= self.step.tasks {
            return Err(Error::new(format!("a step of {} tasks has no local rank {}", self.step.tasks, task.rank)));
        }
        let mut mapping = Mapping::default();
        if self.request.mode == Mode::Off {
            return Ok(mapping);
        }
        let inherited = &task.env;
        let task = &Task { env: inherited.with(&undo::after_launch(inherited)), ..task.clone() };
        let decisive: Vec<Selector> = match self.vendor {
            Some(vendor) => {
                let choice = self.choose(task, &mut mapping.warnings)?;
                let naming = self.name(vendor, task, &choice, &mut mapping.warnings)?;
                let selection = select(self, &task.env, &naming, choice.placed.is_some())?;
                let decisive = selection.decisive;
                self.describe(task, &choice, &naming, selection, &mut mapping);
                decisive.into_iter().collect()
            }
            None => self.hide_all(task, &mut mapping.changes),
        };
        if !self.request.site_default || self.step.lifted {
            let mapped = task.env.with(&mapping.changes);
            let names = mapping.changes.iter().map(|change| change.name.as_str());
            let mut copies = containers::copy_settings(&mapped, names.filter(|name| OF_ONE_TASK.contains(name)));
            copies.extend(decisive.into_iter().flat_map(|selector| containers::copy_selection(&mapped, selector)));
            mapping.changes.extend(copies);
        }
        mapping.changes = undo::noted(inherited, mapping.changes);
        Ok(mapping)
    }

    /// A step without GPUs may still be able to open some. A site's default leaves that alone,
    /// since jobs may have relied on it. Returns the variables that a container needs too.
    fn hide_all(&self, task: &Task, changes: &mut Vec<Change>) -> Vec<Selector> {
        let mut decisive = Vec::new();
        for vendor in [Vendor::Nvidia, Vendor::Amd, Vendor::Intel] {
            let managed =
                self.node.gres.iter().any(|gres| self.node.gpu_of(gres).is_some_and(|gpu| gpu.vendor == vendor));
            let present = runtime_devices(self.node, vendor, &task.open, &task.env).len();
            if managed && present > 0 && !self.request.site_default {
                changes.push(Change::set(vendor.selector().name(), vendor.nothing(present)));
                decisive.extend((self.step.kind != StepKind::Launcher).then_some(vendor.selector()));
            }
        }
        decisive
    }

    fn describe(&self, task: &Task, choice: &Choice, naming: &Naming, selection: Selection, mapping: &mut Mapping<'a>) {
        let (devices, mut changes) = (&naming.devices, selection.changes);
        let mut seen: Vec<usize> = devices.iter().map(|(_, unit)| *unit).collect();
        seen.dedup();
        // Where all tasks see the whole step, programs pick by local rank.
        let shares_list = seen.len() == self.units.len() && self.step.unseen == 0;
        let own = choice.placed.unwrap_or(seen[if shares_list { task.rank % seen.len() } else { 0 }]);
        mapping.ordinals = devices.iter().map(|(ordinal, _)| *ordinal).collect();
        mapping.gpus = seen.iter().map(|unit| (self.units[*unit].index, self.units[*unit].gpu)).collect();

        if self.step.kind != StepKind::Standalone {
            changes.push(Change::set("SLURM_STEP_GPUS", mapping.indices().iter().copied().collect::<GresSet>()));
        }
        if selection.is_certain {
            let pci: Option<List<_>> = mapping.gpus.iter().map(|(_, gpu)| gpu.map(|gpu| gpu.pci)).collect();
            let uuids: Option<List<_>> = seen.iter().map(|unit| self.uuid(*unit)).collect();
            changes.extend(pci.map(|list| Change::set("GPU_REMAP_PCI_IDS", list)));
            changes.extend(uuids.map(|list| Change::set("GPU_REMAP_UUIDS", list)));
        }
        // What a launcher exports, all its workers would inherit.
        if self.step.kind != StepKind::Launcher {
            mapping.own = devices.iter().position(|(_, unit)| *unit == own);
            let position = mapping.own.map(|position| position.to_string());
            changes.extend(self.request.mode.places().then(|| Change::new("GPU_REMAP_DEVICE", position.clone())));
            changes.extend(self.request.local_rank.then(|| Change::new("LOCAL_RANK", position)));
            if self.request.nic {
                match self.network(task, &seen, own, choice.placed.is_some()) {
                    Ok(network) => changes.extend(network),
                    Err(remark) => mapping.remark = Some(remark.to_string()),
                }
            }
        }
        let indices = |units: &[usize]| units.iter().map(|unit| self.units[*unit].index).collect();
        let record =
            Record::new(&task.env, self.request, self.step.gpus.clone(), indices(&choice.given), indices(&seen));
        changes.push(Change::set(Record::VARIABLE, record));
        mapping.changes = changes;
    }
}
