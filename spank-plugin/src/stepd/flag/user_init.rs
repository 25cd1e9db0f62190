//! Once for the step, with the user's effective ID, while the GPU variables are still the step's, and right.
//! Under cgroup v1 this runs behind the step's device filter, and under v2 behind the job's.

use gres_mapper::Request;
use gres_mapper::mapping::LocalStep;
use gres_mapper::slurm::{Forwarded, StepFacts};
use node_probe::Probe;
use slurm_spank::SpankHandle;

use super::{internal_error, local_step};
use crate::config::Config;
use crate::stepd::{self, this_stepd::ThisStepd};

fn facts(spank: &SpankHandle, config: &Config, request: Request) -> StepFacts {
    let mut facts = stepd::facts(spank, config);
    facts.host.driver = Probe::default().driver();
    if request.torch {
        facts.first_by_name = slurm_conf::first_by_name(&facts.env);
    }
    facts
}

/// Remembers the step, reads the node and lifts the binding.
pub(crate) fn begin(spank: &SpankHandle, config: &Config, request: Request) {
    let facts = facts(spank, config, request);
    clear_for_tasks(spank);
    let stepd = ThisStepd::new(spank, config);
    let step = LocalStep::begin(request, &facts, &stepd);
    // The step is stored first, so that the tasks know of the lift even after a panic.
    local_step().insert(step).lift_binding(&stepd);
}

/// After a panic in this hook: remembers only the step, unless it is stored already.
pub(crate) fn give_up(spank: &SpankHandle, config: &Config, request: Request) {
    if local_step().is_some() {
        return;
    }
    let facts = facts(spank, config, request);
    clear_for_tasks(spank);
    *local_step() = Some(LocalStep::unread(request, &facts, internal_error()));
}

fn clear_for_tasks(spank: &SpankHandle) {
    let _ = spank.unsetenv(Forwarded::FIRST_NODE);
    // Slurm writes this for a bound task, but never clears an outer step's.
    let _ = spank.unsetenv("SLURMD_TRES_BIND");
}
