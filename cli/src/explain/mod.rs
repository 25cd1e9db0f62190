//! `gpu-remap explain`: what each task would get from stock Slurm, and from the plugin.

mod examples;
mod flags;
mod stock;

use std::collections::BTreeMap;

use gres_mapper::internal::Outcome;
use gres_mapper::{CpuSet, GresIndex, GresSet, Node, Peers, Selector, SlurmVersion, Step, Task, Vendor};
use serde::Serialize;

use crate::args::Explain;
use crate::output::{Page, Tone, cell, counted, listed, print_json};
use crate::runtime::View;
use crate::{Failure, Verdict, snapshot};
pub use examples::names as example_names;
pub use flags::SrunFlags;

const SHOWN: [&str; 7] = [
    "SLURM_STEP_GPUS",
    "CUDA_DEVICE_ORDER",
    "GPU_REMAP_DEVICE",
    "LOCAL_RANK",
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
];

#[derive(Serialize)]
struct Prediction {
    step_gpus: Vec<GresIndex>,
    tasks: Vec<Row>,
    warnings: Vec<String>,
    /// Why the plugin would not start the step.
    failure: Option<String>,
}

#[derive(Serialize)]
struct Row {
    task: usize,
    cpus: CpuSet,
    slurm: Side,
    remapped: Side,
}

/// What a task ends up with.
#[derive(Serialize)]
struct Side {
    environment: BTreeMap<&'static str, String>,
    /// The GRES index of each GPU that its runtime lists; `None` for one that Slurm does not manage.
    gpus: Vec<Option<GresIndex>>,
    /// Those of the step's GPUs that it can open.
    reachable: Vec<GresIndex>,
}

impl Side {
    fn new(node: &Node, step: &Step, vendor: Vendor, task: &Task) -> Self {
        let names = Selector::ALL.iter().map(|selector| selector.name()).chain(SHOWN);
        let mut devices = View::new(node, vendor, &task.open, &task.env).devices;
        devices.dedup();
        Self {
            environment: names.filter_map(|name| Some((name, task.env.get(name)?.to_owned()))).collect(),
            gpus: devices.iter().map(|device| device.index(node)).collect(),
            reachable: step
                .gpus
                .iter()
                .copied()
                .filter(|index| node.gres[index.0 as usize].is_among(&task.open))
                .collect(),
        }
    }

    fn cells(&self, vendor: Vendor) -> [String; 3] {
        let value = |name: &str| self.environment.get(name).cloned().unwrap_or("(unset)".to_owned());
        let gpus =
            listed(self.gpus.iter().map(|index| index.map_or("unmanaged".to_owned(), |index| index.to_string())));
        [
            value(vendor.selector().name()),
            value("SLURM_STEP_GPUS"),
            if gpus.is_empty() { "none".to_owned() } else { gpus },
        ]
    }
}

pub fn run(options: &Explain) -> Verdict {
    let (mut node, stored_version) = match &options.snapshot {
        Some(path) => snapshot::read(path)?,
        None => (examples::node(options.example.as_deref()), None),
    };
    node.constrained &= !options.unconstrained;
    let no_flags = options.srun == SrunFlags::default();
    let allocation: GresSet = match &options.allocation {
        Some(allocation) => allocation.clone(),
        None if no_flags && options.snapshot.is_none() && options.example.is_none() => "1-3,7".parse()?,
        None => node.indexed().map(|(index, _)| index).collect(),
    };
    let flags = if no_flags { SrunFlags::reported(allocation.len()) } else { options.srun.clone() };
    let mut step = flags.step(&node, &allocation).map_err(Failure::Usage)?;
    let slurm = options.slurm.or(stored_version).unwrap_or(SlurmVersion::new(24, 11, 5));
    if slurm < SlurmVersion::new(23, 11, 0) {
        return Err(Failure::Usage(format!("Slurm {slurm} is older than the model; use --slurm 23.11 or later")));
    }
    step.slurm = Some(slurm);
    let vendor = node.gpu_of(&node.gres[step.gpus[0].0 as usize]).map_or(Vendor::Nvidia, |gpu| gpu.vendor);

    let prediction = predict(&node, &step, vendor, &flags, options).map_err(Failure::Usage)?;
    if options.json {
        print_json(&prediction, false)?;
    } else {
        let binding = flags.binding().map_or("no binding".to_owned(), |form| format!("--gpu-bind={form}"));
        let mut page = Page::new();
        page.line(
            Tone::Plain,
            &format!("{} on GPUs {} of {}, with {binding}", counted(step.tasks, "task"), step.gpus, node.gres.len()),
        );
        write(&mut page, &prediction, vendor, &[format!("Slurm {slurm}"), format!("--gpu-remap={}", options.remap)]);
        page.print()?;
    }
    Ok(prediction.failure.is_none())
}

fn predict(
    node: &Node,
    step: &Step,
    vendor: Vendor,
    flags: &SrunFlags,
    options: &Explain,
) -> Result<Prediction, String> {
    let (request, binding) = (options.remap, flags.binding());
    let lifts = request.mode.places() && flags.implies_binding() && step.sharing != Some(true);
    let stock = stock::tasks(node, step, binding.as_deref())?;
    let started = if lifts { stock::tasks(node, step, None)? } else { stock.clone() };
    let plan = gres_mapper::plan(node, step, request);
    let mut prediction =
        Prediction { step_gpus: step.gpus.to_vec(), tasks: Vec::new(), warnings: Vec::new(), failure: None };
    let all_reach = plan.as_ref().is_ok_and(|plan| started.iter().all(|task| plan.reaches_all(&task.open)));
    for (stock, mut task) in stock.iter().zip(started) {
        task.peers = if all_reach { Peers::Free } else { Peers::Confined };
        let outcome =
            Outcome::new(request, &task.env, plan.as_ref().map_err(Clone::clone).and_then(|plan| plan.map(&task)));
        task.env.apply(&outcome.changes);
        if prediction.warnings.is_empty() {
            prediction.warnings = outcome.warnings;
        }
        prediction.failure = prediction.failure.or(outcome.failure);
        let [slurm, remapped] = [stock, &task].map(|task| Side::new(node, step, vendor, task));
        prediction.tasks.push(Row { task: task.rank, cpus: step.cpus[task.rank].clone(), slurm, remapped });
    }
    Ok(prediction)
}

fn write(page: &mut Page, prediction: &Prediction, vendor: Vendor, [before, after]: &[String; 2]) {
    let (selector, indices) = (vendor.selector().name(), "SLURM_STEP_GPUS");
    let headings = [
        ["", "", "|", before, "", "", "|", after, "", "", ""],
        ["TASK", "CPUS", "|", selector, indices, "USES", "|", selector, indices, "USES", "OWN"],
    ];
    let mut rows: Vec<_> = headings.map(|row| (Tone::Heading, row.map(str::to_owned).to_vec())).into();
    for row in &prediction.tasks {
        let (mut cells, bar) = (vec![row.task.to_string(), row.cpus.to_string()], || ["|".to_owned()]);
        cells.extend(bar().into_iter().chain(row.slurm.cells(vendor)).chain(bar()).chain(row.remapped.cells(vendor)));
        cells.push(cell(row.remapped.environment.get("GPU_REMAP_DEVICE")));
        rows.push((Tone::Plain, cells));
    }
    if !prediction.tasks.iter().any(|row| row.remapped.environment.contains_key("GPU_REMAP_DEVICE")) {
        rows.iter_mut().for_each(|(_, cells)| cells.truncate(10));
    }
    page.table(&rows);
    page.line(Tone::Plain, "USES gives the GRES indices behind device 0, 1, ...");

    let is_used = |index: &GresIndex| prediction.tasks.iter().any(|row| row.slurm.gpus.contains(&Some(*index)));
    let is_won = |index: &GresIndex| prediction.tasks.iter().any(|row| row.remapped.gpus.contains(&Some(*index)));
    let lost = listed(prediction.step_gpus.iter().filter(|index| !is_used(index) && is_won(index)));
    if !lost.is_empty() {
        page.line(Tone::Bad, &format!("Stock Slurm loses GPU {lost}."));
    }
    if prediction.tasks.iter().any(|row| row.slurm.reachable.len() < row.remapped.reachable.len()) {
        page.line(Tone::Bad, "Stock Slurm shuts each task off from its peers' GPUs.");
    }
    prediction.warnings.iter().for_each(|warning| page.line(Tone::Bad, &format!("gpu-remap warns: {warning}")));
    prediction.failure.iter().for_each(|failure| page.line(Tone::Bad, &format!("gpu-remap stops the step: {failure}")));
}
