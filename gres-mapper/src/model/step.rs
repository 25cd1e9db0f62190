//! The facts about one step on one node. They become known in stages, and each stage has its own struct.

use crate::{CpuSet, Environment, GresSet, SlurmVersion, Vendor};

/// The facts that are the same for all of a step's tasks on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The GPUs that Slurm has allocated to the step on this node.
    pub gpus: GresSet,
    /// The number of the step's tasks on this node.
    pub tasks: usize,
    /// What those tasks are.
    pub kind: StepKind,
    /// The environment that the tasks start from.
    pub env: Environment,
    /// Known in `srun`.
    pub options: StepOptions,
    /// Known at the start of `user_init`.
    pub host: Host,
    /// Read in `user_init`, if the mode or an option needs the CPUs.
    pub cpus: StepCpus,
    /// Decided at the end of `user_init`: whether gpu-remap selects each task's GPUs in place of Slurm's binding.
    pub(crate) is_lifted: bool,
    /// Known after the last `task_post_fork`.
    pub forked: Option<ForkedTasks>,
}

/// What a step's tasks are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepKind {
    /// The tasks of `srun`.
    Tasks,
    /// A batch script, an interactive shell or a daemon of `mpirun`.
    Launcher,
    /// Processes outside Slurm. They get none of Slurm's variables.
    Standalone,
}

/// The options of `srun` that affect the mapping.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StepOptions {
    /// The value of `--tres-bind`, typed or implied. It is empty for a step without a binding.
    pub tres_bind: String,
    /// The number of GPUs that each task asked for.
    pub gpus_per_task: Option<usize>,
    /// Whether the step has `--gres-flags=allow-task-sharing`. `None` if `srun` did not forward its options.
    pub sharing: Option<bool>,
    /// The form of `--cpu-bind`, such as `mask_cpu`, if the user typed one that leaves Slurm no choice of CPUs.
    pub typed_cpu_bind: Option<&'static str>,
    /// The value of `--threads-per-core`.
    pub threads_per_core: Option<usize>,
    /// The node that runs task 0.
    pub first_node: Option<FirstNode>,
}

/// The node that runs a step's task 0.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct FirstNode {
    /// Slurm's name for the node.
    pub name: String,
    /// The node's address, if its name does not resolve.
    pub address: Option<String>,
}

impl FirstNode {
    /// A node whose name resolves.
    pub fn named(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            address: None,
        }
    }
}

/// The node's Slurm and GPU driver. These are known even if the node's GPUs cannot be read.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Host {
    /// The release of Slurm.
    pub slurm: Option<SlurmVersion>,
    /// Whether the plugin was built without the private interfaces of that release.
    pub is_unchecked: bool,
    /// The vendor of the GPU driver. `None` if the node has two drivers.
    pub driver: Option<Vendor>,
    /// Whether `AutoDetect` has found MIG instances on the node. This is read only where it changes Slurm's numbers.
    pub has_detected_mig: bool,
}

impl Host {
    /// The end of a warning whose cause may be that the plugin lacks Slurm's private interfaces.
    pub(crate) fn if_unchecked(&self) -> String {
        match self.slurm {
            Some(slurm) if self.is_unchecked => format!(
                ". The cause is that this plugin was not checked against Slurm {slurm}; \
                 the site can rebuild it with SLURM_SOURCE"
            ),
            _ => String::new(),
        }
    }
}

/// The CPUs of a step and of its job, on one node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StepCpus {
    /// The CPUs that the step may use. The option `cpus` distributes these.
    pub allocated: Option<CpuSet>,
    /// The number of CPUs that each task asked for.
    pub per_task: Option<usize>,
    pub(crate) job: JobCpus,
}

/// What the step's job has on the node. The advice for a task that is far from its GPU depends on this.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct JobCpus {
    /// The job's CPUs that the step could use.
    pub usable: Option<CpuSet>,
    pub has_all_cpus: bool,
    /// True also if the job has all the GPUs and more CPUs than it asked for, as where the site reserves some cores.
    pub may_own_node: bool,
    /// Whether the job has GPUs on the node that the step lacks.
    pub has_more_gpus: bool,
}

/// What Slurm has given each task, by local rank.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ForkedTasks {
    /// Each task's CPU affinity.
    pub cpus: Vec<CpuSet>,
    /// The GPUs that Slurm would have confined each task to. This is read only for a binding that names GPUs.
    pub(crate) gpus: Option<Vec<GresSet>>,
}

impl Step {
    /// An ordinary step whose tasks have no GPU binding.
    pub fn new(gpus: GresSet, tasks: usize) -> Self {
        Self {
            gpus,
            tasks,
            kind: StepKind::Tasks,
            env: Environment::default(),
            options: StepOptions {
                sharing: Some(false),
                ..StepOptions::default()
            },
            host: Host::default(),
            cpus: StepCpus::default(),
            is_lifted: false,
            forked: None,
        }
    }

    /// Records each task's CPU affinity.
    pub fn set_task_cpus(&mut self, cpus: Vec<CpuSet>) {
        self.forked = Some(ForkedTasks { cpus, gpus: None });
    }

    /// Each task's CPU affinity. A task that is not in the list counts as equally near all GPUs.
    pub fn task_cpus(&self) -> &[CpuSet] {
        self.forked.as_ref().map_or(&[], |forked| &forked.cpus)
    }

    /// Whether the step has one task and one GPU on this node. Such a task has no workers to put on other GPUs.
    pub(crate) fn is_one_task_on_one_gpu(&self) -> bool {
        self.kind != StepKind::Launcher && self.tasks == 1 && self.gpus.len() == 1
    }

    /// Whether the step's process may start the real workers. Such a process keeps all the step's GPUs.
    pub(crate) fn keeps_all_gpus(&self) -> bool {
        self.kind == StepKind::Launcher || self.tasks == 1
    }
}
