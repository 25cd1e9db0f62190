//! Once for the step, with the user's effective ID, while the GPU variables are still the step's, and right.
//! Under cgroup v1 this runs behind the step's device filter, and under v2 behind the job's.

use gres_mapper::Request;
use gres_mapper::mapping::LocalStep;
use gres_mapper::slurm::{Launch, Said};
use node_probe::Probe;
use slurm_spank::SpankHandle;

use super::{internal_error, local_step};
use crate::config::Config;
use crate::stepd::{self, facts::Facts};

fn said(spank: &SpankHandle, config: &Config, words: Request) -> Said {
    let mut said = stepd::said(spank, config);
    said.driver = Probe::default().driver();
    if words.torch {
        said.first_by_name = slurm_conf::first_by_name(&said.env);
    }
    said
}

/// Remembers the step, reads the node and lifts the binding.
pub(crate) fn begin(spank: &SpankHandle, config: &Config, words: Request) {
    let said = said(spank, config, words);
    clear_for_tasks(spank);
    let facts = Facts::new(spank, config);
    let step = LocalStep::begin(words, &said, &facts);
    // The step is stored first, so that the tasks know of the lift even after a panic.
    local_step().insert(step).lift_binding(&facts);
}

/// After a panic in this hook: remembers only the step, unless it is stored already.
pub(crate) fn give_up(spank: &SpankHandle, config: &Config, words: Request) {
    if local_step().is_some() {
        return;
    }
    let said = said(spank, config, words);
    clear_for_tasks(spank);
    *local_step() = Some(LocalStep::unread(words, &said, internal_error()));
}

fn clear_for_tasks(spank: &SpankHandle) {
    let _ = spank.unsetenv(Launch::FIRST_NODE);
    // Slurm writes this for a bound task, but never clears an outer step's.
    let _ = spank.unsetenv("SLURMD_TRES_BIND");
}
