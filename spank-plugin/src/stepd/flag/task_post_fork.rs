//! As root, for each task in turn, after its affinity and its device filter are set and before any task goes on.

use node_probe::affinity;
use slurm_spank::SpankHandle;

use super::local_step;
use crate::config::Config;
use crate::stepd::this_stepd::ThisStepd;

/// Notes the task's CPUs. After the last task, places them all.
pub(crate) fn place(spank: &SpankHandle, config: &Config) {
    if let (Some(local), Ok(rank)) = (local_step().as_mut(), spank.task_id()) {
        let cpus = || affinity::of(spank.task_pid().ok()?);
        local.add_task(rank as usize, cpus, &ThisStepd::new(spank, config));
    }
}
