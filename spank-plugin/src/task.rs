//! In each task, as the user, after Slurm has written its GPU variables and before `TaskProlog`.

use std::io::Write;
use std::path::Path;

use gres_mapper::internal::{Binding, Launch, Outcome, stand_in_for_binding};
use gres_mapper::{Change, CpuSet, Environment, Error, Mapping, Node, Plan, Request, Step, Task};
use node_probe::Probe;
use slurm_spank::SpankHandle;

use crate::ffi;
use crate::settings::Settings;
use crate::shared::Shared;
use crate::step::{Gathered, environment, gathered};

fn internal_error() -> Error {
    Error::new("the plugin had an internal error; please report it, with this node's slurmd log")
}

fn rank(spank: &SpankHandle) -> usize {
    spank.task_id().map_or(usize::MAX, |rank| rank as usize)
}

pub(crate) fn map(spank: &SpankHandle, settings: &Settings, request: Request) {
    let (rank, env) = (rank(spank), environment(spank));
    let mut gathered = gathered();
    let mapped = match gathered.as_mut() {
        None => Err(internal_error()),
        Some(Gathered { node: Err(error), .. }) => Err(error.clone()),
        Some(Gathered { node: Ok(node), step, shared, .. }) => {
            if Binding::of_task(&env) == Binding::Closest && rank < step.tasks {
                step.cpus.resize(step.tasks, CpuSet::default());
                step.cpus[rank] = ffi::affinity(0).unwrap_or_default();
            }
            let task = Task::new(rank, Probe::default().open_files(node), env.clone());
            map_task(node, step, request, *shared, task)
        }
    };
    let unmapped = mapped.is_err();
    let outcome = Outcome::new(request, &env, mapped);
    finish(spank, settings, request, &env, gathered.as_ref(), outcome, unmapped);
}

fn map_task<'a>(
    node: &'a Node,
    step: &'a Step,
    request: Request,
    shared: Shared,
    mut task: Task,
) -> Result<Mapping<'a>, Error> {
    // user_init saw these files, so one that is gone was left out of a container, as by pyxis.
    for (_, file) in step.files(node).filter(|(_, file)| node.constrained && !task.open.contains(file)) {
        if !Probe::default().exists(&file.to_string()) {
            return Err(Error::not_in_container(file));
        }
    }
    let plan = Plan::with_seats(node, step, request, &shared.seats())?;
    let verified = step.verify_others_are_closed(node, &task.open);
    if request.mode.places() && node.constrained && Binding::of_task(&task.env) != Binding::None {
        task.peers = shared.agree_on_peers(verified.is_ok() && plan.reaches_all(&task.open), step.tasks);
    }
    verified?;
    plan.map(&task)
}

/// Ends `task_init` after a panic.
pub(crate) fn give_up(spank: &SpankHandle, settings: &Settings, request: Request) {
    let env = environment(spank);
    let outcome = Outcome::new(request, &env, Err(internal_error()));
    finish(spank, settings, request, &env, gathered().as_ref(), outcome, true);
}

fn finish(
    spank: &SpankHandle,
    settings: &Settings,
    request: Request,
    env: &Environment,
    gathered: Option<&Gathered>,
    mut outcome: Outcome,
    unmapped: bool,
) {
    let rank = rank(spank);
    if let Some(failure) = &outcome.failure {
        say(failure);
        ffi::exit_task();
    }
    if let Some(Gathered { step, .. }) = gathered {
        if unmapped && step.lifted && Binding::of_task(env) == Binding::None {
            outcome.changes = stand_in_for_binding(step, request.mode, rank, env, Path::new("/dev/kfd").exists());
        }
        let inherited = step.env.get("SLURMD_TRES_BIND").filter(|_| unmapped && env.get("SLURMD_TRES_BIND").is_none());
        outcome.changes.extend(inherited.map(|bind| Change::new("SLURMD_TRES_BIND", Some(bind.to_owned()))));
    }
    if env.get(Launch::VARIABLE).is_some() {
        outcome.changes.push(Change::new(Launch::VARIABLE, None));
    }
    if let Err(error) = apply(spank, env, &outcome.changes) {
        outcome = Outcome::new(request, env, Err(error));
        if let Some(failure) = &outcome.failure {
            say(failure);
            ffi::exit_task();
        }
    }
    if !request.site_default {
        outcome.warnings.extend_from_slice(&settings.complaints);
    }
    if !outcome.warnings.is_empty() && gathered.map_or(rank == 0, |gathered| gathered.shared.claim_warning()) {
        outcome.warnings.iter().for_each(|warning| say(warning));
    }
    if let Some(report) = outcome.report {
        say(&format!("task {}: {report}", spank.task_global_id().unwrap_or_default()));
    }
}

/// Makes all the changes, or none.
pub(crate) fn apply(spank: &SpankHandle, before: &Environment, changes: &[Change]) -> Result<(), Error> {
    let write = |name: &str, value: Option<&str>| match value {
        Some(value) => spank.setenv(name, value, true),
        None => spank.unsetenv(name),
    };
    for (made, change) in changes.iter().enumerate() {
        if let Err(error) = write(&change.name, change.value.as_deref()) {
            changes[..made].iter().for_each(|change| drop(write(&change.name, before.get(&change.name))));
            return Err(Error::new(format!("cannot set {}: {error}; use a smaller environment", change.name)));
        }
    }
    Ok(())
}

/// Writes to the task's stderr in one piece, so that the lines of different tasks do not mix.
fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("gpu-remap: {message}\n").as_bytes());
}
