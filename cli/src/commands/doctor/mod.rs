//! `gpu-remap doctor`: why a GPU job fails or leaves GPUs idle. It changes nothing, and never runs the job's program.
//!
//! It has four inputs: its own step (this file), a running job, a job script, and a job's output.

mod checks;
mod facts;
mod launcher;
mod log;
mod own_step;
mod python;
mod running;
mod script;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgGroup, Args, ValueHint};
use gres_mapper::Advice;
use node_probe::Probe;
use own_step::OwnStep;
use serde_json::json;

use crate::inventory::no_gpu_was_asked;
use crate::output::finding::Finding;
use crate::output::remedy::for_this_cluster;
use crate::output::{Page, Tone, folded, print_json, tasks};
use crate::rendezvous::meet;
use crate::verdict::{Failure, Verdict};
use crate::{machine, process};

/// What is printed for one node, or for a log. Each item has the tasks that it holds for.
#[derive(Default)]
struct Report {
    node: Option<String>,
    findings: Vec<(Finding, Vec<u32>)>,
    /// They do not change the exit status.
    notes: Vec<(Advice, Vec<u32>)>,
    /// The line to print if there is no finding.
    if_fine: Option<String>,
}

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["job", "script", "log", "on_node", "program"]))]
pub struct Doctor {
    /// Inspect a running job: which process uses which GPU, and why a GPU is idle
    #[arg(long, value_name = "ID")]
    pub job: Option<String>,
    /// Check a job script, without running or submitting it; - is standard input
    #[arg(long, value_name = "FILE")]
    pub script: Option<PathBuf>,
    /// What --job runs on each node
    #[arg(long, hide = true)]
    pub on_node: Option<String>,
    /// Look for known messages in a failed job's output; - is standard input
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// The program and its arguments. Its libraries are read; it is never run
    #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

pub fn run(options: &Doctor, probe: &Probe) -> Verdict {
    if let Some(job) = &options.job {
        return running::run(job, options.json);
    }
    if let Some(job) = &options.on_node {
        return running::inspect(job, probe);
    }
    if let Some(path) = &options.script {
        return script::run(path, options.json, probe);
    }
    if let Some(path) = &options.log {
        let report = Report {
            findings: log::read(path)?
                .into_iter()
                .map(|finding| (finding, Vec::new()))
                .collect(),
            if_fine: Some("no known cause in this log".to_owned()),
            ..Report::default()
        };
        return print(options, report);
    }
    let step = OwnStep::new(&options.program, probe)?;
    let found = checks::ALL.iter().flat_map(|check| (check.run)(&step));
    let findings: Vec<Finding> = step.doubts.iter().cloned().chain(found).collect();

    // The first task to come prints for all the node's.
    let mut verdict = Ok(findings.is_empty());
    let own = (process::rank(&step.process), findings, notes(&step));
    meet(&step.process, "doctor", own, |all| {
        let is_in_step = step.process.slurm.is_some() && step.env.get("SLURM_PROCID").is_some();
        let report =
            Report {
                node: is_in_step.then(machine::node_name),
                if_fine: all
                    .iter()
                    .any(|(rank, ..)| *rank == 0)
                    .then(|| what_was_checked(&step)),
                findings: folded(all.iter().flat_map(|(rank, findings, _)| {
                    findings.iter().map(|one| (*rank, one.clone()))
                })),
                notes: folded(
                    all.iter()
                        .flat_map(|(rank, _, notes)| notes.iter().map(|one| (*rank, one.clone()))),
                ),
            };
        verdict = print(options, report);
    });
    verdict
}

fn notes(step: &OwnStep) -> Vec<Advice> {
    let Ok(here) = &step.here else {
        return Vec::new();
    };
    let (_, nearness) = step.process.own_gpus(here);
    let far = nearness.and_then(|nearness| nearness.note());
    no_gpu_was_asked(&step.process, here)
        .map(Advice::from)
        .into_iter()
        .chain(far)
        .chain(
            checks::slow_variables(&checks::shared_facts(step))
                .into_iter()
                .map(|finding| finding.evidence.into()),
        )
        .collect()
}

fn what_was_checked(step: &OwnStep) -> String {
    let checked = match step.program {
        Some(_) => "the GPUs, processes, NICs and the program's libraries",
        None if step.command.is_empty() => {
            "the GPUs, processes and NICs; for its libraries too, name the program after --"
        }
        None => {
            "the GPUs, processes and NICs; for a program's libraries too, put doctor inside the script"
        }
    };
    match step.process.slurm {
        Some(_) => format!(
            "no finding in {checked}. This checked only the step that doctor ran in, with that step's flags. To check a running job, use: gpu-remap doctor --job ID"
        ),
        None => format!(
            "no finding in {checked}. This checked no Slurm step; to check one, start doctor with srun"
        ),
    }
}

fn print(options: &Doctor, mut report: Report) -> Result<bool, Failure> {
    for (_, ranks) in &mut report.findings {
        ranks.retain(|_| report.node.is_some());
    }
    if options.json {
        let finding = |(finding, ranks): &(Finding, Vec<u32>)| {
            let mut entry = finding.to_json();
            entry["tasks"] = json!(ranks);
            entry
        };
        let findings: Vec<_> = report.findings.iter().map(finding).collect();
        let notes: Vec<_> = report
            .notes
            .iter()
            .map(|(note, _)| for_this_cluster(note))
            .collect();
        print_json(
            &json!({"node": report.node, "findings": findings, "notes": notes}),
            false,
        )?;
        return Ok(report.findings.is_empty());
    }
    let place = |ranks: &[u32]| {
        report
            .node
            .as_ref()
            .map_or(String::new(), |node| format!(" ({node}, {})", tasks(ranks)))
    };
    let mut page = Page::new();
    for (finding, ranks) in &report.findings {
        finding.write(&mut page, &place(ranks));
    }
    for (note, ranks) in &report.notes {
        page.line(
            Tone::Plain,
            &format!("note{}: {}", place(ranks), for_this_cluster(note)),
        );
    }
    if let (Some(line), []) = (&report.if_fine, &report.findings[..]) {
        page.line(Tone::Good, line);
    }
    page.print()?;
    Ok(report.findings.is_empty())
}
