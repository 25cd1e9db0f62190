//! Runs on one of the job's nodes, as the job's owner. It only reads.

use std::collections::BTreeMap;

use gres_mapper::inference::NodeView;
use gres_mapper::mapping::Record;
use gres_mapper::placement::Nearness;
use gres_mapper::runtime::{Device, View};
use gres_mapper::slurm::Binding;
use gres_mapper::text::printable;
use gres_mapper::{Error, Gpu, GresIndex, GresSet, Mode};
use node_probe::Probe;

use super::facts::StepOnNode;
use super::processes::{self, JobProcess};
use super::{GpuRow, NodeReport, ProcessRow, driver};
use crate::commands::doctor::checks::{faults, slow_variables};
use crate::output::{counted, print_json};
use crate::verdict::Verdict;
use crate::{machine, process};

/// A process that uses GPUs.
pub struct User<'a> {
    pub process: &'a JobProcess,
    pub devices: Vec<Device<'a>>,
    /// The number of GPUs that its variables let it see.
    pub visible: usize,
}

/// Prints this node's report for the job with this number.
pub fn inspect(job: &str, probe: &Probe) -> Verdict {
    let mut report = NodeReport {
        node: machine::node_name(),
        ..NodeReport::default()
    };
    if let Err(error) = fill(&mut report, job, probe) {
        report.findings.push((
            String::new(),
            crate::output::finding::Finding::cannot_tell(
                "node",
                error.cause(),
                error.remedy().unwrap_or_default(),
            ),
        ));
    }
    print_json(&report, false)?;
    Ok(true)
}

fn fill(report: &mut NodeReport, job: &str, probe: &Probe) -> Result<(), Error> {
    let own = process::current();
    let mut here = process::node_view(probe, &own)?;
    probe.add_topology(&mut here.node);
    let node = &here.node;
    let allocation: GresSet = own.env.get("SLURM_STEP_GPUS").unwrap_or("").parse()?;
    let all = processes::list(
        job,
        &report.node,
        own.env.get("SLURM_STEP_ID").unwrap_or(""),
    )
    .ok_or_else(|| {
        Error::new(
            gres_mapper::ErrorKind::Configuration,
            "scontrol listpids does not answer on the node",
        )
        .with_remedy("put Slurm's commands on PATH")
    })?;

    let allocated: Vec<Device> = allocation
        .iter()
        .filter_map(|index| node.gres.get(index.0 as usize))
        .map(|gres| Device::of(node.gpu_of(gres), gres))
        .collect();
    let accessible: Vec<&Gpu> = node
        .gpus
        .iter()
        .filter(|gpu| Some(gpu.vendor) == here.vendor() && here.open.contains(&gpu.file()))
        .collect();
    let answer = if allocated.iter().any(|device| device.instance.is_some()) {
        Err("the driver does not show a user the processes of a MIG instance".to_owned())
    } else {
        driver::ask(probe, &accessible, &Vec::from_iter(all.keys().copied()))
    };
    report.asked_driver = answer.is_ok();
    let uses = answer.unwrap_or_else(|cause| {
        report.notes.push(format!("{cause}, so the table shows the GPUs that each process's variables name. It may not use them"));
        Vec::new()
    });

    let mut users = Vec::new();
    for process in all.values() {
        let visible = visible_to(process, &here, &allocation);
        let held = uses
            .iter()
            .filter(|one| one.pids.contains(&process.pid))
            .map(|one| Device {
                gpu: Some(one.gpu),
                instance: None,
            });
        let is_leaf =
            || process.name() != "srun" && all.values().all(|other| other.parent != process.pid);
        let count = visible.as_ref().map_or(1, Vec::len);
        if report.asked_driver {
            users.extend(
                Some(User {
                    process,
                    devices: held.collect(),
                    visible: count,
                })
                .filter(|user| !user.devices.is_empty()),
            );
        } else if is_leaf() && process.env.number("SLURM_GPUS_ON_NODE").is_some() {
            users.push(User {
                process,
                devices: visible.unwrap_or_default(),
                visible: count,
            });
        }
    }
    users.sort_by_key(|user| {
        (
            user.process.step.len(),
            &user.process.step,
            user.process.rank,
            user.process.worker.map(|worker| worker.rank),
        )
    });

    let mut devices = allocated.clone();
    for device in users.iter().flat_map(|user| &user.devices) {
        if !devices.contains(device) {
            devices.push(*device);
        }
    }
    let row = |device: &Device| GpuRow {
        gres_index: device.index(node),
        pci: device.gpu.map(|gpu| gpu.pci),
        is_allocated: allocated.contains(device),
        utilization: uses
            .iter()
            .find(|one| Some(one.gpu) == device.gpu)
            .and_then(|one| one.utilization),
        processes: users
            .iter()
            .filter(|user| user.devices.contains(device))
            .count(),
    };
    report.gpus = devices.iter().map(row).collect();
    report.processes = users.iter().map(|user| process_row(user, &here)).collect();

    let mut steps: BTreeMap<&str, Vec<&JobProcess>> = BTreeMap::new();
    all.values()
        .for_each(|process| steps.entry(&process.step).or_default().push(process));
    let online_cpus = probe.online_cpus().len() as usize;
    for (name, members) in steps {
        let step = StepOnNode {
            here: &here,
            allocated: &allocated,
            all: &all,
            members,
            users: users
                .iter()
                .filter(|user| user.process.step == name)
                .collect(),
            has_idle_gpu: report.gpus.iter().any(|gpu| gpu.processes == 0),
            asked_driver: report.asked_driver,
            online_cpus,
        };
        let facts = step.facts();
        let slow = if step.users.is_empty() {
            Vec::new()
        } else {
            slow_variables(&facts)
        };
        report.findings.extend(
            faults(&facts)
                .into_iter()
                .chain(slow)
                .map(|finding| (name.to_owned(), finding)),
        );
    }
    report.notes.extend(note_on_idle_gpus(report));
    Ok(())
}

fn note_on_idle_gpus(report: &NodeReport) -> Option<String> {
    let idle = report.gpus.iter().filter(|gpu| gpu.processes == 0).count();
    if report.gpus.is_empty() {
        Some("the job has no GPU on this node".to_owned())
    } else if !report.asked_driver || !report.findings.is_empty() || idle == 0 {
        None
    } else if report.processes.is_empty() {
        Some(
            "no process uses a GPU yet. That is normal while a job starts or loads its data"
                .to_owned(),
        )
    } else {
        Some(format!(
            "no process uses {}. If that lasts, start a process for each GPU, or ask for fewer GPUs",
            counted(idle, "GPU")
        ))
    }
}

/// The GPUs that a process's variables select. `None` for a task that Slurm confines, whose variables do not say to which GPUs.
fn visible_to<'a>(
    process: &'a JobProcess,
    here: &'a NodeView,
    allocation: &GresSet,
) -> Option<Vec<Device<'a>>> {
    let env = &process.env;
    let names_uuids = env
        .get("CUDA_VISIBLE_DEVICES")
        .is_some_and(|list| list.contains('-'));
    let can_open: Vec<GresIndex> = match Record::read(env).filter(|record| record.is_from_task(env))
    {
        Some(record)
            if record.request.mode() == Mode::Repair && Binding::of_task(env) != Binding::None =>
        {
            record.bound.to_vec()
        }
        Some(record) if here.node.constrained && record.worker.is_empty() => {
            record.shared_gpus.to_vec()
        }
        _ if !here.node.constrained || names_uuids || allocation.len() == 1 => allocation.to_vec(),
        _ if Binding::of_task(env) != Binding::None => return None,
        _ if env.number("SLURM_GPUS_ON_NODE") == Some(allocation.len()) => allocation.to_vec(),
        _ => env
            .get("SLURM_STEP_GPUS")?
            .parse::<GresSet>()
            .ok()?
            .to_vec(),
    };
    let mut devices = View::new(
        &here.node,
        here.vendor()?,
        &here.node.open_with(&can_open),
        env,
    )
    .devices;
    devices.dedup();
    Some(devices)
}

fn process_row(user: &User, here: &NodeView) -> ProcessRow {
    let process = user.process;
    let localities: Vec<_> = user
        .devices
        .iter()
        .filter_map(|device| Some(&device.gpu?.locality))
        .collect();
    ProcessRow {
        step: process.step.clone(),
        rank: process.rank,
        worker: process.worker.map(|worker| worker.rank),
        pid: process.pid,
        command: printable(
            &[&[process.name().to_owned()], &process.arguments[1..]]
                .concat()
                .join(" "),
        ),
        gpus: user
            .devices
            .iter()
            .map(|device| device.index(&here.node))
            .collect(),
        cpus: process.cpus.clone(),
        near: Nearness::of(&here.node, &process.cpus, &localities)
            .map(|nearness| nearness.is_near()),
    }
}
