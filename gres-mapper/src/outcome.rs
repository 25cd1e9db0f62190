//! What becomes of a task, mapped or not. The plugin and `gpu-remap exec` both end here.

use std::fmt::Write;

use crate::error::{Severity, printable};
use crate::record::Record;
use crate::{Change, Environment, Error, List, Mapping, Mode, Request, Selector, Step, containers, undo};

/// What to do with a task.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// To make, all or none.
    pub changes: Vec<Change>,
    /// To say once for the node.
    pub warnings: Vec<String>,
    /// To say for this task, under `verbose`.
    pub report: Option<String>,
    /// The reason not to start the task.
    pub failure: Option<String>,
}

impl Outcome {
    /// Applies the rule of all or nothing, and `strict`, to the task with environment `env`.
    pub fn new(request: Request, env: &Environment, mapped: Result<Mapping<'_>, Error>) -> Self {
        let fail = |reason: String| Self { failure: Some(reason), ..Self::default() };
        match mapped {
            Err(error) if error.severity == Severity::Fatal || request.strict => fail(error.to_string()),
            Err(error) => {
                let is_quiet = error.severity == Severity::NothingToMap && request.site_default;
                Self {
                    changes: leftovers(env),
                    warnings: if is_quiet { Vec::new() } else { vec![format!("GPUs were not remapped: {error}")] },
                    ..Self::default()
                }
            }
            Ok(mapping) if request.strict && !mapping.warnings.is_empty() => {
                fail(format!("strict: {}", mapping.warnings.join("; ")))
            }
            Ok(mapping) => Self {
                warnings: mapping.warnings().map(str::to_owned).collect(),
                report: request.verbose.then(|| report(request.mode, env, &mapping)),
                changes: mapping.changes,
                failure: None,
            },
        }
    }
}

/// What removes an outer step's mapping. One that was made in this very task stays whole.
pub fn leftovers(env: &Environment) -> Vec<Change> {
    if Record::read(env).is_some_and(|record| record.is_from_task(env)) {
        return Vec::new();
    }
    undo::after_launch(env)
}

fn report(mode: Mode, env: &Environment, mapping: &Mapping<'_>) -> String {
    let mut line = format!("{mode}:{}", if mapping.gpus.is_empty() { " no GPU" } else { "" });
    for (index, gpu) in &mapping.gpus {
        let _ = write!(line, " GPU {index}");
        if let Some(gpu) = gpu {
            let uuid = gpu.uuid.as_deref().map_or(String::new(), |uuid| format!(", {}", printable(uuid)));
            let numa = gpu.locality.numa.map_or("unknown".to_owned(), |numa| numa.to_string());
            let _ = write!(line, " (minor {}, {}{uuid}, NUMA {numa})", gpu.minor, gpu.pci);
        }
    }
    let shown = |value: Option<&str>| printable(value.unwrap_or("unset"));
    let restated = ["GPU_REMAP_PCI_IDS", "GPU_REMAP_UUIDS", undo::UNDO_NOTES, Record::VARIABLE]
        .into_iter()
        .chain(containers::PREFIXES);
    for change in mapping.changes.iter().filter(|change| !restated.clone().any(|name| change.name.starts_with(name))) {
        let _ =
            write!(line, "; {} {} -> {}", change.name, shown(env.get(&change.name)), shown(change.value.as_deref()));
    }
    line
}

/// For a step whose implied binding `srun` lifted, and which the node then could not map.
///
/// This shares out the step's own values, which need no facts about the node, to the task with
/// environment `env`. `stacked` says that the other variables index ROCm's.
pub fn stand_in_for_binding(step: &Step, mode: Mode, rank: usize, env: &Environment, stacked: bool) -> Vec<Change> {
    let (count, tasks) = (step.gpus.len(), step.tasks.max(1));
    let (first, each) = match step.gpus_per_task.filter(|each| (1..=count / tasks).contains(each)) {
        _ if mode != Mode::PerTask || step.keeps_all() => (0, count),
        Some(each) => (rank * each, each),
        None => (rank * count / tasks, (count / tasks).max(1)),
    };
    let names = Selector::ALL.iter().filter(|selector| **selector != Selector::Hip).map(|selector| selector.name());
    let change = |name: &str| {
        let entries: Vec<&str> = step.env.get(name)?.split(',').collect();
        let own = entries.get(first..first + each).filter(|_| entries.len() == count)?;
        let indexes_rocr = stacked
            && step.env.get(Selector::Rocr.name()).is_some()
            && [Selector::Cuda.name(), Selector::Opencl.name()].contains(&name);
        Some(Change::set(name, if indexes_rocr { (0..each).collect::<List<_>>().to_string() } else { own.join(",") }))
    };
    let mut changes: Vec<Change> = names.chain(["SLURM_STEP_GPUS"]).filter_map(change).collect();
    if each < count {
        let selector =
            if stacked && env.get(Selector::Rocr.name()).is_some() { Selector::Rocr } else { Selector::Cuda };
        changes.extend(containers::copy_selection(&env.with(&changes), selector));
    }
    undo::noted(env, changes)
}
