//! The record of a mapping, which `gpu-remap exec`, `show` and `doctor` read in the same task.

use std::fmt;

use crate::model::numbers::digits_in;
use crate::{Environment, GresIndex, GresSet, List, Request};

/// A mapping replaces Slurm's variables, so this keeps what they said. The plugin's mapping never depends on it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    /// Identifies the Slurm task that the mapping was made in.
    pub(crate) task: String,
    /// The rank under `mpirun` or `torchrun` that the mapping was for; empty for a Slurm task.
    pub worker: String,
    /// The mode and options.
    pub request: Request,
    /// The GPUs that were distributed.
    pub shared_gpus: GresSet,
    /// The GPUs that `repair` gives; empty if unknown.
    pub bound: List<GresIndex>,
    /// The GPUs that the mapping made visible.
    pub seen: List<GresIndex>,
}

impl Record {
    /// The variable that holds it.
    pub const VARIABLE: &str = "GPU_REMAP_STATE";

    /// The record in this environment, whichever task it was made for.
    pub fn read(env: &Environment) -> Option<Self> {
        let fields: Vec<&str> = env.get(Self::VARIABLE)?.splitn(6, '/').collect();
        let &[request, shared_gpus, bound, seen, worker, task] = fields.as_slice() else {
            return None;
        };
        let list = |text: &str| {
            text.split_terminator(',')
                .map(|index| digits_in(index, 10).map(GresIndex))
                .collect::<Option<_>>()
        };
        let request = request.parse().ok()?;
        let shared_gpus = shared_gpus.parse().ok()?;
        Some(Self {
            task: task.to_owned(),
            worker: worker.to_owned(),
            request,
            shared_gpus,
            bound: list(bound)?,
            seen: list(seen)?,
        })
    }

    /// Whether it was made in the Slurm task that has this environment, and not in an outer step.
    pub fn is_from_task(&self, env: &Environment) -> bool {
        self.task == task_of(env)
    }
}

pub(crate) fn task_of(env: &Environment) -> String {
    // A batch script can inherit the ID that one of its own steps gets later. The PID tells them apart.
    let parts = [
        "SLURMD_NODENAME",
        "SLURM_JOB_ID",
        "SLURM_STEP_ID",
        "SLURM_PROCID",
        "SLURM_TASK_PID",
    ];
    parts
        .map(|name| {
            env.get(name)
                .filter(|value| value.len() <= 255)
                .unwrap_or("")
        })
        .join(".")
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{}/{}/{}/{}/{}",
            self.request, self.shared_gpus, self.bound, self.seen, self.worker, self.task
        )
    }
}
