//! One table for a node's tasks, with each problem once below it.

use gres_mapper::inference::{NodeView, Process};
use gres_mapper::placement::Nearness;
use gres_mapper::text::shortened;
use gres_mapper::{Advice, Gpu, Node, PciAddress};
use serde::{Deserialize, Serialize};

use super::tree;
use crate::inventory::{Inventory, Row};
use crate::machine;
use crate::output::remedy::for_this_cluster;
use crate::output::{self, Page, Tone, cell, counted, folded, listed};

/// Each has its widest cell, so that a row fits a terminal.
const COLUMNS: [(&str, usize); 7] = [
    ("TASK", 7),
    ("GPU", 15),
    ("PCI", 17),
    ("ALSO SEES", 19),
    ("CPUS", 27),
    ("NEAR", 4),
    ("NIC", 19),
];

/// One task's row and notes.
#[derive(Serialize, Deserialize)]
pub struct Task {
    rank: u32,
    cells: [String; COLUMNS.len()],
    own: Vec<PciAddress>,
    notes: Vec<Advice>,
    /// Its GPUs in full, if they are wrong, and what its runtime says.
    detail: Page,
}

impl Task {
    pub fn new(
        process: &Process,
        here: &NodeView,
        inventory: &Inventory,
        own: &[&Gpu],
        nearness: Option<Nearness>,
        mut notes: Vec<Advice>,
        detail: Page,
    ) -> Self {
        let is_own = |row: &&Row| own.iter().any(|gpu| Some(gpu.minor) == row.minor);
        let (own_rows, others): (Vec<&Row>, Vec<&Row>) = inventory
            .rows
            .iter()
            .filter(|row| row.ordinal.is_some())
            .partition(is_own);
        let indices = |rows: &[&Row]| {
            let mut indices: Vec<String> = rows
                .iter()
                .map(|row| {
                    row.gres_index
                        .map_or("?".to_owned(), |index| index.to_string())
                })
                .collect();
            indices.dedup();
            cell((!indices.is_empty()).then(|| listed(indices)))
        };
        let mut addresses: Vec<PciAddress> = own.iter().map(|gpu| gpu.pci).collect();
        addresses.dedup();
        let named_card = ["UCX_NET_DEVICES", "FI_CXI_DEVICE_NAME"]
            .into_iter()
            .find_map(|name| process.env.get(name));
        notes.extend(nearness.as_ref().and_then(Nearness::note));
        if !others.is_empty() && !own_rows.is_empty() {
            let first = indices(&Vec::from_iter(inventory.rows.iter().take(1)));
            let is_placed = process
                .own_record()
                .is_some_and(|record| record.request.mode().places());
            let start = if is_placed {
                ""
            } else {
                "nothing has placed these tasks, so "
            };
            notes.push(format!("{start}the GPU column assumes that the program picks its device by local rank. Device 0 is GPU {first} in every task").into());
        }
        let rank = crate::process::rank(process);
        Self {
            rank,
            cells: [
                rank.to_string(),
                indices(&own_rows),
                cell((!addresses.is_empty()).then(|| listed(&addresses))),
                indices(&others),
                here.cpus.own.to_string(),
                cell(nearness.map(|nearness| if nearness.is_near() { "yes" } else { "no" })),
                cell(named_card.or(own_rows.first().and_then(|row| row.nic.as_deref()))),
            ],
            own: addresses,
            notes,
            detail,
        }
    }
}

/// With the tree of the `node`, if that is given.
pub fn page(mut tasks: Vec<Task>, node: Option<&Node>) -> Page {
    tasks.sort_by_key(|task| task.rank);
    let mut page = Page::new();
    page.line(
        Tone::Heading,
        &format!(
            "{} on {}",
            counted(tasks.len(), "task"),
            machine::node_name()
        ),
    );
    let mut rows = vec![(
        Tone::Heading,
        COLUMNS.map(|(heading, _)| heading.to_owned()).to_vec(),
    )];
    for task in &tasks {
        let cells = task
            .cells
            .iter()
            .zip(COLUMNS)
            .map(|(cell, (_, most))| shortened(cell, most));
        rows.push((Tone::Plain, cells.collect()));
    }
    page.table(&rows);

    let with_detail = tasks.iter().filter(|task| task.detail != Page::new());
    for (detail, ranks) in folded(with_detail.map(|task| (task.rank, &task.detail))) {
        page.paragraph(Tone::Heading, &format!("{}:", output::tasks(&ranks)));
        page.append(detail);
    }
    for (note, ranks) in folded(
        tasks
            .iter()
            .flat_map(|task| task.notes.iter().map(|note| (task.rank, note))),
    ) {
        page.paragraph(
            Tone::Plain,
            &format!("{}: {}", output::tasks(&ranks), for_this_cluster(note)),
        );
    }
    if let Some(node) = node {
        tree::draw(&mut page, node, |pci| {
            let ranks: Vec<u32> = tasks
                .iter()
                .filter(|task| task.own.contains(&pci))
                .map(|task| task.rank)
                .collect();
            (!ranks.is_empty()).then(|| output::tasks(&ranks))
        });
    }
    page
}
