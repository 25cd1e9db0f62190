//! Whether Slurm sets only the variables of this node's vendor. `Flags=` in `gres.conf` decides that.

use gres_mapper::{Node, Selector, Vendor};

use super::Report;
use crate::output::finding::Finding;

pub(super) fn check(node: &Node, report: &mut Report) {
    let mut vendors = node
        .gres
        .iter()
        .filter_map(|gres| Some(node.gpu_of(gres)?.vendor));
    let Some(vendor) = vendors.next() else {
        return;
    };
    // Slurm takes only one value of `Flags=` for a node.
    if vendors.any(|other| other != vendor) {
        return;
    }
    let is_set = |selector| node.selectors.contains(&selector);
    let remedy = format!(
        "set Flags={} on this node's Name=gpu lines in gres.conf",
        flag_for(vendor)
    );
    if vendor == Vendor::Amd && is_set(Selector::Rocr) && is_set(Selector::Cuda) {
        let cause = "Slurm sets both ROCR_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, and HIP applies one after the other";
        if node.constrained {
            let effect = "so tasks lose their GPUs under --gres-flags=allow-task-sharing";
            report.notes.push(format!("{cause}, {effect}; {remedy}"));
        } else {
            let evidence =
                format!("{cause}, so a job loses GPUs unless it has the node's first ones");
            report
                .findings
                .push(Finding::new("gres-flags", evidence, remedy));
        }
        return;
    }
    // HIP can do with CUDA's variable alone.
    let is_foreign = |selector: &&Selector| {
        selector.vendor().is_some_and(|other| other != vendor)
            && (vendor, **selector) != (Vendor::Amd, Selector::Cuda)
    };
    let foreign: Vec<&str> = node
        .selectors
        .iter()
        .filter(is_foreign)
        .map(|selector| selector.name())
        .collect();
    if !foreign.is_empty() {
        report.notes.push(format!(
            "Slurm sets {} on this {vendor} node, and some programs, such as verl and Ollama, fail on another \
             vendor's variable; {remedy}",
            foreign.join(" and ")
        ));
    }
}

/// The value of `Flags=` with which Slurm sets only this vendor's variable.
pub(super) fn flag_for(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Amd => "amd_gpu_env",
        Vendor::Intel => "intel_gpu_env",
        _ => "nvidia_gpu_env",
    }
}
