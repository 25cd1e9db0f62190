//! Part of the option `torch`: the defaults with which a plain `torchrun` joins the nodes of its step.

use crate::slurm::has_one_task_on_each_node;
use crate::{Change, Environment, Task};

/// Each default of `torchrun`, and the variable of `torch.distributed` that has its value.
const DEFAULTS: [(&str, &str); 4] = [
    ("PET_NNODES", "WORLD_SIZE"),
    ("PET_NODE_RANK", "RANK"),
    ("PET_MASTER_ADDR", "MASTER_ADDR"),
    ("PET_MASTER_PORT", "MASTER_PORT"),
];

/// What to add to the `changes` that give the task the variables of `torch.distributed`.
pub(crate) fn defaults(task: &Task, changes: &[Change]) -> Vec<Change> {
    if !has_one_task_on_each_node(&task.env) || task.keeps_torchrun_local {
        return Vec::new();
    }
    let env = task.env.with(changes);
    if DEFAULTS.iter().any(|(_, source)| env.get(source).is_none()) || is_local_by_variables(&env) {
        return Vec::new();
    }
    let unset = DEFAULTS.iter().filter(|(name, _)| env.get(name).is_none());
    unset
        .map(|(name, source)| Change::new(name, env.get(source).map(str::to_owned)))
        .collect()
}

fn is_local_by_variables(env: &Environment) -> bool {
    let address = env.get("PET_MASTER_ADDR").or(env.get("MASTER_ADDR"));
    let is_local = env.get("PET_NNODES") == Some("1") || address.is_some_and(is_loopback);
    (is_local && env.get("WORLD_SIZE") != Some("1"))
        || env.get("PET_STANDALONE").is_some_and(|value| value != "0")
}

/// Whether this shell code has a flag that keeps `torchrun` on one node. Such a flag replaces only some of the
/// defaults. With the others, `torchrun` would wait for nodes that never join.
pub fn keeps_torchrun_local(code: &str) -> bool {
    let lines = code
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(|line| line.split([' ', '\t', '=', '"', '\'', '(', ')', ';', '\\']));
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).chain([""]).collect();
    words
        .windows(2)
        .any(|pair| match pair[0].replace('_', "-").as_str() {
            "--standalone" => true,
            "--nnodes" | "--nnode" | "--num-machines" => ["1", "1:1"].contains(&pair[1]),
            "--rdzv-endpoint" | "--master-addr" => is_loopback(pair[1]),
            _ => false,
        })
}

fn is_loopback(address: &str) -> bool {
    ["localhost", "127.", "[::1]", "::1"]
        .iter()
        .any(|start| address.starts_with(start))
}
