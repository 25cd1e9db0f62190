//! The gpu-remap plugin for Slurm: gather facts, ask `gres-mapper`, apply the answer.
//!
//! | Hook | Runs in, as | Does |
//! | --- | --- | --- |
//! | `init` | everywhere | registers `--gpu-remap` |
//! | `init_post_opt` | `srun`, `sbatch`, `salloc`, the user | [`srun`]: removes an outer mapping, and tells the nodes what only `srun` knows |
//! | `local_user_init` | `srun`, the user | [`srun`]: lifts an implied binding |
//! | `user_init` | `slurmstepd`, the user | [`step`]: reads the node, once |
//! | `task_post_fork` | `slurmstepd`, root | [`step`]: notes each task's CPUs, then places them |
//! | `task_init` | the task, the user | [`task`]: writes the task's environment |
//!
//! No hook returns an error, since under `sbatch` that would drain the node. A task that must not
//! start exits in `task_init`. All `unsafe` code is in [`ffi`].

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod ffi;
mod node;
mod settings;
mod shared;
mod srun;
mod step;
mod task;

use slurm_spank::{Context, SpankHandle};

use settings::Settings;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Hook {
    Init,
    InitPostOpt,
    LocalUserInit,
    UserInit,
    TaskPostFork,
    TaskInit,
}

fn dispatch(hook: Hook, spank: &SpankHandle, arguments: &[String]) {
    let Ok(context) = spank.context() else { return };
    let settings = Settings::new(arguments);
    #[cfg(feature = "fault-injection")]
    settings.panic_if_told(hook, context);
    // These apply to every step, asked or not.
    match (hook, context) {
        (Hook::InitPostOpt, Context::Local | Context::Allocator) => srun::remove_leftovers(),
        (Hook::InitPostOpt, Context::Remote) => {
            settings.complaints.iter().for_each(|complaint| log::error!("{complaint}"));
        }
        (Hook::UserInit, Context::Remote) => step::remove_leftovers(spank),
        _ => {}
    }
    let Some(request) = settings.request() else { return };
    match (hook, context) {
        (Hook::InitPostOpt, Context::Local) => srun::prepare(request),
        (Hook::LocalUserInit, Context::Local) => srun::lift_bindings(),
        (Hook::UserInit, Context::Remote) => step::gather(spank, &settings, request),
        (Hook::TaskPostFork, Context::Remote) => step::place(spank),
        (Hook::TaskInit, Context::Remote) => task::map(spank, &settings, request),
        _ => {}
    }
}

/// After a panic in `hook`. One in an earlier hook leaves facts missing, which `task_init` reports.
fn recover(hook: Hook, spank: &SpankHandle, arguments: &[String]) {
    let settings = Settings::new(arguments);
    match settings.request() {
        Some(request) if hook == Hook::TaskInit => task::give_up(spank, &settings, request),
        Some(_) => log::error!("internal error in {hook:?}; please report it"),
        None => {}
    }
}
