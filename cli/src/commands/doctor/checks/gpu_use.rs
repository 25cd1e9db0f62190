//! The shared checks of why GPUs are idle or slow.

use gres_mapper::text::printable;
use gres_mapper::{Advice, Environment};

use super::{Finding, gpu_visibility, launch};
use crate::commands::doctor::facts::{Facts, Usage};
use crate::commands::doctor::launcher::TORCHRUN;
use crate::output::counted;

const NAME: &str = "gpu-use";

/// Variables for debugging that are often left in a script: the name, the value, and the effect.
const SLOW_VARIABLES: [(&str, &str, &str); 7] = [
    (
        "CUDA_LAUNCH_BLOCKING",
        "1",
        "makes the program wait for each kernel",
    ),
    (
        "HIP_LAUNCH_BLOCKING",
        "1",
        "makes the program wait for each kernel",
    ),
    (
        "AMD_SERIALIZE_KERNEL",
        "3",
        "makes the program wait for each kernel",
    ),
    (
        "NCCL_P2P_DISABLE",
        "1",
        "keeps NCCL from using NVLink and other direct paths between GPUs",
    ),
    (
        "NCCL_SHM_DISABLE",
        "1",
        "keeps NCCL from using shared memory within a node",
    ),
    ("NCCL_IB_DISABLE", "1", "makes NCCL use TCP between nodes"),
    (
        "TORCH_DISTRIBUTED_DEBUG",
        "DETAIL",
        "adds a check to each collective call",
    ),
];

/// `is_explained` says that a wrong number of processes is known, which also crowds GPUs.
pub fn check(step: &Facts, is_explained: bool) -> Vec<Finding> {
    let usage = step.usage.as_ref();
    // Each of these also causes the later ones, so only the first is reported.
    let cause = usage
        .and_then(foreign_gpu)
        .or_else(|| pinned(step))
        .or_else(|| unusable_list(step))
        .or_else(|| lost(step))
        .or_else(|| crowded(step, usage.filter(|_| !is_explained)?));
    cause.into_iter().chain(usage.and_then(few_cpus)).collect()
}

pub fn slow_variables(step: &Facts) -> Vec<Finding> {
    let matters = |name: &str| match name {
        "NCCL_IB_DISABLE" => step.nodes > 1,
        _ => !name.starts_with("NCCL") || step.gpus > 1,
    };
    let is_set = |env: &Environment, name, value| env.get(name) == Some(value);
    let found = SLOW_VARIABLES
        .into_iter()
        .filter(|(name, value, _)| is_set(&step.env, name, value) && matters(name));
    let finding = |(name, value, effect)| {
        Finding::new(
            "slow-variable",
            format!("{name}={value} {effect}"),
            format!("unset {name}"),
        )
    };
    found.map(finding).collect()
}

/// What gives each process its own GPU as device 0, followed by `then`.
fn own_gpu_for_each(step: &Facts, then: &str) -> Advice {
    let usage = step.usage.as_ref();
    let is_torch = step.request.is_some_and(|request| request.torch);
    let value = if is_torch {
        "per-task,torch"
    } else {
        "per-task"
    };
    Advice::new(|via| {
        let line = match step.launcher {
            Some(launcher) if launcher.name == TORCHRUN => "torchrun ... --no-python gpu-remap exec --remap per-task,local-rank -- python PROGRAM".to_owned(),
            _ if usage.is_some_and(|usage| usage.are_workers) => "mpirun ... gpu-remap exec --remap per-task -- PROGRAM".to_owned(),
            _ if step.is_batch => "gpu-remap exec --claim -- PROGRAM &".to_owned(),
            _ if usage.is_some_and(|usage| usage.is_bound) => via.srun_with("--gpu-bind=none", value),
            _ => via.srun(value),
        };
        line + then
    })
}

fn without_setting(name: &str) -> String {
    format!("  # and do not set {name} in the job's scripts")
}

fn foreign_gpu(usage: &Usage) -> Option<Finding> {
    let evidence = format!(
        "a process uses GPU {}, which is not one of the job's GPUs",
        usage.foreign.as_ref()?
    );
    let remedy = Advice::new(|via| {
        via.srun("per-task") + "  # and do not set or unset *_VISIBLE_DEVICES in the job's scripts"
    });
    Some(Finding::new(gpu_visibility::NAME, evidence, remedy))
}

fn pinned(step: &Facts) -> Option<Finding> {
    let name = step.pinned?;
    let each = if step.is_batch || step.launcher.is_some() {
        "process"
    } else {
        "task"
    };
    let evidence =
        format!("a script sets {name} to one device, which is the same for every {each}");
    let remedy = match step.launcher {
        // The launcher's workers may pick the right devices as soon as they see them all.
        Some(_) => format!("do not set {name} in the job's scripts").into(),
        None => own_gpu_for_each(step, &without_setting(name)),
    };
    Some(Finding::new(launch::NAME, evidence, remedy))
}

fn unusable_list(step: &Facts) -> Option<Finding> {
    let (name, list) = step.unusable_list.as_ref()?;
    let evidence = format!(
        "a script sets {name}={}, but under ConstrainDevices a task numbers only its own GPUs, from 0, so it loses some or all of them",
        printable(list)
    );
    let remedy = if step.is_batch || step.tasks < 2 {
        format!("do not set {name} in the job's scripts").into()
    } else {
        own_gpu_for_each(step, &without_setting(name))
    };
    Some(Finding::new(gpu_visibility::NAME, evidence, remedy))
}

fn lost(step: &Facts) -> Option<Finding> {
    let evidence = format!(
        "with --gpu-bind=none on a shared node, a defect of Slurm hides {} of the step's {}",
        step.lost,
        counted(step.gpus, "GPU")
    );
    (step.lost > 0).then(|| {
        Finding::new(
            gpu_visibility::NAME,
            evidence,
            Advice::new(|via| via.srun("")),
        )
    })
}

fn crowded(step: &Facts, usage: &Usage) -> Option<Finding> {
    let (gpu, count) = usage.crowded.as_ref()?;
    let cause = if usage.is_bound && step.visible == 1 && !usage.are_workers {
        "the step's --gpu-bind gives them the same GPU"
    } else {
        "each sees several GPUs, and uses the same device number"
    };
    let evidence =
        format!("{count} processes use GPU {gpu} while another GPU is idle, because {cause}");
    Some(Finding::new(NAME, evidence, own_gpu_for_each(step, "")))
}

fn few_cpus(usage: &Usage) -> Option<Finding> {
    let (workers, cpus) = usage.few_cpus?;
    let evidence = format!("{workers} workers share {}", counted(cpus, "CPU"));
    Some(Finding::new(
        "cpus",
        evidence,
        format!("give the job and srun --cpus-per-task={workers}  # or more"),
    ))
}
