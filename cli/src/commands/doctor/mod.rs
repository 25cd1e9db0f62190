//! `gpu-remap doctor`: what would make this job fail. It changes nothing and never runs the program.

mod checks;
pub(super) mod elf;
mod fold;
mod job;
mod log;
mod python;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use job::Job;
use node_probe::Probe;
use serde_json::json;

use crate::machine;
use crate::output::finding::Finding;
use crate::output::{Page, Tone, listed, print_json};
use crate::verdict::Verdict;

/// A finding, and the tasks that have it.
type Folded = (Finding, Vec<u32>);

#[derive(Args)]
pub struct Doctor {
    /// Look for known messages in a failed job's output; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "program")]
    pub log: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// The program and its arguments. Its libraries are read; it is never run
    #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

pub fn run(options: &Doctor, probe: &Probe) -> Verdict {
    if let Some(path) = &options.log {
        let findings: Vec<Folded> = log::read(path)?
            .into_iter()
            .map(|finding| (finding, Vec::new()))
            .collect();
        print(options, &findings, None, Some("no known cause in this log"))?;
        return Ok(findings.is_empty());
    }
    let job = Job::new(&options.program, probe)?;
    let found = checks::ALL.iter().flat_map(|check| (check.run)(&job));
    let own: Vec<Finding> = job.doubts.iter().cloned().chain(found).collect();
    let rank = job
        .process
        .slurm
        .as_ref()
        .and(job.env.get("SLURM_PROCID"))
        .and_then(|rank| rank.parse().ok());
    let Some(findings) = fold::on_node(&job.process, rank.unwrap_or(0), &own) else {
        return Ok(own.is_empty());
    };

    let is_first = rank.is_none_or(|rank| rank == 0) && job.process.local_rank() == 0;
    let healthy = match job.program {
        Some(_) => "healthy: no finding",
        None if !options.program.is_empty() => {
            "healthy: no finding; to have a program's libraries checked too, put doctor inside the script, before it"
        }
        None => "healthy: no finding; name the program after -- to have its libraries checked too",
    };
    print(
        options,
        &findings,
        rank.map(|_| machine::node_name()),
        is_first.then_some(healthy),
    )?;
    Ok(findings.is_empty())
}

fn print(
    options: &Doctor,
    findings: &[Folded],
    node: Option<String>,
    healthy: Option<&str>,
) -> Result<(), crate::verdict::Failure> {
    if options.json {
        let entry = |(finding, tasks): &Folded| {
            let mut entry = json!(finding);
            entry["tasks"] = json!(if node.is_some() { &tasks[..] } else { &[] });
            entry
        };
        return print_json(
            &json!({"node": node, "findings": findings.iter().map(entry).collect::<Vec<_>>()}),
            false,
        );
    }
    let mut page = Page::new();
    for (finding, tasks) in findings {
        let noun = if tasks.len() == 1 { "task" } else { "tasks" };
        finding.write(
            &mut page,
            &node.as_ref().map_or(String::new(), |node| {
                format!(" ({node}, {noun} {})", listed(tasks))
            }),
        );
    }
    if let (Some(line), []) = (healthy, findings) {
        page.line(Tone::Good, line);
    }
    page.print()
}
