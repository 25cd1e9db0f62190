//! The GPUs that this process has, compared with those that it should have.

use gres_mapper::inference::{ExpectedGpu, NodeView, Process, are_distributed};
use gres_mapper::placement::nearest_ports;
use gres_mapper::runtime::Device;
use gres_mapper::text::printable;
use gres_mapper::{Advice, DeviceMinor, Error, GresIndex, Interface, Node, PciAddress};
use serde::Serialize;

use crate::rendezvous;

pub const LATE_PEERS: &str = "a script has narrowed the GPUs, and some of the node's tasks did not report in time; \
    this assumes that those tasks use the other GPUs";
pub const COUNT_FOR_HIP: &str = r#"export HIP_VISIBLE_DEVICES=$(seq -s, 0 "$(echo "$ROCR_VISIBLE_DEVICES" | tr -cd , | wc -c)")  # inside the step"#;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Visible,
    /// Allocated to the task, but its runtime does not list it.
    Hidden,
    /// Named in a variable, but there is no such device.
    Missing,
    /// Listed by the runtime, but not the task's.
    Unallocated,
}

#[derive(Default, Serialize)]
pub struct Row {
    pub state: State,
    /// The N of `cuda:N`.
    pub ordinal: Option<usize>,
    pub gres_index: Option<GresIndex>,
    pub minor: Option<DeviceMinor>,
    pub pci: Option<PciAddress>,
    pub uuid: Option<String>,
    pub numa: Option<u32>,
    pub nic: Option<String>,
    /// For a missing GPU, what names it.
    pub named: Option<String>,
}

impl Row {
    fn new(node: &Node, device: Device, gres_index: Option<GresIndex>) -> Self {
        let gpu = device.gpu;
        Self {
            gres_index,
            minor: gpu.map(|gpu| gpu.minor),
            pci: gpu.map(|gpu| gpu.pci),
            uuid: device
                .instance
                .map(str::to_owned)
                .or(gpu.and_then(|gpu| gpu.uuid.clone())),
            numa: gpu.and_then(|gpu| gpu.locality.numa),
            nic: gpu.and_then(|gpu| {
                nearest_ports(node, &gpu.locality)
                    .first()
                    .map(ToString::to_string)
            }),
            ..Self::default()
        }
    }
}

pub struct Inventory {
    pub rows: Vec<Row>,
    /// Why the plugin does not start the task.
    pub doubt: Option<Error>,
    /// False where CUDA may number the GPUs otherwise than the rows do.
    pub in_order: bool,
    /// Whether the node's tasks have divided the GPUs among themselves. A GPU that one task lacks is then no fault.
    pub is_distributed: bool,
    /// Whether `is_distributed` rests on only some of the node's tasks, because the others were late.
    pub lacks_peers: bool,
    /// What to do if a row is not `Visible`.
    pub remedy: Advice,
}

impl Inventory {
    pub fn new(process: &Process, here: &NodeView) -> Self {
        let node = &here.node;
        let view = here.effective_view(&process.env);
        let expected = process.expected(here);
        let doubt = expected.as_ref().err().cloned();
        let expected = expected.unwrap_or_default();
        let is_judged = expected
            .as_ref()
            .is_some_and(|expected| expected.iter().all(|one| is_known(&one.device)));
        let expected = expected.unwrap_or_default();

        let mut rows = Vec::new();
        for (ordinal, &device) in view.devices.iter().enumerate() {
            let held = expected.iter().find(|one| one.device == device);
            let index = match held {
                Some(held) => held.index,
                None if process.slurm.is_some() && here.has_slurm_files => device.index(node),
                None => None,
            };
            let state = if is_judged && held.is_none() {
                State::Unallocated
            } else {
                State::Visible
            };
            rows.push(Row {
                state,
                ordinal: Some(ordinal),
                ..Row::new(node, device, index)
            });
        }
        let mut unseen: Vec<&ExpectedGpu> = expected
            .iter()
            .filter(|one| is_known(&one.device) && !view.devices.contains(&one.device))
            .collect();
        let sees_a_part = !unseen.is_empty() && rows.iter().all(|row| row.state == State::Visible);
        let peers = if sees_a_part {
            gpus_of_peers(process, &expected, &view.devices)
        } else {
            Vec::new()
        };
        let tasks = process.local_size();
        // Only a script's own choice can be right without all its peers. Slurm's defect also hides GPUs.
        let can_judge = peers.len() == tasks || !process.changed_selectors(here).is_empty();
        let is_distributed =
            !peers.is_empty() && can_judge && are_distributed(&peers, tasks, expected.len());
        if is_distributed {
            unseen.clear();
        }
        for one in unseen {
            rows.push(Row {
                state: State::Hidden,
                ..Row::new(node, one.device, one.index)
            });
        }
        for (selector, entry) in &view.missing {
            let named = Some(format!("'{}' in {}", printable(entry), selector.name()));
            rows.push(Row {
                state: State::Missing,
                named,
                ..Row::default()
            });
        }
        Self {
            rows,
            doubt,
            in_order: view.in_order,
            is_distributed,
            lacks_peers: is_distributed && peers.len() < tasks,
            remedy: Advice::new(|interface| remedy(process, here, &expected, interface)),
        }
    }

    pub fn with(&self, state: State) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| row.state == state)
    }
}

/// For a step that has asked for no GPU, on a node that has some.
pub fn no_gpu_was_asked(process: &Process, here: &NodeView) -> Option<String> {
    let count = here.node.gres.len();
    // The shell of salloc is in a job, but in none of its steps.
    let is_without = process.env.get("SLURMD_NODENAME").is_some()
        && process.slurm.is_some()
        && process.gpu_count() == 0
        && count > 0;
    is_without.then(|| format!("the step asked for no GPU, though this node has {count}; ask with --gpus-per-node=N on srun or sbatch"))
}

fn is_known(device: &Device) -> bool {
    device.gpu.is_some() || device.instance.is_some()
}

/// Which of the GPUs `expected` each of the node's tasks sees. A task that is late, or sees all its GPUs, is not listed.
fn gpus_of_peers(process: &Process, expected: &[ExpectedGpu], seen: &[Device]) -> Vec<Vec<usize>> {
    if process.local_size() < 2 {
        return Vec::new();
    }
    let own: Vec<usize> = (0..expected.len())
        .filter(|at| seen.contains(&expected[*at].device))
        .collect();
    let topic: Vec<_> = expected
        .iter()
        .map(|one| (one.index, one.device.gpu.map(|gpu| gpu.minor)))
        .collect();
    rendezvous::meet(process, topic, own, |all| all)
}

fn remedy(
    process: &Process,
    here: &NodeView,
    expected: &[ExpectedGpu],
    interface: Interface,
) -> String {
    let repair = interface.srun("");
    let changed = process.changed_selectors(here);
    if let Some(order) = here.invalid_device_order(&process.env) {
        format!(
            "export CUDA_DEVICE_ORDER=PCI_BUS_ID  # or unset it: CUDA does not start with the value '{}'",
            printable(order)
        )
    } else if process.slurm.is_none() {
        "name only GPUs that 'gpu-remap show' lists".to_owned()
    } else if expected.iter().any(|one| one.is_misnumbered) {
        "ask an administrator to run 'gpu-remap check' on this node, where Slurm's numbers select other GPUs than it allocates".to_owned()
    } else if process.has_copy_of_rocr(here) {
        format!("{COUNT_FOR_HIP}, in place of the copy of ROCR_VISIBLE_DEVICES")
    } else if let Some(selector) = process.copy_of_indices(here) {
        format!(
            "do not copy SLURM_STEP_GPUS or SLURM_JOB_GPUS into {}: those count the node's GPUs, \
             and it counts only the job's. Use: {repair}",
            selector.name()
        )
    } else if let Some(name) = removed_selector(process, here) {
        format!("do not unset {name} in the job's scripts or modules")
    } else if changed.is_empty() {
        repair
    } else {
        let names: Vec<&str> = changed.iter().map(|selector| selector.name()).collect();
        let remedy = format!(
            "do not set {} in the job's scripts or modules",
            names.join(" or ")
        );
        if process.record.is_some() {
            remedy
        } else {
            format!("{remedy}, and use: {repair}")
        }
    }
}

/// The vendor's variable, if Slurm or a mapping has set it and a script has removed it.
fn removed_selector(process: &Process, here: &NodeView) -> Option<&'static str> {
    let selector = here.vendor()?.selector();
    // Slurm's defect can also leave the variable unset, but then SLURM_STEP_GPUS is missing too.
    let was_set = process.record.is_some()
        || (process.gpu_count() > 0 && process.env.get("SLURM_STEP_GPUS").is_some());
    (was_set
        && here.node.selectors.contains(&selector)
        && process.env.get(selector.name()).is_none())
    .then_some(selector.name())
}
