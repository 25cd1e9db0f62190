//! `gpu-remap explain`: what each task would get from stock Slurm, and from the plugin.

mod prediction;
mod table;

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser};
use gres_mapper::slurm::release;
use gres_mapper::srun::Flags;
use gres_mapper::{
    CpuSet, GresSet, Node, Request, SiteSettings, SlurmVersion, Srun, Vendor, examples,
};
use prediction::Prediction;

use super::{VALUE_HELP, VALUE_LONG_HELP, snapshot};
use crate::output::{Page, Tone, counted, print_json, warn};
use crate::verdict::{Failure, Verdict};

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
    /// The step's CPUs on the node, such as 0-7,64-71 [default: what its flags give it in a job with the whole node]
    #[arg(long, value_name = "LIST")]
    pub step_cpus: Option<CpuSet>,
    #[arg(long, value_name = "MODE,OPTION,...", help = VALUE_HELP, long_help = VALUE_LONG_HELP)]
    #[arg(default_missing_value = "repair", num_args = 0..=1)]
    pub remap: Option<Request>,
    /// Predict a site's default= in plugstack.conf, with the value of --remap
    #[arg(long)]
    pub site_default: bool,
    /// The Slurm release [default: the snapshot's, or 24.11]
    #[arg(long, value_name = "VERSION")]
    pub slurm: Option<SlurmVersion>,
    /// Assume that the node runs without ConstrainDevices
    #[arg(long)]
    pub unconstrained: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(
        flatten,
        next_help_heading = "Flags of srun [default: a task for each GPU, --gpu-bind=none]"
    )]
    pub srun: Flags,
}

pub fn run(options: &Explain) -> Verdict {
    let (mut node, stored_version) = read_node(options)?;
    node.constrained &= !options.unconstrained;
    let slurm = options.slurm.or(stored_version).unwrap_or(release::USUAL);

    let mut flags = options.srun.clone().or_line().map_err(Failure::Usage)?;
    let request = options.remap.or(flags.gpu_remap).unwrap_or_default();
    let has_own_node = options.snapshot.is_some() || options.example.is_some();
    let allocation: GresSet = match &options.allocation {
        Some(allocation) => allocation.clone(),
        None if flags.is_empty() && !has_own_node => "1-3,7".parse()?,
        None => node.indexed().map(|(index, _)| index).collect(),
    };
    if flags.is_empty() {
        flags = Flags::parse_from(["--gpus-per-task=1", "--gpu-bind=none"]);
    }
    flags.gpu_remap = (!options.site_default).then_some(request);
    let binding = match flags.options().tres_bind.strip_prefix("gres/gpu:") {
        Some(form) => format!("--gpu-bind={form}"),
        None => "no binding".to_owned(),
    };

    let mut srun = Srun::from(flags).slurm(slurm);
    let mut title = format!("--gpu-remap={request}");
    if options.site_default {
        let settings = SiteSettings::parse([format!("default={request}")]);
        settings
            .wrong
            .iter()
            .for_each(|wrong| warn(&wrong.to_string()));
        title = format!("default={}", settings.default);
        srun = srun.site_default(request);
    }
    if let Some(cpus) = &options.step_cpus {
        srun = srun.step_cpus(cpus.clone());
    }
    if is_checked_by_this_build(slurm) {
        srun = srun.with_slurm_source();
    }
    let launch = srun.run(&node, allocation).map_err(Failure::Usage)?;
    let prediction = Prediction::new(&launch, srun.passed_over());
    if options.json {
        print_json(&prediction, false)?;
        return Ok(prediction.failure.is_none());
    }

    let mut page = Page::new();
    let tasks = counted(launch.stock.len(), "task");
    let count = node.gres.len();
    page.line(
        Tone::Plain,
        &format!("{tasks} on GPUs {} of {count}, with {binding}", launch.gpus),
    );
    let first = node.gpu_of(&node.gres[launch.gpus[0].0 as usize]);
    table::write(
        &mut page,
        &prediction,
        first.map_or(Vendor::Nvidia, |gpu| gpu.vendor),
        &[format!("Slurm {slurm}"), title],
    );
    page.print()?;
    Ok(prediction.failure.is_none())
}

fn read_node(options: &Explain) -> Result<(Node, Option<SlurmVersion>), Failure> {
    if let Some(path) = &options.snapshot {
        return snapshot::read(path);
    }
    let name = options.example.as_deref().unwrap_or("reversed8");
    let node = examples::node(name).ok_or(Failure::usage(
        format!("there is no example '{name}'"),
        "see 'gpu-remap explain --help'",
    ))?;
    Ok((node, None))
}

/// Whether this command was built with `SLURM_SOURCE` naming that release, and so its plugin too.
fn is_checked_by_this_build(slurm: SlurmVersion) -> bool {
    let checked = option_env!("CHECKED_SLURM").and_then(|text| text.parse::<SlurmVersion>().ok());
    checked.is_some_and(|checked| checked.release() == slurm.release())
}
