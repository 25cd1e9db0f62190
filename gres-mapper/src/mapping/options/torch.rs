//! What `torch.distributed` needs for a process to find the others.

use super::torchrun;
use crate::mapping::plan::WorkerFacts;
use crate::mapping::task::mapping::Mapping;
use crate::slurm::tasks_in_step;
use crate::text::printable;
use crate::{Change, Environment, FirstNode, Mode, Request, Step, StepKind, Task};

const LOOPBACK: &str = "127.0.0.1";
/// PyTorch's usual port, for outside Slurm.
const USUAL_PORT: usize = 29500;
/// Steps get ports below 29500, and so below the range that Linux uses for outgoing connections.
const FIRST_PORT: usize = 10000;
const PORTS: usize = 19489;
/// `PORTS` divided by the golden ratio. This keeps the ports of consecutive jobs far apart.
const PORTS_BETWEEN_JOBS: usize = 12045;

const FIND_RANK_0: &str = "with the same flags for srun, first run: \
    export MASTER_ADDR=$(srun ... sh -c '[ $SLURM_PROCID != 0 ] || echo $SLURMD_NODENAME')";

/// A process's place in the distributed run.
struct Place {
    rank: usize,
    size: usize,
    /// How many are on this node, if known.
    local_size: Option<usize>,
    /// Rank 0's node, if known.
    first_node: Option<FirstNode>,
    port: usize,
}

pub(crate) fn export(
    request: Request,
    step: &Step,
    worker: Option<&WorkerFacts>,
    task: &Task,
    mapping: &mut Mapping,
) {
    if step.kind == StepKind::Launcher {
        return;
    }
    // A spare task must still name a device that it has.
    let local_rank = mapping
        .own
        .unwrap_or(if step.gpus.is_empty() { task.rank } else { 0 });
    // In a PyTorch image, pyxis sets it to the local rank, which may be beyond the task's GPUs.
    let is_from_image =
        task.env.get("LOCAL_RANK").is_some() && step.env.get("LOCAL_RANK").is_none();
    let is_wanted = request.local_rank || (is_from_image && request.mode() == Mode::PerTask);
    if request.torch || (is_wanted && mapping.own.is_some()) {
        mapping.changes.push(Change::set("LOCAL_RANK", local_rank));
    }
    if request.torch {
        export_place(step, worker, task, mapping);
    }
    if request.torch && worker.is_none() && step.kind == StepKind::Tasks {
        let defaults = torchrun::defaults(task, &mapping.changes);
        mapping.changes.extend(defaults);
    }
}

fn export_place(step: &Step, worker: Option<&WorkerFacts>, task: &Task, mapping: &mut Mapping) {
    let env = &task.env;
    let place = match worker {
        Some(worker) => under_launcher(worker, step, env),
        None => Some(in_step(step, task)),
    };
    let Some(place) = place else {
        let warning = "torch cannot tell this worker's rank among all nodes; export RANK and WORLD_SIZE, or use srun";
        return mapping.warnings.push(warning.to_owned());
    };
    mapping.changes.push(Change::set("RANK", place.rank));
    mapping.changes.push(Change::set("WORLD_SIZE", place.size));
    // A value that the task has and the step lacks comes from another plugin, such as pyxis. It is not the user's.
    let is_free = |name: &str| {
        [env, &step.env]
            .iter()
            .any(|env| env.get(name).is_none_or(str::is_empty))
    };
    if is_free("LOCAL_WORLD_SIZE") {
        let size = place
            .local_size
            .map(|size| Change::set("LOCAL_WORLD_SIZE", size));
        mapping.changes.extend(size);
    }
    if is_free("MASTER_PORT") {
        mapping.changes.push(Change::set("MASTER_PORT", place.port));
    }
    if !is_free("MASTER_ADDR") {
        return;
    }
    let Some(FirstNode { name, address }) = place.first_node else {
        let remedy = match worker {
            Some(_) => "export MASTER_ADDR with its name",
            None => FIND_RANK_0,
        };
        let cause = step.host.if_unchecked();
        let warning = format!("torch cannot tell which node has rank 0; {remedy}{cause}");
        return mapping.warnings.push(warning);
    };
    // Only rank 0 can detect a wrong guess, and it cannot tell the other nodes.
    match env.get("SLURMD_NODENAME") {
        Some(node) if place.rank == 0 && name != node && name != LOOPBACK => mapping.warnings.push(format!(
            "torch took {} for the node of rank 0, but it is {}; export MASTER_ADDR with that name",
            printable(&name),
            printable(node)
        )),
        _ => {}
    }
    mapping
        .changes
        .push(Change::set("MASTER_ADDR", address.unwrap_or(name)));
}

fn in_step(step: &Step, task: &Task) -> Place {
    let env = &task.env;
    let in_slurm = env.number("SLURM_PROCID").zip(tasks_in_step(env));
    match in_slurm {
        Some((rank, size)) if step.kind != StepKind::Standalone => Place {
            rank,
            size,
            local_size: Some(step.tasks),
            first_node: step.options.first_node.clone(),
            port: port(env, env.number("SLURM_STEP_ID")),
        },
        _ => Place {
            rank: task.rank,
            size: step.tasks,
            local_size: Some(step.tasks),
            first_node: Some(FirstNode::named(LOOPBACK)),
            port: USUAL_PORT,
        },
    }
}

fn under_launcher(worker: &WorkerFacts, step: &Step, env: &Environment) -> Option<Place> {
    let size = worker.size?;
    Some(Place {
        rank: worker.rank?,
        size,
        local_size: worker.local_size,
        first_node: (size == step.tasks).then(|| FirstNode::named(LOOPBACK)),
        // The workers beside mpirun are in another step than those on other nodes.
        port: port(env, None),
    })
}

/// Every node must compute the same port without communication. A job's steps get consecutive ports.
fn port(env: &Environment, step: Option<usize>) -> usize {
    let Some(job) = env.number("SLURM_JOB_ID") else {
        return USUAL_PORT;
    };
    let turn = step.map_or(0, |step| step % PORTS + 1);
    FIRST_PORT + (job % PORTS * PORTS_BETWEEN_JOBS + turn) % PORTS
}
