//! Whether `gres.conf` has the GPUs in their runtime's order, each with its own cores.

use gres_mapper::slurm::release::WHOLE_SOCKETS;
use gres_mapper::{CpuSet, DeviceFile, Gpu, GresIndex, Node};
use node_probe::{Probe, SlurmFiles};
use slurm_conf::{AutoDetect, GresLine};

use super::sockets::Sockets;
use super::{Report, correction};
use crate::machine;
use crate::output::finding::Finding;
use crate::output::listed;

const USE_LINES: &str = "use the corrected lines below";
const NUMA_AS_SOCKET: &str = "every NUMA domain has a GPU, but Slurm matches cores to GPUs only by socket. Jobs that share \
    this node get nearer cores with SlurmdParameters=numa_node_as_socket; Sockets=, CoresPerSocket= and Cores= must then count domains";

/// One GRES index, with the GPU that it is or was meant to be.
pub(super) struct Entry<'a> {
    index: GresIndex,
    /// The GPU's place in its runtime's order.
    place: usize,
    pub gpu: &'a Gpu,
    pub files: Vec<String>,
    pub kind: Option<&'a str>,
    line: Option<&'a GresLine>,
    /// What `Cores=` should be, if that can be told.
    pub cores: Option<CpuSet>,
}

pub(super) fn detects(files: &SlurmFiles) -> bool {
    files.gres.auto_detect != AutoDetect::Off
}

pub(super) fn check(
    probe: &Probe,
    node: &Node,
    files: &SlurmFiles,
    elsewhere: &[DeviceFile],
    report: &mut Report,
) {
    let cores = probe.cores();
    let sockets = Sockets::new(node, files, &cores);
    if sockets.are_too_coarse(node, files) {
        report.notes.push(NUMA_AS_SOCKET.to_owned());
    }
    let entry = |index: GresIndex, place: usize| {
        let managed = &files.managed[index.0 as usize];
        Entry {
            index,
            place,
            gpu: &node.gpus[place],
            files: managed.files.clone(),
            kind: managed.kind.as_deref(),
            line: managed.line.map(|line| &files.gres.lines[line]),
            cores: sockets.cores_near(&node.gpus[place]),
        }
    };
    let mut entries = Vec::new();
    let mut lacking = Vec::new();
    for (index, gres) in node.indexed() {
        match node
            .gpus
            .iter()
            .position(|gpu| gres.files.contains(&gpu.file()))
        {
            Some(place) => entries.push(entry(index, place)),
            None => lacking.push(index),
        }
    }
    let misorder = misorder(&entries);
    let wrong_cores: Vec<String> = entries
        .iter()
        .filter_map(|entry| wrong_cores(entry, &sockets))
        .collect();
    if misorder.is_none() && wrong_cores.is_empty() && lacking.is_empty() {
        return;
    }

    let mut spares = spares(node, &entries);
    spares.retain(|place| !elsewhere.contains(&node.gpus[*place].file()));
    if spares.len() == lacking.len() {
        for (&index, place) in lacking.iter().zip(spares) {
            entries.push(Entry {
                files: vec![node.gpus[place].file().to_string()],
                ..entry(index, place)
            });
        }
    }
    entries.sort_by_key(|entry| entry.place);
    // Detection would undo a corrected order.
    let stops_detection = detects(files) && (misorder.is_some() || !lacking.is_empty());
    let remedy = match obstacle(node, files, &entries, misorder.is_some()) {
        Some(remedy) => remedy.to_owned(),
        None => match correction::lines(files, &entries, stops_detection) {
            Ok(correction) => {
                report.replaces = correction.replaces;
                report.gres_conf = correction.lines;
                with_order_of_types(files, &entries)
            }
            Err(error) => {
                format!(
                    "give this node lines of its own in gres.conf, keeping the others' order, and check again ({error})"
                )
            }
        },
    };
    report
        .findings
        .extend(misorder.map(|evidence| Finding::new("gres-order", evidence, &remedy)));
    for evidence in wrong_cores {
        report
            .findings
            .push(Finding::new("gres-cores", evidence, &remedy));
    }
}

fn misorder(entries: &[Entry]) -> Option<String> {
    let [early, late] = entries
        .windows(2)
        .find(|pair| pair[0].place > pair[1].place)?
    else {
        return None;
    };
    Some(format!(
        "GRES order is not the runtime's: GPU {} is {} but GPU {} is {}, so Slurm's numbers name other GPUs than it meant",
        early.index, early.gpu.pci, late.index, late.gpu.pci
    ))
}

fn wrong_cores(entry: &Entry, sockets: &Sockets) -> Option<String> {
    let line = entry.line?;
    let cores = line.cores.as_ref()?;
    let has = format!("{}: {} has Cores={cores}", line.place, entry.gpu.file());
    if let Some(near) = entry
        .cores
        .as_ref()
        .filter(|near| cores.overlap(near) < cores.len())
    {
        return Some(format!("{has}, but is attached to cores {near}"));
    }
    let socket = sockets.split_by(cores)?;
    if machine::slurm_version().is_some_and(|slurm| slurm < WHOLE_SOCKETS) {
        return None;
    }
    Some(format!(
        "{has}, which is only part of the socket {socket}; Slurm 24.11 and later take such a node out of service"
    ))
}

/// The places of the unmanaged GPUs that have the same model as a managed one. That excludes a display GPU.
fn spares(node: &Node, entries: &[Entry]) -> Vec<usize> {
    let is_spare = |&place: &usize| {
        let gpu = &node.gpus[place];
        let is_alike = |other: &Gpu| other.vendor == gpu.vendor && other.model == gpu.model;
        let has_its_like = match entries {
            [] => node.gpus.iter().all(is_alike),
            _ => entries.iter().any(|entry| is_alike(entry.gpu)),
        };
        has_its_like && entries.iter().all(|entry| entry.place != place)
    };
    (0..node.gpus.len()).filter(is_spare).collect()
}

/// The remedy to give if no corrected lines would be safe to install.
fn obstacle(
    node: &Node,
    files: &SlurmFiles,
    entries: &[Entry],
    is_misordered: bool,
) -> Option<&'static str> {
    let declared = files.slurm.gpu_count();
    let runs = runs_of_types(entries);
    let take_turns =
        (0..runs.len()).any(|at| runs[..at].iter().any(|(kind, _)| *kind == runs[at].0));
    if node.gres.iter().any(|gres| gres.is_instance())
        || (detects(files) && declared > node.gres.len())
    {
        Some(
            "remove this node's Name=gpu lines, and use AutoDetect=nvml, which knows MIG instances",
        )
    } else if entries.len() < node.gres.len().max(declared) {
        // Slurm takes a node with fewer GPUs than it counts out of service.
        Some("fix the missing device first, and check again")
    } else if take_turns && is_misordered {
        Some(
            "use AutoDetect=nvml, rsmi or oneapi: without it Slurm groups GPUs by type, and here the types take turns",
        )
    } else {
        None
    }
}

fn runs_of_types<'a>(entries: &[Entry<'a>]) -> Vec<(Option<&'a str>, usize)> {
    entries
        .chunk_by(|a, b| a.kind == b.kind)
        .map(|run| (run[0].kind, run.len()))
        .collect()
}

/// Slurm groups GPUs by type, in the order of `Gres=`.
fn with_order_of_types(files: &SlurmFiles, entries: &[Entry]) -> String {
    let runs = runs_of_types(entries);
    let declared = files
        .slurm
        .gpus
        .iter()
        .flatten()
        .map(|(kind, count)| (kind.as_deref(), *count));
    if runs.len() == 1
        || runs.len() != declared.clone().count()
        || declared.eq(runs.iter().copied())
    {
        return USE_LINES.to_owned();
    }
    let gres = listed(
        runs.iter()
            .map(|(kind, count)| format!("gpu:{}:{count}", kind.unwrap_or(""))),
    );
    format!("{USE_LINES}, and list this node's GPUs in slurm.conf as Gres={gres}")
}
