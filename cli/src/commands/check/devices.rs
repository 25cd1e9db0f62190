//! Whether Slurm manages the devices that are there, and keeps jobs to their own.

use gres_mapper::Node;
use gres_mapper::text::printable;
use node_probe::{Probe, SlurmFiles};

use super::Report;
use crate::output::finding::Finding;

pub(super) fn check(probe: &Probe, node: &Node, files: &SlurmFiles, report: &mut Report) {
    for ((index, gres), managed) in node.indexed().zip(&files.managed) {
        let place = managed
            .line
            .map_or("AutoDetect", |line| &files.gres.lines[line].place);
        let absent = managed.files.iter().find(|path| !probe.exists(path));
        let (path, fault) = match (absent, node.gpu_of(gres)) {
            (Some(path), _) => (path, "does not exist"),
            (None, None) => (&managed.files[0], "is no GPU that a driver reports"),
            (None, Some(_)) => continue,
        };
        report.findings.push(Finding::new(
            "missing-device",
            format!("{place}: GPU {index} is {}, which {fault}", printable(path)),
            "bring the GPU back, or correct File= (for AMD and Intel, name /dev/dri/renderD*) and Gres= in slurm.conf",
        ));
    }
    let declared = files.slurm.gpu_count();
    if declared > node.gres.len() {
        let evidence = format!(
            "slurm.conf counts {declared} GPUs, but only {} have a device file",
            node.gres.len()
        );
        if node.gres.iter().all(|gres| !gres.is_instance()) && super::gres::detects(files) {
            report.notes.push(format!(
                "{evidence} that can be seen from here, as is usual with MIG"
            ));
        } else {
            report.findings.push(Finding::new(
                "missing-device",
                evidence,
                "add File= in gres.conf, or correct Gres=",
            ));
        }
    }

    let is_managed_vendor = |vendor| {
        node.gres
            .iter()
            .filter_map(|gres| node.gpu_of(gres))
            .any(|gpu| gpu.vendor == vendor)
    };
    for gpu in node
        .gpus
        .iter()
        .filter(|gpu| node.gres.is_empty() || is_managed_vendor(gpu.vendor))
    {
        if node
            .gres
            .iter()
            .all(|gres| !gres.files.contains(&gpu.file()))
        {
            report.findings.push(Finding::new(
                "unmanaged-device",
                format!(
                    "Slurm does not manage {} ({}), so jobs can open it and it shifts their ordinals",
                    gpu.file(),
                    gpu.pci
                ),
                if node.constrained {
                    "add it to gres.conf and to Gres= in slurm.conf, or set default=repair in plugstack.conf"
                } else {
                    "add it to gres.conf and to Gres= in slurm.conf; or turn ConstrainDevices on, and set default=repair in plugstack.conf"
                },
            ));
        }
    }
}

pub(super) fn check_confinement(files: &SlurmFiles, report: &mut Report) {
    let needs = [
        (
            files.constrain_devices,
            "ConstrainDevices=yes in cgroup.conf",
        ),
        (
            files.slurm.task_cgroup,
            "task/cgroup in TaskPlugin= of slurm.conf",
        ),
    ];
    let lacking: Vec<&str> = needs
        .iter()
        .filter(|(has, _)| !has)
        .map(|(_, setting)| *setting)
        .collect();
    if !lacking.is_empty() {
        let evidence = "every job can open every GPU, and only Slurm's numbers keep jobs apart";
        report.findings.push(Finding::new(
            "unconstrained",
            evidence,
            format!("set {}", lacking.join(" and ")),
        ));
    }
}
