//! `#SBATCH` lines override `--ntasks-per-node` on `srun`, because the job exports its total number of tasks.

use super::SrunOptions;
use crate::Environment;

/// The value of `--ntasks-per-node` among these arguments. Slurm forgets it once it has overridden it.
fn typed_tasks_per_node(arguments: &[String]) -> Option<usize> {
    let words: Vec<&str> = arguments
        .iter()
        .flat_map(|argument| argument.splitn(2, '='))
        .collect();
    let pair = words
        .windows(2)
        .find(|pair| ["--ntasks-per-node", "--tasks-per-node"].contains(&pair[0]))?;
    pair[1].parse().ok()
}

/// The warning for a `srun` with these `arguments`, which has settled on so many `tasks` and `nodes`.
pub fn overridden_tasks(
    arguments: &[String],
    tasks: usize,
    nodes: usize,
    options: &SrunOptions,
    env: &Environment,
) -> Option<String> {
    let typed = typed_tasks_per_node(arguments)?;
    let on_node = tasks.div_ceil(nodes.max(1));
    if env.number("SLURM_NTASKS") != Some(tasks) || on_node == typed {
        return None;
    }
    let used = on_node.saturating_mul(options.gpus_per_task().unwrap_or(1));
    let effect = match env.number("SLURM_GPUS_ON_NODE") {
        _ if on_node > typed => "",
        Some(gpus) if used >= gpus => return None,
        _ => ", which leaves GPUs idle",
    };
    Some(format!(
        "the #SBATCH lines override --ntasks-per-node={typed}, so a node runs {on_node} and not {typed} tasks{effect}; \
         give the job --ntasks-per-node={typed} too, and no --ntasks"
    ))
}
