//! The lines that the plugin writes to `slurmd`'s log.

use crate::text::{escaped, listed};
use crate::{Error, GresIndex, GresSet};

/// One line, without the step that it is about.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    /// `default=repair` changed the step. Its tasks would have lost these GPUs.
    Repaired(GresSet),
    /// `default=repair` would change the audited step. Its tasks lose these GPUs.
    Audit(GresSet),
    /// The flag could help some tasks of the audited step.
    Hint(Hint),
    /// The step could not be repaired, mapped or audited.
    Unmapped(Error),
}

/// How many of a node's tasks `per-task,cpus` or `by-rank,cpus` could help.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hint {
    /// The number of the step's tasks on the node.
    pub tasks: usize,
    /// How many of them cannot open their peers' GPUs.
    pub confined: usize,
    /// How many of them run far from their GPUs.
    pub far: usize,
}

/// A step, as the log names it.
pub struct LogSubject<'a> {
    /// The job's number.
    pub job: u32,
    /// The step's number, or `batch` or `interactive`.
    pub step: String,
    /// The user's ID.
    pub uid: u32,
    /// The step's GPUs on this node, if they are known.
    pub gpus: &'a [GresIndex],
}

impl LogSubject<'_> {
    /// The whole line for an entry about this step.
    pub fn line(&self, entry: &Entry) -> String {
        let step = format!("job={} step={} uid={}", self.job, self.step, self.uid);
        let gpus = or_none(self.gpus);
        let text = match entry {
            Entry::Repaired(lost) => format!("repaired {step} gpus={gpus} lost={}", or_none(lost)),
            Entry::Audit(lost) => format!("audit {step} gpus={gpus} lost={}", or_none(lost)),
            Entry::Hint(hint) => format!(
                "hint {step} tasks={} confined={} far={}",
                hint.tasks, hint.confined, hint.far
            ),
            Entry::Unmapped(error) => {
                format!(
                    "unmapped {step} gpus={gpus}: {}",
                    escaped(&error.to_string())
                )
            }
        };
        format!("gpu-remap: {text}")
    }
}

fn or_none(gpus: &[GresIndex]) -> String {
    if gpus.is_empty() {
        "none".to_owned()
    } else {
        listed(gpus)
    }
}
