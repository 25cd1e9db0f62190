//! `gpu-remap explain`: what each task would get from stock Slurm, and from the plugin.

mod job;
mod prediction;
mod script;
mod table;

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser};
use gres_mapper::slurm::release;
use gres_mapper::srun::Flags;
use gres_mapper::{
    CpuSet, Environment, GresSet, Node, Request, SiteSettings, SlurmVersion, examples,
};
use job::Job;
use prediction::Prediction;

use super::{VALUE_HELP, VALUE_LONG_HELP, snapshot};
use crate::output::{Page, Tone, print_json, warn};
use crate::script::{Cluster, Command, predict_step};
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
    /// The job's GRES indices, such as 1-3,7 or 'gpu:4(IDX:1-3,7)' [default: all; for a script, scattered ones]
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
        next_help_heading = "The job [default: an example with a task for each GPU, and --gpu-bind=none]"
    )]
    pub srun: Flags,
}

pub fn run(options: &Explain) -> Verdict {
    let cluster = cluster(options)?;
    match Job::named_by(&options.srun).map_err(Failure::Usage)? {
        Job::Script(script) => script::explain(&script, &cluster, options.json),
        Job::Step(flags, srun) => explain_step(options, &cluster, *flags, &srun),
        Job::Example => {
            let flags = Flags::parse_from(["--gpus-per-task=1", "--gpu-bind=none"]);
            let mut cluster = cluster;
            if options.snapshot.is_none() && options.example.is_none() {
                cluster.allocation.get_or_insert("1-3,7".parse()?);
            }
            explain_step(
                options,
                &cluster,
                flags,
                &Command::new(&[], &Environment::default()),
            )
        }
    }
}

fn cluster(options: &Explain) -> Result<Cluster, Failure> {
    let (mut node, stored_version) = read_node(options)?;
    node.constrained &= !options.unconstrained;
    let slurm = options.slurm.or(stored_version).unwrap_or(release::USUAL);
    let remap = options.remap.or(options.srun.gpu_remap);
    if options.site_default {
        for wrong in SiteSettings::parse([format!("default={}", remap.unwrap_or_default())]).wrong {
            warn(&wrong.to_string());
        }
    }
    Ok(Cluster {
        node,
        slurm,
        allocation: options.allocation.clone(),
        step_cpus: options.step_cpus.clone(),
        remap,
        is_site_default: options.site_default,
        has_slurm_source: is_checked_by_this_build(slurm),
    })
}

fn explain_step(options: &Explain, cluster: &Cluster, flags: Flags, srun: &Command) -> Verdict {
    let all = || cluster.node.indexed().map(|(index, _)| index).collect();
    let allocation = cluster.allocation.clone().unwrap_or_else(all);
    let step = predict_step(cluster, flags, &allocation, srun).map_err(Failure::Usage)?;
    let prediction = Prediction::new(&step);
    if options.json {
        print_json(&prediction, false)?;
    } else {
        let mut page = Page::new();
        table::write(&mut page, cluster, &step, &prediction);
        if !step.flags.asks_for_gpus() && cluster.allocation.is_none() {
            page.line(Tone::Plain, "The flags ask for no GPU, so this assumes a job with all the node's GPUs. To predict a job, give its script.");
        }
        page.print()?;
    }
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
