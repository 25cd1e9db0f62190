//! Placement against brute force, and against the maps that sites wrote for their own nodes.

mod fixtures;

use fixtures::{unbound_task, uniform};
use gres_mapper::{CpuSet, Domain, GresIndex, Node, PciAddress, Port, Step};

/// A node whose CPU N is NUMA domain N.
fn node(numa: &[u32], distances: &[Vec<u8>]) -> Node {
    let mut node = uniform(numa.len() as u8);
    node.gpus
        .iter_mut()
        .zip(numa)
        .for_each(|(gpu, numa)| gpu.locality.numa = Some(*numa));
    node.domains = (0..)
        .zip(distances)
        .map(|(id, row)| Domain::new(id, CpuSet::from_iter([id]), row.clone()))
        .collect();
    node
}

fn sockets(domains: usize, each: usize) -> Vec<Vec<u8>> {
    let far = |from: usize, to: usize| {
        [32, 12, 10][usize::from(from / each == to / each) + usize::from(from == to)]
    };
    (0..domains)
        .map(|from| (0..domains).map(|to| far(from, to)).collect())
        .collect()
}

fn step(held: &[usize], cpus: &[u32]) -> Step {
    let mut step = Step::new(
        held.iter().map(|index| GresIndex(*index as u32)).collect(),
        cpus.len(),
    );
    step.set_task_cpus(cpus.iter().map(|cpu| CpuSet::from_iter([*cpu])).collect());
    step
}

/// The GPUs that each task sees.
fn seen(node: &Node, step: &Step, words: &str) -> Vec<Vec<usize>> {
    let plan = gres_mapper::plan(node, step, words.parse().unwrap()).unwrap();
    (0..step.tasks)
        .map(|rank| {
            plan.map(&unbound_task(node, step, rank))
                .unwrap()
                .indices()
                .iter()
                .map(|index| index.0 as usize)
                .collect()
        })
        .collect()
}

/// The first of the cheapest ways to put items into bins so that their counts differ by at most one.
fn brute_force(items: usize, bins: usize, cost: impl Fn(usize, usize) -> u32) -> (u32, Vec<usize>) {
    let choices = (0..bins.pow(items as u32)).map(|code| {
        (0..items as u32)
            .rev()
            .map(|at| code / bins.pow(at) % bins)
            .collect()
    });
    let is_balanced = |choice: &Vec<usize>| {
        (0..bins).all(|bin| {
            (items / bins..=items.div_ceil(bins))
                .contains(&choice.iter().filter(|own| **own == bin).count())
        })
    };
    let total = |choice: Vec<usize>| {
        (
            choice
                .iter()
                .enumerate()
                .map(|(item, bin)| cost(item, *bin))
                .sum(),
            choice,
        )
    };
    choices.filter(is_balanced).map(total).min().unwrap()
}

fn assert_optimal(numa: &[u32], cpus: &[u32], distances: &[Vec<u8>]) {
    let (gpus, tasks, case) = (
        numa.len(),
        cpus.len(),
        format!("CPUs {cpus:?}, GPUs {numa:?}, {distances:?}"),
    );
    let (node, step) = (
        node(numa, distances),
        step(&(0..gpus).collect::<Vec<_>>(), cpus),
    );
    let cost =
        |task: usize, gpu: usize| u32::from(distances[cpus[task] as usize][numa[gpu] as usize]);
    let (shares, list) = (
        seen(&node, &step, "per-task"),
        seen(&node, &step, "by-rank").remove(0),
    );
    if tasks >= gpus {
        assert_eq!(shares.concat(), brute_force(tasks, gpus, cost).1, "{case}");
        let of_position =
            |at: usize, gpu: usize| (at..tasks).step_by(gpus).map(|task| cost(task, gpu)).sum();
        assert_eq!(list, brute_force(gpus, gpus, of_position).1, "{case}");
    } else {
        let total: u32 = (0..tasks)
            .flat_map(|task| shares[task].iter().map(move |gpu| cost(task, *gpu)))
            .sum();
        assert_eq!(
            total,
            brute_force(gpus, tasks, |gpu, task| cost(task, gpu)).0,
            "{case}"
        );
        let each = gpus / tasks;
        assert!(
            (0..tasks).all(|task| list[task * each..][..each]
                .iter()
                .all(|gpu| shares[task].contains(gpu))),
            "{case}"
        );
    }
}

#[test]
fn every_small_case_is_as_near_as_brute_force() {
    let layouts = |count: u32| {
        (0..3u32.pow(count)).map(move |code| (0..count).map(|at| code / 3u32.pow(at) % 3).collect())
    };
    let all: Vec<Vec<u32>> = (1..=4).flat_map(layouts).collect();
    all.iter().for_each(|numa| {
        all.iter()
            .for_each(|cpus| assert_optimal(numa, cpus, &sockets(3, 2)))
    });
}

#[test]
fn random_one_way_distances_are_as_near_as_brute_force() {
    let mut chance = fastrand::Rng::with_seed(1);
    for _ in 0..600 {
        let distances: Vec<Vec<u8>> = (0..5)
            .map(|_| (0..5).map(|_| chance.u8(10..16)).collect())
            .collect();
        let [numa, cpus] = [5, 7].map(|most| {
            (0..chance.usize(1..=most))
                .map(|_| chance.u32(..5))
                .collect::<Vec<_>>()
        });
        assert_optimal(&numa, &cpus, &distances);
    }
}

/// Name, domains in all, domains in a socket, each GPU's domain, and the site's GPU for each rank.
type Published = (&'static str, usize, usize, &'static [u32], &'static [usize]);
const PUBLISHED: [Published; 6] = [
    (
        "DGX A100",
        8,
        4,
        &[3, 3, 1, 1, 7, 7, 5, 5],
        &[2, 3, 0, 1, 6, 7, 4, 5],
    ),
    (
        "DGX H100",
        2,
        1,
        &[0, 0, 0, 0, 1, 1, 1, 1],
        &[0, 1, 2, 3, 4, 5, 6, 7],
    ),
    ("Perlmutter", 4, 4, &[3, 2, 1, 0], &[3, 2, 1, 0]),
    (
        "LUMI-G",
        4,
        4,
        &[3, 3, 1, 1, 0, 0, 2, 2],
        &[4, 5, 2, 3, 6, 7, 0, 1],
    ),
    ("Aurora", 2, 1, &[0, 0, 0, 1, 1, 1], &[0, 1, 2, 3, 4, 5]),
    ("GH200", 4, 1, &[0, 1, 2, 3], &[0, 1, 2, 3]),
];

#[test]
fn published_nodes_are_placed_as_near_as_their_sites_maps_on_every_subset() {
    for (name, domains, each, numa, map) in PUBLISHED {
        let (node, whole) = (
            node(numa, &sockets(domains, each)),
            (1usize << map.len()) - 1,
        );
        // The site's ranks that these masks keep, with their CPUs or with their GPUs.
        let kept = |mask: usize| {
            (0..map.len())
                .filter(move |rank| (mask >> rank) & 1 == 1)
                .map(|rank| map[rank])
        };
        for (of_gpus, of_cpus) in
            (1..=whole).flat_map(|mask| [(mask, mask), (mask, (1 << mask.count_ones()) - 1)])
        {
            let (held, cpus): (Vec<_>, Vec<_>) = (
                kept(of_gpus).collect(),
                kept(of_cpus).map(|gpu| numa[gpu]).collect(),
            );
            let far = |(cpu, gpu): (&u32, &usize)| {
                u32::from(node.domains[*cpu as usize].distances[numa[*gpu] as usize])
            };
            let total = |gpus: &[usize]| cpus.iter().zip(gpus).map(far).sum::<u32>();
            let ours = seen(&node, &step(&held, &cpus), "per-task").concat();
            assert!(
                total(&ours) <= total(&held),
                "{name}: {ours:?} against {held:?}"
            );
            assert_eq!(seen(&node, &step(&held, &cpus), "by-rank")[0], ours);
            assert!(of_gpus != whole || ours == map, "{name}: {ours:?}");
        }
    }
}

#[test]
fn a_task_with_several_gpus_gets_ones_behind_one_switch() {
    let mut node = node(&[0; 6], &sockets(1, 1));
    for (gpu, switch) in node.gpus.iter_mut().zip(["a", "b", "c", "a", "c", "b"]) {
        gpu.locality.bridges = vec!["host".into(), switch.into()];
    }
    assert_eq!(
        seen(&node, &step(&[0, 1, 2, 3, 4, 5], &[0; 3]), "per-task"),
        [[0, 3], [1, 5], [2, 4]]
    );
}

#[test]
fn tasks_keep_the_count_that_they_asked_for() {
    let mut step = step(&[0, 1, 2, 3], &[1, 0]);
    step.options.gpus_per_task = Some(1);
    assert_eq!(
        seen(&node(&[0, 0, 1, 1], &sockets(2, 1)), &step, "per-task"),
        [[2], [0]]
    );
}

#[test]
fn pci_addresses_compare_as_numbers() {
    let addresses = [
        "0009:01:00.0",
        "0019:01:00.0",
        "0039:01:00.0",
        "10000:00:00.0",
    ];
    assert!(
        addresses
            .map(|text| text.parse::<PciAddress>().unwrap())
            .is_sorted()
    );
}

#[test]
fn tasks_spread_over_equally_near_ports_of_the_compute_fabric() {
    let mut node = node(&[0; 4], &sockets(1, 1));
    node.ports = ["down", "management", "mlx5_2", "mlx5_3"]
        .map(|card| Port::new(card, 1, 200))
        .to_vec();
    (
        node.ports[0].active,
        node.ports[1].infiniband,
        node.ports[1].rate,
    ) = (false, false, 25);
    let step = step(&[0, 1, 2, 3], &[0; 4]);
    let plan = gres_mapper::plan(&node, &step, "per-task,nic".parse().unwrap()).unwrap();
    let card = |rank: usize| {
        let mapping = plan.map(&unbound_task(&node, &step, rank)).unwrap();
        mapping
            .changes()
            .iter()
            .find(|change| change.name == "MV2_IBA_HCA")
            .unwrap()
            .value
            .clone()
            .unwrap()
    };
    assert_eq!(
        [0, 1, 2, 3].map(card),
        ["mlx5_2", "mlx5_3", "mlx5_2", "mlx5_3"]
    );
}
