//! Gives tasks the GPUs nearest their CPUs, in balanced shares, and the NICs nearest those.
//! Under the option `cpus` it works the other way round: GPUs first, then the CPUs nearest them.

mod cpus;
mod distance;
mod joint;
mod nearness;
pub(crate) mod network;
mod remedies;
mod several_gpus;
mod solver;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

pub(crate) use cpus::of_some_gpus;
pub(crate) use distance::{from_cpus as distances, sockets};
pub use nearness::Nearness;
pub use network::nearest_ports;
pub use remedies::{Remedies, every_domain_has_a_gpu};
pub(crate) use solver::MAX_BINS as MAX_GPUS;
use solver::solve;

use crate::{CpuSet, Locality, Mode, Node, Request, Step};

/// A GPU's place among its step's GPUs on the node, which are in PCI order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuPosition(pub usize);

/// A task and one of its GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Assignment {
    /// The task's local rank.
    pub rank: usize,
    /// The GPU.
    pub gpu: GpuPosition,
}

/// Which GPUs, and perhaps which CPUs, each of a step's tasks on a node gets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// By rank, and within a rank nearest GPU first. A spare task has none.
    pub assignments: Vec<Assignment>,
    /// By rank; empty if the tasks keep the CPUs that they have.
    pub cpus: Vec<CpuSet>,
}

impl Placement {
    /// A task's GPUs, nearest first.
    pub(crate) fn share(&self, rank: usize) -> impl Iterator<Item = GpuPosition> {
        let first = self
            .assignments
            .partition_point(|assignment| assignment.rank < rank);
        let own = self.assignments[first..]
            .iter()
            .take_while(move |assignment| assignment.rank == rank);
        own.map(|assignment| assignment.gpu)
    }

    /// Whether any GPU is given to several tasks.
    pub(crate) fn has_shared_gpu(&self) -> bool {
        let gpus: BTreeSet<GpuPosition> = self
            .assignments
            .iter()
            .map(|assignment| assignment.gpu)
            .collect();
        gpus.len() < self.assignments.len()
    }

    /// How many tasks use this task's first GPU, and this task's place among them.
    pub(crate) fn sharing(&self, rank: usize) -> Sharing {
        let gpu = self.share(rank).next();
        let users = || {
            self.assignments
                .iter()
                .filter(|assignment| Some(assignment.gpu) == gpu)
        };
        Sharing {
            turn: users().filter(|assignment| assignment.rank < rank).count(),
            tasks: users().count(),
        }
    }
}

/// A task is number `turn`, from 0, of the `tasks` on one GPU.
pub(crate) struct Sharing {
    pub turn: usize,
    pub tasks: usize,
}

/// Gives each task the GPUs that its binding `named`, and under `cpus` the CPUs nearest those.
pub(crate) fn place_as_named(
    node: &Node,
    step: &Step,
    request: Request,
    gpus: &[&Locality],
    named: &[Vec<GpuPosition>],
) -> Placement {
    let mut assignments = Vec::new();
    for (rank, own) in named.iter().enumerate() {
        assignments.extend(own.iter().map(|&gpu| Assignment { rank, gpu }));
    }
    let unmoved = Placement {
        assignments,
        cpus: Vec::new(),
    };
    let Some(allocated) = cpus_to_distribute(step, request) else {
        return unmoved;
    };
    let named: Vec<&[GpuPosition]> = named.iter().map(Vec::as_slice).collect();
    let moved = Placement {
        assignments: unmoved.assignments.clone(),
        cpus: cpus::distribute(node, step, allocated, gpus, &named, 0),
    };
    nearer_of(node, step, allocated, request.mode(), gpus, moved, || {
        unmoved
    })
}

/// `gpus` are in PCI order.
pub(crate) fn place(node: &Node, step: &Step, request: Request, gpus: &[&Locality]) -> Placement {
    // The tasks that are not spare get their GPUs as if they were alone.
    let working = request.working_ranks(step.tasks, gpus.len());
    let mut alone = step.clone();
    alone.tasks = working.len();
    alone.set_task_cpus(
        step.task_cpus()
            .iter()
            .skip(working.start)
            .cloned()
            .collect(),
    );
    let among_all = |mut placement: Placement| {
        for assignment in &mut placement.assignments {
            assignment.rank += working.start;
        }
        if !placement.cpus.is_empty() {
            placement.cpus.rotate_right(working.start);
        }
        placement
    };
    let unmoved = || {
        among_all(Placement {
            assignments: near_cpus(node, &alone, request.mode(), gpus),
            cpus: Vec::new(),
        })
    };
    let Some(allocated) = cpus_to_distribute(step, request) else {
        return unmoved();
    };
    let moved = among_all(joint::place(
        node,
        &alone,
        allocated,
        step.tasks - working.len(),
        request.mode(),
        gpus,
    ));
    nearer_of(node, step, allocated, request.mode(), gpus, moved, unmoved)
}

/// Keeps Slurm's CPU binding if rebinding would put more tasks far from their GPUs.
fn nearer_of(
    node: &Node,
    step: &Step,
    allocated: &CpuSet,
    mode: Mode,
    gpus: &[&Locality],
    moved: Placement,
    unmoved: impl FnOnce() -> Placement,
) -> Placement {
    // Under `by-rank`, the GPUs that do not divide evenly stand last in the list, where no task looks.
    let used = if mode == Mode::ByRank {
        (gpus.len() / step.tasks).max(1)
    } else {
        gpus.len()
    };
    let count_far = |placement: &Placement| {
        let is_far = |(rank, cpus): &(usize, &CpuSet)| {
            let own: Vec<_> = placement
                .share(*rank)
                .take(used)
                .map(|gpu| gpus[gpu.0])
                .collect();
            Nearness::of(node, cpus, &own).is_some_and(|nearness| !nearness.is_near())
        };
        placement.cpus.iter().enumerate().filter(is_far).count()
    };
    let far_if_moved = count_far(&moved);
    if far_if_moved == 0 || step.task_cpus().len() != step.tasks {
        return moved;
    }
    let usable: Vec<CpuSet> = step
        .task_cpus()
        .iter()
        .map(|cpus| cpus.intersection(allocated))
        .collect();
    if usable.iter().any(CpuSet::is_empty) {
        return moved;
    }
    let mut unmoved = unmoved();
    unmoved.cpus = usable;
    if count_far(&unmoved) < far_if_moved {
        unmoved
    } else {
        moved
    }
}

/// The CPUs to distribute among the tasks, if the request has `cpus` and nothing prevents that.
fn cpus_to_distribute(step: &Step, request: Request) -> Option<&CpuSet> {
    let may_move = request.cpus() && obstacle_to_cpus(step).is_none();
    if may_move {
        step.cpus.allocated.as_ref()
    } else {
        None
    }
}

/// A node's only task may be a launcher, and keeps its CPUs, unless it has only one GPU.
pub(crate) fn moves_lone_task(step: &Step, request: Request) -> bool {
    step.is_one_task_on_one_gpu() && cpus_to_distribute(step, request).is_some()
}

/// Why the option `cpus` leaves the tasks the CPUs that they have.
pub(crate) enum CpuObstacle {
    /// The user listed them, in this form of `--cpu-bind`.
    Listed(&'static str),
    /// It is not known which CPUs the step has.
    Unknown,
}

pub(crate) fn obstacle_to_cpus(step: &Step) -> Option<CpuObstacle> {
    match step.options.typed_cpu_bind {
        Some(form) if form != "none" => Some(CpuObstacle::Listed(form)),
        _ if step.cpus.allocated.is_none() => Some(CpuObstacle::Unknown),
        _ => None,
    }
}

/// How many of `count` GPUs each task asked for, if there are enough.
fn gpus_asked(step: &Step, count: usize) -> Option<usize> {
    step.options
        .gpus_per_task
        .filter(|each| (1..=count / step.tasks).contains(each))
}

fn near_cpus(node: &Node, step: &Step, mode: Mode, gpus: &[&Locality]) -> Vec<Assignment> {
    let tasks = step.tasks;
    let count = gpus.len();
    let unbound = CpuSet::default();
    let affinities = (0..tasks).map(|rank| step.task_cpus().get(rank).unwrap_or(&unbound));
    let costs = distance::from_cpus(node, affinities, gpus);
    if tasks < count {
        return several_gpus::distribute(node, gpus, &costs, gpus_asked(step, count));
    }
    let chosen = if mode == Mode::ByRank {
        // Tasks i, i + n, ... use one position, so they are placed as one.
        let mut sums = vec![0u32; count * count];
        for (at, cost) in costs.iter().enumerate() {
            sums[at % (count * count)] += cost;
        }
        solve(&sums, &vec![1..=1; count])
            .into_iter()
            .cycle()
            .take(tasks)
            .collect()
    } else {
        solve(&costs, &vec![balanced(tasks, count); count])
    };
    let assignment = |(rank, gpu)| Assignment {
        rank,
        gpu: GpuPosition(gpu),
    };
    chosen.into_iter().enumerate().map(assignment).collect()
}

fn balanced(items: usize, bins: usize) -> RangeInclusive<usize> {
    items / bins..=items.div_ceil(bins)
}
