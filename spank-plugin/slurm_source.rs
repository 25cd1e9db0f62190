//! Checks `private.c` against the source tree in `SLURM_SOURCE`. The builds of the plugin and the command share it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// From the directory of either crate.
const DECLARATIONS: &str = "../spank-plugin/src/ffi/private.c";

pub fn tree() -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed=SLURM_SOURCE");
    let tree = PathBuf::from(env::var_os("SLURM_SOURCE").filter(|tree| !tree.is_empty())?);
    println!("cargo::rerun-if-changed={DECLARATIONS}");
    println!("cargo::rerun-if-changed={}", tree.display());
    Some(tree)
}

/// The compiler's first complaint about our declarations, given the configured source `tree`.
pub fn misfit(tree: &Path, version: u32) -> Result<Option<String>, String> {
    if !tree.join("config.h").exists() {
        return Err(format!(
            "SLURM_SOURCE={} has no config.h; name a source tree of Slurm, and run ./configure in it first",
            tree.display()
        ));
    }
    let mut compiler = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    compiler
        .args(["-fsyntax-only", "-w", DECLARATIONS, "-I"])
        .arg(tree);
    compiler
        .arg(format!("-DBUILT_FOR={version}"))
        .env("LC_ALL", "C");
    let answer = compiler
        .output()
        .map_err(|error| format!("SLURM_SOURCE needs a C compiler: {error}; set CC"))?;
    let errors = String::from_utf8_lossy(&answer.stderr);
    let first = errors.lines().find_map(|line| line.split_once("error: "));
    let complaint = first.map_or("the compiler failed", |(_, complaint)| complaint);
    Ok((!answer.status.success()).then(|| complaint.to_owned()))
}
