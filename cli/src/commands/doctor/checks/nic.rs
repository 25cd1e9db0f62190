//! Whether the NICs that the job names exist, are up, and have an IP address if one is needed.

use gres_mapper::Port;
use gres_mapper::text::printable;

use super::{Check, Finding, OwnStep, Remedy, Symptom, symptom};
use crate::output::{listed, quoted};

const NAME: &str = "network-card";
const NO_MULTICAST: &str = "export MV2_USE_MCAST=0 MV2_USE_RDMA_CM_MCAST=0";
/// MVAPICH turns multicast on from this many nodes.
const MULTICAST_NODES: usize = 8;

const PORT_IN_USE: &str = "another process on the node has the port, as when two runs use one MASTER_PORT, or each task starts a launcher";
const OWN_PORT: Remedy = |via| {
    format!(
        "{}  # gives each step its own; do not set MASTER_PORT in the job's scripts",
        via.srun("torch")
    )
};

pub const CHECK: Check = Check {
    name: NAME,
    run,
    symptoms: &[
        Symptom {
            text: "does not have an IP address",
            cause: "the NIC in MV2_IBA_HCA has no IPv4 address, which MVAPICH's multicast needs",
            remedy: |_| {
                "export MV2_USE_MCAST=0 MV2_USE_RDMA_CM_MCAST=0  # or name a NIC that has an address".into()
            },
        },
        symptom("EADDRINUSE", PORT_IN_USE, OWN_PORT),
        symptom("errno: 98 - Address already in use", PORT_IN_USE, OWN_PORT),
    ],
};

fn run(step: &OwnStep) -> Vec<Finding> {
    let all_ports = step.probe.ports();
    let mut findings = Vec::new();
    let interfaces: Vec<_> = nix::ifaddrs::getifaddrs().into_iter().flatten().collect();
    for (variable, separator) in [
        ("MV2_IBA_HCA", ':'),
        ("MVP_IBA_HCA", ':'),
        ("UCX_NET_DEVICES", ','),
        ("NCCL_IB_HCA", ','),
        ("FI_CXI_DEVICE_NAME", ','),
    ] {
        let mut ports = all_ports.clone();
        ports.retain(|port| port.slingshot == (variable == "FI_CXI_DEVICE_NAME"));
        // A list that begins with ^ names the NICs to leave out.
        let Some(list) = step
            .variable(variable)
            .filter(|list| *list != "all" && !list.starts_with('^'))
        else {
            continue;
        };
        let by_prefix = variable == "NCCL_IB_HCA" && !list.starts_with('=');
        for entry in list
            .trim_start_matches('=')
            .split(separator)
            .filter(|entry| !entry.is_empty())
            .take(64)
        {
            let mut parts = entry.split(':');
            let card = parts.next().unwrap_or("");
            let number = parts.next().and_then(|number| number.parse().ok());
            let fits =
                |port: &&Port| port.card == card || (by_prefix && port.card.starts_with(card));
            let named: Vec<&Port> = ports
                .iter()
                .filter(fits)
                .filter(|port| number.is_none_or(|own: u32| own == port.number))
                .collect();
            let interface = interfaces
                .iter()
                .find(|one| variable == "UCX_NET_DEVICES" && one.interface_name == entry);
            let is_up = interface
                .is_some_and(|one| one.flags.contains(nix::net::if_::InterfaceFlags::IFF_UP));
            if !is_up && !named.iter().any(|port| port.active) {
                let fault = if named.is_empty() && interface.is_none() {
                    "this node does not have"
                } else {
                    "is down"
                };
                let evidence = format!("{variable} names {}, which {fault}", printable(entry));
                findings.push(Finding::new(NAME, evidence, replacement(variable, &ports)));
            } else if variable == "MV2_IBA_HCA" {
                let has_address = |card: &str| {
                    let own = step.probe.interfaces(card);
                    let mut addressed = interfaces
                        .iter()
                        .filter(|one| one.address.is_some_and(|at| at.as_sockaddr_in().is_some()));
                    addressed.any(|one| own.contains(&one.interface_name))
                };
                let other = ports
                    .iter()
                    .find(|port| port.active && has_address(&port.card));
                if !has_address(card) {
                    findings.extend(needs_address(step, card, other));
                }
            }
        }
    }
    findings
}

fn replacement(variable: &str, ports: &[Port]) -> String {
    let active: Vec<&Port> = ports.iter().filter(|port| port.active).collect();
    let hint = active.first().map(|_| {
        format!(
            "  # lets the library choose among {}",
            quoted(listed(&active))
        )
    });
    format!("unset {variable}{}", hint.unwrap_or_default())
}

fn needs_address(step: &OwnStep, card: &str, addressed: Option<&Port>) -> Option<Finding> {
    let is_off = |name: &str| step.number(name) == Some(0);
    let enough_nodes = step.nodes()
        >= step
            .number("MV2_MCAST_NUM_NODES_THRESHOLD")
            .unwrap_or(MULTICAST_NODES);
    let (reason, remedy) = if step.number("MV2_USE_RDMA_CM") == Some(1) {
        (
            "with MV2_USE_RDMA_CM=1".to_owned(),
            format!("{NO_MULTICAST} MV2_USE_RDMA_CM=0"),
        )
    } else if enough_nodes && !is_off("MV2_USE_MCAST") && !is_off("MV2_USE_RDMA_CM_MCAST") {
        (
            format!("for multicast on {} nodes", step.nodes()),
            NO_MULTICAST.to_owned(),
        )
    } else {
        return None;
    };
    let other = addressed
        .map(|port| format!("  # or: export MV2_IBA_HCA={}", quoted(&port.card)))
        .unwrap_or_default();
    let evidence =
        format!("MV2_IBA_HCA names {card}, which has no IPv4 address; MVAPICH needs one {reason}");
    Some(Finding::new(NAME, evidence, remedy + &other))
}
