//! `gpu-remap check`: Slurm's files, compared with the node.

mod devices;
mod gres;
mod nvml;
mod plugstack;

use clap::Args;
use node_probe::Probe;
use serde::Serialize;

use crate::machine::{self, Files, NO_GPU};
use crate::output::finding::Finding;
use crate::output::{Page, Tone, counted, print_json};
use crate::verdict::{Failure, Verdict};

#[derive(Default, Serialize)]
struct Report {
    findings: Vec<Finding>,
    /// What an administrator would want to know, and is no fault.
    notes: Vec<String>,
    /// Lines to replace this node's `Name=gpu` lines with; none if those are right.
    gres_conf: Vec<String>,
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

    let mut report = Report::default();
    devices::check(probe, &node, &files, &mut report);
    gres::check(probe, &node, &files, &mut report);
    plugstack::check(&files, &mut report);
    nvml::check(&node, &mut report);
    if options.json {
        print_json(&report, false)?;
        return Ok(report.findings.is_empty());
    }
    let mut page = Page::new();
    report
        .findings
        .iter()
        .for_each(|finding| finding.write(&mut page, ""));
    if !report.gres_conf.is_empty() {
        page.line(
            Tone::Heading,
            "# This node's Name=gpu lines, corrected. Drain it first: GRES indices may change.",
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
                "ok: Slurm's files fit this node's {}",
                counted(node.gres.len(), "GPU")
            ),
        );
    }
    page.print()?;
    Ok(report.findings.is_empty())
}
