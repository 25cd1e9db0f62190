//! The node that this command runs on.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use clap::{Args, ValueHint};
use gres_mapper::{Error, Gpu, Node, SlurmVersion};
use node_probe::{Probe, SlurmFiles};

pub const NO_GPU: &str = "no GPU found: no NVIDIA, AMD or Intel driver reports one on this machine";

/// Where Slurm's files are, and which node of them this is.
#[derive(Args, Default)]
pub struct Files {
    /// Read this in place of the gres.conf beside slurm.conf, which SLURM_CONF may name
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub gres_conf: Option<PathBuf>,
    /// This node's name in slurm.conf [default: SLURMD_NODENAME, or the host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// The short host name, unless Slurm says which node this is.
pub fn node_name() -> String {
    variable("SLURMD_NODENAME").unwrap_or_else(|| {
        let host = nix::unistd::gethostname().unwrap_or_default();
        host.to_string_lossy()
            .split('.')
            .next()
            .unwrap_or("")
            .to_owned()
    })
}

pub fn slurm_conf(probe: &Probe) -> Result<String, Error> {
    let named = variable("SLURM_CONF").and_then(|path| std::path::absolute(path).ok());
    probe.slurm_conf(named.as_deref().and_then(|path| path.to_str()))
}

/// What Slurm's files say of this node, which has these GPUs.
pub fn slurm_files(probe: &Probe, options: &Files, gpus: &[Gpu]) -> Result<SlurmFiles, Error> {
    let absolute = |path| {
        std::path::absolute(path)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let gres_conf = options.gres_conf.as_ref().map(absolute);
    let name = options.node_name.clone().unwrap_or_else(node_name);
    probe.slurm_files(&slurm_conf(probe)?, gres_conf.as_deref(), &name, gpus)
}

/// A node without Slurm. Its indices count the GPUs of one vendor, an integrated Intel one last.
pub fn workstation(probe: &Probe, gpus: Vec<Gpu>) -> Node {
    let mut node = Node::with_gpus(gpus);
    let open = probe.open_files(&node);
    let vendor = node
        .gpus
        .iter()
        .filter(|gpu| open.contains(&gpu.file()))
        .map(|gpu| gpu.vendor)
        .min();
    let mut vendors = node.gpus.iter().map(|gpu| gpu.vendor);
    node.gres
        .retain(|_| vendors.next() == vendor || vendor.is_none());
    node.selectors.clear();
    node
}

pub fn add_topology_and_ports(probe: &Probe, node: &mut Node) {
    probe.add_topology(node);
    node.ports = probe.ports();
}

/// Asks the installed Slurm, which contacts no daemon for this.
pub fn slurm_version() -> Option<SlurmVersion> {
    ["srun", "sinfo", "slurmd", "/usr/sbin/slurmd"]
        .into_iter()
        .find_map(|program| {
            let answer = Command::new(program)
                .arg("-V")
                .stdin(Stdio::null())
                .output()
                .ok()?;
            String::from_utf8_lossy(&answer.stdout)
                .split_whitespace()
                .find_map(|word| word.parse().ok())
        })
}
