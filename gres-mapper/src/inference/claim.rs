//! A run of `exec --claim`. It has no rank, so it is mapped as one of the workers that would fill all its GPUs.

use super::Process;
use super::inferred::Inferred;
use super::node_view::NodeView;
use super::worker::Worker;
use crate::mapping::WorkerFacts;
use crate::slurm::Binding;
use crate::{CpuSet, Error, GresIndex, PciAddress, Request};

/// A GPU that a run may claim.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClaimableGpu {
    index: GresIndex,
    /// The same in every process on the node: the PCI address, and the UUID of a MIG instance.
    pub identity: (Option<PciAddress>, Option<String>),
}

/// What a run has claimed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claim {
    /// All the GPUs that it could have claimed.
    pub gpus: Vec<ClaimableGpu>,
    /// The position of its GPU in `gpus`.
    pub chosen: usize,
    /// Its number among the runs on that GPU, from 0.
    pub slot: usize,
    /// The most runs on one GPU.
    pub limit: Option<usize>,
}

impl Claim {
    /// Holds the PID of the run that has a claim.
    pub const VARIABLE: &str = "GPU_REMAP_CLAIM";
}

impl Process {
    /// The GPUs that this process may use. There is at least one.
    pub fn claimable_gpus(&self, here: &NodeView) -> Result<Vec<ClaimableGpu>, Error> {
        self.verify_lists(here)?;
        let indices = match self.narrowed(here, &self.as_lone_or_slurm_task(here)?) {
            Some(chosen) => chosen,
            None => self.launchers_gpus(here)?,
        };
        if indices.is_empty() {
            return Err(Error::invalid(
                "there is no GPU to claim",
                "ask for GPUs with --gpus, and do not hide them with a variable such as CUDA_VISIBLE_DEVICES",
            ));
        }
        let all = self.sharing(indices, 1, 0, here);
        let mapping = all.map(&here.node, Request::default())?;
        let gpus = mapping.gpus.iter().map(|allocated| ClaimableGpu {
            index: allocated.index,
            identity: (
                allocated.gpu.map(|gpu| gpu.pci),
                allocated
                    .gres
                    .uuid
                    .clone()
                    .filter(|_| allocated.gres.is_instance()),
            ),
        });
        Ok(gpus.collect())
    }

    /// The CPUs that the runs divide, if no launcher has started them. Slurm's tasks that may all claim any of the
    /// step's GPUs divide the step's CPUs.
    pub fn cpus_for_runs(&self, here: &NodeView) -> CpuSet {
        let has_peers = self.slurm.as_ref().is_some_and(|task| task.tasks > 1);
        if has_peers && self.record.is_none() && Binding::of_task(&self.env) == Binding::None {
            here.cpus.cpuset.clone()
        } else {
            here.cpus.own.clone()
        }
    }

    pub(super) fn as_run(&self, claim: &Claim, here: &NodeView) -> Inferred {
        let indices: Vec<GresIndex> = claim.gpus.iter().map(|gpu| gpu.index).collect();
        let own = indices[claim.chosen];
        // Without a limit, the runs on one GPU all get that GPU's share of the CPUs.
        let each = claim.limit.unwrap_or(1);
        let position = indices.iter().filter(|index| **index < own).count();
        let size = indices.len() * each;
        let facts = WorkerFacts {
            name: Worker::CLAIMED.to_string(),
            rank: None,
            size: None,
            local_size: claim.limit.map(|_| size),
        };
        let mut inferred = self.as_worker(
            indices,
            size,
            position * each + claim.slot % each,
            facts,
            here,
        );
        inferred.overrides.bound_gpus = Some(vec![own]);
        inferred.overrides.runs_on_each_gpu = Some(each);
        inferred
    }
}
