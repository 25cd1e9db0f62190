//! A Slurm task whose script has chosen some of its GPUs, as for one run of a sweep.

use super::Process;
use super::inferred::Inferred;
use super::node_view::NodeView;
use crate::mapping::is_ours;
use crate::slurm::Binding;
use crate::text::printable;
use crate::{Environment, Error, ErrorKind, GresIndex, List, Request, Selector};

/// What `repair` gives a Slurm task.
struct WholeTask {
    gpus: List<GresIndex>,
    /// The number of devices that its runtime lists.
    devices: usize,
    env: Environment,
}

impl Process {
    /// The GPU variables that a script has changed.
    pub(super) fn scripts_selectors(&self, here: &NodeView) -> Vec<Selector> {
        let mut changed = self.changed_selectors(here);
        changed.retain(|selector| self.slurm.is_some() && !is_ours(&self.env, selector.name()));
        changed
    }

    /// The mapping that `repair` gives the Slurm task, whatever its script has chosen since.
    fn whole(&self, here: &NodeView, inferred: &Inferred) -> Option<WholeTask> {
        let mut inferred = inferred.clone();
        if let Some(record) = &self.record {
            inferred.overrides.bound_gpus = Some(record.seen.to_vec());
        }
        let mapping = inferred.map(&here.node, Request::default()).ok()?;
        Some(WholeTask {
            gpus: mapping.indices(),
            devices: mapping.ordinals().len(),
            env: self.env.with(mapping.changes()),
        })
    }

    /// The GPUs that `env` selects. `None` if it selects any GPU outside `step_gpus`.
    fn selected_among(
        &self,
        step_gpus: &[GresIndex],
        here: &NodeView,
        env: &Environment,
    ) -> Option<Vec<GresIndex>> {
        let view = here.view(env);
        if !view.missing.is_empty() {
            return None;
        }
        let is_held = |gpus: &Vec<GresIndex>| gpus.iter().all(|index| step_gpus.contains(index));
        // Without ConstrainDevices, Slurm's numbers may name other devices than it means.
        let by_device = view.indices(&here.node).filter(is_held);
        by_device.or_else(|| self.visible(here).filter(is_held))
    }

    /// The GPUs that a script has chosen, if it has narrowed or reordered the task's list. `None` for a worker, because
    /// its list is the launcher's and must still be distributed.
    pub(super) fn narrowed(&self, here: &NodeView, inferred: &Inferred) -> Option<Vec<GresIndex>> {
        if self.slurm.is_none() || self.worker.is_some() {
            return None;
        }
        let was_narrowed = self
            .record
            .as_ref()
            .is_some_and(|record| record.bound.len() < record.shared_gpus.len());
        if was_narrowed && Binding::of_task(&inferred.task.env) == Binding::None {
            // An earlier `exec` in this task recorded the script's choice.
            return self.visible(here);
        }
        if self.scripts_selectors(here).is_empty() {
            return None;
        }
        let whole = self.whole(here, inferred)?;
        let chosen = self.selected_among(&whole.gpus, here, &self.env)?;
        let has_all_devices = here.view(&self.env).devices.len() >= whole.devices;
        (!has_all_devices || chosen != *whole.gpus).then_some(chosen)
    }

    /// Fails if a script has named a GPU that the task does not have. We cannot know which GPU the script meant.
    pub(super) fn verify_lists(&self, here: &NodeView) -> Result<(), Error> {
        let changed = self.scripts_selectors(here);
        // On the other nodes of MPICH's mpirun, the lists are the first node's.
        if changed.is_empty() || !self.restored.is_empty() {
            return Ok(());
        }
        let inferred = self.as_lone_or_slurm_task(here)?;
        let Some(whole) = self.whole(here, &inferred) else {
            return Ok(());
        };
        // Slurm's own variables may be wrong, so apply the script's values on top of the repaired ones.
        let repaired = &whole.env;
        let mut tried = repaired.clone();
        if changed.contains(&Selector::Rocr) {
            // A script that writes ROCr's list may have removed the lists that HIP would apply on top of it.
            let removed = Selector::ALL
                .iter()
                .map(|selector| selector.name())
                .filter(|name| self.env.get(name).is_none());
            removed.for_each(|name| tried.set(name, None));
        }
        let mut lists = Vec::new();
        for name in changed.iter().map(|selector| selector.name()) {
            tried.set(name, self.env.get(name));
            lists.push(format!(
                "{name}={}",
                printable(self.env.get(name).unwrap_or(""))
            ));
        }
        let step_gpus = match &self.record {
            Some(record) if self.worker.is_none() => record.shared_gpus.to_vec(),
            _ => whole.gpus.to_vec(),
        };
        if self.selected_among(&step_gpus, here, &tried).is_some() {
            return Ok(());
        }
        let remedy = match repaired.get(changed[0].name()) {
            Some(list) if !list.is_empty() => format!(
                "choose among {}, or leave the variable alone",
                printable(list)
            ),
            _ => "leave the variable alone".to_owned(),
        };
        let message = format!(
            "{} names a GPU that is not the task's, which has the job's GPUs '{}'",
            lists.join(" with "),
            whole.gpus
        );
        Err(Error::new(ErrorKind::ForeignGpu, message).with_remedy(remedy))
    }
}
