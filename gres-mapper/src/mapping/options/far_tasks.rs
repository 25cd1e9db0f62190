//! The note for a step in which `cpus` leaves some tasks far from their GPUs.

use crate::mapping::plan::Plan;
use crate::placement::{Nearness, Remedies};
use crate::{CpuSet, Gpu, StepKind, Task};

/// Task 0 prints the note for the node. There is a note only if the job's idle CPUs would help, or if the job has the
/// whole node.
pub(crate) fn note(plan: &Plan, task: &Task) -> Option<String> {
    let step = plan.step;
    if task.rank > 0 || step.kind != StepKind::Tasks {
        return None;
    }
    let mut far = placed(plan, task);
    let count = far.len();
    far.retain(|(cpus, gpus)| {
        let localities: Vec<_> = gpus.iter().map(|gpu| &gpu.locality).collect();
        Nearness::of(plan.node, cpus, &localities).is_some_and(|nearness| !nearness.is_near())
    });
    let remedies = Remedies::new(plan.node, step, plan.request);
    let curable = far
        .iter()
        .find(|(_, gpus)| plan.placement.is_some() && remedies.has_idle_cores_near(gpus));
    let (cpus, gpus) = match curable {
        Some(task) => task,
        None if step.cpus.job.may_own_node => far.first()?,
        None => return None,
    };
    let nearness = remedies.nearness(cpus, gpus)?.description().with_plugin;
    Some(match far.len() {
        1 => format!("one task {nearness}"),
        many => format!("{many} of a node's {count} tasks are far from their GPUs. One {nearness}"),
    })
}

/// Each task's CPUs and its own GPUs.
fn placed<'a>(plan: &'a Plan, task: &'a Task) -> Vec<(&'a CpuSet, Vec<&'a Gpu>)> {
    let Some(placement) = &plan.placement else {
        let all = plan
            .allocation
            .gpus()
            .iter()
            .filter_map(|allocated| allocated.gpu);
        return vec![(&task.cpus, all.collect())];
    };
    let own = |rank| {
        placement
            .share(rank)
            .filter_map(|position| plan.allocation[position].gpu)
    };
    let tasks = placement.cpus.iter().enumerate();
    tasks
        .map(|(rank, cpus)| (cpus, own(rank).collect()))
        .collect()
}
