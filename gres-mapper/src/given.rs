//! Which GPUs Slurm meant for a task that it bound, but did not confine.

use crate::binding::Binding;
use crate::{Error, GresIndex, GresSet, Plan, SlurmVersion, StepKind, Task};

/// From this release, tasks under `allow-task-sharing` are told positions in the step, not indices.
const SHARING_BY_POSITION: SlurmVersion = SlurmVersion::new(24, 5, 2);

impl Plan<'_> {
    fn units_of(&self, indices: &[GresIndex]) -> Option<Vec<usize>> {
        let units = indices.iter().map(|index| self.units.iter().position(|unit| unit.index == *index));
        units.collect::<Option<Vec<_>>>().filter(|units| !units.is_empty())
    }

    /// What Slurm meant for a task that can open all the step's GPUs.
    pub(crate) fn given(&self, task: &Task, binding: Binding) -> Result<Vec<usize>, Error> {
        let unsettled = |cause: &str| {
            Error::new(format!(
                "cannot tell which GPUs Slurm bound to the task, since {cause}; use --gpu-bind=none with per-task"
            ))
        };
        if let Some(given) = &task.given {
            return self.units_of(given).ok_or_else(|| unsettled("an earlier mapping replaced Slurm's variables"));
        }
        let step = &self.step.gpus;
        let told: Option<GresSet> = task.env.get("SLURM_STEP_GPUS").and_then(|list| list.parse().ok());
        let whole = step.len() == 1 || told.as_ref().is_some_and(|told| told.len() == step.len());
        if binding == Binding::None || self.step.kind != StepKind::Tasks || whole {
            return Ok(self.units_where(|_| true));
        }
        let told = told.ok_or_else(|| unsettled("SLURM_STEP_GPUS does not list them"))?;
        // A bound task that can open the whole of a constrained step is sharing, whatever we were told.
        let sharing = if self.node.constrained { Some(true) } else { self.step.sharing };
        let by_uuid = self.node.gres.iter().any(|gres| gres.uuid.is_some() || gres.is_instance());
        let positions_are_indices = step.last().is_some_and(|last| last.0 as usize + 1 == step.len());
        let by_position = match (sharing, self.step.slurm.map(|slurm| slurm >= SHARING_BY_POSITION)) {
            _ if by_uuid || positions_are_indices => false,
            (Some(false), _) | (_, Some(false)) => false,
            (Some(true), Some(true)) => true,
            (None, _) => return Err(unsettled("it is not known whether allow-task-sharing is on")),
            (_, None) => return Err(unsettled("Slurm's version is not known")),
        };
        let at = |position: &GresIndex| step.get(position.0 as usize).copied();
        let indices = if by_position { told.iter().map(at).collect() } else { Some(told.to_vec()) };
        let units = indices.and_then(|indices| self.units_of(&indices));
        let units = units.ok_or_else(|| unsettled(&format!("it names {told} in a step that holds {step}")))?;
        Ok(if by_position && binding == Binding::Closest {
            self.truly_closest(task.rank).unwrap_or(units)
        } else {
            units
        })
    }

    /// Under sharing, Slurm looks up the cores of positions as if they were indices.
    fn truly_closest(&self, rank: usize) -> Option<Vec<usize>> {
        let cpus = self.step.cpus.get(rank)?;
        let near = self.units_where(|unit| self.units[unit].gpu.is_some_and(|gpu| gpu.locality.cpus.overlap(cpus) > 0));
        Some(near).filter(|near| !near.is_empty())
    }
}
