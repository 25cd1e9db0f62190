//! Names GPUs by UUID, where Slurm does or the option `uuid` asks for it.

use super::device::NumberedDevice;
use crate::mapping::plan::Plan;
use crate::{Error, ErrorKind, List, Vendor};

/// The list of UUIDs for the selector, where Slurm or the user wants one.
/// `keeps_cudas_order` says that the task must find its fastest GPU first, as on stock Slurm. Only CUDA knows that order.
pub(crate) fn uuids_to_select_by(
    plan: &Plan,
    vendor: Vendor,
    devices: &[NumberedDevice],
    keeps_cudas_order: bool,
    warnings: &mut Vec<String>,
) -> Result<Option<String>, Error> {
    let slurms_uuid = |device: &NumberedDevice| plan.allocation[device.gpu].gres.uuid.as_deref();
    let slurm_names = devices.iter().any(|device| slurms_uuid(device).is_some());
    if !slurm_names && !plan.request.uuid {
        return Ok(None);
    }
    if slurm_names && !plan.node.constrained {
        let name = |device: &NumberedDevice| {
            slurms_uuid(device).map_or(device.ordinal.to_string(), str::to_owned)
        };
        return Ok(Some(
            devices.iter().map(name).collect::<List<_>>().to_string(),
        ));
    }
    let uuids: Option<List<&str>> = devices
        .iter()
        .map(|device| plan.allocation.uuid(device.gpu))
        .collect();
    let obstacle = if !plan.node.constrained {
        "without ConstrainDevices only Slurm's numbers keep jobs apart"
    } else if vendor == Vendor::Intel {
        "Level Zero selects by number alone"
    } else if keeps_cudas_order && !slurm_names {
        let warning = "GPUs are named by number, since they differ in model and UUIDs could change their order; \
            export CUDA_DEVICE_ORDER=PCI_BUS_ID, or drop the option uuid";
        warnings.push(warning.to_owned());
        return Ok(None);
    } else if let Some(uuids) = uuids {
        return Ok(Some(uuids.to_string()));
    } else if slurm_names {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "the task mixes GPUs named by UUID with one that has none",
        )
        .with_remedy("ask for one type of GPU"));
    } else {
        "the driver does not give each GPU a UUID of its own"
    };
    warnings.push(format!(
        "GPUs are named by number, since {obstacle}; drop the option uuid"
    ));
    Ok(None)
}
