//! The number of a step's tasks on all nodes, and the component that has task 0.

use crate::model::numbers::digits_in;
use crate::{CpuSet, Environment};

/// The sum of a list such as `4(x2),1`. Slurm's own total is too small in a heterogeneous step
/// with `--ntasks-per-gpu`.
pub(crate) fn tasks_in_step(env: &Environment) -> Option<usize> {
    let Some(list) = env.get("SLURM_STEP_TASKS_PER_NODE") else {
        return env.number("SLURM_STEP_NUM_TASKS");
    };
    let mut total: u32 = 0;
    for run in list.split(',') {
        let (tasks, nodes) = run.split_once("(x").unwrap_or((run, "1)"));
        let nodes = digits_in(nodes.strip_suffix(')')?, 10)?;
        total = total.checked_add(digits_in(tasks, 10)?.checked_mul(nodes)?)?;
    }
    Some(total as usize)
}

/// Whether every node of the step has one task.
pub(crate) fn has_one_task_on_each_node(env: &Environment) -> bool {
    let is_one = |run: &str| run.split('(').next() == Some("1");
    env.get("SLURM_STEP_TASKS_PER_NODE")
        .is_some_and(|list| list.split(',').all(is_one))
}

/// Identifies a step, or one component of it, together with the step's number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepPart {
    /// The job.
    pub job: u32,
    /// The component, of a heterogeneous step in an ordinary job.
    pub component: Option<u32>,
}

impl StepPart {
    /// The part that has task 0, of a step whose components have these values of `--het-group`.
    /// `job` is that of any one of them, and `env` is the environment of `srun`.
    pub fn with_task_0(job: u32, het_groups: &[String], env: &Environment) -> Self {
        // `CpuSet` serves here as a plain set of numbers.
        let groups: CpuSet = het_groups.join(",").parse().unwrap_or_default();
        // Where srun makes the job itself, it sets only the older name.
        let job_of = |group: u32| {
            let id = |kind: &str| env.get(&format!("SLURM_JOB_ID_{kind}_GROUP_{group}"));
            digits_in(id("HET").or(id("PACK"))?, 10)
        };
        let jobs: Vec<u32> = groups.iter().filter_map(job_of).collect();
        // Those variables may be left from an outer job.
        let is_a_job_for_each = jobs.contains(&job);
        Self {
            job: if is_a_job_for_each { jobs[0] } else { job },
            component: (het_groups.len() > 1 && !is_a_job_for_each).then_some(0),
        }
    }
}
