//! Launches in which something may go wrong, with a judge of what CUDA then uses.
//! Unlike in `gres_mapper::Srun`, a test says just which GPUs and CPUs the step has.

use clap::Parser;
use gres_mapper::mapping::Outcome;
use gres_mapper::slurm::log::Entry;
use gres_mapper::slurm::{CpuFacts, cpu_bind};
use gres_mapper::srun::Flags;
use gres_mapper::stock::Simulation;
use gres_mapper::variables::{Use, is_relevant, use_of};
use gres_mapper::{
    Action, Change, CpuSet, Environment, FirstNode, GresSet, Node, SiteDefault, Step, Task,
};

/// One `srun` on one node.
#[derive(Clone)]
pub struct Srun {
    pub node: Node,
    /// The step's GPUs.
    pub held: &'static str,
    /// The job's CPUs, by default the node's, and the step's, by default the job's.
    pub job_cpus: Option<&'static str>,
    pub step_cpus: Option<&'static str>,
    /// How many CPUs Slurm counts the step's as.
    pub counted: Option<usize>,
    /// The user's environment.
    pub env: Environment,
    /// The job's GPUs, where Slurm constrains only the job.
    pub jobs_filter: Option<&'static str>,
    pub slurm: &'static str,
    /// Whether it is a batch script.
    pub is_job: bool,
    /// Whether the plugin can read the node.
    pub is_readable: bool,
    /// What happens to a task just before `task_init`. If it says no, the task dies there.
    pub meddle: fn(&mut Task) -> bool,
}

/// What came of it.
#[derive(Debug, Default)]
pub struct Ended {
    /// The tasks that started, as their programs find them.
    pub tasks: Vec<Task>,
    /// Why each of the others did not.
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
    pub reports: Vec<String>,
    pub log: Vec<Entry>,
    /// The GRES index behind each CUDA device of each task.
    pub uses: Vec<Vec<u32>>,
}

/// From `NAME=value` words.
pub fn env(words: &str) -> Environment {
    let pairs = words
        .split_whitespace()
        .map(|word| word.split_once('=').unwrap());
    pairs.collect()
}

impl Srun {
    pub fn on(node: Node, held: &'static str) -> Self {
        Self {
            node,
            held,
            job_cpus: None,
            step_cpus: None,
            counted: None,
            env: Environment::default(),
            jobs_filter: None,
            slurm: "24.11.5",
            is_job: false,
            is_readable: true,
            meddle: |_| true,
        }
    }

    pub fn with_env(&self, words: &str) -> Self {
        Self {
            env: env(words),
            ..self.clone()
        }
    }

    /// `flags` are those of `srun`. `words` are those of `--gpu-remap`, or `default=` and the site's.
    pub fn run(&self, flags: &str, words: &str) -> Ended {
        // This stands for the masks that Slurm would choose by itself.
        let (flags, by_slurm) = flags.split_once(" bound=").unwrap_or((flags, "none"));
        let flags = Flags::parse_from(flags.split_whitespace());
        let cpu_flags = flags.cpu_flags();
        let action = match words.strip_prefix("default=") {
            Some(value) => Action::choose(None, SiteDefault::for_value(value)),
            None => Action::choose(Some(words.parse().unwrap()), SiteDefault::Off),
        };

        let parsed = |list: &str| list.parse::<CpuSet>().unwrap();
        let online = all_cpus(&self.node);
        let of_job = self.job_cpus.map_or(online.clone(), parsed);
        let cpus = CpuFacts {
            allocated: self.step_cpus.map_or(of_job.clone(), parsed),
            counted: self.counted,
            per_task: cpu_flags.per_task.or(Some(1)),
            online,
            of_job,
            ..CpuFacts::default()
        };
        let mut step = Step::new(self.held.parse().unwrap(), flags.size(1024).unwrap().tasks);
        step.host.slurm = self.slurm.parse().ok();
        let form = cpu_flags.bind.unwrap_or(by_slurm);
        let mut task_cpus = cpu_bind::task_cpus(form, step.tasks, &self.node.domains).unwrap();
        task_cpus.resize(step.tasks, cpus.allocated.clone());
        step.set_task_cpus(task_cpus);
        step.options.first_node = Some(FirstNode::named("n1"));
        step.env = self.env.clone();
        step.env.set("SLURM_CPU_BIND", cpu_flags.bind);
        let per_task = cpu_flags.per_task.map(|count| count.to_string());
        step.env.set("SLURM_CPUS_PER_TASK", per_task.as_deref());

        let options = (!self.is_job).then(|| flags.options());
        let mut simulation = Simulation::new(&self.node, step, options, cpus);
        simulation.is_readable = self.is_readable;
        simulation.jobs_filter = self.jobs_filter.map(gres);
        simulation.meddle = self.meddle;
        let launched = simulation.launch(action).unwrap();

        let mut ended = Ended {
            log: launched.log,
            ..Ended::default()
        };
        for (task, outcome) in launched.tasks {
            match outcome {
                Outcome::Fail(reason) => ended.failures.push(reason),
                Outcome::Start(start) => {
                    start.changes.iter().for_each(assert_is_ours_to_write);
                    ended.warnings.extend(start.warnings);
                    ended.reports.extend(start.report);
                    ended.uses.push(cuda_uses(&self.node, &task));
                    ended.tasks.push(task);
                }
            }
        }
        ended
    }
}

impl Ended {
    /// Each task's value of a variable, or `unset`.
    pub fn values(&self, name: &str) -> Vec<&str> {
        let values = self.tasks.iter().map(|task| task.env.get(name));
        values.map(|value| value.unwrap_or("unset")).collect()
    }

    pub fn sorted_uses(&self) -> Vec<Vec<u32>> {
        let mut uses = self.uses.clone();
        uses.sort();
        uses
    }

    #[track_caller]
    pub fn assert_warns_once(&self, text: &str) {
        assert!(
            matches!(&self.warnings[..], [only] if only.contains(text)),
            "{:?}",
            self.warnings
        );
    }
}

fn assert_is_ours_to_write(change: &Change) {
    let name = &change.name;
    assert!(
        is_relevant(name) && use_of(name) != Some(Use::Read),
        "{name}"
    );
}

fn all_cpus(node: &Node) -> CpuSet {
    node.domains
        .iter()
        .flat_map(|domain| domain.cpus.iter())
        .collect()
}

/// By CUDA's documented rules alone, on a node whose GRES order is its PCI order.
fn cuda_uses(node: &Node, task: &Task) -> Vec<u32> {
    let can_open = |index: &u32| {
        let files = &node.gres[*index as usize].files;
        files.iter().all(|file| task.open.contains(file))
    };
    let present: Vec<u32> = (0..node.gres.len() as u32).filter(can_open).collect();
    let Some(list) = task.env.get("CUDA_VISIBLE_DEVICES") else {
        return present;
    };
    let named = |entry: &str| match entry.parse::<usize>() {
        Ok(ordinal) => present.get(ordinal).copied(),
        Err(_) => present.iter().copied().find(|index| {
            let gres = &node.gres[*index as usize];
            let own = node.gpu_of(gres).and_then(|gpu| gpu.uuid.as_deref());
            gres.uuid.as_deref().or(own) == Some(entry)
        }),
    };
    list.split(',').map_while(named).collect()
}

/// The set `text`.
pub fn gres(text: &str) -> GresSet {
    text.parse().unwrap()
}
