//! Several GPUs for each task: near its CPUs, and then near each other.

use std::ops::RangeInclusive;

use super::solver::solve;
use super::{Assignment, GpuPosition, balanced, distance};
use crate::{Locality, Node};

/// With fewer tasks than GPUs, the GPUs are the items and the tasks the bins. `costs` has a row for each
/// task, and each gets `asked` GPUs or else an even share.
pub(super) fn distribute(
    node: &Node,
    gpus: &[&Locality],
    costs: &[u32],
    asked: Option<usize>,
) -> Vec<Assignment> {
    let count = gpus.len();
    let tasks = costs.len() / count;
    let mut sizes = vec![asked.map_or(balanced(count, tasks), |each| each..=each); tasks];
    let spare = asked.map_or(0, |each| count - each * tasks);
    sizes.push(spare..=spare);
    let cost = |task: usize, gpu: usize| {
        if task == tasks {
            0
        } else {
            costs[task * count + gpu]
        }
    };
    let by_gpu: Vec<u32> = (0..count)
        .flat_map(|gpu| (0..=tasks).map(move |task| cost(task, gpu)))
        .collect();
    let mut owner = solve(&by_gpu, &sizes);
    if *sizes[0].end() > 1 {
        // Firmware may give two distances for one pair. With their sum, each change is a gain, so the loop ends.
        let both_ways = |a, b| distance::between(node, a, b) + distance::between(node, b, a);
        let apart: Vec<Vec<u32>> = gpus
            .iter()
            .map(|a| gpus.iter().map(|b| both_ways(a, b)).collect())
            .collect();
        while improve_pcie_locality(&mut owner, &sizes, &cost, &apart) {}
        while restore_rank_order(&mut owner, tasks, &cost) {}
    }
    let mut assignments = Vec::new();
    for (gpu, rank) in owner.into_iter().enumerate() {
        // The last bin holds the GPUs that no task asked for.
        if rank < tasks {
            assignments.push(Assignment {
                rank,
                gpu: GpuPosition(gpu),
            });
        }
    }
    assignments.sort_by_key(|&Assignment { rank, gpu }| (rank, cost(rank, gpu.0), gpu));
    assignments
}

/// Exchanges or hands over GPUs wherever that brings a task's GPUs closer to each other and
/// leaves the total distance to the CPUs as it is. Says whether it changed anything.
fn improve_pcie_locality(
    owner: &mut [usize],
    sizes: &[RangeInclusive<usize>],
    cost: &impl Fn(usize, usize) -> u32,
    apart: &[Vec<u32>],
) -> bool {
    let spare = sizes.len() - 1;
    let count = owner.len();
    // How far `gpu` is from the GPUs of `task`, leaving out `without`.
    let spread = |owner: &[usize], task: usize, gpu: usize, without: usize| -> u32 {
        let mates =
            (0..count).filter(|&mate| task != spare && owner[mate] == task && mate != without);
        mates.map(|mate| apart[gpu][mate]).sum()
    };
    let size = |owner: &[usize], task: usize| owner.iter().filter(|one| **one == task).count();
    let mut changed = false;
    for (a, b) in (0..count).flat_map(|a| (0..count).map(move |b| (a, b))) {
        let from = owner[a];
        let to = owner[b];
        if from == to {
            continue;
        }
        if cost(from, a) + cost(to, b) == cost(from, b) + cost(to, a)
            && spread(owner, from, b, a) + spread(owner, to, a, b)
                < spread(owner, from, a, a) + spread(owner, to, b, b)
        {
            owner.swap(a, b);
            changed = true;
        } else if cost(from, a) == cost(to, a)
            && sizes[from].contains(&(size(owner, from) - 1))
            && sizes[to].contains(&(size(owner, to) + 1))
            && spread(owner, to, a, a) < spread(owner, from, a, a)
        {
            owner[a] = to;
            changed = true;
        }
    }
    changed
}

/// Swaps the GPUs of two tasks if that costs nothing and gives the lower rank the earlier GPU.
fn restore_rank_order(
    owner: &mut [usize],
    tasks: usize,
    cost: &impl Fn(usize, usize) -> u32,
) -> bool {
    let mut changed = false;
    for (low, high) in (0..tasks).flat_map(|low| (low + 1..tasks).map(move |high| (low, high))) {
        let other = |task: usize| low + high - task;
        let held: Vec<usize> = (0..owner.len())
            .filter(|&gpu| owner[gpu] == low || owner[gpu] == high)
            .collect();
        let now: u32 = held.iter().map(|&gpu| cost(owner[gpu], gpu)).sum();
        let traded: u32 = held.iter().map(|&gpu| cost(other(owner[gpu]), gpu)).sum();
        if owner[held[0]] == high && now == traded {
            held.iter().for_each(|&gpu| owner[gpu] = other(owner[gpu]));
            changed = true;
        }
    }
    changed
}
