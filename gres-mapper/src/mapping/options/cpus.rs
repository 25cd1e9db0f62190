//! The option `cpus`: one task's CPUs and memory binding, and Slurm's variables that describe them.

use super::far_tasks;
use crate::mapping::plan::Plan;
use crate::mapping::task::mapping::{Affinity, Mapping, MemoryBinding};
use crate::placement::{CpuObstacle, Nearness, obstacle_to_cpus};
use crate::slurm::cpu_bind;
use crate::{Change, CpuSet, Environment, Gpu, Mode, Node, Task};

/// `placed` says whether the task got the GPUs of the plan's placement.
pub(crate) fn give_cpus(plan: &Plan, task: &Task, placed: bool, mapping: &mut Mapping) {
    let Some(placement) = &plan.placement else {
        return mapping.notes.extend(far_tasks::note(plan, task));
    };
    let warning = match obstacle_to_cpus(plan.step) {
        Some(CpuObstacle::Listed(form)) => format!(
            "cpus does not override --cpu-bind={form}, so the tasks keep those CPUs; \
             drop that flag, or unset SLURM_CPU_BIND if it is inherited"
        ),
        Some(CpuObstacle::Unknown) if plan.step.host.is_unchecked => format!(
            "cpus cannot tell which CPUs the step has on this node, so the tasks keep Slurm's CPU binding{}",
            plan.step.host.if_unchecked()
        ),
        Some(CpuObstacle::Unknown) => {
            "cpus cannot tell which CPUs the step has on this node, so the tasks keep Slurm's CPU binding; \
             take the whole node with --exclusive, or drop the option cpus"
                .to_owned()
        }
        None => match placement.cpus.get(task.rank) {
            Some(cpus) if placed => {
                let first = placement.share(task.rank).next();
                let gpu = first.and_then(|position| plan.allocation[position].gpu);
                mapping.notes.extend(far_tasks::note(plan, task));
                mapping.affinity = Some(Affinity {
                    cpus: cpus.clone(),
                    memory: memory_binding(plan.node, cpus, gpu, &task.env),
                });
                // MVAPICH2 would bind the task anew in MPI_Init.
                if *cpus != task.cpus && task.env.get("MV2_ENABLE_AFFINITY").is_none() {
                    mapping.changes.push(Change::set("MV2_ENABLE_AFFINITY", 0));
                }
                if plan.overrides.worker.is_some() {
                    mapping.changes.extend(cpu_bind::removed());
                } else {
                    mapping
                        .changes
                        .extend(cpu_bind::rewritten(&task.env, &placement.cpus));
                }
                return;
            }
            _ if plan.overrides.keeps_variables => {
                "the task keeps its CPUs, since its script chose its GPUs; \
                leave that choice to gpu-remap, or drop the option cpus"
                    .to_owned()
            }
            _ if plan.request.mode() == Mode::Auto => return,
            _ => "the tasks keep their CPUs, since they were not placed; add --gpu-bind=none"
                .to_owned(),
        },
    };
    mapping.warnings.push(warning);
}

fn memory_binding(
    node: &Node,
    cpus: &CpuSet,
    gpu: Option<&Gpu>,
    env: &Environment,
) -> Option<MemoryBinding> {
    if env.get("SLURM_MEM_BIND_TYPE") != Some("local") {
        return None;
    }
    let own = node
        .domains
        .iter()
        .filter(|domain| domain.cpus.overlap(cpus) > 0);
    let mut memory = MemoryBinding {
        domains: own.map(|domain| domain.id).collect(),
        prefer: env.get("SLURM_MEM_BIND_PREFER") == Some("prefer"),
    };
    let Some(locality) = gpu.map(|gpu| &gpu.locality) else {
        return Some(memory);
    };
    // Do not prefer the GPU's domain if all the task's CPUs are on another socket. All its memory would be remote.
    let is_on_its_socket =
        Nearness::of(node, cpus, &[locality]).is_some_and(|task| !task.is_all_remote());
    if memory.prefer && is_on_its_socket {
        memory.domains = locality.numa.map_or(memory.domains, |domain| vec![domain]);
    }
    Some(memory)
}
