//! The shared checks of a launch: whether it starts the right number of processes, and whether they can meet.

use std::net::IpAddr;

use gres_mapper::{Advice, Interface};

use super::{Finding, Remedy};
use crate::commands::doctor::facts::{Facts, Program};
use crate::commands::doctor::launcher::{Launcher, MPIRUN, SRUN, Workers};
use crate::output::counted;

pub const NAME: &str = "processes";
pub const LOOPBACK: &str =
    "MASTER_ADDR is a loopback address, so each node looks for rank 0 on itself";
pub const ADDRESS: Remedy =
    |via| via.srun("by-rank,torch") + "  # and do not set MASTER_ADDR in the job's scripts";

pub fn check(step: &Facts) -> Vec<Finding> {
    let found = match &step.launcher {
        Some(launcher) if launcher.name == SRUN => Vec::new(),
        Some(launcher) => match in_each_task(step, launcher) {
            Some(finding) => vec![Some(finding)],
            None => vec![
                wrong_number_of_workers(step, launcher),
                separate_runs(step, launcher),
            ],
        },
        None if step.is_batch => vec![without_srun(step)],
        None => vec![too_few_gpus(step), loopback(step)],
    };
    found.into_iter().flatten().collect()
}

/// The remedy that gives each of a node's tasks a GPU of its own.
pub fn one_gpu_for_each(tasks: usize, gpus: usize) -> String {
    format!("ask for --gpus-per-node={tasks}, or start only --ntasks-per-node={gpus}")
}

/// A launch under `torch`. NCCL refuses two ranks on one GPU, so with too few GPUs it also says how to get enough.
fn with_torch(via: Interface, tasks: usize, gpus: usize) -> String {
    let srun = via.srun("by-rank,torch");
    if (1..tasks).contains(&gpus) {
        format!("{srun}  # and {}", one_gpu_for_each(tasks, gpus))
    } else {
        srun
    }
}

fn in_each_task(step: &Facts, launcher: &Launcher) -> Option<Finding> {
    let Facts {
        tasks,
        all_tasks,
        gpus,
        visible,
        ..
    } = *step;
    let name = launcher.name;
    if step.is_batch {
        return None;
    }
    if name == MPIRUN && all_tasks > 1 {
        let evidence =
            format!("each of {all_tasks} tasks starts mpirun, and so a whole run of its own");
        return Some(Finding::new(
            NAME,
            evidence,
            "run mpirun in the batch script, with no srun in front",
        ));
    }
    let workers = match launcher.workers {
        Workers::Count(count) => count,
        Workers::OneByDefault | Workers::Unknown => 1,
        Workers::OnePerGpu => visible,
    };
    // Several launchers on a node are right if each has enough GPUs of its own.
    if tasks < 2 || (visible * tasks <= gpus && workers <= visible) {
        return None;
    }
    let evidence = match launcher.workers {
        Workers::Unknown => {
            format!("each of {tasks} tasks on the node starts {name}, on the same GPUs")
        }
        _ => format!(
            "each of {tasks} tasks on the node starts {name}, which makes {} on {}",
            counted(tasks * workers, "worker"),
            counted(gpus, "GPU")
        ),
    };
    let remedy = Advice::new(|via| {
        format!(
            "give the job --ntasks-per-node=1 --gpus-per-node={}, and no --ntasks or --gpus-per-task; or drop {name}, and use: {}",
            gpus.max(workers),
            with_torch(via, tasks, gpus)
        )
    });
    Some(Finding::new(NAME, evidence, remedy))
}

fn wrong_number_of_workers(step: &Facts, launcher: &Launcher) -> Option<Finding> {
    let (name, visible) = (launcher.name, step.visible);
    let (workers, more) = match launcher.workers {
        Workers::Count(count) if (1..count).contains(&visible) => {
            (count, format!(", or ask for --gpus-per-node={count}"))
        }
        Workers::OneByDefault if visible > 1 => (1, String::new()),
        _ => return None,
    };
    let evidence = format!(
        "{name} starts {} on {}",
        counted(workers, "worker"),
        counted(visible, "GPU")
    );
    Some(Finding::new(
        NAME,
        evidence,
        format!("give {name} --nproc-per-node={visible}{more}"),
    ))
}

fn separate_runs(step: &Facts, launcher: &Launcher) -> Option<Finding> {
    let is_joined =
        step.request.is_some_and(|request| request.torch) && step.all_tasks == step.nodes;
    if step.is_batch || step.nodes < 2 || is_joined || !launcher.ignores_other_nodes {
        return None;
    }
    let evidence = format!(
        "torchrun has no --nnodes, so each of {} nodes trains a separate model",
        step.nodes
    );
    let remedy = Advice::new(|via| via.srun("torch"));
    Some(Finding::new(NAME, evidence, remedy))
}

fn without_srun(step: &Facts) -> Option<Finding> {
    let program = step.runs_once.filter(|_| step.all_tasks > 1)?;
    let tasks = step.all_tasks.div_ceil(step.nodes.max(1));
    let evidence = format!(
        "the job has {} tasks, but its batch script starts the program only once, without srun",
        step.all_tasks
    );
    let remedy = Advice::new(|via| match program {
        Program::Mpi => via.srun("per-task"),
        Program::Torch => with_torch(via, tasks, step.gpus),
        Program::Unknown => format!(
            "{}  # for PyTorch: {}; if the program has only one process, ask for one task and one GPU",
            via.srun("per-task"),
            with_torch(via, tasks, step.gpus)
        ),
    });
    Some(Finding::new(NAME, evidence, remedy))
}

fn too_few_gpus(step: &Facts) -> Option<Finding> {
    let request = step.request.unwrap_or_default();
    let is_meant = request.mps() || request.spare_first() || request.spare_last();
    if !(step.is_one_communicator || request.torch)
        || is_meant
        || !(1..step.tasks).contains(&step.gpus)
    {
        return None;
    }
    let evidence = format!(
        "{} ranks on a node share {}, and NCCL refuses two ranks on one GPU",
        step.tasks,
        counted(step.gpus, "GPU")
    );
    Some(Finding::new(
        NAME,
        evidence,
        one_gpu_for_each(step.tasks, step.gpus),
    ))
}

fn loopback(step: &Facts) -> Option<Finding> {
    let address = step.env.get("MASTER_ADDR")?;
    let is_loopback = address == "localhost"
        || address
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback());
    let spans_nodes = step.nodes > 1
        && step
            .env
            .number("WORLD_SIZE")
            .is_none_or(|size| size > step.tasks);
    (is_loopback && spans_nodes).then(|| Finding::new(NAME, LOOPBACK, Advice::new(ADDRESS)))
}
