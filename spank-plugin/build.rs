//! Reads the Slurm release and constants from `slurm/*.h`, or says in one sentence why it cannot.
//! Decides whether the plugin may use that release's private interfaces.

mod slurm_source;

use std::path::Path;
use std::{env, fs, panic};

const OLDEST: u32 = (23 << 16) | (11 << 8);
const REMEDY: &str = "install Slurm's development package, or set BINDGEN_EXTRA_CLANG_ARGS=-IDIR where DIR holds slurm/spank.h";

const NEWEST_CHECKED: (u32, u32) = include!("../gres-mapper/src/slurm/newest_checked.in");
const LOST: &str = "The plugin is built without Slurm's private interfaces: by-rank and per-task then lift \
    no binding, and cpus moves no task (see Upgrading in docs/site.md)";

fn release(version: u32) -> (u32, u32) {
    (version >> 16, (version >> 8) & 0xff)
}

/// The bindings, and Slurm's version.
fn bindings() -> Result<(String, u32), String> {
    let builder = bindgen::Builder::default()
        .header_contents(
            "wanted.h",
            "#include <slurm/spank.h>\n#include <slurm/slurm.h>",
        )
        .allowlist_var("SLURM_(VERSION_NUMBER|BATCH_SCRIPT|INTERACTIVE_STEP)|NO_VAL")
        .allowlist_type("spank_item|spank_context|slurm_err_t|slurm_step_(id|layout)_t")
        .layout_tests(false)
        .clang_arg("-w")
        .formatter(bindgen::Formatter::None)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()));
    // bindgen panics when it finds no libclang.
    panic::set_hook(Box::new(|_| {}));
    let text = match panic::catch_unwind(panic::AssertUnwindSafe(|| builder.generate())) {
        Err(_) => {
            return Err("gpu-remap needs libclang to read Slurm's headers; install libclang-dev or clang-devel".into());
        }
        Ok(Err(_)) => {
            return Err(format!(
                "gpu-remap needs the headers of Slurm 23.11 or later and found none; {REMEDY}"
            ));
        }
        Ok(Ok(bindings)) => bindings.to_string(),
    };
    let after = text
        .split_once("SLURM_VERSION_NUMBER")
        .and_then(|(_, rest)| rest.split(['=', ';']).nth(1));
    let version: u32 = after
        .and_then(|number| number.trim().parse().ok())
        .unwrap_or(0);
    if version < OLDEST {
        let (major, minor) = release(version);
        return Err(format!(
            "the plugin needs Slurm 23.11 or later, and these headers are of Slurm {major}.{minor:02}. That release does not \
             have the defect that loses a GPU, and 'gpu-remap exec' works there without the plugin; \
             install only the command, with: cargo install --locked --path cli"
        ));
    }
    Ok((text, version))
}

fn may_use_private_interfaces(version: u32) -> Result<bool, String> {
    let (major, minor) = release(version);
    let Some(tree) = slurm_source::tree() else {
        let is_known = (major, minor) <= NEWEST_CHECKED;
        if !is_known {
            println!(
                "cargo::warning=Slurm {major}.{minor:02} is newer than gpu-remap has checked. {LOST}. \
                 To have them checked, run: make SLURM_SOURCE=DIR"
            );
        }
        return Ok(is_known);
    };
    let misfit = slurm_source::misfit(&tree, version)?;
    if let Some(complaint) = &misfit {
        println!(
            "cargo::warning={} differs from what the plugin expects of Slurm {major}.{minor:02} ({complaint}). {LOST}",
            tree.display()
        );
    }
    Ok(misfit.is_none())
}

fn generated() -> Result<String, String> {
    let (text, version) = bindings()?;
    let is_checked = may_use_private_interfaces(version)?;
    Ok(format!("{text} pub const IS_CHECKED: bool = {is_checked};"))
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-env-changed=BINDGEN_EXTRA_CLANG_ARGS");
    println!("cargo::rerun-if-env-changed=SLURM_HEADERS_RELEASE");
    // With the unwinder built in, no step has to load libgcc_s.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    match generated() {
        Ok(text) => fs::write(
            Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("headers.rs"),
            text,
        )?,
        Err(sentence) => println!("cargo::error={sentence}"),
    }
    Ok(())
}
