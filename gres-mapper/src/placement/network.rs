//! The NIC nearest a task's GPU.

use std::ptr;

use super::distance;
use crate::model::node::AllocatedGpu;
use crate::{Change, Environment, Gpu, List, Locality, Node, Port};

const IN_DOUBT: &str = "nic set nothing, since the only ports that it could name may not reach other nodes, \
    like those that manage a B200's NVSwitches; name the right ones in UCX_NET_DEVICES, or drop the option nic";
const NO_PORT: &str = "nic found no active port of an InfiniBand, RoCE or Slingshot NIC, and set nothing; \
     bring one up, or drop the option nic";
const SUBNETS: &str = "nic set nothing, since the NICs are on different InfiniBand subnets, which UCX cannot join; \
     name those of one subnet in UCX_NET_DEVICES, or drop the option nic";
const UCX: &str = "UCX_NET_DEVICES";
/// MVAPICH2's name for the setting, and MVAPICH 3's.
const MVAPICH: [&str; 2] = ["MV2_IBA_HCA", "MVP_IBA_HCA"];
const LIBFABRIC: &str = "FI_CXI_DEVICE_NAME";
/// Beside InfiniBand, slower Ethernet than this is for management or storage.
const FAST_ETHERNET: u32 = 100;

/// Boards with these GPUs manage their NVSwitches through InfiniBand ports of this rate. Only root can read the
/// attribute that identifies such a port.
const WITH_SWITCH_PORTS: [&str; 3] = [" B100", " B200", " B300"];
const SWITCH_PORT_RATE: u32 = 100;

/// Why no port is named.
pub(crate) fn no_port(node: &Node) -> &'static str {
    if spans_subnets(node) {
        SUBNETS
    } else if node
        .ports
        .iter()
        .any(|port| port.active && may_be_internal(node, port))
    {
        IN_DOUBT
    } else {
        NO_PORT
    }
}

/// Whether the ports are on different subnets. Tasks with one port each could then not reach each other.
fn spans_subnets(node: &Node) -> bool {
    let ports = compute_fabric(node);
    let mut subnets = ports.iter().filter_map(|port| port.subnet.as_ref());
    subnets
        .next()
        .is_some_and(|first| subnets.any(|other| other != first))
}

/// Whether a port may lead only to the node's own NVSwitches. That includes a slow port on a node with a faster fabric.
fn may_be_internal(node: &Node, port: &Port) -> bool {
    let has_switch_ports = |gpu: &Gpu| {
        WITH_SWITCH_PORTS
            .iter()
            .any(|model| gpu.model.contains(model))
    };
    let is_faster_fabric = |other: &Port| other.foreign_transport && other.rate > port.rate;
    port.infiniband
        && port.rate <= SWITCH_PORT_RATE
        && (node.gpus.iter().any(has_switch_ports) || node.ports.iter().any(is_faster_fabric))
}

/// The active ports of the compute fabric that are nearest a device.
pub fn nearest_ports<'a>(node: &'a Node, device: &Locality) -> Vec<&'a Port> {
    let mut ports = compute_fabric(node);
    let distance = |port: &Port| distance::between(node, device, &port.locality);
    let least = ports.iter().map(|port| distance(port)).min();
    ports.retain(|port| Some(distance(port)) == least);
    ports
}

/// The ports for MPI traffic: Slingshot if it is up, or else the fastest ports that UCX can drive. InfiniBand wins a
/// tie.
fn compute_fabric(node: &Node) -> Vec<&Port> {
    let slingshot: Vec<&Port> = node
        .ports
        .iter()
        .filter(|port| port.slingshot && port.active)
        .collect();
    if !slingshot.is_empty() {
        return slingshot;
    }
    let drivable = || node.ports.iter().filter(|port| !port.foreign_transport);
    // A port that may be internal does not count against Ethernet.
    let infiniband = drivable()
        .filter(|port| port.infiniband)
        .map(|port| {
            if may_be_internal(node, port) {
                0
            } else {
                port.rate
            }
        })
        .max();
    let computes = |port: &&Port| {
        if port.infiniband {
            return !may_be_internal(node, port);
        }
        infiniband.is_none_or(|rate| port.rate > rate && port.rate >= FAST_ETHERNET)
    };
    let mut ports: Vec<&Port> = drivable()
        .filter(|port| port.active)
        .filter(computes)
        .collect();
    let rank = |port: &Port| (port.rate, port.infiniband);
    let best = ports.iter().map(|port| rank(port)).max();
    ports.retain(|port| Some(rank(port)) == best);
    ports
}

/// The port for one GPU. GPUs with the same nearest ports divide them by their place on the node, not in the step, so
/// that different jobs use different ports. Tasks on one GPU take its ports in `turn`. `nearest` has the nearest ports
/// of each of the node's GPUs.
fn port_of<'a>(
    node: &'a Node,
    nearest: &[Vec<&Port>],
    allocated: &AllocatedGpu,
    turn: usize,
) -> Option<&'a Port> {
    let Some(gpu) = allocated.gpu else {
        let near = nearest_ports(node, &Locality::default());
        return assigned_port(&near, allocated.index.0 as usize, node.gres.len(), 0);
    };
    let near = nearest_ports(node, &gpu.locality);
    let mut rivals = 0;
    let mut place = 0;
    let is_same = |ports: &[&Port]| {
        ports
            .iter()
            .copied()
            .map(ptr::from_ref)
            .eq(near.iter().copied().map(ptr::from_ref))
    };
    for (other, ports) in node.gpus.iter().zip(nearest) {
        if other.vendor == gpu.vendor && is_same(ports) {
            rivals += 1;
            place += usize::from((other.pci, other.minor) < (gpu.pci, gpu.minor));
        }
    }
    assigned_port(&near, place, rivals, turn)
}

/// The port for the GPU at `place` among `rivals` GPUs. Different NICs are assigned first, because the ports of one NIC
/// share its PCI link.
fn assigned_port<'a>(
    ports: &[&'a Port],
    place: usize,
    rivals: usize,
    turn: usize,
) -> Option<&'a Port> {
    let cards = by_nic(ports);
    let own: Vec<_> = cards
        .iter()
        .skip(place.checked_rem(cards.len())?)
        .step_by(rivals)
        .collect();
    let card = own[turn % own.len()];
    Some(card[(place / cards.len() + turn / own.len()) % card.len()])
}

/// Groups the ports by NIC. A virtual function is kept only if its NIC has no physical port in the list.
fn by_nic<'a>(ports: &[&'a Port]) -> Vec<Vec<&'a Port>> {
    let is_same =
        |a: &Port, b: &Port| a.card == b.card || (a.adapter.is_some() && a.adapter == b.adapter);
    let mut cards: Vec<Vec<&Port>> = Vec::new();
    for &port in ports {
        match cards.iter_mut().find(|card| is_same(card[0], port)) {
            Some(card) => card.push(port),
            None => cards.push(vec![port]),
        }
    }
    for card in &mut cards {
        if card.iter().any(|port| !port.virtual_function) {
            card.retain(|port| !port.virtual_function);
        }
    }
    cards
}

/// Points the MPI libraries at a port near each of `gpus`, unless the user has. `None` if there is no port.
pub(crate) fn variables(
    node: &Node,
    gpus: &[AllocatedGpu],
    turn: usize,
    env: &Environment,
) -> Option<Vec<Change>> {
    if spans_subnets(node) {
        return None;
    }
    let nearest: Vec<_> = node
        .gpus
        .iter()
        .map(|gpu| nearest_ports(node, &gpu.locality))
        .collect();
    let mut ports: Vec<&Port> = gpus
        .iter()
        .map(|gpu| port_of(node, &nearest, gpu, turn))
        .collect::<Option<_>>()?;
    ports.sort_by_key(|port| (&port.card, port.number));
    ports.dedup();
    // UCX takes `mlx5_0:1,mlx5_1:1`, and MVAPICH `mlx5_0:mlx5_1`.
    let listed: List<_> = ports.iter().collect();
    let mut cards: Vec<&str> = ports.iter().map(|port| port.card.as_str()).collect();
    cards.dedup();
    let mut changes = vec![Change::set("GPU_REMAP_NIC", &listed)];
    if ports.iter().any(|port| port.slingshot) {
        if env.get(LIBFABRIC).is_none() {
            changes.push(Change::set(LIBFABRIC, listed));
        }
        return Some(changes);
    }
    if env.get(UCX).is_none() {
        changes.push(Change::set(UCX, listed));
    }
    if MVAPICH.iter().all(|name| env.get(name).is_none()) {
        changes.extend(MVAPICH.map(|name| Change::set(name, cards.join(":"))));
    }
    Some(changes)
}
