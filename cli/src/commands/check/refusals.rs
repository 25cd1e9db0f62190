//! What would stop `slurmd` from starting, or the plugin from mapping.

use gres_mapper::{ErrorKind, GresSet, Node, Request, Step};
use node_probe::SlurmFiles;
use slurm_conf::GresLine;

use super::Report;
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
    let cause = first.to_string();
    let cause = cause.split(';').next().unwrap_or("");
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
