//! Hands a program the `SIGPIPE` disposition that this process was started with, as `env` does.
//! Rust's runtime ignores the signal before `main`, and `Command` resets it.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// The loader calls this before Rust's runtime starts.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = note_disposition;

extern "C" fn note_disposition() {
    // SAFETY: SIG_IGN is a valid disposition, and the one that the runtime is about to set.
    let earlier = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    WAS_IGNORED.store(earlier == libc::SIG_IGN, Relaxed);
}

pub fn pass_on(command: &mut Command) {
    if WAS_IGNORED.load(Relaxed) {
        // SAFETY: `signal` is async-signal-safe, and SIG_IGN a valid disposition.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            });
        }
    }
}
