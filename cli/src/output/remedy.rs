//! Remedies are written for a cluster with the plugin. This puts them into the words of one without.

use std::process::Command;
use std::sync::LazyLock;

use crate::process::ask::output_of;

const FLAG: &str = "--gpu-remap";

/// Whether `srun` is here and lacks the flag.
static LACKS_PLUGIN: LazyLock<bool> = LazyLock::new(|| {
    output_of(Command::new("srun").arg("--help"))
        .is_some_and(|help| help.out.contains("--ntasks") && !help.out.contains(FLAG))
});

pub fn for_this_cluster(text: &str) -> String {
    if text.contains(FLAG) && *LACKS_PLUGIN {
        with_exec(text)
    } else {
        text.to_owned()
    }
}

fn with_exec(text: &str) -> String {
    let Some((before, rest)) = text.split_once(FLAG) else {
        return text.to_owned();
    };
    let (value, after) = rest.split_at(rest.find(' ').unwrap_or(rest.len()));
    let exec = format!("gpu-remap exec{} --", value.replace('=', " --remap "));
    // The command cannot lift a binding, which all but the bare flag may need.
    let unbound = if value.is_empty() || before.ends_with("--gpu-bind=none ") {
        ""
    } else {
        "--gpu-bind=none "
    };
    match after.strip_prefix(" ...") {
        Some(after) => format!("{before}{unbound}... {exec} PROGRAM{}", with_exec(after)),
        None => format!(
            "{before}srun {unbound}... {exec} PROGRAM{}",
            with_exec(after)
        ),
    }
}
