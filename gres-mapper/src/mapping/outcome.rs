//! What becomes of a task, mapped or not. The plugin, `exec` and `explain` all end here.

use std::fmt::Write;

use super::{Affinity, Record, undo};
use crate::runtime::containers;
use crate::text::printable;
use crate::{Change, Environment, Error, ErrorKind, List, Mapping, Mode, Request, Selector, Step};

/// What to do with a task.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Start it.
    Start(Start),
    /// Do not start it, for this reason.
    Fail(String),
}

/// What to do before a task starts.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Start {
    /// To make, all or none.
    pub changes: Vec<Change>,
    /// Where to move the task, once they are made.
    pub affinity: Option<Affinity>,
    /// To say once for the node.
    pub warnings: Vec<String>,
    /// To say for this task, under `verbose`.
    pub report: Option<String>,
}

impl Start {
    /// For a task that is not mapped. It loses an outer step's mapping, and nothing else.
    pub fn unmapped(env: &Environment) -> Self {
        Self {
            changes: leftovers(env),
            ..Self::default()
        }
    }
}

impl Outcome {
    /// Applies the rule of all or nothing, and `strict`, to the task with environment `env`.
    pub fn new(request: Request, env: &Environment, mapped: Result<Mapping<'_>, Error>) -> Self {
        let mapping = match mapped {
            Ok(mapping) => mapping,
            Err(error) => return Self::without_mapping(request, env, &error),
        };
        if request.strict && !mapping.warnings.is_empty() {
            return Self::Fail(format!("strict: {}", mapping.warnings.join("; ")));
        }
        Self::Start(Start {
            warnings: mapping.warnings().map(str::to_owned).collect(),
            report: request.verbose.then(|| report(request.mode, env, &mapping)),
            changes: mapping.changes,
            affinity: mapping.affinity,
        })
    }

    fn without_mapping(request: Request, env: &Environment, error: &Error) -> Self {
        if request.strict || error.kind() == ErrorKind::Confined {
            return Self::Fail(error.to_string());
        }
        let mut start = Start::unmapped(env);
        if is_news(request, error) {
            start
                .warnings
                .push(format!("GPUs were not remapped: {error}"));
        }
        Self::Start(start)
    }
}

/// Whether to tell of an error. A container without GPUs has nothing to map, which is news only to a
/// user who passed the flag.
pub fn is_news(request: Request, error: &Error) -> bool {
    error.kind() != ErrorKind::NotInContainer || !request.site_default || request.strict
}

/// What removes an outer step's mapping. One that was made in this very task stays whole.
pub fn leftovers(env: &Environment) -> Vec<Change> {
    if Record::read(env).is_some_and(|record| record.is_from_task(env)) {
        return Vec::new();
    }
    undo::after_launch(env)
}

fn report(mode: Mode, env: &Environment, mapping: &Mapping<'_>) -> String {
    let mut line = format!("{mode}:");
    if mapping.gpus.is_empty() {
        line.push_str(" no GPU");
    }
    for allocated in &mapping.gpus {
        let _ = write!(line, " GPU {}", allocated.index);
        if let Some(gpu) = allocated.gpu {
            let uuid = gpu
                .uuid
                .as_deref()
                .map_or(String::new(), |uuid| format!(", {}", printable(uuid)));
            let numa = gpu
                .locality
                .numa
                .map_or("unknown".to_owned(), |numa| numa.to_string());
            let _ = write!(
                line,
                " (minor {}, {}{uuid}, NUMA {numa})",
                gpu.minor, gpu.pci
            );
        }
    }
    if let Some(nearness) = &mapping.nearness {
        let _ = write!(line, "; {nearness}");
    }
    let restating = [
        "SLURM_CPU_BIND",
        "GPU_REMAP_PCI_IDS",
        "GPU_REMAP_UUIDS",
        undo::UNDO_NOTES,
        Record::VARIABLE,
    ];
    for Change { name, value } in &mapping.changes {
        if restating
            .iter()
            .chain(&containers::PREFIXES)
            .all(|start| !name.starts_with(start))
        {
            let before = printable(env.get(name).unwrap_or("unset"));
            let after = printable(value.as_deref().unwrap_or("unset"));
            let _ = write!(line, "; {name} {before} -> {after}");
        }
    }
    line
}

/// For a step whose implied binding `srun` lifted, and which the node then could not map.
///
/// This shares out the step's own values, which need no facts about the node, to the task with
/// environment `env`. `has_rocm` says that the node has AMD's driver.
pub fn stand_in_for_binding(
    step: &Step,
    mode: Mode,
    rank: usize,
    env: &Environment,
    has_rocm: bool,
) -> Vec<Change> {
    let share = share_by_rank(step, mode, rank);
    let rocr_selects = has_rocm && step.env.get(Selector::Rocr.name()).is_some();
    let mut changes = Vec::new();
    for name in Selector::SLURM_DEFAULT
        .iter()
        .map(|selector| selector.name())
        .chain(["SLURM_STEP_GPUS"])
    {
        let Some(list) = step.env.get(name) else {
            continue;
        };
        let entries: Vec<&str> = list.split(',').collect();
        let Some(own) = entries.get(share.clone()) else {
            continue;
        };
        if entries.len() != step.gpus.len() {
            continue;
        }
        if rocr_selects && [Selector::Cuda.name(), Selector::Opencl.name()].contains(&name) {
            changes.push(Change::set(name, (0..own.len()).collect::<List<_>>()));
        } else {
            changes.push(Change::set(name, own.join(",")));
        }
    }
    if share.len() < step.gpus.len() {
        let selector = if rocr_selects {
            Selector::Rocr
        } else {
            Selector::Cuda
        };
        changes.extend(containers::copy_selection(&env.with(&changes), selector));
    }
    undo::noted(env, changes)
}

/// Which entries of the step's list a task gets.
fn share_by_rank(step: &Step, mode: Mode, rank: usize) -> std::ops::Range<usize> {
    let count = step.gpus.len();
    let tasks = step.tasks.max(1);
    if mode != Mode::PerTask || step.keeps_all() {
        return 0..count;
    }
    match step.gpus_per_task {
        Some(each) if (1..=count / tasks).contains(&each) => rank * each..(rank + 1) * each,
        _ => {
            let first = rank * count / tasks;
            first..first + (count / tasks).max(1)
        }
    }
}
