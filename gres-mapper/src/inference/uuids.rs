//! Learns from a process's variables whether Slurm names GPUs by UUID. Slurm's files may not say that.

use super::Process;
use crate::model::numbers::MAX_GRES;
use crate::slurm::adopt_uuids;
use crate::{Gres, GresIndex, Node};

/// Gives the node's GPUs the names that Slurm uses for them.
pub fn adopt_names(node: &mut Node, process: &Process) {
    let Some(list) = process.env.get("CUDA_VISIBLE_DEVICES") else {
        return;
    };
    let gpus: Vec<GresIndex> = match (&process.record, &process.slurm) {
        (Some(record), _) => record.seen.to_vec(),
        (None, Some(task)) => task.listed_by_slurm(&process.env).to_vec(),
        (None, None) => (0..MAX_GRES)
            .zip(list.split(','))
            .map(|(at, _)| GresIndex(at))
            .collect(),
    };
    let is_as_slurm_left_it = process.slurm.is_some() && process.record.is_none();
    if list.split(',').all(|name| name.starts_with("MIG-")) {
        adopt_unlisted_instances(node, &gpus, list);
    } else if is_as_slurm_left_it && list.split(',').all(|name| name.starts_with("GPU-")) {
        adopt_whole_gpus(node, &gpus, list);
    }
}

/// MIG instances that `AutoDetect` found are not in `gres.conf`, so only their UUIDs are known.
fn adopt_unlisted_instances(node: &mut Node, gpus: &[GresIndex], list: &str) {
    let is_listed = |name: &str| {
        node.gres
            .iter()
            .any(|gres| gres.uuid.as_deref() == Some(name))
    };
    let Some(last) = gpus.iter().max() else {
        return;
    };
    if list.split(',').all(is_listed) || last.0 >= MAX_GRES {
        return;
    }
    let nameless = vec![Gres::new(Vec::new()); last.0 as usize + 1];
    let listed = std::mem::replace(&mut node.gres, nameless);
    if !adopt_uuids(node, gpus, list) {
        node.gres = listed;
    }
}

/// A bound task's variables have only its own GPUs. If those are UUIDs, Slurm uses UUIDs for all the node's GPUs.
fn adopt_whole_gpus(node: &mut Node, gpus: &[GresIndex], list: &str) {
    if node.gres.iter().any(|gres| gres.uuid.is_some()) || !adopt_uuids(node, gpus, list) {
        return;
    }
    for at in 0..node.gres.len() {
        node.gres[at].uuid = node.gpu_of(&node.gres[at]).and_then(|gpu| gpu.uuid.clone());
    }
}
