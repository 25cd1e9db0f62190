//! Chooses the version of a remedy that works on this cluster: with the plugin, or with `gpu-remap exec`.

use std::process::Command;
use std::sync::LazyLock;

use gres_mapper::Advice;

use crate::subprocess::output_of;

/// Whether `srun` is here and lacks the flag.
static LACKS_PLUGIN: LazyLock<bool> = LazyLock::new(|| {
    output_of(Command::new("srun").arg("--help"))
        .is_some_and(|help| help.out.contains("--ntasks") && !help.out.contains("--gpu-remap"))
});

/// Asks `srun` only for advice that depends on the answer.
pub fn for_this_cluster(advice: &Advice) -> &str {
    if advice.with_exec != advice.with_plugin && *LACKS_PLUGIN {
        &advice.with_exec
    } else {
        &advice.with_plugin
    }
}
