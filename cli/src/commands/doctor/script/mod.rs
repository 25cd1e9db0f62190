//! `gpu-remap doctor --script`: checks a job script without running it.

mod facts;

use std::path::Path;

use facts::Reader;
use gres_mapper::slurm::release;
use gres_mapper::{Advice, ErrorKind, SiteDefault, examples};
use node_probe::Probe;
use serde_json::json;

use super::checks::{faults, slow_variables};
use crate::commands::check::site_default;
use crate::machine::{self, Files};
use crate::output::finding::Finding;
use crate::output::{Page, Tone, counted, print_json};
use crate::script::{Cluster, Command, PredictedStep, Script, TaskVariable};
use crate::verdict::{Failure, Verdict};

const NAME: &str = "script";

#[derive(Default)]
struct Report {
    /// Each with its line. The line is 0 for a fault of the whole file.
    findings: Vec<(usize, Finding)>,
    notes: Vec<String>,
    checked_steps: usize,
}

pub fn run(path: &Path, as_json: bool, probe: &Probe) -> Verdict {
    let mut report = Report::default();
    match Script::read(path, &[]) {
        Ok(script) => examine(&script, probe, &mut report)
            .map_err(|error| Failure::Usage(error.at(path.display())))?,
        Err(error) if error.kind() == ErrorKind::Configuration => {
            report.findings.push((
                0,
                Finding::new(NAME, error.cause(), error.remedy().unwrap_or_default()),
            ));
        }
        Err(error) => return Err(Failure::Usage(error)),
    }
    report.findings.sort_by_key(|(line, _)| *line);
    report.findings.dedup();
    print(&report, path, as_json)?;
    Ok(report.findings.is_empty())
}

fn examine(script: &Script, probe: &Probe, report: &mut Report) -> Result<(), gres_mapper::Error> {
    for directive in script.ignored_directives()? {
        report.findings.push((
            directive.line,
            Finding::new(NAME, directive.cause, directive.remedy),
        ));
    }
    let (cluster, default) = this_cluster(probe);
    let job = match script.predict(&cluster) {
        Ok(job) => job,
        Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
        Err(error) => {
            report.notes.push(format!(
                "the commands were not checked, because {}",
                error.cause()
            ));
            return Ok(());
        }
    };
    report.notes.extend(job.syntax_error().map(|line| {
        format!("line {line} is not valid shell syntax, so the script was read only up to there")
    }));
    let reader = Reader {
        job: &job,
        cluster: &cluster,
        default,
        file: &|path| job.file(script, path),
    };
    let mut all_facts = reader.of_batch_script();
    for (srun, step) in &job.steps {
        match step {
            Ok(step) => {
                report.checked_steps += 1;
                report.findings.extend(early_expansion(srun, step));
                all_facts.push((srun.line, reader.of_step(step)));
            }
            Err(error) => report.notes.push(format!(
                "line {} was not checked, because {}",
                srun.line,
                error.cause()
            )),
        }
    }
    for (line, facts) in all_facts {
        report
            .findings
            .extend(faults(&facts).into_iter().map(|finding| (line, finding)));
        let notes = slow_variables(&facts)
            .into_iter()
            .map(|finding| finding.evidence);
        let new: Vec<String> = notes.filter(|note| !report.notes.contains(note)).collect();
        report.notes.extend(new);
    }
    Ok(())
}

/// A shared node with eight GPUs, and this cluster's settings if Slurm's files are here.
fn this_cluster(probe: &Probe) -> (Cluster, SiteDefault) {
    let files = machine::slurm_files(probe, &Files::default(), &[]).ok();
    let mut node = examples::node("dgx-h100").unwrap_or_default();
    node.constrained = files
        .as_ref()
        .is_none_or(|files| files.constrain_devices && files.slurm.task_cgroup);
    let slurm = machine::slurm_version()
        .unwrap_or(release::USUAL)
        .max(release::OLDEST);
    let cluster = Cluster {
        node,
        slurm,
        allocation: None,
        step_cpus: None,
        remap: None,
        is_site_default: false,
        has_slurm_source: true,
    };
    (
        cluster,
        files.as_ref().and_then(site_default).unwrap_or_default(),
    )
}

/// The batch shell expands a task's variable before `srun` starts, so every task gets task 0's value.
fn early_expansion(srun: &Command, step: &PredictedStep) -> Option<(usize, Finding)> {
    let is_differing = |origin: &TaskVariable| match origin.name {
        "SLURM_NODEID" => step.size.nodes > 1,
        "SLURM_LOCALID" => step.size.tasks > 1,
        _ => step.size.all_tasks > 1,
    };
    let is_replaced = |name: &str| {
        step.own_request
            .is_some_and(|request| request.torch || request.mode().places())
            && step
                .launch
                .remapped
                .iter()
                .any(|task| task.env(name) != step.launch.remapped[0].env(name))
    };
    let exported = srun
        .variables
        .iter()
        .filter(|(name, value)| value.is_exported && !is_replaced(name));
    let mut origins = exported
        .filter_map(|(name, value)| Some((name.as_str(), value.made_from?)))
        .chain(srun.made_from.map(|origin| ("", origin)));
    let (name, origin) = origins.find(|(_, origin)| is_differing(origin))?;
    let evidence = format!(
        "the batch script expands ${} before srun starts the tasks, so it is 0 for all of them",
        origin.name
    );
    let remedy = Advice::new(|via| match name {
        _ if name.ends_with("_VISIBLE_DEVICES") => format!(
            "{}  # and do not set {name} in the job's scripts",
            via.srun("per-task")
        ),
        "RANK" | "LOCAL_RANK" => format!(
            "{}  # and do not set {name} in the job's scripts",
            via.srun("by-rank,torch")
        ),
        _ => format!(
            "srun ... sh -c '...'  # with ${} inside the single quotes",
            origin.name
        ),
    });
    Some((origin.line, Finding::new(NAME, evidence, remedy)))
}

fn print(report: &Report, path: &Path, as_json: bool) -> Result<(), Failure> {
    if as_json {
        let with_line = |(line, finding): &(usize, Finding)| {
            let mut entry = finding.to_json();
            entry["line"] = json!((*line > 0).then_some(line));
            entry
        };
        let findings: Vec<_> = report.findings.iter().map(with_line).collect();
        return print_json(&json!({"findings": findings, "notes": report.notes}), false);
    }
    let mut page = Page::new();
    for (line, finding) in &report.findings {
        finding.write(
            &mut page,
            &if *line > 0 {
                format!(" ({}:{line})", path.display())
            } else {
                String::new()
            },
        );
    }
    report
        .notes
        .iter()
        .for_each(|note| page.line(Tone::Plain, &format!("note: {note}")));
    if report.findings.is_empty() {
        page.line(
            Tone::Good,
            &format!(
                "no finding in the #SBATCH lines and {}. The script was not run.",
                counted(report.checked_steps, "srun line")
            ),
        );
    }
    page.print()
}
