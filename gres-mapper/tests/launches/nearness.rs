//! What `cpus` promises of whole launches: it never does worse, and on a whole node it leaves no task far.

use gres_mapper::{GresSet, LaunchedTask, Node, Srun, examples};

use crate::nodes::with_threads;

fn tasks(node: &Node, allocation: &GresSet, line: &str) -> Option<Vec<LaunchedTask>> {
    let launch = line.parse::<Srun>().unwrap().run(node, allocation.clone());
    Some(launch.ok()?.remapped)
}

fn count_near(tasks: &[LaunchedTask]) -> usize {
    tasks
        .iter()
        .filter(|task| task.is_near() == Some(true))
        .count()
}

#[test]
fn no_fewer_tasks_are_near_than_without_the_word() {
    let mut chance = fastrand::Rng::with_seed(25);
    let mut nodes: Vec<Node> = examples::names().filter_map(examples::node).collect();
    nodes.push(with_threads("dgx-a100"));
    let mut compared = 0;
    for _ in 0..1500 {
        let node = &nodes[chance.usize(..nodes.len())];
        let count = chance.usize(1..=node.gres.len());
        let allocation = chance
            .choice(node.allocations(count).collect::<Vec<_>>())
            .unwrap();
        let mut line = format!("-n{} ", chance.usize(1..=10));
        if chance.bool() {
            line += &format!("-c{} ", chance.usize(1..=12));
        }
        for choices in [
            ["", "", "--gpus-per-task=1 ", "--gpu-bind=map_gpu:1,0 "],
            ["", "--cpu-bind=cores ", "--exact ", "--hint=nomultithread "],
            [
                "--gpu-remap=per-task",
                "--gpu-remap=by-rank",
                "--gpu-remap=auto",
                "--gpu-remap=per-task,spare-first",
            ],
        ] {
            line += chance.choice(choices).unwrap();
        }
        if let Some(without) = tasks(node, &allocation, &line) {
            let with = tasks(node, &allocation, &format!("{line},cpus")).unwrap();
            assert!(
                count_near(&with) >= count_near(&without),
                "{line} on {allocation} of {}",
                node.domains.len()
            );
            compared += 1;
        }
    }
    assert!(compared > 1000);
}

#[test]
fn on_a_whole_node_a_task_for_each_gpu_is_near_and_has_cpus_of_its_own() {
    for node in examples::names().filter_map(examples::node) {
        for allocation in [1, 2, node.gres.len() / 2]
            .into_iter()
            .flat_map(|count| node.allocations(count))
        {
            let line = format!(
                "-n{} --gpus-per-task=1 --gpu-remap=per-task,cpus",
                allocation.len()
            );
            let tasks = tasks(&node, &allocation, &line).unwrap();
            assert_eq!(count_near(&tasks), tasks.len(), "{allocation}");
            for (at, task) in tasks.iter().enumerate() {
                assert!(
                    task.warnings().is_empty()
                        && tasks[..at]
                            .iter()
                            .all(|other| other.cpus().overlap(task.cpus()) == 0)
                );
            }
        }
    }
}

#[test]
fn a_task_keeps_as_many_cpus_as_leave_it_near_and_mvapich_is_told_if_it_moved() {
    let dgx = examples::node("dgx-a100").unwrap();
    for (gpus, flags, cpus, told) in [
        ("5", "--gpu-remap=per-task,cpus", "64-79,112-127", Some("0")),
        (
            "5",
            "--gpus-per-task=1 --gpu-remap=auto,cpus",
            "64-79,112-127",
            Some("0"),
        ),
        (
            "5",
            "-c2 -O --gpu-remap=per-task,cpus",
            "112-113",
            Some("0"),
        ),
        ("5", "-c2 --gpu-remap=per-task,cpus", "64-65", None),
        ("0-7", "-n1 --gpu-remap=per-task,cpus", "0-127", None),
    ] {
        let task = tasks(&dgx, &gpus.parse().unwrap(), flags)
            .unwrap()
            .remove(0);
        assert_eq!(
            (
                task.cpus().to_string().as_str(),
                task.env("MV2_ENABLE_AFFINITY")
            ),
            (cpus, told),
            "{flags}"
        );
    }
    let own = "--gpu-remap=per-task,cpus"
        .parse::<Srun>()
        .unwrap()
        .env("MV2_ENABLE_AFFINITY", "1");
    assert_eq!(
        own.run(&dgx, "5".parse().unwrap()).unwrap().remapped[0].env("MV2_ENABLE_AFFINITY"),
        Some("1")
    );
}
