//! Built-in nodes: the one that the defect was reported on, and published ones.
//!
//! `reversed8`, `dgx-a100`, `dgx-h100`, `perlmutter`, `lumi-g`, `aurora` and `gh200`.

use crate::{CpuSet, DeviceMinor, Domain, Gpu, Node, PciAddress, Port, Vendor};

struct Example {
    name: &'static str,
    vendor: Vendor,
    /// The PCI bus and the NUMA domain of each GPU, in the runtime's order.
    buses: &'static [u8],
    numa: &'static [u32],
    /// The GPUs' device minors, if they are not 0, 1, 2 and so on.
    minors: &'static [u32],
    domains: u32,
    sockets: u32,
    cores: u32,
    /// The number of NICs. They are spread evenly over the GPUs.
    cards: usize,
    slingshot: bool,
    /// In Gb/s.
    rate: u32,
}

const DGX: Example = Example {
    name: "dgx-a100",
    vendor: Vendor::Nvidia,
    buses: &[0x07, 0x0f, 0x47, 0x4e, 0x87, 0x90, 0xb7, 0xbd],
    numa: &[3, 3, 1, 1, 7, 7, 5, 5],
    minors: &[],
    domains: 8,
    sockets: 2,
    cores: 128,
    cards: 8,
    slingshot: false,
    rate: 200,
};
const HALVES: Example = Example {
    numa: &[0, 0, 0, 0, 1, 1, 1, 1],
    domains: 2,
    ..DGX
};
const LUMI_BUSES: &[u8] = &[0xc1, 0xc6, 0xc9, 0xce, 0xd1, 0xd6, 0xd9, 0xde];
const ONE_SOCKET: Example = Example {
    domains: 4,
    sockets: 1,
    cores: 64,
    cards: 4,
    slingshot: true,
    ..DGX
};

const EXAMPLES: [Example; 7] = [
    Example {
        name: "reversed8",
        minors: &[3, 2, 1, 0, 7, 6, 5, 4],
        cores: 48,
        cards: 4,
        ..HALVES
    },
    DGX,
    Example {
        name: "dgx-h100",
        cores: 112,
        rate: 400,
        ..HALVES
    },
    Example {
        name: "perlmutter",
        numa: &[3, 2, 1, 0],
        ..ONE_SOCKET
    },
    Example {
        name: "lumi-g",
        vendor: Vendor::Amd,
        buses: LUMI_BUSES,
        numa: &[3, 3, 1, 1, 0, 0, 2, 2],
        ..ONE_SOCKET
    },
    Example {
        name: "aurora",
        vendor: Vendor::Intel,
        numa: &[0, 0, 0, 1, 1, 1],
        cores: 104,
        slingshot: true,
        ..HALVES
    },
    Example {
        name: "gh200",
        numa: &[0, 1, 2, 3],
        domains: 4,
        sockets: 4,
        cores: 288,
        ..ONE_SOCKET
    },
];

/// The names that [`node`] knows.
pub fn names() -> impl Iterator<Item = &'static str> {
    EXAMPLES.iter().map(|example| example.name)
}

/// The node of that name.
pub fn node(name: &str) -> Option<Node> {
    let example = EXAMPLES.iter().find(|example| example.name == name)?;
    let &Example {
        vendor,
        domains,
        sockets,
        cores,
        ..
    } = example;
    let part = |at: u32, of: u32| (at * cores / of..(at + 1) * cores / of).collect::<CpuSet>();
    let socket = |domain: u32| domain * sockets / domains;
    let gpu = |(at, (&bus, &numa)): (usize, (&u8, &u32))| {
        let counted = at as u32 + if vendor == Vendor::Nvidia { 0 } else { 128 };
        let minor = DeviceMinor(example.minors.get(at).copied().unwrap_or(counted));
        let mut gpu = Gpu::new(vendor, minor, PciAddress::new(0, u16::from(bus) << 8));
        gpu.tiles = if vendor == Vendor::Intel { 2 } else { 1 };
        gpu.uuid = (vendor == Vendor::Nvidia).then(|| format!("GPU-example{at}"));
        gpu.locality.numa = Some(numa);
        gpu.locality.cpus = part(numa, domains);
        gpu
    };
    let mut node = Node::with_gpus(
        example
            .buses
            .iter()
            .zip(example.numa)
            .enumerate()
            .map(gpu)
            .collect(),
    );
    for (gres, numa) in node.gres.iter_mut().zip(example.numa) {
        gres.cpus = part(socket(*numa), sockets);
    }
    let far = |from: u32, to: u32| match socket(from) == socket(to) {
        true if from == to => 10,
        true => 12,
        false => 32,
    };
    let domain = |id: u32| {
        Domain::new(
            id,
            part(id, domains),
            (0..domains).map(|to| far(id, to)).collect(),
        )
    };
    node.domains = (0..domains).map(domain).collect();
    node.ports = (0..example.cards)
        .map(|at| card(example, at, &node.gpus))
        .collect();
    Some(node)
}

fn card(example: &Example, at: usize, gpus: &[Gpu]) -> Port {
    let mut port = if example.slingshot {
        Port::slingshot(&format!("cxi{at}"), example.rate)
    } else {
        Port::new(&format!("mlx5_{at}"), 1, example.rate)
    };
    port.locality = gpus[at * gpus.len() / example.cards].locality.clone();
    port
}
