//! Distributes a step's CPUs among tasks whose GPUs are already chosen.
//!
//! Tasks take CPUs in turns: first those local to their GPUs, then those at the next distance, and so on. So no task
//! takes a CPU that a nearer task needs, and tasks that compete for a domain get equal parts.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use super::{GpuPosition, distance, nearness};
use crate::{CpuSet, Locality, Node, Step};

/// Cores, or single threads, that are equally far from every GPU: as a rule, those of one NUMA domain.
struct Region {
    units: Vec<CpuSet>,
    /// The distance to each GPU.
    distances: Vec<u32>,
    /// How many units can still be claimed.
    free: usize,
}

/// What one task has claimed.
#[derive(Clone)]
struct Claim {
    /// The distance from each region to the task's nearest GPU.
    distances: Vec<u32>,
    /// How many units it has of each region.
    units: Vec<usize>,
    total: usize,
}

/// Returns the CPUs of each task in `gpus_of_tasks`, followed by those of the `spares`. `allocated` must not be empty.
pub(super) fn distribute(
    node: &Node,
    step: &Step,
    allocated: &CpuSet,
    gpus: &[&Locality],
    gpus_of_tasks: &[&[GpuPosition]],
    spares: usize,
) -> Vec<CpuSet> {
    let working = gpus_of_tasks.len();
    let tasks = working + spares;
    let cores = node.cores_among(allocated);
    let threads = cores.iter().map(CpuSet::len).min().unwrap_or(1) as usize;
    let fitting = 1..=allocated.len() as usize / tasks;
    let asked = step.cpus.per_task.filter(|cpus| fitting.contains(cpus));
    // A core is split only if there are too few for each task to have whole ones.
    let cores_each = asked.map_or(1, |cpus| cpus.div_ceil(threads));
    let splits_cores = cores_each * tasks > cores.len();
    let units: Vec<CpuSet> = if splits_cores {
        cores
            .iter()
            .flat_map(CpuSet::iter)
            .map(|cpu| CpuSet::from_iter([cpu]))
            .collect()
    } else {
        cores
    };

    let count = units.len();
    let mut regions = regions(node, units, gpus);
    let mut claims: Vec<Claim> = gpus_of_tasks
        .iter()
        .map(|own| Claim::new(&regions, own))
        .collect();
    let mut spare_claims = vec![Claim::of_spare(&regions, &claims); spares];
    // Spare tasks take what the others have left.
    let mut deal = |regions: &mut [Region], most: usize, most_for_spare: usize| {
        take_turns(regions, &mut claims, most);
        take_turns(regions, &mut spare_claims, most_for_spare);
    };
    match asked {
        Some(cpus) if splits_cores => deal(&mut regions, cpus, cpus),
        Some(_) => deal(&mut regions, cores_each, cores_each),
        None if tasks <= count => {
            // The remainder is distributed last, so that no task loses a near CPU to it.
            deal(&mut regions, (count - spares) / working, 1);
            deal(&mut regions, (count - spares).div_ceil(working), 1);
        }
        None => {
            // Every CPU gets as many tasks as all can have, and then at most one more.
            for tasks_on_each in [tasks / count, 1] {
                for region in &mut regions {
                    region.free = region.units.len() * tasks_on_each;
                }
                deal(&mut regions, 1, 1);
            }
        }
    }
    claims.extend(spare_claims);
    let units_in_core = if splits_cores { threads } else { 1 };
    let shares = hand_out(&regions, &claims, units_in_core);
    let most = asked.unwrap_or(usize::MAX);
    let mut shares: Vec<CpuSet> = shares
        .into_iter()
        .map(|cpus| cpus.into_iter().take(most).collect())
        .collect();
    // A whole-node job without -c has asked for no number of CPUs, so far CPUs can stay idle.
    if step.cpus.job.has_all_cpus && step.cpus.per_task.is_none() {
        for (share, own) in shares.iter_mut().zip(gpus_of_tasks) {
            let own: Vec<_> = own.iter().map(|gpu| gpus[gpu.0]).collect();
            *share = nearness::near_part(node, share, &own);
        }
    }
    shares
}

/// Divides the step's CPUs among all `gpus`, and returns the part of the `chosen` ones. So launchers with different
/// GPUs get different CPUs without communicating.
pub(crate) fn of_some_gpus(
    node: &Node,
    step: &Step,
    allocated: &CpuSet,
    gpus: &[&Locality],
    chosen: &[usize],
) -> CpuSet {
    let each: Vec<[GpuPosition; 1]> = (0..gpus.len()).map(|at| [GpuPosition(at)]).collect();
    let each: Vec<&[GpuPosition]> = each.iter().map(|gpu| &gpu[..]).collect();
    let shares = distribute(node, step, allocated, gpus, &each, 0);
    chosen
        .iter()
        .map(|at| &shares[*at])
        .fold(CpuSet::default(), CpuSet::with)
}

fn regions(node: &Node, units: Vec<CpuSet>, gpus: &[&Locality]) -> Vec<Region> {
    let distances = distance::from_cpus(node, &units, gpus);
    let mut alike: BTreeMap<_, Vec<CpuSet>> = BTreeMap::new();
    for (unit, row) in units.into_iter().zip(distances.chunks(gpus.len())) {
        let domain = node
            .domains
            .iter()
            .position(|domain| domain.cpus.overlap(&unit) > 0);
        alike.entry((domain, row)).or_default().push(unit);
    }
    let region = |((_, row), units): ((_, &[u32]), Vec<CpuSet>)| Region {
        free: units.len(),
        units,
        distances: row.to_vec(),
    };
    alike.into_iter().map(region).collect()
}

impl Claim {
    fn new(regions: &[Region], gpus: &[GpuPosition]) -> Self {
        let to_nearest = |region: &Region| gpus.iter().map(|gpu| region.distances[gpu.0]).min();
        Self {
            distances: regions.iter().filter_map(to_nearest).collect(),
            units: vec![0; regions.len()],
            total: 0,
        }
    }

    /// A spare task prefers the regions that are farthest from the `others`.
    fn of_spare(regions: &[Region], others: &[Self]) -> Self {
        let to_nearest = |at: usize| others.iter().map(|other| other.distances[at]).min();
        Self {
            distances: (0..regions.len())
                .filter_map(to_nearest)
                .map(|far| u32::MAX - far)
                .collect(),
            units: vec![0; regions.len()],
            total: 0,
        }
    }
}

/// Lets every task claim units until it has `most`, or none is left.
fn take_turns(regions: &mut [Region], claims: &mut [Claim], most: usize) {
    let distances: BTreeSet<u32> = claims
        .iter()
        .flat_map(|claim| claim.distances.iter().copied())
        .collect();
    for distance in distances {
        // Counts the tasks that are nearer to a region than `distance`, and those at exactly that distance.
        let demand = |at: usize| {
            let tasks = |order| {
                claims
                    .iter()
                    .filter(|claim| claim.distances[at].cmp(&distance) == order)
                    .count()
            };
            (tasks(Ordering::Less), tasks(Ordering::Equal))
        };
        let demands: Vec<_> = (0..regions.len()).map(demand).collect();
        // The task that has least goes next.
        let mut queue: BinaryHeap<_> = (0..claims.len())
            .map(|rank| Reverse((claims[rank].total, rank)))
            .collect();
        while let Some(Reverse((total, rank))) = queue.pop() {
            if total == most {
                break;
            }
            let claim = &mut claims[rank];
            let open = (0..regions.len())
                .filter(|&at| claim.distances[at] == distance && regions[at].free > 0);
            // Prefer a region that other tasks do not need, and stay in one region if possible.
            let preference =
                |&at: &usize| (demands[at], claim.units[at] == 0, Reverse(regions[at].free));
            let Some(at) = open.min_by_key(preference) else {
                continue;
            };
            regions[at].free -= 1;
            claim.units[at] += 1;
            claim.total += 1;
            queue.push(Reverse((claim.total, rank)));
        }
    }
}

/// Turns the claims into CPUs, nearest first.
fn hand_out(regions: &[Region], claims: &[Claim], units_in_core: usize) -> Vec<Vec<u32>> {
    let mut shares = vec![Vec::new(); claims.len()];
    for (at, region) in regions.iter().enumerate() {
        let mut units: Vec<&CpuSet> = region.units.iter().collect();
        units.sort_by_key(|unit| Reverse(unit.len()));
        let owners = if units.iter().all(|unit| unit.len() == units[0].len()) {
            in_runs(claims, at, units_in_core)
        } else {
            in_turn(claims, at)
        };
        for (rank, unit) in owners.into_iter().zip(units.iter().cycle()) {
            let distance = claims[rank].distances[at];
            shares[rank].extend(unit.iter().map(|cpu| (distance, cpu)));
        }
    }
    let nearest_first = |mut share: Vec<(u32, u32)>| {
        share.sort_by_key(|(distance, _)| *distance);
        share.into_iter().map(|(_, cpu)| cpu).collect()
    };
    shares.into_iter().map(nearest_first).collect()
}

/// The owner of each unit of a region. Each task gets neighbouring units, which share caches.
fn in_runs(claims: &[Claim], region: usize, units_in_core: usize) -> Vec<usize> {
    // Claims of whole cores go first, so that they begin at a core's first thread.
    let mut ranks: Vec<usize> = (0..claims.len()).collect();
    ranks.sort_by_key(|&rank| claims[rank].units[region] % units_in_core != 0);
    let run = |rank: usize| std::iter::repeat_n(rank, claims[rank].units[region]);
    ranks.into_iter().flat_map(run).collect()
}

/// Like [`in_runs`], where the last cores have lost threads, as under `--thread-spec`. Those smaller cores go to the
/// tasks with the most cores.
fn in_turn(claims: &[Claim], region: usize) -> Vec<usize> {
    let mut turns = Vec::new();
    for (rank, claim) in claims.iter().enumerate() {
        turns.extend((0..claim.units[region]).map(|turn| (turn, claim.total, rank)));
    }
    turns.sort_unstable();
    turns.into_iter().map(|(_, _, rank)| rank).collect()
}
