//! Once for the step, with the user's effective ID, while the GPU variables are still the step's, and right.
//! Under cgroup v1 this runs behind the step's device filter, and under v2 behind the job's.

use std::sync::OnceLock;

use gres_mapper::Request;
use gres_mapper::mapping::{LocalStep, Record, UNDO_NOTES, after_launch};
use gres_mapper::slurm::{Launch, Said};
use node_probe::Probe;
use slurm_spank::SpankHandle;

use super::facts::Facts;
use super::{internal_error, job_env, local_step};
use crate::config::Config;
use crate::ffi::headers;

static LAUNCH: OnceLock<Launch> = OnceLock::new();

/// In `init`, since Slurm then removes the variable.
pub(crate) fn keep_launch(spank: &SpankHandle) {
    let text = spank.getenv(Launch::VARIABLE).ok().flatten();
    if let Some(launch) = text.as_deref().and_then(Launch::parse) {
        let _ = LAUNCH.set(launch);
    }
}

/// For a step that came from a mapped task by a command without the plugin, or from a `srun` with another default.
pub(crate) fn remove_leftovers(spank: &SpankHandle) {
    let is_set = |name: &str| matches!(spank.getenv_os(name), Ok(Some(_)));
    if is_set(Record::VARIABLE) || is_set(UNDO_NOTES) {
        let env = job_env::read(spank);
        let _ = job_env::apply(spank, &env, &after_launch(&env));
    }
    let _ = spank.unsetenv(Launch::EXPECTED);
}

fn said(spank: &SpankHandle, config: &Config, words: Request) -> Said {
    let id = spank.job_stepid().unwrap_or_default();
    let env = job_env::read(spank);
    Said {
        is_job: [headers::SLURM_BATCH_SCRIPT, headers::SLURM_INTERACTIVE_STEP].contains(&id),
        tasks: spank.job_local_task_count().unwrap_or_default() as usize,
        version: spank
            .slurm_version()
            .ok()
            .and_then(|text| text.parse().ok()),
        is_unchecked: config.public_only,
        launch: LAUNCH.get().cloned(),
        driver: Probe::default().driver(),
        first_by_name: words
            .torch
            .then(|| slurm_conf::first_by_name(&env))
            .flatten(),
        env,
    }
}

/// Remembers the step, reads the node and lifts the binding.
pub(crate) fn begin(spank: &SpankHandle, config: &Config, words: Request) {
    let said = said(spank, config, words);
    clear_for_tasks(spank);
    *local_step() = Some(LocalStep::begin(words, &said, &Facts::new(spank, config)));
}

/// After a panic in this hook: remembers only the step.
pub(crate) fn give_up(spank: &SpankHandle, config: &Config, words: Request) {
    let said = said(spank, config, words);
    clear_for_tasks(spank);
    *local_step() = Some(LocalStep::unread(words, &said, internal_error()));
}

fn clear_for_tasks(spank: &SpankHandle) {
    let _ = spank.unsetenv(Launch::FIRST_NODE);
    // Slurm writes this for a bound task, but never clears an outer step's.
    let _ = spank.unsetenv("SLURMD_TRES_BIND");
}
