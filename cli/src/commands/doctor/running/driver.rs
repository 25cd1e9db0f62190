//! Asks the GPU driver which processes use each GPU. This opens no context on a GPU.

use gres_mapper::{Gpu, Vendor};
use node_probe::Probe;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use crate::subprocess::answer_of;

/// One GPU, as its driver reports it.
pub struct GpuUse<'a> {
    pub gpu: &'a Gpu,
    /// Those of the job's processes that use it.
    pub pids: Vec<u32>,
    /// In percent.
    pub utilization: Option<u32>,
}

/// For the `gpus` of one vendor, and the job's processes `pids`. The error says why the driver gave no answer.
pub fn ask<'a>(probe: &Probe, gpus: &[&'a Gpu], pids: &[u32]) -> Result<Vec<GpuUse<'a>>, String> {
    if gpus.first().is_some_and(|gpu| gpu.vendor == Vendor::Nvidia) {
        let all = crate::nvml::load()
            .and_then(|nvml| gpus.iter().map(|gpu| from_nvml(&nvml, gpu, pids)).collect());
        return all.or_else(|error| match error {
            NvmlError::LibloadingError(_) => {
                from_nvidia_smi(gpus, pids).ok_or("NVML is not installed".to_owned())
            }
            error => Err(format!("NVML fails ({error})")),
        });
    }
    let from_kernel = |gpu: &&'a Gpu| {
        let answers: Vec<(u32, bool)> = pids
            .iter()
            .filter_map(|pid| Some((*pid, probe.uses_gpu(*pid, gpu)?)))
            .collect();
        let users = answers
            .iter()
            .filter(|(_, uses)| *uses)
            .map(|(pid, _)| *pid);
        (!answers.is_empty() || pids.is_empty()).then(|| GpuUse {
            gpu,
            pids: users.collect(),
            utilization: probe.busy_percent(gpu),
        })
    };
    gpus.iter()
        .map(from_kernel)
        .collect::<Option<_>>()
        .ok_or("the kernel does not list a GPU's processes".to_owned())
}

fn from_nvml<'a>(nvml: &Nvml, gpu: &'a Gpu, pids: &[u32]) -> Result<GpuUse<'a>, NvmlError> {
    let device = nvml.device_by_pci_bus_id(gpu.pci.to_string())?;
    let mut users = device.running_compute_processes()?;
    users.extend(device.running_graphics_processes().unwrap_or_default());
    Ok(GpuUse {
        gpu,
        pids: pids
            .iter()
            .copied()
            .filter(|pid| users.iter().any(|user| user.pid == *pid))
            .collect(),
        utilization: device.utilization_rates().ok().map(|rates| rates.gpu),
    })
}

/// For a node whose `nvidia-smi` finds NVML in a directory that the loader does not search.
fn from_nvidia_smi<'a>(gpus: &[&'a Gpu], pids: &[u32]) -> Option<Vec<GpuUse<'a>>> {
    let ask = |query| answer_of("nvidia-smi", &[query, "--format=csv,noheader,nounits"]);
    let users = ask("--query-compute-apps=gpu_uuid,pid")?;
    let percents = ask("--query-gpu=uuid,utilization.gpu")?;
    let use_of = |gpu: &&'a Gpu| {
        let start = format!("{}, ", gpu.uuid.as_ref()?);
        let is_user = |pid: &u32| users.lines().any(|line| line == format!("{start}{pid}"));
        // If nvidia-smi fails, it prints no row for the GPU.
        let percent = percents
            .lines()
            .find_map(|line| line.strip_prefix(&start))?;
        Some(GpuUse {
            gpu,
            pids: pids.iter().copied().filter(is_user).collect(),
            utilization: percent.parse().ok(),
        })
    };
    gpus.iter().map(use_of).collect()
}
