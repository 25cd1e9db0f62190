//! Prints the reports of a job's nodes, with each cause once below them.

use gres_mapper::GresIndex;
use gres_mapper::text::shortened;
use serde_json::json;

use super::visit::SilentNode;
use super::{NodeReport, ProcessRow};
use crate::output::finding::Finding;
use crate::output::{Page, Tone, cell, counted, listed, print_json};
use crate::verdict::Verdict;

/// A job with more nodes gets one table for each group of nodes that look alike.
const MAX_SEPARATE_NODES: usize = 2;
const MAX_ROWS: usize = 32;

/// A finding, with the first step and all the nodes that have it.
struct Cause {
    finding: Finding,
    step: String,
    nodes: Vec<String>,
}

pub fn print(
    job: &str,
    mut reports: Vec<NodeReport>,
    silent: &[SilentNode],
    as_json: bool,
) -> Verdict {
    let mut causes: Vec<Cause> = Vec::new();
    let unanswered = silent.iter().map(|(node, cause)| {
        let remedy = "check that the node is up, and that gpu-remap is installed on it";
        (
            node.clone(),
            (
                String::new(),
                Finding::cannot_tell("node", format!("the node gave no report: {cause}"), remedy),
            ),
        )
    });
    let found = reports.iter_mut().flat_map(|report| {
        let node = report.node.clone();
        report
            .findings
            .drain(..)
            .map(move |finding| (node.clone(), finding))
    });
    for (node, (step, finding)) in found.chain(unanswered) {
        match causes.iter_mut().find(|cause| {
            cause.finding.check == finding.check && cause.finding.remedy == finding.remedy
        }) {
            Some(cause) if cause.nodes.last() == Some(&node) => {}
            Some(cause) => cause.nodes.push(node),
            None => causes.push(Cause {
                finding,
                step,
                nodes: vec![node],
            }),
        }
    }
    if as_json {
        print_json(&to_json(job, &reports, &causes), false)?;
    } else {
        page(job, &reports, &causes).print()?;
    }
    Ok(causes.is_empty())
}

fn to_json(job: &str, reports: &[NodeReport], causes: &[Cause]) -> serde_json::Value {
    let of_node = |report: &NodeReport| {
        json!({
            "node": report.node, "asked_driver": report.asked_driver, "gpus": report.gpus, "processes": report.processes, "notes": report.notes,
        })
    };
    let of_cause = |cause: &Cause| {
        let mut entry = cause.finding.to_json();
        entry["step"] = json!((!cause.step.is_empty()).then_some(&cause.step));
        entry["nodes"] = json!(cause.nodes);
        entry
    };
    json!({"job": job, "nodes": Vec::from_iter(reports.iter().map(of_node)), "findings": Vec::from_iter(causes.iter().map(of_cause))})
}

/// What two nodes must have in common to share a table.
fn shape(report: &NodeReport) -> impl PartialEq {
    let mut loads: Vec<_> = report
        .gpus
        .iter()
        .map(|gpu| {
            (
                gpu.is_allocated,
                gpu.processes,
                gpu.utilization.map(|percent| percent < 10),
            )
        })
        .collect();
    loads.sort_unstable();
    let processes = report
        .processes
        .iter()
        .map(|row| (row.command.split(' ').next(), row.gpus.len(), row.near));
    (loads, processes.collect::<Vec<_>>(), &report.notes)
}

fn page(job: &str, reports: &[NodeReport], causes: &[Cause]) -> Page {
    let mut groups: Vec<Vec<&NodeReport>> = Vec::new();
    for report in reports {
        match groups
            .iter_mut()
            .find(|group| reports.len() > MAX_SEPARATE_NODES && shape(group[0]) == shape(report))
        {
            Some(group) => group.push(report),
            None => groups.push(vec![report]),
        }
    }
    let mut page = Page::new();
    for group in groups {
        write_node(&mut page, job, group[0]);
        if group.len() > 1 {
            let others = shortened(listed(group[1..].iter().map(|report| &report.node)), 80);
            page.line(
                Tone::Plain,
                &format!(
                    "{} with the same pattern: {others}. --json lists all.",
                    counted(group.len() - 1, "more node")
                ),
            );
        }
        page.line(Tone::Plain, "");
    }
    for cause in causes {
        let step = if cause.step.is_empty() {
            String::new()
        } else {
            format!(", step {}", cause.step)
        };
        cause.finding.write(
            &mut page,
            &format!(" ({}{step})", shortened(listed(&cause.nodes), 40)),
        );
    }
    if causes.is_empty() {
        page.line(
            Tone::Good,
            &format!("no finding in job {job}, at this moment"),
        );
    }
    page
}

fn write_node(page: &mut Page, job: &str, report: &NodeReport) {
    let own = || report.gpus.iter().filter(|gpu| gpu.is_allocated);
    let summary = if report.asked_driver {
        format!(
            ": {} of {} in use",
            own().filter(|gpu| gpu.processes > 0).count(),
            counted(own().count(), "GPU")
        )
    } else {
        String::new()
    };
    page.line(
        Tone::Heading,
        &format!("job {job} on {}{summary}", report.node),
    );
    let heading = |titles: &[&str]| {
        (
            Tone::Heading,
            titles.iter().map(|title| (*title).to_owned()).collect(),
        )
    };
    if !report.processes.is_empty() {
        let rows = report
            .processes
            .iter()
            .take(MAX_ROWS)
            .map(|row| (Tone::Plain, process_cells(row)));
        page.table(&Vec::from_iter(
            [heading(&[
                "STEP", "RANK", "PID", "GPU", "CPUS", "NEAR", "COMMAND",
            ])]
            .into_iter()
            .chain(rows),
        ));
    }
    if report.processes.len() > MAX_ROWS {
        page.line(
            Tone::Plain,
            &format!(
                "and {} more, which --json lists",
                report.processes.len() - MAX_ROWS
            ),
        );
    }
    let mut rows = vec![heading(&["GPU", "PCI", "UTILIZATION", "PROCESSES"])];
    for gpu in &report.gpus {
        let (tone, mark) = match gpu.processes {
            _ if !gpu.is_allocated => (Tone::Bad, "not the job's"),
            0 if report.asked_driver => (Tone::Bad, "idle"),
            _ => (Tone::Plain, ""),
        };
        let utilization = cell(gpu.utilization.map(|percent| format!("{percent}%")));
        rows.push((
            tone,
            vec![
                index(&gpu.gres_index),
                cell(gpu.pci),
                utilization,
                gpu.processes.to_string(),
                mark.to_owned(),
            ],
        ));
    }
    if rows.len() > 1 {
        page.table(&rows);
    }
    report
        .notes
        .iter()
        .for_each(|note| page.paragraph(Tone::Plain, &format!("note: {note}")));
}

fn index(index: &Option<GresIndex>) -> String {
    index.map_or("unmanaged".to_owned(), |index| index.to_string())
}

fn process_cells(row: &ProcessRow) -> Vec<String> {
    let worker = row
        .worker
        .map_or(String::new(), |worker| format!(" worker {worker}"));
    vec![
        row.step.clone(),
        cell(row.rank) + &worker,
        row.pid.to_string(),
        if row.gpus.is_empty() {
            "?".to_owned()
        } else {
            shortened(listed(row.gpus.iter().map(index)), 15)
        },
        shortened(&row.cpus, 20),
        cell(row.near.map(|near| if near { "yes" } else { "no" })),
        row.command.chars().take(40).collect(),
    ]
}
