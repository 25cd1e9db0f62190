//! From what `slurmstepd` says of a step, before it starts any task, to a [`Step`].

use super::cpu_bind::typed_form;
use super::{Forwarded, gpus_per_task};
use crate::{Environment, Error, GresSet, SlurmVersion, Step, StepKind, Vendor};

/// What Slurm says of a step on one node.
#[derive(Debug, Clone, Default)]
pub struct StepFacts {
    /// Whether it is the batch script or an interactive shell.
    pub is_job: bool,
    /// How many tasks it has on this node.
    pub tasks: usize,
    /// Slurm's version.
    pub version: Option<SlurmVersion>,
    /// Whether the plugin does without that release's private interfaces.
    pub is_unchecked: bool,
    /// Its environment, in which the GPU variables are still the step's, and right.
    pub env: Environment,
    /// What `srun` added, if it has the plugin.
    pub launch: Option<Forwarded>,
    /// Whose driver the node has; `None` if it has two.
    pub driver: Option<Vendor>,
    /// The node of its task 0, if that follows from the names of its nodes.
    pub first_by_name: Option<String>,
}

impl StepFacts {
    /// The step's GPUs. They come from the one variable that Slurm has just written over the user's.
    pub(crate) fn gpus(&self) -> Result<GresSet, Error> {
        // In a job's own step, a SLURM_STEP_GPUS is the user's.
        let name = if self.is_job {
            "SLURM_JOB_GPUS"
        } else {
            "SLURM_STEP_GPUS"
        };
        self.env.get(name).unwrap_or("").parse()
    }

    /// The step, as yet without its GPUs.
    pub(crate) fn step(&self) -> Step {
        let env = &self.env;
        let mut step = Step::unknown(self.tasks);
        step.slurm = self.version;
        step.is_unchecked = self.is_unchecked;
        step.env = env.clone();
        step.driver = self.driver;
        // These are still srun's variables. slurmd's own choice of CPUs replaces them only in the tasks.
        step.typed_cpu_bind = env.get("SLURM_CPU_BIND").and_then(typed_form);

        step.first_node = self.first_by_name.clone();
        if let Some(first) = env.get(Forwarded::FIRST_NODE) {
            let mut parts = first.split('/').map(str::to_owned);
            step.first_node = parts.next();
            step.first_address = parts.next();
        }

        if self.is_job {
            step.kind = StepKind::Launcher;
        } else if let Some(launch) = &self.launch {
            step.tres_bind = launch.tres_bind.clone();
            step.gpus_per_task = launch.gpus_per_task;
            step.sharing = Some(launch.sharing);
            step.job.threads_per_core = launch.threads_per_core;
            if launch.launcher {
                step.kind = StepKind::Launcher;
            }
        } else {
            step.tres_bind = env.get("SLURM_TRES_BIND").unwrap_or("").to_owned();
            step.gpus_per_task = gpus_per_task(env);
            step.sharing = None;
        }
        step
    }
}
