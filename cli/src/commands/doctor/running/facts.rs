//! Gathers the facts of one running step for the shared checks.

use std::collections::BTreeMap;

use gres_mapper::inference::NodeView;
use gres_mapper::mapping::Record;
use gres_mapper::runtime::Device;
use gres_mapper::slurm::Binding;
use gres_mapper::{Environment, Selector};

use super::node::User;
use super::processes::{JobProcess, lineage};
use crate::commands::doctor::facts::{Facts, Program, Usage};
use crate::commands::doctor::launcher::{Launcher, MPIRUN, SRUN};
use crate::output::cell;

/// One step of a running job, on this node.
pub struct StepOnNode<'a> {
    pub here: &'a NodeView,
    /// The job's GPUs.
    pub allocated: &'a [Device<'a>],
    /// The processes of all the job's steps.
    pub all: &'a BTreeMap<u32, JobProcess>,
    /// The step's processes.
    pub members: Vec<&'a JobProcess>,
    /// The step's processes that use GPUs.
    pub users: Vec<&'a User<'a>>,
    pub has_idle_gpu: bool,
    pub asked_driver: bool,
    pub online_cpus: usize,
}

impl StepOnNode<'_> {
    pub fn facts(&self) -> Facts {
        let first = self
            .users
            .first()
            .map_or(self.members[0], |user| user.process);
        let env = &first.env;
        let is_batch = first.step.parse::<u32>().is_err();
        let record = Record::read(env).filter(|record| record.is_from_task(env));
        let launched = self
            .members
            .iter()
            .find_map(|process| Some((Launcher::of(&process.arguments, &process.env)?, process)));
        // The daemons of mpirun run in a step, and may look like mpirun itself.
        let launched = launched.filter(|(launcher, _)| {
            launcher.name != SRUN && (is_batch || launcher.name != MPIRUN || first.worker.is_some())
        });
        let gpus = env.number("SLURM_GPUS_ON_NODE").unwrap_or(0);
        let tasks = if is_batch {
            1
        } else {
            env.get("SLURM_GTIDS")
                .map_or(1, |ranks| ranks.split(',').count())
        };
        let crowded = self.crowded(tasks, gpus);
        let is_bound = Binding::of_task(env) != Binding::None && !is_batch;
        let is_confined = is_bound
            && record
                .as_ref()
                .is_none_or(|record| !record.request.mode().places());
        let has_srun = self.all.values().any(|process| process.name() == SRUN);
        let runs_once = self.asked_driver
            && self.units().len() == 1
            && first.worker.is_none()
            && self.has_idle_gpu_in_job(env)
            && !has_srun;
        Facts {
            is_batch,
            nodes: env
                .number(if is_batch {
                    "SLURM_JOB_NUM_NODES"
                } else {
                    "SLURM_STEP_NUM_NODES"
                })
                .unwrap_or(1),
            tasks,
            all_tasks: env
                .number(if is_batch {
                    "SLURM_NTASKS"
                } else {
                    "SLURM_STEP_NUM_TASKS"
                })
                .unwrap_or(1),
            gpus,
            visible: match launched {
                Some((_, process)) => self
                    .list_of(&process.env)
                    .map_or(gpus, |(_, list)| list.split(',').count()),
                None => self.users.first().map_or(0, |user| user.visible),
            },
            env: env.clone(),
            request: record.as_ref().map(|record| record.request),
            launcher: launched.map(|(launcher, _)| launcher),
            runs_once: runs_once.then_some(Program::Unknown),
            pinned: self
                .list_of(env)
                .filter(|(_, list)| crowded.is_some() && !list.contains(',') && !is_confined)
                .map(|(name, _)| name),
            lost: if is_batch || record.is_some() {
                0
            } else {
                self.lost(env, gpus)
            },
            usage: Some(Usage {
                crowded,
                are_workers: first.worker.is_some(),
                is_bound,
                foreign: self
                    .users
                    .iter()
                    .flat_map(|user| &user.devices)
                    .find(|device| !self.allocated.contains(device))
                    .map(|device| self.name_of(device)),
                few_cpus: self.few_cpus(),
            }),
            ..Facts::default()
        }
    }

    /// A batch script runs only on the job's first node, so the GPUs of other nodes are idle too.
    fn has_idle_gpu_in_job(&self, env: &Environment) -> bool {
        self.has_idle_gpu
            || env
                .number("SLURM_JOB_NUM_NODES")
                .is_some_and(|nodes| nodes > 1)
    }

    fn name_of(&self, device: &Device) -> String {
        device.index(&self.here.node).map_or_else(
            || cell(device.gpu.map(|gpu| gpu.pci)),
            |index| index.to_string(),
        )
    }

    /// The shortest of the lists that select a process's GPUs, with its variable.
    fn list_of<'e>(&self, env: &'e Environment) -> Option<(&'static str, &'e str)> {
        let selectors: &[Selector] = self.here.vendor()?.variables();
        let lists = selectors
            .iter()
            .filter_map(|selector| Some((selector.name(), env.get(selector.name())?)));
        lists.min_by_key(|(_, list)| list.split(',').count())
    }

    /// The users that count as runs of their own. A helper process, such as a data loader, belongs to its parent.
    fn units(&self) -> Vec<&User<'_>> {
        let is_helper = |user: &User| {
            let mut ancestors = lineage(self.all, user.process.parent);
            user.process.worker.is_none()
                && ancestors.any(|ancestor| {
                    self.users
                        .iter()
                        .any(|other| other.process.pid == ancestor.pid)
                })
        };
        let mut units: Vec<&User> = self
            .users
            .iter()
            .copied()
            .filter(|user| !is_helper(user))
            .collect();
        // So does a second process of the same worker, or of the same task of srun.
        let is_alone = |user: &User| {
            user.process.worker.is_none()
                && user
                    .process
                    .env
                    .get("SLURM_GTIDS")
                    .is_none_or(|ranks| !ranks.contains(','))
        };
        units.dedup_by(|a, b| {
            !is_alone(a) && (a.process.rank, a.process.worker) == (b.process.rank, b.process.worker)
        });
        units
    }

    /// A GPU with more processes than an even division gives it, if one of the step's `gpus` is idle.
    /// Processes that have not reached a GPU yet count in that division.
    fn crowded(&self, tasks: usize, gpus: usize) -> Option<(String, usize)> {
        let units = self.units();
        let workers = units
            .first()?
            .process
            .worker
            .map_or(1, |worker| worker.size);
        let fair_share = units.len().max(tasks * workers).div_ceil(gpus.max(1));
        let users_of = |device: &Device| {
            units
                .iter()
                .filter(|user| user.devices == [*device])
                .count()
        };
        let used = self
            .allocated
            .iter()
            .filter(|device| self.users.iter().any(|user| user.devices.contains(device)))
            .count();
        let busiest = self
            .allocated
            .iter()
            .max_by_key(|device| users_of(device))?;
        (used < gpus && users_of(busiest) > fair_share)
            .then(|| (self.name_of(busiest), users_of(busiest)))
    }

    /// The defect shortens `SLURM_STEP_GPUS` together with the GPU variables, and scripts leave that variable alone.
    fn lost(&self, env: &Environment, gpus: usize) -> usize {
        let is_bound_to_none =
            env.get("SLURMD_TRES_BIND").is_some() && Binding::of_task(env) == Binding::None;
        match env.get("SLURM_STEP_GPUS") {
            Some(list)
                if is_bound_to_none
                    && self.list_of(env).is_some_and(|(_, own)| {
                        own.split(',').count() == list.split(',').count()
                    }) =>
            {
                gpus.saturating_sub(list.split(',').count())
            }
            _ => 0,
        }
    }

    /// The workers of the first task, and their CPUs, if those are fewer and the node has more.
    fn few_cpus(&self) -> Option<(usize, usize)> {
        let first = self.users.first()?.process;
        let mut workers = self.units();
        workers.retain(|user| user.process.worker.is_some() && user.process.rank == first.rank);
        let cpus = workers
            .iter()
            .flat_map(|user| user.process.cpus.iter())
            .collect::<gres_mapper::CpuSet>()
            .len() as usize;
        (cpus > 0 && cpus < workers.len().min(self.online_cpus)).then_some((workers.len(), cpus))
    }
}
