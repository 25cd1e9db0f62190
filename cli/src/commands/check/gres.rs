//! Whether `gres.conf` has the GPUs in their runtime's order, each with its own cores.

use gres_mapper::{CpuSet, Gpu, GresIndex, Node};
use node_probe::{Core, Probe, SlurmFiles};
use slurm_conf::{AutoDetect, GresLine, Managed};

use super::Report;
use crate::output::finding::Finding;
use crate::output::listed;

/// One GRES index whose GPU is present.
struct Entry<'a> {
    index: GresIndex,
    /// The GPU's place in its runtime's order.
    place: usize,
    gpu: &'a Gpu,
    managed: &'a Managed,
    line: Option<&'a GresLine>,
    /// What `Cores=` should be, if that can be told.
    cores: Option<CpuSet>,
}

pub(super) fn detects(files: &SlurmFiles) -> bool {
    files.gres.auto_detect != AutoDetect::Off
}

pub(super) fn check(probe: &Probe, node: &Node, files: &SlurmFiles, report: &mut Report) {
    let cores = probe.cores();
    let entries = node
        .indexed()
        .zip(&files.managed)
        .filter_map(|((index, gres), managed)| {
            let (place, gpu) = node
                .gpus
                .iter()
                .enumerate()
                .find(|(_, gpu)| gres.files.contains(&gpu.file()))?;
            let line = managed.line.map(|line| &files.gres.lines[line]);
            Some(Entry {
                index,
                place,
                gpu,
                managed,
                line,
                cores: local_cores(gpu, files, &cores),
            })
        });
    let mut entries: Vec<Entry> = entries.collect();
    let lacks_device = entries.len() < node.gres.len();
    let misordered = order(&entries, files)
        .map(|finding| report.findings.push(finding))
        .is_some();

    let mut wrong_cores = false;
    for entry in &entries {
        let Some((line, expected)) = entry.line.zip(entry.cores.as_ref()) else {
            continue;
        };
        // A site may narrow a socket down to the GPU's own NUMA domain.
        if let Some(cores) = line
            .cores
            .as_ref()
            .filter(|cores| cores.overlap(expected) < cores.len())
        {
            wrong_cores = true;
            report.findings.push(Finding::new(
                "gres-cores",
                format!(
                    "{}: {} has Cores={cores}, but hangs off cores {expected}",
                    line.place,
                    entry.gpu.file()
                ),
                "use the corrected lines below",
            ));
        }
    }
    if misordered || wrong_cores || lacks_device {
        entries.sort_by_key(|entry| entry.place);
        report.gres_conf = entries.iter().map(corrected).collect();
    }
}

fn order(entries: &[Entry], files: &SlurmFiles) -> Option<Finding> {
    let [early, late] = entries
        .windows(2)
        .find(|pair| pair[0].place > pair[1].place)?
    else {
        return None;
    };
    let evidence = format!(
        "GRES order is not the runtime's: GPU {} is {} but GPU {} is {}, so Slurm's numbers name other GPUs than it meant",
        early.index, early.gpu.pci, late.index, late.gpu.pci
    );
    let mut sorted: Vec<&Entry> = entries.iter().collect();
    sorted.sort_by_key(|entry| entry.place);
    let runs: Vec<(&str, usize)> = sorted
        .chunk_by(|a, b| a.managed.kind == b.managed.kind)
        .map(|run| (run[0].managed.kind.as_deref().unwrap_or(""), run.len()))
        .collect();
    let takes_turns =
        (0..runs.len()).any(|at| runs[..at].iter().any(|(kind, _)| *kind == runs[at].0));
    let remedy = if takes_turns {
        "use AutoDetect=nvml, rsmi or oneapi: without it Slurm groups GPUs by type, and here the types take turns"
            .into()
    } else if detects(files) {
        "set AutoDetect=off for this node, and use the corrected lines below".into()
    } else if runs.len() > 1 {
        let gres = listed(
            runs.iter()
                .map(|(kind, count)| format!("gpu:{kind}:{count}")),
        );
        format!("use the corrected lines below, and Gres={gres} in slurm.conf")
    } else {
        "use the corrected lines below".into()
    };
    Some(Finding::new("gres-order", evidence, remedy))
}

/// The cores of the sockets that a GPU hangs off, as Slurm counts them.
fn local_cores(gpu: &Gpu, files: &SlurmFiles, cores: &[Core]) -> Option<CpuSet> {
    let declared = files
        .slurm
        .sockets
        .zip(files.slurm.cores_per_socket)
        .filter(|(_, each)| (1..=8192).contains(each));
    let near = (0..)
        .zip(cores)
        .filter(|(_, core)| core.cpus.overlap(&gpu.locality.cpus) > 0);
    let local: CpuSet = match declared {
        // With config_overrides, Slurm's sockets are not the machine's. Each stands for a NUMA domain then.
        Some((sockets, each)) if sockets as usize * each as usize > cores.len() => {
            let socket = gpu.locality.numa.filter(|numa| *numa < sockets.min(8192))?;
            (socket * each..(socket + 1) * each).collect()
        }
        Some((_, each)) => near
            .flat_map(|(at, _): (u32, _)| at / each * each..(at / each + 1) * each)
            .collect(),
        None => {
            let sockets: Vec<u32> = near.map(|(_, core)| core.socket).collect();
            (0..)
                .zip(cores)
                .filter(|(_, core)| sockets.contains(&core.socket))
                .map(|(at, _)| at)
                .collect()
        }
    };
    Some(local).filter(|local| !local.is_empty())
}

/// `Links=` is left out, since it counts GPUs in the old order.
fn corrected(entry: &Entry) -> String {
    let key = if entry.managed.files.len() > 1 {
        "MultipleFiles"
    } else {
        "File"
    };
    let fields = [
        ("Type", entry.managed.kind.clone()),
        (key, Some(entry.managed.files.join(","))),
        ("Cores", entry.cores.as_ref().map(ToString::to_string)),
        ("Flags", entry.line.and_then(|line| line.flags.clone())),
    ];
    let fields = fields
        .into_iter()
        .filter_map(|(key, value)| Some(format!(" {key}={}", value?)));
    fields.fold("Name=gpu".to_owned(), |line, field| line + &field)
}
