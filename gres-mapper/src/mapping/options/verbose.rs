//! The line that `verbose` prints for a task.

use crate::Task;
use crate::mapping::plan::Plan;
use crate::mapping::task::mapping::Mapping;
use crate::placement::Remedies;
use crate::text::{listed, shortened};

/// Returns the line. The remedy for a far task goes into the mapping's notes, which a node prints only once.
pub(crate) fn report(plan: &Plan, task: &Task, mapping: &mut Mapping<'_>) -> String {
    if mapping.gpus.is_empty() {
        return format!("{}: no GPU", plan.mode);
    }
    let mut parts = Vec::new();
    let is_own = |gpu| mapping.own_gpus.contains(&gpu);
    let own = mapping
        .gpus
        .iter()
        .filter(|allocated| allocated.gpu.is_some_and(is_own));
    if let Some(first) = mapping.own_gpus.first() {
        parts.push(format!(
            "GPU {} ({})",
            shortened(listed(own.map(|allocated| allocated.index)), 15),
            first.pci
        ));
    }
    parts.push(format!("sees {}", shortened(mapping.indices(), 15)));
    let cpus = mapping.cpus().unwrap_or(&task.cpus);
    let nearness =
        Remedies::new(plan.node, plan.step, plan.request).nearness(cpus, &mapping.own_gpus);
    if let Some(nearness) = nearness {
        parts.push(format!(
            "CPUs {}, {}",
            shortened(cpus, 20),
            if nearness.is_near() { "near" } else { "far" }
        ));
        mapping.notes.extend(
            nearness
                .remedy()
                .map(|remedy| format!("for far tasks: {remedy}")),
        );
    }
    format!("{}: {}", plan.mode, parts.join("; "))
}
