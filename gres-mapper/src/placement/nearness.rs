//! Whether a task runs near its GPUs.

use super::distance::{self, REMOTE};
use crate::{Advice, CpuSet, Locality, Node};

/// How near a task's CPUs are to its GPUs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Nearness {
    cpus: CpuSet,
    /// How many CPUs are local to one of the GPUs, and how many are on a socket without any of the GPUs.
    local: u32,
    remote: u32,
    pub(super) remedy: Option<Advice>,
}

impl Nearness {
    /// For a task on `cpus` whose own GPUs are `gpus`. `None` if the node does not tell.
    pub fn of(node: &Node, cpus: &CpuSet, gpus: &[&Locality]) -> Option<Self> {
        let near = cpus_near(node, gpus);
        if near.is_empty() || cpus.is_empty() {
            return None;
        }
        Some(Self {
            cpus: cpus.clone(),
            local: cpus.overlap(&near),
            remote: remote_among(node, &cpus.without(&near), gpus).len(),
            remedy: None,
        })
    }

    /// Whether at least half its CPUs are local to its GPUs, and none is on another socket.
    pub fn is_near(&self) -> bool {
        2 * self.local >= self.cpus.len() && self.remote == 0
    }

    pub(crate) fn is_all_remote(&self) -> bool {
        self.remote == self.cpus.len()
    }

    /// For a far task, what would bring it near, or why it is far.
    pub fn remedy(&self) -> Option<&str> {
        Some(&self.remedy.as_ref()?.with_plugin)
    }

    /// The note that `show` and `doctor` print for a far task.
    pub fn note(&self) -> Option<Advice> {
        Some(self.remedy.as_ref()?.after("far from the GPU: "))
    }

    /// Says where the task runs and, if it is far, what would bring it near. The text follows the task's name.
    pub fn description(&self) -> Advice {
        let count = self.cpus.len();
        let noun = if count == 1 { "CPU" } else { "CPUs" };
        let verdict = if self.is_near() { "near" } else { "far from" };
        let mut text = format!(
            "runs on {noun} {}, {verdict} its GPU ({} of {count} local",
            self.cpus, self.local
        );
        if self.remote > 0 {
            text += &format!(", {} on another socket", self.remote);
        }
        match &self.remedy {
            Some(remedy) => remedy.after(&format!("{text}); ")),
            None => format!("{text})").into(),
        }
    }
}

/// Those of `cpus` that are on a socket with none of the `gpus`.
fn remote_among(node: &Node, cpus: &CpuSet, gpus: &[&Locality]) -> CpuSet {
    let mut remote = CpuSet::default();
    for domain in node
        .domains
        .iter()
        .filter(|domain| domain.cpus.overlap(cpus) > 0)
    {
        let here = domain.cpus.intersection(cpus);
        let distances = distance::from_cpus(node, [&here], gpus);
        if distances
            .iter()
            .all(|hundredths| *hundredths >= REMOTE * 100)
        {
            remote = remote.with(&here);
        }
    }
    remote
}

/// The largest part of `cpus` on which a task is near its `gpus`. If no CPU is local, all of `cpus`.
pub(super) fn near_part(node: &Node, cpus: &CpuSet, gpus: &[&Locality]) -> CpuSet {
    if Nearness::of(node, cpus, gpus)
        .is_none_or(|nearness| nearness.is_near() || nearness.local == 0)
    {
        return cpus.clone();
    }
    let local = cpus.intersection(&cpus_near(node, gpus));
    let others = cpus.without(&local);
    let mut part = local.clone();
    for core in node.cores_among(&others.without(&remote_among(node, &others, gpus))) {
        if part.len() + core.len() <= 2 * local.len() {
            part = part.with(&core);
        }
    }
    part
}

pub(super) fn cpus_near(node: &Node, gpus: &[&Locality]) -> CpuSet {
    gpus.iter()
        .map(|gpu| node.cpus_near(gpu))
        .fold(CpuSet::default(), CpuSet::with)
}
