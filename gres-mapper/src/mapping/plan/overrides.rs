//! What `gpu-remap exec` has worked out for itself, from inside a task. The plugin overrides nothing.

use crate::GresIndex;

/// The results of `inference` that the mapping takes in place of its own.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Overrides {
    /// The number of the step's GPUs that are not in `Step::gpus`, because Slurm hides them from this task.
    pub(crate) unseen_gpus: usize,
    /// The GPUs that Slurm bound to the task, where its variables no longer say so.
    pub(crate) bound_gpus: Option<Vec<GresIndex>>,
    /// What the numbers in the task's `SLURM_STEP_GPUS` mean, judged together with those of its peers.
    pub(crate) meaning: Option<Meaning>,
    /// A warning for the case that `meaning` is used, if it is not certain.
    pub(crate) doubt_about_meaning: Option<String>,
    /// Whether the task's script has chosen `bound_gpus` itself. The task then keeps its GPU variables.
    pub(crate) keeps_variables: bool,
    /// Whether all the node's tasks are known to be able to open all the step's GPUs.
    pub(crate) none_is_confined: bool,
    /// Whether `Step::gpus` has only the GPUs that are bound to this task. Its peers then know other GPUs.
    pub(crate) knows_only_bound_gpus: bool,
    /// Whether the GRES indices are made up, as in a container without Slurm's files.
    pub(crate) lacks_indices: bool,
    /// Set for a worker of `mpirun` or `torchrun`, whose rank is not the rank of its Slurm task.
    pub(crate) worker: Option<WorkerFacts>,
    /// Set under `exec --claim`. The ranks then fill the step's GPUs in order, with this many on each.
    pub(crate) runs_on_each_gpu: Option<usize>,
}

impl Overrides {
    pub(crate) fn none() -> &'static Self {
        static NONE: std::sync::LazyLock<Overrides> = std::sync::LazyLock::new(Overrides::default);
        &NONE
    }
}

/// What the numbers in a bound task's `SLURM_STEP_GPUS` stand for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Meaning {
    /// GRES indices.
    Indices,
    /// Positions in the step's list of GPUs, as under `allow-task-sharing`.
    Positions,
    /// Only how many GPUs the task has. Slurm believes that each task is confined, and lists the step's first GPUs for all.
    OnlyCount,
}

/// What a launcher has told one of its workers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct WorkerFacts {
    /// The launcher's name and the worker's local rank, as text for the record.
    pub name: String,
    /// The worker's rank among the workers of all nodes, and the number of those workers.
    pub rank: Option<usize>,
    pub size: Option<usize>,
    /// The number of workers on this node.
    pub local_size: Option<usize>,
}
