//! Whether libfabric can load the provider that the job asks for. It skips one that fails, in silence.

use std::path::{Path, PathBuf};

use gres_mapper::text::printable;

use super::{Check, Finding, OwnStep, Symptom};
use crate::elf::Elf;
use crate::output::quoted;

const NAME: &str = "fabric-provider";
/// A built-in provider is recognised by its function names. For these providers, the prefix differs from the provider's
/// name.
const PREFIXES: [(&str, &str); 9] = [
    ("verbs", "vrb_"),
    ("tcp", "tcpx_"),
    ("tcp", "xnet_"),
    ("net", "xnet_"),
    ("sockets", "sock_"),
    ("udp", "udpx_"),
    ("shm", "smr_progress"),
    ("psm2", "psmx2_"),
    ("psm3", "psmx3_"),
];
/// Where Intel MPI keeps its providers, in its several layouts.
const INTEL_DIRECTORIES: [&str; 4] = [
    "libfabric/lib/prov",
    "opt/mpi/libfabric/lib/prov",
    "lib/libfabric/prov",
    "intel64/libfabric/lib/prov",
];

pub const CHECK: Check = Check {
    name: NAME,
    run,
    symptoms: &[Symptom {
        text: "fi_getinfo() failed",
        cause: "libfabric has no provider that fits: the one asked for is absent, or lacks a library such as UCX",
        remedy: |_| "srun gpu-remap doctor -- PROGRAM  # names the missing library".into(),
    }],
};

fn run(step: &OwnStep) -> Vec<Finding> {
    let mut findings: Vec<Finding> = mixed_installations(step).into_iter().collect();
    let asked = ["I_MPI_OFI_PROVIDER", "FI_PROVIDER"]
        .into_iter()
        .find_map(|name| Some((name, step.variable(name)?)));
    // A list that begins with ^ names the providers to leave out. Of several, one that loads will do.
    if let Some((variable, list)) = asked.filter(|(_, list)| !list.starts_with('^')) {
        let stack = |stack: &str| {
            stack
                .split(';')
                .find_map(|provider| fault(step, variable, &provider.trim().to_lowercase()))
        };
        findings.extend(
            list.split(',')
                .take(16)
                .map(stack)
                .collect::<Option<Vec<_>>>()
                .unwrap_or_default(),
        );
    }
    findings
}

fn mixed_installations(step: &OwnStep) -> Option<Finding> {
    let (root, list) = step
        .variable("I_MPI_ROOT")
        .zip(step.variable("FI_PROVIDER_PATH"))?;
    let real = |path: &str| Path::new(path).canonicalize().unwrap_or(path.into());
    // Intel's own scripts add the system's directory after theirs, and others have no directory called prov.
    let first = list
        .split(':')
        .find(|directory| real(directory).ends_with("prov"))
        .filter(|directory| !real(directory).starts_with(real(root)))?;
    let own = INTEL_DIRECTORIES
        .iter()
        .map(|directory| Path::new(root).join(directory))
        .find(|directory| directory.is_dir());
    let remedy = own.map_or(
        "unset FI_PROVIDER_PATH I_MPI_ROOT  # then load one Intel MPI".to_owned(),
        |own| format!("export FI_PROVIDER_PATH={}", quoted(own.display())),
    );
    Some(Finding::new(
        NAME,
        format!("FI_PROVIDER_PATH has {first}, which is not part of I_MPI_ROOT={root}"),
        remedy,
    ))
}

fn fault(step: &OwnStep, variable: &str, provider: &str) -> Option<Finding> {
    let asked = format!("{variable} asks for {}", printable(provider));
    let with_core = step.loader.open(&step.libraries(), "libfabric.so.1");
    let core = with_core.find("libfabric.so");
    let beside = core
        .and_then(|core| core.path.parent())
        .into_iter()
        .flat_map(|directory| ["libfabric", "prov"].map(|name| directory.join(name)));
    let directories: Vec<PathBuf> = step
        .variable("FI_PROVIDER_PATH")
        .map_or(beside.collect(), |list| {
            list.split(':').map(PathBuf::from).collect()
        });
    let stem = provider.trim_start_matches("ofi_");
    let is_it = |path: &PathBuf| {
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .replace("psmx", "psm");
        name.ends_with("-fi.so") && name.starts_with(&format!("lib{stem}-"))
    };
    let files = directories
        .iter()
        .flat_map(|directory| directory.read_dir().into_iter().flatten().flatten())
        .map(|entry| entry.path());
    let loaded = files
        .filter(is_it)
        .map(|file| step.loader.open(&with_core, &file.to_string_lossy()));
    let best = loaded.min_by_key(|closure| closure.missing.len() + closure.faults.len());

    let own = format!("{stem}_");
    let mut prefixes: Vec<&str> = PREFIXES
        .iter()
        .filter(|(name, _)| *name == stem)
        .map(|(_, prefix)| *prefix)
        .collect();
    prefixes.extend(prefixes.is_empty().then_some(own.as_str()));
    let functions = |core: &Elf| {
        prefixes
            .iter()
            .flat_map(|prefix| core.words(prefix).unwrap_or_default())
            .count()
    };
    let is_built_in = || core.is_some_and(|core| functions(core) > 2);
    match (best, core) {
        (Some(closure), _) if closure.missing.is_empty() && closure.faults.is_empty() => None,
        _ if is_built_in() => None,
        (Some(closure), _) => Some(match closure.missing.first() {
            Some((library, user)) => Finding::new(
                NAME,
                format!(
                    "{asked}, but {} needs {library}, which is not on the library path",
                    user.display()
                ),
                supply(library, variable),
            ),
            None => Finding::new(
                NAME,
                format!("{asked}, but {}", closure.faults[0]),
                format!("unset {variable}  # or reinstall it"),
            ),
        }),
        (None, Some(core)) => Some(Finding::new(
            NAME,
            format!(
                "{asked}, which is neither in {} nor in its provider directories",
                core.path.display()
            ),
            format!(
                "unset {variable}  # or set FI_PROVIDER_PATH to the directory with lib{}-fi.so",
                printable(stem)
            ),
        )),
        (None, None) => Some(Finding::cannot_tell(
            NAME,
            format!("{asked}, but libfabric.so.1 is not on the library path"),
            "load the MPI library's module first",
        )),
    }
}

/// Names a directory that has the library, if a usual one does.
fn supply(library: &str, variable: &str) -> String {
    let homes = ["UCX_HOME", "UCX_DIR", "HPCX_UCX_DIR", "EBROOTUCX"]
        .into_iter()
        .filter_map(crate::machine::variable);
    let patterns = homes.map(|home| glob::Pattern::escape(&home)).chain([
        "/opt/*".into(),
        "/opt/*/ucx".into(),
        "/usr/local".into(),
    ]);
    let mut found = patterns.flat_map(|home| {
        glob::glob(&format!("{home}/lib*/{}", glob::Pattern::escape(library)))
            .into_iter()
            .flatten()
            .flatten()
    });
    match found.next().as_deref().and_then(Path::parent) {
        Some(directory) => {
            format!(
                "export LD_LIBRARY_PATH={}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}",
                quoted(directory.display())
            )
        }
        None => format!(
            "unset {variable}  # or install {library} and add its directory to LD_LIBRARY_PATH"
        ),
    }
}
