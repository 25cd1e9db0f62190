//! This process as a task: the facts that the plugin has from `slurmstepd`, found from inside.

mod batch;
mod origin;
mod slurm;

use gres_mapper::internal::{AutoDetect, Binding, Launch, Record, leftovers};
use gres_mapper::{
    Change, CpuSet, DeviceFile, Environment, Error, Gpu, GresIndex, GresSet, Node, Request, SlurmVersion, Step,
    StepKind, Task, Vendor,
};
use node_probe::Probe;

use crate::args::Files;
use crate::launcher::Worker;
use crate::machine;
use crate::output::listed;
use crate::runtime::View;
pub use slurm::SlurmTask;

#[cfg(test)]
mod tests;

pub const NO_PLUGIN: &str = "srun asked for a mapping, but this node has not loaded the plugin";

pub struct Process {
    pub env: Environment,
    /// What was changed in `env`, where a launcher brought it from another node.
    pub restored: Vec<Change>,
    /// `None` outside a Slurm job.
    pub slurm: Option<SlurmTask>,
    /// What the plugin or an earlier `exec` did in this very task.
    pub record: Option<Record>,
    /// Its place under `mpirun` or `torchrun`.
    pub worker: Option<Worker>,
}

/// The node, and what of it this process can open.
pub struct Surroundings {
    pub node: Node,
    pub open: Vec<DeviceFile>,
    /// A device file of Slurm's that is not there, if none is: the process is in a container without GPUs.
    pub absent: Option<DeviceFile>,
    /// Whether Slurm knows which cores are near each GPU.
    pub has_cores: bool,
    /// The job's GPUs on this node, if a bound task needs them and its batch script is here to tell.
    pub job_gpus: Option<GresSet>,
    /// Slurm's version, if a bound task needs it.
    pub slurm: Option<SlurmVersion>,
    /// The CPUs that are online, if tasks are bound to some.
    pub online: CpuSet,
}

impl Surroundings {
    /// The vendor whose runtime a program here would use.
    pub fn vendor(&self) -> Option<Vendor> {
        let node = &self.node;
        let managed = node.gres.iter().filter_map(|gres| Some((!gres.is_among(&self.open), node.gpu_of(gres)?.vendor)));
        managed.min().map(|(_, vendor)| vendor).or(node.gpus.first().map(|gpu| gpu.vendor))
    }

    pub fn view<'a>(&'a self, env: &'a Environment) -> View<'a> {
        View::new(&self.node, self.vendor().unwrap_or(Vendor::Nvidia), &self.open, env)
    }
}

impl Process {
    pub fn new() -> Self {
        let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
        let mut env: Environment = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        let restored = Worker::of(&env).map(|_| origin::restoration(&env)).unwrap_or_default();
        env.apply(&restored);
        let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let slurm = SlurmTask::of(&env, &cgroups, std::process::id());
        Self { restored, ..Self::of(env, slurm) }
    }

    fn of(env: Environment, slurm: Option<SlurmTask>) -> Self {
        let record = Record::read(&env).filter(|record| record.is_from_task(&env));
        // A launcher's variables count only if the launcher runs inside the task. Others were inherited.
        let is_in_task = |worker: &Worker| {
            slurm.as_ref().is_none_or(|task| !task.is_this_process && (task.tasks == 1 || worker.size > 0))
        };
        let (found, mapped) = (Worker::of(&env).filter(is_in_task), record.as_ref().and_then(Worker::in_record));
        let worker = found.filter(|found| !mapped.is_some_and(|mapped| mapped.has_launcher_of(*found))).or(mapped);
        Self { env, restored: Vec::new(), slurm, record, worker }
    }

    /// The record, if it was made for this process and not for the launcher that started it.
    pub fn own_record(&self) -> Option<&Record> {
        self.record.as_ref().filter(|record| Worker::in_record(record) == self.worker)
    }

    /// Whether `srun` had the plugin and the node did not, which would have removed this variable.
    pub fn lacks_plugin(&self) -> bool {
        self.slurm.is_some() && self.env.get(Launch::VARIABLE).is_some()
    }

    /// Its rank among the processes that share the node's GPUs.
    pub fn local_rank(&self) -> usize {
        self.worker.map(|worker| worker.rank).or(self.slurm.as_ref().map(|task| task.rank)).unwrap_or(0)
    }

    /// How many such processes there are; 0 if their launcher does not say.
    pub fn local_size(&self) -> usize {
        self.worker.map(|worker| worker.size).or(self.slurm.as_ref().map(|task| task.tasks)).unwrap_or(1)
    }

    /// With all that the drivers say of every GPU, unless one that this process cannot open is sick.
    pub fn surroundings(&self) -> Result<Surroundings, Error> {
        let probe = Probe::default();
        self.surroundings_with(probe.gpus().or_else(|_| probe.gpus_in_reach(|_| true))?)
    }

    /// With no more than a mapping needs.
    pub fn surroundings_in_reach(&self) -> Result<Surroundings, Error> {
        self.surroundings_with(Probe::default().gpus_in_reach(|_| true)?)
    }

    fn surroundings_with(&self, gpus: Vec<Gpu>) -> Result<Surroundings, Error> {
        let probe = Probe::default();
        let (mut node, has_cores) = match &self.slurm {
            Some(_) if !gpus.is_empty() => {
                let files = machine::slurm_files(&Files::default(), &gpus)?;
                let listed = files.gres.lines.iter().any(|line| line.cores.is_some());
                (probe.configured(gpus, &files), listed || files.gres.auto_detect != AutoDetect::Off)
            }
            _ => (machine::workstation(gpus), false),
        };
        slurm::adopt_names(&mut node, self);
        let open = probe.open_files(&node);
        let managed = || node.gres.iter().flat_map(|gres| gres.files.iter().copied());
        let absent = managed().next().filter(|_| managed().all(|file| !probe.exists(&file.to_string())));

        let is_bound = self.slurm.as_ref().is_some_and(|task| !task.is_job)
            && self.record.is_none()
            && self.env.get("SLURMD_TRES_BIND").is_some();
        let job_gpus = if is_bound && !node.constrained { batch::job_gpus(&self.env) } else { None };
        // Only a task that reaches more GPUs than it was told of may be sharing them.
        let reached = node.gres.iter().filter(|gres| gres.is_among(&open)).count();
        let told = self.env.get("SLURM_STEP_GPUS").map_or(0, |list| list.split(',').count());
        let may_share = is_bound && Binding::of_task(&self.env) != Binding::None && reached > told;
        let slurm = if may_share { machine::slurm_version() } else { None };
        let online = self.env.get("SLURM_CPU_BIND_LIST").map(|_| probe.online_cpus()).unwrap_or_default();
        Ok(Surroundings { node, open, absent, has_cores, job_gpus, slurm, online })
    }

    /// The step and the task that this process is to be mapped as.
    pub fn as_task(&self, here: &Surroundings) -> Result<(Step, Task), Error> {
        let Some(worker) = self.worker else { return self.as_lone_or_slurm_task(here) };
        let pool = match self.own_record() {
            Some(record) => record.given.to_vec(),
            None => self.launchers_gpus(here)?,
        };
        let size = if worker.size > 0 { worker.size } else { pool.len().max(worker.rank + 1) };
        let (mut step, mut task) = self.sharing(pool, size, worker.rank, here);
        if self.slurm.is_some() {
            step.kind = StepKind::Tasks;
        }
        // Slurm bound the launcher, not its workers.
        task.env.set("SLURMD_TRES_BIND", None);
        Ok((step, task))
    }

    fn as_lone_or_slurm_task(&self, here: &Surroundings) -> Result<(Step, Task), Error> {
        if let Some(task) = &self.slurm {
            return task.with_step(self, here);
        }
        let unsettled = || {
            Error::new(
                "CUDA_VISIBLE_DEVICES does not settle which GPUs are meant; \
                 export CUDA_DEVICE_ORDER=PCI_BUS_ID and name GPUs that 'gpu-remap show' lists",
            )
        };
        let recorded = self.own_record().map(|record| record.given.to_vec());
        Ok(self.sharing(recorded.or_else(|| self.visible(here)).ok_or_else(unsettled)?, 1, 0, here))
    }

    /// The GPUs that the launcher had, less any that its script hid.
    fn launchers_gpus(&self, here: &Surroundings) -> Result<Vec<GresIndex>, Error> {
        let held = match &self.record {
            Some(record) => record.seen.to_vec(),
            None => {
                let (step, task) = self.as_lone_or_slurm_task(here)?;
                gres_mapper::plan(&here.node, &step, Request::default())?.map(&task)?.indices().to_vec()
            }
        };
        if !self.restored.is_empty() || (self.record.is_none() && self.has_slurms_list(here, &held)) {
            return Ok(held);
        }
        Ok(self.visible(here).filter(|visible| visible.iter().all(|index| held.contains(index))).unwrap_or(held))
    }

    /// Whether the list of a task that holds `held` is still Slurm's, which may have lost some of them.
    fn has_slurms_list(&self, here: &Surroundings, held: &[GresIndex]) -> bool {
        let (Some(task), Some(vendor)) = (&self.slurm, here.vendor()) else { return false };
        let list = self.env.get(vendor.selector().name()).unwrap_or("");
        if !here.node.constrained {
            return self.env.get("SLURM_STEP_GPUS") == Some(list);
        }
        let positions = 0..held.len() as u32;
        let defective = listed(positions.clone().filter(|position| held.contains(&GresIndex(*position))));
        // A script that gives each of the node's launchers its share may hit on the same list.
        let is_a_share = task.tasks > 1 && list.split(',').count() * task.tasks == held.len();
        let is_bound = self.env.get("SLURMD_TRES_BIND").is_some();
        list == listed(positions) || (is_bound && list == defective && !is_a_share)
    }

    /// The GPUs that the variables select as they stand, if that is certain.
    fn visible(&self, here: &Surroundings) -> Option<Vec<GresIndex>> {
        let (view, node) = (here.view(&self.env), &here.node);
        let list = self.env.get(here.vendor()?.selector().name());
        if !node.constrained {
            return list?.split(',').map(|number| number.parse().ok().map(GresIndex)).collect();
        }
        let mut indices: Vec<_> = view.devices.iter().map(|device| device.index(node)).collect::<Option<_>>()?;
        indices.dedup();
        let by_number = list.is_some_and(|list| list.split(',').any(|entry| entry.parse::<u32>().is_ok()));
        (view.in_order || !by_number).then_some(indices)
    }

    fn without_leftovers(&self) -> Environment {
        let mut env = self.env.clone();
        env.apply(&leftovers(&self.env));
        env
    }

    /// Process `rank` of `size` that share `pool`, outside Slurm.
    fn sharing(&self, pool: Vec<GresIndex>, size: usize, rank: usize, here: &Surroundings) -> (Step, Task) {
        let mut step = Step::new(pool.iter().copied().collect(), size);
        (step.kind, step.env) = (StepKind::Standalone, self.without_leftovers());
        let mut task = Task::new(rank, here.open.clone(), self.env.clone());
        task.given = Some(pool);
        (step, task)
    }
}
