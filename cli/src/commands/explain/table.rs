//! A prediction as a table, with what follows from it.

use std::collections::BTreeSet;

use gres_mapper::{GresIndex, SiteDefault, Vendor};

use super::prediction::{Prediction, Row, Side};
use crate::output::{Page, Tone, cell, counted, listed};
use crate::script::{Cluster, PredictedStep};

/// The variables that name a task's NICs, for UCX and for Slingshot.
const NICS: [&str; 2] = ["UCX_NET_DEVICES", "FI_CXI_DEVICE_NAME"];

/// A title for the first line, a heading, and a cell for each task.
struct Column<'a>(&'a str, &'a str, Vec<String>);

pub fn write(page: &mut Page, cluster: &Cluster, step: &PredictedStep, prediction: &Prediction) {
    let (node, gpus) = (&cluster.node, &step.launch.gpus);
    let binding = match step.flags.options().tres_bind.strip_prefix("gres/gpu:") {
        Some(form) => format!("--gpu-bind={form}"),
        None => "no binding".to_owned(),
    };
    let count = counted(prediction.tasks.len(), "task");
    page.line(
        Tone::Plain,
        &format!(
            "{count} on GPUs {gpus} of {}, with {binding}",
            node.gres.len()
        ),
    );
    let vendor = node
        .gpu_of(&node.gres[gpus[0].0 as usize])
        .map_or(Vendor::Nvidia, |gpu| gpu.vendor);
    let before = &format!("Slurm {}", cluster.slurm);
    let after = &if cluster.is_site_default {
        format!(
            "default={}",
            SiteDefault::for_value(&step.request.to_string())
        )
    } else {
        format!("--gpu-remap={}", step.request)
    };

    let tasks = &prediction.tasks;
    let column = |heading, cell: &dyn Fn(&Row) -> String| {
        Column("", heading, tasks.iter().map(cell).collect())
    };
    let mut columns = vec![
        column("TASK", &|row| row.task.to_string()),
        column("CPUS", &|row| row.cpus.to_string()),
    ];
    columns.extend(of_side(
        before,
        vendor,
        &tasks.iter().map(|row| &row.slurm).collect::<Vec<_>>(),
    ));
    columns.extend(of_side(
        after,
        vendor,
        &tasks.iter().map(|row| &row.remapped).collect::<Vec<_>>(),
    ));
    if tasks.iter().any(|row| row.remapped.cpus != row.cpus) {
        columns.push(column("CPUS", &|row| row.remapped.cpus.to_string()));
    }
    if tasks.iter().any(|row| row.remapped.memory.is_some()) {
        columns.push(column("MEMORY", &|row| {
            cell(row.remapped.memory.map(listed))
        }));
    }
    for (heading, name) in [
        ("NIC", NICS[0]),
        ("NIC", NICS[1]),
        ("OWN", "GPU_REMAP_DEVICE"),
    ] {
        if tasks
            .iter()
            .any(|row| row.remapped.environment.contains_key(name))
        {
            columns.push(column(heading, &|row| {
                cell(row.remapped.environment.get(name))
            }));
        }
    }

    let line = |cell: &dyn Fn(&Column) -> String| columns.iter().map(cell).collect::<Vec<_>>();
    let mut rows = vec![
        (
            Tone::Heading,
            line(&|Column(title, ..)| (*title).to_owned()),
        ),
        (
            Tone::Heading,
            line(&|Column(_, heading, _)| (*heading).to_owned()),
        ),
    ];
    rows.extend(
        (0..tasks.len()).map(|task| (Tone::Plain, line(&|Column(.., cells)| cells[task].clone()))),
    );
    page.table(&rows);
    page.line(
        Tone::Plain,
        "USES gives the GRES indices behind device 0, 1, ...",
    );
    conclude(page, prediction);
}

fn of_side<'a>(title: &'a str, vendor: Vendor, sides: &[&Side]) -> [Column<'a>; 5] {
    let cells = |cell: &dyn Fn(&Side) -> String| sides.iter().map(|side| cell(side)).collect();
    let variable = |name: &str| {
        cells(&|side| {
            side.environment
                .get(name)
                .map_or("(unset)".to_owned(), |value| (*value).to_owned())
        })
    };
    let uses = |side: &Side| {
        if side.gpus.is_empty() {
            return "none".to_owned();
        }
        listed(
            side.gpus
                .iter()
                .map(|index| index.map_or("unmanaged".to_owned(), |index| index.to_string())),
        )
    };
    let selector = vendor.selector().name();
    [
        Column("|", "|", cells(&|_| "|".to_owned())),
        Column(title, selector, variable(selector)),
        Column("", "SLURM_STEP_GPUS", variable("SLURM_STEP_GPUS")),
        Column("", "USES", cells(&uses)),
        Column(
            "",
            "NEAR",
            cells(&|side| cell(side.near.map(|near| if near { "yes" } else { "no" }))),
        ),
    ]
}

fn conclude(page: &mut Page, prediction: &Prediction) {
    let tasks = &prediction.tasks;
    let used: BTreeSet<GresIndex> = tasks
        .iter()
        .flat_map(|row| row.slurm.gpus)
        .flatten()
        .copied()
        .collect();
    let won: BTreeSet<GresIndex> = tasks
        .iter()
        .flat_map(|row| row.remapped.gpus)
        .flatten()
        .copied()
        .collect();
    let lost = listed(
        won.difference(&used)
            .filter(|index| prediction.step_gpus.contains(index)),
    );
    if !lost.is_empty() {
        page.line(Tone::Bad, &format!("Stock Slurm loses GPU {lost}."));
    }
    if tasks
        .iter()
        .any(|row| row.slurm.reachable.len() < row.remapped.reachable.len())
    {
        page.line(
            Tone::Bad,
            "Stock Slurm confines each task, so that it cannot open its peers' GPUs.",
        );
    }
    let remedies: BTreeSet<&str> = tasks.iter().filter_map(|row| row.remapped.nearer).collect();
    for remedy in remedies {
        page.line(
            Tone::Plain,
            &format!("Some tasks are far from their GPUs: {remedy}."),
        );
    }
    let has_daemon = |row: &&Row| {
        row.remapped
            .environment
            .contains_key("CUDA_MPS_PIPE_DIRECTORY")
    };
    let served: BTreeSet<&GresIndex> = tasks
        .iter()
        .filter(has_daemon)
        .flat_map(|row| row.remapped.gpus)
        .flatten()
        .collect();
    if !served.is_empty() {
        page.line(
            Tone::Plain,
            &format!(
                "An MPS daemon is started for each of GPUs {}.",
                listed(served)
            ),
        );
    }
    if !prediction.passed_over.is_empty() {
        let flags = prediction.passed_over.join(", ");
        page.line(Tone::Plain, &format!("The prediction ignores {flags}."));
    }
    for warning in &prediction.warnings {
        page.line(Tone::Bad, &format!("gpu-remap warns: {warning}"));
    }
    if let Some(failure) = &prediction.failure {
        page.line(Tone::Bad, &format!("gpu-remap stops the step: {failure}"));
    }
}
