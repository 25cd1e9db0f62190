//! Gathers the facts of each step from a job script's text.

use std::path::Path;

use gres_mapper::runtime::View;
use gres_mapper::{Environment, GresIndex, LaunchedTask, Selector, SiteDefault, Vendor};

use crate::commands::doctor::checks::is_distributed_torch;
use crate::commands::doctor::facts::{Facts, Program};
use crate::commands::doctor::launcher::Launcher;
use crate::script::{Cluster, Command, PredictedJob, PredictedStep};

/// The most tasks of one step whose wrapper is evaluated.
const MAX_TASKS: usize = 16;
/// A Python program with one of these in its text may use several GPUs or processes by itself.
const STARTS_WORKERS: [&str; 10] = [
    "spawn(",
    "multiprocessing",
    "subprocess",
    "nn.DataParallel",
    "device_map",
    "import ray",
    "pmap",
    "tensor_parallel",
    "MirroredStrategy",
    "lightning",
];
/// These can start the job's tasks.
const STARTERS: [&str; 6] = ["xargs", "parallel", "ssh", "pdsh", "clush", "ibrun"];

pub struct Reader<'a> {
    pub job: &'a PredictedJob,
    pub cluster: &'a Cluster,
    pub default: SiteDefault,
    /// Gives the text of a file that the script names.
    pub file: &'a dyn Fn(&str) -> Option<String>,
}

/// What one task's GPU variable comes to, after the scripts that the task runs.
struct Outcome {
    /// The variable that a script has set, with its value.
    list: Option<(&'static str, String)>,
    gpus: Vec<GresIndex>,
    /// Whether the variable names GPUs that the task cannot open, and so leaves it too few.
    is_unusable: bool,
}

impl Reader<'_> {
    /// The facts of each program that the batch script runs by itself, with its line.
    pub fn of_batch_script(&self) -> Vec<(usize, Facts)> {
        let job = self.job;
        let launcher = |command: &Command| Launcher::of(&command.words, &command.environment());
        let may_start_tasks = |command: &Command| {
            let is_local_script = command.words[0].contains('/') && !self.is_program(command);
            let runs_code = command.is_opaque() && !["source", "."].contains(&command.name());
            launcher(command).is_some()
                || command.is_in_background
                || runs_code
                || is_local_script
                || STARTERS.contains(&command.name())
        };
        let commands = || {
            job.commands
                .iter()
                .filter(|command| !command.words.is_empty())
        };
        let is_serial = job.syntax_error().is_none()
            && job.size.gpus * job.size.nodes > 1
            && !commands().any(may_start_tasks);
        let programs: Vec<&Command> = commands()
            .filter(|command| {
                command.name() != "srun"
                    && (self.is_program(command) || launcher(command).is_some())
            })
            .collect();
        let facts = |command: &&Command| {
            let outcome = self.outcome(command, &job.allocation);
            let is_last = programs
                .last()
                .is_some_and(|last| last.line == command.line);
            let facts = Facts {
                is_batch: true,
                nodes: job.size.nodes,
                tasks: 1,
                all_tasks: job.tasks.unwrap_or(1),
                gpus: job.size.gpus,
                visible: outcome
                    .as_ref()
                    .filter(|_| job.knows_gpu_count)
                    .map_or(0, |outcome| outcome.gpus.len()),
                env: command.environment(),
                launcher: launcher(command),
                runs_once: (is_serial && is_last && command.is_certain)
                    .then(|| self.kind_of(command))
                    .flatten(),
                unusable_list: outcome
                    .filter(|outcome| outcome.is_unusable)
                    .and_then(|outcome| outcome.list),
                ..Facts::default()
            };
            (command.line, facts)
        };
        programs.iter().map(facts).collect()
    }

    /// Whether a command runs a Python file or a compiled program, which may use GPUs.
    fn is_program(&self, command: &Command) -> bool {
        let is_compiled = || {
            command.words[0].contains('/')
                && crate::elf::Elf::read(Path::new(&command.words[0])).is_ok()
        };
        (command.name().starts_with("python") && python_file(command).is_some()) || is_compiled()
    }

    /// `None` for a program that may start its own workers.
    fn kind_of(&self, command: &Command) -> Option<Program> {
        let text = python_file(command)
            .and_then(|path| (self.file)(path))
            .unwrap_or_default();
        let has_flag_for_gpus = command.words[1..].iter().any(|word| {
            word.starts_with('-') && (word.contains("gpu") || word.contains("devices"))
        });
        if has_flag_for_gpus || STARTS_WORKERS.iter().any(|sign| text.contains(sign)) {
            return None;
        }
        Some(if is_distributed_torch(&text) {
            Program::Torch
        } else {
            Program::Unknown
        })
    }

    pub fn of_step(&self, step: &PredictedStep) -> Facts {
        let is_mapped = step.own_request.is_some() || self.default == SiteDefault::Repair;
        let tasks = if is_mapped {
            &step.launch.remapped
        } else {
            &step.launch.stock
        };
        let programs: Vec<Command> = tasks
            .iter()
            .zip(0..MAX_TASKS)
            .filter_map(|(task, rank)| self.program_of(step, task, rank))
            .collect();
        let outcomes: Option<Vec<Outcome>> = programs
            .iter()
            .zip(tasks)
            .map(|(program, task)| self.outcome(program, task.reachable()))
            .collect();
        let outcomes = outcomes
            .filter(|all| all.len() == tasks.len().min(MAX_TASKS))
            .unwrap_or_default();
        let first = outcomes.first();
        let is_same = |outcome: &Outcome| {
            outcome.gpus.len() == 1 && first.is_some_and(|first| first.gpus == outcome.gpus)
        };
        let is_pinned = step.size.gpus > 1 && outcomes.len() > 1 && outcomes.iter().all(is_same);
        let seen = |tasks: &[LaunchedTask]| tasks[0].gpus().len();
        let keeps_slurms_list = !is_mapped && first.is_some_and(|first| first.list.is_none());
        let text = programs
            .first()
            .and_then(python_file)
            .and_then(|path| (self.file)(path));
        Facts {
            nodes: step.size.nodes,
            tasks: step.size.tasks,
            all_tasks: step.size.all_tasks,
            gpus: if self.job.knows_gpu_count {
                step.size.gpus
            } else {
                step.size.gpus.max(step.size.tasks)
            },
            visible: first
                .filter(|_| self.job.knows_gpu_count)
                .map_or(0, |first| first.gpus.len()),
            env: step.program.environment(),
            request: step.own_request,
            launcher: Launcher::in_command(&self.in_task(step, &tasks[0], 0), self.file),
            is_one_communicator: text.is_some_and(|text| is_distributed_torch(&text)),
            pinned: first
                .filter(|_| is_pinned)
                .and_then(|first| Some(first.list.as_ref()?.0)),
            unusable_list: outcomes
                .iter()
                .find(|outcome| outcome.is_unusable)
                .and_then(|outcome| outcome.list.clone()),
            lost: if keeps_slurms_list {
                seen(&step.launch.remapped).saturating_sub(seen(tasks))
            } else {
                0
            },
            ..Facts::default()
        }
    }

    /// The step's command, with the variables of the task that has this local `rank`.
    fn in_task(&self, step: &PredictedStep, task: &LaunchedTask, rank: usize) -> Command {
        let mut env = step.program.environment();
        task.environment()
            .iter()
            .for_each(|(name, value)| env.set(name, Some(value)));
        env.set("SLURM_LOCALID", Some(&rank.to_string()));
        env.set("SLURM_GPUS_ON_NODE", Some(&step.size.gpus.to_string()));
        let mut command = Command::new(step.flags.program(), &env).without_prefixes();
        if let Some((_, wrapped)) = command.after_exec() {
            command = wrapped;
        }
        command
    }

    /// The last command that a task runs, after its wrappers. `None` if some code could not be read.
    fn program_of(
        &self,
        step: &PredictedStep,
        task: &LaunchedTask,
        rank: usize,
    ) -> Option<Command> {
        let mut commands = self.in_task(step, task, rank).programs(self.file);
        let sets_gpus = |command: &Command| command.is_opaque() || command.after_exec().is_some();
        if commands.iter().any(sets_gpus) {
            None
        } else {
            commands.pop()
        }
    }

    /// For a `command` in a task that can open the GPUs `reachable`. `None` if its variable's value is not known.
    fn outcome(&self, command: &Command, reachable: &[GresIndex]) -> Option<Outcome> {
        let node = &self.cluster.node;
        // The example node is NVIDIA's. The variables of AMD's runtime have the same form.
        let selectors = [Selector::Hip, Selector::Rocr, Selector::Cuda].map(Selector::name);
        let changed = selectors.into_iter().find(|name| {
            command
                .variables
                .get(*name)
                .is_some_and(|value| value.line > 0)
        });
        let value = command
            .variables
            .get(changed.unwrap_or(Selector::Cuda.name()));
        if value.is_some_and(|value| !value.is_known()) {
            return None;
        }
        let list = value
            .filter(|value| value.is_exported)
            .map(|value| value.text.clone());
        let env: Environment = list
            .iter()
            .map(|list| (Selector::Cuda.name(), list))
            .collect();
        let view = View::new(node, Vendor::Nvidia, &node.open_with(reachable), &env);
        let gpus: Vec<GresIndex> = view
            .devices
            .iter()
            .filter_map(|device| device.index(node))
            .collect();
        let are_numbers = view
            .missing
            .iter()
            .all(|(_, entry)| entry.parse::<u8>().is_ok());
        let is_unusable = node.constrained
            && are_numbers
            && !view.missing.is_empty()
            && gpus.len() < reachable.len();
        Some(Outcome {
            list: changed.map(|name| (name, list.unwrap_or_default())),
            gpus,
            is_unusable,
        })
    }
}

fn python_file(command: &Command) -> Option<&str> {
    command
        .words
        .iter()
        .map(String::as_str)
        .find(|word| word.ends_with(".py"))
}
