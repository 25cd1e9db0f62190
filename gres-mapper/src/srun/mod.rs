//! A launch from the flags of `srun`: the plugin's own sequence, over the model of Slurm.

mod distribution;
mod flags;
mod job;
mod launch;
mod memory;
mod other_flags;
mod parse;

use std::str::FromStr;

pub use flags::{Flags, Size};
pub use job::JobFlags;
pub use launch::{Launch, LaunchedTask};

use crate::placement::Remedies;
use crate::slurm::{CpuFacts, release};
use crate::stock::{Simulation, give_cpus};
use crate::{
    Action, CpuSet, Environment, Error, FirstNode, GresSet, Node, Request, SiteDefault,
    SlurmVersion, Step,
};

const MAX_TASKS: usize = 4096;

/// A line of `srun`, and the site that it runs on. It parses from its flags, or from the whole line.
///
/// The model follows the flags that `gpu-remap explain --help` lists, and [passes over](Self::passed_over) the others.
/// It leaves out the scheduler: a step takes the lowest GPUs of its allocation, and its job has all the node's CPUs.
///
/// ```
/// use gres_mapper::{Srun, examples};
///
/// let srun: Srun = "srun -p gpu -n2 --gpus-per-task=1 ./solver".parse()?;
/// let srun = srun.env("SLURM_GPU_REMAP", "auto,cpus").slurm("26.05".parse()?);
/// let launch = srun.run(&examples::node("dgx-h100").unwrap(), "0,7".parse()?)?;
/// assert_eq!(launch.stock[1].reachable().to_string(), "7");
/// assert_eq!(launch.remapped[1].reachable().to_string(), "0,7");
/// assert_eq!(launch.remapped[1].cpus().to_string(), "56-111");
///
/// let wrong = "-n2 --gpus-per-tsak=1".parse::<Srun>().unwrap_err();
/// assert!(wrong.to_string().contains("--gpus-per-tsak"));
/// # Ok::<(), gres_mapper::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Srun {
    flags: Flags,
    env: Environment,
    site_default: SiteDefault,
    slurm: SlurmVersion,
    has_slurm_source: bool,
    step_cpus: Option<CpuSet>,
}

impl FromStr for Srun {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self, Error> {
        Flags::from_line(line).map(Self::from)
    }
}

impl From<Flags> for Srun {
    fn from(flags: Flags) -> Self {
        Self {
            flags,
            env: Environment::default(),
            site_default: SiteDefault::Off,
            slurm: release::USUAL,
            has_slurm_source: false,
            step_cpus: None,
        }
    }
}

impl Srun {
    /// Sets `default=` in the node's `plugstack.conf`. Without one, a step that does not ask is left alone.
    ///
    /// As in the plugin, any mode but `audit` and `off` acts as `repair`, and options have no effect.
    pub fn site_default(mut self, value: Request) -> Self {
        self.site_default = SiteDefault::for_value(&value.to_string());
        self
    }

    /// Sets the release of Slurm, which is otherwise 24.11.5.
    pub fn slurm(mut self, version: SlurmVersion) -> Self {
        self.slurm = version;
        self
    }

    /// Takes the plugin to be built with `SLURM_SOURCE`, so that it does all it can on a release newer than it knows.
    pub fn with_slurm_source(mut self) -> Self {
        self.has_slurm_source = true;
        self
    }

    /// Exports a variable before `srun`, such as `HIP_VISIBLE_DEVICES` or `SLURM_GPU_REMAP`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.set(name, Some(value));
        self
    }

    /// Gives the job and its step just these CPUs, as on a shared node.
    pub fn step_cpus(mut self, cpus: CpuSet) -> Self {
        self.step_cpus = Some(cpus);
        self
    }

    /// The flags in the line that `srun` knows and the model does not follow, each as `--name`.
    pub fn passed_over(&self) -> Vec<String> {
        self.flags.passed_over()
    }

    /// Launches the step on `node`, where its job has the GPUs of `allocation`.
    pub fn run(&self, node: &Node, allocation: GresSet) -> Result<Launch, Error> {
        let simulation = self.simulation(node, &allocation)?;
        let action = self.action()?;
        let request = match action {
            Action::Map(request) => request,
            _ => Request::default(),
        };
        let remedies = |request| Remedies::new(node, &simulation.step, request);
        let before = remedies(Request::default());
        let after = remedies(request);
        let mut launch = Launch {
            gpus: simulation.step.gpus.clone(),
            stock: Vec::new(),
            remapped: Vec::new(),
        };
        let tasks = simulation
            .launch(Action::Leave)?
            .tasks
            .into_iter()
            .zip(simulation.launch(action)?.tasks);
        for ((stock, untouched), (remapped, outcome)) in tasks {
            let bound = match &self.flags.mem_bind {
                Some(value) => memory::domains(value, node, &stock)?,
                None => None,
            };
            let mut stock = LaunchedTask::new(&simulation, &before, stock, untouched);
            let mut remapped = LaunchedTask::new(&simulation, &after, remapped, outcome);
            remapped.memory = remapped.memory.or(bound.clone());
            stock.memory = bound;
            launch.stock.push(stock);
            launch.remapped.push(remapped);
        }
        Ok(launch)
    }

    /// The flag beats the variable, and that beats the site's default.
    fn action(&self) -> Result<Action, Error> {
        let exported = self
            .env
            .get(Request::VARIABLE)
            .filter(|request| !request.is_empty());
        let flag = match (self.flags.gpu_remap, exported) {
            (None, Some(request)) => Some(request.parse()?),
            (flag, _) => flag,
        };
        Ok(Action::choose(flag, self.site_default))
    }

    /// The step as Slurm has it on the node.
    fn simulation<'a>(
        &self,
        node: &'a Node,
        allocation: &GresSet,
    ) -> Result<Simulation<'a>, Error> {
        if self.slurm < release::OLDEST {
            return Err(Error::invalid(
                format!("Slurm {} is older than the model", self.slurm),
                "use 23.11 or later",
            ));
        }
        let count = node.gres.len();
        match allocation.last() {
            None => {
                return Err(Error::invalid(
                    "the allocation has no GPU",
                    "name some, as in 1-3,7",
                ));
            }
            Some(last) if last.0 as usize >= count => {
                return Err(Error::invalid(
                    format!("the allocation has GPU {last}, but the node has {count}, from 0"),
                    "correct the allocation",
                ));
            }
            Some(_) => {}
        }
        let size = self.flags.size(allocation.len())?;
        let most = most_tasks(node);
        if size.tasks > most {
            return Err(Error::invalid(
                format!("the model takes at most {most} tasks on a node of this size"),
                "use a smaller --ntasks",
            ));
        }

        let mut step = Step::new(
            allocation.iter().copied().take(size.gpus).collect(),
            size.tasks,
        );
        step.host.slurm = Some(self.slurm);
        step.env = self.env.clone();
        step.options.first_node = Some(FirstNode::named("node1"));
        if let Some(value) = &self.flags.mem_bind {
            memory::export(value, &mut step.env);
        }
        let mut cpus = self.jobs_cpus(node)?;
        cpus.job_has_more_gpus = size.gpus < allocation.len();
        let cpus = give_cpus(node, &mut step, &self.flags.cpu_flags(), cpus)?;

        let mut simulation = Simulation::new(node, step, Some(self.flags.options()), cpus);
        simulation.is_checked |= self.has_slurm_source;
        let distribution = self.flags.distribution.unwrap_or_default();
        simulation.ranks = (0..size.tasks)
            .map(|local| distribution.rank(local, size.nodes))
            .collect();
        simulation.all_tasks = size.all_tasks;
        Ok(simulation)
    }

    fn jobs_cpus(&self, node: &Node) -> Result<CpuFacts, Error> {
        let of_domains = node.domains.iter().map(|domain| &domain.cpus);
        let of_gpus = node.gpus.iter().map(|gpu| &gpu.locality.cpus);
        let all = of_domains
            .chain(of_gpus)
            .chain(&node.cores)
            .fold(CpuSet::default(), CpuSet::with);
        let Some(named) = &self.step_cpus else {
            return Ok(CpuFacts {
                of_job: all.clone(),
                online: all,
                ..CpuFacts::default()
            });
        };
        if named.is_empty() || named.overlap(&all) < named.len() {
            return Err(Error::invalid(
                format!("the step has CPUs '{named}', but the node has '{all}'"),
                "correct the step's CPUs",
            ));
        }
        Ok(CpuFacts {
            allocated: named.clone(),
            of_job: named.clone(),
            online: all,
            ..CpuFacts::default()
        })
    }
}

/// The most tasks that the model can predict within a second. The work for each task grows with the square of the
/// node's size.
fn most_tasks(node: &Node) -> usize {
    let tiles = node.gpus.iter().map(|gpu| usize::from(gpu.tiles)).sum();
    let counts = [tiles, node.gres.len(), node.ports.len(), node.domains.len()];
    let devices = counts.into_iter().max().unwrap_or(0).max(1);
    ((1 << 20) / (devices * devices.max(32))).clamp(1, MAX_TASKS)
}
