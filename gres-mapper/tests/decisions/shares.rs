//! Which GPUs go together when tasks have several, and how near a GPU of unknown domain is.

use crate::fixtures::{unbound_task, uniform};
use gres_mapper::{CpuSet, Domain, Node};

use crate::fixtures::{request, step};

/// Each letter is a GPU behind the switch of that name: in NUMA domain 0 if it is small, and else in 1.
/// CPU N is domain N.
fn node(switches: &str) -> Node {
    let mut node = uniform(switches.len() as u8);
    for (gpu, switch) in node.gpus.iter_mut().zip(switches.chars()) {
        let numa = u32::from(switch.is_uppercase());
        gpu.locality.numa = Some(numa);
        gpu.locality.cpus = CpuSet::from_iter([numa]);
        gpu.locality.bridges = vec![format!("host{numa}"), switch.to_string()];
    }
    let domain =
        |id: u32, distances: [u8; 2]| Domain::new(id, CpuSet::from_iter([id]), distances.to_vec());
    node.domains = vec![domain(0, [10, 30]), domain(1, [30, 10])];
    node
}

fn shares(node: &Node, cpus: &[&str], each: Option<usize>) -> Vec<Vec<usize>> {
    let mut step = step(&format!("0-{}", node.gpus.len() - 1), cpus.len());
    step.set_task_cpus(cpus.iter().map(|cpus| cpus.parse().unwrap()).collect());
    step.options.gpus_per_task = each;
    let plan = gres_mapper::plan(node, &step, request("per-task")).unwrap();
    let share = |rank| {
        plan.map(&unbound_task(node, &step, rank))
            .unwrap()
            .indices()
            .iter()
            .map(|index| index.0 as usize)
            .collect()
    };
    (0..cpus.len()).map(share).collect()
}

#[test]
fn a_tasks_gpus_share_a_switch_where_that_costs_no_distance() {
    for (switches, cpus, each, expected) in [
        ("abab", ["0", "0"], None, "[[0, 2], [1, 3]]"),
        ("abba", ["0", "0"], None, "[[0, 3], [1, 2]]"),
        ("aabbb", ["0", "0"], None, "[[0, 1], [2, 3, 4]]"),
        ("aaaab", ["0", "0"], None, "[[0, 1, 2], [3, 4]]"),
        ("abcac", ["0", "0"], Some(2), "[[0, 3], [2, 4]]"),
        ("aAbB", ["1", "0"], None, "[[1, 3], [0, 2]]"),
        ("aaaA", ["1", "0"], Some(3), "[[3, 0], [1, 2]]"),
        ("aaaAA", ["1", "0"], Some(2), "[[3, 4], [0, 1]]"),
    ] {
        assert_eq!(
            format!("{:?}", shares(&node(switches), &cpus, each)),
            expected,
            "{switches}"
        );
    }
}

#[test]
fn no_exchange_between_two_tasks_would_bring_their_gpus_closer() {
    let mut chance = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let switches: Vec<char> = (0..chance.usize(4..9))
            .map(|_| chance.choice("abcAB".chars().collect::<Vec<_>>()).unwrap())
            .collect();
        let cpus: Vec<&str> = (0..chance.usize(2..4))
            .map(|_| chance.choice(["0", "1"]).unwrap())
            .collect();
        let shares = shares(&node(&String::from_iter(&switches)), &cpus, None);
        let is_far = |task: usize, gpu: usize| switches[gpu].is_uppercase() != (cpus[task] == "1");
        let mates = |task: usize, gpu: usize, without: usize| {
            shares[task]
                .iter()
                .filter(|mate| **mate != without && switches[**mate] == switches[gpu])
                .count()
        };
        let sizes: Vec<usize> = shares.iter().map(Vec::len).collect();
        assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 1);
        let held: Vec<(usize, usize)> = (0..cpus.len())
            .flat_map(|task| shares[task].iter().map(move |gpu| (task, *gpu)))
            .collect();
        for (&(one, a), &(other, b)) in held
            .iter()
            .flat_map(|one| held.iter().map(move |other| (one, other)))
        {
            assert!(
                !(is_far(one, a) && is_far(other, b) && cpus[one] != cpus[other]),
                "{switches:?} {cpus:?}"
            );
            if one != other && switches[a].is_uppercase() == switches[b].is_uppercase() {
                let gain =
                    mates(one, b, a) + mates(other, a, b) > mates(one, a, a) + mates(other, b, b);
                assert!(!gain, "{shares:?} of {switches:?} on {cpus:?}");
            }
        }
    }
}

#[test]
fn a_task_is_nearest_the_gpu_that_most_of_its_cpus_are_local_to() {
    let mut node = node("aA");
    node.domains.clear();
    for (gpu, cpus) in node.gpus.iter_mut().zip(["0-9", "10-19"]) {
        gpu.locality.numa = None;
        gpu.locality.cpus = cpus.parse().unwrap();
    }
    for (cpus, expected) in [
        (["9-11", "8-10"], [[1], [0]]),
        (["10-12", "0-19"], [[1], [0]]),
        (["", "0,30"], [[1], [0]]),
        (["9,10", "0-19"], [[0], [1]]),
    ] {
        assert_eq!(shares(&node, &cpus, None), expected, "{cpus:?}");
    }
}
