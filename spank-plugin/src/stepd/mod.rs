//! In `slurmstepd` and the tasks that it forks. This file has what every step does, on either path.

pub(crate) mod default;
pub(crate) mod flag;
mod job_env;
mod log;
mod this_stepd;

use std::sync::OnceLock;

use gres_mapper::Host;
use gres_mapper::mapping::{Record, UNDO_NOTES, after_launch};
use gres_mapper::slurm::{Forwarded, StepFacts};
use slurm_spank::SpankHandle;

use crate::config::Config;
use crate::ffi::headers;

static LAUNCH: OnceLock<Forwarded> = OnceLock::new();

/// In `init`, before Slurm removes the variables with this prefix. Slurm misses one that follows another, so we remove ours.
pub(crate) fn keep_launch(spank: &SpankHandle) {
    let text = spank.getenv(Forwarded::VARIABLE).ok().flatten();
    let _ = spank.unsetenv(Forwarded::VARIABLE);
    if let Some(launch) = text.as_deref().and_then(Forwarded::parse) {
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
    let _ = spank.unsetenv(Forwarded::EXPECTED);
}

/// What Slurm and `srun` say of the step. In `user_init`, the GPU variables are still the step's, and right.
fn facts(spank: &SpankHandle, config: &Config) -> StepFacts {
    let id = spank.job_stepid().unwrap_or_default();
    StepFacts {
        is_job: [headers::SLURM_BATCH_SCRIPT, headers::SLURM_INTERACTIVE_STEP].contains(&id),
        tasks: spank.job_local_task_count().unwrap_or_default() as usize,
        host: Host {
            slurm: spank
                .slurm_version()
                .ok()
                .and_then(|text| text.parse().ok()),
            is_unchecked: config.public_only,
            ..Host::default()
        },
        launch: LAUNCH.get().cloned(),
        env: job_env::read(spank),
        ..StepFacts::default()
    }
}
