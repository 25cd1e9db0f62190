//! In each task, as the user, after Slurm has written its GPU variables and before `TaskProlog`.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gres_mapper::mapping::{Decision, LocalStep, Outcome};
use gres_mapper::slurm::step_files;
use gres_mapper::{Error, Request, Task};
use node_probe::{Probe, affinity, env_file, mps};
use slurm_spank::SpankHandle;

use super::{internal_error, local_step};
use crate::config::Config;
use crate::ffi;
use crate::stepd::{job_env, log};

/// Maps the task, or gives it what it can with a warning, or ends it.
pub(crate) fn run(spank: &SpankHandle, config: &Config, words: Request) {
    let guard = local_step();
    let Some(local) = guard.as_ref() else {
        return without_step(spank, words);
    };
    let mut task = this_task(spank, words);
    task.cpus = affinity::of(0).unwrap_or_default();
    if let Ok(node) = &local.node {
        let probe = Probe::default();
        task.open = probe.open_files(node);
        task.absent = step_files(&local.step, node)
            .map(|(_, file)| file)
            .collect();
        task.absent
            .retain(|file| !task.open.contains(file) && !probe.exists(&file.to_string()));
    }
    for argument in config.site.wrong.iter().map(ToString::to_string) {
        if local.is_first(&task, &argument) {
            say(&argument);
        }
    }
    if let Err(error) = carry_out(spank, words, local, &task, local.start_task(&task)) {
        fall_back(spank, words, local, &task, error);
    }
}

/// After a panic in this hook.
pub(crate) fn give_up(spank: &SpankHandle, words: Request) {
    match local_step().as_ref() {
        Some(local) => fall_back(
            spank,
            words,
            local,
            &this_task(spank, words),
            internal_error(),
        ),
        None => without_step(spank, words),
    }
}

/// Not even the step could be remembered, so nothing was lifted, and Slurm's variables stay.
fn without_step(spank: &SpankHandle, words: Request) {
    if words.strict {
        stop(spank, &internal_error().to_string());
    } else {
        say(&format!("GPUs were not remapped: {}", internal_error()));
    }
}

fn fall_back(spank: &SpankHandle, words: Request, local: &LocalStep, task: &Task, error: Error) {
    let attempt = || {
        carry_out(
            spank,
            words,
            local,
            task,
            local.give_up(task, error.clone()),
        )
    };
    let has_worked = catch_unwind(AssertUnwindSafe(attempt)).is_ok_and(|result| result.is_ok());
    // Once a binding is lifted, Slurm's variables put every task on the step's first GPU.
    if !has_worked && local.is_lifted() {
        stop(spank, &error.to_string());
    }
}

fn this_task(spank: &SpankHandle, words: Request) -> Task {
    let rank = spank.task_id().unwrap_or_default() as usize;
    let mut task = Task::new(rank, Vec::new(), job_env::read(spank));
    let installed = ffi::own_path().and_then(|plugin| env_file::installed(&plugin));
    task.env_file = installed.or_else(|| env_file::in_home(task.env.get("HOME")));
    task.mps = mps::facts(words, &task.env, || {
        format!(
            "{}.{}",
            spank.job_id().unwrap_or_default(),
            spank.job_stepid().unwrap_or_default()
        )
    });
    task
}

/// On an error, the task's environment is as it was.
fn carry_out(
    spank: &SpankHandle,
    words: Request,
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
    let id = spank.task_global_id().unwrap_or_default();
    if let Some(Err(error)) = start.affinity.as_ref().map(affinity::bind) {
        say(&format!("task {id}: {error}"));
        if words.strict {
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
