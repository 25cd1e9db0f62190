//! NVIDIA's Multi-Process Service: which tasks get a daemon under the option `mps`, and how a daemon's clients name GPUs.
//!
//! A client numbers the daemon's GPUs that it can open, in PCI order. If its list starts with the UUID of a GPU that
//! the daemon lacks, it gets no GPU.

use crate::mapping::plan::Plan;
use crate::mapping::task::choice::Choice;
use crate::mapping::task::mapping::{Mapping, MpsDaemon};
use crate::mapping::task::numbering::Numbering;
use crate::placement::GpuPosition;
use crate::runtime::View;
use crate::text::listed;
use crate::{Change, CpuSet, DaemonOwner, Environment, List, Selector, StepKind, Task, Vendor};

/// The most clients that the server of one GPU takes.
const MAX_CLIENTS: usize = 48;

/// A client gets fewer work queues than a plain process, unless this variable gives it the plain number.
pub const WORK_QUEUES: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "8");

/// Call this last, because it may replace `CUDA_VISIBLE_DEVICES`.
pub(crate) fn export(
    plan: &Plan,
    task: &Task,
    choice: &Choice,
    numbering: &Numbering,
    mapping: &mut Mapping,
) {
    // In a batch script, `mps` is meant for the script's steps.
    if plan.step.kind == StepKind::Launcher && !plan.overrides.keeps_variables {
        return;
    }
    let is_users_list = plan.overrides.keeps_variables || plan.user_selection.is_some();
    if let Some(DaemonOwner::User(Some(daemons_list))) = &task.mps.reaches {
        if numbering.vendor == Vendor::Nvidia && !is_users_list {
            let uuids = uuids_if_numbers_are_wrong(plan, numbering, daemons_list);
            mapping
                .changes
                .extend(uuids.map(|uuids| Change::set(Selector::Cuda.name(), uuids)));
        }
    }
    if !plan.request.mps() {
        return;
    }
    match daemon(plan, task, choice, &numbering.gpus()) {
        Ok(Some(daemon)) => {
            mapping
                .changes
                .push(Change::set(Selector::Cuda.name(), &daemon.gpu));
            mapping
                .changes
                .push(Change::set("CUDA_MPS_PIPE_DIRECTORY", &daemon.directory));
            let (name, queues) = WORK_QUEUES;
            if task.env.get(name).is_none() {
                mapping.changes.push(Change::set(name, queues));
            }
            if task.mps.is_out_of_reach {
                let (parent, _) = daemon.directory.rsplit_once('/').unwrap_or_default();
                mapping.warnings.push(format!(
                    "a container with its own /dev and /tmp cannot reach the MPS daemon; give it -B /dev,{parent}"
                ));
            }
            mapping.mps = Some(daemon);
            if plan.step.tasks > MAX_CLIENTS * plan.allocation.total {
                let note = format!(
                    "MPS takes about {MAX_CLIENTS} clients on a GPU, so some tasks may find none; use fewer tasks"
                );
                mapping.notes.push(note);
            }
        }
        Ok(None) => {}
        Err(cause) => mapping
            .notes
            .push(format!("mps starts no daemon, since {cause}")),
    }
}

/// `Ok(None)` if this task has its GPU to itself. The error says why no task gets a daemon, and what to do.
fn daemon(
    plan: &Plan,
    task: &Task,
    choice: &Choice,
    seen: &[GpuPosition],
) -> Result<Option<MpsDaemon>, &'static str> {
    if let Some(obstacle) = obstacle(plan, task) {
        return Err(obstacle);
    }
    if !is_on_shared_gpu(plan, task, choice)? {
        return Ok(None);
    }
    let &[position] = seen else {
        return Err("a task that shares a GPU does not see just that one; give each task one GPU");
    };
    let (Some(gpu), Some(uuid)) = (
        plan.allocation[position].gpu,
        plan.allocation.uuid(position),
    ) else {
        return Err("the GPU's UUID is not known here; drop the option mps");
    };
    let stem = task
        .mps
        .directory_prefix
        .as_ref()
        .ok_or("the job is root's; run it as another user")?;
    Ok(Some(MpsDaemon {
        directory: format!("{stem}.{}", gpu.pci),
        gpu: uuid.to_owned(),
        cpus: plan
            .step
            .cpus
            .allocated
            .iter()
            .fold(task.cpus.clone(), CpuSet::with),
    }))
}

fn obstacle(plan: &Plan, task: &Task) -> Option<&'static str> {
    let has = |name: &str| task.env.get(name).is_some();
    if plan.allocation.vendor != Some(Vendor::Nvidia) {
        Some("only NVIDIA's GPUs have MPS; drop the option mps")
    } else if plan.allocation.has_mig_instances() {
        Some("the step has MIG instances; drop the option mps, or ask for whole GPUs")
    } else if has("SLURM_SHARDS_ON_NODE") {
        Some(
            "other jobs have shards of the step's GPUs; drop the option mps, or ask for whole GPUs",
        )
    } else if has("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") && plan.allocation.total == 1 {
        Some(
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE says that the step has Slurm's gres/mps; drop the option mps, \
             or if that variable is your own, set it with env in front of the program",
        )
    } else if task.mps.reaches.is_some() {
        Some(
            "the tasks reach a daemon that runs already; drop the option mps, or do not start that daemon",
        )
    } else if plan.user_selection.is_some() {
        Some("CUDA_VISIBLE_DEVICES chooses among the tasks' GPUs; unset it")
    } else {
        None
    }
}

fn is_on_shared_gpu(plan: &Plan, task: &Task, choice: &Choice) -> Result<bool, &'static str> {
    // A sweep does not say how many runs it has at a time.
    let is_in_sweep = plan.overrides.keeps_variables
        || plan
            .overrides
            .worker
            .as_ref()
            .is_some_and(|worker| worker.local_size.is_none());
    if is_in_sweep {
        return Ok(true);
    }
    let (is_shared, any_is_shared) = match (&plan.placement, choice.placed) {
        (Some(placement), Some(_)) => (
            placement.sharing(task.rank).tasks > 1,
            placement.has_shared_gpu(),
        ),
        _ => {
            let has_too_few = plan.step.tasks > plan.allocation.total;
            (has_too_few, has_too_few)
        }
    };
    if !any_is_shared {
        return Err("no two tasks share a GPU; drop the option mps");
    }
    Ok(is_shared)
}

/// For a task that will reach a daemon which its job started with `CUDA_VISIBLE_DEVICES=daemons_list`.
fn uuids_if_numbers_are_wrong<'a>(
    plan: &Plan<'a>,
    numbering: &Numbering,
    daemons_list: &str,
) -> Option<List<&'a str>> {
    let node = plan.node;
    let mut gpus = numbering.gpus();
    if node.constrained {
        // Numbers are right if the daemon has the job's first GPUs, or if the task takes all GPUs.
        let has_first_gpus = daemons_list == listed(0..daemons_list.split(',').count());
        if has_first_gpus || numbering.sees_all {
            return None;
        }
    } else {
        let env = Environment::from_iter([(Selector::Cuda.name(), daemons_list)]);
        let mut served = View::new(node, Vendor::Nvidia, &node.files(), &env).indices(node)?;
        served.sort();
        let index = |gpu: &GpuPosition| plan.allocation[*gpu].index;
        if gpus
            .iter()
            .map(index)
            .all(|index| served.get(index.0 as usize) == Some(&index))
        {
            return None;
        }
        if gpus.iter().any(|gpu| served.contains(&index(gpu))) {
            gpus.retain(|gpu| served.contains(&index(gpu)));
        }
    }
    gpus.into_iter()
        .map(|gpu| plan.allocation.uuid(gpu))
        .collect()
}
