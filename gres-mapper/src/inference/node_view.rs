//! What a process has gathered about its node.

use super::peers::PeerSummary;
use crate::runtime::{View, invalid_device_order};
use crate::{CpuSet, DeviceFile, Environment, FirstNode, MpsFacts, Node, Vendor};

/// The node, as this process sees it.
pub struct NodeView {
    /// The node, as Slurm's files describe it.
    pub node: Node,
    /// The device files that the process can open.
    pub open: Vec<DeviceFile>,
    /// One of Slurm's device files, if none of them exists. The process is then in a container without GPUs.
    pub absent: Option<DeviceFile>,
    /// False in a container that lacks Slurm's files. The node's GRES indices then mean nothing.
    pub has_slurm_files: bool,
    /// What the node's tasks have found out together, if they had to.
    pub peers: PeerSummary,
    /// The CPUs that are online, if tasks are bound to some or are to be.
    pub online: CpuSet,
    /// The limits on the process's CPUs. They are read only if a mapping needs them.
    pub cpus: CpuView,
}

/// What a process has gathered that does not depend on reading its node's GPUs.
#[derive(Default)]
pub struct HostFacts {
    /// Whose driver the node has; `None` if it has two.
    pub driver: Option<Vendor>,
    /// The node of its step's task 0, if that was asked for.
    pub first_node: Option<FirstNode>,
    /// The path of `apptainer.env`.
    pub env_file: Option<String>,
    /// What the process knows about MPS daemons.
    pub mps: MpsFacts,
    /// Whether its command tells `torchrun` to stay on one node.
    pub keeps_torchrun_local: bool,
}

/// The limits on a process's CPUs. A set that is not known is empty.
#[derive(Default)]
pub struct CpuView {
    /// Its affinity.
    pub own: CpuSet,
    /// The CPUs that its cgroup allows.
    pub cpuset: CpuSet,
    /// The affinity of the `mpirun` or `torchrun` that started it.
    pub launchers: CpuSet,
}

impl NodeView {
    /// The vendor whose runtime a program here would use.
    pub fn vendor(&self) -> Option<Vendor> {
        let node = &self.node;
        let managed = node
            .gres
            .iter()
            .filter_map(|gres| Some((!gres.is_among(&self.open), node.gpu_of(gres)?.vendor)));
        managed
            .min()
            .map(|(_, vendor)| vendor)
            .or(node.gpus.first().map(|gpu| gpu.vendor))
    }

    /// How many of Slurm's GPUs the process can open.
    pub fn open_count(&self) -> usize {
        let open = self
            .node
            .gres
            .iter()
            .filter(|gres| gres.is_among(&self.open));
        open.count()
    }

    /// The value of `CUDA_DEVICE_ORDER` in `env`, if it keeps CUDA from starting here.
    pub fn invalid_device_order<'a>(&self, env: &'a Environment) -> Option<&'a str> {
        invalid_device_order(self.vendor()?, env)
    }

    /// What a program with this environment really finds: its [`view`](Self::view), or nothing if CUDA does not start.
    pub fn effective_view<'a>(&'a self, env: &'a Environment) -> View<'a> {
        let mut view = self.view(env);
        if self.invalid_device_order(env).is_some() {
            view.devices.clear();
        }
        view
    }

    /// The devices that the node's runtime lists for a process with this environment.
    pub fn view<'a>(&'a self, env: &'a Environment) -> View<'a> {
        View::new(
            &self.node,
            self.vendor().unwrap_or(Vendor::Nvidia),
            &self.open,
            env,
        )
    }
}
