//! Which CPUs a step's tasks may be given, from what Slurm says of its cores and threads.

use crate::model::step::JobCpus;
use crate::{CpuSet, Environment, Node, Step};

/// What Slurm says of a step's CPUs on one node. What is not known is empty.
#[derive(Debug, Clone, Default)]
pub struct CpuFacts {
    /// All the threads of its cores.
    pub allocated: CpuSet,
    /// All the threads of the job's cores.
    pub of_job: CpuSet,
    /// All the node's online CPUs.
    pub online: CpuSet,
    /// How many CPUs Slurm counts its cores as.
    pub counted: Option<usize>,
    /// The CPUs for each task. Slurm also reports 1 if there is no `-c`.
    pub per_task: Option<usize>,
    /// Whether the job is known to have GPUs on the node that the step lacks.
    pub job_has_more_gpus: bool,
}

impl CpuFacts {
    /// Fills in the step's CPUs. `node.cores` must include the job's cores.
    pub fn describe(&self, step: &mut Step, node: &Node) {
        let env = &step.env;
        let limit = step.options.threads_per_core.or(threads_per_core(env));
        let usable = node.first_threads(&self.allocated, limit);
        let cores = node.cores_among(&usable).len();
        let threads = (usable.len() as usize).div_ceil(cores.max(1)).max(1);
        // The variable alone may be another component's.
        let has_flag = self.per_task != Some(1) || env.get("SLURM_CPUS_PER_TASK") == Some("1");
        let asked = if has_flag { self.per_task } else { None };
        // A site may count each core as one CPU, and `--ntasks-per-core=1` gives each task its own.
        let whole_cores = cores / step.tasks.max(1) * threads;
        let counts_cores = self.counted == Some(cores);
        let most = |cpus: usize| {
            if counts_cores {
                cpus
            } else {
                cpus.div_ceil(threads)
            }
            .saturating_mul(threads)
        };
        step.cpus.per_task = asked.map(|cpus| whole_cores.clamp(cpus, most(cpus).max(cpus)));

        let job_cpus = node.first_threads(&self.of_job, limit);
        let needed = step
            .cpus
            .per_task
            .unwrap_or(threads)
            .saturating_mul(step.tasks);
        let has_more = job_cpus.len() as usize >= needed.saturating_add(threads);
        let has_all_gpus = step.tasks > 1 && step.gpus.len() == node.gres.len();
        let job_has_all_cpus = !self.of_job.is_empty() && self.of_job == self.online;
        let listed = env
            .get("SLURM_JOB_GPUS")
            .map_or(0, |list| list.split(',').count());
        step.cpus.job = JobCpus {
            has_all_cpus: job_has_all_cpus,
            may_own_node: job_has_all_cpus || (has_all_gpus && has_more),
            usable: job_cpus.non_empty(),
            has_more_gpus: self.job_has_more_gpus || listed > step.gpus.len(),
        };
        step.options.threads_per_core = limit;
        step.cpus.allocated = usable.non_empty();
    }
}

/// The limit of `--threads-per-core` or `--hint=nomultithread`.
pub(crate) fn threads_per_core(env: &Environment) -> Option<usize> {
    env.number("SLURM_THREADS_PER_CORE")
}

/// Removes from the step the threads that `--thread-spec` reserves. Slurm does not list them, but they are missing from
/// the masks of tasks that it binds to cores.
pub(crate) fn drop_withheld_threads(step: &mut Step, node: &Node) {
    let masks: CpuSet = step.task_cpus().iter().flat_map(CpuSet::iter).collect();
    // A task on one thread tells nothing of the others.
    if step.task_cpus().iter().any(|mask| mask.len() < 2)
        || step
            .options
            .typed_cpu_bind
            .is_some_and(|form| form != "none")
    {
        return;
    }
    let Some(allocated) = &step.cpus.allocated else {
        return;
    };
    let mut cores = node.cores_among(allocated);
    cores.retain(|core| core.overlap(&masks) > 0);
    let withheld = cores
        .iter()
        .flat_map(CpuSet::iter)
        .collect::<CpuSet>()
        .without(&masks);
    for cpus in [&mut step.cpus.allocated, &mut step.cpus.job.usable] {
        *cpus = cpus
            .as_ref()
            .and_then(|cpus| cpus.without(&withheld).non_empty());
    }
}
