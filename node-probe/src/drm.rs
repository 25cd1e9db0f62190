//! AMD's and Intel's GPUs, which are reached through DRM render nodes.

use std::io::ErrorKind;

use gres_mapper::{DeviceFile, DeviceMinor, Error, Gpu, PciAddress, Vendor};

use crate::Probe;
use crate::files::driver_fault;

const DRM: &str = "/sys/class/drm";
pub(crate) const KFD: &str = "/sys/class/kfd/kfd/topology/nodes";

impl Probe {
    /// AMD's in the order of their KFD nodes, then Intel's in Level Zero's order.
    pub(crate) fn drm_gpus(&self) -> Result<Vec<Gpu>, Error> {
        let (mut amd, denied) = self.kfd_gpus()?;
        let mut amd_cards = Vec::new();
        let mut intel = Vec::new();
        for minor in self
            .numbered(DRM, "renderD")
            .map_err(|error| driver_fault(DRM, error))?
        {
            if denied == 0 && amd.iter().any(|gpu| gpu.minor.0 == minor) {
                continue;
            }
            // Only a GPU's first partition has a PCI device. The others have platform devices.
            let device = format!("{DRM}/renderD{minor}/device");
            let Some(pci) = self.linked_pci(&device) else {
                continue;
            };
            let path = format!("{device}/vendor");
            match self
                .fact(&path)
                .map_err(|error| driver_fault(&path, error))?
                .as_str()
            {
                "0x8086" => intel.push(self.intel_gpu(&device, minor, pci)),
                "0x1002" => amd_cards.push((minor, pci)),
                vendor if vendor.starts_with("0x") => {}
                _ => return Err(driver_fault(&path, "no valid vendor")),
            }
        }
        if denied > 0 {
            self.add_denied(&mut amd, denied, &amd_cards);
        }
        intel.sort_by_key(|gpu| (is_integrated(gpu.pci), gpu.pci));
        Ok([amd, intel].concat())
    }

    /// Whether this process's cgroup hides some of AMD's GPUs, and with them their order.
    pub fn hides_amd_gpus(&self) -> bool {
        self.kfd_gpus().is_ok_and(|(_, denied)| denied > 0)
    }

    /// Adds the GPUs whose KFD node the cgroup hides. `cards` has each physical GPU's first render minor and address.
    /// ROCm numbers only the GPUs that it can open, so the order of these does not matter.
    fn add_denied(&self, gpus: &mut Vec<Gpu>, denied: usize, cards: &[(u32, PciAddress)]) {
        let all = gpus.len() + denied;
        let partitions = if all.checked_rem(cards.len()) == Some(0) {
            all / cards.len()
        } else {
            1
        };
        for &(first, pci) in cards {
            for minor in (first..).take(partitions).map(DeviceMinor) {
                if gpus.iter().all(|gpu| gpu.minor != minor)
                    && !self.may_open(DeviceFile::Render(minor))
                {
                    gpus.push(Gpu::new(Vendor::Amd, minor, pci));
                }
            }
        }
    }

    /// Returns the GPUs, and the number of GPUs that the cgroup hides.
    fn kfd_gpus(&self) -> Result<(Vec<Gpu>, usize), Error> {
        let mut gpus = Vec::<Gpu>::new();
        let mut denied = 0;
        for node in self
            .numbered(KFD, "")
            .map_err(|error| driver_fault(KFD, error))?
        {
            let path = format!("{KFD}/{node}/properties");
            let text = match self.fact(&path) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    denied += 1;
                    continue;
                }
                text => text.map_err(|error| driver_fault(&path, error))?,
            };
            let number = |key: &str| {
                let value = text.lines().find_map(|line| {
                    line.strip_prefix(key)?
                        .strip_prefix(' ')?
                        .parse::<u64>()
                        .ok()
                });
                value.ok_or_else(|| driver_fault(&path, format!("no valid {key}")))
            };
            if number("simd_count")? == 0 {
                continue;
            }
            let pci = self.card_at(
                number("domain").unwrap_or(0) as u32,
                number("location_id")? as u16,
            );
            let mut gpu = Gpu::new(
                Vendor::Amd,
                DeviceMinor(number("drm_render_minor")? as u32),
                pci,
            );
            gpu.uuid = number("unique_id")
                .ok()
                .filter(|id| *id != 0)
                .map(|id| format!("GPU-{id:016x}"));
            if gpus.iter().any(|other| other.minor == gpu.minor) {
                return Err(driver_fault(
                    &path,
                    "another GPU has the same drm_render_minor",
                ));
            }
            gpus.push(gpu);
        }
        Ok((gpus, denied))
    }

    /// KFD puts a partition's number where the PCI function belongs. A virtual function has a real one.
    fn card_at(&self, domain: u32, location: u16) -> PciAddress {
        let stated = PciAddress::new(domain, location);
        let card = stated.first_function();
        if stated == card || self.exists(&format!("/sys/bus/pci/devices/{stated}")) {
            stated
        } else {
            card
        }
    }

    fn intel_gpu(&self, device: &str, minor: u32, pci: PciAddress) -> Gpu {
        let numbered =
            |directory: &str, prefix: &str| self.numbered(directory, prefix).unwrap_or_default();
        // The xe driver lists tiles. i915 lists GTs, of which an integrated GPU has a second for media.
        let mut tiles = numbered(device, "tile").len();
        if tiles == 0 && !is_integrated(pci) {
            let card = numbered(&format!("{device}/drm"), "card").first().copied();
            tiles = card.map_or(0, |card| {
                numbered(&format!("{device}/drm/card{card}/gt"), "gt").len()
            });
        }
        let mut gpu = Gpu::new(Vendor::Intel, DeviceMinor(minor), pci);
        gpu.tiles = tiles.clamp(1, 16) as u8;
        gpu
    }
}

/// Level Zero lists integrated GPUs last.
fn is_integrated(pci: PciAddress) -> bool {
    pci.bus() == 0
}
