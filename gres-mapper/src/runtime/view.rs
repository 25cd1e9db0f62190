//! Which devices a GPU runtime gives a process, by the runtime's own rules.

use super::entry::Reader;
use super::{counts_whole_cards, order_is_known, runtime_devices};
use crate::{DeviceFile, Environment, Gpu, Gres, GresIndex, Node, Selector, Vendor};

/// One device that a runtime lists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device<'a> {
    /// Unknown for a MIG instance that Slurm's files do not list.
    pub gpu: Option<&'a Gpu>,
    /// The UUID of a MIG instance.
    pub instance: Option<&'a str>,
}

impl<'a> Device<'a> {
    /// The device that `gres` is, on this GPU.
    pub fn of(gpu: Option<&'a Gpu>, gres: &'a Gres) -> Self {
        let instance = if gres.is_instance() {
            gres.uuid.as_deref()
        } else {
            None
        };
        Self { gpu, instance }
    }

    /// Slurm's number for it, if Slurm manages it.
    pub fn index(self, node: &Node) -> Option<GresIndex> {
        let found = node.indexed().find(|(_, gres)| match self.instance {
            Some(uuid) => gres.uuid.as_deref() == Some(uuid),
            None => {
                !gres.is_instance() && self.gpu.is_some_and(|gpu| gres.files.contains(&gpu.file()))
            }
        });
        found.map(|(index, _)| index)
    }
}

/// The devices that a runtime lists for a process.
pub struct View<'a> {
    /// From device 0 on.
    pub devices: Vec<Device<'a>>,
    /// The entries that select no device, with their variable.
    pub missing: Vec<(Selector, &'a str)>,
    /// False where CUDA is free to put a faster model first.
    pub in_order: bool,
}

impl<'a> View<'a> {
    /// For a process that can open `open`.
    pub fn new(node: &'a Node, vendor: Vendor, open: &[DeviceFile], env: &'a Environment) -> Self {
        let present = runtime_devices(node, vendor, open, env);
        let in_order = order_is_known(vendor, &present, env.get("CUDA_DEVICE_ORDER"));
        // For a GPU with MIG, its number selects the first accessible instance.
        let device = |gpu: &&'a Gpu| {
            let mut instances = node.gres.iter().filter(|gres| gres.is_instance());
            let first =
                instances.find(|gres| gres.files.contains(&gpu.file()) && gres.is_among(open));
            Device {
                gpu: Some(gpu),
                instance: first.and_then(|gres| gres.uuid.as_deref()),
            }
        };
        let devices = present.iter().map(device).collect();
        let mut view = Self {
            devices,
            missing: Vec::new(),
            in_order,
        };
        if vendor == Vendor::Intel {
            view.mask(env);
            return view;
        }
        let reader = if vendor == Vendor::Amd {
            Reader::Rocr
        } else {
            Reader::for_cuda(env.get(Selector::Cuda.name()).unwrap_or(""))
        };
        view.select(reader, vendor.selector(), env, |entry| {
            let listed = node
                .gres
                .iter()
                .find(|gres| gres.uuid.as_deref() == Some(entry));
            let is_open = listed.is_none_or(|gres| gres.files.is_empty() || gres.is_among(open));
            let gpu = listed.and_then(|gres| node.gpu_of(gres));
            let is_instance = reader == Reader::CudaUuids && entry.starts_with("MIG-");
            (is_instance && is_open && !present.is_empty()).then_some(Device {
                gpu,
                instance: Some(entry),
            })
        });
        if vendor == Vendor::Amd {
            // HIP indexes what is left, by its own variable or else by CUDA's.
            let has_own = env.get(Selector::Hip.name()).is_some();
            view.select(
                Reader::Hip,
                if has_own {
                    Selector::Hip
                } else {
                    Selector::Cuda
                },
                env,
                |_| None,
            );
        }
        view
    }

    /// Slurm's numbers for the GPUs behind its devices, if Slurm manages them all.
    pub(crate) fn indices(&self, node: &Node) -> Option<Vec<GresIndex>> {
        let indices = self.devices.iter().map(|device| device.index(node));
        let mut indices: Vec<_> = indices.collect::<Option<_>>()?;
        indices.dedup();
        Some(indices)
    }

    /// CUDA and ROCm take entries in order, up to the first that names no single device.
    fn select(
        &mut self,
        reader: Reader,
        selector: Selector,
        env: &'a Environment,
        instance: impl Fn(&'a str) -> Option<Device<'a>>,
    ) {
        let Some(list) = env.get(selector.name()) else {
            return;
        };
        let present = std::mem::take(&mut self.devices);
        let uuid =
            |device: &Device<'a>| device.gpu.and_then(|gpu| gpu.uuid.as_deref()).unwrap_or("");
        let uuids: Vec<&str> = present.iter().map(uuid).collect();
        let mut entries = entries(list).peekable();
        while let Some(&entry) = entries.peek() {
            let named = reader.position(entry, &uuids).map(|at| present[at]);
            match (named.or_else(|| instance(entry)), reader) {
                (Some(device), _) if !self.devices.contains(&device) => self.devices.push(device),
                // A repeated device leaves CUDA with none. HIP skips it, and ROCr stops there.
                (Some(_), Reader::CudaNumbers | Reader::CudaUuids) => {
                    self.devices.clear();
                    break;
                }
                (Some(_), Reader::Hip) => {}
                // ROCr aborts the program at an empty entry, if it still has a device to find.
                (None, Reader::Rocr)
                    if entry.trim().is_empty() && self.devices.len() < present.len() =>
                {
                    self.devices.clear();
                    break;
                }
                _ => break,
            }
            entries.next();
        }
        self.missing.extend(entries.map(|entry| (selector, entry)));
    }

    /// Level Zero only filters, and takes an empty mask for all.
    fn mask(&mut self, env: &'a Environment) {
        let Some(list) = env
            .get(Selector::LevelZero.name())
            .filter(|list| !list.is_empty())
        else {
            return;
        };
        let place = |entry: &str| {
            let entry = entry.trim();
            let (device, tile) = match entry.split_once('.') {
                Some((card, tile)) => (card, Some(tile.parse::<u8>().ok()?)),
                None => (entry, None),
            };
            let at: usize = device.parse().ok()?;
            let tiles = self.devices.get(at)?.gpu?.tiles.max(1);
            // An entry such as `0.1` counts only where devices are whole GPUs.
            tile.is_none_or(|tile| counts_whole_cards(env) && tile < tiles)
                .then_some(at)
        };
        let places: Vec<usize> = entries(list).filter_map(place).collect();
        self.missing = entries(list)
            .filter(|entry| place(entry).is_none())
            .map(|entry| (Selector::LevelZero, entry))
            .collect();
        self.devices = (0..self.devices.len())
            .filter(|at| places.contains(at))
            .map(|at| self.devices[at])
            .collect();
    }
}

/// A variable's entries. Values that mean "no device", such as `-1`, have no entries.
fn entries(list: &str) -> impl Iterator<Item = &str> {
    let means_none = ["", "-1", "NoDevFiles"].contains(&list.trim());
    list.split_terminator(',')
        .take(if means_none { 0 } else { 1024 })
}
