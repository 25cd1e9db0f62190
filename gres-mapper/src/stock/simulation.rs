//! A whole launch on one node, in one process: the plugin's own sequence, over the model of Slurm.

use std::cell::{Cell, RefCell};
use std::sync::atomic::AtomicU32;

use super::{Bound, bind, step_environment};
use crate::default::DefaultStep;
use crate::mapping::{
    FactsNeeded, HintCounter, LocalStep, NodeSource, Outcome, Start, before_launch,
};
use crate::slurm::log::Entry;
use crate::slurm::{CpuFacts, Forwarded, Slurmstepd, SrunOptions, StepFacts, release};
use crate::{
    Action, DeviceFile, Error, ErrorKind, GresIndex, GresSet, Host, Locality, Node, SharedMemory,
    Step, Task,
};

/// A step as Slurm has it on one node, and what may go wrong there.
#[derive(Clone)]
pub struct Simulation<'a> {
    /// The node.
    pub node: &'a Node,
    /// The step, with the user's environment and the CPUs that Slurm gives its tasks.
    pub step: Step,
    /// The options of `srun`; `None` for a batch script.
    pub options: Option<SrunOptions>,
    /// The CPUs of the step and its job.
    pub cpus: CpuFacts,
    /// The rank of each of the node's tasks among those of all nodes.
    pub ranks: Vec<usize>,
    /// The number of tasks on all nodes.
    pub all_tasks: usize,
    /// Whether the plugin uses this Slurm's private interfaces.
    pub is_checked: bool,
    /// Whether the plugin can read the node.
    pub is_readable: bool,
    /// Whether Slurm constrains only the job, which has these GPUs.
    pub jobs_filter: Option<GresSet>,
    /// Tests use this to change a task just before `task_init`. If it returns false, the task dies there.
    pub meddle: fn(&mut Task) -> bool,
}

/// What a step's tasks end up with.
#[derive(Debug, Default)]
pub struct SimulatedStep {
    /// Each task as its program finds it, or as Slurm left it if it does not start, and what the plugin did with it.
    pub tasks: Vec<(Task, Outcome)>,
    /// What the plugin writes to the node's log.
    pub log: Vec<Entry>,
}

impl<'a> Simulation<'a> {
    /// A simulation in which nothing fails.
    pub fn new(node: &'a Node, step: Step, options: Option<SrunOptions>, cpus: CpuFacts) -> Self {
        Self {
            ranks: (0..step.tasks).collect(),
            all_tasks: step.tasks,
            is_checked: step.host.slurm.is_none_or(release::is_checked),
            node,
            step,
            options,
            cpus,
            is_readable: true,
            jobs_filter: None,
            meddle: |_| true,
        }
    }

    /// Launches the step with the plugin, which has chosen this `action`.
    pub fn launch(&self, action: Action) -> Result<SimulatedStep, Error> {
        let mut step = self.step.clone();
        step.env.apply(&before_launch(&step.env));
        let launch = self
            .options
            .as_ref()
            .map(|options| Forwarded::new(options, &step.env));
        let tres_bind = launch.as_ref().map_or("", |launch| &launch.tres_bind);
        step.options.sharing = Some(launch.as_ref().is_some_and(|launch| launch.sharing));
        let bound = bind(self.node, &step, tres_bind)?;

        let facts = self.facts(&step, launch.clone());
        let stepd = Model {
            simulation: self,
            last_allowed: RefCell::new(step.gpus.clone()),
            is_lifted: Cell::new(false),
        };
        let mut launched = SimulatedStep::default();
        let (mut local, mut by_default, mut hints) = (None, None, None);
        match action {
            Action::Leave => {}
            Action::Correct => by_default = DefaultStep::begin(&facts, false, &stepd),
            Action::Audit => {
                by_default = DefaultStep::begin(&facts, true, &stepd);
                match HintCounter::begin(&facts, &stepd) {
                    Ok(counter) => hints = counter,
                    Err(error) => launched.log.push(Entry::Unmapped(error)),
                }
            }
            Action::Map(request) => local = Some(LocalStep::begin(request, &facts, &stepd)),
        }
        if let Some(local) = &mut local {
            local.lift_binding(&stepd);
        }
        let mut tasks = Vec::new();
        for Bound { mut task, allowed } in bound {
            stepd.last_allowed.replace(allowed);
            if let Some(gpus) = &self.jobs_filter {
                task.open = self.node.open_with(gpus);
            } else if stepd.is_lifted.get() {
                task.open = self.node.open_with(&step.gpus);
            }
            if let Some(local) = &mut local {
                local.add_task(task.rank, || Some(task.cpus.clone()), &stepd);
            }
            tasks.push(task);
        }

        for mut task in tasks {
            task.env
                .set("SLURM_PROCID", Some(&self.ranks[task.rank].to_string()));
            task.env
                .set("SLURM_STEP_NUM_TASKS", Some(&self.all_tasks.to_string()));
            task.env_file = Some("/usr/share/gpu-remap/apptainer.env".to_owned());
            task.mps.directory_prefix = Some("/tmp/gpu-remap-mps.UID/JOB.STEP".to_owned());
            if !(self.meddle)(&mut task) {
                continue;
            }
            let mut start = Start::default();
            if let Some(step) = &by_default {
                let log = step.start_task(task.rank, &task.env, &stepd, |changes| {
                    start.changes = changes.to_vec();
                    Ok(())
                });
                launched.log.extend(log);
            }
            launched
                .log
                .extend(hints.as_ref().and_then(|hints| hints.start_task(&task)));
            let mut outcome = Outcome::Start(start);
            if let Some(local) = &local {
                let decision = local.start_task(&task);
                launched.log.extend(decision.log);
                outcome = decision.outcome;
            }
            if let Outcome::Start(start) = &outcome {
                task.env.apply(&start.changes);
                if let Some(affinity) = &start.affinity {
                    task.cpus = affinity.cpus.clone();
                }
            }
            launched.tasks.push((task, outcome));
        }
        launched
            .log
            .extend(by_default.and_then(|step| step.report()));
        launched.log.extend(hints.and_then(|hints| hints.report()));
        Ok(launched)
    }

    fn facts(&self, step: &Step, launch: Option<Forwarded>) -> StepFacts {
        let is_unchecked = !self.is_checked;
        let mut env = step_environment(self.node, step);
        match &launch {
            Some(launch) => env.set("SLURM_TRES_BIND", Some(&launch.tres_bind)),
            None => env.set("SLURM_JOB_GPUS", Some(&step.gpus.to_string())),
        }
        StepFacts {
            is_job: launch.is_none(),
            tasks: step.tasks,
            host: Host {
                slurm: step.host.slurm,
                is_unchecked,
                driver: self.node.gpus.first().map(|gpu| gpu.vendor),
                has_detected_mig: false,
            },
            env,
            launch: launch.filter(|_| !is_unchecked),
            first_by_name: step
                .options
                .first_node
                .as_ref()
                .map(|node| node.name.clone()),
        }
    }
}

/// A model of `slurmstepd`.
struct Model<'a> {
    simulation: &'a Simulation<'a>,
    last_allowed: RefCell<GresSet>,
    is_lifted: Cell<bool>,
}

impl Slurmstepd for Model<'_> {
    fn device_list(&self) -> Option<Node> {
        self.simulation.is_checked.then(|| Node {
            gres: self.simulation.node.gres.clone(),
            constrained: self.simulation.node.constrained,
            ..Node::default()
        })
    }

    fn last_allowed(&self) -> Option<GresSet> {
        let has_filters = self.simulation.node.constrained && self.simulation.jobs_filter.is_none();
        let allowed = if has_filters {
            self.last_allowed.borrow().clone()
        } else {
            GresSet::default()
        };
        self.simulation.is_checked.then_some(allowed)
    }

    fn open_files(&self, node: &Node) -> Vec<DeviceFile> {
        node.open_with(
            self.simulation
                .jobs_filter
                .as_ref()
                .unwrap_or(&self.simulation.step.gpus),
        )
    }

    fn share(&self, count: usize) -> Option<SharedMemory> {
        Some(Box::new(
            (0..count).map(|_| AtomicU32::new(0)).collect::<Vec<_>>(),
        ))
    }
}

impl NodeSource for Model<'_> {
    /// Returns only the facts that are `needed`, as the plugin does. So a mapping that uses other facts fails in the
    /// tests too.
    fn read_node(&self, step: &Step, needed: FactsNeeded) -> Result<Node, Error> {
        if !self.simulation.is_readable {
            return Err(Error::new(ErrorKind::Driver, "the driver is sick"));
        }
        let mut node = self.simulation.node.clone();
        node.cores.clear();
        // Slurm's list of devices has no UUIDs. The plugin learns those of the step from its variables.
        for (index, gres) in (0..).map(GresIndex).zip(&mut node.gres) {
            if !step.gpus.contains(&index) && !gres.files.is_empty() {
                gres.uuid = None;
            }
        }
        if !needed.topology {
            node.domains.clear();
            node.gpus
                .iter_mut()
                .for_each(|gpu| gpu.locality = Locality::default());
        }
        if !needed.ports {
            node.ports.clear();
        }
        Ok(node)
    }

    fn read_cpus(&self, node: &mut Node, _: FactsNeeded) -> CpuFacts {
        node.cores = self.simulation.node.cores.clone();
        if self.simulation.is_checked {
            self.simulation.cpus.clone()
        } else {
            CpuFacts::default()
        }
    }

    fn uses_nvml(&self, _: &Node) -> bool {
        self.simulation
            .node
            .gres
            .iter()
            .any(|gres| gres.uuid.is_some())
    }

    fn lift_binding(&self) -> bool {
        self.is_lifted.set(true);
        true
    }
}
