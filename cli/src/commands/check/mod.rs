//! `gpu-remap check`: Slurm's files, compared with the node.

mod correction;
mod devices;
mod gres;
mod logging;
mod nvml;
mod plugstack;
mod refusals;
mod sockets;
mod variables;

use clap::Args;
use clap::builder::PossibleValuesParser;
use gres_mapper::{DeviceFile, Error, Node, SiteDefault};
use node_probe::{Probe, SlurmFiles};
pub use plugstack::site_default;
use serde::{Serialize, Serializer};
use slurm_conf::{Logging, nodes_on_its_host};

use crate::machine::{self, Files, NO_GPU};
use crate::output::finding::Finding;
use crate::output::{Page, Tone, counted, print_json, warn};
use crate::verdict::{Failure, Verdict};

/// The name of every finding, for `--ignore`.
const FINDINGS: [&str; 16] = [
    "audit-log",
    "file-refused",
    "gres-cores",
    "gres-flags",
    "gres-order",
    "gres-refused",
    "missing-device",
    "nvml",
    "plugin-order",
    "plugin-unchecked",
    "plugin-version",
    "plugstack",
    "unconstrained",
    "unmanaged-device",
    "unmappable",
    "unreadable",
];

#[derive(Default, Serialize)]
struct Report {
    /// The node's name in Slurm's files.
    node: String,
    /// The default in force: `repair`, `audit` or `off`. `None` if the plugin is not loaded.
    default: Option<String>,
    #[serde(serialize_with = "as_json")]
    findings: Vec<Finding>,
    /// What an administrator would want to know, and is no fault.
    notes: Vec<String>,
    /// Corrected lines; none if the old ones are right, or no safe ones are known.
    gres_conf: Vec<String>,
    /// The file and number of each line that they replace.
    replaces: Vec<String>,
}

fn as_json<S: Serializer>(findings: &[Finding], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(findings.iter().map(Finding::to_json))
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub files: Files,
    /// Leave these findings out of the exit status, for a node's health check
    #[arg(long, value_name = "FINDING,...", value_delimiter = ',', value_parser = PossibleValuesParser::new(FINDINGS))]
    pub ignore: Vec<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(options: &Check, probe: &Probe) -> Verdict {
    let is_ignored = |name: &str| options.ignore.iter().any(|ignored| ignored == name);
    let passes = |report: &Report| {
        report
            .findings
            .iter()
            .all(|finding| is_ignored(&finding.check))
    };
    let report = match examine(options, probe) {
        Ok((report, node)) if !options.json => {
            page(&report, &node, &options.ignore).print()?;
            return Ok(passes(&report));
        }
        Ok((report, _)) => report,
        Err(Failure::Found(error)) if options.json => {
            let remedy = error.remedy().unwrap_or("correct that, and check again");
            Report {
                node: options
                    .files
                    .node_name
                    .clone()
                    .unwrap_or_else(machine::node_name),
                findings: vec![Finding::cannot_tell("unreadable", error.cause(), remedy)],
                ..Report::default()
            }
        }
        Err(Failure::Found(error)) if is_ignored("unreadable") => {
            warn(&error.to_string());
            return Ok(true);
        }
        Err(failure) => return Err(failure),
    };
    print_json(&report, false)?;
    Ok(passes(&report))
}

fn examine(options: &Check, probe: &Probe) -> Result<(Report, Node), Failure> {
    let gpus = probe.gpus()?;
    let slurm_conf = match machine::slurm_conf(probe) {
        Err(_) if gpus.is_empty() => {
            return Err(Failure::found(
                format!("{NO_GPU}, and there is no slurm.conf"),
                "run this on a GPU node or a login node",
            ));
        }
        found => found?,
    };
    let slurm_conf = slurm_conf.as_str();
    let files = machine::slurm_files(probe, &options.files, &gpus)?;
    let mut node = probe.configured(gpus, &files);
    probe.add_topology(&mut node);
    let mut report = Report {
        node: files.node.clone(),
        ..Report::default()
    };

    let agrees = |path: &str| {
        let other = Files {
            gres_conf: Some(path.into()),
            node_name: Some(files.node.clone()),
        };
        let listed = configured(probe, &node, &other)?;
        let own = node.gres.iter().map(|gres| &gres.files);
        Ok(node.gpus.is_empty() || listed.gres.iter().map(|gres| &gres.files).eq(own))
    };
    let default = plugstack::check(&files, &agrees, &mut report);
    report.default = default.map(|default| default.to_string());
    if default == Some(SiteDefault::Audit) {
        let logging = Logging::read(slurm_conf, &mut probe.loader(slurm_conf))?;
        report.findings.extend(logging::check(&logging));
    }
    refusals::of_text(
        probe,
        slurm_conf,
        options.files.gres_conf.as_deref(),
        &mut report,
    );
    if !node.gpus.is_empty() {
        let neighbours = nodes_on_its_host(slurm_conf, &files.node, &mut probe.loader(slurm_conf))?;
        let elsewhere = devices_of(probe, &node, &options.files, &neighbours)?;
        check_gpus(probe, &node, &files, &elsewhere, &mut report);
    } else if files.slurm.gpu_count() > 0 {
        report.findings.push(Finding::new(
            "missing-device",
            format!(
                "{NO_GPU}, but slurm.conf counts {}",
                files.slurm.gpu_count()
            ),
            "load the GPUs' driver, and check again",
        ));
    }
    Ok((report, node))
}

/// The node's GPUs as other files, or those of another node, would set them up.
fn configured(probe: &Probe, node: &Node, files: &Files) -> Result<Node, Error> {
    let files = machine::slurm_files(probe, files, &node.gpus)?;
    Ok(probe.configured(node.gpus.clone(), &files))
}

/// The device files that Slurm gives the nodes called `names`, which run on this host too.
fn devices_of(
    probe: &Probe,
    node: &Node,
    files: &Files,
    names: &[String],
) -> Result<Vec<DeviceFile>, Error> {
    let mut devices = Vec::new();
    for name in names {
        let files = Files {
            gres_conf: files.gres_conf.clone(),
            node_name: Some(name.clone()),
        };
        devices.extend(
            configured(probe, node, &files)?
                .gres
                .into_iter()
                .flat_map(|gres| gres.files),
        );
    }
    Ok(devices)
}

fn check_gpus(
    probe: &Probe,
    node: &Node,
    files: &SlurmFiles,
    elsewhere: &[DeviceFile],
    report: &mut Report,
) {
    if files.slurm.gpus.is_none() {
        report.notes.push(format!(
            "slurm.conf has no node {}; if Slurm calls it otherwise, pass --node-name",
            files.node
        ));
    }
    refusals::by_slurmd(files, report);
    if let Some(finding) = refusals::of_capitals(files)
        .or_else(|| refusals::of_types(files))
        .or_else(|| refusals::of_detection(probe, files))
    {
        // Slurm then has no GPU here, and all else would only follow from that.
        report.findings.push(finding);
    } else if probe.hides_amd_gpus() {
        report.findings.push(Finding::cannot_tell(
            "gres-order",
            "inside a job the kernel hides the other AMD GPUs, and with them their order",
            "run 'gpu-remap check' outside a job, or in one that has all the node's GPUs",
        ));
    } else {
        devices::check(probe, node, files, report);
        devices::check_unmanaged(probe, node, files, elsewhere, report);
        variables::check(node, report);
        gres::check(probe, node, files, elsewhere, report);
        refusals::by_plugin(node, report);
    }
    devices::check_confinement(files, report);
    nvml::check(node, report);
}

fn page(report: &Report, node: &Node, ignored: &[String]) -> Page {
    let mut page = Page::new();
    let have_one_cause = |a: &Finding, b: &Finding| a.check == b.check && a.remedy == b.remedy;
    for alike in report.findings.chunk_by(have_one_cause) {
        let mut first = alike[0].clone();
        if alike.len() > 1 {
            first.evidence += &format!(" (and {} more, which --json lists)", alike.len() - 1);
        }
        let mark = if ignored.contains(&first.check) {
            ", ignored"
        } else {
            ""
        };
        first.write(&mut page, &format!(" ({}{mark})", report.node));
    }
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
    if let Some(default) = &report.default {
        page.line(
            Tone::Plain,
            &format!("default={default} is in force for steps without --gpu-remap"),
        );
    }
    if report.findings.is_empty() {
        let checked = match node.gpus[..] {
            [] => format!(
                "plugstack.conf is in order on {}, which has no GPU",
                report.node
            ),
            _ => format!(
                "gres.conf, Gres=, ConstrainDevices and plugstack.conf fit the {} of {}",
                counted(node.gres.len(), "GPU"),
                report.node
            ),
        };
        let line = format!("ok: {checked}. Slurm's other settings were not checked.");
        page.line(Tone::Good, &line);
    }
    page
}
