//! The node of a step's task 0, from the host lists in its environment.

use gres_mapper::Environment;
use gres_mapper::slurm::Launch;

use crate::hostlist::{first, matches};

/// The most components that a heterogeneous job can have.
const MAX_COMPONENTS: usize = 128;

/// It is the step's first, unless the user listed the nodes or the step has several components.
pub fn first_node(env: &Environment) -> Option<String> {
    let nodes = env.get("SLURM_STEP_NODELIST")?;
    let mut lists = Vec::new();
    if env
        .get("SLURM_DISTRIBUTION")
        .is_some_and(|form| form.starts_with("arbitrary"))
    {
        lists.extend([
            env.get(Launch::FIRST_NODE),
            env.get("SLURM_ARBITRARY_NODELIST"),
        ]);
    }
    // The list of a heterogeneous step is sorted by name, and not by component. Where srun makes the
    // job itself, it sets only the older name.
    let component = |at: usize| {
        let list = |group: &str| env.get(&format!("SLURM_JOB_NODELIST_{group}_GROUP_{at}"));
        list("HET").or(list("PACK"))
    };
    lists.extend((0..MAX_COMPONENTS).map_while(component).map(Some));
    lists.push(env.get(Launch::FIRST_NODE));
    let mut candidates = lists.into_iter().flatten().filter_map(first);
    candidates
        .find(|node| matches(nodes, node) == Ok(true))
        .or_else(|| first(nodes))
}
