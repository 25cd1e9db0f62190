//! Whether the task sees its GPUs, and can reach those of its peers.

use gres_mapper::inference::NodeView;
use gres_mapper::mapping::Record;
use gres_mapper::slurm::Binding;
use gres_mapper::{Advice, Interface, Mode, Selector, Vendor};

use super::launch::one_gpu_for_each;
use super::{Check, Finding, OwnStep, Remedy, symptom};
use crate::inventory::{COUNT_FOR_HIP, Inventory, State};
use crate::output::{cell, counted, listed};
use crate::process::NO_PLUGIN;

pub const NAME: &str = "gpu-visibility";
const REPAIR: Remedy = |via| via.srun("");
const PLACE: Remedy =
    |via| place(via, "--gpu-bind=none") + "; in both cases with a GPU for each task";
const BY_RANK: Remedy = |via| {
    format!(
        "{}  # with as many GPUs as the program asks for; if it is to use device 0: {}",
        via.srun_with("--gpu-bind=none", "by-rank,local-rank"),
        via.srun_with("--gpu-bind=none", "per-task")
    )
};
const TOO_FEW: &str = "the program asked for a GPU beyond those that it sees";
const FROM_ZERO: Remedy = |via| {
    format!(
        "{}  # and give the program device 0, not a number from SLURM_JOB_GPUS or CUDA_VISIBLE_DEVICES",
        via.srun_with("--gpu-bind=none", "per-task")
    )
};
const NONE: &str = "the program sees no GPU";
const ASK_FOR_ONE: Remedy = |via| {
    format!(
        "{}  # or more; and do not set *_VISIBLE_DEVICES in the job's scripts",
        via.srun_with("--gpus-per-node=1", "repair")
    )
};
const SHUT_OFF: &str = "a task cannot open its peer's GPU, as when Slurm confines each to its own";

pub const CHECK: Check = Check {
    name: NAME,
    run,
    symptoms: &[
        // Ray, and PyTorch on ROCm
        symptom(
            "Please use HIP_VISIBLE_DEVICES",
            "Ray refuses ROCR_VISIBLE_DEVICES without HIP_VISIBLE_DEVICES",
            |_| COUNT_FOR_HIP.into(),
        ),
        symptom(
            "HIP_VISIBLE_DEVICES contains more devices",
            "HIP_VISIBLE_DEVICES counts only the GPUs that ROCR_VISIBLE_DEVICES leaves",
            |_| "unset HIP_VISIBLE_DEVICES".into(),
        ),
        // verl
        symptom(
            "Please don't set ROCR_VISIBLE_DEVICES",
            "the program refuses AMD's variable beside CUDA's, and Slurm sets both",
            |via| {
                via.srun("")
                    + "  # on an NVIDIA node; on any, unset ROCR_VISIBLE_DEVICES inside the step"
            },
        ),
        // vLLM and others that parse the list
        symptom(
            "int() with base 10: 'MIG-",
            "the program wants numbers in CUDA_VISIBLE_DEVICES, and Slurm names MIG instances by UUID",
            |_| {
                "export CUDA_VISIBLE_DEVICES=0  # inside the step, with --gpus-per-task=1 and without by-rank or per-task".into()
            },
        ),
        symptom(
            "int() with base 10: 'GPU-",
            "the program wants numbers in CUDA_VISIBLE_DEVICES, and it has UUIDs",
            |via| {
                via.srun("")
                    + "  # without the option uuid; if they stay, the site has set Flags=env_uuid in gres.conf"
            },
        ),
        // NCCL and RCCL
        symptom(
            "Duplicate GPU detected",
            "two ranks use one GPU; ask for one for each task",
            PLACE,
        ),
        // CUDA IPC, in Open MPI and in UCX
        symptom("cuIpcOpenMemHandle failed", SHUT_OFF, PLACE),
        symptom("cuIpcOpenMemHandle(", SHUT_OFF, PLACE),
        // Cray MPICH, on NVIDIA and on AMD
        symptom("cuIpcOpenMemHandle: ", SHUT_OFF, PLACE),
        symptom("hsa_amd_ipc_memory_attach: ", SHUT_OFF, PLACE),
        symptom(
            "devices are busy or unavailable",
            "two processes use a GPU that takes only one; ask for one for each task",
            PLACE,
        ),
        symptom(
            "is/are busy or unavailable",
            "two processes use a GPU that takes only one; ask for one for each task",
            PLACE,
        ),
        // PyTorch's symmetric memory
        symptom(
            "detected allocations from overlapping devices",
            "symmetric memory needs a different device number in each rank, but all ranks use device 0",
            |via| {
                via.srun_with("--gpu-bind=none", "by-rank,torch")
                    + "  # with a GPU for each task; the program must select device LOCAL_RANK"
            },
        ),
        // AMReX
        symptom(
            "Multiple GPUs are visible to each MPI rank",
            "each rank sees several GPUs, so two ranks may choose the same one",
            |via| via.srun("per-task"),
        ),
        // CUDA and HIP, Lightning, DeepSpeed, Ray
        symptom("invalid device ordinal", TOO_FEW, BY_RANK),
        symptom("CUDA_ERROR_INVALID_DEVICE:", TOO_FEW, BY_RANK),
        symptom("But your machine only has:", TOO_FEW, BY_RANK),
        symptom("' specified on host '", TOO_FEW, BY_RANK),
        symptom("Attempting to start raylet with", TOO_FEW, REPAIR),
        // OpenMM, Dorado
        symptom("Illegal value for DeviceIndex", TOO_FEW, FROM_ZERO),
        symptom("Invalid CUDA device index", TOO_FEW, FROM_ZERO),
        // CUDA, PyTorch, Lightning, JAX, DeepSpeed
        symptom("no CUDA-capable device is detected", NONE, ASK_FOR_ONE),
        symptom("no ROCm-capable device is detected", NONE, ASK_FOR_ONE),
        symptom("No CUDA GPUs are available", NONE, ASK_FOR_ONE),
        symptom("No HIP GPUs are available", NONE, ASK_FOR_ONE),
        symptom("No supported gpu backend found", NONE, ASK_FOR_ONE),
        symptom("No visible GPU devices", NONE, ASK_FOR_ONE),
        symptom("no supported devices found for platform", NONE, ASK_FOR_ONE),
        symptom("no GPU resources available", NONE, ASK_FOR_ONE),
    ],
};

/// The right mode depends on the program, so the remedy gives both. `unbound` is the flag that removes Slurm's binding.
fn place(via: Interface, unbound: &str) -> String {
    format!(
        "{}  # if the program uses device 0; if it picks by local rank: {}",
        via.srun_with(unbound, "per-task"),
        via.srun_with(unbound, "by-rank,local-rank")
    )
}

fn run(step: &OwnStep) -> Vec<Finding> {
    let process = &step.process;
    let count = step.number("SLURM_GPUS_ON_NODE").unwrap_or(0);
    let here = match &step.here {
        Ok(here) if here.node.gpus.is_empty() && count == 0 => return Vec::new(),
        Ok(here) => here,
        Err(error) => return vec![Finding::cannot_tell(NAME, error, "gpu-remap check")],
    };
    if process.has_copy_of_rocr(here) {
        let evidence = "HIP_VISIBLE_DEVICES is a copy of ROCR_VISIBLE_DEVICES, but counts only the GPUs which that leaves";
        return vec![Finding::new(NAME, evidence, COUNT_FOR_HIP)];
    }
    let inventory = Inventory::new(process, here);
    let mut findings: Vec<_> = inventory
        .doubt
        .iter()
        .map(|doubt| Finding::cannot_tell(NAME, doubt, Advice::new(REPAIR)))
        .collect();
    for (state, what) in [
        (State::Hidden, "allocated but hidden"),
        (State::Missing, "named but missing"),
        (State::Unallocated, "visible but not allocated"),
    ] {
        let name = |row: &crate::inventory::Row| {
            row.named
                .clone()
                .unwrap_or(format!("GPU {} ({})", cell(row.gres_index), cell(row.pci)))
        };
        let names: Vec<String> = inventory.with(state).map(name).collect();
        if !names.is_empty() {
            findings.push(Finding::new(
                NAME,
                format!("{what}: {}", names.join(", ")),
                inventory.remedy.clone(),
            ));
        }
    }
    if !inventory.is_distributed {
        findings.extend(among_peers(step, here, &inventory, count));
        findings.extend(conflict(step, here));
    }
    if process.lacks_plugin() {
        findings.push(Finding::new(
            NAME,
            NO_PLUGIN,
            "gpu-remap check  # on this node",
        ));
    }
    findings
}

/// Whether the node's tasks, which have `count` GPUs, can each find one and reach the others'.
fn among_peers(
    step: &OwnStep,
    here: &NodeView,
    inventory: &Inventory,
    count: usize,
) -> Option<Finding> {
    let process = &step.process;
    let visible = inventory
        .rows
        .iter()
        .filter(|row| row.ordinal.is_some())
        .count();
    let tasks = process.local_size();
    let open = here.open_count();
    let binding = Binding::of_task(&step.env);
    let is_told_which = |record: &Record| {
        record.request.mode() == Mode::PerTask || record.request.local_rank || record.request.torch
    };
    let knows_its_own =
        binding != Binding::None || process.record.as_ref().is_some_and(is_told_which);
    let evidence = if binding != Binding::None && tasks > 1 && (1..count).contains(&open) {
        format!(
            "Slurm's cgroup lets the task open {open} of the step's {count} GPUs, which breaks NCCL and CUDA IPC"
        )
    } else if !knows_its_own && (1..=process.local_rank()).contains(&visible) {
        format!(
            "{tasks} local ranks see {}, so the last have none to pick by rank",
            counted(visible, "GPU")
        )
    } else {
        return None;
    };
    let unbound = if binding == Binding::Shared {
        "--tres-bind=gres/shard:none"
    } else {
        "--gpu-bind=none"
    };
    let remedy = Advice::new(|via| match tasks > count {
        true => format!(
            "{}; if the tasks do not use NCCL, they can share GPUs with: {}",
            one_gpu_for_each(tasks, count),
            place(via, unbound)
        ),
        false => place(via, unbound),
    });
    Some(Finding::new(NAME, evidence, remedy))
}

/// Slurm sets every vendor's variable to one value. A script that changes another vendor's selects nothing.
fn conflict(step: &OwnStep, here: &NodeView) -> Option<Finding> {
    let vendor = here.vendor()?;
    let own = step.env.get(vendor.selector().name());
    let is_foreign = |other: Vendor| {
        here.node.gpus.iter().all(|gpu| gpu.vendor != other)
            && (vendor, other) != (Vendor::Amd, Vendor::Nvidia)
    };
    let foreign = Selector::ALL
        .iter()
        .filter(|selector| selector.vendor().is_some_and(is_foreign))
        .map(|selector| selector.name());
    if step.process.slurm.is_some()
        && step.process.record.is_none()
        && !step.process.changed_selectors(here).is_empty()
    {
        return None;
    }
    let differing: Vec<&str> = foreign
        .filter(|name| own.is_some() && step.env.get(name).is_some_and(|value| Some(value) != own))
        .collect();
    let evidence = format!(
        "{} and {} name different GPUs on this {vendor} node",
        vendor.selector().name(),
        listed(&differing)
    );
    (!differing.is_empty())
        .then(|| Finding::new(NAME, evidence, format!("unset {}", differing.join(" "))))
}
