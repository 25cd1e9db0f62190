//! The gpu-remap SPANK plugin for Slurm. It gathers facts, asks `gres-mapper`, and applies the answer.
//!
//! A step takes one of two paths. [`stepd::default`] is the path of every job under a site's `default=`.
//! [`stepd::flag`] is the path of a step whose user asked for a mapping.
//!
//! | Hook | Runs in, as | Always | The default's path | The flag's path |
//! | --- | --- | --- | --- | --- |
//! | [`init`] | everywhere | registers `--gpu-remap`; in `srun`, `sbatch` and `salloc`, removes an outer step's mapping | | |
//! | [`init_post_opt`] | everywhere | reads `SLURM_GPU_REMAP`; `srun` tells the nodes what only it knows | | |
//! | [`local_user_init`] | `srun`, the user | the same for each component of a heterogeneous step | | for `torch`, finds the node of task 0 |
//! | [`user_init`] | `slurmstepd`, the user | removes an outer step's mapping, and chooses the path | keeps the step's variables | reads the node, and lifts the binding |
//! | [`task_post_fork`] | `slurmstepd`, root | | | notes each task's CPUs, then places the tasks |
//! | [`task_init`] | the task, the user | | corrects the task's variables | writes them; under `cpus` moves the task, and under `mps` starts its daemon |
//! | [`exit`] | `slurmstepd`, root | | logs, if the last task died before it could | |
//!
//! No hook returns an error, since under `sbatch` that would drain the node. A task that must not
//! start exits in `task_init`. All this crate's `unsafe` code is in [`ffi`].

#![deny(unsafe_code)]

mod config;
#[allow(unsafe_code)]
mod ffi;
mod srun;
mod stepd;

use config::Config;
use ffi::{CommandEnvironment, Layout};
use gres_mapper::{Action, Request};
use slurm_spank::{Context, SpankHandle};
use stepd::{default, flag};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Hook {
    Init,
    InitPostOpt,
    LocalUserInit,
    UserInit,
    TaskPostFork,
    TaskInit,
    Exit,
}

/// Where `init` and `init_post_opt` run.
enum Place {
    /// `srun`, `sbatch` or `salloc`, while it parses its options.
    Command(Context, CommandEnvironment),
    Slurmstepd,
}

fn init(spank: &SpankHandle, place: Place) {
    match place {
        Place::Command(context, env) => srun::remove_leftovers(context, &env),
        Place::Slurmstepd => stepd::keep_launch(spank),
    }
}

/// By now Slurm has passed on every use of the flag, typed or inherited.
fn init_post_opt(spank: &SpankHandle, config: &Config, place: Place) {
    let Place::Command(context, env) = place else {
        config::accept_variable(spank.getenv_os(Request::VARIABLE).ok().flatten(), true);
        for argument in &config.site.wrong {
            log::error!("{argument}");
        }
        return;
    };
    if !config::accept_variable(std::env::var_os(Request::VARIABLE), false) {
        ffi::exit();
    }
    if context == Context::Local {
        srun::tell_nodes(config.request(), &env);
    } else if !config::accept_component() {
        ffi::exit();
    }
}

fn local_user_init(spank: &SpankHandle, config: &Config, layout: &dyn Fn() -> Option<Layout>) {
    srun::tell_components(spank, config.request(), layout);
}

/// The one place that chooses the path. The later hooks follow whichever path has begun.
fn user_init(spank: &SpankHandle, config: &Config) {
    stepd::remove_leftovers(spank);
    match config.action() {
        Action::Leave => {}
        Action::Correct => default::begin(spank, config),
        Action::Audit => default::begin_audit(spank, config),
        Action::Map(request) => flag::user_init::begin(spank, config, request),
    }
}

fn task_post_fork(spank: &SpankHandle, config: &Config) {
    flag::task_post_fork::place(spank, config);
}

fn task_init(spank: &SpankHandle, config: &Config) {
    match config.request() {
        Some(request) => flag::task_init::run(spank, config, request),
        None => default::start_task(spank, config),
    }
}

fn exit(spank: &SpankHandle) {
    default::end(spank);
}

/// After a panic in `hook`, which is already in the log. The default's path then leaves the task as Slurm made it.
/// A panic in `task_post_fork` leaves the tasks unplaced, which `task_init` reports.
fn recover(hook: Hook, spank: &SpankHandle, config: &Config) {
    match (config.request(), hook) {
        (Some(request), Hook::UserInit) => flag::user_init::give_up(spank, config, request),
        (Some(request), Hook::TaskInit) => flag::task_init::give_up(spank, request),
        (Some(_), _) => log::error!("internal error in {hook:?}; please report it"),
        (None, _) => {}
    }
}
