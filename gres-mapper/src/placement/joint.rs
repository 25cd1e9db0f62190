//! Chooses GPUs and CPUs together. The tasks have no CPUs yet, so they are interchangeable. First the GPUs are grouped.
//! Then the groups with the most nearby CPUs get the tasks. Last, each task gets CPUs.

use std::cmp::Reverse;
use std::iter::repeat_n;

use super::{Assignment, GpuPosition, Placement, cpus, distance, gpus_asked, several_gpus};
use crate::{CpuSet, Locality, Mode, Node, Step};

/// GPUs that one task gets, or one GPU that tasks share.
struct Group {
    gpus: Vec<GpuPosition>,
    /// The step's CPUs that are local to these GPUs.
    local: CpuSet,
    /// The distance from all the step's CPUs.
    distance: u32,
    tasks: usize,
}

/// `step.tasks` does not count the `spares`. Their CPUs come last in the result.
pub(super) fn place(
    node: &Node,
    step: &Step,
    allocated: &CpuSet,
    spares: usize,
    mode: Mode,
    gpus: &[&Locality],
) -> Placement {
    let mut groups = groups(node, step, allocated, gpus);
    add_remaining_tasks(step, allocated, &mut groups);
    let gpus_of_tasks: Vec<&[GpuPosition]> = if mode == Mode::ByRank {
        // Task i uses position i mod n, so the groups with one task more stand first.
        groups.sort_by_key(|group| Reverse(group.tasks));
        groups
            .iter()
            .cycle()
            .take(step.tasks)
            .map(|group| &group.gpus[..])
            .collect()
    } else {
        groups
            .iter()
            .flat_map(|group| repeat_n(&group.gpus[..], group.tasks))
            .collect()
    };

    let cpus = cpus::distribute(node, step, allocated, gpus, &gpus_of_tasks, spares);
    let mut assignments = Vec::new();
    for (rank, own) in gpus_of_tasks.into_iter().enumerate() {
        let mut nearest_first = own.to_vec();
        nearest_first
            .sort_by_cached_key(|gpu| distance::from_cpus(node, [&cpus[rank]], &[gpus[gpu.0]]));
        assignments.extend(
            nearest_first
                .into_iter()
                .map(|gpu| Assignment { rank, gpu }),
        );
    }
    Placement { assignments, cpus }
}

/// Forms the groups, and gives each the same number of tasks.
fn groups(node: &Node, step: &Step, allocated: &CpuSet, gpus: &[&Locality]) -> Vec<Group> {
    let distances = distance::from_cpus(node, [allocated], gpus);
    let asked = gpus_asked(step, gpus.len());
    let count = asked.map_or(step.tasks.min(gpus.len()), |each| gpus.len() / each);
    let mut members = vec![Vec::new(); count];
    if count == gpus.len() {
        for (position, group) in members.iter_mut().enumerate() {
            group.push(GpuPosition(position));
        }
    } else {
        for assignment in several_gpus::distribute(node, gpus, &distances.repeat(count), asked) {
            members[assignment.rank].push(assignment.gpu);
        }
    }
    let group = |members: Vec<GpuPosition>| {
        let near = members
            .iter()
            .flat_map(|gpu| node.cpus_near(gpus[gpu.0]).iter());
        Group {
            local: near.collect::<CpuSet>().intersection(allocated),
            distance: members.iter().map(|gpu| distances[gpu.0]).sum(),
            tasks: step.tasks / count,
            gpus: members,
        }
    };
    members.into_iter().map(group).collect()
}

/// Gives each task that is left over to the group in which it would have the most local CPUs.
fn add_remaining_tasks(step: &Step, allocated: &CpuSet, groups: &mut [Group]) {
    // In thousandths of a CPU, since there may be more tasks than CPUs.
    let even_share = allocated.len() as usize * 1000 / step.tasks;
    let wanted = step
        .cpus
        .per_task
        .map_or(even_share, |cpus| even_share.min(cpus.saturating_mul(1000)));
    let fewest = step.tasks / groups.len();
    for _ in 0..step.tasks % groups.len() {
        let local_share = |group: &Group| {
            let rivals = groups
                .iter()
                .filter(|other| other.local.overlap(&group.local) > 0);
            let tasks = 1 + rivals.map(|rival| rival.tasks).sum::<usize>();
            wanted.min(group.local.len() as usize * 1000 / tasks)
        };
        let candidates = (0..groups.len()).filter(|&at| groups[at].tasks == fewest);
        let best =
            candidates.min_by_key(|&at| (Reverse(local_share(&groups[at])), groups[at].distance));
        if let Some(best) = best {
            groups[best].tasks += 1;
        }
    }
}
