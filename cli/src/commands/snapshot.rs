//! `gpu-remap snapshot`: writes the node's facts, which `explain` reads back.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use gres_mapper::snapshot::{MAX_BYTES, Snapshot};
use gres_mapper::{CpuSet, Error, ErrorKind, Node, SlurmVersion};
use node_probe::Probe;

use crate::machine::{self, Files, NO_GPU};
use crate::output::print_json;
use crate::verdict::{Failure, Verdict};

pub fn run(options: &Files, probe: &Probe) -> Verdict {
    let gpus = probe.gpus()?;
    if gpus.is_empty() {
        return Err(Failure::found(NO_GPU, "run this on a GPU node"));
    }
    let mut node = if machine::slurm_conf(probe).is_ok() || options.gres_conf.is_some() {
        let files = machine::slurm_files(probe, options, &gpus)?;
        let cores = probe.cores();
        let mut node = probe.configured(gpus, &files);
        for (gres, managed) in node.gres.iter_mut().zip(&files.managed) {
            if cores.is_empty() {
                break;
            }
            let listed = managed
                .line
                .and_then(|line| files.gres.lines[line].cores.as_ref());
            // Slurm folds cores that a node lacks onto those that it has.
            let cpus = listed
                .into_iter()
                .flat_map(CpuSet::iter)
                .flat_map(|core| cores[core as usize % cores.len()].cpus.iter());
            gres.cpus = cpus.collect();
        }
        node
    } else {
        Node::with_gpus(gpus)
    };
    machine::add_topology_and_ports(probe, &mut node);
    node.cores = probe.threads_of(&probe.online_cpus());
    print_json(&Snapshot::new(node, machine::slurm_version()), true)?;
    Ok(true)
}

/// Reads a snapshot, from standard input if `path` is `-`.
pub fn read(path: &Path) -> Result<(Node, Option<SlurmVersion>), Failure> {
    let refusal = |error: Error| Failure::Usage(error.at(path.display()));
    let mut bytes = Vec::new();
    let mut fill =
        |source: &mut dyn Read| source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    let filled = if path == Path::new("-") {
        fill(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| fill(&mut file))
    };
    filled.map_err(|error| {
        refusal(Error::new(
            ErrorKind::InvalidInput,
            format!("cannot read it: {error}"),
        ))
    })?;
    let snapshot = Snapshot::parse(&bytes).map_err(refusal)?;
    Ok((snapshot.node, snapshot.slurm))
}
