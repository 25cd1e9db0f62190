//! How Slurm was asked to bind GPUs to tasks.

use crate::Environment;
use crate::environment::is_of_a_component;
use crate::numbers::digits_in;

/// The part of a `--tres-bind` value that governs the step's GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Binding {
    /// Not given, `none`, or only for another resource.
    None,
    /// `closest`
    Closest,
    /// `single:N`, or `per_task:N`: so many GPUs for each task.
    Count(usize),
    /// `map_gpu:` or `mask_gpu:`
    Explicit,
    /// Shards or MPS bound to tasks, which Slurm shares out by counts that we cannot see.
    Shared,
    /// A form that we do not know.
    Other,
}

impl Binding {
    /// The binding that `slurmstepd` applied to the task with this environment.
    pub fn of_task(env: &Environment) -> Self {
        Self::parse(env.get("SLURMD_TRES_BIND").unwrap_or(""), env.get("SLURM_SHARDS_ON_NODE").is_some())
    }

    /// Parses a value such as `gres/gpu:verbose,per_task:2+gres/nic:closest`.
    pub fn parse(tres_bind: &str, shards: bool) -> Self {
        let form = |resource: &str| {
            let form = tres_bind.split('+').find_map(|part| part.strip_prefix(resource))?.to_ascii_lowercase();
            Some(form.strip_prefix("verbose,").unwrap_or(&form).to_owned()).filter(|form| form != "none")
        };
        if form("gres/mps:").is_some() || (shards && form("gres/shard:").is_some()) {
            return Self::Shared;
        }
        let Some(form) = form("gres/gpu:").filter(|_| !shards) else { return Self::None };
        match form.split_once(':').unwrap_or((&form, "")) {
            ("closest", _) => Self::Closest,
            ("single", _) => Self::Count(1),
            ("per_task", count) => digits_in(count, 10).map_or(Self::Other, |count| Self::Count(count as usize)),
            ("map_gpu" | "mask_gpu" | "map" | "mask", _) => Self::Explicit,
            _ => Self::Other,
        }
    }
}

/// How many GPUs each task asked for, from the variables that `srun` exports.
pub fn gpus_per_task(env: &Environment) -> Option<usize> {
    // In a heterogeneous step the plain variables may be another component's.
    if env.get("SLURM_HET_SIZE").is_some() || env.iter().any(|(name, _)| is_of_a_component(name)) {
        return None;
    }
    let tres_bind = env.get("SLURM_TRES_BIND").unwrap_or("");
    let per_task = env.get("SLURM_TRES_PER_TASK").and_then(gpus_in_tres_per_task);
    match Binding::parse(tres_bind, false) {
        // Where the two differ, the binding is most likely the job's, and the count the step's own.
        Binding::Count(count) if tres_bind.contains("per_task:") => per_task.or(Some(count)),
        Binding::Count(count) => Some(count),
        _ if env.get("SLURM_NTASKS_PER_GPU").or(env.get("SLURM_NTASKS_PER_TRES")).is_some() => Some(1),
        _ => per_task,
    }
}

/// Counts the GPUs in items such as `gres/gpu=2`, `gres/gpu:a100=2` or, before 24.05, `gres/gpu:2`.
pub(crate) fn gpus_in_tres_per_task(items: &str) -> Option<usize> {
    let gpus = items.split(',').filter_map(|item| item.strip_prefix("gres/gpu").or(item.strip_prefix("gres:gpu")));
    let counts = gpus.filter(|rest| rest.starts_with([':', '=']));
    let total = counts.filter_map(|rest| digits_in(rest.rsplit([':', '=']).next()?, 10)).fold(0, u32::saturating_add);
    (total > 0).then_some(total as usize)
}
