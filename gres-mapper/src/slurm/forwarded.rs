//! What `srun` tells the plugin on the nodes about a step, because Slurm does not.

use std::fmt;
use std::num::NonZeroU16;

use super::binding::{Binding, gpus_in_tres_per_task};
use crate::Environment;

/// The options of one step, or of one component of a heterogeneous step, as `srun` has parsed them.
#[derive(Debug, Clone, Default)]
pub struct SrunOptions {
    /// The value of `--tres-bind`: typed, inherited from the job, set by `--gpu-bind`, or implied.
    pub tres_bind: String,
    /// Whether the command line or the environment gave `--tres-bind`.
    pub tres_bind_given: bool,
    /// Whether the command line or the environment gave `--gpu-bind`.
    pub gpu_bind_given: bool,
    /// The value of `--tres-per-task`, which includes `--gpus-per-task`.
    pub tres_per_task: String,
    /// The value of `--ntasks-per-gpu` or `--ntasks-per-tres`.
    pub tasks_per_gpu: Option<usize>,
    /// The value of `--threads-per-core`.
    pub threads_per_core: Option<usize>,
    /// `--gres-flags=allow-task-sharing`
    pub sharing: bool,
    /// `--external-launcher`, as `mpirun` passes for its daemons.
    pub external_launcher: bool,
}

impl SrunOptions {
    /// How many GPUs each task asks for, if it says.
    pub fn gpus_per_task(&self) -> Option<usize> {
        gpus_in_tres_per_task(&self.tres_per_task)
    }

    /// The value of `--tres-bind` for a step that inherits the binding which its job's `--gpus-per-task` implied,
    /// but asks for another number of GPUs for each task.
    pub fn own_binding(&self, env: &Environment) -> Option<String> {
        let Binding::PerTask(bound) = Binding::parse(&self.tres_bind, false) else {
            return None;
        };
        let asked = self.gpus_per_task()?;
        if asked == bound || self.binding_was_typed(bound, env) {
            return None;
        }
        Some(self.tres_bind.replace(
            &format!("gres/gpu:per_task:{bound}"),
            &format!("gres/gpu:per_task:{asked}"),
        ))
    }

    /// `sbatch` and `salloc` export the binding that they implied as if it had been typed.
    fn binding_was_typed(&self, bound: usize, env: &Environment) -> bool {
        let is_jobs = env.iter().any(|(name, value)| {
            let Some(component) = name.strip_prefix("SLURM_TRES_BIND") else {
                return false;
            };
            let per_task = env.get(&format!("SLURM_TRES_PER_TASK{component}"));
            value == self.tres_bind && per_task.and_then(gpus_in_tres_per_task) == Some(bound)
        });
        self.gpu_bind_given || (self.tres_bind_given && !is_jobs)
    }
}

/// What `srun` tells the nodes. A user can forge it, so it may only choose among the step's own GPUs and CPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Forwarded {
    /// `--gres-flags=allow-task-sharing`
    pub sharing: bool,
    /// Whether the tasks are an outside launcher's daemons.
    pub launcher: bool,
    /// How many GPUs the step's own flags ask for each task.
    pub gpus_per_task: Option<usize>,
    /// `--threads-per-core`, which Slurm does not export under `--preserve-env`.
    pub threads_per_core: Option<usize>,
    /// `--tres-bind`, which Slurm does not export for a component of a heterogeneous step.
    pub tres_bind: String,
}

impl Forwarded {
    /// `srun` sets this for every step, because a node may have a default that `srun` does not know. With this prefix
    /// the variable survives `--export=NONE`, and Slurm removes it before any task starts.
    pub const VARIABLE: &str = "_SLURM_SPANK_OPTION_gpu_remap_launch";
    /// Says that `srun` expects a mapping. The node's plugin removes it, so a task that has it is on a node without one.
    pub const EXPECTED: &str = "SLURM_GPU_REMAP_LAUNCH";
    /// The node of task 0, which none of Slurm's variables names, and after a `/` its address if that name does not resolve.
    pub const FIRST_NODE: &str = "SLURM_GPU_REMAP_FIRST_NODE";

    /// For a step with these options, started from the environment `env`.
    pub fn new(options: &SrunOptions, env: &Environment) -> Self {
        let tres_bind = match options.tasks_per_gpu {
            // srun implies this one only later.
            Some(tasks) if options.tres_bind.is_empty() => format!("gres/gpu:single:{tasks}"),
            _ => options.tres_bind.clone(),
        };
        let meant = options.own_binding(env).unwrap_or(tres_bind.clone());
        let bound = Binding::parse(&meant, false).gpus_per_task();
        let asked = match options.tasks_per_gpu {
            Some(_) => Some(1),
            None => options.gpus_per_task(),
        };
        Self {
            sharing: options.sharing,
            launcher: options.external_launcher,
            gpus_per_task: bound.or(asked),
            threads_per_core: options.threads_per_core,
            tres_bind,
        }
    }

    /// Reads the value of [`Forwarded::VARIABLE`].
    pub fn parse(text: &str) -> Option<Self> {
        let fields: Vec<&str> = text.splitn(5, '/').collect();
        let &[sharing, launcher, gpus, threads, tres_bind] = fields.as_slice() else {
            return None;
        };
        let count = |text: &str| {
            text.parse::<NonZeroU16>()
                .ok()
                .map(|count| count.get().into())
        };
        Some(Self {
            sharing: sharing.parse().ok()?,
            launcher: launcher.parse().ok()?,
            gpus_per_task: count(gpus),
            threads_per_core: count(threads),
            tres_bind: tres_bind.replace(';', ","),
        })
    }
}

/// It has no commas, so that it can be an item of `--export`.
impl fmt::Display for Forwarded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{}/{}/{}/{}",
            self.sharing,
            self.launcher,
            self.gpus_per_task.unwrap_or(0),
            self.threads_per_core.unwrap_or(0),
            self.tres_bind.replace(',', ";")
        )
    }
}
