//! Whether the task sees its GPUs, and can reach those of its peers.

use gres_mapper::slurm::Binding;
use gres_mapper::slurm::inference::NodeView;
use gres_mapper::{Mode, Selector, Vendor};

use super::{Check, Finding, Job, Symptom};
use crate::inventory::{Inventory, State};
use crate::output::{cell, counted, listed};
use crate::process::{self, NO_PLUGIN};

const NAME: &str = "gpu-visibility";
const REPAIR: &str =
    "srun --gpu-remap ...  # or, without the plugin: srun ... gpu-remap exec -- PROGRAM";
const BY_RANK: &str = "srun --gpus-per-task=1 --gpu-bind=none --gpu-remap=by-rank ...";

pub const CHECK: Check = Check {
    name: NAME,
    run,
    symptoms: &[Symptom {
        text: "invalid device ordinal",
        cause: "the program asked for a GPU beyond those that it sees",
        remedy: BY_RANK,
    }],
};

fn run(job: &Job) -> Vec<Finding> {
    let process = &job.process;
    let count = job.number("SLURM_GPUS_ON_NODE").unwrap_or(0);
    let here = match process::node_view(&job.probe, process) {
        Ok(here) if here.node.gpus.is_empty() && count == 0 => return Vec::new(),
        Ok(here) => here,
        Err(error) => return vec![Finding::cannot_tell(NAME, error, "gpu-remap check")],
    };
    let inventory = Inventory::new(process, &here);
    let mut findings: Vec<_> = inventory
        .doubt
        .iter()
        .map(|doubt| Finding::cannot_tell(NAME, doubt, REPAIR))
        .collect();
    for (state, what) in [
        (State::Hidden, "allocated but hidden"),
        (State::Missing, "named but missing"),
        (State::Unallocated, "visible but not allocated"),
    ] {
        let name = |row: &crate::inventory::Row| {
            row.named
                .clone()
                .unwrap_or(format!("GPU {} ({})", cell(row.gres_index), cell(row.pci)))
        };
        let names: Vec<String> = inventory.with(state).map(name).collect();
        let remedy = if process.slurm.is_some() {
            REPAIR
        } else {
            "gpu-remap show  # then name only GPUs that it lists"
        };
        findings.extend(
            (!names.is_empty())
                .then(|| Finding::new(NAME, format!("{what}: {}", names.join(", ")), remedy)),
        );
    }

    let visible = inventory
        .rows
        .iter()
        .filter(|row| row.ordinal.is_some())
        .count();
    let tasks = process.local_size();
    let open = here
        .node
        .gres
        .iter()
        .filter(|gres| gres.is_among(&here.open))
        .count();
    let is_bound = Binding::of_task(&job.env) != Binding::None;
    let takes_first = is_bound
        || process
            .record
            .as_ref()
            .is_some_and(|record| record.request.mode == Mode::PerTask);
    if is_bound && tasks > 1 && (1..count).contains(&open) {
        let evidence = format!(
            "Slurm's cgroup lets the task open {open} of the step's {count} GPUs, which breaks NCCL and CUDA IPC"
        );
        findings.push(Finding::new(
            NAME,
            evidence,
            "srun --gpu-bind=none --gpu-remap=per-task ...",
        ));
    } else if !takes_first && (1..=process.local_rank()).contains(&visible) {
        let evidence = format!(
            "{tasks} local ranks see {}, so the last have none to pick by rank",
            counted(visible, "GPU")
        );
        findings.push(Finding::new(
            NAME,
            evidence,
            format!("{BY_RANK}  # to share GPUs, use --gpu-remap=per-task"),
        ));
    }
    findings.extend(conflict(job, &here));
    findings.extend(
        process
            .lacks_plugin()
            .then(|| Finding::new(NAME, NO_PLUGIN, "gpu-remap check  # on this node")),
    );
    findings
}

/// Slurm sets every vendor's variable to one value, which is no conflict until something changes one.
fn conflict(job: &Job, here: &NodeView) -> Option<Finding> {
    let vendor = here.vendor()?;
    let own = job.env.get(vendor.selector().name());
    let is_foreign = |other: Vendor| {
        here.node.gpus.iter().all(|gpu| gpu.vendor != other)
            && (vendor, other) != (Vendor::Amd, Vendor::Nvidia)
    };
    let foreign = Selector::ALL
        .iter()
        .filter(|selector| selector.vendor().is_some_and(is_foreign))
        .map(|selector| selector.name());
    let differing: Vec<&str> = foreign
        .filter(|name| own.is_some() && job.env.get(name).is_some_and(|value| Some(value) != own))
        .collect();
    let evidence = format!(
        "{} and {} name different GPUs on this {vendor} node",
        vendor.selector().name(),
        listed(&differing)
    );
    (!differing.is_empty())
        .then(|| Finding::new(NAME, evidence, format!("unset {}", differing.join(" "))))
}
