//! Builds a [`Step`] from what `slurmstepd` knows before it starts any task.

use super::binding::gpus_per_task;
use super::cpu_bind::typed_form;
use super::forwarded::Forwarded;
use crate::{Environment, Error, FirstNode, GresSet, Host, Step, StepKind, StepOptions};

/// What Slurm says of a step on one node.
#[derive(Debug, Clone, Default)]
pub struct StepFacts {
    /// Whether it is the batch script or an interactive shell.
    pub is_job: bool,
    /// How many tasks it has on this node.
    pub tasks: usize,
    /// The node's Slurm and GPU driver.
    pub host: Host,
    /// Its environment, in which the GPU variables are still the step's, and right.
    pub env: Environment,
    /// What `srun` added, if it has the plugin.
    pub launch: Option<Forwarded>,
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

    /// The step, still without its GPUs.
    pub(crate) fn step(&self) -> Step {
        let mut step = Step::new(GresSet::default(), self.tasks);
        step.env = self.env.clone();
        step.host = self.host.clone();
        step.options = self.options();
        if self.is_job || self.launch.as_ref().is_some_and(|launch| launch.launcher) {
            step.kind = StepKind::Launcher;
        }
        step
    }

    fn options(&self) -> StepOptions {
        let env = &self.env;
        let forwarded_node =
            env.get(Forwarded::FIRST_NODE)
                .map(|text| match text.split_once('/') {
                    Some((name, address)) => FirstNode {
                        name: name.to_owned(),
                        address: Some(address.to_owned()),
                    },
                    None => FirstNode::named(text),
                });
        let mut options = StepOptions {
            // This is still srun's variable. slurmd writes its own choice of CPUs there only in the tasks.
            typed_cpu_bind: env.get("SLURM_CPU_BIND").and_then(typed_form),
            first_node: forwarded_node.or(self.first_by_name.as_ref().map(FirstNode::named)),
            ..StepOptions::default()
        };
        if self.is_job {
            options.sharing = Some(false);
        } else if let Some(launch) = &self.launch {
            options.tres_bind = launch.tres_bind.clone();
            options.gpus_per_task = launch.gpus_per_task;
            options.sharing = Some(launch.sharing);
            options.threads_per_core = launch.threads_per_core;
        } else {
            options.tres_bind = env.get("SLURM_TRES_BIND").unwrap_or("").to_owned();
            options.gpus_per_task = gpus_per_task(env);
        }
        options
    }
}
