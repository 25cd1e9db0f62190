//! What each task ends up with, from the model of stock Slurm and from the plugin's own rules.

use std::collections::BTreeMap;

use gres_mapper::mapping::{Outcome, reaches_all};
use gres_mapper::placement::Nearness;
use gres_mapper::runtime::View;
use gres_mapper::slurm::stock;
use gres_mapper::{CpuSet, Error, GresIndex, Node, Peers, Request, Selector, Step, Task, Vendor};
use serde::Serialize;

/// The variables to show, besides those that select GPUs.
const SHOWN: [&str; 10] = [
    "SLURM_STEP_GPUS",
    "CUDA_DEVICE_ORDER",
    "GPU_REMAP_DEVICE",
    "LOCAL_RANK",
    "RANK",
    "WORLD_SIZE",
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
    "FI_CXI_DEVICE_NAME",
];

#[derive(Serialize)]
pub struct Prediction {
    pub step_gpus: Vec<GresIndex>,
    pub tasks: Vec<Row>,
    pub warnings: Vec<String>,
    /// Why the plugin would not start the step.
    pub failure: Option<String>,
}

#[derive(Serialize)]
pub struct Row {
    pub task: usize,
    /// Those that Slurm gives it.
    pub cpus: CpuSet,
    pub slurm: Side,
    pub remapped: Side,
}

/// What a task ends up with.
#[derive(Serialize)]
pub struct Side {
    pub environment: BTreeMap<&'static str, String>,
    /// The GRES index of each GPU that its runtime lists; `None` for one that Slurm does not manage.
    pub gpus: Vec<Option<GresIndex>>,
    /// Those of the step's GPUs that it can open.
    pub reachable: Vec<GresIndex>,
    pub cpus: CpuSet,
    /// Whether it runs near its GPU, if the node tells.
    pub near: Option<bool>,
    /// What would bring it nearer.
    pub nearer: Option<String>,
}

impl Prediction {
    /// `binding` is the value of `--gpu-bind`, typed or implied.
    pub fn new(
        node: &Node,
        step: &Step,
        vendor: Vendor,
        binding: Option<&str>,
        request: Request,
    ) -> Result<Self, Error> {
        let stock = stock::tasks(node, step, binding)?;
        let started = if step.lifted {
            stock::tasks(node, step, None)?
        } else {
            stock.clone()
        };
        let plan = gres_mapper::plan(node, step, request);
        let mut prediction = Self {
            step_gpus: step.gpus.to_vec(),
            tasks: Vec::new(),
            warnings: Vec::new(),
            failure: None,
        };
        let all_reach = plan
            .as_ref()
            .is_ok_and(|plan| started.iter().all(|task| reaches_all(plan, &task.open)));
        for (mut stock, mut task) in stock.into_iter().zip(started) {
            stock.cpus = step.cpus[task.rank].clone();
            task.cpus = stock.cpus.clone();
            task.peers = if all_reach {
                Peers::Free
            } else {
                Peers::Confined
            };
            let mapped = plan
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|plan| plan.map(&task));
            match Outcome::new(request, &task.env, mapped) {
                Outcome::Start(start) => {
                    task.env.apply(&start.changes);
                    if let Some(affinity) = start.affinity {
                        task.cpus = affinity.cpus;
                    }
                    if prediction.warnings.is_empty() {
                        prediction.warnings = start.warnings;
                    }
                }
                Outcome::Fail(reason) => prediction.failure = prediction.failure.or(Some(reason)),
            }
            prediction.tasks.push(Row {
                task: task.rank,
                slurm: Side::new(node, step, vendor, &stock, false),
                remapped: Side::new(node, step, vendor, &task, request.cpus),
                cpus: stock.cpus,
            });
        }
        Ok(prediction)
    }
}

impl Side {
    fn new(node: &Node, step: &Step, vendor: Vendor, task: &Task, moves_cpus: bool) -> Self {
        let names = Selector::ALL
            .iter()
            .map(|selector| selector.name())
            .chain(SHOWN);
        let view = View::new(node, vendor, &task.open, &task.env);
        let own = view.own_gpus(&task.env, task.rank, step.tasks, step.gpus.len());
        let nearness = Nearness::new(
            node,
            &task.cpus,
            &own,
            &step.allocated_cpus,
            moves_cpus || step.tasks == 1,
        );
        let mut devices = view.devices;
        devices.dedup();
        let is_open = |index: &GresIndex| node.gres[index.0 as usize].is_among(&task.open);
        Self {
            environment: names
                .filter_map(|name| Some((name, task.env.get(name)?.to_owned())))
                .collect(),
            gpus: devices.iter().map(|device| device.index(node)).collect(),
            reachable: step.gpus.iter().copied().filter(is_open).collect(),
            cpus: task.cpus.clone(),
            near: nearness.as_ref().map(Nearness::is_near),
            nearer: nearness
                .as_ref()
                .and_then(Nearness::remedy)
                .map(str::to_owned),
        }
    }
}
