//! What would stop `slurmd` from starting, or the plugin from mapping.

use std::path::Path;

use gres_mapper::text::printable;
use gres_mapper::{ErrorKind, GresSet, Node, Request, Step, Vendor};
use node_probe::{Probe, SlurmFiles};
use slurm_conf::{AutoDetect, GresLine, constrains_devices};

use super::Report;
use super::plugstack::plugin_directories;
use crate::output::finding::Finding;

const ENV_FLAGS: [&str; 5] = [
    "no_gpu_env",
    "nvidia_gpu_env",
    "amd_gpu_env",
    "intel_gpu_env",
    "opencl_env",
];

pub(super) fn by_slurmd(files: &SlurmFiles, report: &mut Report) {
    let lines = &files.gres.lines;
    let has_file = |line: &GresLine| line.gpus.iter().any(|files| !files.is_empty());
    let first_flags = lines.iter().map(env_flags).find(|flags| !flags.is_empty());
    for line in lines {
        let flags = env_flags(line);
        let has_multiple = line
            .source
            .settings
            .iter()
            .any(|(key, _)| *key == "MultipleFiles");
        let (fault, remedy) = if has_file(line) != has_file(&lines[0]) {
            (
                "only some of the node's lines have File=",
                "give every line one",
            )
        } else if line.kind.is_some() != lines[0].kind.is_some() {
            (
                "only some of the node's lines have Type=",
                "give every line one, or none",
            )
        } else if !has_file(line) && line.kind.is_none() && line.place != lines[0].place {
            (
                "this line duplicates an earlier Name=gpu line, since neither has File= or Type=",
                "remove the duplicate line",
            )
        } else if has_multiple && line.gpus[0].len() == 1 {
            ("MultipleFiles= names one file", "use File=")
        } else if flags.len() > 1 && flags[0] == ENV_FLAGS[0] {
            (
                "Flags= has no_gpu_env beside a vendor's",
                "keep one or the other",
            )
        } else if !flags.is_empty() && first_flags.as_ref() != Some(&flags) {
            (
                "Flags= differs from an earlier line's",
                "give every line the same",
            )
        } else {
            continue;
        };
        let evidence = format!("{}: {fault}, so slurmd will not start", line.place);
        return report
            .findings
            .push(Finding::new("gres-refused", evidence, remedy));
    }
}

/// Finds invisible characters. Our parsers ignore them, but Slurm's do not.
pub(super) fn of_text(
    probe: &Probe,
    slurm_conf: &str,
    gres_conf: Option<&Path>,
    report: &mut Report,
) {
    let mut load = probe.loader(slurm_conf);
    let mut load_and_look = |file: &str| {
        let text = load(file)?;
        let is_hidden = |c: char| c == '\u{feff}' || (c.is_whitespace() && !c.is_ascii());
        let mut lines = (1..).zip(
            text.lines()
                .map(|line| line.split('#').next().unwrap_or("")),
        );
        if let Some((number, line)) = lines.find(|(_, line)| line.contains(is_hidden)) {
            let what = if line.contains('\u{feff}') {
                "a byte-order mark"
            } else {
                "a non-breaking or other special space"
            };
            report.findings.push(Finding::new(
                "file-refused",
                format!(
                    "{}:{number}: Slurm cannot use this line, which has {what}",
                    printable(file)
                ),
                "type it again with plain spaces, and save the file with no byte-order mark",
            ));
        }
        Ok(text)
    };
    let gres_conf = gres_conf
        .and_then(|path| std::path::absolute(path).ok())
        .unwrap_or("gres.conf".into());
    for file in [slurm_conf, &gres_conf.to_string_lossy(), "cgroup.conf"] {
        // This reads any of them, with all that it includes. Two need not exist.
        let _ = constrains_devices(file, &mut load_and_look);
    }
}

/// Slurm accepts the name of a resource in capitals, but then does not match it with its devices.
pub(super) fn of_capitals(files: &SlurmFiles) -> Option<Finding> {
    let has_capitals = |name: &str| {
        let lower = name.to_ascii_lowercase();
        name != lower && ["gpu", "shard", "mps"].contains(&lower.as_str())
    };
    let gres = &files.gres;
    // Detection replaces the GPUs' own lines.
    let of_gpus = gres
        .lines
        .iter()
        .filter(|_| !super::gres::detects(files))
        .filter_map(|line| {
            let (_, name) = line
                .source
                .settings
                .iter()
                .find(|(key, _)| *key == "Name")?;
            Some((line.place.as_str(), "Name", name))
        });
    let of_others = gres
        .other_resources
        .iter()
        .map(|line| (line.place.as_str(), "Name", &line.name));
    let declared = files
        .slurm
        .resources
        .iter()
        .map(|name| ("slurm.conf", "Gres", name));
    let (place, key, name) = of_gpus
        .chain(of_others)
        .chain(declared)
        .find(|(.., name)| has_capitals(name))?;
    Some(Finding::new(
        "gres-refused",
        format!("{place}: {key}={name} has capitals, so Slurm finds no such device on the node"),
        format!("write {key}={} in small letters", name.to_ascii_lowercase()),
    ))
}

/// Without detection, each type in `Gres=` must have lines of that type.
pub(super) fn of_types(files: &SlurmFiles) -> Option<Finding> {
    let lines = &files.gres.lines;
    let line = lines.iter().find(|line| line.kind.is_some())?;
    let is_listed = |kind: &str| {
        lines.iter().any(|line| {
            line.kind
                .as_ref()
                .is_some_and(|own| own.eq_ignore_ascii_case(kind))
        })
    };
    let mut declared = files
        .slurm
        .gpus
        .iter()
        .flatten()
        .filter_map(|(kind, _)| kind.as_deref());
    let lacking =
        printable(declared.find(|kind| !is_listed(kind) && !super::gres::detects(files))?);
    let evidence = format!(
        "slurm.conf counts GPUs of type {lacking}, but {} has Type={}, and no line has that type, so Slurm takes the node out of service",
        line.place,
        printable(line.kind.as_ref()?)
    );
    Some(Finding::new(
        "gres-refused",
        evidence,
        "give the GPUs the same type in Gres= and in Type=",
    ))
}

/// Slurm has a plugin for a vendor's library only if it was built with that.
pub(super) fn of_detection(probe: &Probe, files: &SlurmFiles) -> Option<Finding> {
    let (method, instead) = match files.gres.auto_detect {
        AutoDetect::Library(Vendor::Nvidia) => ("nvml", "use AutoDetect=nvidia, or list"),
        AutoDetect::Library(Vendor::Amd) => ("rsmi", "list"),
        AutoDetect::Library(_) => ("oneapi", "list"),
        _ => return None,
    };
    let has = |file: &str| plugin_directories(files).any(|directory| directory.join(file).exists());
    let has_other_list = files
        .gres
        .lines
        .iter()
        .any(|line| line.gpus.iter().any(|gpu| !gpu.is_empty()))
        || probe.exists(&format!("{}/fake_gpus.conf", files.directory));
    if has_other_list || !has("gpu_generic.so") || has(&format!("gpu_{method}.so")) {
        return None;
    }
    Some(Finding::new(
        "gres-refused",
        format!(
            "gres.conf has AutoDetect={method}, but this Slurm has no gpu_{method}.so, and so finds no GPU"
        ),
        format!("{instead} the GPUs with File=, or install that plugin of Slurm's"),
    ))
}

fn env_flags(line: &GresLine) -> Vec<&'static str> {
    let flags = line.flags.as_deref().unwrap_or("").to_ascii_lowercase();
    ENV_FLAGS
        .into_iter()
        .filter(|flag| flags.contains(flag))
        .collect()
}

/// Plans a step on each GPU, by the plugin's own rules. A missing device has its own finding.
pub(super) fn by_plugin(node: &Node, report: &mut Report) {
    let error = |(index, _)| {
        let step = Step::new(GresSet::from_iter([index]), 1);
        gres_mapper::plan(node, &step, Request::default()).err()
    };
    let errors: Vec<_> = node
        .indexed()
        .filter_map(error)
        .filter(|error| error.kind() != ErrorKind::NodeMismatch)
        .collect();
    let Some(first) = errors.first() else {
        return;
    };
    let steps = if errors.len() == node.gres.len() {
        "no step on this node".to_owned()
    } else {
        format!("no step on {} of this node's GPUs", errors.len())
    };
    let cause = first.cause();
    let remedy = if first.kind() == ErrorKind::Configuration {
        "remove this node's Name=gpu lines, and use AutoDetect=nvml"
    } else {
        "set ConstrainDevices=yes in cgroup.conf, and task/cgroup in TaskPlugin="
    };
    report.findings.push(Finding::new(
        "unmappable",
        format!("{steps} can be mapped: {cause}"),
        remedy,
    ));
}
