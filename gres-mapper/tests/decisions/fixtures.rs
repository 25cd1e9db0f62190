//! Nodes, environments and requests in a few words each.

use gres_mapper::mapping::Outcome;
use gres_mapper::stock::Simulation;
use gres_mapper::{DeviceMinor, Environment, Gpu, Node, PciAddress, Request, Step, Task, Vendor};

/// From `NAME=value` words.
pub fn env(words: &str) -> Environment {
    words
        .split_whitespace()
        .map(|word| word.split_once('=').unwrap())
        .collect()
}

pub fn request(words: &str) -> Request {
    words.parse().unwrap()
}

pub fn node_of(vendor: Vendor, count: u16) -> Node {
    let gpu = |at: u16| {
        Gpu::new(
            vendor,
            DeviceMinor(128 + u32::from(at)),
            PciAddress::new(0, (at + 1) << 8),
        )
    };
    Node::with_gpus((0..count).map(gpu).collect())
}

/// Slow and fast GPUs in turn.
pub fn two_models() -> Node {
    let mut node = Node::uniform(4);
    for (gpu, model) in node.gpus.iter_mut().zip(["T4", "A100"].into_iter().cycle()) {
        gpu.model = model.to_owned();
    }
    node
}

pub fn step(gpus: &str, tasks: usize) -> Step {
    let mut step = Step::new(gpus.parse().unwrap(), tasks);
    step.slurm = Some("24.11".parse().unwrap());
    step
}

/// A task that can open all its step's GPUs.
pub fn task(node: &Node, step: &Step, rank: usize, variables: &str) -> Task {
    Task::new(rank, node.open_with(&step.gpus), env(variables))
}

/// The task's environment after its mapping.
pub fn mapped(node: &Node, step: &Step, words: &str, task: &Task) -> Environment {
    let mut env = task.env.clone();
    env.apply(
        gres_mapper::plan(node, step, request(words))
            .unwrap()
            .map(task)
            .unwrap()
            .changes(),
    );
    env
}

/// The tasks of a launch with no binding.
pub fn launched(node: &Node, step: Step, words: &str) -> Vec<(Task, Outcome)> {
    let simulation = Simulation::new(node, step, Some(Default::default()), Default::default());
    simulation
        .launch(gres_mapper::Action::Map(request(words)))
        .unwrap()
        .tasks
}

pub fn warnings(node: &Node, step: &Step, words: &str, task: &Task) -> String {
    let plan = gres_mapper::plan(node, step, request(words)).unwrap();
    plan.map(task)
        .unwrap()
        .warnings()
        .collect::<Vec<_>>()
        .join("\n")
}

/// `expected` has `NAME=value` for a variable that is set, and `NAME` for one that is not.
#[track_caller]
pub fn assert_has(env: &Environment, expected: &str) {
    for word in expected.split_whitespace() {
        let (name, value) = word
            .split_once('=')
            .map_or((word, None), |(name, value)| (name, Some(value)));
        assert_eq!(env.get(name), value, "{name} in {env:#?}");
    }
}
