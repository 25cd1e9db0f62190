//! The GPUs that this process has, compared with those that it should have.

use gres_mapper::mapping::{AllocatedGpu, gpus_of};
use gres_mapper::placement::nearest_ports;
use gres_mapper::runtime::Device;
use gres_mapper::slurm::inference::{NodeView, Process};
use gres_mapper::{DeviceMinor, Error, GresIndex, Node, PciAddress, Request};
use serde::Serialize;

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
    /// Why it is not known which GPUs the process should have.
    pub doubt: Option<Error>,
    /// False where CUDA may number the GPUs otherwise than the rows do.
    pub in_order: bool,
}

impl Inventory {
    pub fn new(process: &Process, here: &NodeView) -> Self {
        let node = &here.node;
        let view = here.view(&process.env);
        let due = process
            .slurm
            .as_ref()
            .map(|_| due(process, here))
            .transpose();
        let doubt = due.as_ref().err().cloned();
        let due = due.unwrap_or_default();
        let mut rows = Vec::new();
        for (ordinal, &device) in view.devices.iter().enumerate() {
            let held = due
                .iter()
                .flatten()
                .find(|(_, one)| *one == device)
                .map(|(index, _)| *index);
            let is_foreign = due
                .as_ref()
                .is_some_and(|due| held.is_none() && due.iter().all(|(_, one)| is_known(one)));
            let index = if process.slurm.is_some() {
                held.or(device.index(node))
            } else {
                None
            };
            let state = if is_foreign {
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
        for (index, device) in due
            .iter()
            .flatten()
            .filter(|(_, one)| is_known(one) && !view.devices.contains(one))
        {
            rows.push(Row {
                state: State::Hidden,
                ..Row::new(node, *device, Some(*index))
            });
        }
        for (selector, entry) in &view.missing {
            let named = Some(format!(
                "'{}' in {}",
                gres_mapper::text::printable(entry),
                selector.name()
            ));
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
        }
    }

    pub fn with(&self, state: State) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| row.state == state)
    }
}

fn is_known(device: &Device) -> bool {
    device.gpu.is_some() || device.instance.is_some()
}

/// What a mapping left the task seeing, or else what `repair` would.
fn due<'a>(process: &Process, here: &'a NodeView) -> Result<Vec<(GresIndex, Device<'a>)>, Error> {
    let (step, mut task) = process.as_task(here)?;
    if let Some(record) = process.own_record() {
        task.given = Some(record.seen.to_vec());
    }
    let mapping = gres_mapper::plan(&here.node, &step, Request::default())?.map(&task)?;
    let device = |&AllocatedGpu { index, gres, gpu }: &AllocatedGpu| {
        let gpu = here.node.gpus.iter().find(|own| Some(*own) == gpu);
        let uuid = here.node.gres[index.0 as usize].uuid.as_deref();
        (
            index,
            Device {
                gpu,
                instance: if gres.is_instance() { uuid } else { None },
            },
        )
    };
    Ok(gpus_of(&mapping).iter().map(device).collect())
}
