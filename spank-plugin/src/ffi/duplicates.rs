//! Makes a plugin that `plugstack.conf` lists more than once act once, for its first line.

use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::system::{library_names, own_path, symbol_in_library};
use crate::Hook;

/// Whether another file of the plugin was loaded before this one. Slurm loads them in the order of their lines.
static IS_A_LATER_COPY: LazyLock<bool> = LazyLock::new(|| {
    let own = own_path().unwrap_or_default();
    library_names()
        .iter()
        .find(|name| symbol_in_library(name, c"gpu_remap_is_checked").is_some())
        .is_some_and(|first| first.to_string_lossy() != own.to_string_lossy())
});

/// How often Slurm has called each hook.
static CALLS: [AtomicUsize; Hook::Exit as usize + 1] =
    [const { AtomicUsize::new(0) }; Hook::Exit as usize + 1];

/// Call this once for each call of a hook.
pub(super) fn is_for_a_later_line(hook: Hook) -> bool {
    // Lines that name the same file share this memory. Slurm calls a hook for each line in turn, and `init` only once.
    let earlier_calls = CALLS[hook as usize].fetch_add(1, SeqCst);
    let lines = CALLS[Hook::Init as usize].load(SeqCst).max(1);
    earlier_calls % lines != 0 || *IS_A_LATER_COPY
}
