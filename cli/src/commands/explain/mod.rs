//! `gpu-remap explain`: what each task would get from stock Slurm, and from the plugin.

mod flags;

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use clap::builder::PossibleValuesParser;
use flags::SrunFlags;
use gres_mapper::mapping::{Outcome, reaches_all};
use gres_mapper::runtime::View;
use gres_mapper::slurm::{Launch, release, stock};
use gres_mapper::{
    CpuSet, Error, GresIndex, GresSet, Node, Peers, Request, Selector, SlurmVersion, Step, Task,
    Vendor, examples,
};
use serde::Serialize;

use super::{WORDS, WORDS_IN_FULL, snapshot};
use crate::output::{Page, Tone, cell, counted, listed, print_json};
use crate::verdict::{Failure, Verdict};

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
        let names = Selector::ALL
            .iter()
            .map(|selector| selector.name())
            .chain(SHOWN);
        let mut devices = View::new(node, vendor, &task.open, &task.env).devices;
        devices.dedup();
        Self {
            environment: names
                .filter_map(|name| Some((name, task.env.get(name)?.to_owned())))
                .collect(),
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
        let value = |name: &str| {
            self.environment
                .get(name)
                .cloned()
                .unwrap_or("(unset)".to_owned())
        };
        let gpus = listed(
            self.gpus
                .iter()
                .map(|index| index.map_or("unmanaged".to_owned(), |index| index.to_string())),
        );
        [
            value(vendor.selector().name()),
            value("SLURM_STEP_GPUS"),
            if gpus.is_empty() {
                "none".to_owned()
            } else {
                gpus
            },
        ]
    }
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Explain {
    /// A node written by 'gpu-remap snapshot'; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "example")]
    pub snapshot: Option<PathBuf>,
    /// A built-in node [default: reversed8, where the defect was reported]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(examples::names()))]
    pub example: Option<String>,
    /// The job's GRES indices, such as 1-3,7 or 'gpu:4(IDX:1-3,7)' [default: all; 1-3,7 with no node or flag]
    #[arg(long, value_name = "LIST")]
    pub allocation: Option<GresSet>,
    #[arg(long, alias = "gpu-remap", value_name = "WORD,...", help = WORDS, long_help = WORDS_IN_FULL)]
    #[arg(default_value = "repair", default_missing_value = "repair", num_args = 0..=1)]
    pub remap: Request,
    /// The Slurm release [default: the snapshot's, or 24.11]
    #[arg(long, value_name = "VERSION")]
    pub slurm: Option<SlurmVersion>,
    /// Take the node to run without ConstrainDevices
    #[arg(long)]
    pub unconstrained: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(
        flatten,
        next_help_heading = "Flags of srun [default: a task for each GPU, --gpu-bind=none]"
    )]
    pub srun: SrunFlags,
}

pub fn run(options: &Explain) -> Verdict {
    let (mut node, stored_version) = match &options.snapshot {
        Some(path) => snapshot::read(path)?,
        None => {
            let name = options.example.as_deref().unwrap_or("reversed8");
            (
                examples::node(name)
                    .ok_or(Failure::Usage(format!("there is no example '{name}'")))?,
                None,
            )
        }
    };
    node.constrained &= !options.unconstrained;
    let no_flags = options.srun == SrunFlags::default();
    let allocation: GresSet = match &options.allocation {
        Some(allocation) => allocation.clone(),
        None if no_flags && options.snapshot.is_none() && options.example.is_none() => {
            "1-3,7".parse()?
        }
        None => node.indexed().map(|(index, _)| index).collect(),
    };
    let flags = if no_flags {
        SrunFlags::reported(allocation.len())
    } else {
        options.srun.clone()
    };
    let mut step = flags.step(&node, &allocation).map_err(Failure::Usage)?;
    let slurm = options
        .slurm
        .or(stored_version)
        .unwrap_or(SlurmVersion::new(24, 11, 5));
    if slurm < release::OLDEST {
        return Err(Failure::Usage(format!(
            "Slurm {slurm} is older than the model; use --slurm 23.11 or later"
        )));
    }
    step.slurm = Some(slurm);
    Launch::new(options.remap, &flags.as_srun_has_them(), &step.env).describe(&mut step);
    step.lifted &= release::is_checked(slurm);
    let vendor = node
        .gpu_of(&node.gres[step.gpus[0].0 as usize])
        .map_or(Vendor::Nvidia, |gpu| gpu.vendor);

    let prediction = predict(&node, &step, vendor, &flags, options.remap)
        .map_err(|error| Failure::Usage(error.to_string()))?;
    if options.json {
        print_json(&prediction, false)?;
    } else {
        let binding = flags
            .binding()
            .map_or("no binding".to_owned(), |form| format!("--gpu-bind={form}"));
        let mut page = Page::new();
        page.line(
            Tone::Plain,
            &format!(
                "{} on GPUs {} of {}, with {binding}",
                counted(step.tasks, "task"),
                step.gpus,
                node.gres.len()
            ),
        );
        write(
            &mut page,
            &prediction,
            vendor,
            &[
                format!("Slurm {slurm}"),
                format!("--gpu-remap={}", options.remap),
            ],
        );
        page.print()?;
    }
    Ok(prediction.failure.is_none())
}

fn predict(
    node: &Node,
    step: &Step,
    vendor: Vendor,
    flags: &SrunFlags,
    request: Request,
) -> Result<Prediction, Error> {
    let stock = stock::tasks(node, step, flags.binding().as_deref())?;
    let started = if step.lifted {
        stock::tasks(node, step, None)?
    } else {
        stock.clone()
    };
    let plan = gres_mapper::plan(node, step, request);
    let mut prediction = Prediction {
        step_gpus: step.gpus.to_vec(),
        tasks: Vec::new(),
        warnings: Vec::new(),
        failure: None,
    };
    let all_reach = plan
        .as_ref()
        .is_ok_and(|plan| started.iter().all(|task| reaches_all(plan, &task.open)));
    for (stock, mut task) in stock.iter().zip(started) {
        task.peers = if all_reach {
            Peers::Free
        } else {
            Peers::Confined
        };
        let outcome = Outcome::new(
            request,
            &task.env,
            plan.as_ref()
                .map_err(Clone::clone)
                .and_then(|plan| plan.map(&task)),
        );
        match outcome {
            Outcome::Start(start) => {
                task.env.apply(&start.changes);
                if prediction.warnings.is_empty() {
                    prediction.warnings = start.warnings;
                }
            }
            Outcome::Fail(reason) => prediction.failure = prediction.failure.or(Some(reason)),
        }
        let [slurm, remapped] = [stock, &task].map(|task| Side::new(node, step, vendor, task));
        prediction.tasks.push(Row {
            task: task.rank,
            cpus: step.cpus[task.rank].clone(),
            slurm,
            remapped,
        });
    }
    Ok(prediction)
}

fn write(page: &mut Page, prediction: &Prediction, vendor: Vendor, [before, after]: &[String; 2]) {
    let selector = vendor.selector().name();
    let indices = "SLURM_STEP_GPUS";
    let headings = [
        ["", "", "|", before, "", "", "|", after, "", "", ""],
        [
            "TASK", "CPUS", "|", selector, indices, "USES", "|", selector, indices, "USES", "OWN",
        ],
    ];
    let mut rows: Vec<_> = headings
        .map(|row| (Tone::Heading, row.map(str::to_owned).to_vec()))
        .into();
    for row in &prediction.tasks {
        let mut cells = vec![row.task.to_string(), row.cpus.to_string()];
        let bar = || ["|".to_owned()];
        cells.extend(
            bar()
                .into_iter()
                .chain(row.slurm.cells(vendor))
                .chain(bar())
                .chain(row.remapped.cells(vendor)),
        );
        cells.push(cell(row.remapped.environment.get("GPU_REMAP_DEVICE")));
        rows.push((Tone::Plain, cells));
    }
    if !prediction
        .tasks
        .iter()
        .any(|row| row.remapped.environment.contains_key("GPU_REMAP_DEVICE"))
    {
        rows.iter_mut().for_each(|(_, cells)| cells.truncate(10));
    }
    page.table(&rows);
    page.line(
        Tone::Plain,
        "USES gives the GRES indices behind device 0, 1, ...",
    );

    let is_used = |index: &GresIndex| {
        prediction
            .tasks
            .iter()
            .any(|row| row.slurm.gpus.contains(&Some(*index)))
    };
    let is_won = |index: &GresIndex| {
        prediction
            .tasks
            .iter()
            .any(|row| row.remapped.gpus.contains(&Some(*index)))
    };
    let lost = listed(
        prediction
            .step_gpus
            .iter()
            .filter(|index| !is_used(index) && is_won(index)),
    );
    if !lost.is_empty() {
        page.line(Tone::Bad, &format!("Stock Slurm loses GPU {lost}."));
    }
    if prediction
        .tasks
        .iter()
        .any(|row| row.slurm.reachable.len() < row.remapped.reachable.len())
    {
        page.line(
            Tone::Bad,
            "Stock Slurm shuts each task off from its peers' GPUs.",
        );
    }
    prediction
        .warnings
        .iter()
        .for_each(|warning| page.line(Tone::Bad, &format!("gpu-remap warns: {warning}")));
    prediction
        .failure
        .iter()
        .for_each(|failure| page.line(Tone::Bad, &format!("gpu-remap stops the step: {failure}")));
}
