//! Decides one task's outcome from the plan. It depends on no other task.

use super::fallback;
use crate::mapping::options::verbose::report;
use crate::mapping::plan::{Overrides, Plan};
use crate::mapping::task::mapping::{Affinity, Mapping, MpsDaemon};
use crate::slurm::log::Entry;
use crate::{Change, Error, ErrorKind, Mode, Request, Step, Task};

/// What becomes of a task.
#[derive(Debug, PartialEq, Eq)]
pub struct Decision {
    /// What to do with it.
    pub outcome: Outcome,
    /// What to write to the node's log.
    pub log: Vec<Entry>,
}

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
    /// The changes to the environment. Apply all or none.
    pub changes: Vec<Change>,
    /// Where to move the task, once they are made.
    pub affinity: Option<Affinity>,
    /// The MPS daemon to join first. If that fails, the task does not start.
    pub mps: Option<MpsDaemon>,
    /// The warnings to print.
    pub warnings: Vec<String>,
    /// The line that `verbose` prints for this task.
    pub report: Option<String>,
}

/// Maps the task by the `plan`. If there is no plan or the mapping fails, the task gets the fallback for its `mode`.
pub(crate) fn decide_task(
    request: Request,
    mode: Mode,
    step: &Step,
    overrides: &Overrides,
    plan: Result<&Plan, Error>,
    task: &Task,
) -> Decision {
    let error = match plan.and_then(|plan| Ok((plan, plan.map(task)?))) {
        Ok((plan, mut mapping)) => {
            let report = request.verbose.then(|| report(plan, task, &mut mapping));
            return Decision {
                outcome: outcome(request, mapping, report),
                log: Vec::new(),
            };
        }
        Err(error) => error,
    };
    // The fallback could put a run on another GPU than the one that it has claimed.
    if request.strict
        || error.kind() == ErrorKind::ForeignGpu
        || overrides.runs_on_each_gpu.is_some()
    {
        return Decision {
            outcome: Outcome::Fail(error.to_string()),
            log: vec![Entry::Unmapped(error)],
        };
    }
    let mut mapping = fallback::mapping(request, mode, step, overrides, task);
    mapping
        .warnings
        .insert(0, format!("GPUs were not remapped: {error}"));
    Decision {
        outcome: outcome(request, mapping, None),
        log: vec![Entry::Unmapped(error)],
    }
}

fn outcome(request: Request, mapping: Mapping, report: Option<String>) -> Outcome {
    if request.strict && !mapping.warnings.is_empty() {
        return Outcome::Fail(format!("strict: {}", mapping.warnings.join("; ")));
    }
    Outcome::Start(Start {
        warnings: mapping.warnings().map(str::to_owned).collect(),
        report,
        changes: mapping.changes,
        affinity: mapping.affinity,
        mps: mapping.mps,
    })
}
