//! `gpu-remap show`: the GPUs that this process really has.

mod runtime;
mod table;
mod tree;

use clap::Args;
use gres_mapper::placement::Nearness;
use gres_mapper::{Advice, Environment};
use node_probe::{Probe, mps};
use runtime::Comparison;
use serde_json::json;

use crate::inventory::{Inventory, LATE_PEERS, Row, State, no_gpu_was_asked};
use crate::machine::{self, NO_GPU};
use crate::output::remedy::for_this_cluster;
use crate::output::{Page, Tone, cell, listed, print_json};
use crate::process::{self, NO_PLUGIN};
use crate::rendezvous::meet;
use crate::verdict::Verdict;

#[derive(Args)]
pub struct Show {
    /// Also draw the node's NUMA domains, GPUs and NICs
    #[arg(long, conflicts_with = "json")]
    pub topology: bool,
    /// Ask the installed CUDA, HIP or Level Zero library, and exit 1 unless it lists the same devices
    #[arg(long)]
    pub runtime: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(options: &Show, probe: &Probe) -> Verdict {
    let process = process::current();
    let mut here = process::node_view(probe, &process)?;
    machine::add_topology_and_ports(probe, &mut here.node);
    process::add_cpus(probe, &process, &mut here);
    let inventory = Inventory::new(&process, &here);
    let (own, nearness) = process.own_gpus(&here);

    let mut notes = Vec::new();
    if let Some(note) = no_gpu_was_asked(&process, &here) {
        notes.push(note);
    } else if here.node.gpus.is_empty() {
        notes.push(NO_GPU.to_owned());
    } else if inventory.rows.is_empty() {
        notes.push("this process has no GPU".to_owned());
    }
    notes.extend(
        inventory
            .doubt
            .iter()
            .map(|doubt| format!("cannot tell which GPUs the process should have: {doubt}")),
    );
    if inventory.lacks_peers {
        notes.push(LATE_PEERS.to_owned());
    }
    if !inventory.in_order {
        notes.push(
            "CUDA puts the fastest model first; export CUDA_DEVICE_ORDER=PCI_BUS_ID for this order"
                .to_owned(),
        );
    }
    if process.lacks_plugin() {
        notes.push(format!(
            "{NO_PLUGIN}; ask an administrator to run 'gpu-remap check' here"
        ));
    }
    if process.slurm.is_some() && !here.has_slurm_files {
        notes.push(
            "slurm.conf is not here, so the check of the expected GPUs is incomplete".to_owned(),
        );
    }
    notes.extend(daemon(&process.env));
    let mut notes: Vec<Advice> = notes.into_iter().map(Advice::from).collect();
    let has_right_gpus = inventory.rows.iter().all(|row| row.state == State::Visible);
    if !has_right_gpus && process.slurm.is_some() {
        notes.push(inventory.remedy.after("remedy: "));
    }
    let comparison = options
        .runtime
        .then(|| Comparison::new(&here, &process.env));
    let fine = has_right_gpus
        && comparison
            .as_ref()
            .is_none_or(|comparison| comparison.agrees == Some(true));

    let task = process
        .slurm
        .as_ref()
        .and(process.env.get("SLURM_PROCID"))
        .and_then(|id| id.parse::<u32>().ok());
    if options.json {
        print_json(
            &json!({
                "node": task.map(|_| machine::node_name()),
                "task": task,
                "gpus": inventory.rows,
                "notes": Vec::from_iter(notes.iter().map(for_this_cluster)),
                "runtime": comparison,
                "cpus": here.cpus.own,
                "near": nearness.as_ref().map(Nearness::is_near),
                "nearer": nearness.as_ref().and_then(Nearness::remedy),
            }),
            false,
        )?;
        return Ok(fine);
    }
    let is_alone = process.local_size() < 2;
    let mut detail = Page::new();
    if !inventory.rows.is_empty() && (is_alone || !has_right_gpus) {
        let heading =
            ["ORDINAL", "GRES", "MINOR", "PCI", "UUID", "NUMA", "NIC", ""].map(str::to_owned);
        let rows = [(Tone::Heading, heading.to_vec())]
            .into_iter()
            .chain(inventory.rows.iter().map(cells));
        detail.table(&rows.collect::<Vec<_>>());
    }
    if let Some(comparison) = comparison {
        comparison.write(&mut detail);
    }
    if !is_alone {
        let own = table::Task::new(&process, &here, &inventory, &own, nearness, notes, detail);
        let mut printed = Ok(());
        meet(&process, "show", own, |tasks| {
            printed = table::page(tasks, options.topology.then_some(&here.node)).print()
        });
        return printed.map(|()| fine);
    }

    let mut page = Page::new();
    if let Some(task) = task {
        page.line(
            Tone::Heading,
            &format!("task {task} on {}", machine::node_name()),
        );
    }
    page.append(&detail);
    if let Some(nearness) = nearness {
        let name = task.map_or("this process".to_owned(), |task| format!("task {task}"));
        page.line(
            Tone::Plain,
            &format!("{name} {}", for_this_cluster(&nearness.description())),
        );
    }
    notes
        .iter()
        .for_each(|note| page.line(Tone::Plain, for_this_cluster(note)));
    if options.topology {
        tree::draw(&mut page, &here.node, |pci| {
            let rows = inventory.rows.iter().filter(|row| row.pci == Some(pci));
            let ordinals = listed(rows.filter_map(|row| row.ordinal));
            (!ordinals.is_empty()).then(|| format!("ordinal {ordinals}"))
        });
    }
    page.print()?;
    Ok(fine)
}

/// A note on whether the MPS daemon that CUDA would use answers. `None` if there is no sign of a daemon.
fn daemon(env: &Environment) -> Option<String> {
    let directory = mps::pipe_directory(env);
    let is_named = env.get("CUDA_MPS_PIPE_DIRECTORY").is_some();
    if !is_named && !std::path::Path::new(directory).join("control").exists() {
        return None;
    }
    match mps::ask(directory) {
        Ok(()) => Some(format!("it reaches the MPS daemon in {directory}")),
        Err(_) => is_named
            .then(|| format!("no MPS daemon answers in {directory}, so it runs without MPS")),
    }
}

fn cells(row: &Row) -> (Tone, Vec<String>) {
    let mark = match row.state {
        State::Visible => String::new(),
        State::Hidden => "allocated but hidden".to_owned(),
        State::Missing => format!("named but missing: {}", cell(row.named.as_ref())),
        State::Unallocated => "visible but not allocated".to_owned(),
    };
    let tone = if mark.is_empty() {
        Tone::Plain
    } else {
        Tone::Bad
    };
    let uuid = cell(row.uuid.as_ref());
    let nic = cell(row.nic.as_ref());
    (
        tone,
        vec![
            cell(row.ordinal),
            cell(row.gres_index),
            cell(row.minor),
            cell(row.pci),
            uuid,
            cell(row.numa),
            nic,
            mark,
        ],
    )
}
