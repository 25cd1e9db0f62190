//! The node as a tree of NUMA domains, GPUs and NICs.

use std::collections::BTreeMap;

use gres_mapper::{Locality, Node, PciAddress};

use crate::output::{Page, Tone};

pub fn draw(page: &mut Page, node: &Node, mark_of: impl Fn(PciAddress) -> Option<String>) {
    let mut leaves: Vec<(&Locality, Tone, String)> = Vec::new();
    for gpu in &node.gpus {
        let (tone, mark) = match mark_of(gpu.pci) {
            None => (Tone::Plain, String::new()),
            Some(mark) => (Tone::Good, format!(" <- {mark}")),
        };
        leaves.push((
            &gpu.locality,
            tone,
            format!("GPU {} {} {}{mark}", gpu.pci, gpu.file(), gpu.model),
        ));
    }
    for port in &node.ports {
        let link = if port.slingshot {
            "Slingshot"
        } else if port.infiniband {
            "InfiniBand"
        } else {
            "Ethernet"
        };
        let state = if port.active { "active" } else { "down" };
        leaves.push((
            &port.locality,
            Tone::Plain,
            format!("NIC {port} {link} {} Gb/s, {state}", port.rate),
        ));
    }
    // Devices behind one host bridge stand together.
    leaves.sort_by_key(|(locality, ..)| locality.bridges.first());

    let mut domains: BTreeMap<_, Vec<_>> = node
        .domains
        .iter()
        .map(|domain| (Some(domain.id), Vec::new()))
        .collect();
    leaves
        .iter()
        .for_each(|leaf| domains.entry(leaf.0.numa).or_default().push(leaf));
    for (numa, leaves) in domains {
        let own = node
            .domains
            .iter()
            .find(|domain| Some(domain.id) == numa)
            .map(|domain| &domain.cpus);
        let cpus = own
            .or(leaves.first().map(|leaf| &leaf.0.cpus))
            .filter(|cpus| !cpus.is_empty());
        let name = numa.map_or("unknown".to_owned(), |numa| numa.to_string());
        page.line(
            Tone::Heading,
            &format!(
                "NUMA {name}{}",
                cpus.map_or(String::new(), |cpus| format!(" (CPUs {cpus})"))
            ),
        );
        for (at, (_, tone, text)) in leaves.iter().enumerate() {
            page.line(
                *tone,
                &format!(
                    "{} {text}",
                    if at + 1 == leaves.len() {
                        "└─"
                    } else {
                        "├─"
                    }
                ),
            );
        }
    }
}
