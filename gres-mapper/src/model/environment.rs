//! A task's environment, and changes to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Selector;
use crate::mapping::undo::OWN_VARIABLES;
use crate::runtime::containers;

/// Whether the mapper ever reads or writes this variable. The plugin copies no other.
pub fn is_relevant(name: &str) -> bool {
    const OTHERS: &[&str] = &[
        "CUDA_DEVICE_ORDER",
        "FI_CXI_DEVICE_NAME",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "MV2_IBA_HCA",
        "MVP_IBA_HCA",
        "RANK",
        "SLURMD_NODENAME",
        "SLURMD_TRES_BIND",
        "SLURM_ARBITRARY_NODELIST",
        "SLURM_CPUS_PER_TASK",
        "SLURM_CPU_BIND",
        "SLURM_CPU_BIND_LIST",
        "SLURM_CPU_BIND_TYPE",
        "SLURM_CPU_BIND_VERBOSE",
        "SLURM_DISTRIBUTION",
        "SLURM_GPUS_ON_NODE",
        "SLURM_GPU_REMAP_AUDIT",
        "SLURM_GPU_REMAP_FIRST_NODE",
        "SLURM_GPU_REMAP_LAUNCH",
        "SLURM_HET_SIZE",
        "SLURM_JOB_GPUS",
        "SLURM_JOB_ID",
        "SLURM_MEM_BIND_PREFER",
        "SLURM_MEM_BIND_TYPE",
        "SLURM_NTASKS_PER_GPU",
        "SLURM_NTASKS_PER_TRES",
        "SLURM_PROCID",
        "SLURM_SHARDS_ON_NODE",
        "SLURM_STEP_GPUS",
        "SLURM_STEP_ID",
        "SLURM_STEP_NODELIST",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_TASK_PID",
        "SLURM_THREADS_PER_CORE",
        "SLURM_TRES_BIND",
        "SLURM_TRES_PER_TASK",
        "UCX_NET_DEVICES",
        "WORLD_SIZE",
        "ZE_FLAT_DEVICE_HIERARCHY",
    ];
    if is_of_a_component(name) || name.starts_with("SLURM_JOB_NODELIST_") {
        return true;
    }
    let plain = containers::PREFIXES
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name);
    OTHERS.contains(&plain)
        || OWN_VARIABLES.contains(&plain)
        || Selector::ALL.iter().any(|one| one.name() == plain)
}

/// Whether the variable has the binding or the GPUs per task of one component of a heterogeneous job.
pub(crate) fn is_of_a_component(name: &str) -> bool {
    name.starts_with("SLURM_TRES_BIND_HET_GROUP_")
        || name.starts_with("SLURM_TRES_PER_TASK_HET_GROUP_")
}

/// Environment variables by name. Collect it from pairs of name and value.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Environment(Arc<BTreeMap<String, String>>);

impl Environment {
    /// The value of a variable.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The value of a variable that holds a whole number.
    pub(crate) fn number(&self, name: &str) -> Option<usize> {
        self.get(name)?.parse().ok()
    }

    /// Sets a variable or, given `None`, removes it.
    pub fn set(&mut self, name: &str, value: Option<&str>) {
        match value {
            Some(value) => Arc::make_mut(&mut self.0).insert(name.to_owned(), value.to_owned()),
            None => Arc::make_mut(&mut self.0).remove(name),
        };
    }

    /// Makes the changes.
    pub fn apply(&mut self, changes: &[Change]) {
        changes
            .iter()
            .for_each(|change| self.set(&change.name, change.value.as_deref()));
    }

    /// A copy with the changes made.
    pub(crate) fn with(&self, changes: &[Change]) -> Self {
        let mut changed = self.clone();
        changed.apply(changes);
        changed
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Keeps those of `wanted` that would alter this environment.
    pub(crate) fn difference(&self, mut wanted: Vec<Change>) -> Vec<Change> {
        wanted.retain(|change| self.get(&change.name) != change.value.as_deref());
        wanted
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut variables = BTreeMap::new();
        for (name, value) in pairs {
            // Of two entries with one name, getenv finds the first.
            variables.entry(name.into()).or_insert_with(|| value.into());
        }
        Self(Arc::new(variables))
    }
}

/// One variable to set or remove.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The variable.
    pub name: String,
    /// Its new value, or `None` to remove it.
    pub value: Option<String>,
}

impl Change {
    /// Sets `name` to `value` or, given `None`, removes it.
    pub fn new(name: &str, value: Option<String>) -> Self {
        Self {
            name: name.to_owned(),
            value,
        }
    }

    pub(crate) fn set(name: &str, value: impl ToString) -> Self {
        Self::new(name, Some(value.to_string()))
    }
}
