//! Which AMD and Intel GPUs a process uses, from the kernel's files. Reading them does not affect the process.

use gres_mapper::{Gpu, PciAddress, Vendor};

use crate::Probe;
use crate::drm::KFD;

const KFD_PROCESSES: &str = "/sys/class/kfd/kfd/proc";

impl Probe {
    /// Whether process `pid` uses this AMD or Intel GPU. `None` if the kernel does not say.
    pub fn uses_gpu(&self, pid: u32, gpu: &Gpu) -> Option<bool> {
        match gpu.vendor {
            Vendor::Amd => self.has_kfd_queue(pid, gpu),
            Vendor::Intel => self.has_drm_memory(pid, gpu.pci),
            _ => None,
        }
    }

    /// ROCm opens every GPU when it starts, but makes a queue only on a GPU that it uses.
    fn has_kfd_queue(&self, pid: u32, gpu: &Gpu) -> Option<bool> {
        if !self.exists(KFD_PROCESSES) {
            return None;
        }
        let queues = format!("{KFD_PROCESSES}/{pid}/queues");
        let ids: Vec<String> = self
            .names(&queues)
            .ok()?
            .iter()
            .filter_map(|queue| self.fact(&format!("{queues}/{queue}/gpuid")).ok())
            .collect();
        if ids.is_empty() {
            return Some(false);
        }
        let line = format!("drm_render_minor {}", gpu.minor);
        let is_used = |node: &u32| {
            let fact = |name: &str| {
                self.fact(&format!("{KFD}/{node}/{name}"))
                    .unwrap_or_default()
            };
            ids.contains(&fact("gpu_id")) && fact("properties").lines().any(|own| own == line)
        };
        Some(self.numbered(KFD, "").ok()?.iter().any(is_used))
    }

    /// Each open DRM file has its device's address, and the memory that it keeps there.
    fn has_drm_memory(&self, pid: u32, pci: PciAddress) -> Option<bool> {
        let directory = format!("/proc/{pid}/fdinfo");
        let is_used = |text: &str| {
            let fields = || {
                text.lines()
                    .filter_map(|line| line.split_once(':'))
                    .map(|(key, value)| (key, value.trim()))
            };
            fields().any(|(key, value)| key == "drm-pdev" && value.parse() == Ok(pci))
                && fields().any(|(key, value)| {
                    key.starts_with("drm-resident-") && value.split(' ').next() != Some("0")
                })
        };
        let files = self.names(&directory).ok()?;
        Some(files.iter().any(|file| {
            self.fact(&format!("{directory}/{file}"))
                .is_ok_and(|text| is_used(&text))
        }))
    }

    /// How busy an AMD GPU is, in percent.
    pub fn busy_percent(&self, gpu: &Gpu) -> Option<u32> {
        self.fact(&format!(
            "/sys/bus/pci/devices/{}/gpu_busy_percent",
            gpu.pci
        ))
        .ok()?
        .parse()
        .ok()
    }
}
