//! In `slurmstepd`, once for the step. The tasks inherit the result through `fork`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use gres_mapper::internal::{Launch, Record, UNDO_NOTES, after_launch, gpus_per_task, is_relevant};
use gres_mapper::{Environment, Error, GresSet, Node, Request, Step, StepKind};
use slurm_spank::SpankHandle;

use crate::ffi::{self, headers};
use crate::settings::Settings;
use crate::shared::Shared;

pub(crate) struct Gathered {
    request: Request,
    pub step: Step,
    pub node: Result<Node, Error>,
    pub shared: Shared,
}

static GATHERED: Mutex<Option<Gathered>> = Mutex::new(None);

pub(crate) fn gathered() -> MutexGuard<'static, Option<Gathered>> {
    GATHERED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The variables that the mapper cares for, from the job's environment as it stands.
pub(crate) fn environment(spank: &SpankHandle) -> Environment {
    let entries = spank.job_env_os().unwrap_or_default();
    let pairs = entries.iter().filter_map(|entry| {
        let bytes = entry.as_encoded_bytes();
        let (name, value) = bytes.split_at(bytes.iter().position(|byte| *byte == b'=')?);
        let name = std::str::from_utf8(name).ok().filter(|name| is_relevant(name))?;
        Some((name, String::from_utf8_lossy(&value[1..])))
    });
    pairs.collect()
}

/// For a step that came from a mapped task by a command without the plugin.
pub(crate) fn remove_leftovers(spank: &SpankHandle) {
    if [Record::VARIABLE, UNDO_NOTES].iter().any(|name| matches!(spank.getenv_os(name), Ok(Some(_)))) {
        let env = environment(spank);
        let _ = crate::task::apply(spank, &env, &after_launch(&env));
    }
}

/// Runs in the step's cgroup under v1 and in the job's under v2, while the GPU variables are still the step's, and right.
pub(crate) fn gather(spank: &SpankHandle, settings: &Settings, request: Request) {
    let (Ok(id), Ok(tasks)) = (spank.job_stepid(), spank.job_local_task_count()) else { return };
    let env = environment(spank);
    let launch = Launch::read(&env);
    // In these two, Slurm writes SLURM_JOB_GPUS, and any SLURM_STEP_GPUS is the user's.
    let is_job = [headers::SLURM_BATCH_SCRIPT, headers::SLURM_INTERACTIVE_STEP].contains(&id);
    let gpus = env.get(if is_job { "SLURM_JOB_GPUS" } else { "SLURM_STEP_GPUS" }).unwrap_or("").parse::<GresSet>();

    let mut step = Step::new(gpus.clone().unwrap_or_else(|_| GresSet::from_iter([])), tasks as usize);
    let is_launcher = is_job || launch.is_some_and(|launch| launch.launcher);
    step.kind = if is_launcher { StepKind::Launcher } else { StepKind::Tasks };
    step.gpus_per_task = launch.map_or_else(|| gpus_per_task(&env), |launch| launch.gpus_per_task);
    step.sharing = launch.and_then(|launch| launch.sharing);
    step.lifted = !is_job && launch.is_some_and(|launch| launch.lifted);
    step.slurm = spank.slurm_version().ok().and_then(|version| version.parse().ok());
    step.env = env;
    let node = settings.check_flag().and(gpus).and_then(|gpus| {
        let nothing_to_do = gpus.is_empty() && request.site_default;
        if nothing_to_do { Ok(Node::default()) } else { crate::node::read(settings, request, &step) }
    });

    let Some(shared) = Shared::new(step.tasks.max(step.gpus.len())) else { return };
    // Slurm writes this for a bound task but never clears an outer step's.
    if step.env.get("SLURMD_TRES_BIND").is_some() {
        let _ = spank.unsetenv("SLURMD_TRES_BIND");
    }
    *gathered() = Some(Gathered { request, step, node, shared });
}

/// Runs as root for each task in turn, after its affinity is set and before any task goes on.
pub(crate) fn place(spank: &SpankHandle) {
    let mut gathered = gathered();
    let Some(Gathered { request, step, node: Ok(node), shared }) = gathered.as_mut() else { return };
    if !request.mode.places() || spank.task_id().ok() != Some(step.cpus.len() as i32) {
        return;
    }
    step.cpus.extend(spank.task_pid().ok().and_then(ffi::affinity));
    if step.cpus.len() == step.tasks {
        // A plan that fails here fails again in the tasks, which can say so.
        if let Ok(plan) = gres_mapper::plan(node, step, *request) {
            shared.post(plan.seats());
        }
    }
}
