//! A second opinion on NVIDIA's GPUs, where its management library loads.

use gres_mapper::{DeviceMinor, Node, PciAddress, Vendor};
use nvml_wrapper::error::NvmlError;

use super::Report;
use crate::output::counted;
use crate::output::finding::Finding;

type Identity = (DeviceMinor, Option<PciAddress>, String);

pub(super) fn check(node: &Node, report: &mut Report) {
    let gpus: Vec<_> = node
        .gpus
        .iter()
        .filter(|gpu| gpu.vendor == Vendor::Nvidia)
        .collect();
    if gpus.is_empty() {
        return;
    }
    let listed = match identities() {
        Ok(listed) => listed,
        Err(NvmlError::LibloadingError(_)) => {
            return report
                .notes
                .push("NVML is not installed, and was not asked".into());
        }
        Err(error) => {
            let cause = format!("NVML loads but fails: {error}");
            return report.findings.push(Finding::cannot_tell(
                "nvml",
                cause,
                "run nvidia-smi, and fix the driver",
            ));
        }
    };
    // In a job NVML lists only the job's GPUs, so it is no fault if it lists fewer.
    let differs = listed.iter().find(|(minor, pci, uuid)| {
        !gpus.iter().any(|gpu| {
            gpu.minor == *minor
                && Some(gpu.pci) == *pci
                && gpu.uuid.as_ref().is_none_or(|own| own == uuid)
        })
    });
    match differs {
        None => report.notes.push(format!("NVML confirms {} of {}", listed.len(), counted(gpus.len(), "NVIDIA GPU"))),
        Some((minor, pci, uuid)) => report.findings.push(Finding::new(
            "nvml",
            format!(
                "NVML has {uuid} as /dev/nvidia{minor} at {}, but /proc/driver/nvidia does not",
                crate::output::cell(*pci)
            ),
            "reload the NVIDIA driver; if they still differ, do not use gpu-remap here, and report it with a snapshot",
        )),
    }
}

fn identities() -> Result<Vec<Identity>, NvmlError> {
    let nvml = crate::nvml::load()?;
    let identity = |at: u32| {
        let device = nvml.device_by_index(at)?;
        Ok((
            DeviceMinor(device.minor_number()?),
            device.pci_info()?.bus_id.parse().ok(),
            device.uuid()?,
        ))
    };
    (0..nvml.device_count()?)
        .map(identity)
        .filter(|one| !matches!(one, Err(NvmlError::NoPermission)))
        .collect()
}
