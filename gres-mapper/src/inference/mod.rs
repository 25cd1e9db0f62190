//! Infers, from inside a task, the facts that the plugin gets from `slurmstepd`.
//!
//! `gpu-remap exec`, `show` and `doctor` gather a [`Process`] and its [`NodeView`]. The rest is pure.

mod claim;
mod cpus;
mod decision;
mod expected;
mod inferred;
mod narrowed;
mod node_view;
mod peers;
mod task;
mod uuids;
mod worker;

pub use claim::{Claim, ClaimableGpu};
pub use expected::{ExpectedGpu, are_distributed};
pub use inferred::Inferred;
pub use node_view::{CpuView, HostFacts, NodeView};
pub use peers::{PeerReport, PeerSummary};
pub use task::SlurmTask;
pub use uuids::adopt_names;
pub use worker::Worker;

use crate::mapping::{Record, after_launch, disown, is_ours};
use crate::model::variables::{Use, use_of};
use crate::slurm::Forwarded;
use crate::{Change, Environment, Mode, Request};

/// What a process knows about itself.
pub struct Process {
    /// Its environment.
    pub env: Environment,
    /// The variables that were corrected in `env`, because a launcher had copied them from another node.
    pub restored: Vec<Change>,
    /// `None` outside a Slurm job.
    pub slurm: Option<SlurmTask>,
    /// What the plugin or an earlier `exec` did in this very task.
    pub record: Option<Record>,
    /// Its rank under `mpirun` or `torchrun`.
    pub worker: Option<Worker>,
    /// The GPU that it has claimed, which takes the place of a rank.
    pub claim: Option<Claim>,
}

impl Process {
    /// The process with this environment, in this Slurm task.
    pub fn of(env: Environment, slurm: Option<SlurmTask>) -> Self {
        Self::in_task(env, slurm, &Environment::default())
    }

    /// Like [`Self::of`], where the Slurm task's first environment, `at_start`, is known.
    pub fn in_task(mut env: Environment, slurm: Option<SlurmTask>, at_start: &Environment) -> Self {
        let record = Record::read(&env).filter(|record| record.is_from_task(&env));
        // A launcher's variables count only if the launcher runs inside the task. Others were inherited.
        let is_in_task = |worker: &Worker| {
            slurm
                .as_ref()
                .is_none_or(|task| !task.is_this_process && (task.tasks == 1 || worker.size > 0))
        };
        let found = Worker::in_task(&env, at_start).filter(is_in_task);
        let mapped = record.as_ref().and_then(Worker::in_record);
        let worker = found
            .filter(|found| !mapped.is_some_and(|mapped| mapped.has_launcher_of(*found)))
            .or(mapped);
        if worker.is_some_and(Worker::is_torchruns) {
            // torchrun may have set the same values as we did.
            disown(&mut env, |name| use_of(name) == Some(Use::AlsoTorchruns));
        }
        Self {
            env,
            restored: Vec::new(),
            slurm,
            record,
            worker,
            claim: None,
        }
    }

    /// Whether this process already has the mapping of `request`.
    pub fn is_mapped_with(&self, request: Request) -> bool {
        self.claim.is_none()
            && self
                .own_record()
                .is_some_and(|record| record.request == request)
    }

    /// Whether `request` needs a rank, and nothing numbers this process among the others that its script may start.
    pub fn lacks_rank_for(&self, request: Request) -> bool {
        let is_from_script =
            |task: &SlurmTask| task.is_job || (task.tasks == 1 && !task.is_this_process);
        matches!(request.mode(), Mode::ByRank | Mode::PerTask)
            && self.worker.is_none()
            && self.claim.is_none()
            && self.slurm.as_ref().is_none_or(is_from_script)
    }

    /// In a shell that has `torch` or `local-rank`, our `LOCAL_RANK=0` looks like the one that a script gives its first
    /// worker. A process that is asked for a new placement is that worker.
    pub fn adopt_local_rank(&mut self, request: Request) {
        let is_new = !self.is_mapped_with(request) && !request.torch;
        if is_new
            && self.record.is_some()
            && self.lacks_rank_for(request)
            && is_ours(&self.env, "LOCAL_RANK")
        {
            disown(&mut self.env, |name| name == "LOCAL_RANK");
            self.worker = Worker::of(&self.env);
        }
    }

    /// The record, if it was made for this process and not for the launcher that started it.
    pub fn own_record(&self) -> Option<&Record> {
        self.record
            .as_ref()
            .filter(|record| Worker::in_record(record) == self.worker)
    }

    /// Whether `srun` has the plugin and this node lacks it. A node's plugin removes this variable.
    pub fn lacks_plugin(&self) -> bool {
        self.slurm.is_some() && self.env.get(Forwarded::EXPECTED).is_some()
    }

    /// Its environment without the variables that a mapping added.
    pub fn without_own_mapping(&self) -> Environment {
        self.env.with(&after_launch(&self.env))
    }

    /// How many GPUs its Slurm step has on this node.
    pub fn gpu_count(&self) -> usize {
        self.env.number("SLURM_GPUS_ON_NODE").unwrap_or(0)
    }

    /// Its rank among the processes that share the node's GPUs.
    pub fn local_rank(&self) -> usize {
        self.worker
            .map(|worker| worker.rank)
            .or(self.slurm.as_ref().map(|task| task.rank))
            .unwrap_or(0)
    }

    /// How many such processes there are; 0 if their launcher does not say.
    pub fn local_size(&self) -> usize {
        self.worker
            .map(|worker| worker.size)
            .or(self.slurm.as_ref().map(|task| task.tasks))
            .unwrap_or(1)
    }
}
