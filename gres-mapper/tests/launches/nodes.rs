//! The nodes that the launches run on.

use crate::fixtures::uniform;
use gres_mapper::{DeviceFile, DeviceMinor, Domain, Gres, Node, Port, Vendor, examples};

/// As the lab's: GPUs 0-3 are beside CPU 1 and GPUs 4-7 beside CPU 0, with a card for each two.
pub fn crossed() -> Node {
    let mut node = uniform(8);
    let cpu = |id: u32| [id].into_iter().collect();
    node.domains = vec![
        Domain::new(0, cpu(0), vec![10, 20]),
        Domain::new(1, cpu(1), vec![20, 10]),
    ];
    for (at, gpu) in node.gpus.iter_mut().enumerate() {
        let numa = u32::from(at < 4);
        gpu.uuid = Some(format!("GPU-{at}"));
        gpu.locality.numa = Some(numa);
        gpu.locality.cpus = cpu(numa);
        gpu.locality.bridges = vec![format!("pci0000:{}0", at / 2)];
    }
    for at in 0..4 {
        let mut port = Port::new(&format!("mlx5_{at}"), 1, 200);
        port.locality = node.gpus[2 * at].locality.clone();
        node.ports.push(port);
    }
    node
}

pub fn unconstrained() -> Node {
    let mut node = crossed();
    node.constrained = false;
    node
}

/// Two GPUs of three instances each.
pub fn mig() -> Node {
    let mut node = uniform(2);
    let instance = |number: u32| {
        let mut gres = Gres::new(vec![
            DeviceFile::Nvidia(DeviceMinor(number / 3)),
            DeviceFile::Capability(DeviceMinor(number)),
        ]);
        gres.uuid = Some(format!("MIG-{number}"));
        gres
    };
    node.gres = (0..6).map(instance).collect();
    node
}

/// Six cards of two tiles each.
pub fn intel() -> Node {
    let node = examples::node("aurora").unwrap();
    assert_eq!(node.gpus[0].vendor, Vendor::Intel);
    node
}

/// An example node with two threads in each core, numbered apart.
pub fn with_threads(name: &str) -> Node {
    let mut node = examples::node(name).unwrap();
    let cores: u32 = node.domains.iter().map(|domain| domain.cpus.len()).sum();
    let threads = |core: u32| [core, core + cores];
    node.cores = (0..cores)
        .map(|core| threads(core).into_iter().collect())
        .collect();
    for domain in &mut node.domains {
        domain.cpus = domain.cpus.iter().flat_map(threads).collect();
    }
    node
}
