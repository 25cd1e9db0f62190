//! The CPUs that `exec` may distribute among a node's tasks. Every task must compute the same set.

use super::node_view::NodeView;
use crate::placement::of_some_gpus;
use crate::slurm::{CpuFacts, drop_withheld_threads, threads_per_core};
use crate::{CpuSet, Environment, GresIndex, Step, StepKind};

/// Fills in the step's CPUs. It includes only the CPUs that certainly belong to the step.
pub(super) fn describe(step: &mut Step, env: &Environment, here: &NodeView) {
    // Slurm's masks lie within the step, but under `--cpu-bind=cores` they may be only a small part of it.
    let masks: CpuSet = step.task_cpus().iter().flat_map(CpuSet::iter).collect();
    let has_one_mask = env
        .get("SLURM_CPU_BIND_LIST")
        .is_some_and(|list| !list.contains(','));
    let counted = env.number("SLURM_CPUS_ON_NODE");
    let allocated = match if_within(&here.cpus.cpuset, counted) {
        Some(all) if masks.is_empty() || !has_one_mask || step.options.typed_cpu_bind.is_some() => {
            all
        }
        _ => masks.clone(),
    };
    // Under `--preserve-env` only the masks show that the step has one thread of each core.
    let is_on_first_threads =
        !masks.is_empty() && here.node.first_threads(&masks, Some(1)) == masks;
    if is_on_first_threads && step.options.typed_cpu_bind.is_none() {
        step.env.set("SLURM_THREADS_PER_CORE", Some("1"));
    }
    let facts = CpuFacts {
        allocated,
        of_job: of_job(env, here).unwrap_or_default(),
        online: here.online.clone(),
        counted,
        per_task: env.number("SLURM_CPUS_PER_TASK"),
        job_has_more_gpus: false,
    };
    facts.describe(step, &here.node);
    drop_withheld_threads(step, &here.node);
}

/// The job's CPUs. A task can know them only if the job has all the node's CPUs, or exactly the step's.
fn of_job(env: &Environment, here: &NodeView) -> Option<CpuSet> {
    // The value looks like `32(x2),16`, and does not say which count is this node's.
    let counts = env.get("SLURM_JOB_CPUS_PER_NODE")?.split(',');
    let least = counts
        .filter_map(|count| count.split('(').next()?.parse().ok())
        .min();
    let cores = here.node.cores_among(&here.online).len();
    // Under `--hint=nomultithread`, Slurm counts the job's cores.
    let has_all_cores = least == Some(cores) && threads_per_core(env) == Some(1);
    if has_all_cores {
        return Some(here.online.clone());
    }
    if_within(&here.online, least)
        .or(if_within(&here.cpus.cpuset, least).filter(|cpus| Some(cpus.len() as usize) == least))
}

/// Fills in the CPUs that a launcher's workers may use. `step_gpus` are the GPUs of the Slurm task that runs the
/// launcher.
pub(super) fn describe_workers(
    step: &mut Step,
    step_gpus: &[GresIndex],
    env: &Environment,
    here: &NodeView,
) {
    let node = &here.node;
    let launchers = here.cpus.launchers.intersection(&here.cpus.cpuset);
    step.cpus.job.has_all_cpus = !launchers.is_empty() && launchers == here.online;
    if step.kind == StepKind::Standalone {
        step.cpus.allocated = launchers.non_empty();
        return;
    }
    let counted = env.number("SLURM_CPUS_ON_NODE");
    let has_all_of_its_step =
        launchers == here.cpus.cpuset || counted == Some(launchers.len() as usize);
    let within = if_within(&launchers, counted).unwrap_or_default();
    step.cpus.allocated = node
        .first_threads(&within, threads_per_core(env))
        .non_empty();

    // If a script gave this launcher only some GPUs, other launchers may use the other GPUs and the same CPUs.
    let locality =
        |index: &GresIndex| Some(&node.gpu_of(node.gres.get(index.0 as usize)?)?.locality);
    let Some(localities) = step_gpus.iter().map(locality).collect::<Option<Vec<_>>>() else {
        return;
    };
    let chosen: Vec<usize> = (0..step_gpus.len())
        .filter(|at| step.gpus.contains(&step_gpus[*at]))
        .collect();
    let is_narrowed =
        chosen.len() == step.gpus.len() && (1..step_gpus.len()).contains(&chosen.len());
    if is_narrowed && has_all_of_its_step {
        let part = |all: &CpuSet| of_some_gpus(node, step, all, &localities, &chosen);
        step.cpus.allocated = step
            .cpus
            .allocated
            .as_ref()
            .and_then(|all| part(all).non_empty());
    }
}

/// Returns `cpus` if Slurm has set that limit. A set with more CPUs than Slurm `counted` is not Slurm's.
fn if_within(cpus: &CpuSet, counted: Option<usize>) -> Option<CpuSet> {
    (1..=counted?)
        .contains(&(cpus.len() as usize))
        .then(|| cpus.clone())
}
