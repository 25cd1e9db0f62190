//! What only Slurm's own commands can tell a task. One task on a node asks, and only if the variables do not tell.

use std::net::ToSocketAddrs;

use gres_mapper::inference::Process;
use gres_mapper::{Environment, FirstNode, GresSet};

use crate::rendezvous::meet;
use crate::subprocess::answer_of;

/// The job's GRES indices on this node. For a heterogeneous job, `scontrol` lists every component.
pub(super) fn jobs_gpus(env: &Environment) -> Option<GresSet> {
    let node = env.get("SLURMD_NODENAME")?;
    let job = answer_of("scontrol", &["-d", "show", "job", env.get("SLURM_JOB_ID")?])?;
    // As in `Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,3),shard:0`. A job's name may look like that too.
    let mut lines = job
        .lines()
        .filter_map(|line| line.strip_prefix("     Nodes=")?.split_once(" CPU_IDs="));
    let (_, line) = lines.find(|(nodes, _)| slurm_conf::matches(nodes, node) == Ok(true))?;
    let mut indices = Vec::new();
    for item in line.split_once("GRES=")?.1.split_inclusive(')') {
        let name = item.split('(').next()?.rsplit(',').next()?;
        if name.split(':').next() == Some("gpu") {
            indices.extend(item.parse::<GresSet>().ok()?.iter());
        }
    }
    (!indices.is_empty()).then(|| indices.into_iter().collect())
}

/// The name of the node that has the step's task 0, and its address if that name does not resolve.
pub fn first_node(process: &Process) -> Option<FirstNode> {
    let env = &process.env;
    let told = first_node_by_variables(env);
    if let Some(name) = told.as_ref().filter(|name| resolves(name)) {
        return Some(FirstNode::named(name));
    }
    meet(process, "first node", (), |_| {
        // A container may lack Slurm's commands.
        let name = told
            .or_else(|| first_node_by_layout(env))
            .or_else(|| slurm_conf::first_by_name(env))?;
        let address = if resolves(&name) {
            None
        } else {
            address_of(&name, env)
        };
        Some(FirstNode { name, address })
    })
}

fn resolves(name: &str) -> bool {
    (name, 0).to_socket_addrs().is_ok()
}

/// On more than two nodes the variables are not enough, because they do not show whether the step has several
/// components.
fn first_node_by_variables(env: &Environment) -> Option<String> {
    let nodes = env.get("SLURM_STEP_NODELIST")?;
    let own = env.get("SLURMD_NODENAME")?;
    if slurm_conf::nth(nodes, 2).is_some() {
        return None;
    }
    if env.get("SLURM_GTIDS")?.split(',').any(|rank| rank == "0") {
        return Some(own.to_owned());
    }
    (0..2)
        .filter_map(|at| slurm_conf::nth(nodes, at))
        .find(|name| name != own)
}

/// From lines such as `Node 1 (n2), 2 task(s): 0 2`. Each component counts from 0, and the first stands first.
fn first_node_by_layout(env: &Environment) -> Option<String> {
    let step = format!("{}.{}", env.get("SLURM_JOB_ID")?, env.get("SLURM_STEP_ID")?);
    let layout = answer_of("sattach", &["--layout", &step])?;
    layout.lines().find_map(|line| {
        let (node, tasks) = line.split_once(" task(s):")?;
        let name = node.split(['(', ')']).nth(1)?;
        tasks
            .split_whitespace()
            .any(|rank| rank == "0")
            .then(|| name.to_owned())
    })
}

fn address_of(name: &str, env: &Environment) -> Option<String> {
    if slurm_conf::nth(env.get("SLURM_STEP_NODELIST")?, 1).is_none() {
        return Some("127.0.0.1".to_owned());
    }
    let node = answer_of("scontrol", &["show", "node", name])?;
    let address = node
        .split_whitespace()
        .find_map(|word| word.strip_prefix("NodeAddr="));
    address.map(str::to_owned)
}
