//! Finds the MPI library that Python would load through mpi4py, without running Python.

use std::path::{Path, PathBuf};

use gres_mapper::Environment;

use crate::elf::{Closure, Loader, beginning};

/// What is loaded after `import mpi4py`, or `None` if the command shows no sign of MPI.
pub fn mpi4py(
    python: &Path,
    arguments: &[String],
    env: &Environment,
    loader: &Loader,
    at_start: &Closure,
) -> Result<Option<Closure>, String> {
    let script = arguments.iter().map(Path::new).find(|path| path.is_file());
    let source = script
        .and_then(|script| beginning(script, 1 << 20).ok())
        .unwrap_or_default();
    let text =
        (String::from_utf8_lossy(&source).into_owned() + &arguments.join(" ")).to_lowercase();
    let directories = search_path(python, script, env);
    let Some(package) = directories
        .iter()
        .map(|directory| directory.join("mpi4py"))
        .find(|package| package.is_dir())
    else {
        let cause = format!(
            "the command names mpi4py, which was not found for {}",
            python.display()
        );
        return if text.contains("mpi4py") {
            Err(cause)
        } else {
            Ok(None)
        };
    };
    // A package may import it unseen. With several tasks and a PMI, that is what they are for.
    let is_mpi_step = env.get("PMI_RANK").or(env.get("PMIX_RANK")).is_some();
    if !is_mpi_step
        && !text
            .split(|c: char| !c.is_ascii_alphanumeric())
            .any(|word| ["mpi", "mpi4py", "pyfr"].contains(&word))
    {
        return Ok(None);
    }
    // A wheel holds one module for each MPI, and takes the one whose library is there.
    let modules = matching(&package, "MPI.*so").into_iter();
    let loaded = modules.map(|module| loader.open(at_start, &module.to_string_lossy()));
    let best = loaded.min_by_key(|closure| closure.missing.len() + closure.faults.len());
    best.map(Some)
        .ok_or(format!("{} has no compiled MPI module", package.display()))
}

fn matching(directory: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!(
        "{}/{pattern}",
        glob::Pattern::escape(&directory.to_string_lossy())
    );
    glob::glob(&pattern)
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}

/// `sys.path`, as far as it follows from files and variables.
fn search_path(python: &Path, script: Option<&Path>, env: &Environment) -> Vec<PathBuf> {
    let prefix = |program: &Path| {
        program
            .ancestors()
            .nth(2)
            .map(Path::to_owned)
            .unwrap_or_default()
    };
    let real = python.canonicalize().unwrap_or(python.to_owned());
    let name = real.file_name().unwrap_or_default().to_string_lossy();
    let version = if name.starts_with("python3.") {
        &name
    } else {
        "python3*"
    };
    let settings = beginning(&prefix(python).join("pyvenv.cfg"), 65536).ok();
    let says_shared = |text: &Vec<u8>| {
        String::from_utf8_lossy(text)
            .replace(' ', "")
            .contains("site-packages=true")
    };

    let mut prefixes: Vec<PathBuf> = settings.iter().map(|_| prefix(python)).collect();
    if settings.as_ref().is_none_or(says_shared) {
        prefixes.extend(env.get("HOME").map(|home| Path::new(home).join(".local")));
        let base = env.get("PYTHONHOME").map_or(prefix(&real), PathBuf::from);
        prefixes.extend([base.join("local"), base]);
    }
    let layouts = [
        format!("lib*/{version}/*-packages"),
        "lib/python3/dist-packages".to_owned(),
    ];
    let installed = prefixes
        .iter()
        .flat_map(|prefix| layouts.iter().flat_map(|layout| matching(prefix, layout)));
    let named = env
        .get("PYTHONPATH")
        .into_iter()
        .flat_map(|list| list.split(':'))
        .map(PathBuf::from);
    script
        .and_then(Path::parent)
        .map(Path::to_owned)
        .into_iter()
        .chain(named)
        .chain(installed)
        .collect()
}
