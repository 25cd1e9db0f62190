//! The symbols that Slurm looks up. No panic gets past them.
//!
//! `slurm-spank`'s macro is not used: it exports every hook, and `job_prolog` alone makes Slurm start
//! another `slurmstepd` around each job. Its options cannot have an optional argument either.

#![allow(non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use slurm_spank::spank_sys::{spank_option, spank_option_register, spank_t};
use slurm_spank::{Context, LogLevel, OptionCache, init_spank_handle, spank_log};

use super::{CommandEnvironment, Layout, duplicates};
use crate::config::Config;
use crate::{Hook, Place};

#[unsafe(no_mangle)]
static plugin_name: [u8; 10] = *b"gpu-remap\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 6] = *b"spank\0";
#[unsafe(no_mangle)]
static plugin_version: c_uint = super::headers::SLURM_VERSION_NUMBER;
/// For `gpu-remap check`: whether this build uses Slurm's private interfaces.
#[unsafe(no_mangle)]
static gpu_remap_is_checked: c_uint = super::headers::IS_CHECKED as c_uint;

// slurm-spank exports a callback for its macro. The linker takes the narrowest visibility that it is given.
std::arch::global_asm!(".hidden spank_option_callback");

macro_rules! hooks {
    ($($symbol:ident => $hook:ident,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol(spank: spank_t, count: c_int, arguments: *const *const c_char) -> c_int {
            // SAFETY: Slurm passes what `enter` asks for.
            let _ = catch_unwind(|| unsafe { enter(Hook::$hook, spank, count, arguments) });
            0
        }
    )*};
}
hooks! {
    slurm_spank_init => Init,
    slurm_spank_init_post_opt => InitPostOpt,
    slurm_spank_local_user_init => LocalUserInit,
    slurm_spank_user_init => UserInit,
    slurm_spank_task_post_fork => TaskPostFork,
    slurm_spank_task_init => TaskInit,
    slurm_spank_exit => Exit,
}

/// # Safety
/// `spank` must be the handle for this call, and `arguments` must point at `count` C strings.
unsafe fn enter(hook: Hook, spank: spank_t, count: c_int, arguments: *const *const c_char) {
    let mut unused = OptionCache::default();
    let handle = init_spank_handle(spank, count, arguments, &mut unused);
    let Ok(context) = handle.context() else {
        return;
    };
    if duplicates::is_for_a_later_line(hook) {
        if (hook, context) == (Hook::InitPostOpt, Context::Remote) {
            let message = "gpu-remap: plugstack.conf loads the plugin twice, and only the first line counts; remove the other";
            spank_log(LogLevel::Error, message);
        }
        return;
    }
    if hook == Hook::Init {
        // SAFETY: the caller vouches for the handle.
        unsafe { register(spank) };
    }
    // SAFETY: the caller vouches for `count` C strings.
    let texts = (0..count).map(|at| unsafe { text(*arguments.offset(at as isize)) });
    static CONFIG: OnceLock<Config> = OnceLock::new();
    let config = CONFIG.get_or_init(|| Config::new(&texts.collect::<Vec<_>>()));

    let place = || match context {
        Context::Local | Context::Allocator => {
            // SAFETY: only `init` and `init_post_opt` ask. The command is then parsing its options, and sets variables itself.
            Place::Command(context, unsafe { CommandEnvironment::new() })
        }
        _ => Place::Slurmstepd,
    };
    // SAFETY: only `local_user_init` asks, and there the handle is srun's.
    let layout = || unsafe { Layout::behind(spank.cast()) };
    let run = || {
        #[cfg(feature = "fault-injection")]
        config.panic_if_told(&format!("{context:?}{hook:?}"));
        match hook {
            Hook::Init => crate::init(&handle, place()),
            Hook::InitPostOpt => crate::init_post_opt(&handle, config, place()),
            Hook::LocalUserInit => crate::local_user_init(&handle, config, &layout),
            Hook::UserInit => crate::user_init(&handle, config),
            Hook::TaskPostFork => crate::task_post_fork(&handle, config),
            Hook::TaskInit => crate::task_init(&handle, config),
            Hook::Exit => crate::exit(&handle),
        }
        #[cfg(feature = "fault-injection")]
        config.panic_if_told(&format!("{context:?}{hook:?}End"));
    };
    // slurmd and the prolog load the plugin too. It has nothing to do there.
    let has_work = matches!(
        context,
        Context::Local | Context::Allocator | Context::Remote
    );
    if has_work && catch_unwind(AssertUnwindSafe(run)).is_err() {
        crate::recover(hook, &handle, config);
    }
}

/// Sets up logging, and registers `--gpu-remap`.
///
/// # Safety
/// `spank` must be the handle for `init`.
unsafe fn register(spank: spank_t) {
    let _ = log::set_logger(&SlurmLog);
    log::set_max_level(log::LevelFilter::Error);
    // The default hook writes to stderr, which in slurmstepd leads nowhere.
    std::panic::set_hook(Box::new(|panic| {
        spank_log(LogLevel::Info, &format!("gpu-remap: {panic}"))
    }));
    let mut option = spank_option {
            name: c"gpu-remap".as_ptr(),
            arginfo: c"MODE,...".as_ptr(),
            usage: c"Give each task the right GPUs. The value is at most one mode and any options, separated by commas. Modes: repair (the default; the GPUs that the Slurm flags asked for), by-rank (all the step's GPUs, the nearest at the local rank), per-task (only the nearest), auto (per-task if the step binds GPUs, else by-rank), off, audit (only logs what a site's default=repair would change). Options: cpus (also the nearest CPUs), nic (the nearest NICs), torch (the variables of torch.distributed), spare-first or spare-last (with per-task: the tasks left over need no GPU), mps (with per-task: an MPS daemon for each shared GPU), local-rank, uuid, verbose, strict.".as_ptr(),
            has_arg: 2,
            val: 0,
            cb: Some(on_option),
        };
    // SAFETY: the handle is live, and Slurm copies the option, whose strings are static.
    unsafe { spank_option_register(spank, &mut option) };
}

unsafe extern "C" fn on_option(_: c_int, value: *const c_char, remote: c_int) -> c_int {
    let accepted = catch_unwind(|| {
        // SAFETY: Slurm passes a C string, or null for the bare flag.
        let value = unsafe { text(value) };
        crate::config::accept_flag(&value, remote != 0)
    });
    if accepted.unwrap_or(remote != 0) {
        0
    } else {
        -1
    }
}

/// # Safety
/// `pointer` must be null or a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: it is not null, so the caller vouches for it.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_string_lossy().into_owned()
}

/// Routes `log` to Slurm's log.
struct SlurmLog;

impl log::Log for SlurmLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        spank_log(LogLevel::Error, &format!("gpu-remap: {}", record.args()));
    }

    fn flush(&self) {}
}
