//! `gpu-remap check`: Slurm's files, compared with the node.

mod correction;
mod devices;
mod gres;
mod nvml;
mod plugstack;
mod refusals;
mod sockets;

use clap::Args;
use node_probe::Probe;
use serde::Serialize;

use crate::machine::{self, Files, NO_GPU};
use crate::output::finding::Finding;
use crate::output::{Page, Tone, counted, print_json};
use crate::verdict::{Failure, Verdict};

#[derive(Default, Serialize)]
struct Report {
    /// The node's name in Slurm's files.
    node: String,
    findings: Vec<Finding>,
    /// What an administrator would want to know, and is no fault.
    notes: Vec<String>,
    /// Corrected lines; none if the old ones are right, or no safe ones are known.
    gres_conf: Vec<String>,
    /// The file and number of each line that they replace.
    replaces: Vec<String>,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub files: Files,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(options: &Check, probe: &Probe) -> Verdict {
    let gpus = probe.gpus()?;
    if gpus.is_empty() {
        return Err(Failure::Found(format!(
            "{NO_GPU}; run this on a GPU node, with its driver loaded"
        )));
    }
    let files = machine::slurm_files(probe, &options.files, &gpus)?;
    let mut node = probe.configured(gpus, &files);
    probe.add_topology(&mut node);

    let mut report = Report {
        node: files.node.clone(),
        ..Report::default()
    };
    if files.slurm.gpus.is_none() {
        report.notes.push(format!(
            "slurm.conf has no node {}; if Slurm calls it otherwise, pass --node-name",
            files.node
        ));
    }
    refusals::by_slurmd(&files, &mut report);
    if probe.hides_amd_gpus() {
        report.findings.push(Finding::cannot_tell(
            "gres-order",
            "inside a job the kernel hides the other AMD GPUs, and with them their order",
            "run 'gpu-remap check' outside a job, or in one that has all the node's GPUs",
        ));
    } else {
        devices::check(probe, &node, &files, &mut report);
        gres::check(probe, &node, &files, &mut report);
        refusals::by_plugin(&node, &mut report);
    }
    devices::check_confinement(&files, &mut report);
    let agrees = |path: &str| {
        let other = Files {
            gres_conf: Some(path.into()),
            node_name: Some(files.node.clone()),
        };
        let listed = probe.configured(
            node.gpus.clone(),
            &machine::slurm_files(probe, &other, &node.gpus)?,
        );
        Ok(listed
            .gres
            .iter()
            .map(|gres| &gres.files)
            .eq(node.gres.iter().map(|gres| &gres.files)))
    };
    plugstack::check(&files, &agrees, &mut report);
    nvml::check(&node, &mut report);
    if options.json {
        print_json(&report, false)?;
        return Ok(report.findings.is_empty());
    }
    let mut page = Page::new();
    report
        .findings
        .iter()
        .for_each(|finding| finding.write(&mut page, &format!(" ({})", report.node)));
    if !report.gres_conf.is_empty() {
        let place = match &report.replaces[..] {
            [] => "Add them to gres.conf".to_owned(),
            old => format!("They replace {}", old.join(", ")),
        };
        page.line(
            Tone::Heading,
            &format!(
                "# Corrected lines for {}. Drain it first: GRES indices may change.",
                report.node
            ),
        );
        page.line(
            Tone::Heading,
            &format!("# {place}. Then run 'scontrol reconfigure'."),
        );
        report
            .gres_conf
            .iter()
            .for_each(|line| page.line(Tone::Plain, line));
    }
    report
        .notes
        .iter()
        .for_each(|note| page.line(Tone::Plain, &format!("note: {note}")));
    if report.findings.is_empty() {
        page.line(
            Tone::Good,
            &format!(
                "ok: Slurm's files fit the {} of {}",
                counted(node.gres.len(), "GPU"),
                report.node
            ),
        );
    }
    page.print()?;
    Ok(report.findings.is_empty())
}
