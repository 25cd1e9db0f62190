//! The default's path, which every job takes under `default=repair` or `default=audit`. It prints nothing to the user.
//! `gres_mapper::default` decides.

use std::sync::OnceLock;

use gres_mapper::Task;
use gres_mapper::default::{DefaultStep, TASK_VARIABLES};
use gres_mapper::mapping::HintCounter;
use gres_mapper::slurm::log::Entry;
use node_probe::{Probe, affinity};
use slurm_spank::SpankHandle;

use super::this_stepd::ThisStepd;
use super::{facts, job_env, log};
use crate::config::Config;

/// What `user_init` has begun. The tasks inherit both through `fork`.
static STEP: OnceLock<DefaultStep> = OnceLock::new();
static HINTS: OnceLock<HintCounter> = OnceLock::new();

/// In `user_init`, under `default=repair`.
pub(crate) fn begin(spank: &SpankHandle, config: &Config) {
    if let Some(step) =
        DefaultStep::begin(&facts(spank, config), false, &ThisStepd::new(spank, config))
    {
        let _ = STEP.set(step);
    }
}

/// In `user_init`, under an audit. Only its hint reads the node.
pub(crate) fn begin_audit(spank: &SpankHandle, config: &Config) {
    let (facts, stepd) = (facts(spank, config), ThisStepd::new(spank, config));
    let Some(step) = DefaultStep::begin(&facts, true, &stepd) else {
        return;
    };
    let step = STEP.get_or_init(|| step);
    match HintCounter::begin(&facts, &stepd) {
        Ok(Some(hints)) => drop(HINTS.set(hints)),
        Ok(None) => {}
        Err(error) => log::write(spank, step.gpus(), &[Entry::Unmapped(error)]),
    }
}

/// In `task_init`, after Slurm has written the task's GPU variables.
pub(crate) fn start_task(spank: &SpankHandle, config: &Config) {
    let (Some(step), Ok(rank)) = (STEP.get(), spank.task_id()) else {
        return;
    };
    let rank = rank as usize;
    let env = job_env::read_only(spank, &TASK_VARIABLES);
    let mut entries = step.start_task(rank, &env, &ThisStepd::new(spank, config), |changes| {
        job_env::apply(spank, &env, changes)
    });
    if let Some(hints) = HINTS.get() {
        let mut task = Task::new(rank, Probe::default().open_files(&hints.node), env);
        task.cpus = affinity::of(0).unwrap_or_default();
        entries.extend(hints.start_task(&task));
    }
    log::write(spank, step.gpus(), &entries);
}

/// In `exit`: writes the lines that are still missing because a task died before `task_init`.
pub(crate) fn end(spank: &SpankHandle) {
    if let Some(step) = STEP.get() {
        let entries = [step.report(), HINTS.get().and_then(HintCounter::report)];
        log::write(
            spank,
            step.gpus(),
            &Vec::from_iter(entries.into_iter().flatten()),
        );
    }
}
