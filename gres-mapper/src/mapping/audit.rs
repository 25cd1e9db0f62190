//! What `repair` would change, and the lines for `slurmd`'s log.

use std::fmt;

use super::{Mapping, Plan};
use crate::placement::Nearness;
use crate::runtime::{Device, View};
use crate::text::{escaped, listed};
use crate::{Error, GresIndex, GresSet, Node, Task, Vendor};

/// A line for `slurmd`'s log.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Entry {
    /// Under an audit, `repair` would change a task's GPUs. Tasks lack these.
    Audit(GresSet),
    /// Under an audit, other words would help some tasks.
    Hint(Hint),
    /// The step could not be mapped.
    Unmapped(Error),
}

/// How many of a node's tasks `per-task,cpus` or `by-rank,cpus` could help.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hint {
    /// The step's tasks on the node.
    pub tasks: usize,
    /// Those that cannot open their peers' GPUs.
    pub confined: usize,
    /// Those that run far from their own.
    pub far: usize,
}

/// What an audit finds in one task.
#[derive(Default)]
pub(super) struct Finding {
    /// The GPUs that it lacks; `None` if `repair` would not change what its runtime lists.
    pub lost: Option<Vec<GresIndex>>,
    pub is_confined: bool,
    pub is_far: bool,
}

/// `plan` is that of `default=repair`.
pub(super) fn examine(plan: &Plan, task: &Task) -> Result<Finding, Error> {
    let mapping = plan.map(task)?;
    let has_peers = !plan.step.keeps_all();
    let localities: Vec<_> = mapping.own_gpus.iter().map(|gpu| &gpu.locality).collect();
    let nearness = Nearness::of(plan.node, &task.cpus, &localities);
    Ok(Finding {
        lost: lost(plan.node, task, &mapping),
        is_confined: has_peers
            && plan.allocation.reachable(&task.open).len() < plan.allocation.total,
        is_far: has_peers && nearness.is_some_and(|nearness| !nearness.is_near()),
    })
}

/// The GPUs of `mapping` that the task lacks without it; `None` if its runtime lists the same either way.
pub fn lost(node: &Node, task: &Task, mapping: &Mapping) -> Option<Vec<GresIndex>> {
    let vendor = mapping
        .gpus
        .first()?
        .gpu
        .map_or(Vendor::Nvidia, |gpu| gpu.vendor);
    let repaired = task.env.with(&mapping.changes);
    let [before, after] =
        [&task.env, &repaired].map(|env| View::new(node, vendor, &task.open, env).devices);
    if before == after {
        return None;
    }
    let lacking = mapping
        .gpus
        .iter()
        .filter(|allocated| !before.contains(&Device::of(allocated.gpu, allocated.gres)));
    Some(lacking.map(|allocated| allocated.index).collect())
}

/// A step, as the log names it.
pub struct Subject<'a> {
    /// The job's number.
    pub job: u32,
    /// The step's number, or `batch` or `interactive`.
    pub step: String,
    /// The user's ID.
    pub uid: u32,
    /// Its GPUs on this node, if they are known.
    pub gpus: &'a [GresIndex],
}

impl Subject<'_> {
    /// The entry as a line.
    pub fn line(&self, entry: &Entry) -> String {
        match entry {
            Entry::Audit(lost) => format!("gpu-remap: audit {self} lost={}", or_none(lost)),
            Entry::Hint(hint) => format!(
                "gpu-remap: hint job={} step={} uid={} tasks={} confined={} far={}",
                self.job, self.step, self.uid, hint.tasks, hint.confined, hint.far
            ),
            Entry::Unmapped(error) => format!(
                "gpu-remap: unmapped {self}: {}",
                escaped(&error.to_string())
            ),
        }
    }
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "job={} step={} uid={} gpus={}",
            self.job,
            self.step,
            self.uid,
            or_none(self.gpus)
        )
    }
}

fn or_none(gpus: &[GresIndex]) -> String {
    if gpus.is_empty() {
        "none".to_owned()
    } else {
        listed(gpus)
    }
}
