//! In each task, as the user, after Slurm has written its GPU variables and before `TaskProlog`.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use gres_mapper::mapping::{Decision, LocalStep, Outcome, hides_mps, keeps_torchrun_local};
use gres_mapper::slurm::step_files;
use gres_mapper::{DeviceFile, Error, Request, Task};
use node_probe::{Probe, affinity, command, env_file, mps};
use slurm_spank::SpankHandle;

use super::{internal_error, local_step};
use crate::config::Config;
use crate::ffi;
use crate::stepd::{job_env, log};

/// Whether this task has its new variables.
static IS_APPLIED: AtomicBool = AtomicBool::new(false);

/// Maps the task, or gives it what it can with a warning, or ends it.
pub(crate) fn run(spank: &SpankHandle, config: &Config, request: Request) {
    let guard = local_step();
    let Some(local) = guard.as_ref() else {
        return without_step(spank, request);
    };
    let task = this_task(spank, request, local);
    for argument in config.site.wrong.iter().map(ToString::to_string) {
        if local.is_first(&task, &argument) {
            say(&argument);
        }
    }
    if let Err(error) = carry_out(spank, request, local, &task, local.start_task(&task)) {
        fall_back(spank, request, local, error);
    }
}

/// After a panic in this hook.
pub(crate) fn give_up(spank: &SpankHandle, request: Request) {
    match local_step().as_ref() {
        // The fallback could give it a GPU that a peer has got from the placement.
        Some(_) if IS_APPLIED.load(SeqCst) => say(&internal_error().to_string()),
        Some(local) => fall_back(spank, request, local, internal_error()),
        None => without_step(spank, request),
    }
}

/// The step was never stored, so nothing was lifted. Slurm's variables stay.
fn without_step(spank: &SpankHandle, request: Request) {
    if request.strict {
        stop(spank, &internal_error().to_string());
    } else {
        say(&format!("GPUs were not remapped: {}", internal_error()));
    }
}

fn fall_back(spank: &SpankHandle, request: Request, local: &LocalStep, error: Error) {
    let attempt = || {
        let task = this_task(spank, request, local);
        carry_out(
            spank,
            request,
            local,
            &task,
            local.give_up(&task, error.clone()),
        )
    };
    let has_worked = catch_unwind(AssertUnwindSafe(attempt)).is_ok_and(|result| result.is_ok());
    // Once a binding is lifted, Slurm's variables put every task on the step's first GPU.
    if !has_worked && local.is_lifted() {
        stop(spank, &error.to_string());
    }
}

fn this_task(spank: &SpankHandle, request: Request, local: &LocalStep) -> Task {
    let probe = Probe::default();
    let mut open = local.files_to_test();
    open.retain(|file| probe.may_open(*file));
    let rank = spank.task_id().unwrap_or_default() as usize;
    let mut task = Task::new(rank, open, job_env::read(spank));
    task.cpus = affinity::of(0).unwrap_or_default();
    if let Ok(node) = &local.node {
        let files = step_files(&local.step, node).map(|(_, file)| file);
        let is_absent =
            |file: &DeviceFile| !task.open.contains(file) && !probe.exists(&file.to_string());
        task.absent = files.filter(is_absent).collect();
    }
    task.env_file = ffi::own_path().and_then(|plugin| env_file::installed(&plugin));
    task.mps.reaches = mps::running_daemon(&task.env);
    if request.mps() {
        let job = spank.job_id().unwrap_or_default();
        let step = spank.job_stepid().unwrap_or_default();
        task.mps.directory_prefix = mps::directory_prefix(&task.env, &format!("{job}.{step}"));
        task.mps.is_out_of_reach = hides_mps(&spank.job_argv_os().unwrap_or_default(), &task.env);
    }
    if request.torch && local.step.tasks == 1 {
        let code = command::with_scripts(&spank.job_argv_os().unwrap_or_default());
        task.keeps_torchrun_local = keeps_torchrun_local(&code);
    }
    task
}

/// On an error, the task's environment is as it was.
fn carry_out(
    spank: &SpankHandle,
    request: Request,
    local: &LocalStep,
    task: &Task,
    decision: Decision,
) -> Result<(), Error> {
    log::write(spank, &local.step.gpus, &decision.log);
    let start = match decision.outcome {
        Outcome::Start(start) => start,
        Outcome::Fail(reason) => stop(spank, &reason),
    };
    if let Some(daemon) = &start.mps {
        if let Err(reason) = mps::join(daemon, |name| spank.getenv_os(name).ok().flatten()) {
            stop(spank, &reason);
        }
    }
    job_env::apply(spank, &task.env, &start.changes)?;
    IS_APPLIED.store(true, SeqCst);
    let id = spank.task_global_id().unwrap_or_default();
    if let Some(Err(error)) = start.affinity.as_ref().map(affinity::bind) {
        say(&format!("task {id}: {error}"));
        if request.strict {
            ffi::exit();
        }
    }
    start.warnings.iter().for_each(|warning| say(warning));
    if let Some(report) = start.report {
        say(&format!("task {id}: {report}"));
    }
    Ok(())
}

fn stop(spank: &SpankHandle, reason: &str) -> ! {
    let id = spank.task_global_id().unwrap_or_default();
    say(&format!("task {id} does not start: {reason}"));
    ffi::exit()
}

/// Writes to the task's stderr in one piece, so that the lines of different tasks do not mix.
fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("gpu-remap: {message}\n").as_bytes());
}
