//! Which GPUs a process should have, for `show` and `doctor` to compare with those that it has.

use std::collections::BTreeMap;

use super::Process;
use super::node_view::NodeView;
use crate::placement::{Nearness, Remedies};
use crate::runtime::Device;
use crate::slurm::{Binding, not_in_container};
use crate::{Error, Gpu, GresIndex, GresSet, Request, Selector, Step, StepKind, Vendor};

/// A GPU that Slurm allocated to the task.
pub struct ExpectedGpu<'a> {
    /// Unknown without Slurm's files.
    pub index: Option<GresIndex>,
    /// The device behind that index.
    pub device: Device<'a>,
    /// Whether Slurm's number for it selects another GPU, which no mapping may correct.
    pub is_misnumbered: bool,
}

impl Process {
    /// The GPUs that the process should see: those of its mapping, or else those of `repair`. `None` outside a job, and
    /// in a container that hides too much.
    pub fn expected<'a>(&self, here: &'a NodeView) -> Result<Option<Vec<ExpectedGpu<'a>>>, Error> {
        if self.slurm.is_none() {
            return Ok(None);
        }
        if !here.has_slurm_files {
            return self.expected_without_files(here);
        }
        let mut inferred = self.as_task(here)?;
        let chosen = self
            .narrowed(here, &inferred)
            .filter(|chosen| !chosen.is_empty());
        if let Some(record) = self.own_record() {
            inferred.overrides.bound_gpus = Some(record.seen.to_vec());
        }
        // A node's only task may choose any of its GPUs. The choices of several tasks are judged together, by the
        // caller.
        if chosen.is_some() && inferred.step.keeps_all_gpus() {
            inferred.overrides.bound_gpus = chosen;
        }
        let node = &here.node;
        let mapping = inferred.map(node, Request::default())?;
        let mut expected = Vec::new();
        for allocated in &mapping.gpus {
            let gres = &node.gres[allocated.index.0 as usize];
            // Where the runtime's order is not known, neither is what a number selects.
            let gpu = allocated.gpu.and(node.gpu_of(gres));
            expected.push(ExpectedGpu {
                index: Some(allocated.index),
                device: Device::of(gpu, gres),
                is_misnumbered: gpu != allocated.gpu,
            });
        }
        Ok(Some(expected))
    }

    /// Without `slurm.conf`, use the GPUs that a mapping recorded. Otherwise use the accessible GPUs, unless there are
    /// more than the step has.
    fn expected_without_files<'a>(
        &self,
        here: &'a NodeView,
    ) -> Result<Option<Vec<ExpectedGpu<'a>>>, Error> {
        let count = self.gpu_count();
        let is_open =
            |gpu: &&Gpu| Some(gpu.vendor) == here.vendor() && here.open.contains(&gpu.file());
        let open: Vec<&Gpu> = here.node.gpus.iter().filter(is_open).collect();
        if let (Some(file), 1..) = (here.absent, count) {
            return Err(not_in_container(file, false, &self.env));
        }
        let expected = |index, gpu| ExpectedGpu {
            index,
            device: Device {
                gpu: Some(gpu),
                instance: None,
            },
            is_misnumbered: false,
        };
        if here.node.gres.iter().any(|gres| gres.is_instance()) {
            return Ok(None);
        }
        if let Some(record) = self.own_record() {
            let addresses = self.env.get("GPU_REMAP_PCI_IDS").unwrap_or("").split(',');
            let named = addresses.zip(record.seen.iter()).map(|(address, index)| {
                let fitting: Vec<&Gpu> = open
                    .iter()
                    .copied()
                    .filter(|gpu| address.parse() == Ok(gpu.pci))
                    .collect();
                // The partitions of a GPU have one address.
                (fitting.len() == 1).then(|| expected(Some(*index), fitting[0]))
            });
            return Ok(named.collect());
        }
        let is_confined = open.len() < count;
        let has_whole_step =
            open.len() == count && (count == 1 || Binding::of_task(&self.env) == Binding::None);
        if self.worker.is_some() || !(is_confined || has_whole_step) {
            return Ok(None);
        }
        Ok(Some(
            open.into_iter().map(|gpu| expected(None, gpu)).collect(),
        ))
    }

    /// The GPU variables whose values come neither from Slurm nor from a mapping.
    pub fn changed_selectors(&self, here: &NodeView) -> Vec<Selector> {
        let Some(vendor) = here.vendor() else {
            return Vec::new();
        };
        let count = self.gpu_count();
        let listed_by_slurm = self
            .slurm
            .as_ref()
            .and_then(|task| task.slurm_list(&self.env));
        let open = here.open_count();
        let is_confined = here.node.constrained && (1..count).contains(&open);
        // Under ConstrainDevices, Slurm lists indices only for a bound task that shares its step's GPUs.
        let may_be_indices = !here.node.constrained
            || (Binding::of_task(&self.env) != Binding::None && !is_confined);
        let could_be_slurms = |list: &str| {
            let entries: Vec<&str> = list.split(',').collect();
            if listed_by_slurm
                .is_none_or(|listed_by_slurm| listed_by_slurm.split(',').count() != entries.len())
            {
                return false;
            }
            let numbers: Result<Vec<usize>, _> =
                entries.iter().map(|entry| entry.parse()).collect();
            match numbers {
                Err(_) => !list.is_empty(),
                Ok(_) if Some(list) == listed_by_slurm && may_be_indices => true,
                Ok(numbers) if is_confined => numbers.into_iter().eq(0..entries.len()),
                Ok(numbers) => {
                    here.node.constrained
                        && numbers.is_sorted()
                        && numbers.iter().all(|at| *at < count)
                }
            }
        };
        let is_changed = |selector: &Selector| {
            let list = self.env.get(selector.name());
            list.is_some_and(|list| {
                self.record.is_some() || *selector == Selector::Hip || !could_be_slurms(list)
            })
        };
        vendor
            .variables()
            .iter()
            .copied()
            .filter(is_changed)
            .collect()
    }

    /// The variable, if any, that a script has filled with Slurm's node-wide indices.
    pub fn copy_of_indices(&self, here: &NodeView) -> Option<Selector> {
        let listed_by_slurm = self.slurm.as_ref()?.slurm_list(&self.env)?;
        let mut changed = self.changed_selectors(here).into_iter();
        let copy = changed.find(|selector| self.env.get(selector.name()) == Some(listed_by_slurm));
        let is_amiss = here.node.constrained && !here.view(&self.env).missing.is_empty();
        copy.filter(|_| is_amiss)
    }

    /// Whether `HIP_VISIBLE_DEVICES` is a copy of `ROCR_VISIBLE_DEVICES`. HIP then applies the list twice.
    pub fn has_copy_of_rocr(&self, here: &NodeView) -> bool {
        let Some(list) = self.env.get(Selector::Rocr.name()) else {
            return false;
        };
        let is_harmless = (0..)
            .zip(list.split(','))
            .all(|(at, entry)| entry.parse() == Ok(at));
        let is_copy = self.env.get(Selector::Hip.name()) == Some(list);
        here.vendor() == Some(Vendor::Amd) && is_copy && !is_harmless && !list.is_empty()
    }

    /// The GPUs that the program is expected to use, and how near them the process runs.
    pub fn own_gpus<'a>(&'a self, here: &'a NodeView) -> (Vec<&'a Gpu>, Option<Nearness>) {
        let (step, shared) = match self.as_task(here) {
            Ok(mut inferred) => {
                let shared = inferred.gpu_count();
                // Slurm has confined a lone task to part of its step's GPUs. `cpus` would not move it.
                if inferred.step.tasks == 1 && shared > inferred.step.gpus.len() {
                    inferred.step.kind = StepKind::Launcher;
                }
                (inferred.step, shared)
            }
            Err(_) => (
                Step::new(GresSet::default(), self.local_size()),
                self.gpu_count(),
            ),
        };
        let gpus = here
            .view(&self.env)
            .own_gpus(&self.env, self.local_rank(), step.tasks, shared);
        let request = self.own_record().map(|record| record.request);
        let nearness = Remedies::new(&here.node, &step, request.unwrap_or_default())
            .nearness(&here.cpus.own, &gpus);
        (gpus, nearness)
    }
}

/// Whether the tasks have divided `count` GPUs fairly: every task has a GPU, and no GPU has more tasks than necessary.
/// `seen` has the GPUs that each task sees, and may lack some of the node's `tasks`.
pub fn are_distributed<T: Ord>(seen: &[Vec<T>], tasks: usize, count: usize) -> bool {
    let mut tasks_on: BTreeMap<&T, usize> = BTreeMap::new();
    for gpu in seen.iter().flatten() {
        *tasks_on.entry(gpu).or_default() += 1;
    }
    let most = tasks.div_ceil(count.max(1));
    let leaves_one_idle = most > 1 && tasks_on.len() + tasks.saturating_sub(seen.len()) < count;
    seen.iter().all(|gpus| !gpus.is_empty())
        && tasks_on.values().all(|tasks| *tasks <= most)
        && !leaves_one_idle
}
