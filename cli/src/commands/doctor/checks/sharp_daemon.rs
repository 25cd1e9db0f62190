//! Whether the SHARP daemon that the job's library looks for is the one that listens.

use std::path::Path;

use super::{Check, Finding, OwnStep, Symptom};
use crate::elf::{Elf, beginning};
use crate::output::quoted;

const NAME: &str = "sharp-daemon";
const SYSTEM_SHARP: &str = "/opt/mellanox/sharp";
const REQUESTS: [&str; 4] = [
    "HCOLL_ENABLE_SHARP",
    "MV2_ENABLE_SHARP",
    "SHARP_COLL_ENABLE_SAT",
    "NCCL_COLLNET_ENABLE",
];
const LIBRARIES: [&str; 2] = ["libsharp.so", "libsharp_coll.so"];

pub const CHECK: Check = Check {
    name: NAME,
    run: |step| {
        let unknown = |cause| {
            Some(Finding::cannot_tell(
                NAME,
                cause,
                format!("export HPCX_SHARP_DIR={SYSTEM_SHARP}  # or where SHARP is"),
            ))
        };
        examine(step).unwrap_or_else(unknown).into_iter().collect()
    },
    symptoms: &[Symptom {
        text: "Cannot connect to SHArPD",
        cause: "the SHARP library looks for another daemon than the one that runs",
        remedy: |_| {
            "export HPCX_SHARP_DIR=/opt/mellanox/sharp  # the system's SHARP, whose sharpd runs"
                .into()
        },
    }],
};

fn examine(step: &OwnStep) -> Result<Option<Finding>, String> {
    let Some(request) = REQUESTS
        .iter()
        .find(|name| step.number(name).is_some_and(|level| level > 0))
    else {
        return Ok(None);
    };
    let libraries = step.libraries();
    let mut sharp: Vec<Elf> = LIBRARIES
        .iter()
        .filter_map(|name| libraries.find(name).cloned())
        .collect();
    let unlinked = if libraries.find("libsharp").is_none() {
        &LIBRARIES[..]
    } else {
        &[]
    };
    for name in unlinked {
        let name = step
            .variable("HPCX_SHARP_DIR")
            .map_or((*name).to_owned(), |directory| {
                format!("{directory}/lib/{name}")
            });
        let loaded = step.loader.open(&libraries, &name);
        sharp.extend(loaded.objects.get(libraries.objects.len()).cloned());
        loaded.faults.into_iter().next().map_or(Ok(()), Err)?;
    }
    let library = sharp.first().ok_or(format!(
        "{request} asks for SHARP, but no libsharp was found"
    ))?;
    let wanted = sharp
        .iter()
        .map(sockets)
        .collect::<Result<Vec<_>, _>>()?
        .concat();
    let table = beginning(Path::new("/proc/net/unix"), 64 << 20)?;
    let table = String::from_utf8_lossy(&table);
    let names = table
        .lines()
        .filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'));
    let listening: Vec<&str> = names
        .map(|name| name.trim_end_matches('@'))
        .filter(|name| name.starts_with("sharpd"))
        .collect();
    // From SHARP 2.7 there is no daemon, and no socket in the library.
    if wanted.is_empty() || wanted.iter().any(|name| listening.contains(&name.as_str())) {
        return Ok(None);
    }
    let (found, remedy) = match listening.first() {
        Some(other) => (
            format!("the one that listens is {other}"),
            format!("export HPCX_SHARP_DIR={}", quoted(system_sharp(other))),
        ),
        None => (
            "none listens".to_owned(),
            format!("export {request}=0  # until an administrator starts sharpd"),
        ),
    };
    let evidence = format!(
        "{request} asks for SHARP, and {} looks for the daemon {}, but {found}",
        library.path.display(),
        wanted[0]
    );
    Ok(Some(Finding::new(NAME, evidence, remedy)))
}

/// The library's socket names, such as `sharpd_hpcx_2.5.0`. Its functions begin alike, but hold no version.
fn sockets(library: &Elf) -> Result<Vec<String>, String> {
    let has_version = |word: &String| {
        word.rsplit_once('.')
            .is_some_and(|(_, last)| last.starts_with(|c: char| c.is_ascii_digit()))
    };
    Ok(library
        .words("sharpd_")?
        .into_iter()
        .filter(has_version)
        .collect())
}

/// The installation whose library fits the daemon that runs, judging by the daemon's command line.
fn system_sharp(socket: &str) -> String {
    let commands = glob::glob("/proc/[0-9]*/cmdline")
        .into_iter()
        .flatten()
        .flatten();
    let mut homes = commands.filter_map(|path| {
        let line = beginning(&path, 4096).ok()?;
        Some(
            String::from_utf8_lossy(line.split(|byte| *byte == 0).next()?)
                .strip_suffix("/bin/sharpd")?
                .to_owned(),
        )
    });
    let fits = |home: &String| {
        let libraries = LIBRARIES
            .iter()
            .filter_map(|name| Elf::read(&Path::new(home).join("lib").join(name)).ok());
        libraries
            .filter_map(|library| sockets(&library).ok())
            .flatten()
            .any(|name| name == socket)
    };
    homes.find(fits).unwrap_or(SYSTEM_SHARP.to_owned())
}
