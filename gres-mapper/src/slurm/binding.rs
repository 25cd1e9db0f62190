//! How Slurm was asked to bind GPUs to tasks.

use super::cpu_bind;
use crate::model::numbers::digits_in;
use crate::{Environment, Step};

/// The part of a `--tres-bind` value that governs the step's GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Binding {
    /// Not given, `none`, or only for another resource.
    None,
    /// `closest`
    Closest,
    /// `single:N`: one GPU for each task, and so many tasks on each GPU.
    Single(usize),
    /// `per_task:N`: so many GPUs for each task.
    PerTask(usize),
    /// `map_gpu:LIST`
    Map,
    /// `mask_gpu:LIST`
    Mask,
    /// A binding of shards or MPS. Slurm assigns them by counts that the plugin cannot see.
    Shared,
    /// A form that we do not know.
    Other,
}

impl Binding {
    /// The binding that `slurmstepd` applied to the task with this environment.
    pub fn of_task(env: &Environment) -> Self {
        Self::parse(
            env.get("SLURMD_TRES_BIND").unwrap_or(""),
            env.get("SLURM_SHARDS_ON_NODE").is_some(),
        )
    }

    /// The binding that `srun` asked for, which is known before there is a task.
    pub(crate) fn of_step(step: &Step) -> Self {
        let has_shards = step.env.get("SLURM_SHARDS_ON_NODE").is_some();
        Self::parse(&step.options.tres_bind, has_shards)
    }

    /// Whether it says which GPUs are a task's own, and not only how many.
    pub(crate) fn names_gpus(self) -> bool {
        matches!(self, Self::Map | Self::Mask | Self::Shared)
    }

    /// Whether one task can tell from its own cgroup if the others are confined, in a step with `count` GPUs.
    pub(crate) fn confines_all_or_none(self, count: usize) -> bool {
        match self {
            Self::None | Self::Single(_) | Self::Map => true,
            Self::PerTask(each) => each < count,
            _ => count == 1,
        }
    }

    /// Parses a value such as `gres/gpu:verbose,per_task:2+gres/nic:closest`.
    pub fn parse(tres_bind: &str, shards: bool) -> Self {
        if form(tres_bind, "gres/mps:").is_some()
            || (shards && form(tres_bind, "gres/shard:").is_some())
        {
            return Self::Shared;
        }
        if shards {
            return Self::None;
        }
        let Some(form) = form(tres_bind, "gres/gpu:") else {
            return Self::None;
        };
        let (kind, value) = form.split_once(':').unwrap_or((&form, ""));
        match (kind, digits_in(value, 10)) {
            ("closest", _) => Self::Closest,
            ("single", Some(tasks @ 1..)) => Self::Single(tasks as usize),
            ("per_task", Some(gpus @ 1..)) => Self::PerTask(gpus as usize),
            ("map_gpu" | "map", _) => Self::Map,
            ("mask_gpu" | "mask", _) => Self::Mask,
            _ => Self::Other,
        }
    }

    /// How many GPUs it gives each task, if that is a fixed number.
    pub fn gpus_per_task(self) -> Option<usize> {
        match self {
            Self::Single(_) => Some(1),
            Self::PerTask(gpus) => Some(gpus),
            _ => None,
        }
    }
}

/// The binding of one resource, in lower case and without `verbose`. Slurm finds it anywhere in the value.
fn typed_form(tres_bind: &str, resource: &str) -> Option<String> {
    let (_, rest) = tres_bind.split_once(resource)?;
    let form = rest.split('+').next()?.to_ascii_lowercase();
    Some(form.strip_prefix("verbose,").unwrap_or(&form).to_owned())
}

/// Slurm compares only the first letters.
fn is_none(form: &str) -> bool {
    form.starts_with("none")
}

/// Like [`typed_form`], but also `None` for the binding `none`.
fn form(tres_bind: &str, resource: &str) -> Option<String> {
    typed_form(tres_bind, resource).filter(|form| !is_none(form))
}

/// Whether the task with this environment has `--gpu-bind=none`, or the same for its shards, in any spelling.
pub(crate) fn is_bound_to_none(env: &Environment) -> bool {
    let tres_bind = env.get("SLURMD_TRES_BIND").unwrap_or("");
    // A job with whole GPUs can inherit this variable, so it alone does not decide.
    let of_shards = env
        .get("SLURM_SHARDS_ON_NODE")
        .and_then(|_| typed_form(tres_bind, "gres/shard:"));
    let form = of_shards.or_else(|| typed_form(tres_bind, "gres/gpu:"));
    form.is_some_and(|form| is_none(&form))
}

/// The numbers that a `map_gpu` or `mask_gpu` in `tres_bind` gives each of so many `tasks`.
pub fn listed_gpus(tres_bind: &str, tasks: usize) -> Option<Vec<Vec<u32>>> {
    let form = form(tres_bind, "gres/gpu:")?;
    let is_mask = Binding::parse(tres_bind, false) == Binding::Mask;
    let gpus = |entry: &str| {
        let value = cpu_bind::number(entry)?;
        Some(if is_mask {
            (0..u32::BITS)
                .filter(|bit| (value >> bit) & 1 == 1)
                .collect()
        } else {
            vec![value]
        })
    };
    cpu_bind::repeated(form.split_once(':')?.1, tasks)?
        .into_iter()
        .map(gpus)
        .collect()
}

/// Which of a step's `count` GPUs `tres_bind` gives the task `rank`, if its form alone says so. A list counts the
/// step's GPUs, as it does under `ConstrainDevices`.
pub fn positions_by_binding(tres_bind: &str, count: usize, rank: usize) -> Option<Vec<usize>> {
    let mut positions: Vec<usize> = match Binding::parse(tres_bind, false) {
        Binding::PerTask(each) => (rank * each..count).take(each).collect(),
        Binding::Single(tasks) => vec![(rank / tasks).checked_rem(count)?],
        Binding::Map | Binding::Mask => {
            let listed = listed_gpus(tres_bind, rank + 1)?.pop()?;
            listed.into_iter().map(|at| at as usize).collect()
        }
        _ => return None,
    };
    positions.retain(|at| *at < count);
    // Slurm complains where that leaves none, and falls back on the first.
    Some(if positions.is_empty() {
        vec![0]
    } else {
        positions
    })
}

/// How many GPUs each task asked for, from the variables that `srun` exports.
pub fn gpus_per_task(env: &Environment) -> Option<usize> {
    // In a heterogeneous step the plain variables may be another component's.
    if env.get("SLURM_HET_SIZE").is_some() || env.iter().any(|(name, _)| is_of_a_component(name)) {
        return None;
    }
    let tres_bind = env.get("SLURM_TRES_BIND").unwrap_or("");
    let per_task = env
        .get("SLURM_TRES_PER_TASK")
        .and_then(gpus_in_tres_per_task);
    match Binding::parse(tres_bind, false) {
        // Where the two differ, the binding is most likely the job's, and the count the step's own.
        Binding::PerTask(count) => per_task.or(Some(count)),
        Binding::Single(_) => Some(1),
        _ if env
            .get("SLURM_NTASKS_PER_GPU")
            .or(env.get("SLURM_NTASKS_PER_TRES"))
            .is_some() =>
        {
            Some(1)
        }
        _ => per_task,
    }
}

/// Whether the variable has the binding or the GPUs per task of one component of a heterogeneous job.
fn is_of_a_component(name: &str) -> bool {
    name.starts_with("SLURM_TRES_BIND_HET_GROUP_")
        || name.starts_with("SLURM_TRES_PER_TASK_HET_GROUP_")
}

/// Counts the GPUs in items such as `gres/gpu=2`, `gres/gpu:a100=2` or, before 24.05, `gres/gpu:2`.
pub(crate) fn gpus_in_tres_per_task(items: &str) -> Option<usize> {
    let gpus = items.split(',').filter_map(|item| {
        item.strip_prefix("gres/gpu")
            .or(item.strip_prefix("gres:gpu"))
    });
    let counts = gpus.filter(|rest| rest.starts_with([':', '=']));
    let total = counts
        .filter_map(|rest| digits_in(rest.rsplit([':', '=']).next()?, 10))
        .fold(0, u32::saturating_add);
    (total > 0).then_some(total as usize)
}
