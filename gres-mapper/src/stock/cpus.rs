//! Which CPUs Slurm gives a step and its tasks, under `CR_Core` and `task/affinity`.

use std::collections::VecDeque;

use crate::placement::sockets;
use crate::slurm::{CpuFacts, cpu_bind, release};
use crate::{CpuSet, Error, ErrorKind, Node, Step};

/// The flags of `srun` that bear on CPUs.
#[derive(Default)]
#[non_exhaustive]
pub struct CpuFlags<'a> {
    /// `-c`
    pub per_task: Option<usize>,
    /// `--threads-per-core`
    pub threads_per_core: Option<usize>,
    /// `--exact`, or `--exclusive` on `srun`
    pub exact: bool,
    /// `--overcommit`
    pub overcommit: bool,
    /// `--cpu-bind`
    pub bind: Option<&'a str>,
    /// The second level of `-m`
    pub over_sockets: OverSockets,
}

/// How a step's cores are picked from a node's sockets, and how its tasks are laid out on those.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum OverSockets {
    /// Each task's come from the next socket.
    #[default]
    Cyclic,
    /// Each CPU comes from the next socket.
    FullyCyclic,
    /// One socket is filled before the next.
    Block,
    /// Cores are picked as for `Cyclic`, and tasks laid out as for `Block`.
    Plane,
}

/// What each task is bound to.
#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Socket,
    Core,
    Thread,
}

/// The cores of each socket.
type Sockets = Vec<Vec<CpuSet>>;

/// Gives the step its CPUs of `facts.of_job`, unless `facts.allocated` has them, and its tasks theirs. Returns what
/// Slurm then says.
pub fn give_cpus(
    node: &Node,
    step: &mut Step,
    flags: &CpuFlags,
    mut facts: CpuFacts,
) -> Result<CpuFacts, Error> {
    if facts.allocated.is_empty() {
        facts.allocated = pick_cores(node, step, flags, &facts.of_job);
    }
    facts.per_task = flags.per_task;
    let text = |number: Option<usize>| number.map(|number| number.to_string());
    step.env
        .set("SLURM_CPUS_PER_TASK", text(flags.per_task).as_deref());
    step.env.set(
        "SLURM_THREADS_PER_CORE",
        text(flags.threads_per_core).as_deref(),
    );
    step.env.set("SLURM_CPU_BIND", flags.bind);
    facts.describe(step, node);
    step.options.typed_cpu_bind = flags.bind.and_then(cpu_bind::typed_form);

    let cores = by_socket(node, &facts.allocated);
    let mut masks = Vec::new();
    let unit = match flags.bind {
        Some("sockets") => Some(Unit::Socket),
        Some("cores") => Some(Unit::Core),
        Some("threads") => Some(Unit::Thread),
        None if flags.threads_per_core.is_some() => Some(Unit::Thread),
        None => automatic_unit(node, &cores, step.tasks * flags.per_task.unwrap_or(1)),
        Some(form) => {
            masks = cpu_bind::task_cpus(form, step.tasks, &node.domains).ok_or_else(|| {
                let cause = format!(
                    "--cpu-bind={form} is not none, sockets, cores or threads, \
                     nor map_cpu:, mask_cpu:, map_ldom: or mask_ldom: with a list"
                );
                Error::new(ErrorKind::InvalidInput, cause)
            })?;
            None
        }
    };
    if let (Some(unit), Some(usable)) = (unit, &step.cpus.allocated) {
        if step.tasks <= usable.len() as usize {
            masks = lay_out(&cores, usable, step.tasks, flags, unit);
        }
    }
    // Tasks that are not bound can run on all the step's CPUs.
    masks.resize(step.tasks, facts.allocated.clone());
    step.set_task_cpus(masks);
    Ok(facts)
}

fn by_socket(node: &Node, cpus: &CpuSet) -> Sockets {
    let cores = |domains: &Vec<&CpuSet>| {
        let in_domains = domains
            .iter()
            .map(|domain| node.cores_among(&domain.intersection(cpus)));
        in_domains.flatten().collect()
    };
    let sockets: Sockets = sockets(node).iter().map(cores).collect();
    // A snapshot need not have every CPU in a domain.
    if sockets.iter().flatten().map(CpuSet::len).sum::<u32>() != cpus.len() || sockets.is_empty() {
        return vec![node.cores_among(cpus)];
    }
    sockets
}

/// A step gets the lowest cores of each socket in turn, beginning with the sockets of its GPUs.
fn pick_cores(node: &Node, step: &Step, flags: &CpuFlags, job: &CpuSet) -> CpuSet {
    let cores = node.cores_among(job).len();
    if cores == 0 {
        return job.clone();
    }
    let threads = node.first_threads(job, flags.threads_per_core).len() as usize / cores;
    let is_whole =
        ((flags.per_task.is_none() || flags.overcommit) && !flags.exact) || step.tasks == cores;
    let asked = (step.tasks * flags.per_task.unwrap_or(1)).div_ceil(threads);
    let wanted = if is_whole { cores } else { asked };
    let of_gpus = step
        .gpus
        .iter()
        .flat_map(|index| node.gres[index.0 as usize].cpus.iter());
    let of_gpus = of_gpus.collect::<CpuSet>().intersection(job);
    let mut picked = Vec::new();
    // In a whole step an older Slurm counts the GPUs' cores a second time.
    let rest = if is_whole
        && step
            .host
            .slurm
            .is_none_or(|slurm| slurm < release::WHOLE_STEPS)
    {
        job.clone()
    } else {
        job.without(&of_gpus)
    };
    for part in [&of_gpus, &rest] {
        let sockets = by_socket(node, part);
        let each = match flags.over_sockets {
            OverSockets::Block => cores,
            OverSockets::FullyCyclic => 1,
            OverSockets::Cyclic | OverSockets::Plane => wanted.div_ceil(step.tasks),
        };
        for turn in 0..cores.div_ceil(each) {
            let runs = sockets
                .iter()
                .filter_map(|socket| socket.chunks(each).nth(turn));
            picked.extend(runs.flatten().cloned());
        }
    }
    picked.iter().take(wanted).flat_map(CpuSet::iter).collect()
}

/// Slurm binds tasks only if the CPUs that they ask for are as many as the step's sockets, cores or threads.
fn automatic_unit(node: &Node, cores: &Sockets, asked: usize) -> Option<Unit> {
    let all: CpuSet = node
        .domains
        .iter()
        .flat_map(|domain| domain.cpus.iter())
        .collect();
    let whole = by_socket(node, &all);
    let used: Vec<_> = cores.iter().filter(|socket| !socket.is_empty()).collect();
    let threads: u32 = cores.iter().flatten().map(CpuSet::len).sum();
    if asked == used.len() && used.iter().all(|socket| whole.contains(socket)) {
        Some(Unit::Socket)
    } else if asked == cores.iter().flatten().count() {
        Some(Unit::Core)
    } else {
        (asked == threads as usize).then_some(Unit::Thread)
    }
}

/// Tasks go to the sockets in turn, and take their next threads.
fn lay_out(
    cores: &Sockets,
    usable: &CpuSet,
    tasks: usize,
    flags: &CpuFlags,
    unit: Unit,
) -> Vec<CpuSet> {
    let each = flags
        .per_task
        .unwrap_or(1)
        .min(usable.len() as usize / tasks);
    let threads = |socket: &Vec<CpuSet>| {
        let threads = socket.iter().flat_map(CpuSet::iter);
        threads.filter(|cpu| usable.contains(*cpu)).collect()
    };
    let mut free: Vec<VecDeque<u32>> = Vec::new();
    let mut socket = 0;
    let mut masks = Vec::new();
    for _ in 0..tasks {
        let mut taken = Vec::new();
        while taken.len() < each {
            if free.iter().all(VecDeque::is_empty) {
                free = cores.iter().map(threads).collect();
            }
            match free[socket].pop_front() {
                Some(cpu) => taken.push(cpu),
                None => {
                    socket = (socket + 1) % cores.len();
                    continue;
                }
            }
            if flags.over_sockets == OverSockets::FullyCyclic && taken.len() < each {
                socket = (socket + 1) % cores.len();
            }
        }
        let mask = widened(cores, &taken.into_iter().collect(), unit);
        if unit == Unit::Core {
            free[socket].retain(|cpu| !mask.contains(*cpu));
        }
        masks.push(mask);
        socket = match flags.over_sockets {
            OverSockets::Cyclic | OverSockets::FullyCyclic => (socket + 1) % cores.len(),
            OverSockets::Block | OverSockets::Plane => 0,
        };
    }
    masks
}

fn widened(sockets: &Sockets, threads: &CpuSet, unit: Unit) -> CpuSet {
    let is_used = |core: &CpuSet| core.overlap(threads) > 0;
    let cores: Vec<&CpuSet> = match unit {
        Unit::Thread => vec![threads],
        Unit::Core => sockets
            .iter()
            .flatten()
            .filter(|core| is_used(core))
            .collect(),
        Unit::Socket => sockets
            .iter()
            .filter(|socket| socket.iter().any(is_used))
            .flatten()
            .collect(),
    };
    cores.into_iter().flat_map(CpuSet::iter).collect()
}
