//! The facts about one step on one node, and about one of its tasks.

use std::fmt;
use std::str::FromStr;

use crate::model::numbers::{digits_in, stored_as_text};
use crate::text::printable;
use crate::{CpuSet, DeviceFile, Environment, Error, ErrorKind, GresIndex, GresSet, Vendor};

/// What is the same for all of a step's tasks on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The GPUs allocated to the step on this node.
    pub gpus: GresSet,
    /// How many tasks it has on this node.
    pub tasks: usize,
    /// What those tasks are.
    pub kind: StepKind,
    /// Each task's CPU affinity, by local rank. A task without one is equally near all GPUs.
    pub cpus: Vec<CpuSet>,
    /// How many GPUs each task asked for, if it said.
    pub gpus_per_task: Option<usize>,
    /// Whether `--gres-flags=allow-task-sharing` is in force, if known.
    pub sharing: Option<bool>,
    /// The Slurm that wrote the tasks' variables, if known. It matters only under sharing.
    pub slurm: Option<SlurmVersion>,
    /// The environment that the tasks start from, for the settings of the GPU runtimes.
    pub env: Environment,
    /// All the CPUs that it may use on this node, which `cpus` shares out. Empty if they are not known.
    pub allocated_cpus: CpuSet,
    /// How many CPUs each task asked for, if it said.
    pub cpus_per_task: Option<usize>,
    /// The form of `--cpu-bind` that the user gave, such as `mask_cpu`, if it leaves Slurm no choice of CPUs.
    pub typed_cpu_bind: Option<&'static str>,
    /// The node of its task 0, if known.
    pub first_node: Option<String>,
    /// What reaches that node, where its name does not resolve.
    pub(crate) first_address: Option<String>,
    /// The value of `--tres-bind`, typed or implied.
    pub(crate) tres_bind: String,
    /// Whether its tasks can open all its GPUs whatever their binding, and the plugin is to select theirs.
    pub(crate) is_lifted: bool,
    /// By local rank, the GPUs that Slurm would have confined each task to. Empty if they are not known.
    pub(crate) bound_gpus: Vec<GresSet>,
    /// Whether the plugin does without the private interfaces of its Slurm.
    pub(crate) is_unchecked: bool,
    /// Whose driver the node has, which is known even where its GPUs cannot be read. `None` if it has two.
    pub(crate) driver: Option<Vendor>,
    /// Whether `AutoDetect` has found MIG instances on its node. It is asked only where that changes Slurm's numbers.
    pub(crate) has_detected_mig: bool,
    pub(crate) job: JobCpus,
    pub(crate) inside: Option<Inside>,
}

/// What differs where a step is inferred from inside one of its tasks, as by `exec`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Inside {
    /// How many more GPUs the step has than this task knows of.
    pub unseen: usize,
    /// Whether the step's GPUs are only those that Slurm bound to this task. Its peers may then know fewer.
    pub has_only_own_gpus: bool,
    /// All the numbers in the `SLURM_STEP_GPUS` of the node's tasks, as far as they have met.
    pub numbers_of_peers: GresSet,
    /// Whether they have all met.
    pub all_met: bool,
    /// Whether they have all met, and none is confined.
    pub all_reach: bool,
    /// False in a container without Slurm's files, where GRES indices are made up.
    pub has_indices: bool,
}

/// What a step could have had on its node, for advice on its CPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct JobCpus {
    /// Those that it could use of its job's CPUs; empty if they are not known.
    pub job_cpus: CpuSet,
    pub job_has_all_cpus: bool,
    /// That, or the job has all the GPUs and more CPUs than it asked for, as where some are set aside.
    pub may_own_node: bool,
    pub job_has_more_gpus: bool,
    pub threads_per_core: Option<usize>,
}

impl Step {
    /// An ordinary step of unbound tasks.
    pub fn new(gpus: GresSet, tasks: usize) -> Self {
        Self {
            gpus,
            tasks,
            kind: StepKind::Tasks,
            cpus: Vec::new(),
            gpus_per_task: None,
            sharing: Some(false),
            slurm: None,
            env: Environment::default(),
            allocated_cpus: CpuSet::default(),
            cpus_per_task: None,
            typed_cpu_bind: None,
            first_node: None,
            first_address: None,
            tres_bind: String::new(),
            is_lifted: false,
            bound_gpus: Vec::new(),
            is_unchecked: false,
            driver: None,
            has_detected_mig: false,
            job: JobCpus::default(),
            inside: None,
        }
    }

    /// In place of a step of which nothing could be learnt.
    pub(crate) fn unknown(tasks: usize) -> Self {
        Self::new(GresSet::default(), tasks)
    }

    /// How many GPUs it has, with those that a confined task cannot see.
    pub(crate) fn gpu_count(&self) -> usize {
        self.gpus.len() + self.inside.as_ref().map_or(0, |inside| inside.unseen)
    }

    /// Whether its GRES indices are Slurm's.
    pub(crate) fn has_indices(&self) -> bool {
        self.inside.as_ref().is_none_or(|inside| inside.has_indices)
    }

    /// To end a message with, if its cause is that the plugin knows less of this Slurm.
    pub(crate) fn if_unchecked(&self) -> String {
        match self.slurm {
            Some(slurm) if self.is_unchecked => format!(
                ". The cause is that this plugin was not checked against Slurm {slurm}; \
                 the site can rebuild it with SLURM_SOURCE"
            ),
            _ => String::new(),
        }
    }

    /// Whether it is a node's only task and has one GPU, and so has no workers to share out among GPUs.
    pub(crate) fn is_one_task_on_one_gpu(&self) -> bool {
        self.kind != StepKind::Launcher && self.tasks == 1 && self.gpu_count() == 1
    }

    /// Whether the step's process may start the real workers, and so keeps all its GPUs.
    pub(crate) fn keeps_all_gpus(&self) -> bool {
        self.kind == StepKind::Launcher || self.tasks == 1
    }
}

/// What a step's tasks are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepKind {
    /// The tasks of `srun`.
    Tasks,
    /// A batch script, an interactive shell or `mpirun`'s daemon.
    Launcher,
    /// Processes outside Slurm, which get none of Slurm's variables.
    Standalone,
}

/// What only the task itself can tell.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task {
    /// Its local rank.
    pub rank: usize,
    /// Those of [`Node::files`](crate::Node::files) that the kernel lets it open.
    pub open: Vec<DeviceFile>,
    /// Its environment, as Slurm left it.
    pub env: Environment,
    /// The GPUs that it was given, where `env` no longer says so. Empty if that was never known.
    pub(crate) bound: Option<Vec<GresIndex>>,
    /// Its own CPU affinity, to report how near its GPUs it is. Empty to take it from [`Step::cpus`].
    pub cpus: CpuSet,
    /// The device files of the step that are not there at all.
    #[doc(hidden)]
    pub absent: Vec<DeviceFile>,
    /// The path of `apptainer.env`, if there is one.
    #[doc(hidden)]
    pub env_file: Option<String>,
    /// What it has found of MPS.
    #[doc(hidden)]
    pub mps: MpsFacts,
    /// Set for a worker of `mpirun` or `torchrun`, whose rank is not that of its Slurm task.
    pub(crate) worker: Option<WorkerFacts>,
    /// Whether `bound` is its script's own choice among its GPUs, which stays.
    pub(crate) is_narrowed: bool,
}

/// What a task has found of NVIDIA's Multi-Process Service.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MpsFacts {
    /// Whose daemon it would reach as it is, if one runs.
    pub reaches: Option<DaemonOwner>,
    /// How the path of each of its step's own daemons begins. `None` for root, who gets none.
    pub directory_prefix: Option<String>,
    /// Whether its program is a container that could not reach a daemon.
    pub is_out_of_reach: bool,
}

/// Who has started an MPS daemon.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DaemonOwner {
    /// The task's user. This is the daemon's `CUDA_VISIBLE_DEVICES`, if it has one.
    User(Option<String>),
    /// Another, as for Slurm's `gres/mps`.
    Site,
}

/// What a launcher has told one of its workers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct WorkerFacts {
    /// The launcher, and the worker's place on its node.
    pub name: String,
    /// Its rank among the workers of all nodes, and their number.
    pub rank: Option<usize>,
    pub size: Option<usize>,
    /// Their number on this node.
    pub local_size: Option<usize>,
}

impl Task {
    /// Builds a task from its fields.
    pub fn new(rank: usize, open: Vec<DeviceFile>, env: Environment) -> Self {
        Self {
            rank,
            open,
            env,
            bound: None,
            cpus: CpuSet::default(),
            absent: Vec::new(),
            env_file: None,
            mps: MpsFacts::default(),
            worker: None,
            is_narrowed: false,
        }
    }
}

/// A Slurm release such as `24.11.5`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlurmVersion([u8; 3]);
stored_as_text!(SlurmVersion);

impl SlurmVersion {
    /// Builds a version from its three numbers.
    pub const fn new(major: u8, minor: u8, micro: u8) -> Self {
        Self([major, minor, micro])
    }

    /// The first two numbers, which a plugin must share with the Slurm that loads it.
    pub fn release(self) -> (u8, u8) {
        (self.0[0], self.0[1])
    }
}

impl FromStr for SlurmVersion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut parts = text
            .split(['.', '-'])
            .map(|part| u8::try_from(digits_in(part, 10)?).ok());
        match (parts.next(), parts.next(), parts.next().unwrap_or(Some(0))) {
            (Some(Some(major)), Some(Some(minor)), Some(micro)) => {
                Ok(Self::new(major, minor, micro))
            }
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                format!(
                    "'{}' is not a Slurm version such as 24.11.5",
                    printable(text)
                ),
            )),
        }
    }
}

impl fmt::Display for SlurmVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}.{}", self.0[0], self.0[1], self.0[2])
    }
}
