//! A model of what Slurm 23.11 to 26.05 gives each task, including the defect. The tests compare it with real Slurm.

mod cpus;
mod simulation;

pub use cpus::{CpuFlags, OverSockets, give_cpus};
pub use simulation::{SimulatedStep, Simulation};

use crate::slurm::release::{BINDS_LONE_TASK, SHARING_BY_POSITION, USUAL, WHOLE_MASKS};
use crate::slurm::{Binding, listed_gpus};
use crate::text::listed;
use crate::{
    CpuSet, Environment, Error, ErrorKind, GresIndex, GresSet, Node, SlurmVersion, Step, Task,
};

/// A binding, with the numbers that `map_gpu` or `mask_gpu` gives each task.
struct Bind {
    binding: Binding,
    listed: Vec<Vec<u32>>,
}

/// Parses a value of `--tres-bind` for so many tasks.
fn parse(tres_bind: &str, tasks: usize) -> Result<Bind, Error> {
    let form = tres_bind.trim_start_matches("gres/gpu:");
    let binding = Binding::parse(tres_bind, false);
    let listed = match binding {
        Binding::Map | Binding::Mask => listed_gpus(tres_bind, tasks),
        Binding::Other | Binding::Shared => None,
        _ => Some(Vec::new()),
    };
    let Some(listed) = listed else {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format!(
                "--gpu-bind={form} is not none, closest, single:N, per_task:N, map_gpu:LIST or mask_gpu:LIST"
            ),
        ));
    };
    Ok(Bind { binding, listed })
}

/// The tasks as Slurm starts them under this `--gpu-bind`.
pub fn tasks(node: &Node, step: &Step, binding: Option<&str>) -> Result<Vec<Task>, Error> {
    let tres_bind = binding.map_or(String::new(), |form| format!("gres/gpu:{form}"));
    let bound = bind(node, step, &tres_bind)?;
    Ok(bound.into_iter().map(|bound| bound.task).collect())
}

/// A task, and the GPUs that Slurm would let it open.
struct Bound {
    task: Task,
    allowed: GresSet,
}

fn bind(node: &Node, step: &Step, tres_bind: &str) -> Result<Vec<Bound>, Error> {
    let mut binding = Some(tres_bind).filter(|binding| !binding.is_empty());
    let slurm = step.host.slurm.unwrap_or(USUAL);
    let mut bind = binding.map(|form| parse(form, step.tasks)).transpose()?;
    if step.tasks == 1 && slurm < BINDS_LONE_TASK {
        binding = None;
        bind = None;
    }
    for mask in bind.iter_mut().flat_map(|bind| &mut bind.listed) {
        // Slurm passes over a mask that names a GPU beyond the node's.
        if mask.iter().any(|bit| *bit as usize >= node.gres.len()) {
            mask.clear();
        }
    }
    let gpus = step.gpus.iter().map(|index| index.0).collect::<Vec<_>>();
    let sharing = step.options.sharing == Some(true);
    let by_uuid = node.gres.iter().any(|gres| gres.uuid.is_some());
    let positions: Vec<u32> = (0..gpus.len() as u32).collect();
    // Under sharing, Slurm takes positions in the step for indices from here on.
    let bits = if sharing && bind.is_some() && slurm >= SHARING_BY_POSITION && !by_uuid {
        &positions
    } else {
        &gpus
    };
    let counts_from_zero = node.constrained && !(bind.is_some() && (sharing || by_uuid));
    let chosen = bind
        .as_ref()
        .map(|bind| choose(node, step, bind, bits, counts_from_zero))
        .transpose()?;

    let task = |rank: usize| {
        let own = chosen.as_ref().map_or(&gpus, |chosen| &chosen[rank]);
        let mut entries = numbered(own, counts_from_zero);
        if let (Some(bind), true) = (&bind, counts_from_zero) {
            entries = numbered(&gpus, true);
            match bind.binding {
                // The defect: a position is looked up in a set of indices.
                Binding::None => entries.retain(|entries| gpus.contains(&entries.number)),
                Binding::Mask => entries.truncate(masked(&bind.listed[rank], &gpus, slurm)),
                _ => entries.truncate(own.len()),
            }
        }
        let mut env = with_variables(node, step, &entries);
        env.set("SLURMD_TRES_BIND", binding);
        let allowed: GresSet = (if sharing { &gpus } else { own })
            .iter()
            .copied()
            .map(GresIndex)
            .collect();
        let mut task = Task::new(rank, node.open_with(&allowed), env);
        task.cpus = step.task_cpus().get(rank).cloned().unwrap_or_default();
        Bound { task, allowed }
    };
    Ok((0..step.tasks).map(task).collect())
}

/// One entry of a task's variables.
struct ListEntry {
    /// In the selection variables.
    number: u32,
    /// In `SLURM_STEP_GPUS`.
    index: u32,
}

fn numbered(indices: &[u32], from_zero: bool) -> Vec<ListEntry> {
    let entries = |(position, &index)| ListEntry {
        number: if from_zero { position } else { index },
        index,
    };
    (0..).zip(indices).map(entries).collect()
}

/// How many GPUs Slurm lists for a confined task, given the `bits` of its mask and its step's `gpus`.
fn masked(bits: &[u32], gpus: &[u32], slurm: SlurmVersion) -> usize {
    let counts = |bit: &&u32| slurm >= WHOLE_MASKS || gpus.contains(bit);
    bits.iter().filter(counts).count().max(1)
}

/// The step's environment before Slurm writes each task's.
fn step_environment(node: &Node, step: &Step) -> Environment {
    let indices: Vec<u32> = step.gpus.iter().map(|index| index.0).collect();
    with_variables(node, step, &numbered(&indices, node.constrained))
}

fn with_variables(node: &Node, step: &Step, entries: &[ListEntry]) -> Environment {
    let name = |entries: &ListEntry| {
        let gres = node.gres.get(entries.index as usize);
        gres.and_then(|gres| gres.uuid.clone())
            .unwrap_or(entries.number.to_string())
    };
    let mut env = step.env.clone();
    let mut set = |name: &str, list: String| env.set(name, (!entries.is_empty()).then_some(&list));
    for selector in &node.selectors {
        set(selector.name(), listed(entries.iter().map(name)));
    }
    set(
        "SLURM_STEP_GPUS",
        listed(entries.iter().map(|entries| entries.index)),
    );
    env
}

/// Which of `bits` the binding gives each task, ascending.
fn choose(
    node: &Node,
    step: &Step,
    bind: &Bind,
    bits: &[u32],
    by_position: bool,
) -> Result<Vec<Vec<u32>>, Error> {
    let cores = |bit: u32| &node.gres[bit as usize].cpus;
    let is_near = |bit: u32, cpus: &CpuSet| cores(bit).is_empty() || cores(bit).overlap(cpus) > 0;
    let places = if let Binding::Single(tasks) = bind.binding {
        tasks
    } else {
        1
    };
    let mut free: Vec<(u32, usize)> = bits.iter().map(|&bit| (bit, places)).collect();
    let mut chosen = Vec::new();
    let unbound = CpuSet::default();
    for rank in 0..step.tasks {
        let cpus = step.task_cpus().get(rank).unwrap_or(&unbound);
        let mut take = |nearness: &dyn Fn(u32) -> u8| {
            let (bit, left) = free
                .iter_mut()
                .filter(|(_, left)| *left > 0)
                .min_by_key(|(bit, _)| nearness(*bit))?;
            *left -= 1;
            Some(*bit)
        };
        let mut own: Vec<u32> = match bind.binding {
            Binding::None | Binding::Shared | Binding::Other => bits.to_vec(),
            Binding::Closest => bits
                .iter()
                .copied()
                .filter(|bit| is_near(*bit, cpus))
                .collect(),
            Binding::Single(_) => {
                let shared = |bit: u32| cores(bit).overlap(cpus);
                let nearest =
                    take(&|bit| u8::from(shared(bit) < cpus.len()) + u8::from(shared(bit) == 0));
                vec![nearest.unwrap_or(bits[rank % bits.len()])]
            }
            Binding::PerTask(count) => {
                let own: Option<_> = (0..count)
                    .map(|_| take(&|bit| u8::from(!is_near(bit, cpus))))
                    .collect();
                own.ok_or_else(|| {
                    Error::invalid(
                        format!(
                            "{} tasks cannot have {count} of {} GPUs each",
                            step.tasks,
                            bits.len()
                        ),
                        "ask for fewer",
                    )
                })?
            }
            Binding::Map | Binding::Mask if by_position => bind.listed[rank]
                .iter()
                .filter_map(|at| bits.get(*at as usize).copied())
                .collect(),
            Binding::Map | Binding::Mask => bind.listed[rank]
                .iter()
                .copied()
                .filter(|bit| bits.contains(bit))
                .collect(),
        };
        own.sort_unstable();
        // Slurm complains, and falls back on the first GPU.
        chosen.push(if own.is_empty() { vec![bits[0]] } else { own });
    }
    Ok(chosen)
}
