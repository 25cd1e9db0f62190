//! The gpu-remap plugin for Slurm: gather facts, ask `gres-mapper`, apply the answer.
//!
//! | Hook | Runs in, as | Does |
//! | --- | --- | --- |
//! | `init` | everywhere | registers `--gpu-remap`; in `srun`, `sbatch` and `salloc`, removes what an outer step or job left |
//! | `init_post_opt` | everywhere | reads `SLURM_GPU_REMAP`; [`srun`] tells the nodes what only `srun` knows |
//! | `local_user_init` | `srun`, the user | [`srun`]: the same for each component; for `torch`, finds the node of task 0 |
//! | `user_init` | `slurmstepd`, the user | [`stepd::user_init`]: reads the node and lifts the binding, once |
//! | `task_post_fork` | `slurmstepd`, root | [`stepd::task_post_fork`]: notes each task's CPUs, then places them |
//! | `task_init` | the task, the user | [`stepd::task_init`]: writes the task's environment; under `cpus` moves it, and under `mps` starts its daemon |
//! | `exit` | `slurmstepd`, root | [`stepd::exit`]: writes an audit's lines, if a task that failed has left them unwritten |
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
use gres_mapper::Request;
use slurm_spank::{Context, SpankHandle};
use stepd::{task_init, task_post_fork, user_init};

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

/// `command_env` is given in `init` and `init_post_opt` of `srun`, `sbatch` and `salloc`, and `layout` gives
/// something in `local_user_init`.
fn dispatch(
    hook: Hook,
    spank: &SpankHandle,
    arguments: &[String],
    command_env: Option<&CommandEnvironment>,
    layout: &dyn Fn() -> Option<Layout>,
) {
    let Ok(context) = spank.context() else { return };
    if hook == Hook::InitPostOpt {
        settle_words(spank, context);
    }
    let config = Config::new(arguments);
    #[cfg(feature = "fault-injection")]
    config.panic_if_told(hook, context);

    // These apply to every step, since a node may have another default than `srun` has.
    let words = config.words();
    match (hook, context, command_env) {
        (Hook::Init, _, Some(env)) => srun::remove_leftovers(context, env),
        (Hook::Init, Context::Remote, _) => user_init::keep_launch(spank),
        (Hook::InitPostOpt, Context::Local, Some(env)) => srun::tell_nodes(words, env),
        (Hook::InitPostOpt, Context::Remote, _) => config
            .complaints
            .iter()
            .for_each(|complaint| log::error!("{complaint}")),
        (Hook::LocalUserInit, Context::Local, _) => srun::tell_components(spank, words, layout),
        (Hook::UserInit, Context::Remote, _) => user_init::remove_leftovers(spank),
        _ => {}
    }
    let (Some(words), Context::Remote) = (words, context) else {
        return;
    };
    match hook {
        Hook::UserInit => user_init::begin(spank, &config, words),
        Hook::TaskPostFork => task_post_fork::place(spank, &config),
        Hook::TaskInit => task_init::run(spank, &config, words),
        Hook::Exit => stepd::exit::finish_audit(spank),
        _ => {}
    }
}

/// By now Slurm has passed on every use of the flag, typed or inherited.
fn settle_words(spank: &SpankHandle, context: Context) {
    let (words, on_node) = match context {
        Context::Local | Context::Allocator => (std::env::var_os(Request::VARIABLE), false),
        Context::Remote => (spank.getenv_os(Request::VARIABLE).ok().flatten(), true),
        _ => return,
    };
    if words.is_some_and(|words| !config::accept_variable(&words, on_node)) {
        ffi::exit();
    }
    if context == Context::Allocator && !config::accept_component() {
        ffi::exit();
    }
}

/// After a panic in `hook`. One in `task_post_fork` leaves the tasks unplaced, which `task_init` reports.
fn recover(hook: Hook, spank: &SpankHandle, arguments: &[String]) {
    let config = Config::new(arguments);
    match config.words() {
        Some(words) if hook == Hook::TaskInit => task_init::give_up(spank, words),
        Some(words) if hook == Hook::UserInit => user_init::give_up(spank, &config, words),
        Some(_) => log::error!("internal error in {hook:?}; please report it"),
        None => {}
    }
}
