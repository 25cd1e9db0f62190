//! The node of a step's task 0, where the names of its nodes tell it.

use gres_mapper::Environment;

use crate::hostlist::{first, nth};

/// `None` where the variables show that ranks may not go by name. From 26.05, which also brought `SLURM_JOB_SLUID`, a
/// topology plugin orders them by switch. They do not show a step with several components in an ordinary job.
pub fn first_by_name(env: &Environment) -> Option<String> {
    let nodes = env.get("SLURM_STEP_NODELIST")?;
    let distribution = env.get("SLURM_DISTRIBUTION").unwrap_or("");
    let has_topology = env.get("SLURM_JOB_SLUID").is_some()
        && env
            .get("SLURM_TOPOLOGY_ADDR_PATTERN")
            .is_some_and(|pattern| pattern != "node");
    let goes_by_switch =
        has_topology && !distribution.starts_with("cyclic") && !distribution.starts_with("plane");
    let may_differ = goes_by_switch
        || distribution.starts_with("arbitrary")
        || env.get("SLURM_HET_SIZE").is_some();
    if may_differ && nth(nodes, 1).is_some() {
        return None;
    }
    first(nodes)
}
