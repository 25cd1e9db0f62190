//! The facts that the shared checks judge. They come from doctor's own step, a running job or a job script.

use gres_mapper::{Environment, Request};

use super::launcher::Launcher;

/// One step on one node. A fact that its source cannot know keeps its default, and no check then reports it.
#[derive(Default)]
pub struct Facts {
    /// Whether this is the batch script, and not a step of `srun`.
    pub is_batch: bool,
    pub nodes: usize,
    /// The number of tasks on this node.
    pub tasks: usize,
    /// The number of tasks on all nodes. For the batch script, the number that the job asked for.
    pub all_tasks: usize,
    /// The number of the step's GPUs on this node.
    pub gpus: usize,
    /// The number of GPUs that one task sees.
    pub visible: usize,
    /// The variables of one task, without those that gpu-remap has set.
    pub env: Environment,
    /// The mode and options that the step was mapped with.
    pub request: Option<Request>,
    /// The launcher that each task runs.
    pub launcher: Option<Launcher>,
    /// The program that the batch script runs once, without `srun`.
    pub runs_once: Option<Program>,
    /// Whether the program is known to put all tasks into one NCCL communicator.
    pub is_one_communicator: bool,
    /// The variable in which a script gives every task the same GPU.
    pub pinned: Option<&'static str>,
    /// A variable that a script has set to GPUs which the task does not have, with its value.
    pub unusable_list: Option<(&'static str, String)>,
    /// The number of GPUs that Slurm's defect hides from the tasks.
    pub lost: usize,
    /// What was seen in a running step.
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Mpi,
    Torch,
    Unknown,
}

/// How the processes of a running step use its GPUs and CPUs.
#[derive(Default)]
pub struct Usage {
    /// A GPU that too many processes use while another is idle, and the number of those processes.
    pub crowded: Option<(String, usize)>,
    /// Whether the processes are the workers of a launcher, and not Slurm's tasks.
    pub are_workers: bool,
    pub is_bound: bool,
    /// A GPU that a process uses, and that the job does not have.
    pub foreign: Option<String>,
    /// The number of one task's workers, and the smaller number of CPUs that they share.
    pub few_cpus: Option<(usize, usize)>,
}
