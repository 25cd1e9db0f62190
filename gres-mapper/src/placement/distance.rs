//! Distances between CPUs and PCI devices.

use crate::{CpuSet, Locality, Node};

/// The firmware's conventional distances within a NUMA domain and between two.
const LOCAL: u32 = 10;
pub(super) const REMOTE: u32 = 20;
/// More bridges than any device has above it.
const DEEPEST: u32 = 16;

/// The place of a NUMA domain in the table of distances.
fn column(node: &Node, numa: Option<u32>) -> Option<usize> {
    let id = numa?;
    // The kernel lists them in order, but a caller need not.
    let found = node
        .domains
        .binary_search_by_key(&id, |domain| domain.id)
        .ok();
    found.or_else(|| node.domains.iter().position(|domain| domain.id == id))
}

fn between_domains(node: &Node, from: usize, to: usize) -> u32 {
    node.domains[from]
        .distances
        .get(to)
        .map_or(if from == to { LOCAL } else { REMOTE }, |far| {
            u32::from(*far)
        })
}

/// A row for each of `sets` with the mean NUMA distance from its CPUs to each device, in hundredths.
pub(crate) fn from_cpus<'a>(
    node: &Node,
    sets: impl IntoIterator<Item = &'a CpuSet>,
    devices: &[&Locality],
) -> Vec<u32> {
    let columns: Vec<_> = devices
        .iter()
        .map(|device| column(node, device.numa))
        .collect();
    let mut rows = Vec::new();
    for cpus in sets {
        let shares = node
            .domains
            .iter()
            .map(|domain| u64::from(cpus.overlap(&domain.cpus)));
        let shares: Vec<_> = shares.enumerate().filter(|(_, here)| *here > 0).collect();
        let size = u64::from(cpus.len());
        let in_domains = shares.iter().map(|(_, here)| here).sum();
        for (device, column) in devices.iter().zip(&columns) {
            let (counted, sum) = if let Some(to) = *column {
                (
                    in_domains,
                    shares
                        .iter()
                        .map(|&(from, here)| here * u64::from(between_domains(node, from, to)))
                        .sum(),
                )
            } else {
                let near = u64::from(cpus.overlap(&device.cpus));
                (near, near * u64::from(LOCAL))
            };
            let all = size.max(counted);
            rows.push(
                ((sum + (all - counted) * u64::from(REMOTE)) * 100)
                    .checked_div(all)
                    .unwrap_or(0) as u32,
            );
        }
    }
    rows
}

/// Ranks two PCI devices: nearer for each bridge that they share, and otherwise by NUMA distance.
pub(crate) fn between(node: &Node, a: &Locality, b: &Locality) -> u32 {
    let shared = a
        .bridges
        .iter()
        .zip(&b.bridges)
        .take_while(|(a, b)| a == b)
        .count() as u32;
    match (shared, column(node, a.numa).zip(column(node, b.numa))) {
        (1.., _) => DEEPEST.saturating_sub(shared),
        (0, Some((from, to))) => DEEPEST + between_domains(node, from, to),
        (0, None) if a.numa == b.numa => DEEPEST + LOCAL,
        (0, None) => DEEPEST + REMOTE,
    }
}

/// The CPUs of the domains of each socket. Firmware puts the domains of one socket nearer than those of two.
pub(crate) fn sockets(node: &Node) -> Vec<Vec<&CpuSet>> {
    let mut sockets: Vec<Vec<usize>> = Vec::new();
    for at in (0..node.domains.len()).filter(|at| !node.domains[*at].cpus.is_empty()) {
        match sockets
            .iter_mut()
            .find(|socket| between_domains(node, socket[0], at) < REMOTE)
        {
            Some(socket) => socket.push(at),
            None => sockets.push(vec![at]),
        }
    }
    let cpus = |socket: Vec<usize>| socket.iter().map(|at| &node.domains[*at].cpus).collect();
    sockets.into_iter().map(cpus).collect()
}
