//! Whether Slurm manages the devices that are there, and keeps jobs to their own.

use gres_mapper::text::{listed, printable};
use gres_mapper::{DeviceFile, Gpu, Node};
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
}

/// `elsewhere` are the devices of the host's other Slurm nodes.
pub(super) fn check_unmanaged(
    probe: &Probe,
    node: &Node,
    files: &SlurmFiles,
    elsewhere: &[DeviceFile],
    report: &mut Report,
) {
    let managed: Vec<&Gpu> = node
        .gres
        .iter()
        .filter_map(|gres| node.gpu_of(gres))
        .collect();
    let is_unlisted = |gpu: &&Gpu| {
        let is_of_their_vendor = managed.iter().any(|other| other.vendor == gpu.vendor);
        let is_listed = node
            .gres
            .iter()
            .any(|gres| gres.files.contains(&gpu.file()));
        (is_of_their_vendor || node.gres.is_empty()) && !is_listed
    };
    let denied = denied_as_other_resources(probe, node, files);
    let unlisted = node
        .gpus
        .iter()
        .filter(is_unlisted)
        .filter(|gpu| !denied.contains(&gpu.file()));
    let (theirs, unmanaged): (Vec<&Gpu>, _) =
        unlisted.partition(|gpu| elsewhere.contains(&gpu.file()));
    let named = |gpus: &[&Gpu]| {
        let names = gpus
            .iter()
            .map(|gpu| format!("{} ({})", gpu.file(), gpu.pci));
        names.collect::<Vec<_>>().join(", ")
    };
    if !theirs.is_empty() {
        report.notes.push(format!(
            "another Slurm node on this host has {}, and jobs here can open those too; {}",
            named(&theirs),
            how_to_deny(node, files, &theirs)
        ));
    }
    if unmanaged.is_empty() {
        return;
    }
    let finding = match lacking_gres_key(files, unmanaged.len()) {
        Some(gres) => Finding::new(
            "unmanaged-device",
            format!(
                "gres.conf is for GPUs, but the line of {} in slurm.conf has no Gres= for them",
                files.node
            ),
            format!("add Gres={gres} to that line, with GresTypes=gpu"),
        ),
        None => Finding::new(
            "unmanaged-device",
            format!(
                "Slurm does not manage {}, so jobs can open it and it shifts their ordinals",
                named(&unmanaged)
            ),
            format!(
                "if it is for jobs, add it to gres.conf and to Gres= in slurm.conf. If not, {}",
                how_to_deny(node, files, &unmanaged)
            ),
        ),
    };
    report.findings.push(finding);
}

/// The GPUs that `gres.conf` lists under another name. The device cgroup denies them to a job that does not ask.
fn denied_as_other_resources(probe: &Probe, node: &Node, files: &SlurmFiles) -> Vec<DeviceFile> {
    let lines = files.gres.other_resources.iter();
    let in_force =
        lines.filter(|line| node.constrained && files.slurm.resources.contains(&line.name));
    let paths = in_force.flat_map(|line| &line.files);
    paths.filter_map(|path| probe.device_file(path)).collect()
}

/// With `Flags=explicit`, not even a job with `--exclusive` gets them.
fn how_to_deny(node: &Node, files: &SlurmFiles, gpus: &[&Gpu]) -> String {
    format!(
        "keep jobs away: add the line 'NodeName={} Name=display File={} Flags=explicit' to gres.conf, and in slurm.conf \
         add display to GresTypes= and display:{} to the node's Gres={}",
        files.node,
        listed(gpus.iter().map(|gpu| gpu.file())),
        gpus.len(),
        if node.constrained {
            ""
        } else {
            ". This needs ConstrainDevices=yes in cgroup.conf"
        }
    )
}

/// The value for `Gres=`, where `gres.conf` lists GPUs or would detect so many, and `slurm.conf` counts none.
fn lacking_gres_key(files: &SlurmFiles, detected: usize) -> Option<String> {
    if files.slurm.gpus.is_none() || files.slurm.gpu_count() > 0 {
        return None;
    }
    let mut counts: Vec<(Option<&str>, usize)> = Vec::new();
    for line in &files.gres.lines {
        match counts
            .iter_mut()
            .find(|(kind, _)| *kind == line.kind.as_deref())
        {
            Some((_, count)) => *count += line.gpus.len(),
            None => counts.push((line.kind.as_deref(), line.gpus.len())),
        }
    }
    if counts.is_empty() {
        return super::gres::detects(files).then(|| format!("gpu:{detected}"));
    }
    Some(listed(counts.iter().map(|(kind, count)| match kind {
        Some(kind) => format!("gpu:{kind}:{count}"),
        None => format!("gpu:{count}"),
    })))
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
